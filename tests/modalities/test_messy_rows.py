"""Inputs as people have them, and rows that are bad."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import transformers
from datasets import Array3D, Audio, Dataset, DatasetDict, Features, Image, Value

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.columns import arrays

pytestmark = pytest.mark.slow

PT = {"return_tensors": "pt"}


def pixels(processor, source, **options):
    return map_with_processor(source, processor, **options)[0]["pixel_values"]


def column(name, values, feature=None):
    source = Dataset.from_dict({name: values})
    return source if feature is None else source.cast_column(name, feature)


@pytest.fixture(params=["L", "P", "RGBA", "LA", "1", "CMYK", "grey JPEG", "rotated"])
def odd_file(request, encoded, make_image):
    if request.param == "rotated":
        exif = PIL.Image.Exif()
        exif[0x0112] = 6
        return encoded(make_image(30, 50), "JPEG", exif=exif)
    if request.param in ("CMYK", "grey JPEG"):
        return encoded(make_image(30, 50).convert("CMYK" if request.param == "CMYK" else "L"), "JPEG")
    return encoded(make_image(30, 50).convert(request.param))


@pytest.mark.parametrize("form", ["feature", "undecoded", "bytes", "path"])
def test_any_image_is_the_same_image_in_rgb(vit, form, tmp_path, assert_same, odd_file):
    (tmp_path / "image").write_bytes(odd_file)
    clean = PIL.ImageOps.exif_transpose(PIL.Image.open(tmp_path / "image")).convert("RGB")
    value = str(tmp_path / "image") if form == "path" else odd_file
    source = column("image", [value], {"feature": Image(), "undecoded": Image(decode=False)}.get(form))
    assert_same(pixels(vit, source), vit(clean, **PT).pixel_values[0])


@pytest.mark.parametrize("form", ["lists", "channels first", "grey", "16-bit", "16-bit file"])
def test_arrays(vit, form, assert_same, encoded, make_image):
    clean = make_image(30, 50) if form in ("lists", "channels first") else make_image(30, 50).convert("L")
    array = np.asarray(clean)
    values = {
        "channels first": lambda: np.moveaxis(array, 2, 0),
        "16-bit": lambda: array.astype(np.uint16) * 257,
        "16-bit file": lambda: encoded(PIL.Image.fromarray(array.astype(np.uint16) * 257)),
    }
    source = column("image", [values.get(form, array.tolist)()])
    assert_same(pixels(vit, source), vit(clean.convert("RGB"), **PT).pixel_values[0])


def test_transparent_pixels_are_white(vit, assert_same, encoded, make_image):
    hidden = make_image(30, 50).convert("RGBA")
    hidden.putalpha(0)
    white = PIL.Image.new("RGB", (50, 30), "white")
    assert_same(pixels(vit, column("image", [encoded(hidden)])), vit(white, **PT).pixel_values[0])


def test_floats_and_wide_integers_are_never_clipped(vit, assert_same, encoded, make_image):
    floats = np.asarray(make_image(30, 50), np.float32) / 255
    source = Dataset.from_dict({"image": [floats]}, features=Features(image=Array3D((30, 50, 3), "float32")))
    for bad in (source, column("image", [encoded(PIL.Image.fromarray(floats[..., 0]), "TIFF")])):
        with pytest.raises(ProcFeaturesError, match=r"Row 0, column 'image'.*floats.*do_rescale"):
            pixels(vit, bad)
    with pytest.raises(ProcFeaturesError, match="from 0 to 255"):
        pixels(vit, column("image", [[[300] * 8] * 8]))
    expected = vit(floats, do_rescale=False, **PT).pixel_values[0]
    assert_same(pixels(vit, source, processor_kwargs={"do_rescale": False}), expected)


@pytest.mark.newest
def test_a_model_that_takes_one_channel_gets_one(assert_same, encoded, make_image):
    processor, grey = transformers.ViTImageProcessor(image_mean=[0.5], image_std=[0.5]), make_image(30, 50).convert("L")
    for image in (grey, grey.convert("P"), grey.convert("LA")):
        assert_same(pixels(processor, column("image", [encoded(image)])), processor(grey, **PT).pixel_values[0])


def test_jpegs_of_every_encoding_are_decoded_as_pillow_does(vit, assert_rows, encoded, make_image):
    options = [{"subsampling": s, "quality": q, "progressive": p} for s in (0, 1, 2) for q in (30, 95) for p in (0, 1)]
    files = [encoded(make_image(33 + n, 47 + 2 * n, n), "JPEG", **each) for n, each in enumerate(options * 3)]
    source = column("image", files, Image())
    assert_rows(map_with_processor(source, vit), [vit([image], **PT) for image in source["image"]])


def test_a_decoder_that_differs_from_pillow_is_not_used(vit, monkeypatch, assert_rows, image_dataset):
    monkeypatch.setattr(
        "procfeatures.fastpath.image_decode.decoder", lambda: lambda _: torch.zeros(3, 40, 56, dtype=torch.uint8)
    )
    source = image_dataset([(40, 56)] * 3, "JPEG")
    assert_rows(map_with_processor(source, vit), [vit([image], **PT) for image in source["image"]])


@pytest.mark.parametrize("form", ["feature", "cast elsewhere", "path", "bytes", "dict", "channels last"])
@pytest.mark.parametrize("channels", [1, 2])
def test_audio_is_resampled_and_mixed_as_cast_column_does(wav2vec2, form, channels, tmp_path, assert_rows, clip):
    array = np.stack([clip(0.5, 44100, seed) for seed in range(channels)])
    file = Audio().encode_example({"array": array, "sampling_rate": 44100})
    (tmp_path / "a.wav").write_bytes(file["bytes"])
    values = {
        "path": str(tmp_path / "a.wav"),
        "bytes": file["bytes"],
        "dict": {"array": array.squeeze(), "sampling_rate": 44100},
        "channels last": {"array": array.T, "sampling_rate": 44100},
    }
    feature = {"feature": Audio(), "cast elsewhere": Audio(sampling_rate=8000)}.get(form)
    expected = column("audio", [file], Audio(sampling_rate=16000))[0]["audio"]["array"]
    processed = map_with_processor(column("audio", [values.get(form, file)], feature), wav2vec2)
    assert_rows(processed, [wav2vec2(audio=[expected], sampling_rate=16000, **PT)])


def test_loud_samples_are_not_clipped_by_resampling(clip):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    processed = map_with_processor(column("audio", [{"array": clip(0.5, 8000) * 10, "sampling_rate": 8000}]), extractor)
    assert processed[0]["input_values"].max() > 3


def test_a_bare_array_needs_its_rate(wav2vec2, assert_rows, clip):
    source = column("audio", [clip(0.5)])
    with pytest.raises(ProcFeaturesError, match=r'rate is unknown.*\{"sampling_rate": 16000\}'):
        map_with_processor(source, wav2vec2)
    processed = map_with_processor(source, wav2vec2, processor_kwargs={"sampling_rate": 16000})
    assert_rows(processed, [wav2vec2(audio=[clip(0.5)], sampling_rate=16000, **PT)])
    slow = map_with_processor(source, wav2vec2, processor_kwargs={"sampling_rate": 8000})
    assert len(slow[0]["input_values"]) == 16000


def test_a_clip_that_would_be_cut_is_a_bad_row(whisper, wav2vec2, clip):
    clips = [clip(30), clip(31)[:480_001]]
    source = column("audio", [{"array": each, "sampling_rate": 16000} for each in clips]).add_column("text", ["A", "B"])
    cut = r"Row 1, column 'audio'.*cut it to 30.00 s"
    for options in ({}, {"processor_kwargs": {"truncation": True}}):
        with pytest.raises(ProcFeaturesError, match=cut + '.*"audio_kwargs"'):
            map_with_processor(source, whisper, **options)
    with pytest.raises(ProcFeaturesError, match=cut):
        map_with_processor(source, whisper.feature_extractor)
    assert len(map_with_processor(source, whisper, processor_kwargs={"audio_kwargs": {"truncation": True}})) == 2
    assert len(map_with_processor(source, whisper.feature_extractor, processor_kwargs={"truncation": True})) == 2
    assert len(map_with_processor(source, wav2vec2)[1]["input_values"]) == 480_001


@pytest.mark.parametrize(
    ("extractor", "seconds"),
    [
        (lambda: transformers.ASTFeatureExtractor(), 11),
        (lambda: transformers.ClapFeatureExtractor(truncation="rand_trunc"), 11),
        (lambda: transformers.WhisperFeatureExtractor(chunk_length=2, dither=0.01), 3),
    ],
)
def test_other_extractors_that_cut(extractor, seconds, speech_dataset):
    with pytest.raises(ProcFeaturesError, match=r"Row 1.*would cut it"):
        map_with_processor(speech_dataset([1, seconds]), extractor())


@pytest.fixture
def damaged_images(encoded, make_image):
    def damaged_images(rows):
        files = [encoded(make_image(20 + row % 5, 24, row), "JPEG") for row in range(60)]
        for row, damage in zip(rows, (b"not an image", None, files[0][:400], b""), strict=False):
            files[row] = damage
        return column("image", files, Image()).add_column("row", range(60))

    return damaged_images


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("row", [0, 25])
def test_the_error_names_the_split_the_row_the_column_and_the_cause(vit, num_proc, row, damaged_images):
    splits = DatasetDict(train=damaged_images([]), test=damaged_images([row]))
    with pytest.raises(ProcFeaturesError, match=rf"Row {row} of split 'test', column 'image': .*no known.*on_error"):
        map_with_processor(splits, vit, num_proc=num_proc)


@pytest.mark.parametrize("num_proc", [None, 2])
def test_skipping_keeps_columns_aligned_and_lists_the_rows(vit, num_proc, assert_rows, damaged_images):
    bad = [0, 25, 26, 59]
    source = damaged_images(bad)
    for _ in ("processed", "cached"):
        with pytest.warns(UserWarning, match="Skipped 4 of 60 rows") as warnings:
            processed = map_with_processor(source, vit, on_error="skip", num_proc=num_proc)
        assert len([warning for warning in warnings if "Skipped" in str(warning.message)]) == 1
        assert [row for row, _ in processed.skipped] == bad
        assert "found None" in processed.skipped[1][1]
        assert processed[:]["row"].tolist() == [row for row in range(60) if row not in bad]
    assert_rows(processed, [vit([source[row]["image"]], **PT) for row in processed[:]["row"].tolist()])


@pytest.mark.filterwarnings("ignore:Skipped")
def test_other_bad_rows(bert, wav2vec2, vit, tmp_path, make_image):
    def skipped(source, processor, **options):
        return dict(map_with_processor(source, processor, on_error="skip", **options).skipped)

    assert skipped(column("text", ["a", None, ""]), bert) == {1: "column 'text': expected a value, found None"}
    clips = [{"array": array, "sampling_rate": 16000} for array in ([], [0.1] * 500, [np.nan] * 500)]
    assert list(skipped(column("audio", clips), wav2vec2)) == [0, 2]
    make_image(9, 9).save(tmp_path / "a.png")
    assert "no file" in skipped(column("image", [str(tmp_path / name) for name in ("a.png", "b.png")]), vit)[1]
    pairs = Dataset.from_dict({"question": ["a", "b " * 20], "context": ["c", "d"]})
    assert list(skipped(pairs, bert, processor_kwargs={"truncation": "only_second", "max_length": 8})) == [1]
    splits = map_with_processor(DatasetDict(a=column("text", [None, "a"])), bert, on_error="skip")
    assert [row for row, _ in splits.skipped["a"]] == [0]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_function_sees_its_batch_without_the_bad_row(bert):
    def function(batch, _):
        return {"inverse": [1 / n for n in batch["n"]], "batch": [len(batch["n"])] * len(batch["n"])}

    source = column("n", [1, 2, 0, 4, 5])
    processed = map_with_processor(source, bert, function=function, batch_size=4, on_error="skip")
    assert processed[:]["batch"].tolist() == [3, 3, 3, 1]
    assert processed.skipped == [(2, "the function failed: ZeroDivisionError: division by zero")]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_one_good_row_is_found_and_none_is_an_error(bert):
    source = column("text", [None] * 100, Value("string"))
    with pytest.raises(ProcFeaturesError, match="Every row failed"):
        map_with_processor(source, bert, on_error="skip")
    assert len(map_with_processor(column("text", [None] * 41 + ["a"] + [None] * 58), bert, on_error="skip")) == 1


@pytest.mark.parametrize(
    "error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory"), OSError(28, "No space left"), ImportError()]
)
def test_a_fault_of_the_machine_is_not_skipped(bert, error, monkeypatch, text_dataset):
    monkeypatch.setattr("time.sleep", lambda _: None)

    def function(batch, _):
        if 1 in batch["label"]:
            raise error
        return {"x": batch["label"]}

    with pytest.raises((type(error), ProcFeaturesError)) as raised:
        map_with_processor(text_dataset(), bert, function=function, on_error="skip")
    assert error in (raised.value, raised.value.__cause__)


def test_a_row_over_arrows_limit_is_refused_before_it_is_copied(bert):
    def giant(batch, _):
        return {"x": np.broadcast_to(np.uint8(0), (1, arrays.MAX_VALUES + 1))}

    with pytest.raises(ProcFeaturesError, match=r"Row 0: .*'x'.*2,147,483,648 values are more than"):
        map_with_processor(column("n", [1]), bert, function=giant)


@pytest.mark.newest
def test_a_column_may_hold_more_values_than_one_arrow_array(bert):
    def function(batch, _):
        return {"x": np.full((1, 2**12, 2**13), batch["n"][0] % 2, bool)}

    processed = map_with_processor(column("n", range(66)), bert, function=function, batch_size=1)
    assert len(processed) * processed[65]["x"].numel() > arrays.MAX_VALUES
    assert (processed[65]["x"].all(), processed[64]["x"].any()) == (True, False)


def test_an_error_about_an_option_does_not_advise_skipping(small_detr, image_dataset):
    corners = [[30, 20, 50, 36] if row == 41 else [2, 2, 9, 9] for row in range(100)]
    source = image_dataset([(40, 56)] * 100).add_column("objects", [{"bbox": [c], "category": [1]} for c in corners])
    with pytest.warns(match="Skipped 1 of"):
        map_with_processor(source, small_detr(), box_format="xywh", on_error="skip")
    for cached in (True, False):
        with pytest.raises(ProcFeaturesError, match=r"^Row 41.*Check box_format=") as raised:
            map_with_processor(source, small_detr(), box_format="xywh", load_from_cache_file=cached)
        assert "skip" not in str(raised.value)


def test_where_most_rows_fail_the_advice_is_to_look_at_the_call(bert, text_dataset):
    with pytest.raises(
        ProcFeaturesError, match="8 of 8 sampled rows fail, so look for the cause in the call"
    ) as raised:
        map_with_processor(text_dataset(8), bert, processor_kwargs={"truncation": "sideways"})
    assert "skip" not in str(raised.value)


def test_a_lazy_dataset_does_not_advise_what_it_would_refuse(bert):
    with pytest.raises(ProcFeaturesError, match=r"found None\. Fix or remove the row\.$"):
        map_with_processor(Dataset.from_dict({"text": ["a", None]}), bert, lazy=True)
