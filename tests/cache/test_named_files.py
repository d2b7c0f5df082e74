"""A default call notices an edit to any file that a row names, in whatever form the row names it."""

import json

import numpy as np
import PIL.Image
import pytest
import transformers
from conformance import templates, tiny
from datasets import Dataset

from procfeatures import ProcFeaturesError, map_with_processor

pytestmark = [pytest.mark.slow, pytest.mark.newest]

ROWS = 16
EDITED = 2  # A hit does not process this row again.


@pytest.fixture
def assert_notices(tmp_path, monkeypatch, make_image, assert_same):
    monkeypatch.chdir(tmp_path)

    def save_mask(row, left):
        pixels = np.zeros((56, 56, 3), np.uint8)
        pixels[4:12, left : left + 8, 0] = 1
        PIL.Image.fromarray(pixels).save(f"masks/{row}.png")
        PIL.Image.fromarray(pixels[..., 0] * 255).save(f"mask{row}.png")

    def assert_notices(rows, processor, **options):
        (tmp_path / "masks").mkdir()
        for row in range(ROWS):
            make_image(56, 56, row).save(f"{row}.png")
            save_mask(row, 3)
        source = Dataset.from_list(rows)
        map_with_processor(source, processor, **options)
        save_mask(EDITED, 15)
        fresh = map_with_processor(source, processor, cache_dir=tmp_path / "fresh", **options)
        assert_same(map_with_processor(source, processor, **options)[EDITED], fresh[EDITED])

    return assert_notices


@pytest.fixture
def detr():
    return transformers.DetrImageProcessor(size={"shortest_edge": 56, "longest_edge": 56})


def test_panoptic_masks(assert_notices, detr):
    segments = [{"id": 1, "category_id": 2, "iscrowd": 0, "area": 64, "bbox": [3, 4, 8, 8]}]
    rows = [
        {"image": f"{row}.png", "annotations": {"image_id": row, "file_name": f"{row}.png", "segments_info": segments}}
        for row in range(ROWS)
    ]
    options = {"format": "coco_panoptic", "masks_path": "masks", "return_segmentation_masks": True}
    assert_notices(rows, detr, processor_kwargs=options)


def test_an_objects_mask_as_a_plain_dict(assert_notices, detr):
    box = {"bbox": [2.0, 2.0, 10.0, 10.0], "category": 1}
    rows = [
        {"image": f"{row}.png", "objects": [{**box, "mask": {"path": f"mask{row}.png", "bytes": None}}]}
        for row in range(ROWS)
    ]
    assert_notices(rows, detr, box_format="xywh", processor_kwargs={"return_segmentation_masks": True})


@pytest.mark.parametrize("kind", ["image", "video"])
def test_blocks_in_json_text(assert_notices, kind):
    def chat(row):
        source = {"path": f"masks/{row}.png"} if kind == "image" else [f"{row}.png", f"masks/{row}.png"]
        return json.dumps([{"role": "user", "content": [{"type": kind, kind: source}]}])

    processor = tiny.qwen2_vl()
    processor.chat_template = (
        "{% for block in messages[0].content %}"
        "{{ block.text if block.type == 'text' else '<|' ~ block.type ~ '_pad|>' }}{% endfor %}"
    )
    assert_notices([{"messages": chat(row)} for row in range(ROWS)], processor)


def test_a_hit_does_not_hide_that_a_column_is_no_longer_ignored():
    def chat(row):
        return [{"role": "user", "content": [{"type": "text", "text": "What?"}] + [{"type": "image"}] * (row == 77)}]

    source = Dataset.from_list([{"messages": chat(row), "image": 3} for row in range(200)])
    tokenizer = templates.tokenizer_for("qwen2_5")
    assert len(map_with_processor(source, tokenizer, ignore="image")) == 200
    with pytest.raises(ProcFeaturesError, match="Row 77"):
        map_with_processor(source, tokenizer)
