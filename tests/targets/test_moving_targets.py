"""Everything that lies on an image still lies on it after `augment=`, the processor and `Collator`."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from datasets import Array2D, Dataset, DatasetDict, Image, List
from pycocotools import mask as coco
from torchvision import tv_tensors
from torchvision.transforms import v2

from procfeatures import Collator, ProcFeaturesError, check, infer_features, map_with_processor, show

PLAIN = {"image_mean": [0] * 3, "image_std": [1] * 3}
WITH_MASKS = {"box_format": "xywh", "processor_kwargs": {"return_segmentation_masks": True}}
# The left, top, width and height of a red and a green patch, whose classes are 0 and 1.
PATCHES = [(6, 8, 26, 24), (44, 30, 28, 26)]
MOVES = v2.Compose(
    [
        v2.RandomResizedCrop((60, 70), scale=(0.3, 1)),
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.RandomRotation(40),
    ]
)


def scene(number=0):
    array = np.full((64 + 8 * number, 80, 3), (0, 0, 255), np.uint8)
    for channel, (x, y, width, height) in enumerate(PATCHES):
        array[y : y + height, x : x + width] = np.eye(3)[channel] * 255
    return array


def polygon(x, y, width, height):
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def points(x, y, width, height):
    return [x + 5, y + 5, 2, x + width - 5, y + height - 5, 1, 0, 0, 0]


def scenes(**columns):
    """Two scenes of different sizes. Each of `columns` makes a value from a scene's pixels."""
    arrays = [scene(number) for number in range(2)]
    made = {name: list(map(make, arrays)) for name, make in columns.items()}
    return Dataset.from_dict({"image": list(map(PIL.Image.fromarray, arrays)), **made})


def objects(**fields):
    return lambda array: {
        "bbox": list(map(list, PATCHES)),
        "category": [0, 1],
        **{n: f(array) for n, f in fields.items()},
    }


def of_patches(make):
    return lambda _: [make(*patch) for patch in PATCHES]


def depth_of(array):
    return (1.5 + array[..., 0] / 255 * 3.25 + array[..., 1] / 255 * 7.5).astype(np.float32)


def classes_of(array):
    return PIL.Image.fromarray(array[..., 0] // 255 + array[..., 1] // 255 * 2)


def batches(processed, processor, count=8):
    transformers.set_seed(0)
    collator = Collator(processed, processor)
    return [collator(list(processed)) for _ in range(count)]


def interior(region, margin=2):
    """The pixels of a region that are at least `margin` from its edge."""
    outside = torch.nn.functional.pad(~region, [margin] * 4, value=True).float()
    return torch.nn.functional.max_pool2d(outside[None], 2 * margin + 1, 1)[0] == 0


@pytest.fixture
def detr():
    return transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 150}, **PLAIN)


@pytest.fixture(params=["torchvision", "albumentations"])
def moves(request):
    if request.param == "torchvision":
        return lambda *targets: v2.Compose([MOVES, v2.SanitizeBoundingBoxes()]) if "boxes" in targets else MOVES
    library = request.getfixturevalue("albumentations")
    steps = [library.RandomResizedCrop((60, 70), scale=(0.3, 1)), library.HorizontalFlip(), library.Rotate(40, p=1)]
    return lambda *targets: library.Compose(
        steps,
        library.BboxParams("coco", label_fields=["category"]) if "boxes" in targets else None,
        library.KeypointParams("xy") if "keypoints" in targets else None,
    )


def test_keypoints_and_polygons_lie_on_their_patch(detr, moves):
    source = scenes(objects=objects(keypoints=of_patches(points), segmentation=of_patches(polygon)))
    data = map_with_processor(
        DatasetDict(train=source, test=source), detr, **WITH_MASKS, augment=moves("boxes", "keypoints")
    )
    visibility, counts = [], set()
    for batch in batches(data["train"], detr, 12) + batches(data["test"], detr, 1):
        for image, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
            counts.add(len(labels["class_labels"]))
            own = zip(labels["class_labels"], labels["masks"], labels["keypoints"].reshape(-1, 3, 3), strict=True)
            for channel, mask, found in own:
                patch = image[channel] > 0.5
                assert mask[interior(patch, 3)].all() and patch[interior(mask, 3)].all()
                near = ~interior(~patch)
                assert all(near[int(y), int(x)] for x, y, visible in found.tolist() if visible)
                assert not found[found[:, 2] == 0].any()
                visibility.append(tuple(found[:, 2].tolist()))
    assert {(2, 1, 0), (2, 0, 0), (0, 1, 0)} <= set(visibility) <= {(2, 1, 0), (2, 0, 0), (0, 1, 0), (0, 0, 0)}
    assert 2 in counts


def test_keypoints_stay_with_their_object_when_another_is_removed(detr):
    crop = v2.Compose(
        [
            lambda s: {
                n: v2.functional.crop(v, 28, 40, 32, 40) if v.ndim > 1 and n != "visibility" else v
                for n, v in s.items()
            },
            v2.SanitizeBoundingBoxes(),
        ]
    )
    source = scenes(objects=objects(keypoints=of_patches(points)))
    labels = map_with_processor(source, detr, box_format="xywh", augment=crop)[0]["labels"]
    assert labels["class_labels"].tolist() == [1]
    assert labels["keypoints"].tolist() == [[27, 21, 2], [81, 69, 1], [0, 0, 0]]


def test_a_point_that_was_cropped_away_does_not_return_with_padding(detr):
    source = scenes(objects=objects(keypoints=of_patches(points)))
    moves = v2.Compose([v2.CenterCrop(40), v2.Pad(30)])
    labels = map_with_processor(source, detr, box_format="xywh", augment=moves)[0]["labels"]
    assert labels["keypoints"][:, 2].tolist() == [0, 1, 0, 2, 0, 0]


def test_a_row_that_loses_every_object_has_no_masks(detr):
    source = scenes(objects=objects(keypoints=of_patches(points), segmentation=of_patches(polygon)))
    processed = map_with_processor(source, detr, **WITH_MASKS, augment=v2.CenterCrop((6, 8)))
    for labels in batches(processed, detr, 1)[0]["labels"]:
        assert (labels["masks"].shape, labels["keypoints"].shape) == ((0, 96, 128), (0, 3))


def rle(array, channel):
    return {**coco.encode(np.asfortranarray(array[..., channel] // 255))}


MASKS = {
    "flat polygon": of_patches(lambda *patch: polygon(*patch)[0]),
    "pairs": of_patches(lambda *patch: np.reshape(polygon(*patch), (4, 2)).tolist()),
    "compressed RLE": lambda a: [{**rle(a, c), "counts": rle(a, c)["counts"].decode()} for c in (0, 1)],
    "arrays": lambda a: [(a[..., c] // 255).tolist() for c in (0, 1)],
    "mixed JSON": lambda a: [
        json.dumps(polygon(*PATCHES[0])),
        json.dumps({**rle(a, 1), "counts": rle(a, 1)["counts"].decode()}),
    ],
}


@pytest.mark.parametrize("form", [*MASKS, "images"])
@pytest.mark.parametrize("augment", [None, v2.Identity()])
def test_every_form_of_mask_gives_what_the_processor_makes_of_polygons(form, augment, detr, encoded, assert_same):
    if form == "images":
        source = scenes(objects=objects(mask=lambda a: [encoded(PIL.Image.fromarray(a[..., c])) for c in (0, 1)]))
        source = source.cast_column("objects", {**source.features["objects"], "mask": List(Image())})
    else:
        source = scenes(objects=objects(segmentation=MASKS[form]))
    annotations = [
        {"bbox": p, "category_id": n, "area": p[2] * p[3], "segmentation": polygon(*p)} for n, p in enumerate(PATCHES)
    ]
    expected = detr(
        source[0]["image"],
        annotations={"image_id": 0, "annotations": annotations},
        return_segmentation_masks=True,
        return_tensors="pt",
    )
    assert_same(
        map_with_processor(source, detr, **WITH_MASKS, augment=augment)[0]["labels"], dict(expected["labels"][0])
    )


def test_a_crowd_is_dropped_with_its_mask(detr):
    source = scenes(objects=objects(segmentation=of_patches(polygon), iscrowd=lambda _: [1, 0]))
    row = map_with_processor(source, detr, **WITH_MASKS)[0]
    assert row["labels"]["class_labels"].tolist() == [1]
    assert row["labels"]["masks"][0][interior(row["pixel_values"][1] > 0.5)].all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, 'expected polygons, an RLE or a mask in the "segmentation"'),
        ({"segmentation": lambda _: [{"size": [8, 8], "counts": [64]}] * 2}, "masks of the image's 80x64, found 8x8"),
        ({"segmentation": lambda _: [{"size": [64, 80], "counts": [9, 9]}] * 2}, "an RLE of the image's 5,120 pixels"),
        ({"segmentation": lambda _: [[[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]] * 2}, "polygons in pixels"),
        (
            {"segmentation": of_patches(polygon), "keypoints": lambda _: [[5, 6, 7, 8]] * 2},
            'ignore="objects.keypoints"',
        ),
    ],
)
def test_parts_of_objects_that_cannot_be_right_make_a_bad_row(fields, message, detr):
    with pytest.raises(ProcFeaturesError, match=f"Row 0, column 'objects'.*{message}"):
        map_with_processor(scenes(objects=objects(**fields)), detr, **WITH_MASKS)


def test_unused_polygons_are_listed_and_keypoints_can_be_ignored(detr):
    source = scenes(objects=objects(keypoints=lambda _: [[5, 6, 7, 8]] * 2, segmentation=of_patches(polygon)))
    plan = infer_features(source, detr, box_format="xywh", ignore="objects.keypoints", augment=MOVES)
    assert {"objects.segmentation", "objects.keypoints"} == set(plan.unused)
    assert "return_segmentation_masks" in str(plan) and "keypoints" not in plan.features["labels"]


DEPTH_PROCESSORS = {
    "square": lambda: transformers.DPTImageProcessor(size={"height": 96, "width": 96}, **PLAIN),
    "cropping": lambda: transformers.BitImageProcessor(size={"shortest_edge": 80}, crop_size=64, **PLAIN),
    "padding": lambda: transformers.DPTImageProcessor(do_resize=False, do_pad=True, size_divisor=48, **PLAIN),
    "padded in the batch": lambda: transformers.DetrImageProcessor(
        size={"shortest_edge": 96, "longest_edge": 150}, **PLAIN
    ),
}


@pytest.mark.parametrize("kind", DEPTH_PROCESSORS)
def test_a_depth_map_lies_on_its_patches(kind, moves):
    processor = DEPTH_PROCESSORS[kind]()
    source = scenes(depth=lambda array: PIL.Image.fromarray(depth_of(array)))
    data = map_with_processor(DatasetDict(train=source, test=source), processor, inputs="image", augment=moves())
    for batch in batches(data["train"], processor, 4) + batches(data["test"], processor, 1):
        assert batch["labels"].dtype == torch.float32 and "depth" not in batch
        for image, depth in zip(batch["pixel_values"], batch["labels"], strict=True):
            for region, value in zip([*(image > 0.99), image.sum(0) < 0.01], [4.75, 9, 1.5, 0], strict=True):
                assert ((depth[interior(region)] - value).abs() < 0.05).all()
            assert (depth[depth != 0] > 1.499).all()  # Nothing is blended with the unknown.


def test_a_depth_map_is_interpolated_and_keeps_its_values_under_changes_of_colour():
    source = scenes(labels=lambda array: np.tile(np.arange(1, 81, dtype=np.float32), (len(array), 1))).select([0])
    moves = v2.Compose([v2.Resize((128, 160)), v2.ColorJitter(0.9, 0.9), v2.RandomInvert(1)])
    labels = map_with_processor(source, transformers.DPTImageProcessor(do_resize=False), augment=moves)[0]["labels"]
    torch.testing.assert_close(labels[5, 1:-1], torch.arange(158) / 2 + 1.25)


@pytest.mark.newest
def test_a_depth_model_learns_from_the_batch():
    processor = transformers.GLPNImageProcessor()
    sizes = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4, "decoder_hidden_size": 8}
    model = transformers.GLPNForDepthEstimation(transformers.GLPNConfig(**sizes))
    source = scenes(depth=lambda array: PIL.Image.fromarray((depth_of(array) * 1000).astype(np.uint16)))
    assert "inputs={'images': 'image', 'depth_maps': 'depth'}" in str(infer_features(source, processor))
    processed = map_with_processor(source, processor, inputs={"images": "image", "depth_maps": "depth"})
    assert model(**Collator(processed, processor, model=model)(list(processed))).loss.isfinite()
    assert "No problems" in str(check(processed, processor, model))
    assert "depths from 1500 to 9000" in str(show(processed, processor))


@pytest.mark.parametrize("column", ["keypoints", "objects"])
def test_keypoints_without_boxes_lie_on_their_patch(column, moves):
    processor = DEPTH_PROCESSORS["cropping"]()
    centres = [[x + width / 2, y + height / 2] for x, y, width, height in PATCHES]
    source = scenes(**{column: lambda _: centres if column == "keypoints" else {"keypoints": [centres]}})
    processed = map_with_processor(source, processor, augment=moves("keypoints"))
    seen = 0
    for batch in batches(processed, processor):
        for image, found in zip(batch["pixel_values"], batch["keypoints"].reshape(2, 2, 3), strict=True):
            for channel, (x, y, visible) in enumerate(found.tolist()):
                seen += bool(visible)
                assert not visible or (~interior(image[channel] < 0.5))[int(y), int(x)]
    assert seen > 8
    assert "visible keypoint" in str(show(map_with_processor(source, processor, augment=v2.Identity()), processor))


@pytest.mark.parametrize(
    ("options", "ignored"), [({}, 255), ({"do_reduce_labels": True}, 255), ({"ignore_index": -100}, -100)]
)
def test_new_pixels_of_a_mask_have_no_class(options, ignored, moves):
    segformer = transformers.SegformerImageProcessor(
        do_resize=False, do_reduce_labels=bool(options.get("do_reduce_labels")), **PLAIN
    )
    segformer.ignore_index = options.get("ignore_index")
    source = scenes(mask=lambda array: PIL.Image.fromarray(np.asarray(classes_of(array)) + segformer.do_reduce_labels))
    for batch in batches(map_with_processor(source, segformer, augment=moves()), segformer, 3):
        for image, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
            for region, value in zip([*(image > 0.99), image.sum(0) < 0.01], [1, 2, 0, ignored], strict=True):
                assert (labels[interior(region, 1)] == value).all()
        assert (batch["labels"] == ignored).any()


@pytest.mark.parametrize(
    "grow",
    [
        v2.Pad(6, fill=124),
        v2.Pad(6, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.RandomCrop((76, 92), pad_if_needed=True),
        v2.CenterCrop((76, 92)),
        v2.RandomAffine(0, scale=(0.5, 0.6)),
        v2.RandomPerspective(p=1),
        v2.RandomZoomOut(side_range=(1.5, 2), p=1),
    ],
)
def test_no_transform_invents_a_class(grow):
    segformer = transformers.SegformerImageProcessor(do_resize=False)
    source = scenes(mask=lambda array: PIL.Image.fromarray(np.asarray(classes_of(array)) + 1)).select([0])
    assert set(map_with_processor(source, segformer, augment=grow)[0]["labels"].unique().tolist()) == {1, 2, 3, 255}


@pytest.mark.parametrize("ignore_index", [None, 255])
def test_the_corners_of_a_rotation_are_no_object(ignore_index):
    processor = transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=ignore_index)
    row = map_with_processor(scenes(mask=classes_of), processor, augment=v2.RandomRotation((30, 30)))[0]
    assert row["class_labels"].tolist() == [0, 1, 2] and not row["mask_labels"][:, 0, 0].any()


@pytest.mark.newest
@pytest.mark.parametrize("ignore_index", [None, 255])
def test_nor_are_they_for_a_processor_whose_ignore_index_shifts_the_classes(ignore_index):
    eomt = transformers.EomtImageProcessor(size={"shortest_edge": 64, "longest_edge": 80}, ignore_index=ignore_index)
    plain, rotated = (
        map_with_processor(scenes(mask=classes_of), eomt, augment=each)[0]
        for each in (None, v2.RandomRotation((30, 30)))
    )
    assert rotated["class_labels"].tolist() == plain["class_labels"].tolist()
    assert not rotated["mask_labels"][:, 0, 0].any()


OTHERS = {
    "edges": lambda array: PIL.Image.fromarray(array[..., 0]),
    "flow": lambda array: array[..., :2].astype(np.float32).tolist(),
    "weights": lambda array: array[..., 0].tolist(),
    "extra.normals": lambda array: {"normals": array.transpose(2, 0, 1).tolist(), "camera": "left"},
    "objects.bbox": objects(),
}


@pytest.mark.parametrize("path", OTHERS)
def test_anything_else_on_the_image_is_refused(path):
    vit = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    column = path.split(".")[0]
    source = scenes(**{column: OTHERS[path]})
    with pytest.raises(ProcFeaturesError, match=f"'{path}' holds .* would leave behind.*ignore=\"{path}\""):
        map_with_processor(source, vit, augment=MOVES)
    assert column in map_with_processor(source, vit, augment=MOVES, ignore=path).column_names
    assert map_with_processor(source, vit, augment=MOVES, remove_columns=["image", column]).column_names == [
        "pixel_values"
    ]


def test_a_path_is_refused_only_if_it_names_another_image_of_that_size(tmp_path):
    vit = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    PIL.Image.fromarray(scene()).save(tmp_path / "same.png")
    classes_of(scene()).save(tmp_path / "other.png")
    metadata = {"original": lambda _: str(tmp_path / "same.png"), "file_name": lambda _: "0.jpg"}
    source = scenes(**metadata, pose=lambda _: np.eye(4)).cast_column("pose", Array2D((4, 4), "float64"))
    assert len(map_with_processor(source, vit, augment=MOVES)) == 2
    with pytest.raises(ProcFeaturesError, match="'saliency' holds an array or image of the image's size"):
        map_with_processor(source.add_column("saliency", [str(tmp_path / "other.png")] * 2), vit, augment=MOVES)


def test_albumentations_must_be_told_about_boxes(albumentations, detr):
    recipe = albumentations.Compose([albumentations.HorizontalFlip()])
    with pytest.raises(ProcFeaturesError, match=r"would leave the bboxes behind.*bbox_params="):
        map_with_processor(scenes(objects=objects()), detr, box_format="xywh", augment=recipe)


@pytest.mark.parametrize("box_format", ["coco", "pascal_voc", "yolo", "albumentations"])
def test_albumentations_gets_boxes_in_its_own_format(box_format, albumentations, detr):
    flips = albumentations.Compose([albumentations.HorizontalFlip(p=1)], albumentations.BboxParams(box_format))
    found, expected = (
        map_with_processor(scenes(objects=objects()), detr, box_format="xywh", augment=each)[0]["labels"]
        for each in (flips, v2.RandomHorizontalFlip(1))
    )
    torch.testing.assert_close(found, expected)
