"""Processors with several parts."""

import copy

import pytest
import transformers
from datasets import Dataset, Image, List

from procfeatures import Collator, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow

PT = {"return_tensors": "pt"}


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_audio_and_transcript(name, request, assert_rows, speech_dataset):
    processor, source = request.getfixturevalue(name), speech_dataset([0.4, 1.1, 0.7])
    expected = [processor(audio=[r["audio"]["array"]], text=[r["sentence"]], sampling_rate=16000, **PT) for r in source]
    processed = map_with_processor(source, processor)
    assert_rows(processed, expected)
    assert set(processed.column_names) == set(expected[0])


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
@pytest.mark.parametrize("nested", [False, True])
def test_each_option_reaches_its_own_side(name, nested, request, assert_rows, speech_dataset):
    processor, source = request.getfixturevalue(name), speech_dataset([0.4])
    text = {"padding": "max_length", "max_length": 448, "truncation": True}
    options = {**({"text_kwargs": text} if nested else text), "audio_kwargs": {"return_attention_mask": True}}
    audio = processor.feature_extractor(
        [source[0]["audio"]["array"]], sampling_rate=16000, return_attention_mask=True, **PT
    )
    labels = processor.tokenizer([source[0]["sentence"]], **text, **PT).input_ids
    assert_rows(map_with_processor(source, processor, processor_kwargs=options), [{**audio, "labels": labels}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processor_kwargs": {"audio_kwargs": {"trunction": True}}}, "Did you mean 'truncation'"),
        ({"processor_kwargs": {"images_kwargs": {"size": 3}}}, "would ignore"),
        ({"processor_kwargs": {"truncation": True}, "inputs": {"audio": "audio"}}, '"audio_kwargs"'),
        ({"inputs": {"audio": "audio", "text_target": "sentence"}}, "ignores the input 'text_target'"),
        ({"inputs": {"audio": "audio", "images": "sentence"}}, "would ignore the input 'images'"),
        ({"inputs": ["audio", "sentence"]}, "Say which argument"),
    ],
)
def test_what_would_be_ignored_is_an_error(whisper, options, message, speech_dataset):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(speech_dataset([0.4]), whisper, **options)


def test_a_file_name_is_not_taken_for_a_transcript(whisper, speech_dataset):
    with pytest.raises(ProcFeaturesError, match=r"inputs=\{'audio': 'audio'\}"):
        map_with_processor(speech_dataset([0.4]).rename_column("sentence", "file"), whisper)


@pytest.mark.parametrize("name", ["CLIPProcessor", "TrOCRProcessor"])
def test_image_and_text(name, bert, assert_rows, image_dataset, texts):
    processor = getattr(transformers, name)(image_processor=transformers.CLIPImageProcessor(), tokenizer=bert)
    source = image_dataset(3).add_column("caption", texts(3))
    options = {"truncation": True, "max_length": 6, "images_kwargs": {"do_normalize": False}}
    expected = [
        processor(images=[row["image"]], text=[row["caption"]], **copy.deepcopy(options), **PT) for row in source
    ]
    assert_rows(map_with_processor(source, processor, processor_kwargs=options), expected)
    with pytest.raises(ProcFeaturesError, match="Row 0, column 'image': expected a value, found None"):
        map_with_processor(Dataset.from_dict({"image": [None], "text": ["a"]}).cast_column("image", Image()), processor)


@pytest.fixture
def vlm(smolvlm):
    smolvlm.image_processor.size = {"longest_edge": 64}
    smolvlm.image_processor.max_image_size = {"longest_edge": 32}
    return smolvlm


@pytest.fixture
def albums(encoded, make_image):
    def albums(counts):
        images = [[make_image(40, 30 + 30 * n, n) for n in range(count)] for count in counts]
        source = Dataset.from_dict({"images": [[{"bytes": encoded(each)} for each in row] for row in images]})
        return source.cast_column("images", List(Image())), images

    return albums


def test_several_images_in_a_row_and_rows_with_none(vlm, albums, assert_rows, assert_same):
    source, images = albums([0, 2, 1])
    prompts = ["<image>" * len(row) + "Describe." for row in images]
    processed = map_with_processor(source.add_column("text", prompts), vlm)
    assert_rows(
        processed, [vlm(text=[t], images=[p] if p else None, **PT) for t, p in zip(prompts, images, strict=True)]
    )
    assert processed[0]["pixel_values"] is None
    collate = Collator(processed, vlm)
    assert_same(collate(list(processed)), dict(vlm(text=prompts, images=images, padding=True, **PT)))
    assert set(collate([processed[0]])) == {"input_ids", "attention_mask"}


def test_messages_with_images(vlm, albums, assert_rows):
    def conversation(images, fill):
        blocks = [{"type": "image", **({"image": image} if fill else {})} for image in images]
        return [{"role": "user", "content": [*blocks, {"type": "text", "text": "What is this?"}]}]

    source, photos = albums([1, 0, 2])
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True, **PT}
    expected = [vlm.apply_chat_template([conversation(row, True)], **options) for row in photos]
    source = source.add_column("messages", [conversation(row, False) for row in photos])
    assert_rows(map_with_processor(source, vlm, processor_kwargs={"add_generation_prompt": True}), expected)
    mismatched = albums([2])[0].add_column("messages", [conversation([None], False)])
    with pytest.raises(ProcFeaturesError, match=r"Row 0.*1 .* blocks to fill, and the row 2"):
        map_with_processor(mismatched, vlm)


def test_messages_that_name_their_own_files(vlm, tmp_path, assert_rows, make_image):
    make_image(30, 30).convert("CMYK").save(tmp_path / "a.tiff")
    content = [{"type": "image", "path": str(tmp_path / "a.tiff")}, {"type": "text", "text": "Hi"}]
    processed = map_with_processor(Dataset.from_dict({"messages": [[{"role": "user", "content": content}]]}), vlm)
    content[0] = {"type": "image", "image": make_image(30, 30)}
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True, **PT}
    expected = vlm.apply_chat_template([[{"role": "user", "content": content}]], **options)
    assert_rows(processed, [expected])


def test_plain_string_content_reaches_a_multimodal_template(vlm):
    processed = map_with_processor(Dataset.from_dict({"messages": [[{"role": "user", "content": "Marmalade"}]]}), vlm)
    assert "Marmalade" in vlm.decode(processed[0]["input_ids"])


def test_messages_with_a_tokenizer(smollm, bert, assert_rows, texts):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in texts(3)]
    source, options = Dataset.from_dict({"messages": chats}), {"truncation": True, "max_length": 45}
    expected = [smollm.apply_chat_template([chat], return_dict=True, **options, **PT) for chat in chats]
    assert_rows(map_with_processor(source, smollm, processor_kwargs=options), expected)
    with pytest.raises(ProcFeaturesError, match="would ignore"):
        map_with_processor(source, smollm, processor_kwargs={"add_generation_promt": True})
    with pytest.raises(ProcFeaturesError, match="no chat template"):
        map_with_processor(source, bert)


@pytest.mark.newest
def test_json_messages_keep_their_nulls_and_their_files_are_watched(vlm, smollm, tmp_path, assert_same, make_image):
    from datasets import Features, Json

    def as_json(messages):
        return Dataset.from_dict({"messages": [messages]}, Features(messages=List(Json())))

    smollm.chat_template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    call = {"type": "function", "function": {"name": "f", "arguments": {"unit": None}}}
    processed = map_with_processor(as_json([{"role": "assistant", "tool_calls": [call]}]), smollm)
    assert smollm.decode(processed[0]["input_ids"]) == '{"unit": null}'
    source = as_json([{"role": "user", "content": [{"type": "image", "path": str(tmp_path / "a.png")}]}])
    for seed in (0, 1):
        make_image(30, 30, seed).save(tmp_path / "a.png")
        expected = vlm.image_processor([make_image(30, 30, seed)], **PT).pixel_values[0]
        assert_same(map_with_processor(source, vlm)[0]["pixel_values"], expected)


def test_a_function_may_return_one_rows_outputs_as_the_processor_gives_them(assert_same, image_dataset):
    processor, source = transformers.Qwen2VLImageProcessor(), image_dataset([(56, 84), (112, 112)])
    by_function = map_with_processor(source, processor, function=lambda b, p: p(b["image"], **PT))
    assert_same(list(by_function), list(map_with_processor(source, processor)))


def test_windows_that_could_not_be_right_are_refused(t5, assert_same, image_dataset):
    options = {"truncation": True, "max_length": 4, "return_overflowing_tokens": True}
    with pytest.raises(ProcFeaturesError, match="do not correspond"):
        map_with_processor(Dataset.from_dict({"text": ["a"], "text_target": ["b"]}), t5, processor_kwargs=options)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), t5)
    source = image_dataset(2).add_column("text", ["one two three four five", "one"])
    with pytest.raises(ProcFeaturesError, match='padding="max_length"'):
        map_with_processor(source, processor, processor_kwargs=options, on_error="skip")
    processed = map_with_processor(source, processor, processor_kwargs={**options, "padding": "max_length"})
    assert processed[:]["overflow_to_sample_mapping"].tolist() == processed[:]["label"].tolist() == [0, 0, 1]
    assert_same(processed[1]["pixel_values"], processed[0]["pixel_values"])


@pytest.mark.newest
def test_several_clips_in_a_row(whisper, smollm, assert_same, clip):
    smollm.add_special_tokens({"extra_special_tokens": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]})
    processor = transformers.Qwen2AudioProcessor(whisper.feature_extractor, smollm)
    clips, prompts = [[clip(0.5), clip(0.7)], [clip(0.3)]], ["<|AUDIO|> <|AUDIO|>", "<|AUDIO|>"]
    audio = [[{"array": each, "sampling_rate": 16000} for each in row] for row in clips]
    processed = map_with_processor(Dataset.from_dict({"audio": audio, "text": prompts}), processor)
    expected = processor(text=prompts, audio=[*clips[0], *clips[1]], sampling_rate=16000, padding=True, **PT)
    assert_same(Collator(processed, processor)(list(processed)), dict(expected))
