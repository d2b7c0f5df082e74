"""Each answer is trained as it will be generated, and prompts end where generation starts."""

import json
import random
import re

import pytest
from conformance import templates
from conformance.chats import END, chat, learnt, one, sample_file
from datasets import Dataset

from procfeatures import ProcFeaturesError, infer_features, map_with_processor

pytestmark = [pytest.mark.slow, pytest.mark.newest]

THINKING = [
    *chat("Is 91 prime?"),
    {"role": "assistant", "content": "No.", "reasoning_content": "7 times 13."},
    *chat("And 97?"),
    {"role": "assistant", "content": "Yes.", "reasoning_content": "No divisor."},
]


@pytest.fixture(scope="module")
def qwen3():
    return templates.tokenizer_for("qwen3")


def texts(rows, tokenizer):
    return [tokenizer.decode(row["input_ids"]) for row in rows]


@pytest.mark.parametrize("how", ["stored", "stream", "processes"])
def test_a_template_that_rewrites_history_gives_a_row_for_each_answer(qwen3, how):
    source = sample_file("reasoning.jsonl").add_column("id", ["first", "second"])
    expected = [source[0]["messages"][:2], source[0]["messages"], source[1]["messages"]]
    given = source.to_iterable_dataset() if how == "stream" else source
    rows = list(map_with_processor(given, qwen3, labels="assistant", num_proc=2 if how == "processes" else None))
    assert texts(rows, qwen3) == qwen3.apply_chat_template(expected, tokenize=False)
    assert [(row["id"], *learnt(row, qwen3)) for row in rows] == [
        ("first", f"<think>\n91 is 7 times 13.\n</think>\n\nNo.{END}"),
        ("first", f"<think>\nNo prime up to 9 divides it.\n</think>\n\nYes.{END}"),
        ("second", f"<think>\n51 is 3 times 17.\n</think>\n\nNo.{END}"),
    ]
    assert list(rows[0]) == ["id", "input_ids", "attention_mask", "labels"]


def test_the_plan_counts_rows_and_tokens(qwen3):
    source = sample_file("reasoning.jsonl")
    tokens = sum(len(row["input_ids"]) for row in map_with_processor(source, qwen3, labels="assistant"))
    assert f"about 3 rows and {tokens} tokens" in str(infer_features(source, qwen3, labels="assistant"))


def test_the_calls_of_one_turn_share_a_row(qwen3):
    (rows,) = templates.process(qwen3, [(templates.WITH_TOOLS["reasoning and calls"], templates.TOOLS)])
    assert [sum(flag for _, flag in templates.stretches(qwen3, *row)) for row in rows] == [3, 1]


def test_a_lazy_run_refuses_at_once_wherever_the_long_conversation_is(qwen3):
    rows = [chat("a", "b")] * 200
    assert len(map_with_processor(Dataset.from_dict({"messages": rows}), qwen3, labels="assistant", lazy=True)) == 200
    rows[131] = chat("a", "b", "c", "d")
    with pytest.raises(ProcFeaturesError, match=r"Row 131 becomes several rows.*Leave out lazy=True"):
        map_with_processor(Dataset.from_dict({"messages": rows}), qwen3, labels="assistant", lazy=True)


def test_truncation_leaves_out_the_rows_that_it_leaves_without_loss(qwen3):
    source = Dataset.from_dict({"messages": [chat("a", "b", "c " * 99, "d"), chat("e", "f")], "id": [0, 1]})
    rows = map_with_processor(source, qwen3, labels="assistant", processor_kwargs={"max_length": 40})
    assert [(int(row["id"]), learnt(row, qwen3)[0][-len(END) - 1]) for row in rows] == [(0, "b"), (1, "f")]


@pytest.mark.parametrize("labels", ["completion", "all"])
def test_reasoning_that_the_template_deletes_is_learnt_after_the_prompt(labels):
    tokenizer = templates.tokenizer_for("deepseek_r1_distill")
    prompt = tokenizer.apply_chat_template(THINKING[:1], tokenize=False, add_generation_prompt=True)
    answer = "7 times 13.\n</think>\n\nNo.<\uff5cend\u2581of\u2581sentence\uff5c>"
    (row,) = map_with_processor(one(messages=THINKING[:2]), tokenizer, labels=labels)
    assert tokenizer.decode(row["input_ids"]) == prompt + answer
    assert learnt(row, tokenizer) == [answer if labels == "completion" else prompt + answer]


def test_glm_learns_to_stop():
    tokenizer = templates.tokenizer_for("glm4moe")
    cases = [(chat("a", "b"), None), (templates.WITH_TOOLS["last call"], templates.TOOLS)]
    stops = [tokenizer.decode(ids[-1:]) for ((ids, flags),) in templates.process(tokenizer, cases) if flags[-1]]
    assert stops == ["<|user|>", "<|observation|>"]


def test_thinking_is_switched_on_for_reasoning():
    tokenizer = templates.tokenizer_for("qwen3_5_nothink")
    (row,) = map_with_processor(one(messages=THINKING[:2]), tokenizer, labels="assistant")
    assert learnt(row, tokenizer) == [f"7 times 13.\n</think>\n\nNo.{END}"]
    assert "enable_thinking=True" in str(infer_features(one(messages=THINKING), tokenizer, labels="assistant"))
    with pytest.raises(ProcFeaturesError, match=r"enable_thinking=False.*ignore="):
        options = {"enable_thinking": False}
        map_with_processor(one(messages=THINKING), tokenizer, labels="assistant", processor_kwargs=options)


@pytest.mark.parametrize("labels", [None, "all"])
def test_one_text_that_would_lose_reasoning_is_refused(qwen3, labels):
    with pytest.raises(ProcFeaturesError, match=r'reasoning of message 1.*labels="assistant"'):
        map_with_processor(one(messages=THINKING), qwen3, labels=labels)


def test_a_column_of_reasoning(qwen3):
    (row,) = map_with_processor(one(question="Is 91 prime?", thinking="7 times 13.", answer="No."), qwen3)
    assert qwen3.decode(row["input_ids"]) == qwen3.apply_chat_template(THINKING[:2], tokenize=False)


def test_a_processor_gets_each_row_with_its_own_images(smolvlm, make_image):
    smolvlm.image_processor.do_image_splitting = False
    # The generation prompt opens the reasoning, so no row is the template's own text.
    smolvlm.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    messages = [*chat("<image>\nWhat?"), THINKING[1], *chat("And? <image>"), THINKING[3]]
    rows = map_with_processor(one(messages=messages, images=[make_image(40, 60)] * 2), smolvlm, labels="assistant")
    assert [(len(row["pixel_values"]), *learnt(row, smolvlm)) for row in rows] == [
        (1, "7 times 13.</think>No.<end_of_utterance>"),
        (2, "No divisor.</think>Yes.<end_of_utterance>"),
    ]


def test_each_loss_flag(smollm):
    rows = map_with_processor(sample_file("loss-flags.jsonl"), smollm, labels="assistant")
    assert [learnt(row, smollm) for row in rows] == [[f"56.{END}"]] * 5


@pytest.mark.parametrize("flag", [{"do_train": False}, {"weight": 0.5}, {"lossMask": 0}, {"train_detail": [[0, 1]]}])
def test_a_flag_that_cannot_be_applied_is_refused(smollm, flag):
    (name,) = flag
    source = one(messages=json.dumps([*chat("a"), {"role": "assistant", "content": "b", **flag}]))
    with pytest.raises(ProcFeaturesError, match=rf"looks like a loss flag.*ignore=\[.{name}"):
        map_with_processor(source, smollm, labels="assistant")
    assert learnt(map_with_processor(source, smollm, labels="assistant", ignore=name)[0], smollm) == [f"b{END}"]


@pytest.mark.parametrize("name", ["smollm", "smolvlm"])
def test_a_prompt_ends_with_the_generation_prompt(name, request):
    processor = request.getfixturevalue(name)
    source = Dataset.from_dict({"messages": [chat("a " * 60), chat("b"), chat("c", "d")]})
    whole = texts(map_with_processor(source, processor), processor)
    ending = f"{END}\n<|im_start|>assistant\n" if name == "smollm" else "<end_of_utterance>\nAssistant:"
    assert [text.endswith(ending) for text in whole] == [True, True, False]
    cut = map_with_processor(source, processor, processor_kwargs={"max_length": 50})
    assert len(cut[0]["input_ids"]) == 50
    assert texts(cut, processor)[0].endswith(" a" + ending) or texts(cut, processor)[0].endswith(" a " + ending)
    assert texts(cut, processor)[1:] == whole[1:]
    bare = map_with_processor(source, processor, processor_kwargs={"add_generation_prompt": False})
    assert not any(text.endswith(ending) for text in texts(bare, processor))
    with pytest.raises(ProcFeaturesError, match="leaves no room"):
        map_with_processor(source, processor, processor_kwargs={"max_length": 4})


def test_what_earlier_rows_showed_does_not_hide_a_lost_result(gpt2):
    """This template leaves out long tool results, so rows of the same outline differ."""
    gpt2.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role != 'tool' or m.content | length < 20 %}{{ m.content }}"
        "{% endif %}{{ m.tool_calls | tojson if m.tool_calls }}<end>{% endfor %}"
    )
    rows = [json.dumps(templates.WITH_TOOLS["call"]).replace("rain_out", text) for text in ("rain", "rain " * 9)]
    with pytest.raises(ProcFeaturesError, match=r"Row 1.*leaves out some of the text of message 2"):
        map_with_processor(Dataset.from_dict({"messages": rows}), gpt2, labels="assistant")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_nemo", "glm4moe"])
def test_contents_that_repeat_each_other_and_the_template(name):
    tokenizer = templates.tokenizer_for(name)
    generator = random.Random(0)
    words = ["a", "assistant", "weather", "Oslo_in", "tool", "a a", "city", "1 2"]
    cases = []
    for _ in range(40):
        messages = templates.WITH_TOOLS["call"]
        cases.append([{**each, "content": each["content"] and generator.choice(words)} for each in messages])
    for messages, rows in zip(cases, templates.process(tokenizer, [(each, None) for each in cases]), strict=True):
        turns = [text for row in rows for text, flag in templates.stretches(tokenizer, *row) if flag]
        answers = [re.sub(r"<[^<>]+>", "", turn).strip() for turn in turns[1:]]
        assert answers == [messages[3]["content"], messages[5]["content"]]


def test_truncation_does_not_turn_a_prompt_into_an_earlier_question(smollm):
    with pytest.raises(ProcFeaturesError, match="cuts off the whole last message"):
        map_with_processor(one(messages=chat("old " * 60, "a", "New?")), smollm, processor_kwargs={"max_length": 50})


def test_a_system_prompt_may_switch_the_generation_prompt():
    tokenizer = templates.tokenizer_for("smollm3")
    source = one(messages=[{"role": "system", "content": "Be brief. /no_think"}, *chat("Hello?", "Hi", "Well?", "Yes")])
    (row,) = map_with_processor(source, tokenizer, labels="assistant")
    assert tokenizer.decode(row["labels"][row["labels"] != -100]) == "Hi<|im_end|>Yes<|im_end|>"


@pytest.mark.parametrize("test", ["previous.is_error", "previous.content.startswith('Error')"])
def test_a_tools_result_may_switch_the_generation_prompt(test):
    tokenizer = templates.tokenizer_for("qwen2_5")
    tokenizer.chat_template = (
        "{% macro head(previous) %}<|im_start|>assistant\n{% if " + test + " %}[retry]\n{% endif %}{% endmacro %}"
        "{% for m in messages %}"
        "{{ head(messages[loop.index0 - 1]) if m.role == 'assistant' else '<|im_start|>' ~ m.role ~ ' ' }}"
        "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>"
        "{% endfor %}{{ head(messages[-1]) if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "b"}}}]}
    results = [{"content": "Good"}] * 9 + [{"content": "Error 5", "is_error": True}]
    chats = [[*chat("Go"), call, {"role": "tool", **each}, {"role": "assistant", "content": "End"}] for each in results]
    rows = map_with_processor(
        Dataset.from_dict({"messages": list(map(json.dumps, chats))}), tokenizer, labels="assistant"
    )
    assert "[retry]" in tokenizer.decode(rows[9]["input_ids"])
    assert len({tokenizer.decode(row["labels"][row["labels"] != -100]) for row in rows}) == 1
