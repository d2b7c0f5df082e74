"""The main job on real images and real text, compared with `Dataset.map`. It downloads two processors and no data."""

import tempfile
from pathlib import Path

import datasets
from harness import OURS, check_equal, number, random_order, read_rows, timed
from jobs import IMAGES, PLAIN, TEXT, Job, sampled_values

from procfeatures import infer_features, with_format


def show(job: Job, rows: int, folder: Path) -> None:
    source, processor = job.load(folder, rows)
    print(f"\n=== {rows:,} {job.noun} ===\n\n>>> print(infer_features(dataset, processor))")
    print(infer_features(source, processor))
    print("\n>>> map_with_processor(dataset, processor)")
    print(f"{'':14}{'map':>10}{'read a row':>14}   stored as -> read as")
    order = random_order(rows)[:20]
    values = {}
    for name in (OURS, PLAIN):
        seconds, result = timed(job.ways[name], source, processor, folder)
        tensors = result if name == OURS else result.with_format("torch")
        read_rows(tensors, order)  # a first pass maps the pages
        reading = 1e6 * timed(read_rows, tensors, order)[0] / len(order)
        column = next(column for column in result.column_names if column != "label")
        first = tensors[0][column]
        kinds = f"{column}: {_kind(result.features[column])} -> {first.dtype} {tuple(first.shape)}"
        print(f"{name.replace('`', ''):14}{number(seconds):>8} s{number(reading):>11} µs   {kinds}")
        values[name] = sampled_values(result)
    check_equal(values)
    print("The values are equal in every column of 50 sampled rows.")


def show_dtypes() -> None:
    features = {"depth": "float64", "embedding": "float16", "mask": "uint8", "input_ids": "int32"}
    dataset = datasets.Dataset.from_dict(
        {name: [[1, 2]] for name in features},
        datasets.Features({name: datasets.List(datasets.Value(dtype)) for name, dtype in features.items()}),
    )
    ours = with_format(dataset)[0]
    plain = dataset.with_format("torch")[0]
    print(f"\n=== Dtypes on read ===\n\n{'column':12}{'stored':10}{'with_format(dataset)':24}plain torch format")
    for name, dtype in features.items():
        print(f"{name:12}{dtype:10}{ours[name].dtype!s:24}{plain[name].dtype}")


def _kind(feature: object) -> str:
    if isinstance(feature, datasets.List):
        return f"List({_kind(feature.feature)})"
    dtype = getattr(feature, "dtype", "")
    return dtype if isinstance(feature, datasets.Value) else f"{type(feature).__name__}({dtype})"


def main() -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        for job, rows in ((IMAGES, 200), (TEXT, 10_000)):
            (Path(folder) / job.noun).mkdir()
            show(job, rows, Path(folder) / job.noun)
    show_dtypes()


if __name__ == "__main__":
    main()
