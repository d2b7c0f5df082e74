"""Segments of audio and video files, clips of videos, and media that are found by their values."""

import datetime
import io
import pickle
import wave
from decimal import Decimal
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from conformance import templates, tiny
from datasets import Audio, Dataset, DatasetDict, Video
from torchvision.transforms import v2

from procfeatures import Collator, ProcFeaturesError, infer_features, map_with_processor
from procfeatures.modalities import size_limits

RATE = 16000
SPANS = [(1.0, 3.0), (6.0, 7.5)]
TEXTS = ["good morning", "thank you"]
PCM = np.random.default_rng(0).integers(-9000, 9000, (10 * RATE, 2), np.int16)
SAMPLES = PCM.T.astype(np.float32) / 32768


def write_wav(path, pcm):
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if pcm.ndim == 1 else pcm.shape[1], 2, RATE, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    return str(path)


@pytest.fixture
def meeting(tmp_path):
    return write_wav(tmp_path / "meeting.wav", PCM[:, 0])


@pytest.fixture
def raw():
    return transformers.Wav2Vec2FeatureExtractor(do_normalize=False)


def assert_spans(processed, spans=SPANS, channels=(0, 0)):
    for row, (start, end), channel in zip(processed, spans, channels, strict=True):
        np.testing.assert_array_equal(row["input_values"], SAMPLES[channel, round(start * RATE) : round(end * RATE)])


SECOND = datetime.timedelta(seconds=1)
MIDNIGHT = datetime.datetime(2020, 1, 1)
LAYOUTS = {
    "NeMo": lambda file, s, e: {"audio_filepath": file, "offset": s, "duration": e - s},
    "start and end": lambda file, s, e: {"recording": file, "start": s, "end": e, "duration": 10.0},
    "AMI": lambda file, s, e: {"audio": file, "begin_time": s, "end_time": e},
    "milliseconds": lambda file, s, e: {"wav": file, "Start_ms": int(s * 1000), "End_ms": int(e * 1000)},
    "clock": lambda file, s, e: {"audio": file, "start_time": f"00:00:{s:06.3f}", "end_time": f"0:{e}"},
    "timedelta": lambda file, s, e: {"audio": file, "start": SECOND * s, "end": SECOND * e},
    "time": lambda file, s, e: {"audio": file, "start": (MIDNIGHT + SECOND * s).time(), "duration": SECOND * (e - s)},
    "decimal": lambda file, s, e: {"audio": file, "start": Decimal(f"{s:.1f}"), "end": Decimal(f"{e:.1f}")},
    "units": lambda file, s, e: {"audio": file, "start": f"{s}s", "end": f"{e * 1000:.0f} ms"},
    "EPIC": lambda file, s, e: {"audio": file, "start_timestamp": f"00:00:0{s}", "stop_timestamp": f"00:00:0{e}"},
    "list of one": lambda file, s, e: {"audio": [file], "start": s, "end": e},
    "inside": lambda file, s, e: {"audio": {"path": file, "offset": s, "duration": e - s}},
    "array": lambda _, s, e: {"audio": {"array": SAMPLES[0], "sampling_rate": RATE, "start": s, "end": e}},
    "array and columns": lambda _, s, e: {"clip": {"array": SAMPLES[0], "sampling_rate": RATE}, "start": s, "end": e},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_row_gets_its_segment(layout, meeting, raw):
    source = Dataset.from_list([LAYOUTS[layout](meeting, *span) for span in SPANS])
    processed = map_with_processor(source, raw)
    assert_spans({"input_values": row["input_values"].flatten()} for row in processed)
    assert Collator(processed, raw)([processed[0]]).keys() <= {"input_values", "attention_mask"}


@pytest.mark.parametrize("times", [{"start": 4.0, "end": -1}, {"offset": 4.0, "duration": 0}, {"offset": 4.0}])
def test_ways_to_say_the_end_of_the_file(times, meeting, raw):
    assert_spans(map_with_processor(Dataset.from_list([{"audio": meeting, **times}]), raw), [(4, 10)], [0])


def test_a_clip_may_be_shorter_than_its_times(meeting, raw):
    source = Dataset.from_dict({"audio": [meeting] * 2, "start_seconds": [30, 0], "end_seconds": [44, 14]})
    assert_spans(map_with_processor(source, raw), [(0, 10)] * 2)


@pytest.mark.parametrize("ends", [["3", ""], ["3", "soon"], ["0m3s", "0m7s"]])
def test_a_time_that_cannot_be_read_makes_a_bad_row(ends, meeting, raw):
    with pytest.raises(ProcFeaturesError, match="expected a time in 'end'"):
        map_with_processor(Dataset.from_dict({"audio": [meeting] * 2, "start": ["1", "6"], "end": ends}), raw)


def test_each_split_has_its_own_times(meeting, raw):
    cut = Dataset.from_list([LAYOUTS["NeMo"](meeting, *span) for span in SPANS])
    whole = cut.select_columns("audio_filepath")
    for splits in (DatasetDict(whole=whole, cut=cut), DatasetDict(cut=cut, whole=whole)):
        data = map_with_processor(splits, raw)
        assert_spans(data["cut"])
        assert_spans(data["whole"], [(0, 10)] * 2)


def test_a_sound_event_lasts_from_its_onset_to_its_offset(meeting, raw):
    events = Dataset.from_list([{"audio": meeting, "onset": start, "offset": end} for start, end in SPANS])
    assert_spans(map_with_processor(events, raw))
    assert_spans(map_with_processor(events.take(1), raw, inputs={"audio": "audio", "start": "onset"}), SPANS[:1], [0])
    assert_spans(map_with_processor(events.take(1), raw, ignore="onset"), [(0, 10)], [0])


def test_times_beside_frames_are_refused(make_image):
    source = Dataset.from_list([{"frames": [make_image(20, 20)] * 2, "start": 2.0, "end": 4.0}])
    with pytest.raises(ProcFeaturesError, match=r"holds frames.*ignore=\['start', 'end'\]"):
        map_with_processor(source, transformers.VideoMAEImageProcessor())


@pytest.mark.parametrize("way", ["paths", "embedded", "stream"])
def test_a_shared_recording_is_found_far_apart_and_without_a_label(way, tmp_path, raw):
    files = [write_wav(tmp_path / f"{number}.wav", PCM[number : number + 500, 0]) for number in range(70)]
    rows = [{"audio": file, "speaker": "a", "t0": s, "t1": e} for s, e in SPANS for file in files]
    source = Dataset.from_list(rows)
    if way == "embedded":
        source = source.map(lambda row: {"audio": {"bytes": Path(row["audio"]).read_bytes(), "path": None}})
        source = source.cast_column("audio", Audio()).select(range(139, -1, -1))
    with pytest.raises(ProcFeaturesError, match=r"Several rows would each get the whole.*\['t0', 't1'\]"):
        map_with_processor(source.to_iterable_dataset() if way == "stream" else source, raw)


@pytest.mark.parametrize("way", ["stored", "lazy", "stream", "augmented", "feature"])
def test_a_manifest_of_segments_gives_audio_and_labels(way, meeting, wav2vec2):
    wav2vec2.feature_extractor.do_normalize = False
    rows = [{**LAYOUTS["NeMo"](meeting, *span), "text": text} for span, text in zip(SPANS, TEXTS, strict=True)]
    source = Dataset.from_list(rows)
    assert infer_features(source, wav2vec2).unused == []
    if way == "feature":
        source = source.cast_column("audio_filepath", Audio())
    options = {"lazy": {"lazy": True}, "augmented": {"augment": lambda wave: wave}}.get(way, {})
    processed = map_with_processor(source.to_iterable_dataset() if way == "stream" else source, wav2vec2, **options)
    assert_spans(processed)
    assert Collator(processed, wav2vec2)(list(processed)).keys().isdisjoint(["offset", "duration"])
    assert [wav2vec2.tokenizer.decode(row["labels"], group_tokens=False).lower() for row in processed] == TEXTS


def test_times_can_be_named_or_ignored(meeting, raw):
    source = Dataset.from_list([{"file": meeting, "t0": start, "t1": end, "end": 2.0} for start, end in SPANS])
    assert_spans(map_with_processor(source, raw, inputs={"audio": "file", "start": "t0", "end": "t1"}))
    lengths = source.add_column("length", [end - start for start, end in SPANS])
    assert_spans(map_with_processor(lengths, raw, inputs={"audio": "file", "offset": "t0", "duration": "length"}))
    source = source.remove_columns("end").rename_columns({"t0": "start", "t1": "end"})
    assert_spans(map_with_processor(source, raw, inputs="file"))
    assert_spans(map_with_processor(source, raw, ignore=["start", "end"]), [(0, 10)] * 2)


def test_other_times_are_another_result_in_the_cache(meeting, raw):
    for spans in (SPANS, [SPANS[0], (2.0, 2.5)]):
        assert_spans(map_with_processor(Dataset.from_list([LAYOUTS["NeMo"](meeting, *s) for s in spans]), raw), spans)


def test_a_function_gets_whole_files_unless_the_times_are_named(meeting, raw):
    def function(batch, processor):
        return processor(batch["audio"], sampling_rate=RATE)

    source = Dataset.from_list([LAYOUTS["AMI"](meeting, *span) for span in SPANS])
    assert_spans(map_with_processor(source, raw, function=function), [(0, 10)] * 2)
    inputs = {"audio": "audio", "start": "begin_time", "end": "end_time"}
    assert_spans(map_with_processor(source, raw, function=function, inputs=inputs))


def test_audio_that_is_cut_already_is_not_cut_again(tmp_path, raw):
    spans = [(0.0, 1.0), (0.2, 3.0), (6.0, 7.5), (9.0, 9.3)]
    files = [write_wav(tmp_path / f"{s}.wav", PCM[round(s * RATE) : round(e * RATE), 0]) for s, e in spans]
    source = Dataset.from_list([LAYOUTS["AMI"](file, *span) for file, span in zip(files, spans, strict=True)])
    assert_spans(map_with_processor(source.add_column("channel", [1] * 4), raw), spans, [0] * 4)


def test_an_end_may_be_missing_or_a_little_late(meeting, raw):
    source = Dataset.from_dict({"audio": [meeting] * 3, "start": [None, 4.0, 0.3], "end": [None, None, 10.02]})
    assert_spans(map_with_processor(source, raw), [(0, 10), (4, 10), (0.3, 10)], [0] * 3)


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (16000, 48000, "neither inside the file of 10.00 s.*divide.*ignore="),
        (8, 12, "neither inside"),
        (3, 3, "ends after it starts"),
    ],
)
def test_times_that_cannot_be_right_make_a_bad_row(start, end, message, meeting, raw):
    with pytest.raises(ProcFeaturesError, match=f"Row 0, column 'audio'.*{message}"):
        map_with_processor(Dataset.from_list([LAYOUTS["AMI"](meeting, start, end)]), raw)


@pytest.mark.parametrize("channels", [[1, 0], ["B", "A"], [[1], [0]]])
def test_a_channel_is_picked(channels, tmp_path, raw):
    call = write_wav(tmp_path / "call.wav", PCM)
    source = Dataset.from_list([LAYOUTS["NeMo"](call, *span) for span in SPANS])
    assert_spans(map_with_processor(source.add_column("channel", channels), raw), channels=(1, 0))
    assert_spans(map_with_processor(source.add_column("channel_id", channels), raw), channels=(1, 0))
    assert infer_features(source.add_column("channel", ["BBC One", "A"]), raw).unused == ["channel"]
    with pytest.raises(ProcFeaturesError, match=r"Row 1.*a channel from 0 to 1, found 2"):
        map_with_processor(source.add_column("channel", [1, 2]), raw)


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "m4a"])
def test_a_segment_does_not_depend_on_those_read_before_it(extension, tmp_path, raw, clip, assert_same):
    from torchcodec.encoders import AudioEncoder

    file = str(tmp_path / f"a.{extension}")
    AudioEncoder(torch.from_numpy(clip(12, 44100))[None], sample_rate=44100).to_file(file)
    starts = [*np.arange(0, 11, 0.7), *np.random.default_rng(0).uniform(0, 11, 20), 0.26, 11.6]
    source = Dataset.from_dict({"audio": [file] * len(starts), "offset": starts, "duration": [0.4] * len(starts)})
    together = map_with_processor(source, raw, lazy=True)
    assert_same(list(together), [pickle.loads(pickle.dumps(together))[row] for row in range(len(starts))])


def test_a_recording_that_is_replaced_is_opened_again(meeting, raw):
    processed = map_with_processor(Dataset.from_list([LAYOUTS["NeMo"](meeting, *s) for s in SPANS]), raw, lazy=True)
    assert_spans(processed)
    write_wav(meeting, PCM[:-9, 1])
    assert_spans(processed, channels=(1, 1))


def test_only_the_segment_is_decoded_and_limited(tmp_path, raw, monkeypatch):
    from torchcodec.decoders import AudioDecoder

    long = write_wav(tmp_path / "long.wav", np.tile(PCM[:, 0], 10))
    monkeypatch.setattr(size_limits, "MOST_SECONDS", 70)
    monkeypatch.setattr(AudioDecoder, "get_all_samples", None)
    assert_spans(map_with_processor(Dataset.from_list([LAYOUTS["NeMo"](long, s + 90, e + 90) for s, e in SPANS]), raw))
    with pytest.raises(ProcFeaturesError, match="up to 70 s, found 80 s"):
        map_with_processor(Dataset.from_list([LAYOUTS["NeMo"](long, 5.0, 85.0)]), raw)


@pytest.mark.parametrize("extension", ["flac", "mp3"])
def test_a_resampled_segment_is_that_part_of_the_resampled_file(extension, tmp_path, raw, clip):
    from torchcodec.encoders import AudioEncoder

    file = str(tmp_path / f"a.{extension}")
    AudioEncoder(torch.from_numpy(clip(8, 22050))[None], sample_rate=22050).to_file(file)
    whole, part = (
        map_with_processor(Dataset.from_list([row]), raw)[0] for row in ({"audio": file}, LAYOUTS["NeMo"](file, 4, 6))
    )
    torch.testing.assert_close(part["input_values"], whole["input_values"][4 * RATE : 6 * RATE], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("numbers", "path"),
    [
        ({"t0": [1.0, 6.0]}, "t0"),
        ({"from": ["1.0", "6.0"]}, "from"),
        ({"at": [SECOND, SECOND * 6]}, "at"),
        ({"time": ["1.0-3.0", "6.0-7.5"]}, "time"),
        ({"timestamp": [[1, 3], [6, 7]]}, "timestamp"),
        (
            {
                "meta": [
                    {"at": "0:01"},
                    {"at": "0:06"},
                ]
            },
            "meta.at",
        ),
    ],
)
def test_transcripts_that_share_a_recording_beside_unread_numbers_are_refused(numbers, path, meeting, wav2vec2):
    columns = {"audio": [meeting] * 2, "text": TEXTS, "id": [1, 2], "duration": [10, 10], "speaker": ["a", "b"]}
    assert len(map_with_processor(Dataset.from_dict(columns), wav2vec2)) == 2
    source = Dataset.from_dict(columns | numbers)
    for given in (source, source.to_iterable_dataset(), source.cast_column("audio", Audio())):
        with pytest.raises(
            ProcFeaturesError, match=rf"whole of '.*meeting.wav', and \['{path}'\] would not be read.*ignore="
        ):
            map_with_processor(given, wav2vec2)
    assert len(map_with_processor(source, wav2vec2, ignore=path)) == 2


def test_a_processor_for_speech_or_ocr_does_not_run_on_text_alone(whisper, vit, bert):
    source = Dataset.from_dict({"text": TEXTS, "key": ["a", "b"]})
    for processor, kind in ((whisper, "audio"), (transformers.TrOCRProcessor(vit, bert), "images")):
        with pytest.raises(ProcFeaturesError, match=f"Found no {kind} column.*inputs={{'text': 'text'}}"):
            map_with_processor(source, processor)
        assert "input_ids" in map_with_processor(source, processor, inputs={"text": "text"}).column_names


@pytest.mark.parametrize("as_bytes", [False, True])
def test_images_are_found_by_their_values(as_bytes, tmp_path, vit, bert, make_image):
    make_image(40, 40).save(tmp_path / "line.JPG")
    scan = (tmp_path / "line.JPG").read_bytes() if as_bytes else str(tmp_path / "line.JPG")
    source = Dataset.from_dict({"scan": [scan], "original": ["missing.png"], "text": ["Total"]})
    processed = map_with_processor(source, transformers.TrOCRProcessor(vit, bert))
    assert processed.column_names == ["original", "pixel_values", "labels"]


# Each frame of this video has one brightness, which gives its number away.
FPS, FRAMES = 8, 48


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    from torchcodec.encoders import VideoEncoder

    path = str(tmp_path_factory.mktemp("video") / "counter.mp4")
    frames = (torch.arange(FRAMES, dtype=torch.uint8) * 5).reshape(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    VideoEncoder(frames.contiguous(), frame_rate=FPS).to_file(path, crf=0)
    return path


@pytest.fixture(params=["VideoMAEVideoProcessor", "VideoMAEImageProcessor", "VivitImageProcessor"])
def framer(request):
    own = {"offset": False, "rescale_factor": 1 / 255} if "Vivit" in request.param else {}
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    return getattr(transformers, request.param)(**sizes, do_normalize=False, **own)


def numbers(row):
    return (row["pixel_values"].mean(dim=(1, 2, 3)) * 255 / 5).round().int().tolist()


@pytest.mark.newest
@pytest.mark.parametrize("augment", [None, v2.RandomResizedCrop(16)])
@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({}, {"num_frames": 4}, [0, 12, 24, 36]),
        ({}, {"fps": 0.5}, [0, 16, 32]),
        ({"start": 2.0, "end": 4.0}, {"num_frames": 4}, [16, 20, 24, 28]),
        ({"time_start": 130, "time_end": 136}, {"num_frames": 4}, [0, 12, 24, 36]),
        ({"offset": 5.5, "duration": 0.5}, {}, [44, 45, 46, 47]),
        ({"offset": 1.0, "duration": 0.25}, {"num_frames": 4}, [8, 8, 9, 9]),
        ({}, {"num_frames": 96}, np.arange(FRAMES).repeat(2).tolist()),
    ],
)
def test_the_frames_of_a_video_file(columns, options, expected, augment, counter, framer):
    source = Dataset.from_list([{"file_path": counter, "label": 1, **columns}])
    assert numbers(map_with_processor(source, framer, processor_kwargs=options, augment=augment)[0]) == expected


@pytest.mark.newest
def test_training_takes_a_random_clip_and_other_splits_the_middle_one(counter, framer):
    source = Dataset.from_dict({"video": [counter]}).cast_column("video", Video())
    options = {"processor_kwargs": {"num_frames": 4, "fps": 4}, "augment": v2.RandomHorizontalFlip()}
    splits = DatasetDict(train=source, test=source)
    assert "because each read takes another clip" in str(infer_features(splits, framer, **options))
    data = map_with_processor(splits, framer, **options)
    assert numbers(data["test"][0]) == [20, 22, 24, 26]
    transformers.set_seed(0)
    clips = [numbers(data["train"][0]) for _ in range(12)]
    assert len({clip[0] for clip in clips}) > 6 and (np.diff(clips) == 2).all()
    transformers.set_seed(0)
    assert numbers(data["train"][0]) == clips[0]


@pytest.mark.newest
def test_frames_in_the_row_are_repeated_or_clipped_too(framer):
    frames = (np.arange(6, dtype=np.uint8) * 5).reshape(-1, 1, 1, 1) * np.ones((1, 20, 20, 3), np.uint8)
    source = Dataset.from_dict({"video": [frames.tolist()]})
    for options, expected in (({"num_frames": 8}, [0, 0, 1, 2, 3, 3, 4, 5]), ({"num_frames": 2, "fps": 1}, [2, 3])):
        assert numbers(map_with_processor(source, framer, processor_kwargs=options)[0]) == expected


@pytest.mark.newest
@pytest.mark.parametrize("name", ["VideoMAEImageProcessor", "VivitImageProcessor"])
def test_an_image_processor_gets_the_frames_of_a_file(name, tmp_path, video_file, assert_rows):
    from torchcodec.decoders import VideoDecoder

    processor, path = getattr(transformers, name)(), video_file(tmp_path / "a.mp4", 8, 48, 64)
    frames = list(map(v2.functional.to_pil_image, VideoDecoder(path).get_frames_at([0, 4]).data))
    for inputs in (None, "movie", {"videos": "movie"}):
        options = {"inputs": inputs, "processor_kwargs": {"num_frames": 2}}
        assert_rows(
            map_with_processor(Dataset.from_dict({"movie": [path]}), processor, **options),
            [processor(frames, return_tensors="pt")],
        )


@pytest.mark.newest
@pytest.mark.parametrize(
    ("columns", "options", "frames"),
    [
        ({"start": 2.0, "end": 4.0}, {"fps": 2}, [16, 20, 24, 28]),
        ({"start": 2.0, "end": 2.25}, {"num_frames": 4}, [16, 16, 17, 17]),
        ({}, {"num_frames": 96}, np.arange(FRAMES).repeat(2).tolist()),
    ],
)
def test_a_video_in_a_chat_may_be_a_segment_or_short(columns, options, frames, counter):
    from torchcodec.decoders import VideoDecoder

    def asking(**source):
        return [{"role": "user", "content": [{"type": "video", **source}, {"type": "text", "text": "What?"}]}]

    processor = tiny.qwen2_vl()
    processor.chat_template = (templates.FOLDER / "qwen2_5_vl.jinja").read_text()
    pixels = VideoDecoder(counter).get_frames_at(frames).data.numpy()
    expected = processor.apply_chat_template(
        [asking(video=pixels)], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    rows = [
        {"messages": asking(), "video": counter, **columns},
        *([] if columns else [{"messages": asking(path=counter)}]),
    ]
    for row in rows:
        (found,) = map_with_processor(Dataset.from_list([row]), processor, processor_kwargs=options)
        assert torch.equal(found["pixel_values_videos"], expected["pixel_values_videos"])
        assert torch.equal(found["input_ids"], expected["input_ids"][0])


def test_a_photo_is_not_decoded_as_a_video(make_image, encoded, assert_rows):
    processor, file = transformers.VideoMAEImageProcessor(), encoded(make_image(48, 64), "JPEG")
    expected = processor(PIL.Image.open(io.BytesIO(file)), return_tensors="pt")
    assert_rows(map_with_processor(Dataset.from_dict({"image": [file]}), processor), [expected])
