"""A fast path gives the plain call's bits, or gives way to it."""

import copy
import functools
import io
import random
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
import torch
import transformers
from datasets import Dataset, Image

from procfeatures import infer_features, map_with_processor
from procfeatures.compat import hf_processor
from procfeatures.compat.global_state import one_torch_thread
from procfeatures.engines import local, machine
from procfeatures.fastpath import base, gigatoken, image_decode, image_preprocess
from procfeatures.processor import Processor
from procfeatures.transform import build


@pytest.fixture(autouse=True)
def every_job_is_large(monkeypatch):
    monkeypatch.setattr(build, "_LARGE_BYTES", 0)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"])
@pytest.mark.parametrize(
    ("options", "side"),
    [
        ({}, "right"),
        ({"add_special_tokens": False}, "right"),
        *(({"truncation": True, "max_length": 9}, s) for s in ("left", "right")),
    ],
)
def test_gigatoken_gives_the_tokenizers_own_outputs(name, options, side, strange_texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, truncation_side=side)
    tokenizer.add_tokens(["<new>", "a phrase", "<<", "New York"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<odd>", "York City"]})
    rows = strange_texts(tokenizer, 3000, len(options))
    # A letter of Unicode 17, marks that are reordered or joined, and added tokens that overlap.
    rows[2041:2046] = "\U00018dee's", "\u0628\u0898\u0650", "\U00011935\U00011930", "x <<odd>", "New York City"
    source = Dataset.from_dict({"text": rows})
    assert "gigatoken" in str(infer_features(source, tokenizer, processor_kwargs=options))
    assert map_with_processor(source, tokenizer, processor_kwargs=options).to_dict() == dict(tokenizer(rows, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"split_special_tokens": True}, {"return_offsets_mapping": True}, {"return_length": True}]
)
def test_options_that_it_does_not_follow_keep_it_out(gpt2, options, strange_texts):
    rows = strange_texts(gpt2, 50, 0)
    source = Dataset.from_dict({"text": rows})
    assert "gigatoken" not in str(infer_features(source, gpt2, processor_kwargs=options))
    assert (
        map_with_processor(source, gpt2, processor_kwargs=options).to_dict()["input_ids"]
        == gpt2(rows, **options).input_ids
    )


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_later_mismatch_discards_what_gigatoken_wrote(gpt2, monkeypatch, caplog, num_proc, texts):
    encode, rows = gigatoken._Encoder.encode, texts(3000)
    rows[1001:1400] = ["odd " + text for text in rows[1001:1400]]

    def wrong_in_the_job(encoder, batch, *others):
        tokens = encode(encoder, batch, *others)
        return tokens._replace(ids=tokens.ids + (len(batch) == 100 and batch[-1].startswith("odd")))

    monkeypatch.setattr(gigatoken._Encoder, "encode", wrong_in_the_job)
    monkeypatch.setattr(base, "_THEN_ONE_IN", 50)
    processed = map_with_processor(Dataset.from_dict({"text": rows}), gpt2, batch_size=100, num_proc=num_proc)
    assert processed.to_dict() == dict(gpt2(rows))
    assert "gigatoken gave other values" in caplog.text


@pytest.mark.newest
@pytest.mark.parametrize("faulty", ["call", "decoder"])
def test_a_later_mismatch_discards_the_images_of_a_fast_path(monkeypatch, caplog, faulty, assert_rows, image_dataset):
    direct, decode = hf_processor.direct_call, image_decode.decoder()

    def spoilt(pixels):
        return pixels.flip(-1) if pixels.shape[-1] == 40 else pixels

    if faulty == "call":
        monkeypatch.setattr(
            hf_processor, "direct_call", lambda *args: lambda rows: direct(*args)(list(map(spoilt, rows)))
        )
    else:
        monkeypatch.setattr(image_decode, "decoder", lambda: lambda data: spoilt(decode(data)))
    monkeypatch.setattr(base, "_THEN_ONE_IN", 7)
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    source = image_dataset([(32, 32)] * 78 + [(32, 40)] * 12 + [(32, 32)] * 10, "JPEG")
    assert_rows(map_with_processor(source, processor), [processor(row["image"], return_tensors="pt") for row in source])
    assert "gave other values" in caplog.text


@pytest.mark.newest
def test_files_of_every_kind_take_the_quick_call(vit, monkeypatch, assert_rows, encoded, make_image):
    photo, calls, call = make_image(60, 80), [], type(vit).__call__
    files = [encoded(photo), encoded(photo.convert("L"), "JPEG"), encoded(photo, "JPEG", progressive=True)] * 20
    source = Dataset.from_dict({"image": files}).cast_column("image", Image())
    expected = [vit(row["image"].convert("RGB"), return_tensors="pt") for row in source]
    monkeypatch.setattr(type(vit).__base__, "__call__", lambda *args, **kw: calls.append(1) or call(*args, **kw))
    assert_rows(map_with_processor(source, vit), expected)
    assert len(calls) < 20


@pytest.mark.newest
def test_a_functions_calls_are_quick_while_it_leaves_the_settings_alone(monkeypatch, assert_rows, image_dataset):
    def function(batch, processor):
        processor.image_mean = [0.1] * 3 if batch["label"] == [1] else (0.5, 0.5, 0.5)
        return processor(batch["image"], return_tensors="pt")

    processor, source = transformers.ViTImageProcessor(size={"height": 8, "width": 8}), image_dataset(60)
    expected = [function(source[row : row + 1], copy.deepcopy(processor)) for row in range(60)]
    calls, plain = [], type(processor).preprocess
    monkeypatch.setattr(
        type(processor).__base__, "preprocess", lambda *args, **options: calls.append(1) or plain(*args, **options)
    )
    lazy = map_with_processor(source, processor, function=function, lazy=True)
    calls.clear()
    assert_rows(lazy, expected)
    assert 30 <= len(calls) < 45  # The checks of its state repeat a few rows.


def test_a_functions_copy_of_the_processor_is_its_own(assert_rows, image_dataset):
    def function(batch, processor):
        copied = copy.deepcopy(processor)
        copied.do_normalize = not repr(processor)
        return copied(batch["image"], return_tensors="pt")

    processor, source = transformers.ViTImageProcessor(), image_dataset(6)
    expected = [processor(row["image"], do_normalize=False, return_tensors="pt") for row in source]
    assert_rows(map_with_processor(source, processor, function=function), expected)


def test_a_damaged_header_is_left_to_pillow(encoded, make_image):
    data = encoded(make_image(32, 32), "JPEG")
    assert image_decode.encoding(data) is not None
    for cut in range(4, 600):
        assert image_decode.encoding(data[:cut] + b"\xff\xd9") is None


@pytest.mark.parametrize(("has_function", "expected"), [(False, 6), (True, 1)])
def test_a_long_plain_job_takes_a_process_for_each_core(
    monkeypatch, has_function, expected, assert_rows, image_dataset
):
    counts, start = [1], local._processes
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(machine, "memory", lambda: 10**11)
    monkeypatch.setattr(local, "_SECONDS_PER_PROCESS", 1e-9)
    monkeypatch.setattr(local, "_processes", lambda *args: counts.append(args[2]) or start(*args))
    processor, source = transformers.ViTImageProcessor(do_resize=False), image_dataset(12)
    function = (lambda batch, p: p(batch["image"], return_tensors="pt")) if has_function else None
    processed = map_with_processor(source, processor, function=function, batch_size=1)
    assert_rows(processed, [processor(row["image"], return_tensors="pt") for row in source])
    assert counts[-1] == expected


def test_the_plan_of_a_function_says_what_processes_would_gain(bert, monkeypatch, texts):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    monkeypatch.setattr("procfeatures.planning.plan._WORTH_PROCESSES", 0)
    source = Dataset.from_dict({"text": texts(4)})
    assert "num_proc=16 could" in str(infer_features(source, bert, function=lambda batch, p: p(batch["text"])))
    assert "num_proc" not in str(infer_features(source, bert))


@pytest.mark.newest
def test_pngs_that_need_more_than_decoding_come_out_right_among_plain_ones(assert_rows, encoded, make_image):
    processor, photo = transformers.ViTImageProcessor(do_resize=False), make_image(20, 30)
    exif, xmp = PIL.Image.Exif(), PIL.PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    xmp.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="8"/>')
    odd = [encoded(photo, exif=exif), encoded(photo, pnginfo=xmp), encoded(photo, transparency=photo.getpixel((0, 0)))]
    plain = [encoded(photo), encoded(photo.convert("L")), encoded(photo, dpi=(72, 72))]
    assert [image_decode.encoding(file) is None for file in odd + plain] == [True] * 3 + [False] * 3
    assert {image_decode.encoding(plain[0][:cut]) for cut in range(len(plain[0]))} == {None}

    def clean(file):
        image = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))).convert("RGBA")
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert("RGB")

    files = plain * 8 + odd * 3
    expected = [processor(clean(file), return_tensors="pt") for file in files]
    assert_rows(map_with_processor(Dataset.from_dict({"image": files}), processor), expected)


@pytest.mark.newest
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_damaged_file_fares_as_it_does_with_pillow(format, mode, monkeypatch, assert_same, encoded, make_image):
    whole, choose = encoded(make_image(24, 32).convert(mode), format, dpi=(72, 72)), random.Random(0)
    places = [*range(0, 60, 3), *(choose.randrange(len(whole)) for _ in range(50))]
    files = [whole] * 20 + [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in places]
    source, processor = Dataset.from_dict({"image": files}), transformers.ViTImageProcessor()
    quick = map_with_processor(source, processor, on_error="skip")
    monkeypatch.setattr(image_decode, "decoder", lambda: None)
    plain = map_with_processor(source, processor, on_error="skip", load_from_cache_file=False)
    assert quick.skipped == plain.skipped
    assert_same(list(quick), list(plain))


@pytest.mark.newest
@pytest.mark.parametrize(
    "options",
    [
        {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
        {"image_mean": 0.3, "image_std": 0.7, "rescale_factor": 1 / 127.5},
        {"do_normalize": False},
        {"do_rescale": False},
        {"do_rescale": False, "do_normalize": False},
    ],
)
def test_every_way_of_normalising(options, assert_rows, image_dataset):
    processor, source = transformers.ViTImageProcessor(do_resize=False, **options), image_dataset(12)
    assert_rows(map_with_processor(source, processor), [processor(row["image"], return_tensors="pt") for row in source])


@pytest.mark.newest
def test_a_backend_that_normalises_one_byte_otherwise_keeps_its_own_step(monkeypatch, assert_rows, encoded):
    """No trial image has that byte once it is scaled down, and nor have the rows that are checked."""
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    plain = type(processor).rescale_and_normalize

    def with_black_lifted(self, images, *args, **options):
        return plain(self, images.clamp(min=1), *args, **options)

    monkeypatch.setattr(type(processor).__base__, "rescale_and_normalize", with_black_lifted)
    images = [PIL.Image.new("RGB", (20, 20), "black" if row == 41 else "grey") for row in range(100)]
    processed = map_with_processor(Dataset.from_dict({"image": list(map(encoded, images))}), processor)
    assert_rows(processed, [processor(image, return_tensors="pt") for image in images])


def test_a_call_that_only_looks_like_the_standard_one_is_not_bypassed(bert, texts):
    standard = type(bert).__call__

    class ForQueries(type(bert)):
        @functools.wraps(standard)
        def __call__(self, text, **options):
            return standard(self, [f"query: {each}" for each in text], **options)

    bert.__class__ = ForQueries
    rows = texts(40)
    assert map_with_processor(Dataset.from_dict({"text": rows}), bert).to_dict() == dict(bert(rows))


@pytest.mark.newest
@pytest.mark.parametrize("name", ["Pix2StructImageProcessor", "Kosmos2_5ImageProcessor"])
def test_a_processor_that_sums_floats_is_right_even_if_its_trials_pass(name, monkeypatch, assert_same, image_dataset):
    monkeypatch.setattr(image_preprocess, "same_bits", lambda *outputs: True)
    processor = getattr(transformers, name)(max_patches=16)
    source = image_dataset([(500 + 7 * row, 600 - 5 * row) for row in range(8)], "JPEG")  # Small sums are exact.
    with one_torch_thread():
        expected = [processor(row["image"], return_tensors="pt").flattened_patches[0] for row in source]
    assert_same([row["flattened_patches"] for row in map_with_processor(source, processor)], expected)


@pytest.mark.newest
@pytest.mark.parametrize("has_function", [False, True])
def test_a_method_of_the_users_sees_every_image_as_it_would(has_function, assert_rows, image_dataset):
    class TurnsPanoramas(transformers.ViTImageProcessor):
        def preprocess(self, images, **options):
            (image,) = images
            is_panorama = isinstance(image, PIL.Image.Image) and image.width > 3 * image.height
            return super().preprocess([image.rotate(90, expand=True) if is_panorama else image], **options)

    processor = TurnsPanoramas(size={"height": 8, "width": 8})
    source = image_dataset([(20, 90) if row == 41 else (20, 20) for row in range(100)])
    function = (lambda batch, p: p(batch["image"], return_tensors="pt")) if has_function else None
    processed = map_with_processor(source, processor, function=function)
    assert_rows(processed, [processor([row["image"]], return_tensors="pt") for row in source])


@pytest.mark.newest
@pytest.mark.parametrize("resample", [0, 1, 2, 3])
def test_resizing_bytes_does_not_depend_on_the_layout(resample, assert_same):
    choose = np.random.default_rng(resample)
    for _ in range(8):
        edge, crop = choose.integers(5, 150, 2).tolist()
        own = transformers.CLIPImageProcessor(size={"shortest_edge": edge}, crop_size=crop, resample=resample)
        quick_call = image_preprocess.ImagePreprocessPath()
        for _ in range(8):
            image = PIL.Image.fromarray(choose.integers(0, 256, (*choose.integers(20, 200, 2), 3), np.uint8))
            assert_same(quick_call(Processor(own), {"images": image}), dict(own(image, return_tensors="pt")))


@pytest.mark.newest
def test_a_cpu_that_resizes_floats_gets_the_plain_call(monkeypatch, make_image):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert (
        image_preprocess.ImagePreprocessPath()(
            Processor(transformers.ViTImageProcessor()), {"images": make_image(20, 30)}
        )
        is None
    )


def odd_exif(choose):
    """A segment that may say how the image is turned, in ways that the standard does not foresee."""
    if choose.random() < 0.1:
        body = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="%d"/>' % choose.randrange(1, 9)
    else:
        order = choose.choice("<>")
        entries = [
            struct.pack(
                f"{order}HHIHH",
                choose.choice([0x0112, 0x0112, 0x0112, 0x0100, 0xFFFF]),
                choose.choice([3, 3, 3, 0, 1, 2, 4, 8, 99]),
                choose.choice([1, 1, 0, 2, 3]),
                choose.choice([1, 1, *range(10)]),
                choose.choice([0, 0, 6]),
            )
            for _ in range(choose.randrange(1, 4))
        ]
        head = struct.pack(f"{order}HIH", 42, 8, len(entries) + choose.choice([0, 0, 0, -1, 1]))
        start = choose.choice([b"Exif\0\0"] * 5 + [b"Exif\0\0" * 2, b"Exif\0\xff", b"Other\0"])
        body = bytearray(start + (b"II" if order == "<" else b"MM") + head + b"".join(entries) + bytes(4))
        if choose.random() < 0.2:
            body[choose.randrange(len(body))] = choose.randrange(256)
    filler = choose.choice([b""] * 12 + [b"\xff", b"\xff\xd0", b"\xff\x00", b"\0"])
    return filler + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_both_decoders_turn_a_jpeg_alike_whatever_its_exif_data(encoded, make_image):
    whole = encoded(make_image(16, 24), "JPEG")
    places = [2, 2, 2, whole.index(b"\xff\xc0"), whole.index(b"\xff\xda"), len(whole) - 2]
    choose = random.Random(0)
    taken = 0
    for _ in range(3000):
        data = whole
        for at in sorted(choose.choices(places, k=choose.randrange(1, 3)), reverse=True):
            data = data[:at] + odd_exif(choose) + data[at:]
        if image_decode.encoding(data) is not None:
            taken += 1
            expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
            assert np.array_equal(image_decode.decoder()(data).permute(1, 2, 0), expected), data
    assert taken > 1000


@pytest.mark.newest
def test_an_orientation_with_a_count_of_zero_is_ignored_as_pillow_ignores_it(assert_rows, encoded, make_image):
    exif = b"Exif\0\0II" + struct.pack("<HIHHHIII", 42, 8, 1, 0x0112, 3, 0, 6, 0)
    files = [encoded(make_image(16, 24), "JPEG", exif=exif if row == 41 else b"") for row in range(100)]
    source = Dataset.from_dict({"image": files}).cast_column("image", Image())
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    assert_rows(map_with_processor(source, processor), [processor(row["image"], return_tensors="pt") for row in source])


@pytest.mark.newest
@pytest.mark.parametrize("resample", [0, 2, 3])
@pytest.mark.parametrize("options", [{}, {"do_center_crop": False, "do_pad": True}, {"do_resize": False}])
def test_small_images_of_one_size_share_a_call(resample, options, monkeypatch, assert_rows, image_dataset):
    counts = []
    direct = hf_processor.direct_call

    def counted(*args):
        call = direct(*args)
        return lambda images: counts.append(len(images)) or call(images)

    monkeypatch.setattr(hf_processor, "direct_call", counted)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 27}, crop_size=24, resample=resample, **options)
    source = image_dataset([(32, 32), (20, 45), (32, 32), (150, 160)] * 10)
    assert_rows(map_with_processor(source, processor), [processor(row["image"], return_tensors="pt") for row in source])
    assert max(counts) == 20
