"""Conversations as people store them give what the same clean messages give."""

import base64
import copy
import json

import pytest
import torch
from conformance import templates, tiny
from datasets import Dataset, DatasetDict, load_dataset

from procfeatures import Collator, ProcFeaturesError, infer_features, map_with_processor

pytestmark = pytest.mark.slow

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add.\n\n1 and 2"},
    {"role": "assistant", "content": "3"},
]
SHAREGPT = [{"from": "human", "value": "Add.\n\n1 and 2"}, {"from": "gpt", "value": "3"}]


def process(processor, columns, **options):
    return map_with_processor(
        Dataset.from_dict({name: [value] for name, value in columns.items()}), processor, **options
    )


def text_of(processor, columns, **options):
    return processor.decode(process(processor, columns, **options)[0]["input_ids"])


@pytest.mark.parametrize("labels", [None, "assistant"])
@pytest.mark.parametrize(
    "columns",
    [
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]},
        {"conversations": SHAREGPT, "system": "Be brief."},
        {"conversations": json.dumps(SHAREGPT), "system": "Be brief."},
        {
            "messages": [{"role": "Human", "content": "Add.\n\n1 and 2"}, {"role": "model", "content": "3"}],
            "system": "Be brief.",
        },
        {"prompt": MESSAGES[:2], "completion": MESSAGES},
        {"source": "oasst", "chat": MESSAGES},
        *({"messages": [*MESSAGES[:2], {"role": role, "content": "3"}]} for role in (" Assistant: ", "\uff47pt.")),
        {"messages": json.dumps(MESSAGES)},
        {"turns": {key: [message[key] for message in MESSAGES] for key in ("role", "content")}},
        {"messages": [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]},
        {"instruction": "Add.", "input": "1 and 2", "output": "3", "system": "Be brief."},
        {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
        {"prompt": MESSAGES[1]["content"], "completion": MESSAGES},
        {"Instruction": "Add.", "\ufeffINPUT": "1 and 2", " output ": "3", "System Prompt": "Be brief."},
        {
            "instruction": "Add.",
            "question": "1 and 2",
            "answer": "3",
            "system": [{"type": "text", "text": "Be brief."}],
        },
        {"question": "Add.", "passages": ["1 and 2"], "answer": "3", "system": MESSAGES[0], "reasoning": "off"},
        {
            "messages": MESSAGES,
            "question": "1 and 2",
            "video": "dQw4w9",
            "speech": "formal",
            "reasoning": "A fine sum.",
        },
        {"messages": [{**each, "sentiment_analysis": "calm", "masked_entities": 0} for each in MESSAGES]},
        {"input": "Add.\n\n1 and 2", "output": "3", "system": "Be brief."},
        {"query": "Add.\n\n1 and 2", "response": "3", "system_prompt": "Be brief.", "history": []},
        {"Messages": [{"Role": each["role"], "Content ": each["content"]} for each in MESSAGES]},
        {"messages": [{"role": each["role"], "text": each["content"]} for each in MESSAGES]},
        *(
            {"messages": [{**each, "content": [{"type": "text", key: each["content"]}]} for each in MESSAGES]}
            for key in ("value", "content")
        ),
    ],
)
def test_each_form(smollm, columns, labels, assert_same):
    found, expected = (process(smollm, each, labels=labels)[0] for each in (columns, {"messages": MESSAGES}))
    assert_same({name: found[name] for name in expected}, expected)
    assert smollm.decode(found["input_ids"]) == smollm.apply_chat_template(MESSAGES, tokenize=False)


def test_a_text_column_still_wins_unless_turns_are_asked_for(smollm):
    columns = {"instruction": "a", "input": None, "output": "b", "text": "a b"}
    assert text_of(smollm, columns) == "a b"
    assert "user\na<|im_end|>" in text_of(smollm, columns, labels="assistant")


def test_a_prefix_lets_a_row_hold_several_texts(bert, assert_same):
    texts = {"anchor": ["a", "a b c"], "positive": ["a b c d e", "b"]}
    data = Dataset.from_dict(texts)
    for name in texts:
        data = map_with_processor(data, bert, inputs=name, prefix=f"{name}_")
    expected = {
        f"{n}_{key}": value for n in texts for key, value in bert(texts[n], padding=True, return_tensors="pt").items()
    }
    assert_same(Collator(data, bert)(list(data)), expected)
    assert (data.features["anchor_input_ids"].feature.dtype, data[0]["anchor_input_ids"].dtype) == (
        "int32",
        torch.int64,
    )


def test_mapping_twice_overwrites_nothing(bert):
    once = map_with_processor(Dataset.from_dict({"a": ["a"], "b": ["b"]}), bert, inputs="a")
    with pytest.raises(ProcFeaturesError, match=r"'input_ids'.* would overwrite.*prefix="):
        map_with_processor(once, bert, inputs="b")


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
AS_TEXT = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def with_call(call):
    return [
        MESSAGES[1],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
    ]


@pytest.mark.newest
@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5"])
def test_tools_and_arguments_as_json(name):
    tokenizer = templates.tokenizer_for(name)
    expected = tokenizer.apply_chat_template(
        with_call(CALL), tools=templates.TOOLS, tokenize=False, add_generation_prompt=True
    )
    called = [
        SHAREGPT[0],
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "rain"},
    ]
    by_role = [MESSAGES[1], {"role": "function_call", "content": called[1]["value"]}, with_call(CALL)[2]]
    assert text_of(tokenizer, {"messages": by_role, "functions": json.dumps(templates.TOOLS)}) == expected
    assert text_of(tokenizer, {"chat": by_role, "offered": templates.TOOLS}, inputs="chat") == expected
    for messages in (with_call(CALL), with_call(AS_TEXT), called):
        for tools in (templates.TOOLS, json.dumps(templates.TOOLS), list(map(json.dumps, templates.TOOLS))):
            assert text_of(tokenizer, {"messages": messages, "tools": tools}) == expected


@pytest.mark.newest
def test_an_answer_that_is_the_json_of_calls_is_learnt_as_calls():
    tokenizer = templates.tokenizer_for("qwen2_5")
    asked = {"query": MESSAGES[1]["content"], "tools": json.dumps(templates.TOOLS)}

    def expected(answer):
        return tokenizer.apply_chat_template([MESSAGES[1], answer], tools=templates.TOOLS, tokenize=False)

    for functions in ([CALL["function"]], [CALL["function"]] * 2):
        answer = {**with_call(CALL)[1], "tool_calls": [CALL] * len(functions)}
        assert text_of(tokenizer, {**asked, "response": json.dumps(functions)}) == expected(answer)
    for other in (json.dumps({**CALL["function"], "name": "not a tool"}), "[]", '{"name": "Ada"}'):
        assert text_of(tokenizer, {**asked, "response": other}) == expected({"role": "assistant", "content": other})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"messages": MESSAGES, "tools": templates.TOOLS}, "Row 0.*template ignores tools"),
        ({"messages": with_call(CALL)}, "Row 0.*leaves out a tool call in message 1"),
        (
            {"messages": MESSAGES, "chat_template_kwargs": {"persona": "pirate"}},
            "'persona', which the chat template would",
        ),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "found one from 'narrator'"),
        ({"messages": "[{oops"}, "expected messages as JSON"),
    ],
)
def test_what_would_vanish_is_refused(smollm, columns, message):
    with pytest.raises(ProcFeaturesError, match=message):
        process(smollm, columns)


@pytest.mark.parametrize("tools", [None, "", "[]"])
def test_rows_without_tools_need_no_template_that_takes_them(smollm, tools):
    assert text_of(smollm, {"messages": MESSAGES, "tools": tools}) == text_of(smollm, {"messages": MESSAGES})


@pytest.mark.parametrize("given", [False, True])
def test_whatever_the_template_takes_reaches_it(gpt2, given):
    template = "{{ persona }} {{ mood }}{% for m in messages %}"
    template += "{% if m %}{% set said = m.content %}{% endif %} {{ said }}{% endfor %}"
    options = {"processor_kwargs": {"mood": "calm", **({"chat_template": template} if given else {})}}
    gpt2.chat_template = None if given else template
    columns = {"messages": [MESSAGES[2:]] * 2, "persona": ["cook", "poet"], "said": ["x", "y"]}
    source = Dataset.from_dict({**columns, "chat_template_kwargs": [None, '{"mood": "wild"}']})
    data = map_with_processor(source, gpt2, **options)
    assert [(gpt2.decode(row["input_ids"]), row["said"]) for row in data] == [
        ("cook calm 3", "x"),
        ("poet wild 3", "y"),
    ]


def test_rendered_text_gets_no_second_bos():
    tokenizer = tiny.roberta()
    expected = tokenizer(["a", "b", "c"]).input_ids
    rendered = Dataset.from_dict({"text": ["<s>a</s>", "<s>b", "c"]})
    assert map_with_processor(rendered, tokenizer).with_format(None)[:]["input_ids"] == expected
    assert "no second one" in str(infer_features(rendered, tokenizer))
    pages = ["<s>struck out</s>", "b", "c"]
    found = map_with_processor(Dataset.from_dict({"text": pages}), tokenizer).with_format(None)
    assert found[:]["input_ids"] == tokenizer(pages).input_ids


def test_max_length_alone_cuts_messages(smollm):
    assert len(process(smollm, {"messages": MESSAGES}, processor_kwargs={"max_length": 7})[0]["input_ids"]) == 7


@pytest.fixture
def vlm(smolvlm):
    smolvlm.image_processor.do_image_splitting = False
    return smolvlm


def asking(block):
    return {"messages": [{"role": "user", "content": [block, {"type": "text", "text": "What?"}]}]}


def test_each_way_of_giving_an_image(vlm, tmp_path, assert_same, encoded, make_image):
    image = make_image(30, 40)
    image.save(tmp_path / "a.png")
    data = base64.b64encode(encoded(image)).decode()
    uri = f"data:image/png;base64,{data}"
    expected = process(vlm, {**asking({"type": "image"}), "images": [image]})[0]
    for columns in (
        asking({"type": "image", "base64": data}),
        asking({"type": "image", "url": uri}),
        asking({"type": "image_url", "image_url": {"url": uri}}),
        asking({"type": "image_url", "image_url": str(tmp_path / "a.png")}),
        {"messages": [{"role": "user", "content": "What?"}], "images": [image]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": image},
    ):
        assert_same(process(vlm, columns)[0], expected)


def test_special_tokens_may_be_turned_off_for_a_multimodal_template(vlm, assert_same, make_image):
    columns = {**asking({"type": "image"}), "images": [make_image(30, 40)]}
    assert_same(process(vlm, columns, processor_kwargs={"add_special_tokens": False})[0], process(vlm, columns)[0])


@pytest.mark.newest
@pytest.mark.parametrize(
    ("options", "frames"), [({"num_frames": 4}, 4), ({"fps": 2}, 6), ({"videos_kwargs": {"num_frames": 8}}, 8)]
)
def test_a_video_in_a_chat_is_sampled(tmp_path, options, frames, video_file):
    processor = tiny.qwen2_vl()
    processor.chat_template = (templates.FOLDER / "qwen2_5_vl.jinja").read_text()
    columns = asking({"type": "video", "path": video_file(tmp_path / "a.mp4", 12, 56, 56)})
    assert process(processor, columns, processor_kwargs=options)[0]["video_grid_thw"][0] == frames // 2


@pytest.mark.newest
def test_a_stream_of_json_messages(smollm, tmp_path, assert_same):
    rows = [{"messages": [{**MESSAGES[1], "name": None}, {**MESSAGES[2], "weight": 1}]}] * 2
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stored, stream = (
        load_dataset("json", data_files=str(tmp_path / "a.jsonl"), split="train", streaming=s) for s in (False, True)
    )
    assert_same(*(list(map_with_processor(source, smollm, labels="assistant")) for source in (stream, stored)))


@pytest.mark.newest
@pytest.mark.parametrize("name", ["mistral_nemo", "glm4moe", "llama3_1", "qwen3_vl"])
@pytest.mark.parametrize("result", [{"sky": "rain_out"}, [{"sky": "rain_out"}]])
def test_a_result_that_is_a_structure_is_shown_and_not_learnt(name, result):
    messages, tokenizer = copy.deepcopy(templates.WITH_TOOLS["call"]), templates.tokenizer_for(name)
    messages[2]["content"] = result
    (rows,) = templates.process(tokenizer, [(messages, None)])
    runs = [run for row in rows for run in templates.stretches(tokenizer, *row)]
    assert {flag for text, flag in runs if json.dumps(result) in text} == {False}
    assert ["_in" in text and "_out" not in text for text, flag in runs if flag] == [True] * 3


@pytest.mark.newest
def test_openais_older_calls():
    tokenizer = templates.tokenizer_for("qwen2_5")
    older = [
        MESSAGES[1],
        {"role": "assistant", "content": "", "function_call": AS_TEXT["function"]},
        {"role": "function", "content": "rain"},
    ]
    assert text_of(tokenizer, {"messages": older}) == text_of(tokenizer, {"messages": with_call(CALL)})


@pytest.mark.newest
@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "developer", "content": "a"}, "leaves out message 1, whose role is 'developer'"),
        ({"role": "assistant", "content": [{"type": "chart", "of": "a"}]}, r"block of type 'chart'.*ignore=\[.chart"),
        ({"role": "assistant", "content": "a", "function_calls": "f()"}, r"'function_calls' of message 1.*ignore="),
        ({"role": "assistant", "content": "Tags: <think>a</think> b"}, "leaves out some of the text of message 1"),
        ({"role": "assistant", "content": "<think>Let me see"}, "never closes it"),
        ({"role": "assistant", "content": [{"type": "text", "words": "a"}]}, 'expected a string under "text"'),
        ({"role": "assistant", "content": 42}, "expected text or blocks"),
    ],
)
def test_a_message_that_would_vanish(message, error):
    with pytest.raises(ProcFeaturesError, match=error):
        process(templates.tokenizer_for("qwen3"), {"messages": json.dumps([MESSAGES[1], message])})


def test_tools_for_all_rows_that_the_template_ignores(smollm):
    with pytest.raises(ProcFeaturesError, match="ignores tools"):
        process(smollm, {"messages": MESSAGES}, processor_kwargs={"tools": templates.TOOLS})


@pytest.mark.parametrize("others", [{"cast": [{"role": "lead", "name": "x"}]}, {"chosen": 1, "rejected": 0}])
def test_columns_that_only_look_like_a_dialogue(smollm, others):
    assert text_of(smollm, {"plot": "a", **others}) == "a"


@pytest.mark.newest
def test_other_ways_of_storing_an_answer_that_calls_tools():
    tokenizer = templates.tokenizer_for("qwen2_5")
    question, answer, result = with_call(CALL)
    expected = text_of(tokenizer, {"messages": [question, {**answer, "content": "Wait."}, result]})
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}
    anthropic = [
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "rain"}]},
    ]
    swift = [
        {"role": "assistant", "content": "Wait."},
        {"role": "tool_call", "content": json.dumps(CALL["function"])},
        {"role": "tool_response", "content": "rain"},
    ]
    for messages in (anthropic, swift):
        assert text_of(tokenizer, {"messages": json.dumps([question, *messages])}) == expected


@pytest.mark.newest
def test_tools_and_reasoning_are_put_in_the_form_of_gpt_oss():
    tokenizer = templates.tokenizer_for("gptoss")
    messages = [MESSAGES[1], {**MESSAGES[2], "thinking": "Hm."}]
    expected = tokenizer.apply_chat_template(messages, tools=templates.TOOLS, tokenize=False)
    channels = [{**MESSAGES[2], "channel": "analysis", "content": "Hm."}, {**MESSAGES[2], "channel": "final"}]
    function = templates.TOOLS[0]["function"]
    assert text_of(tokenizer, {"messages": [MESSAGES[1], *channels], "functions": [function]}) == expected
    with pytest.raises(ProcFeaturesError, match="leaves out 'city' of the tools"):
        process(tokenizer, {"messages": messages, "tools": [{**function, "parameters": {"city": {"type": "str"}}}]})


@pytest.mark.newest
def test_a_tool_without_parameters_does_not_hide_the_column():
    tokenizer = templates.tokenizer_for("qwen2_5")
    assert "clock" in text_of(tokenizer, {"messages": MESSAGES, "functions": '[{"name": "clock"}]'})


def test_each_split_has_its_own_system_prompts_and_inputs(smollm):
    train = Dataset.from_dict({"instruction": ["Add."], "input": [None], "output": ["3"]})
    test = Dataset.from_dict({"instruction": ["Add."], "input": ["1 and 2"], "output": ["3"], "system": ["Be brief."]})
    for splits in (DatasetDict(train=train, test=test), DatasetDict(test=test, train=train)):
        ids = map_with_processor(splits, smollm)["test"][0]["input_ids"]
        assert smollm.decode(ids) == smollm.apply_chat_template(MESSAGES, tokenize=False)
