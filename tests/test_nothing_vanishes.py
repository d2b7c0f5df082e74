"""Every part of a source row is used, or listed as unused, or refused."""

import ast
import copy
import json
import random
import re

import pytest
from conformance import templates, tiny
from conformance.chats import END, chat, learnt, one, sample_file
from datasets import Dataset

from procfeatures import ProcFeaturesError, infer_features, map_with_processor

pytestmark = pytest.mark.slow

TOOLS = [
    {
        "name": "weather",
        "description": "Outlook",
        "parameters": {"type": "object", "properties": {"to": {"type": "string"}}},
    }
]
CALL = {"type": "function", "id": "call00001", "function": {"name": "weather", "arguments": {"to": "Oslo"}}}
QUESTION, ANSWER = chat("Is it wet?", "It is.")
AGENT = [QUESTION, {**ANSWER, "content": "Wait.", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}, ANSWER]
SHAREGPT = [{"from": "human", "value": "Is it wet?"}, {"from": "gpt", "value": "It is."}]
ASSISTANT = {"labels": "assistant"}
COMPLETION = {"labels": "completion"}
# A tokenizer or the name of a chat template, a row, and the call's options.
LAYOUTS = [
    ("bert", {"text": "A fine film", "label": 1, "source": "web"}, {}),
    ("bert", {"Query": "wet days", "Document": "It rains in Oslo", "label": 1, "meta": {"url": "a", "rank": 3}}, {}),
    ("bert", {"premise": "It rains", "hypothesis": "It is wet", "idx": 4, "label": 0}, {}),
    (
        "bert",
        {"tokens": ["It", "rains"], "labels": [0, 1], "pos": [3, 4]},
        {"processor_kwargs": {"is_split_into_words": True}},
    ),
    ("t5", {"prompt": "Say yes", "completion": "yes", "id": "a"}, COMPLETION),
    ("gpt2", {"prompt": "Say", "completion": " yes", "system": "", "topic": "words"}, COMPLETION),
    ("gpt2", {"prompt": "It is", "chosen": " wet", "rejected": " dry", "margin": 0.5}, COMPLETION),
    ("smollm2", {"messages": [{**QUESTION, "timestamp": 17, "toxic": False}, {**ANSWER, "toxic": False}]}, ASSISTANT),
    (
        "smollm2",
        {"messages": [{**QUESTION, "train": False}, {**ANSWER, "train": True}], "system": "Be brief."},
        ASSISTANT,
    ),
    (
        "smollm2",
        {"conversations": SHAREGPT, "system_prompt": "Be brief.", "lang": "en"},
        {**ASSISTANT, "inputs": "conversations"},
    ),
    ("smollm2", {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]}, ASSISTANT),
    ("smollm2", {"query": "And?", "response": "Yes.", "history": SHAREGPT, "category": "chat"}, ASSISTANT),
    ("smollm2", {"prompt": [QUESTION], "answer": "42", "level": 2}, {}),
    ("smollm2", {"messages": [QUESTION], "response": "It is.", "model": "m"}, COMPLETION),
    (
        "smollm2",
        {"prompt": "Is it wet?", "chosen": [QUESTION, ANSWER], "rejected": chat("Is it wet?", "No.")},
        COMPLETION,
    ),
    (
        "smollm2",
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "No."}},
        COMPLETION,
    ),
    ("qwen2_5", {"messages": AGENT, "functions": TOOLS}, ASSISTANT),
    (
        "qwen2_5",
        {"messages": [{**each, "content": [{"type": "text", "value": "a b"}]} for each in chat("", "")]},
        ASSISTANT,
    ),
    (
        "qwen3",
        {"messages": [QUESTION, {**ANSWER, "thinking": "Hm."}, QUESTION, {**ANSWER, "thinking": "So."}]},
        ASSISTANT,
    ),
    ("qwen3", {"problem": "Is it wet?", "reasoning": "Hm.", "solution": "It is.", "grade": 3}, ASSISTANT),
    (
        "qwen3",
        {"messages": [QUESTION, {**ANSWER, "weight": 0, "name": "a"}, QUESTION, {**ANSWER, "weight": 1}]},
        ASSISTANT,
    ),
    (
        "gptoss",
        {"messages": [*AGENT, QUESTION, ANSWER], "tools": [{"type": "function", "function": TOOLS[0]}]},
        ASSISTANT,
    ),
    (
        "deepseek_r1_distill",
        {"messages": chat("Wet?", "<think>Hm.</think>Yes.", "Why?", "<think>So.</think>Rain.")},
        ASSISTANT,
    ),
    ("mistral_nemo", {"messages": [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER]}, ASSISTANT),
]


def leaves(value, place=()):
    if not isinstance(value, (dict, list)):
        yield place
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*place, key))


def with_leaf_changed(row, place, generator):
    row = parent = copy.deepcopy(row)
    for key in place[:-1]:
        parent = parent[key]
    old = parent[place[-1]]
    word = generator.choice(["blue", "seven", "never"])
    parent[place[-1]] = f"{old} {word}" if isinstance(old, str) else type(old)(not old)
    return row


def names_of(row, place):
    """The entries of `plan.unused` that would cover a leaf."""
    column, *keys = [key for key in place if isinstance(key, str)]
    message = row[column][place[1]] if len(place) > 2 and isinstance(place[1], int) else {}
    starts = [[column], [column, message["role"]]] if "role" in message else [[column]]
    return {".".join([*start, *keys[:size]]) for start in starts for size in range(len(keys) + 1)}


@pytest.mark.newest
@pytest.mark.parametrize(("name", "row", "options"), LAYOUTS)
def test_changing_one_leaf_changes_the_outputs_or_is_listed_or_refused(name, row, options, request):
    tokenizer = request.getfixturevalue(name) if name in ("bert", "gpt2", "t5") else templates.tokenizer_for(name)
    generator = random.Random(0)
    unused = set(infer_features(one(**row), tokenizer, **options).unused)
    places = list(leaves(row))
    rows = [row, *(with_leaf_changed(row, place, generator) for place in places)]
    source = Dataset.from_list(rows).add_column("number", list(range(len(rows))))
    # Leave out what is only passed through, so that it cannot count as a change.
    removed = [name for name in row if name not in ("label", "labels")]
    data = map_with_processor(source, tokenizer, on_error="skip", remove_columns=removed, **options).with_format(None)
    outputs = [[{**made, "number": 0} for made in data if made["number"] == number] for number in range(len(rows))]
    assert outputs[0]
    for place, output in zip(places, outputs[1:], strict=True):
        is_listed = bool(names_of(row, place) & unused)
        assert output != outputs[0] or is_listed, f"{place} vanished"
        assert not (is_listed and output and output != outputs[0]), f"{place} is used, and listed as unused"


def test_the_plan_lists_what_is_unused(smollm):
    messages = [{**QUESTION, "timestamp": 1, "loss": False}, {**ANSWER, "timestamp": 2, "loss": True}]
    for stored in (messages, json.dumps(messages)):
        plan = infer_features(one(source="web", messages=stored, label=1), smollm, labels="assistant")
        assert plan.unused == ["source", "messages.timestamp", "messages.user.loss"]
        assert "Unused: source, messages.timestamp, messages.user.loss." in str(plan)


def test_a_function_leaves_unused_what_it_does_not_read(bert):
    plan = infer_features(one(a="x", b="y", label=0), bert, function=lambda batch, tokenizer: tokenizer(batch["a"]))
    assert plan.unused == ["b"]


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "columns", "part", "listed"),
    [
        ("smollm2", {"messages": [QUESTION, {**ANSWER, "thinking": "Hm."}]}, "reasoning", "messages.thinking"),
        ("smollm2", {"question": "Is it wet?", "answer": "It is.", "reasoning": "Hm."}, "reasoning", "reasoning"),
        ("llama3_1", {"messages": AGENT}, "text_beside_tool_calls", None),
        (
            "mistral_nemo",
            {"messages": [*AGENT[:2], {**AGENT[2], "tool_call_id": "call00001"}, ANSWER]},
            "text_beside_tool_calls",
            None,
        ),
        ("smollm2", {"messages": chat("<image>", "a"), "Images": ["cat.png"]}, "Images", "Images"),
        (
            "smollm2",
            {"messages": [{"role": "system", "content": "A"}, *chat("b", "c")], "system": "B"},
            "system",
            "system",
        ),
        ("smollm2", {"messages": chat("a", "b"), "context": "Oslo is wet."}, "context", "context"),
        ("smollm2", {"question": "Which?", "choices": ["rain", "sun"], "answer": "A"}, "choices", "choices"),
        ("smollm2", {"instruction": "Double it.", "input": 21, "output": "Forty-two."}, "input", "input"),
        ("smollm2", {"messages": chat("a", "b"), "tools": "hammer, saw"}, "tools", "tools"),
        ("smollm2", {"prompt": "a", "completion": "b", "system": "Be brief."}, "system", "system"),
        ("smollm2", {"messages": chat("a", "b"), "train_on": [False, False]}, "train_on", "train_on"),
        ("qwen3", {"messages": [{"role": "developer", "content": "a"}, QUESTION, ANSWER]}, "developer", None),
    ],
)
def test_content_that_cannot_be_used_is_refused_until_it_is_ignored(name, columns, part, listed):
    tokenizer = templates.tokenizer_for(name)
    with pytest.raises(ProcFeaturesError, match=rf'Row 0.*ignore=\["{part}"\]'):
        map_with_processor(one(**columns), tokenizer, labels="assistant")
    plan = infer_features(one(**columns), tokenizer, labels="assistant", ignore=[part])
    assert "labels" in plan.features
    assert listed is None or listed in plan.unused


def test_only_the_rows_that_have_an_image_are_bad_rows(smollm, make_image):
    source = Dataset.from_dict({"messages": [chat("a", "b")] * 3, "image": [make_image(8, 8), None, None]})
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        assert len(map_with_processor(source, smollm, on_error="skip")) == 2


def test_named_messages_keep_their_images(smolvlm, make_image, assert_same):
    smolvlm.image_processor.do_image_splitting = False
    source = one(messages=chat("What?", "A cat."), images=[make_image(30, 40)])
    assert_same(map_with_processor(source, smolvlm, inputs="messages")[0], map_with_processor(source, smolvlm)[0])
    assert "pixel_values" not in map_with_processor(source, smolvlm, ignore="images").column_names


def test_the_sample_files(smollm):
    rows = [
        map_with_processor(sample_file(name), smollm, labels="assistant")[0]
        for name in ("value-blocks.jsonl", "query-response.jsonl")
    ]
    assert [learnt(row, smollm) for row in rows] == [[f"The Loire.{END}"], [f"Oslo.{END}", f"The krone.{END}"]]


@pytest.mark.parametrize(
    ("columns", "options", "count"),
    [
        ({"headline": "Rain falls in Paris", "text": "It was wet", "label": 1}, {}, 2),
        ({"a": "one", "b": "two", "words": ["x"], "tokens": ["y"], "text": "z"}, {}, 1),
        ({"ask": "one", "reply": "two"}, ASSISTANT, 2),
        ({"chat": chat("a", "b", "c"), "ideal": "d"}, COMPLETION, 2),
        ({"query": "is it wet in Oslo", "text": "It rains", "score": 0.5}, {}, 2),
        ({"problem": "one", "solution": "two", "answer": "three"}, ASSISTANT, 2),
    ],
)
def test_each_suggested_choice_works(smollm, columns, options, count):
    with pytest.raises(ProcFeaturesError, match="Cannot tell which columns") as caught:
        map_with_processor(one(**columns), smollm, **options)
    choices = [ast.literal_eval(text) for text in re.findall(r"^    inputs=(.*)", str(caught.value), re.MULTILINE)]
    assert len(choices) == count
    for choice in choices:
        assert len(map_with_processor(one(**columns), smollm, inputs=choice, **options)) == 1


def test_metadata_beside_a_labelled_text_is_no_reason_to_refuse(bert):
    others = {"source": "a site about films", "label_text": "very positive indeed", "when": "2020-01-02 10:30"}
    assert infer_features(one(text="A fine film", label=1, **others), bert).unused == list(others)


def test_split_words_keep_their_spaces():
    tokenizer, options = tiny.roberta(), {"processor_kwargs": {"is_split_into_words": True}}
    with pytest.raises(ProcFeaturesError, match="add_prefix_space"):
        map_with_processor(one(words=["Rain", "fell"]), tokenizer, **options)
    spaced = type(tokenizer).from_pretrained(tokenizer.name_or_path, add_prefix_space=True)
    (row,) = map_with_processor(one(words=["Rain", "fell"]), spaced, **options)
    assert spaced.decode(row["input_ids"], skip_special_tokens=True) == " Rain fell"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "query: "}, r"identifier.*dataset.map\(lambda row: \{.text.: 'query: ' \+"),
        ({"ignore": "text", "inputs": "text"}, "in both inputs= and ignore="),
        ({"ignore": "txet.a"}, "starts with none of the columns"),
        ({"ignore": 3}, "a name or a list of names"),
    ],
)
def test_bad_options(bert, options, message):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(one(text="a"), bert, **options)


@pytest.mark.newest
def test_the_cache_tells_what_is_ignored_apart():
    tokenizer, source = templates.tokenizer_for("qwen3"), one(messages=[QUESTION, {**ANSWER, "thinking": "Hm."}])
    rows = [map_with_processor(source, tokenizer, ignore=part)[0] for part in ((), "messages.thinking", "reasoning")]
    assert ["Hm." in tokenizer.decode(row["input_ids"]) for row in rows] == [True, False, False]
