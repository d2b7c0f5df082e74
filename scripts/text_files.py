"""Reading CSV, TSV, JSON Lines and text files as people save them."""

import csv
import re
import warnings
from collections.abc import Collection
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
from common import TextArguments, UsageError, columns_of, load_named, plain_name
from datasets import DatasetDict, Features, IterableDatasetDict, Value, load_dataset
from datasets.exceptions import DatasetGenerationError

_BUILDERS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".txt": "text"}
_FORMS = {
    "csv": "CSV, with a line of column names and quotes around cells that hold the delimiter",
    "json": "JSON Lines, with one object a line",
    "text": "text",
}
_HEADER_WITHIN, _LINES_OF_A_STREAM = 20, 10_000


def load(args: TextArguments, names: Collection[str], streaming: bool = False) -> Any:
    """Load the files named in the flags, or else --dataset_name. A table's header is the line with one of `names`."""
    files = {"train": args.train_file, "validation": args.validation_file}
    if not any(files.values()):
        return load_named(args, streaming)
    splits = {split: _read(path, args.delimiter, names, streaming) for split, path in files.items() if path}
    return IterableDatasetDict(splits) if streaming else DatasetDict(splits)


def _read(path: str, delimiter: str | None, names: Collection[str], streaming: bool) -> Any:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix not in _BUILDERS:
        raise UsageError(f"Cannot tell the format of {path}. Its name must end in one of {list(_BUILDERS)}.")
    builder, form = _BUILDERS[suffix], _FORMS[_BUILDERS[suffix]]
    options: dict[str, Any] = {"keep_linebreaks": True} if builder == "text" else {}
    try:
        if builder == "csv":
            usual = "\t,;|" if suffix == ".tsv" else ",;\t|"
            options = _csv_options(path, [delimiter] if delimiter else list(usual), names)
            options["quoting"] = _quoting(path, options, _LINES_OF_A_STREAM if streaming else None)
        load = partial(load_dataset, builder, data_files=path, split="train", encoding="utf-8-sig", **options)
        next(iter(load(streaming=True)))  # so that a stream, too, fails here if the file is empty or of another form
        rows = load(streaming=streaming)
    except (DatasetGenerationError, ValueError, OSError, StopIteration, csv.Error, pd.errors.ParserWarning) as error:
        cause = str(error.__cause__ or error).strip() or "it has no rows"
        raise UsageError(f"Cannot read {path}: {cause}\nIt must be UTF-8 {form}.") from error
    if builder == "text":
        return rows
    _check_spellings(path, columns_of(rows))
    return rows.filter(_is_data).map(_with_plain_newlines, features=rows.features if streaming else None)


def _csv_options(path: str, delimiters: list[str], names: Collection[str]) -> dict[str, Any]:
    """Read every cell as it is written, so that "NA", "null" and "007" are texts."""
    # pandas only warns when it drops the cells of a row that is longer than the header.
    warnings.simplefilter("error", pd.errors.ParserWarning)
    above, delimiter = _find_header(path, delimiters, {plain_name(name) for name in names})
    if above:
        print(f"The header of {path} is line {above + 1}. What stands above it is left out.")
    options = {"sep": delimiter, "skiprows": above, "index_col": False, "na_filter": False}
    read_header = partial(pd.read_csv, path, nrows=0, encoding="utf-8-sig", **options)
    header = list(read_header())
    if len(header) == 1 and (marks := set(header[0]) & set(",;\t|")):
        raise UsageError(f"{path} has the one column {header}. If {min(marks)!r} separates cells, pass --delimiter.")
    spaced = any(name.startswith(" ") for name in header)  # as in "text, label"
    features = Features(dict.fromkeys(read_header(skipinitialspace=spaced), Value("string")))
    return {**options, "skipinitialspace": spaced, "features": features}


def _find_header(path: str, delimiters: list[str], names: set[str]) -> tuple[int, str]:
    """How many lines stand above the header, and which delimiter it has."""
    with _opened(path) as file:
        lines = list(islice(file, _HEADER_WITHIN))
    for number, line in enumerate(lines):
        for delimiter in (each for each in delimiters if len(each) == 1):
            if names & set(map(plain_name, next(csv.reader([line[:10_000]], delimiter=delimiter), []))):
                return number, delimiter
    return 0, delimiters[0]


def _opened(path: str) -> Any:
    return fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", newline="")


def _quoting(path: str, options: dict[str, Any], most: int | None) -> int:
    """Whether quotes enclose cells or are text. Refuse a stray opening quote, which would swallow many rows."""
    delimiter, line = options["sep"], options["skiprows"] + 1
    if len(delimiter) > 1:
        return csv.QUOTE_MINIMAL
    advice = 'If it is part of the text, write it as "" inside a quoted cell, or use JSON Lines.'
    csv.field_size_limit(2**31 - 1)
    with _opened(path) as file:
        lines = islice(file, options["skiprows"], None)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=options["skipinitialspace"], strict=True)
        try:
            for row in islice(rows, most):
                if len(row) > 1 and any(_holds_rows(cell, delimiter) for cell in row):
                    raise UsageError(
                        f"A quote in line {line} of {path} opens a cell that runs over several rows. {advice}"
                    )
                line = options["skiprows"] + rows.line_num + 1
        except csv.Error as error:
            if delimiter == "\t" and _has_a_row_on_each_line(path, options["skiprows"], most):
                return csv.QUOTE_NONE  # GLUE's files are written so.
            raise UsageError(f"A quote in line {line} of {path} does not enclose a whole cell. {advice}") from error
    return csv.QUOTE_MINIMAL


def _has_a_row_on_each_line(path: str, above: int, most: int | None) -> bool:
    with _opened(path) as file:
        return len({line.count("\t") for line in islice(file, above, most) if line.strip()}) == 1


def _check_spellings(path: str, columns: list[str]) -> None:
    plain = list(map(plain_name, columns))
    if alike := [name for name in columns if plain.count(plain_name(name)) > 1]:
        raise UsageError(f"{path} has the keys or columns {alike}. Spell each in one way, in every line.")


def _is_data(row: dict[str, Any]) -> bool:
    """False for blank lines and repeated headers, which concatenated files contain."""
    cells = {name: "" if value is None else plain_name(str(value).lstrip("\ufeff")) for name, value in row.items()}
    named = [name for name in row if not name.startswith("Unnamed: ")]
    is_header = len(named) > 1 and all(cells[name] == plain_name(name) for name in named)
    return any(cells.values()) and not is_header


def _with_plain_newlines(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value.replace("\r\n", "\n") if isinstance(value, str) else value for name, value in row.items()}


def _holds_rows(cell: str, delimiter: str) -> bool:
    """Whether a cell has swallowed other rows of the table.

    Prose has commas and line breaks too, but its lines do not all end in a comma, no space and one word.
    """
    lines = cell.splitlines()[:-1]
    if delimiter == "\t":
        return bool(lines) and all("\t" in line.strip() for line in lines if line)
    ending = re.compile(rf"\S{re.escape(delimiter)}\w+$")
    return len(lines) > 1 and all(ending.search(line) for line in lines)
