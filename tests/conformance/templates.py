"""Runs `labels="assistant"` under every original chat template that TRL ships.

    make conformance-templates                      all templates
    make conformance-templates ARGS="qwen llama"    the templates whose names contain these

Every template is held to rules that need no knowledge of it: each piece of content is in the tokens, and each piece of
an answer is learnt exactly once, after the prompt that generation would give it, up to a tag that stops generation.
Otherwise the row must be refused, and only for something that the template cannot render. Where TRL has a copy with
`{% generation %}` tags that renders the same text, its spans are a second oracle. The exit status is 1 if any result
is wrong.
"""

import collections
import importlib.util
import itertools
import json
import re
import sys
import warnings
from pathlib import Path

import datasets
import transformers

from conformance import tiny
from procfeatures import map_with_processor

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_MARKED_WORD = re.compile(r"[A-Za-z]+_(?:in|out)(?![a-z])")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def _say(role, content, **more):
    return {"role": role, "content": content, **more}


def _block(text, key="text"):
    return {"type": "text", key: text}


def _calls(*cities):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    return [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]


def _result(number, text):
    return _say("tool", text, name="weather", tool_call_id=f"call0000{number}")


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Outlook", "parameters": _CITY}}]
# Words that end in "_in" must be learnt exactly once. Those that end in "_out" must be in the tokens, and never learnt.
_ONE, _THREE = _say("user", "one_out"), _say("user", "three_out")
_TWO_TURNS = [_ONE, _say("assistant", "two_in"), _THREE]
_LAST = _say("assistant", "four_in")
_REASONING_FORMS = {
    **{key: lambda text, thought, key=key: _say("assistant", text, **{key: thought}) for key in _REASONING_KEYS},
    "inline": lambda text, thought: _say("assistant", f"<think>\n{thought}\n</think>\n\n{text}"),
    "block": lambda text, thought: _say("assistant", [{"type": "thinking", "thinking": thought}, _block(text)]),
}
PLAIN = {
    "turns": [*_TWO_TURNS, _LAST],
    "system": [_say("system", "rules_out"), *_TWO_TURNS, _LAST],
    "spaces": [_say("user", " one_out \n"), _say("assistant", "\ntwo_in "), _THREE],
    "ends with a user": _TWO_TURNS,
    "blocks": [
        _say("user", [_block("one_out", "value"), _block(", more_out")]),
        _say("assistant", [_block("two_in", "content"), _block(", end_in", "value")]),
    ],
    "flags": [
        *(_ONE, _say("assistant", "wrong_out", loss=False), _THREE, _say("assistant", "right_in", train=True)),
        *(_say("user", "five_out"), _say("assistant", "worse_out", masked=True)),
    ],
    **{
        f"reasoning as {name}": [_ONE, form("two_in", "hm_in"), _THREE, form("four_in", "aha_in")]
        for name, form in _REASONING_FORMS.items()
    },
    "reasoning in one turn": [_ONE, _say("assistant", "two_in", reasoning_content="hm_in"), _THREE, _LAST],
}
_CALL = _say("assistant", "", tool_calls=_calls("Oslo_in"))
WITH_TOOLS = {
    "call": [_ONE, _CALL, _result(0, "rain_out"), _say("assistant", "wet_in"), _THREE, _LAST],
    "last call": [_ONE, _CALL],
    "two calls": [
        *(_ONE, _say("assistant", "", tool_calls=_calls("Oslo_in", "Rome_in"))),
        *(_result(0, "rain_out"), _result(1, "sun_out"), _say("assistant", "mixed_in")),
    ],
    "text beside a call": [_ONE, {**_CALL, "content": "wait_in"}, _result(0, "rain_out"), _LAST],
    "reasoning and calls": [
        *(_ONE, {**_CALL, "reasoning": "hm_in"}, _result(0, "rain_out")),
        *(_say("assistant", "", tool_calls=_calls("Rome_in"), reasoning="so_in"), _result(0, "sun_out")),
        *(_say("assistant", "wet_in", reasoning="aha_in"), _THREE, {**_LAST, "reasoning": "well_in"}),
    ],
}


def names():
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


def tokenizer_for(name):
    """SmolLM2's tokenizer with this template, and with each of the template's tags as a token."""
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny.smollm("<s>", "</s>", *sorted(set(_TAG.findall(template))))
    tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token = template, "<s>", "</s>"
    return tokenizer


def process(tokenizer, cases, labels="assistant"):
    """For each pair of messages and tools: why it is refused, or the ids of its rows and which of them carry loss."""
    messages, tools = ([json.dumps(each) for each in column] for column in zip(*cases, strict=True))
    source = datasets.Dataset.from_dict({"messages": messages, "tools": tools, "case": range(len(cases))})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        rows = map_with_processor(source, tokenizer, labels=labels, on_error="skip")
    results = [dict(rows.skipped).get(case, []) for case in range(len(cases))]
    for row in rows:
        results[row["case"]].append((row["input_ids"].tolist(), (row.get("labels", row["input_ids"]) != -100).tolist()))
    return results


def stretches(tokenizer, ids, flags):
    """The text in runs of tokens, each with whether it carries loss."""
    runs = itertools.groupby(zip(ids, flags, strict=True), lambda pair: pair[1])
    return [(tokenizer.decode([id for id, _ in run]), flag) for flag, run in runs]


def _header(tokenizer):
    """What the generation prompt adds."""
    for content in ("a", [{"type": "text", "text": "a"}]):
        try:
            bare, prompted = (
                tokenizer.apply_chat_template([_say("user", content)], tokenize=False, add_generation_prompt=add)
                for add in (False, True)
            )
        except Exception:
            continue
        return prompted[len(bare) :] if prompted.startswith(bare) else ""
    return ""


def _render(tokenizer, messages, **options):
    """The template's own text, with content as strings or else as blocks. Empty if it takes neither."""
    as_blocks = [{**each, "content": [_block(each["content"])]} for each in messages]
    for form in (messages, as_blocks):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **options)
        except Exception:
            continue
        if "one_out" in text and "one_out'" not in text:
            return text
    return ""


def _prompts(tokenizer, messages, tools):
    """For each answer, the texts that generation may start from, with thinking on or not. None if we cannot tell."""
    if any(not isinstance(each["content"], str) or "<think>" in each["content"] for each in messages):
        return None
    if any(key in each for each in messages for key in (*_REASONING_KEYS, "tool_calls")):
        answers = [1]  # How the history is given is up to the code under test.
    else:
        answers = [at for at, each in enumerate(messages) if "_in" in each["content"]]
    switches = {}, {"enable_thinking": True}, {"thinking": True}
    return [
        {_render(tokenizer, messages[:at], tools=tools, add_generation_prompt=True, **on) for on in switches} - {""}
        for at in answers
    ]


def _fault(tokenizer, messages, tools, rows):
    learnt = [
        (text, "".join(before for before, _ in runs[:at]))
        for runs in rows
        for at, (text, flag) in enumerate(runs)
        if flag
    ]
    inside = collections.Counter(_MARKED_WORD.findall("\0".join(text for text, _ in learnt)))
    everything = "\0".join(text for runs in rows for text, _ in runs)
    for word in _MARKED_WORD.findall(json.dumps(messages).replace("\\n", " ")):
        if word not in everything:
            return f"{word} is lost"
        if inside[word] != word.endswith("_in"):
            return f"{word} is learnt {inside[word]} times"
    answers = sum("_in" in json.dumps(message) for message in messages)
    if len(learnt) != answers:
        return f"{len(learnt)} turns"
    for text, _ in learnt:
        if not re.search(rf"({_TAG.pattern})\s*$", text):
            return f"no stop token ends {text!r}"
    for choices in _prompts(tokenizer, messages, tools) or ():
        # A token that lies across the end of the prompt carries loss.
        starts = [(before + text, len(before)) for text, before in learnt]
        fits = (
            whole.startswith(each) and not each[at:].strip() and at <= len(each)
            for whole, at in starts
            for each in choices
        )
        if choices and _header(tokenizer) and not any(fits):
            return f"no answer follows the prompt {min(choices)[-80:]!r}"
    texts = ["".join(text for text, _ in runs) for runs in rows]
    if any(a is not b and b.startswith(a) for a in texts for b in texts):
        return "a row is the start of another"
    return None


def _can_reason(tokenizer):
    """Whether the template writes reasoning that is given under some key, or knows the tags."""
    answers = [_say("assistant", "two_in", **{key: "hm_in"}) for key in _REASONING_KEYS]
    answers += [{**_CALL, key: "hm_in"} for key in _REASONING_KEYS]
    texts = [_render(tokenizer, [_ONE, answer], enable_thinking=True) for answer in answers]
    return any("hm_in" in text for text in texts) or "think>" in tokenizer.chat_template


def _prompt_verdict(tokenizer):
    """A conversation that ends with a user, without labels, is the template's generation prompt."""
    (((ids, _),),) = process(tokenizer, [(_TWO_TURNS, None)], labels=None)
    expected = _render(tokenizer, _TWO_TURNS, add_generation_prompt=True)
    return "right" if tokenizer.decode(ids) == expected else f"WRONG: {tokenizer.decode(ids)!r}"


def _against_trl(name, tokenizer, messages, tools, ids, flags):
    """The kinds of difference from TRL's copy, or None if there is no copy that renders the same text."""
    base = re.sub(r"_v\d+$", "", name)
    for path in (FOLDER / f"{name}_training.jinja", FOLDER / f"{base}_training.jinja"):
        for form in (messages, [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]):
            try:
                tagged = tokenizer.apply_chat_template(
                    form,
                    tools=tools,
                    chat_template=path.read_text(),
                    return_assistant_tokens_mask=True,
                    return_dict=True,
                )
            except Exception:
                continue
            if tagged["input_ids"] == ids:
                pairs = zip(ids, flags, tagged["assistant_masks"], strict=True)
                return {_kind(tokenizer, id, ours) for id, ours, theirs in pairs if ours != bool(theirs)}
    return None


def _kind(tokenizer, id, ours):
    token = tokenizer.decode([id])
    if not token.strip():
        return "white space"
    if not ours and token.strip() in _header(tokenizer):
        return "TRL has loss on the generation prompt"
    return f"{'we have' if ours else 'TRL has'} loss on {token!r}"


def check(name):
    """A verdict for each conversation, and the kinds of difference from TRL's copy, which are None without one."""
    tokenizer, differences = tokenizer_for(name), None
    verdicts = {"prompt": _prompt_verdict(tokenizer)}
    cases = [(title, None) for title in (*PLAIN, *WITH_TOOLS)] + [(title, "tools") for title in WITH_TOOLS]
    conversations = {**PLAIN, **WITH_TOOLS}
    found = process(tokenizer, [(conversations[title], given and TOOLS) for title, given in cases])
    results = dict(zip(cases, found, strict=True))
    for title, messages in conversations.items():
        # A template that ignores tools may still render calls.
        takes_tools = title in WITH_TOOLS and "ignores tools" not in results[title, "tools"]
        tools, rows = (TOOLS, results[title, "tools"]) if takes_tools else (None, results[title, None])
        if isinstance(rows, str):
            is_the_templates = re.search(
                "leaves out|fails on these|TemplateError|has no place|not the template.s generation", rows
            )
            is_needless = title.startswith("reasoning") and title in PLAIN and _can_reason(tokenizer)
            verdicts[title] = "refused" if is_the_templates and not is_needless else f"NEEDLESSLY REFUSED: {rows}"
            continue
        runs = [stretches(tokenizer, *row) for row in rows]
        fault = _fault(tokenizer, messages, tools, runs)
        verdicts[title] = "right" if fault is None else f"WRONG: {fault}: {runs}"
        is_comparable = len(rows) == 1 and title in ("turns", "system", "call", "two calls")
        if is_comparable and (found := _against_trl(name, tokenizer, messages, tools, *rows[0])) is not None:
            differences = found if differences is None else differences | found
    return verdicts, differences


def main(patterns):
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    datasets.disable_caching()
    counts, kinds = collections.defaultdict(collections.Counter), collections.Counter()
    for name in (name for name in names() if not patterns or any(pattern in name for pattern in patterns)):
        verdicts, differences = check(name)
        odd = {title: verdict for title, verdict in verdicts.items() if verdict not in ("right", "refused")}
        for title, verdict in verdicts.items():
            counts[title][verdict.partition(":")[0]] += 1
        kinds.update(() if differences is None else ["compared", *differences])
        print(name, "WRONG" if odd else "right", *sorted(differences or ()), sep="\t", flush=True)
        for title, verdict in odd.items():
            print(f"    {title}: {verdict[:90]} ... {verdict[-500:]}")
    for title, verdicts in counts.items():
        print(f"{title}: {dict(verdicts)}")
    print(f"against TRL's copies: {dict(kinds)}")
    return any(verdicts.keys() - {"right", "refused"} for verdicts in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
