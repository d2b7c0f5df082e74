"""`Preprocessor` gives the batch that mapping and `Collator` give."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from conformance import templates
from conformance.chats import chat
from datasets import Dataset

from procfeatures import Collator, Preprocessor, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8)
IMAGES = [PIL.Image.fromarray(PIXELS), PIL.Image.fromarray(PIXELS[:30, :, 0])]
CLIPS = [{"array": np.sin(np.arange(length) / 9).astype("float32"), "sampling_rate": 8000} for length in (4000, 7000)]
CUT = {"processor_kwargs": {"truncation": True, "max_length": 6}}
CASES = [
    ("bert", [{"text": "One"}, {"text": "Two words or more"}], CUT),
    (
        "bert",
        [
            {"Premise": "a", "Hypothesis": "b c", "label": 1, "id": "x"},
            {"Premise": "d e f", "Hypothesis": "g", "label": 0, "id": "y"},
        ],
        {},
    ),
    (
        "bert",
        [{"tokens": ["Timbuktu"], "labels": [2]}, {"tokens": ["a", "b"], "labels": [0, 1]}],
        {"processor_kwargs": {"is_split_into_words": True}},
    ),
    (
        "bert",
        [{"q": "a", "weight": 0.1}, {"q": "b c", "weight": 0.7}],
        {"prefix": "q_", "casts": {"weight": "float16"}},
    ),
    (
        "bert",
        [{"q": "a"}, {"q": "b c"}],
        {"function": lambda batch, tokenizer: tokenizer(["query: " + q for q in batch["q"]])},
    ),
    ("t5", [{"prompt": "a", "completion": "b c"}, {"prompt": "d e f", "completion": "g"}], {"labels": "completion"}),
    (
        "smollm",
        [{"messages": chat("Hi")}, {"messages": chat("a", "b", "And a longer one?"), "system": "Be brief."}],
        {},
    ),
    ("smollm", [{"messages": chat("a", "b")}, {"messages": chat("c", "d e", "f", "g")}], {"labels": "assistant"}),
    ("smollm", [{"prompt": chat("a"), "chosen": "b", "rejected": "c d"}] * 2, {"labels": "completion"}),
    ("vit", [{"image": image} for image in IMAGES], {}),
    ("vit", [{"image": image} for image in IMAGES], {"dtypes": {"pixel_values": "float16"}}),
    ("whisper", [{"audio": clip} for clip in CLIPS], {}),
    ("wav2vec2", [{"audio": clip, "text": "HI"} for clip in CLIPS], {}),
    (
        "smolvlm",
        [{"messages": chat("What?"), "image": IMAGES[0]}, {"messages": chat("And this one?"), "image": IMAGES[1]}],
        {},
    ),
]


def mapped(examples, processor, model=None, **options):
    columns = {name: [example.get(name) for example in examples] for name in {**examples[0], **examples[-1]}}
    data = map_with_processor(Dataset.from_dict(columns), processor, **options)
    return Collator(data, processor, model=model)(list(data))


@pytest.mark.parametrize(("name", "examples", "options"), CASES)
def test_it_equals_mapping_and_collating(name, examples, options, request, assert_same, cache):
    processor = request.getfixturevalue(name)
    if name == "smolvlm":
        processor.image_processor.do_image_splitting = False
    before = copy.deepcopy(examples)
    prepare = Preprocessor(processor, **options)
    batches = [
        prepare(examples[0]),
        prepare(examples),
        prepare(examples[1]),
        pickle.loads(pickle.dumps(prepare))(examples),
    ]
    assert not cache.exists()
    assert repr([example.get("messages") for example in examples]) == repr([each.get("messages") for each in before])
    for batch, given in zip(batches, (examples[:1], examples, examples[1:], examples), strict=True):
        assert_same(batch, mapped(given, processor, **options))


def test_each_way_of_giving_an_image(vit, tmp_path, assert_same):
    image = PIL.Image.fromarray(PIXELS[..., :3])
    exif = image.getexif()
    exif[274] = 6  # It is stored on its side.
    image.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    file = tmp_path / "a.png"
    prepare = Preprocessor(vit)
    expected = dict(vit(PIL.Image.fromarray(PIXELS[..., :3]), return_tensors="pt"))
    for value in (
        file,
        str(file),
        file.read_bytes(),
        PIL.Image.open(file),
        PIXELS[..., :3],
        torch.tensor(PIXELS[..., :3]),
    ):
        assert_same(prepare({"image": value}), expected)


@pytest.mark.newest
def test_requests_of_other_layouts_follow_each_other(assert_same):
    tokenizer = templates.tokenizer_for("qwen3")
    prepare = Preprocessor(tokenizer)
    other_tools = [{"name": "add", "description": "Sum", "parameters": {"properties": {"x": {"default": None}}}}]
    blocks = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    for messages, tools in ((chat("a"), None), (chat("a"), templates.TOOLS), (chat("a"), other_tools), (blocks, None)):
        ids = prepare({"messages": messages, "tools": tools})["input_ids"]
        expected = tokenizer.apply_chat_template(chat("a"), tools=tools, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(ids[0]) == expected


def test_a_batch_of_prompts_generates_what_each_does_alone(smollm):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(smollm), **sizes)).eval()
    prepare = Preprocessor(smollm, model=model)
    assert len(pickle.dumps(prepare)) < len(pickle.dumps(Preprocessor(smollm))) + 100_000
    requests = [{"messages": chat("word " * count), "temperature": 0.5} for count in (1, 9, 4)]
    answers = [
        model.generate(**prepare(each), max_new_tokens=4, do_sample=False)[:, -4:] for each in (*requests, requests)
    ]
    assert torch.equal(torch.cat(answers[:3]), answers[3])


def test_a_request_never_swaps_stdout_under_other_threads(bert):
    prepare = Preprocessor(bert, function=lambda batch, tokenizer: tokenizer(batch["text"]))
    prepare({"text": "a first request"})
    seen = {sys.stdout}
    sys.setprofile(lambda *_: seen.add(sys.stdout))
    try:
        prepare({"text": "another request"})
    finally:
        sys.setprofile(None)
    assert seen == {sys.stdout}


def test_threads_and_the_users_own_calls_do_not_disturb_it(bert):
    prepare = Preprocessor(bert, **CUT)
    texts = [f"{number} " * (number % 9) + "end" for number in range(300)]
    expected = bert(texts, **CUT["processor_kwargs"]).input_ids

    def work(text):
        return prepare({"text": text})["input_ids"][0].tolist()

    bert("a", truncation=True, max_length=3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, texts)) == expected


def test_bad_requests(bert):
    prepare = Preprocessor(bert, on_error="skip")
    with pytest.raises(
        ProcFeaturesError, match=r"Row 1, column 'text': expected a value, found None. Fix or remove the row.$"
    ):
        prepare([{"text": "a"}, {"text": None}])
    for request in ("a", [], ["a"]):
        with pytest.raises(ProcFeaturesError, match="Expected an example such as"):
            prepare(request)
    with pytest.raises(ProcFeaturesError, match="augment= is for training"):
        Preprocessor(bert, augment=abs)
    with pytest.raises(TypeError, match="lazy"):
        Preprocessor(bert, lazy=True)


@pytest.mark.parametrize(
    ("example", "options"),
    [
        (chat("Why?\n\nRain."), {}),
        ({"question": "Why?", "context": "Rain."}, {}),
        ({"instruction": "Why?", "input": "Rain.", "output": None}, {}),
        ({"instruction": "Why?", "input": "Rain.", "output": ""}, {}),
        ({"ask": "Why?\n\nRain."}, {"inputs": {"instruction": "ask", "output": "reply"}}),
        ({"ask": chat("Why?\n\nRain.")}, {"inputs": {"prompt": "ask", "completion": "reply"}}),
    ],
)
def test_a_question_is_served_as_it_was_trained(smollm, example, options):
    expected = smollm.apply_chat_template(chat("Why?\n\nRain."), add_generation_prompt=True, return_dict=False)
    assert Preprocessor(smollm, **options)(example)["input_ids"].tolist() == [expected]


@pytest.mark.newest
def test_a_blank_value_does_not_decide_for_later_requests():
    tokenizer = templates.tokenizer_for("qwen3")
    prepare = Preprocessor(tokenizer)
    batches = [prepare({"messages": chat("a"), "apis": apis}) for apis in ("", json.dumps(templates.TOOLS))]
    assert ["weather" in tokenizer.decode(batch["input_ids"][0]) for batch in batches] == [False, True]
