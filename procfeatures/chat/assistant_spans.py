"""Finds the assistant's turns in a rendered conversation: the spans of text that the model has to generate."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

from procfeatures.chat.content_search import search_places
from procfeatures.chat.messages import Message
from procfeatures.chat.sentinels import Places, end_sentinel, places, with_sentinels
from procfeatures.chat.template import Conversation, Template
from procfeatures.chat.template_probe import TemplateProbe, common_length
from procfeatures.errors import BadInput

_MOST_PROBES = 64


class Turn(NamedTuple):
    #: The index of the assistant's message. `start` and `stop` are character offsets in the rendered text.
    message: int
    start: int
    stop: int


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._probes: dict[str, TemplateProbe] = {}

    def __call__(self, conversation: Conversation) -> list[Turn]:
        if any("tool_responses" in message for message in conversation.messages):
            raise BadInput(
                'a message holds "tool_responses", which would carry loss. Make them messages of role "tool"'
            )
        probe = self.probe(conversation)
        if (found := search_places(conversation)) is not None:
            with suppress(BadInput):  # Sentinels decide whether the row is bad.
                return _Search(self.template, probe, conversation, found).turns()
        return _Search(self.template, probe, conversation, places(self.template, conversation)).turns()

    def probe(self, conversation: Conversation) -> TemplateProbe:
        # Tools and documents are rendered before the first turn, and would need a new probe for nearly every row.
        variables = {
            name: value for name, value in conversation.variables.items() if name not in ("tools", "documents")
        }
        key = repr(variables)
        if key not in self._probes:
            if len(self._probes) == _MOST_PROBES:
                self._probes.clear()
            self._probes[key] = TemplateProbe(self.template, variables)
        return self._probes[key]


class _Search:
    """The search in one conversation.

    The contents of the other roles' messages divide the text into gaps. Each assistant turn lies in one gap, after a
    header.
    """

    def __init__(self, template: Template, probe: TemplateProbe, conversation: Conversation, found: Places) -> None:
        self.template = template
        self.probe = probe
        self.conversation = conversation
        self.messages = conversation.messages
        self.text = conversation.text
        self.places = found

    def turns(self) -> list[Turn]:
        starts = self.places.starts
        ends = self.places.ends
        others = sorted((starts[index], ends[index], index) for index in starts if index in ends)
        boundaries = [(0, 0, -1), *others, (len(self.text), len(self.text), len(self.messages))]
        found = []
        reached = -1
        for (_, start, before), (stop, _, after) in pairwise(boundaries):
            reached = max(reached, before)
            # A template may move a system prompt into a later message, or an answer's text after its tool results.
            answers = [index for index in range(reached + 1, after) if self.messages[index]["role"] == "assistant"]
            if after < len(self.messages) and self.messages[after]["role"] == "system" and after < reached:
                answers = self._answers_after(reached)
                reached = answers[-1] if answers else reached
            if before >= 0 and self.messages[before]["role"] == "tool":
                moved = [index for index in self._answers_before(before) if start < ends.get(index, -1) <= stop]
                answers = [*moved, *answers]
            found += self._turns_in_gap(answers, before, start, stop)
        self._check(found)
        return found

    def _answers_after(self, index: int) -> list[int]:
        """The assistant's messages between `index` and the next message whose position is known."""
        stop = next((at for at in range(index + 1, len(self.messages)) if at in self.places.starts), len(self.messages))
        return [at for at in range(index + 1, stop) if self.messages[at]["role"] == "assistant"]

    def _answers_before(self, index: int) -> list[int]:
        return next(([at] for at in range(index, -1, -1) if self.messages[at]["role"] == "assistant"), [])

    def _turns_in_gap(self, answers: list[int], before: int, start: int, stop: int) -> list[Turn]:
        found: list[Turn] = []
        for number, index in enumerate(answers):
            if number == 0 and before >= 0 and index <= before + 1:
                start = self._after_prefix(before, start)
            else:
                start = self._after_header(index, found[-1].stop if found else start, stop)
            own_end = self.places.ends[index] if start <= self.places.ends.get(index, -1) <= stop else None
            is_last = number == len(answers) - 1
            header = -1
            if not is_last and self.probe.header:
                header = self.text.find(self.probe.header, start if own_end is None else own_end, stop)
            found.append(Turn(index, start, self._turn_end(index, start, own_end, stop if header < 0 else header)))
        return found

    def _after_prefix(self, before: int, start: int) -> int:
        """Where the model starts generating after message `before`, whose content ends at `start`."""
        message = self.messages[before]
        content = message["content"]
        if message["role"] == "user" and (isinstance(content, str) or "text" in content[-1]):
            prefix, _, needed = self.probe.prefix_after_user
            spaces = len(_last_text(content)) - len(_last_text(content).rstrip())
            for at in dict.fromkeys((start + spaces, start)):  # The template may have trimmed the spaces.
                if (length := common_length(prefix, self.text, at)) >= needed:
                    return at + length
        # What follows one tool result usually follows the next, unless the template writes the call's id there.
        last = self.probe.last_prefixes.get(message["role"])
        if last is not None and last.needed and (length := common_length(last.text, self.text, start)) >= last.needed:
            return start + length
        found = self.probe.prefix(self._context(before), end_sentinel(before))
        if message["role"] == "tool" and self.probe.header not in found.text:
            # The model's turn goes on, and the prompt may only add the start of its reasoning.
            found = found._replace(needed=found.closing)
        self.probe.last_prefixes[message["role"]] = found
        length = common_length(found.text, self.text, start)
        if length < found.needed:
            raise _cannot_find_turns("the text before an answer is not the template's generation prompt")
        return start + length

    def _context(self, before: int) -> list[Message]:
        """The shortest conversation that a template accepts and that ends with message `before`."""
        last = with_sentinels(self.messages[before], before)
        if self.messages[before]["role"] != "tool":
            return [last]
        (call,) = self._answers_before(before) or [before]
        question = self.template.adapt_content([{"role": "user", "content": "a"}])
        (without_content,) = self.template.adapt_content([{**self.messages[call], "content": ""}])
        return [
            *question,
            without_content if self.messages[call].get("content") else self.messages[call],
            *self.messages[call + 1 : before],
            last,
        ]

    def _after_header(self, index: int, start: int, stop: int) -> int:
        """Where an answer starts that follows another answer, or a message that could not take a sentinel."""
        follows_unlocated = (
            index > 0 and self.messages[index - 1]["role"] != "assistant" and index - 1 not in self.places.ends
        )
        prefix = self.probe.prefix_after_user[0]
        header = self.probe.header or prefix.strip()
        at = self.text.find(header, start, stop)
        if not follows_unlocated and (at < 0 or not self.probe.header):
            if index == 0:
                raise _cannot_find_turns("the conversation starts with an answer that has no header")
            return start  # The template merges the two answers into one turn.
        lacks_header = follows_unlocated and not self.probe.header and self.messages[index - 1]["role"] != "user"
        if at < 0 or not header or lacks_header or (follows_unlocated and _contains(self.messages[index - 1], header)):
            raise _cannot_find_turns(f"the content of message {index - 1} cannot be located")
        rest = prefix[prefix.index(header) :]
        return at + common_length(rest, self.text, at)

    def _turn_end(self, index: int, start: int, own_end: int | None, stop: int) -> int:
        message = self.messages[index]
        endings = self.probe.endings
        following = self.messages[index + 1 : index + 2]
        next_has_no_sentinel = (
            bool(following) and following[0]["role"] != "assistant" and index + 1 not in self.places.starts
        )
        if own_end is not None and "tool_calls" not in message:
            return self._first_ending(endings, own_end, stop, default=own_end)
        if own_end is not None and own_end > self.places.ends.get(index + 1, stop):
            # The text was moved after the tool results, and the next answer may follow it in the same turn.
            return own_end + max(
                (len(ending) for ending in endings if self.text.startswith(ending, own_end)), default=0
            )
        if next_has_no_sentinel:
            if any(_contains(message, ending) for ending in endings):
                raise _cannot_find_turns(f"it acts on how message {index + 1} starts or ends")
            return self._first_ending(endings, start, stop, default=start)
        ends = [at + len(ending) for ending in endings if (at := self.text.rfind(ending, start, stop)) >= 0]
        if ends and not (stop == len(self.text) and not self.probe.closes_last_turn):
            return max(ends)
        if stop == len(self.text) or (following and following[0]["role"] == "assistant"):
            return max(start, len(self.text[:stop].rstrip()))
        if "tool_calls" in message or _last_text(message["content"]).strip():
            raise _cannot_find_turns(f"nothing marks the end of message {index}")
        return start

    def _first_ending(self, endings: tuple[str, ...], start: int, stop: int, default: int) -> int:
        found = [(at, at + len(ending)) for ending in endings if (at := self.text.find(ending, start, stop)) >= 0]
        return min(found)[1] if found else default

    def _check(self, turns: list[Turn]) -> None:
        """Check that every answer has a turn, and that each answer whose end was located ends inside a turn."""
        answers = {index for index, message in enumerate(self.messages) if message["role"] == "assistant"}
        if {turn.message for turn in turns} != answers:
            raise _cannot_find_turns("it puts the messages in another order")
        own = {turn.message: turn for turn in turns}
        for index in answers & self.places.ends.keys():
            end = self.places.ends[index]
            if not any(turn.start <= end <= turn.stop for turn in chain([own[index]], turns)):
                raise _cannot_find_turns(f"it puts the text of message {index} outside its turn")


def _last_text(content: str | list) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content[-1:])


def _contains(message: Message, text: str) -> bool:
    return json.dumps(text)[1:-1] in json.dumps(message, default=repr)


def _cannot_find_turns(reason: str) -> BadInput:
    return BadInput(f"the assistant's turns cannot be told apart under this chat template, because {reason}")
