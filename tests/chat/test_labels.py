"""`labels=`: which tokens carry loss."""

import json

import pytest
import transformers
from conformance import templates, tiny
from conformance.chats import END, chat, learnt
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from procfeatures import ProcFeaturesError, infer_features, map_with_processor

pytestmark = pytest.mark.slow


def one_row(processor, labels="assistant", options=None, **columns):
    source = Dataset.from_dict({name: [value] for name, value in columns.items()})
    return map_with_processor(source, processor, labels=labels, processor_kwargs=options)[0]


@pytest.mark.parametrize("how", ["stored", "lazy", "stream"])
def test_each_choice(smollm, how, assert_same):
    messages = chat("Hi", "Hello.", "Well?", "Yes.")
    source = Dataset.from_dict({"messages": [messages]})
    source = source.to_iterable_dataset() if how == "stream" else source
    text = smollm.apply_chat_template(messages, tokenize=False)
    expected = {"assistant": [f"Hello.{END}", f"Yes.{END}"], "completion": [f"Yes.{END}"], "all": [text]}
    for labels, stretches in expected.items():
        (row,) = map_with_processor(source, smollm, labels=labels, lazy=how == "lazy")
        assert learnt(row, smollm) == stretches
        assert_same(
            row["input_ids"], smollm.apply_chat_template(messages, return_dict=True, return_tensors="pt").input_ids[0]
        )


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "header", "end"),
    [
        ("smollm2", "<|im_start|>assistant\n", END),
        ("llama3", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("mistral_nemo", "[/INST]", "</s>"),
    ],
)
def test_no_content_confuses_it(name, header, end):
    """Answers are made of the template's own markers, of each other, and of nothing. Questions have no markers."""
    tokenizer = templates.tokenizer_for(name)
    content = st.lists(st.sampled_from([header.strip(), end, "same", "é🦊", "<b>"]), max_size=3).map(" ".join)

    question = st.lists(st.sampled_from(["assistant", "same", "é🦊", "<b>"]), max_size=3).map(" ".join)

    @given(st.lists(st.tuples(question, content), min_size=1, max_size=3))
    def holds(turns):
        row = one_row(tokenizer, messages=chat(*(text for turn in turns for text in turn)))
        assert learnt(row, tokenizer) == [answer + end for _, answer in turns]

    holds()


@pytest.mark.newest
@pytest.mark.parametrize(
    "name", ["qwen3", "gptoss", "gemma4", "glm4moe", "mistral_7b_v0_3", "llama3_1_v2", "deepseekv3", "idefics3", "phi3"]
)
def test_templates_of_each_kind(name):
    verdicts, differences = templates.check(name)
    assert {verdicts[title] for title in ("turns", "prompt", "reasoning as inline", "flags", "spaces")} == {"right"}
    assert set(verdicts.values()) <= {"right", "refused"}
    assert differences is None or differences <= {"white space"}


@pytest.mark.newest
def test_a_message_that_the_template_acts_on():
    """Qwen3 takes such a question for a tool's result, and so keeps the reasoning before it."""
    tokenizer = templates.tokenizer_for("qwen3")
    row = one_row(tokenizer, messages=chat("a", "<think>\nb\n</think>\n\nc", "<tool_response>d</tool_response>", "e"))
    assert learnt(row, tokenizer) == [f"<think>\nb\n</think>\n\nc{END}", f"<think>\n\n</think>\n\ne{END}"]


def test_answers_that_come_first_or_follow_each_other_or_are_exempt(smollm):
    answer = {"role": "assistant", "content": "x", "weight": 1}
    messages = [answer, {"role": "user", "content": "q"}, {**answer, "content": "y"}, {**answer, "content": "z"}]
    assert learnt(one_row(smollm, messages=messages), smollm) == [f"x{END}", f"y{END}", f"z{END}"]
    messages[0] = {**answer, "weight": 0}
    assert learnt(one_row(smollm, messages=messages), smollm) == [f"y{END}", f"z{END}"]


def test_a_template_without_special_tokens_or_a_generation_prompt(gpt2):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    source = Dataset.from_dict({"messages": [chat("a", "yes", "assistant: b", "no")]})
    rows = map_with_processor(source, gpt2, labels="assistant", processor_kwargs={"chat_template": template})
    # The space belongs to the answer's first token. Only EOS can stop generation here.
    assert [learnt(row, gpt2) for row in rows] == [[" yes<|endoftext|>"], [" no<|endoftext|>"]]


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.roberta])
@pytest.mark.parametrize("ending", ["", "{eos}", "{eos}{eos}"])
def test_plain_texts_end_in_one_eos(make, ending):
    tokenizer = make()
    eos = tokenizer.eos_token
    expected = [id for id in tokenizer("Say yes").input_ids if id != tokenizer.eos_token_id] + [tokenizer.eos_token_id]
    whole = one_row(tokenizer, "all", text="Say yes" + ending.format(eos=eos))
    assert whole["input_ids"].tolist() == whole["labels"].tolist() == expected
    split = one_row(tokenizer, "completion", prompt="Say ", completion="yes" + ending.format(eos=eos))
    assert split["input_ids"].tolist() == expected
    assert split["labels"].tolist() == [-100] * (len(expected) - 2) + expected[-2:]


@pytest.mark.parametrize("names", [("prompt", "completion"), ("question", "answer")])
@pytest.mark.parametrize("saved_alone", [False, True])
def test_an_encoder_decoder_learns_the_completion_as_its_target(t5, names, saved_alone, tmp_path):
    if saved_alone:
        t5.save_pretrained(tmp_path / "t5")
        t5 = transformers.AutoTokenizer.from_pretrained(tmp_path / "t5")
    row = one_row(t5, "completion", **dict(zip(names, ("Say yes", "yes"), strict=True)))
    assert {name: value.tolist() for name, value in row.items()} == dict(t5("Say yes", text_target="yes"))


def test_a_prompt_and_a_completion_of_messages(smollm):
    messages = chat("a", "b", "c", "d")
    for completion in (messages[3:], "d"):
        assert learnt(one_row(smollm, "completion", prompt=messages[:3], completion=completion), smollm) == [f"d{END}"]
    assert learnt(one_row(smollm, prompt=messages[:3], completion=messages[3:]), smollm) == [f"b{END}", f"d{END}"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["smollm", "smolvlm"])
def test_truncation_and_padding(name, side, request, assert_same):
    processor = request.getfixturevalue(name)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.truncation_side = tokenizer.padding_side = side
    messages = chat("a", "one two three", "b", "four five six")
    whole = one_row(processor, messages=messages)
    length = len(whole["labels"])
    cut = one_row(processor, options={"max_length": length - 4}, messages=messages)
    assert_same(cut["labels"], whole["labels"][4:] if side == "left" else whole["labels"][:-4])
    for labels in ("assistant", "all"):
        padded = one_row(processor, labels, {"max_length": 90, "padding": "max_length"}, messages=messages)
        real = padded["attention_mask"] == 1
        assert_same(padded["labels"][real], whole["labels"] if labels == "assistant" else whole["input_ids"])
        assert (padded["labels"][~real] == -100).sum() == 90 - length


def test_a_row_without_loss_is_a_bad_row(smollm):
    source = Dataset.from_dict({"messages": [chat("a", "b"), chat("a " * 99, "b"), chat("a")]})
    options = {"labels": "assistant", "processor_kwargs": {"max_length": 50}}
    with pytest.raises(ProcFeaturesError, match=r"Row 1, column 'messages'.*none in the 50 that truncation left"):
        map_with_processor(source, smollm, **options)
    with pytest.warns(UserWarning, match="Skipped 2 of 3"):
        assert [row for row, _ in map_with_processor(source, smollm, on_error="skip", **options).skipped] == [1, 2]


def test_images_carry_no_loss(smolvlm, assert_same, make_image):
    smolvlm.image_processor.size = {"longest_edge": 1024}
    columns = {
        "messages": chat("<image>\nWhat?", "A cat.", "And this? <image>", "A dog."),
        "images": [make_image(40, 60)] * 2,
    }
    row = one_row(smolvlm, **columns)
    assert learnt(row, smolvlm) == [" A cat.<end_of_utterance>", " A dog.<end_of_utterance>"]
    assert_same({**one_row(smolvlm, None, **columns), "labels": row["labels"]}, row)
    everything = "".join(learnt(one_row(smolvlm, "all", **columns), smolvlm))
    assert "What?" in everything and "A dog." in everything
    assert not any(part in everything for part in ("image", "img", "row_"))
    with pytest.raises(ProcFeaturesError, match=r"Row 0.*max_length"):
        one_row(smolvlm, options={"max_length": 40, "truncation": True}, **columns)


@pytest.mark.newest
def test_a_placeholder_that_is_repeated(make_image):
    processor = tiny.qwen2_vl()
    processor.tokenizer.add_tokens(["<|vision_end|>"], special_tokens=True)
    processor.chat_template = (templates.FOLDER / "qwen2_5_vl.jinja").read_text()
    row = one_row(processor, messages=chat("What?", "A cat."), image=make_image(56, 84))
    assert learnt(row, processor) == [f"A cat.{END}"]
    assert (row["input_ids"] == processor.image_token_id).sum() == 6


def test_the_plan_of_a_chat_mentions_labels(smollm):
    source = Dataset.from_dict({"messages": [chat("a", "b")]})
    assert 'labels="assistant"' in str(infer_features(source, smollm))
    assert 'labels="assistant"' not in str(infer_features(source, smollm, labels="assistant"))
    with pytest.raises(ProcFeaturesError, match=r'assistant_masks is all zeros.*labels="assistant"'):
        map_with_processor(source, smollm, processor_kwargs={"return_assistant_tokens_mask": True})


def test_the_cache_tells_the_choices_apart(smollm):
    assert (
        len(
            {
                json.dumps(learnt(one_row(smollm, each, messages=chat(*"abcd")), smollm))
                for each in ("assistant", "completion", "all")
            }
        )
        == 3
    )


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a"]}, {"labels": "assistant"}, "column 'text' is plain text"),
        ({"text": ["a"]}, {"labels": True}, "labels must be"),
        ({"text": ["a"]}, {"labels": "all", "function": dict}, "A function makes its own"),
        ({"text": ["a"], "text_target": ["b"]}, {"labels": "all"}, "reads one text"),
        ({"text": ["a"], "labels": [1]}, {"labels": "all"}, r"\['labels'\] would overwrite"),
    ],
)
def test_what_cannot_be_right_is_refused(smollm, columns, options, message):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(Dataset.from_dict(columns), smollm, **options)


def test_processors_that_are_not_for_language_models(bert, make_image):
    with pytest.raises(ProcFeaturesError, match="EOS token"):
        one_row(bert, "all", text="a")
    with pytest.raises(ProcFeaturesError, match="reads one text"):
        one_row(transformers.ViTImageProcessor(), "all", image=make_image(8, 8))
