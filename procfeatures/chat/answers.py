"""Trains each answer as it will be generated: after its own prompt, with its reasoning and its stop token.

Many templates rewrite earlier answers, so a conversation may need several texts to do that for all of its answers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from procfeatures.chat.assistant_spans import Turn, TurnFinder
from procfeatures.chat.loss_mask import Span
from procfeatures.chat.lost_content import render_whole, shows
from procfeatures.chat.messages import REASONING, Message, text_of
from procfeatures.chat.reasoning import ReasoningForm
from procfeatures.chat.template import UNPROMPTED, Conversation, Template
from procfeatures.chat.tool_calls import SAMPLE_RESULT, SAMPLE_TOOL, sample_call
from procfeatures.errors import BadInput
from procfeatures.modalities.ignored import or_ignore

_MOST_SHAPES = 4096


@dataclass
class Example:
    """One text to train on. `conversation` has the messages in it, and the template's own text for them."""

    conversation: Conversation
    text: str
    spans: list[Span] = field(default_factory=list)
    #: The answers that lie in `text` where they do in the template's own text, by the index of their message.
    turns: dict[int, Turn] = field(default_factory=dict)


class _Shape(NamedTuple):
    """What templates look at when they decide how to write an answer, and the messages before it."""

    first_role: str
    has_tools: bool
    any_reasoning: bool
    any_text_beside_calls: bool = False
    previous_role: str = "user"
    has_reasoning: bool = False
    has_text: bool = True
    has_calls: bool = False
    is_last: bool = False
    question_follows: bool = True
    text_answer_follows: bool = True

    def made_up(self) -> tuple[list[Message], int]:
        """A short conversation of this shape, and the index of the answer in it."""
        question = {"role": "user", "content": "question"}
        call = _answer(self.any_reasoning, self.any_text_beside_calls, has_calls=True)
        final = _answer(self.any_reasoning, has_text=True, has_calls=False)
        before: list[Message] = [] if self.first_role == "user" else [{"role": self.first_role, "content": "rules"}]
        before += [question, call, SAMPLE_RESULT] if self.previous_role == "tool" else [question]
        after: list[Message] = []
        if self.has_calls and not self.is_last:
            after += [SAMPLE_RESULT, final if self.text_answer_follows or self.question_follows else call]
        if self.question_follows:
            after += [question, final]
        return [*before, _answer(self.has_reasoning, self.has_text, self.has_calls), *after], len(before)


class AnswerSplitter:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.form = ReasoningForm(template)
        self._finder = TurnFinder(template)
        self._verdicts: dict[tuple[str, _Shape], bool] = {}

    def split(self, whole: Conversation, answers: Sequence[int]) -> list[Example]:
        """As few texts as possible in which each of `answers` is learnt once, in the order of the conversation."""
        everything = Example(whole, whole.text, turns=self._turns(whole))
        examples = [everything]
        shapes = self._shapes(whole)
        for index in reversed(answers):
            if self._is_in_place(examples[-1], index, shapes):
                examples[-1].spans.append(examples[-1].turns[index][1:])
                continue
            own = self._as_generated(whole, index, everything.turns)
            start, stop = own.spans[0]
            host = next((each for each in examples if each.text.startswith(own.text[:stop])), None)
            if host is not None:
                host.spans.append((start, stop))
                continue
            shapes = self._shapes(own.conversation)
            if index != answers[-1]:
                examples.append(own)
                continue
            # The messages after the last answer carry no loss, and follow it as they are.
            rest = whole.text[everything.turns[index].stop :]
            examples = [replace(own, conversation=whole, text=own.text[:stop] + rest)]
        for example in examples:
            self._include_final_eos(example)
        return examples[::-1]

    def ending_as_generated(self, whole: Conversation) -> str:
        """The text of a conversation that ends with an answer, with that answer as it will be generated."""
        index = len(whole.messages) - 1
        if self._keeps(whole, self._shapes(whole).of(index)):
            return whole.text
        return self._as_generated(whole, index, self._turns(whole)).text

    def may_split(self) -> bool:
        """Whether the template rewrites any usual kind of earlier answer."""
        for first_role, has_reasoning, has_calls in product(("user", "system"), (False, True), (False, True)):
            context = _Shape(first_role, has_tools=has_calls, any_reasoning=has_reasoning)
            shape = context._replace(has_reasoning=has_reasoning, has_text=not has_calls, has_calls=has_calls)
            if self._verdict({}, shape) is False:
                return True
        return False

    def _shapes(self, conversation: Conversation) -> _Shapes:
        return _Shapes(conversation, self.template.switches.are_in(conversation.messages))

    def _turns(self, conversation: Conversation) -> dict[int, Turn]:
        # If a template moves an answer's text away from its calls, the first of the two parts stands for the answer.
        return {turn.message: turn for turn in reversed(self._finder(conversation))}

    def _is_in_place(self, example: Example, index: int, shapes: _Shapes) -> bool:
        """Whether an example has an answer as it will be generated. False if only rendering it again can tell."""
        turn = example.turns.get(index)
        if turn is None or not self._keeps(example.conversation, shapes.of(index)):
            return False
        text = example.text[turn.start : turn.stop]
        return shows(text, example.conversation.reasoning.get(index, "")) and _has_text(
            text, example.conversation, index
        )

    def _keeps(self, conversation: Conversation, shape: _Shape | None) -> bool:
        """Whether the template writes an answer of this shape as it is generated. Each shape is tried once."""
        if shape is None:
            return False
        variables = self._finder.probe(conversation).variables
        key = repr(variables), shape
        if key not in self._verdicts:
            if len(self._verdicts) == _MOST_SHAPES:
                self._verdicts.clear()
            self._verdicts[key] = bool(self._verdict(dict(variables), shape))
        return self._verdicts[key]

    def _verdict(self, variables: dict[str, object], shape: _Shape) -> bool | None:
        """None if the template does not take a conversation of this shape."""
        messages, index = shape.made_up()
        if shape.has_tools:
            variables = {**variables, "tools": [SAMPLE_TOOL]}
        try:
            messages, reasoning = self.form.apply(messages)
            whole = render_whole(
                self.template, Conversation(messages, variables, "", reasoning), [index], len(messages)
            )
            turns = self._turns(whole)
            own = self._as_generated(whole, index, turns)
        except Exception:
            return None
        _, start, stop = turns[index]
        return own.spans == [(start, stop)] and own.text[:stop] == whole.text[:stop]

    def _as_generated(self, whole: Conversation, index: int, turns: dict[int, Turn]) -> Example:
        """One answer as the template writes it when it is the last, after the prompt that generation gives it."""
        messages = whole.messages[: index + 1]
        conversation = whole
        if len(messages) < len(whole.messages):
            text = self.template.render(messages, {**whole.variables, **UNPROMPTED})
            conversation = replace(whole, messages=messages, text=text)
            turns = self._turns(conversation)
        _, start, stop = turns[index]
        # An answer that comes first, or follows another, has no prompt of its own.
        has_prompt = index > 0 and messages[index - 1]["role"] != "assistant"
        prompt = self.template.prompt(messages[:-1], whole.variables) if has_prompt else conversation.text[:start]
        if conversation.text[:start].startswith(prompt):
            prompt = conversation.text[:start]  # The template has no generation prompt, or writes more than it.
        elif conversation.text.startswith(prompt) and len(prompt) <= stop:
            start = len(prompt)
        has_calls = "tool_calls" in messages[-1]
        thought = whole.reasoning.get(index, "")
        answer = self.form.as_generated(prompt, conversation.text[start:stop], thought, has_calls)
        answer += self._finder.probe(whole).missing_stop(answer, has_calls)
        if not shows(answer, thought):
            raise BadInput(
                f"the chat template leaves out the reasoning of message {index}, even when that is the last. Use one "
                f"that takes it, {or_ignore(REASONING)}",
                blames_option=True,
            )
        if not _has_text(answer, whole, index):
            raise BadInput(f"the chat template puts the text of message {index} outside its turn")
        earlier = {at: turn for at, turn in turns.items() if at < index}
        is_same_history = prompt.startswith(
            conversation.text[: max((turn.stop for turn in earlier.values()), default=0)]
        )
        text = prompt + answer + conversation.text[stop:]
        return Example(
            conversation, text, [(len(prompt), len(prompt) + len(answer))], earlier if is_same_history else {}
        )

    def _include_final_eos(self, example: Example) -> None:
        """Phi-3 writes EOS after the tag that ends the last turn, so that turn includes both."""
        example.spans.sort()
        eos = getattr(self.template.processor.tokenizer, "eos_token", None)
        if example.spans and example.text[example.spans[-1][1] :].strip() == eos:
            example.spans[-1] = example.spans[-1][0], len(example.text.rstrip())


class _Shapes:
    """The shape of each answer in one conversation."""

    def __init__(self, conversation: Conversation, has_switch: bool) -> None:
        self.conversation = conversation
        messages = conversation.messages
        self.roles = [message["role"] for message in messages]
        self.is_usual = (
            self.roles[0] != "assistant"
            and set(self.roles[1:]) <= {"user", "assistant", "tool"}
            and not conversation.variables.get("documents")
            and not has_switch
        )
        self.any_reasoning = any(index < len(messages) for index in conversation.reasoning)
        self.any_text_beside_calls = any("tool_calls" in each and bool(text_of(each)) for each in messages)
        texts = [at for at, role in enumerate(self.roles) if role == "assistant" and "tool_calls" not in messages[at]]
        self.last_text_answer = max(texts, default=0)
        self.last_question = max((at for at, role in enumerate(self.roles) if role == "user"), default=0)

    def of(self, index: int) -> _Shape | None:
        """None for an answer in an unusual place."""
        message = self.conversation.messages[index]
        has_calls = "tool_calls" in message
        following = self.roles[index + 1 : index + 2]
        if not self.is_usual or self.roles[index - 1] not in ("user", "tool"):
            return None
        if following not in ([], ["tool" if has_calls else "user"]):
            return None
        return _Shape(
            first_role=self.roles[0],
            has_tools=bool(self.conversation.variables.get("tools")),
            any_reasoning=self.any_reasoning,
            any_text_beside_calls=self.any_text_beside_calls,
            previous_role=self.roles[index - 1],
            has_reasoning=index in self.conversation.reasoning,
            has_text=bool(text_of(message).strip()),
            has_calls=has_calls,
            is_last=not following,
            question_follows=self.last_question > index,
            text_answer_follows=self.last_text_answer > index,
        )


def _has_text(turn: str, conversation: Conversation, index: int) -> bool:
    return all(shows(turn, text) for text in conversation.texts(index))


def _answer(has_reasoning: bool, has_text: bool, has_calls: bool) -> Message:
    message: Message = {"role": "assistant", "content": "answer" if has_text else ""}
    if has_reasoning:
        message[REASONING] = "pondering"
    if has_calls:
        message["tool_calls"] = [sample_call("a")]
    return message
