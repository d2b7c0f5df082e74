"""Preference pairs in one call."""

import json

import pytest
import torch
from conformance import templates
from conformance.chats import END, chat, learnt, one, sample_file

from procfeatures import Collator, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow

SIDES = "chosen_", "rejected_"
PROMPT = chat("Hello", "Hello.", "Seven times eight?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("56.", "54."))
WHOLE = {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]}


@pytest.mark.parametrize(
    "columns",
    [
        WHOLE,
        {**WHOLE, "prompt": "Hello", "messages": WHOLE["chosen"], "score_chosen": 9.0},
        {**WHOLE, "prompt": "Seven times eight?"},
        {**WHOLE, "prompt": PROMPT},
        {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
        {"Prompt": PROMPT, "Chosen": "56.", "Rejected": "54."},
        {"question": "Seven times eight?", "history": [["Hello", "Hello."]], "chosen": "56.", "rejected": "54."},
        {side: [{**each, "id": side} for each in messages] for side, messages in WHOLE.items()},
        {"prompt": PROMPT, "chosen_response": "56.", "rejected_response": "54.", "chosen_model": "a"},
        "sharegpt-preferences.jsonl",
    ],
)
def test_each_layout(smollm, columns):
    source = sample_file(columns) if isinstance(columns, str) else one(**columns)
    (row,) = map_with_processor(source, smollm, labels="completion")
    for prefix, messages in zip(SIDES, WHOLE.values(), strict=True):
        assert row[f"{prefix}input_ids"].tolist() == smollm.apply_chat_template(messages, return_dict=False)
        assert learnt(row, smollm, prefix) == [messages[-1]["content"] + END]
        assert (row[f"{prefix}input_ids"].dtype, row[f"{prefix}labels"].dtype) == (torch.int64, torch.int64)


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "It is", "chosen": " 56 now", "rejected": " 54"},
        {"prompt": "It is", "chosen": "It is 56 now", "rejected": "It is 54"},
        {"chosen": "It is 56 now", "rejected": "It is 54"},
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_strings(gpt2, columns, lazy):
    data = map_with_processor(one(**columns), gpt2, labels="completion", lazy=lazy)
    batch = Collator(data, gpt2)([data[0]])
    row = {name: values[0] for name, values in batch.items()}
    for prefix, answer in zip(SIDES, (" 56 now<|endoftext|>", " 54<|endoftext|>"), strict=True):
        assert (gpt2.decode(row[f"{prefix}input_ids"]), *learnt(row, gpt2, prefix)) == ("It is" + answer, answer)


def test_the_answers_that_both_sides_share_carry_no_loss(smollm):
    (row,) = map_with_processor(one(**WHOLE), smollm, labels="assistant")
    assert learnt(row, smollm, "chosen_") == [f"56.{END}"]


@pytest.mark.newest
@pytest.mark.parametrize("in_one_call", [True, False])
def test_tools_and_a_system_prompt_apply(in_one_call):
    tokenizer = templates.tokenizer_for("qwen2_5")
    source = one(**WHOLE, prompt="Hello", tools=json.dumps(templates.TOOLS), system="Be brief.")
    options = {} if in_one_call else {"inputs": {"prompt": "prompt", "completion": "chosen"}, "prefix": "chosen_"}
    (row,) = map_with_processor(source, tokenizer, labels="completion", **options)
    messages = [{"role": "system", "content": "Be brief."}, *WHOLE["chosen"]]
    expected = tokenizer.apply_chat_template(messages, tools=templates.TOOLS, tokenize=False)
    assert tokenizer.decode(row["chosen_input_ids"]) == expected


@pytest.mark.newest
def test_a_side_that_needs_several_rows_is_refused():
    source = one(chosen=chat("a", "b", "c", "d"), rejected=chat("a", "x", "y", "z"))
    with pytest.raises(ProcFeaturesError, match="differ in several answers"):
        map_with_processor(source, templates.tokenizer_for("qwen3"), labels="completion")


def test_images_are_stored_once(smolvlm, make_image, assert_same):
    smolvlm.image_processor.do_image_splitting = False
    image = make_image(30, 40)
    source = one(image=image, question="What?", chosen="A cat.", rejected="No idea at all.")
    data = map_with_processor(source, smolvlm, labels="completion")
    for prefix, answer in zip(SIDES, ("A cat.", "No idea at all."), strict=True):
        (alone,) = map_with_processor(one(image=image, messages=chat("What?", answer)), smolvlm, labels="completion")
        assert_same({name: data[0].get(prefix + name, data[0].get(name)) for name in alone}, alone)
    assert "chosen_pixel_values" not in data.column_names
    assert Collator(data, smolvlm)([data[0], data[0]])["pixel_values"].shape[:2] == (2, 1)


def test_a_prompt_is_not_taken_for_the_start_of_a_word(gpt2):
    (row,) = map_with_processor(one(prompt="I", chosen="I am", rejected="It is"), gpt2, labels="completion")
    assert gpt2.decode(row["rejected_input_ids"]) == "IIt is<|endoftext|>"


@pytest.mark.parametrize("name", ["smollm", "smolvlm", "bert"])
def test_sides_that_truncation_makes_the_same_are_a_bad_row(name, request):
    processor = request.getfixturevalue(name)
    getattr(processor, "tokenizer", processor).truncation_side = "right"
    source = one(question="Which?", chosen="same " * 60 + "a", rejected="same " * 60 + "b")
    with pytest.raises(ProcFeaturesError, match="found the same tokens in both"):
        map_with_processor(source, processor, processor_kwargs={"max_length": 50, "truncation": True})


def test_an_encoder_reads_the_prompt_and_each_side_as_a_pair(bert):
    (row,) = map_with_processor(one(prompt="Name a colour", chosen="teal", rejected="seven"), bert)
    sides = zip(SIDES, ("teal", "seven"), strict=True)
    expected = {side + name: value for side, text in sides for name, value in bert("Name a colour", text).items()}
    assert {name: value.tolist() for name, value in row.items()} == expected
