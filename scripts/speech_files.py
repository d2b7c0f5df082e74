"""What the two speech scripts share: loading a dataset or a manifest, limits on duration, and preprocessing."""

import os
from dataclasses import dataclass
from typing import Any

import common
from datasets import Dataset, DatasetDict, load_dataset
from transformers import TrainingArguments, Wav2Vec2FeatureExtractor

from procfeatures import infer_features, map_with_processor

INPUTS = {"audio": "audio", "text": "text"}
LANGUAGE_COLUMNS = ["language", "locale", "lang"]  # --language decides, because generation takes only one.
MEASURING_RATE = 1000


@dataclass(kw_only=True)
class Arguments(common.Arguments):
    train_file: str | None = common.flag(None, "A JSON Lines manifest of audio files, or of segments of them.")
    validation_file: str | None = common.flag(None, "A JSON Lines manifest of audio files, or of segments of them.")
    audio_column_name: str | None = common.flag(None, "The column of audio. Default: audio, or audio_filepath.")
    text_column_name: str = common.flag("text", "The column of transcripts.")
    min_duration_in_seconds: float = common.flag(0.0, "Leave out shorter audio clips.")
    max_duration_in_seconds: float = common.flag(20.0, "Leave out longer audio clips.")


def load(args: Arguments, training: TrainingArguments) -> DatasetDict:
    """The rows whose duration is within bounds, with "audio", "text" and any other columns, such as their times."""
    files = {"train": args.train_file, "validation": args.validation_file}
    splits = DatasetDict({split: read_manifest(file, args) for split, file in files.items() if file})
    splits = splits or common.load_named(args)
    wanted = {
        "audio": (audio_column(next(iter(splits.values())), args), "--audio_column_name"),
        "text": (args.text_column_name, "--text_column_name"),
    }
    splits = common.select_columns(splits, wanted, keep_others=True)
    splits = common.limit(common.needed_splits(splits, args, training), args)
    shortest, longest = args.min_duration_in_seconds, args.max_duration_in_seconds
    for split, rows in splits.items():
        if None in (texts := rows["text"][:]):
            raise common.UsageError(f"Row {texts.index(None)} of the {split} data has no transcript.")
        kept = [row for row, seconds in enumerate(durations(rows, args)) if shortest <= seconds <= longest]
        report = f"{len(kept)} of {len(rows)} {split} clips last from {shortest} to {longest} seconds."
        if not kept:
            raise common.UsageError(f"{report} Change --min_duration_in_seconds or --max_duration_in_seconds.")
        print(report)
        splits[split] = rows.select(kept)
    return splits


def audio_column(rows: Dataset, args: Arguments) -> str:
    return args.audio_column_name or ("audio_filepath" if "audio_filepath" in rows.column_names else "audio")


def read_manifest(file: str, args: Arguments) -> Dataset:
    """A relative path is looked for beside the manifest, and then in the working directory."""

    def located(path: str) -> str:
        beside = os.path.join(os.path.dirname(os.path.abspath(file)), path)
        return beside if os.path.exists(beside) else path

    rows = load_dataset("json", data_files=file, split="train")
    column = audio_column(rows, args)
    if column not in rows.column_names:
        return rows
    paths = [located(path) if isinstance(path, str) else path for path in rows[column][:]]
    return rows.remove_columns(column).add_column(column, paths)


def durations(rows: Dataset, args: Arguments) -> list[float]:
    """The length of what each row gives the model, be it a file or a segment, from a small copy of its samples."""
    measure = Wav2Vec2FeatureExtractor(sampling_rate=MEASURING_RATE, do_normalize=False)
    copies = map_with_processor(rows, measure, inputs="audio", remove_columns=rows.column_names, **args.storing)
    return [len(row["input_values"]) / MEASURING_RATE for row in copies]


def process(raw: DatasetDict, processor: Any, args: Arguments) -> DatasetDict:
    """The processor's outputs, without any column of the source."""
    raw = DatasetDict(
        {split: rows.remove_columns([*{*LANGUAGE_COLUMNS} & {*rows.column_names}]) for split, rows in raw.items()}
    )
    print(infer_features(raw, processor, inputs=INPUTS))
    data = map_with_processor(raw, processor, inputs=INPUTS, **args.storing)
    for split, rows in data.items():
        data[split] = rows.remove_columns([name for name in raw[split].column_names if name in rows.column_names])
    return data
