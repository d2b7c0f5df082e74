"""Processors with several parts."""

import copy

import pytest
import transformers
from datasets import Dataset, Image, List
from helpers import assert_rows, assert_same, encoded, image_dataset, picture, speech_dataset, texts

from procfeatures import Collator, ProcFeaturesError, map_with_processor

PT = {"return_tensors": "pt"}


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_audio_and_transcript(name, request):
    processor, source = request.getfixturevalue(name), speech_dataset([0.4, 1.1, 0.7])
    expected = [processor(audio=[r["audio"]["array"]], text=[r["sentence"]], sampling_rate=16000, **PT) for r in source]
    processed = map_with_processor(source, processor)
    assert_rows(processed, expected)
    assert set(processed.column_names) == set(expected[0])


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
@pytest.mark.parametrize("nested", [False, True])
def test_each_option_reaches_its_own_side(name, nested, request):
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
def test_what_would_be_ignored_is_an_error(whisper, options, message):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(speech_dataset([0.4]), whisper, **options)


def test_a_file_name_is_not_taken_for_a_transcript(whisper):
    with pytest.raises(ProcFeaturesError, match=r"inputs=\{'audio': 'audio'\}"):
        map_with_processor(speech_dataset([0.4]).rename_column("sentence", "file"), whisper)


@pytest.mark.parametrize("name", ["CLIPProcessor", "TrOCRProcessor"])
def test_image_and_text(name, bert):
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


def albums(counts):
    pictures = [[picture(40, 30 + 30 * n, n) for n in range(count)] for count in counts]
    source = Dataset.from_dict({"images": [[{"bytes": encoded(each)} for each in row] for row in pictures]})
    return source.cast_column("images", List(Image())), pictures


def test_several_images_in_a_row_and_rows_with_none(vlm):
    source, pictures = albums([0, 2, 1])
    prompts = ["<image>" * len(row) + "Describe." for row in pictures]
    processed = map_with_processor(source.add_column("text", prompts), vlm)
    assert_rows(
        processed, [vlm(text=[t], images=[p] if p else None, **PT) for t, p in zip(prompts, pictures, strict=True)]
    )
    assert processed[0]["pixel_values"] is None
    collate = Collator(processed, vlm)
    assert_same(collate(list(processed)), dict(vlm(text=prompts, images=pictures, padding=True, **PT)))
    assert set(collate([processed[0]])) == {"input_ids", "attention_mask"}


def test_messages_with_images(vlm):
    def conversation(images, fill):
        blocks = [{"type": "image", **({"image": image} if fill else {})} for image in images]
        return [{"role": "user", "content": [*blocks, {"type": "text", "text": "What is this?"}]}]

    source, pictures = albums([1, 0, 2])
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True, **PT}
    expected = [vlm.apply_chat_template([conversation(row, True)], **options) for row in pictures]
    source = source.add_column("messages", [conversation(row, False) for row in pictures])
    assert_rows(map_with_processor(source, vlm, processor_kwargs={"add_generation_prompt": True}), expected)
    mismatched = albums([2])[0].add_column("messages", [conversation([None], False)])
    with pytest.raises(ProcFeaturesError, match=r"Row 0.*1 .* blocks to fill, and the row 2"):
        map_with_processor(mismatched, vlm)


def test_messages_that_name_their_own_files(vlm, tmp_path):
    picture(30, 30).convert("CMYK").save(tmp_path / "a.tiff")
    content = [{"type": "image", "path": str(tmp_path / "a.tiff")}, {"type": "text", "text": "Hi"}]
    processed = map_with_processor(Dataset.from_dict({"messages": [[{"role": "user", "content": content}]]}), vlm)
    content[0] = {"type": "image", "image": picture(30, 30)}
    expected = vlm.apply_chat_template([[{"role": "user", "content": content}]], tokenize=True, return_dict=True, **PT)
    assert_rows(processed, [expected])


def test_plain_string_content_reaches_a_multimodal_template(vlm):
    processed = map_with_processor(Dataset.from_dict({"messages": [[{"role": "user", "content": "Marmalade"}]]}), vlm)
    assert "Marmalade" in vlm.decode(processed[0]["input_ids"])


def test_messages_with_a_tokenizer(smollm, bert):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in texts(3)]
    source, options = Dataset.from_dict({"messages": chats}), {"truncation": True, "max_length": 45}
    expected = [smollm.apply_chat_template([chat], return_dict=True, **options, **PT) for chat in chats]
    assert_rows(map_with_processor(source, smollm, processor_kwargs=options), expected)
    with pytest.raises(ProcFeaturesError, match="would ignore"):
        map_with_processor(source, smollm, processor_kwargs={"add_generation_promt": True})
    with pytest.raises(ProcFeaturesError, match="no chat template"):
        map_with_processor(source, bert)
