"""Runs every image, audio and video class of the installed transformers against the class called directly.

    make conformance                        all classes
    make conformance ARGS="Detr Whisper"    the classes whose names contain these

It exits with 1 if any result is wrong without an error.
"""

import collections
import dataclasses
import functools
import io
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import PIL.Image
import torch
import transformers
from support.data import clip, encoded, make_image, video_file
from support.oracle import MARKED, same

from procfeatures import Collator, ProcFeaturesError, map_with_processor
from procfeatures.compat.global_state import one_torch_thread, seed_all

SUFFIXES = {
    "ImageProcessor": "image",
    "ImageProcessorPil": "image",
    "FeatureExtractor": "audio",
    "VideoProcessor": "video",
}
# The probe is narrowed to the first and last rows, which are alike. The large and the long input come between them.
SIZES = [(120, 160), (224, 224), (1000, 780), (96, 900), (120, 160)]
SECONDS = [0.7, 1.0, 5.9, 1.51, 0.7]
VIDEOS = [(4, 64, 96), (6, 96, 64), (8, 160, 256), (4, 64, 96)]


def class_names():
    names = [name for name in dir(transformers) if name.endswith(tuple(SUFFIXES))]
    names = [name for name in names if not name.startswith(("Auto", "Base", "Sequence"))]
    return [name for name in names if not issubclass(getattr(transformers, name), transformers.ProcessorMixin)]


@functools.cache
def _videos(folder, factor):
    return [
        video_file(Path(folder) / f"{factor}-{row}.mp4", frames * factor, height, width, row)
        for row, (frames, height, width) in enumerate(VIDEOS)
    ]


def inputs_for(kind, processor, folder):
    """Pairs of a dataset and its rows in the processor's form. The first pair that the processor takes is used."""
    if kind == "image":
        for sizes in (SIZES, [size for size in SIZES if max(size) < 4 * min(size)]):
            files = [encoded(make_image(*size, seed=row), "JPEG") for row, size in enumerate(sizes)]
            yield datasets.Dataset.from_dict({"image": files}), [PIL.Image.open(io.BytesIO(file)) for file in files]
    elif kind == "audio":
        rate = processor.sampling_rate
        clips = [clip(seconds, rate, row) for row, seconds in enumerate(SECONDS)]
        yield datasets.Dataset.from_dict({"audio": [{"array": each, "sampling_rate": rate} for each in clips]}), clips
    else:
        for factor in (1, 8):
            yield datasets.Dataset.from_dict({"video": _videos(folder, factor)}), _videos(folder, factor)


def call(processor, kind, rows, seed=0, **options):
    seed_all(seed)
    rate = {"sampling_rate": processor.sampling_rate} if kind == "audio" else {}
    rows = [row.copy() if isinstance(row, np.ndarray) else row for row in rows]
    output = processor(rows, return_tensors="pt", **rate, **options)
    output = output if isinstance(output, Mapping) else {processor.model_input_names[0]: output}
    return {name: value.long() if name in MARKED and _is_integer(value) else value for name, value in output.items()}


def _is_integer(value):
    return torch.is_tensor(value) and not value.is_floating_point() and value.dtype != torch.bool


def plain(value):
    """Tensors, lists and dataclasses as Python values, for outputs that the processor does not give as tensors."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def equal(found, expected):
    if isinstance(expected, (list, tuple)) and len(expected) and torch.is_tensor(expected[0]):
        return len(found) == len(expected) and all(map(same, found, expected))
    return same(found, expected) if torch.is_tensor(expected) else plain(found) == plain(expected)


def rows_match(processed, singles, random):
    names = {name for single in singles for name in single}
    if set(processed.column_names) != names:
        return False
    for name in names:
        values = [single.get(name) for single in singles]
        batch_axis = all(getattr(value, "ndim", 1) and len(value) == 1 for value in values if value is not None)
        for found, value in zip(processed[name], values, strict=True):
            expected = value[0] if batch_axis and value is not None else value
            if not (found.shape == expected.shape if name in random else equal(found, expected)):
                return False
    return True


def holds_rows(found, values):
    """Whether `found` is the single-row outputs one after another, each padded at one end with constants."""
    if not all(torch.is_tensor(value) and value.ndim for value in values):
        return plain(found) == [item for value in values for item in plain(value)]
    if found.dtype != values[0].dtype or len(found) != sum(map(len, values)):
        return False
    for part, value in zip(found.split([len(value) for value in values]), values, strict=True):
        right = tuple(slice(length) for length in value.shape)
        left = tuple(slice(full - length, None) for length, full in zip(value.shape, part.shape, strict=True))
        place = next((place for place in (right, left) if same(part[place], value)), None)
        outside = torch.ones(part.shape, dtype=torch.bool)
        outside[place] = False
        if place is None or len(part[outside].unique()) > 3:
            return False
    return True


def own_batches(processor, kind, rows):
    attempts = [(rows, {})]
    attempts += [([[row] for row in rows], {})] * (kind == "image") + [(rows, {"padding": True})] * (kind == "audio")
    for given, options in attempts:
        try:
            yield call(processor, kind, given, **options)
        except Exception:
            continue


def equal_in_value(found, expected):
    """As `equal`, but -0.0 is 0.0: some extractors pad by multiplying with their mask."""
    if torch.is_tensor(found) and torch.is_tensor(expected):
        return found.dtype == expected.dtype and torch.equal(found, expected)
    return equal(found, expected)


def judge_batch(batch, processor, kind, rows, singles):
    tensors = [name for name in batch if any(name in single for single in singles)]
    owns = list(own_batches(processor, kind, rows))
    for own in owns:
        needed = [name for name, value in own.items() if torch.is_tensor(value)]
        if set(needed) <= set(batch) <= set(own) and all(equal_in_value(batch[name], own[name]) for name in batch):
            return "equal"
    for name in tensors:
        stored = [single[name] for single in singles if name in single]
        if not any(name in own and equal_in_value(batch[name], own[name]) for own in owns) and not holds_rows(
            batch[name], stored
        ):
            return f"WRONG: {name}"
    # Padded rows are right only where the processor's own batch is not simply those rows, padded otherwise.
    for own in owns:
        names = [name for name in tensors if torch.is_tensor(own.get(name))]
        if all(holds_rows(own[name], [single[name] for single in singles if name in single]) for name in names):
            return "WRONG: padded unlike the processor"
    return "rows padded"


@one_torch_thread()
def check(name, folder):
    """The verdicts on a class's rows and on its collated batch."""
    kind = next(kind for suffix, kind in SUFFIXES.items() if name.endswith(suffix))
    try:
        processor = getattr(transformers, name)()
        candidates = list(inputs_for(kind, processor, str(folder)))
    except Exception:
        return "not callable", "not callable"
    for dataset, rows in candidates:  # noqa: B007
        try:
            singles = [call(processor, kind, [row], seed) for seed, row in enumerate(rows)]
            break
        except Exception:
            continue
    else:
        return "not callable", "not callable"
    again = call(processor, kind, rows[:1])
    random = {key for key, value in again.items() if not equal(value, singles[0][key])}
    try:
        with mock.patch("procfeatures.planning.probe._ROWS", 2), tempfile.TemporaryDirectory(dir=folder) as cache:
            processed = map_with_processor(dataset, processor, cache_dir=cache)
    except ProcFeaturesError as error:
        return f"refused: {error}", "refused: no rows"
    if not rows_match(processed, singles, random):
        return "WRONG", "not judged"
    for single, row in zip(singles, processed, strict=True):
        single.update({key: row[key][None] for key in random})
    verdict = f"equal but for unseeded noise in {sorted(random)}" if random else "equal"
    try:
        batch = Collator(processed, processor)(list(processed))
    except ProcFeaturesError as error:
        return verdict, f"refused: {error}"
    return verdict, judge_batch(batch, processor, kind, rows, singles)


def main(patterns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    counts = {"rows": collections.Counter(), "batches": collections.Counter()}
    with tempfile.TemporaryDirectory() as folder:
        for name in class_names():
            if not patterns or any(pattern in name for pattern in patterns):
                verdicts = check(name, folder)
                for count, verdict in zip(counts.values(), verdicts, strict=True):
                    count[verdict.partition(":")[0]] += 1
                print(name, *(verdict[:200] for verdict in verdicts), sep="\t", flush=True)
    for what, count in counts.items():
        print(f"{what}: {dict(count)}")
    return any("WRONG" in count for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
