"""Runs `labels="assistant"` under every original chat template that TRL ships.

    make conformance-templates                      all templates
    make conformance-templates ARGS="qwen llama"    the templates whose names contain these

Every template is held to rules that need no knowledge of it. Where TRL has a twin with `{% generation %}` tags that
renders the same text, the twin's spans are a second oracle. It exits with 1 if any result is wrong without an error.
"""

import collections
import importlib.util
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path

import datasets
import transformers

from conformance import tiny
from procfeatures import ProcFeaturesError, map_with_processor

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def _say(role, content, **more):
    return {"role": role, "content": content, **more}


def _calls(*cities):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    return [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]


def _result(number, text):
    return _say("tool", text, name="weather", tool_call_id=f"call0000{number}")


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Outlook", "parameters": _CITY}}]
# Words that end in "_in" must carry loss wherever they are rendered, and those that end in "_out" must not.
_TWO_TURNS = [_say("user", "one_out"), _say("assistant", "two_in"), _say("user", "three_out")]
PLAIN = {
    "turns": [*_TWO_TURNS, _say("assistant", "four_in")],
    "system": [_say("system", "rules_out"), *_TWO_TURNS, _say("assistant", "four_in")],
    "reasoning": [*_TWO_TURNS, _say("assistant", "four_in", reasoning_content="hm_in", thinking="hm_in")],
    "inline reasoning": [*_TWO_TURNS, _say("assistant", "<think>\nhm_in\n</think>\n\nfour_in")],
    "spaces": [_say("user", " one_out \n"), _say("assistant", "\ntwo_in "), _say("user", "three_out")],
}
WITH_TOOLS = {
    "call": [
        *(_say("user", "one_out"), _say("assistant", "", tool_calls=_calls("Oslo_in"))),
        *(_result(0, "rain_out"), _say("assistant", "wet_in"), _say("user", "more_out"), _say("assistant", "end_in")),
    ],
    "last call": [_say("user", "one_out"), _say("assistant", "", tool_calls=_calls("Oslo_in"))],
    "two calls": [
        *(_say("user", "one_out"), _say("assistant", "wait_in", tool_calls=_calls("Oslo_in", "Rome_in"))),
        *(_result(0, "rain_out"), _result(1, "sun_out"), _say("assistant", "mixed_in")),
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


def process(tokenizer, messages, tools=None):
    columns = {"messages": [json.dumps(messages)], **({"tools": [json.dumps(tools)]} if tools else {})}
    row = map_with_processor(datasets.Dataset.from_dict(columns), tokenizer, labels="assistant")[0]
    return row["input_ids"].tolist(), (row["labels"] != -100).tolist()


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


def _fault(tokenizer, messages, runs):
    inside, outside = ("\0".join(text for text, flag in runs if flag == wanted) for wanted in (True, False))
    if "_out" in inside or "_in" in re.sub(r"_in\w", "", outside):
        return "content on the wrong side"
    runs = [(text, flag) for text, flag in runs if text != "wait_in"]  # One template moves it behind the results.
    turns = [text for text, flag in runs if flag]
    if len(turns) != sum(message["role"] == "assistant" for message in messages):
        return f"{len(turns)} turns"
    start = _header(tokenizer).strip().split("\n")[0].partition("><")[0]
    if start and any(turn.lstrip().startswith(start) for turn in turns):
        return "a header carries loss"
    for (turn, flag), (after, _) in itertools.pairwise(runs):
        if flag and not re.search(rf"({_TAG.pattern})\s*$", turn):
            return f"a turn has no end token before {after[:30]!r}"
    return None


def _against_twin(name, tokenizer, messages, tools, ids, flags):
    """The kinds of difference from TRL's twin, or None if there is no twin that renders the same text."""
    base = re.sub(r"_v\d+$", "", name)
    for path in (FOLDER / f"{name}_training.jinja", FOLDER / f"{base}_training.jinja"):
        for form in (messages, [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]):
            try:
                twin = tokenizer.apply_chat_template(
                    form,
                    tools=tools,
                    chat_template=path.read_text(),
                    return_assistant_tokens_mask=True,
                    return_dict=True,
                )
            except Exception:
                continue
            if twin["input_ids"] == ids:
                pairs = zip(ids, flags, twin["assistant_masks"], strict=True)
                return {_kind(tokenizer, id, ours) for id, ours, theirs in pairs if ours != bool(theirs)}
    return None


def _kind(tokenizer, id, ours):
    token = tokenizer.decode([id])
    if not token.strip():
        return "white space"
    if not ours and token.strip() in _header(tokenizer):
        return "the twin has loss on the generation prompt"
    return f"{'we have' if ours else 'the twin has'} loss on {token!r}"


def check(name):
    """A verdict for each conversation, and the kinds of difference from the twin, which are None without one."""
    tokenizer, verdicts, differences = tokenizer_for(name), {}, None
    for title, messages in {**PLAIN, **WITH_TOOLS}.items():
        tools = TOOLS if title in WITH_TOOLS else None
        try:
            try:
                ids, flags = process(tokenizer, messages, tools)
            except ProcFeaturesError as error:
                if "ignores tools" not in str(error):
                    raise
                ids, flags = process(tokenizer, messages, tools := None)  # It may still render calls.
        except ProcFeaturesError as error:
            is_the_templates = re.search("leaves out|fails on these|TemplateError", str(error))
            verdicts[title] = "not taken" if is_the_templates else f"refused: {error}"
            continue
        runs = stretches(tokenizer, ids, flags)
        fault = _fault(tokenizer, messages, runs)
        verdicts[title] = "right" if fault is None else f"WRONG: {fault}: {runs}"
        if (found := _against_twin(name, tokenizer, messages, tools, ids, flags)) is not None:
            differences = found if differences is None else differences | found
    return verdicts, differences


def main(patterns):
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    counts, kinds = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as datasets.config.HF_DATASETS_CACHE:
        for name in (name for name in names() if not patterns or any(pattern in name for pattern in patterns)):
            verdicts, differences = check(name)
            odd = {title: verdict for title, verdict in verdicts.items() if verdict not in ("right", "not taken")}
            worst = min((verdict.partition(":")[0] for verdict in odd.values()), default="right")
            counts.update(
                [
                    worst,
                    *["take tool calls"] * (verdicts["call"] == "right"),
                    *["have a twin"] * (differences is not None),
                ]
            )
            kinds.update(differences if differences else ())
            print(name, worst, *sorted(differences if differences else ()), sep="\t", flush=True)
            for title, verdict in odd.items():
                print(f"    {title}: {verdict[-600:]}")
    print(dict(counts), f"differences from twins: {dict(kinds)}", sep="\n")
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
