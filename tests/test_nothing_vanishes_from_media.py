"""Every part of a row of images, objects, audio or video is used, or listed as unused, or refused."""

import copy
import functools
import wave

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from datasets import Dataset
from torchvision.transforms import v2

from procfeatures import ProcFeaturesError, infer_features, map_with_processor

pytestmark = [pytest.mark.slow, pytest.mark.newest]

PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
    "detr": lambda: transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80}),
    "segformer": lambda: transformers.SegformerImageProcessor(do_resize=False),
    "mask2former": lambda: transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=0),
    "dpt": lambda: transformers.DPTImageProcessor(size={"height": 16, "width": 16}),
    "waveform": transformers.Wav2Vec2FeatureExtractor,
    "video": lambda: transformers.VideoMAEVideoProcessor(size={"shortest_edge": 16}, crop_size=16),
    "frames": lambda: transformers.VideoMAEImageProcessor(size={"shortest_edge": 16}, crop_size=16),
}
FLIP = {"augment": v2.RandomHorizontalFlip(1)}
XYWH = {"box_format": "xywh"}
MASKS = {**XYWH, "processor_kwargs": {"return_segmentation_masks": True}}
FRAMES = {"processor_kwargs": {"num_frames": 2}}
BOX = {"bbox": [4.0, 6.0, 20.0, 30.0], "category": 1}
PARTS = {"segmentation": [[4.0, 6.0, 24.0, 6.0, 24.0, 36.0]], "keypoints": [10.0, 12.0, 1.0]}
COCO = {"bbox": BOX["bbox"], "category_id": 1, "area": 90.0, "iscrowd": 0, "keypoints": PARTS["keypoints"]}
# A processor, a row, and the call's options. A string such as "photo.png" stands for a file.
LAYOUTS = [
    ("vit", {"image": "photo.png", "label": 1, "source": "web"}, {}),
    ("vit", {"Scan": "photo.png", "label": 1, "meta": {"camera": "left", "iso": 100}}, FLIP),
    ("vit", {"before": "photo.png", "after": "photo.png", "label": 0}, {**FLIP, "inputs": ["before", "after"]}),
    ("vit", {"image": "photo.png", "keypoints": [[10.0, 12.0], [20.0, 30.0]], "person": 3}, FLIP),
    ("vit", {"image": "photo.png", "objects": {"keypoints": [PARTS["keypoints"]], "name": ["Ann"]}}, FLIP),
    ("dpt", {"image": "photo.png", "depth": "depth.tif", "scene": "hall"}, FLIP),
    ("dpt", {"image": "photo.png", "depth": "depth.tif"}, {}),
    ("segformer", {"image": "photo.png", "mask": "mask.png", "depth": "depth.tif", "id": 3}, FLIP),
    ("mask2former", {"image": "photo.png", "mask": "mask.png", "instance_id_to_semantic_id": {"1": 5, "2": 5}}, {}),
    (
        "mask2former",
        {
            "image": "photo.png",
            "mask": "mask.png",
            "segments_info": [{"id": n, "category_id": 5, "area": 9} for n in (1, 2)],
        },
        FLIP,
    ),
    ("detr", {"image": "photo.png", "objects": [{**BOX, **PARTS, "id": 7, "occluded": False}], "image_id": 3}, XYWH),
    ("detr", {"image": "photo.png", "objects": [{**BOX, **PARTS, "iscrowd": 0}], "image_id": "a"}, {**MASKS, **FLIP}),
    (
        "detr",
        {
            "image": "photo.png",
            "objects": {"bbox": [BOX["bbox"]], "label": [1], "area": [90.0]},
            "width": 64,
            "height": 48,
        },
        XYWH,
    ),
    (
        "detr",
        {"image": "photo.png", "boxes": [{"bbox": [0.5, 0.5, 0.2, 0.2], "category": 1, "score": 0.5}]},
        {"box_format": "yolo"},
    ),
    ("detr", {"image": "photo.png", "annotations": {"image_id": 2, "annotations": [COCO]}}, FLIP),
    ("detr", {"image": "photo.png", "objects": [BOX]}, {}),
    ("wav2vec2", {"audio_filepath": "call.wav", "offset": 1.0, "duration": 1.0, "text": "hi", "speaker": "a"}, {}),
    ("wav2vec2", {"audio": {"path": "call.wav", "start": 1.0, "end": 2.0, "gain": 3}, "text": "hi", "channel": 0}, {}),
    ("wav2vec2", {"wav": "call.wav", "duration": 4.0, "transcript": "hi", "snr": 9.5}, {}),
    (
        "whisper",
        {"audio": "call.wav", "sentence": "Hi", "locale": "de", "up_votes": 2, "begin_time": 1, "end_time": 3},
        {},
    ),
    ("waveform", {"clip": "call.wav", "start_ms": 500, "end_ms": 2000, "label": 1}, {"augment": torch.neg}),
    ("waveform", {"audio": {"array": [0.1, -0.2, 0.3, 0.0], "sampling_rate": 16000, "path": "a"}, "label": 1}, {}),
    ("video", {"video": "film.mp4", "label": 1, "youtube_id": "a"}, FRAMES),
    ("video", {"movie": "film.mp4", "start": 0.5, "end": 2.5, "label": 1, "channel": "news"}, {**FRAMES, **FLIP}),
    ("frames", {"video": {"path": "film.mp4", "offset": 0.5, "duration": 1.5, "fps": 4}, "label": 1}, FRAMES),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory, make_image, video_file):
    """For each name that stands for a file, two files that differ."""
    folder = tmp_path_factory.mktemp("files")
    for seed in (0, 1):
        random = np.random.default_rng(seed)
        make_image(48, 64, seed).save(folder / f"{seed}photo.png")
        PIL.Image.fromarray(random.integers(0, 3, (48, 64), np.uint8)).save(folder / f"{seed}mask.png")
        PIL.Image.fromarray(random.random((48, 64), np.float32) + 1).save(folder / f"{seed}depth.tif")
        video_file(folder / f"{seed}film.mp4", 16, 32, 32, 50 * seed)
        with wave.open(str(folder / f"{seed}call.wav"), "wb") as file:
            file.setparams((2, 2, 16000, 0, "NONE", ""))
            file.writeframes(random.integers(-9000, 9000, 4 * 16000 * 2, np.int16).tobytes())
    return {path.name[1:]: [str(folder / f"{seed}{path.name[1:]}") for seed in (0, 1)] for path in folder.iterdir()}


def places(value, place=()):
    if not isinstance(value, (dict, list)):
        return [place]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [each for key, item in items for each in places(item, (*place, key))]


def filled(row, files, changed=None):
    """The row with real files, and with another value at the place `changed`."""
    row = copy.deepcopy(row)
    for place in places(row):
        parent = functools.reduce(lambda value, key: value[key], place[:-1], row)
        old = parent[place[-1]]
        if old in files:
            parent[place[-1]] = files[old][place == changed]
        elif place == changed and isinstance(old, str):
            parent[place[-1]] = "fr" if old == "de" else f"{old} there"
        elif place == changed:
            parent[place[-1]] = (
                not old if isinstance(old, bool) else old + (0.1 if 0 < old < 1 and "bbox" in place else 1)
            )
    return row


@pytest.mark.parametrize(("name", "row", "options"), LAYOUTS)
def test_changing_one_leaf_changes_the_outputs_or_is_listed_or_refused(name, row, options, files, request, same):
    processor = PROCESSORS[name]() if name in PROCESSORS else request.getfixturevalue(name)

    def outputs(changed):
        """Without what is only passed through, so that it cannot count as a change."""
        made = map_with_processor(Dataset.from_list([filled(row, files, changed)]), processor, lazy=True, **options)[0]
        return {key: value for key, value in made.items() if key not in row or key in ("label", *plan.remove_columns)}

    plan = infer_features(Dataset.from_list([filled(row, files)]), processor, **options)
    unchanged = outputs(None)
    for place in places(row):
        path = ".".join(key for key in place if isinstance(key, str))
        is_listed = any(f"{path}.".startswith(f"{entry}.") for entry in plan.unused)
        try:
            has_effect = not same(outputs(place), unchanged)
        except ProcFeaturesError:
            continue
        assert has_effect or is_listed, f"{place} vanished"
        assert not (has_effect and is_listed), f"{place} is used, and listed as unused"
