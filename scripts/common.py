"""What the example scripts share: flags, loading, splits, class names and the train/evaluate/save sequence."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any

from datasets import ClassLabel, DatasetDict, IterableDatasetDict, load_dataset
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from procfeatures import ProcFeaturesError


class UsageError(Exception):
    """A fault in the flags or the data, which the message explains without a traceback."""


def flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(kw_only=True)
class Arguments:
    model_name_or_path: str = flag(MISSING, "A model on the Hub, or a folder.")
    dataset_name: str | None = flag(None, "A dataset on the Hub, or a folder.")
    dataset_config_name: str | None = flag(None, "The dataset's configuration.")
    train_split_name: str = flag("train", "The split to train on.")
    eval_split_name: str | None = flag(None, "The split to evaluate on. Default: validation, or test.")
    train_val_split: float = flag(0.15, "The share of training rows to hold out if there is no evaluation split.")
    max_train_samples: int | None = flag(None, "Train on at most this many rows.")
    max_eval_samples: int | None = flag(None, "Evaluate on at most this many rows.")
    preprocessing_num_workers: int | None = flag(None, "Preprocess in this many processes.")
    overwrite_cache: bool = flag(False, "Preprocess again, even if the result is cached.")

    @property
    def storing(self) -> dict[str, Any]:
        """The options of `map_with_processor` that say how a stored result is made."""
        return {"num_proc": self.preprocessing_num_workers, "load_from_cache_file": not self.overwrite_cache}


@dataclass(kw_only=True)
class TextArguments(Arguments):
    train_file: str | None = flag(None, "A CSV, TSV, JSON Lines or text file.")
    validation_file: str | None = flag(None, "A CSV, TSV, JSON Lines or text file.")
    delimiter: str | None = flag(None, "What separates a CSV file's cells. Default: detected from its header.")


def launch(main: Callable[[], Any]) -> None:
    try:
        main()
    except (UsageError, ProcFeaturesError) as error:
        sys.exit(f"error: {error}")


def parse(own: Any, argv: Sequence[str] | None, training_class: Any = TrainingArguments) -> tuple[Any, Any]:
    """The script's flags and the Trainer's. Seeds every generator."""
    args, training = HfArgumentParser([own, training_class]).parse_args_into_dataclasses(argv)
    if not (training.do_train or training.do_eval):
        raise UsageError("There is nothing to do. Pass --do_train, --do_eval or both.")
    if training.do_predict:
        raise UsageError("--do_predict is not supported. Load the saved model with transformers.pipeline.")
    set_seed(training.seed)
    return args, training


def prepare_streaming(streaming: bool, training: TrainingArguments) -> None:
    if not streaming:
        return
    if training.do_train and training.max_steps <= 0:
        raise UsageError("A stream has no length, so --streaming needs --max_steps.")
    config: Any = training.accelerator_config
    if config.dispatch_batches is None:
        config.dispatch_batches = False  # Each process reads its own batches, which may then have any form.


def load_named(args: Arguments, streaming: bool = False) -> Any:
    """The splits of --dataset_name that matter, as "train" and "validation"."""
    if args.dataset_name is None:
        raise UsageError("There is no data. Pass --dataset_name, or this script's flags for files; see --help.")
    splits = load_dataset(args.dataset_name, args.dataset_config_name, streaming=streaming)
    if args.eval_split_name not in (None, *splits):
        raise UsageError(f"--eval_split_name is {args.eval_split_name!r}, but the splits are {list(splits)}.")
    usual = next((name for name in splits if name.startswith("validation")), "test")
    names = {"train": args.train_split_name, "validation": args.eval_split_name or usual}
    if splits.keys().isdisjoint(names.values()):
        raise UsageError(f"The splits are {list(splits)}. Choose with --train_split_name and --eval_split_name.")
    return type(splits)({role: splits[name] for role, name in names.items() if name in splits})


def columns_of(rows: Any) -> list[str]:
    return rows.column_names or list(next(iter(rows), ()))  # a stream may not know them in advance


def plain_name(column: str) -> str:
    return column.strip().lower()


def select_columns(splits: Any, wanted: dict[str, tuple[str, str]], keep_others: bool = False) -> Any:
    """Keep and rename columns. `wanted` maps each new name to (name in the data, the flag that sets it)."""
    selected = {}
    for split, rows in splits.items():
        columns, names = columns_of(rows), {}
        for new, (old, flag) in wanted.items():
            matches = [old] if old in columns else [name for name in columns if plain_name(name) == plain_name(old)]
            if len(matches) != 1 or matches[0] in names:
                raise UsageError(
                    f"The {split} data needs one column {old!r}, and its columns are {columns}. Name the right one "
                    f"with {flag}. In a CSV file, the first line must hold the names."
                )
            names[matches[0]] = new
        others = [name for name in columns if keep_others and name not in (*names, *wanted)]
        selected[split] = rows.select_columns([*names, *others]).rename_columns(
            {o: n for o, n in names.items() if o != n}
        )
    return type(splits)(selected)


def needed_splits(splits: Any, args: Arguments, training: TrainingArguments, shuffle: bool = True) -> Any:
    """The splits that --do_train and --do_eval call for. Training rows are held out if there are no others."""
    if training.do_train and "train" not in splits:
        raise UsageError("--do_train needs training data. Give some, or name its split with --train_split_name.")
    if training.do_eval and "validation" not in splits:
        if isinstance(splits, IterableDatasetDict):
            raise UsageError("A share of a stream cannot be held out. Give --do_eval a validation file or split.")
        parts = splits["train"].train_test_split(args.train_val_split, shuffle=shuffle, seed=training.seed)
        splits = DatasetDict(train=parts["train"], validation=parts["test"])
    needed = {"train": training.do_train, "validation": training.do_eval}
    return type(splits)({split: rows for split, rows in splits.items() if needed[split]})


def limit(splits: Any, args: Arguments) -> Any:
    """The first --max_train_samples and --max_eval_samples rows."""
    limited = dict(splits)
    for split, most in (("train", args.max_train_samples), ("validation", args.max_eval_samples)):
        if split in splits and most is not None:
            rows = splits[split]
            limited[split] = rows.take(min(most, len(rows)) if isinstance(splits, DatasetDict) else most)
    return type(splits)(limited)


def label_names(splits: DatasetDict) -> dict[str, list[str]]:
    """Each split's column "label", as text."""
    names = {}
    for split, rows in splits.items():
        feature, values = rows.features["label"], rows["label"][:]
        if isinstance(feature, ClassLabel):
            values = [None if value in (None, -1) else feature.names[value] for value in values]
        if values and isinstance(values[0], (list, dict)):
            raise UsageError(f"Each row needs one label, and the first row of the {split} data has {values[0]}.")
        names[split] = ["" if value is None else str(value).strip() for value in values]
        if "" in names[split]:
            raise UsageError(f"Row {names[split].index('')} of the {split} data has no label. Rows count from 0.")
    return names


def with_labels(splits: DatasetDict, labels: dict[str, list[Any]]) -> DatasetDict:
    return DatasetDict({s: rows.remove_columns("label").add_column("label", labels[s]) for s, rows in splits.items()})


def set_classes(config: Any, feature: Any, found: set[str], training: TrainingArguments) -> dict[str, int]:
    """Put the classes into the model's configuration, and return their numbers.

    A model that already has these classes keeps its own numbering, and so its head.
    """
    names = feature.names if isinstance(feature, ClassLabel) else sorted(found, key=_numbers_by_value)
    known = {name.lower(): number for number, name in config.id2label.items()}
    wanted = {name.lower() for name in names}
    spellings = {name: unicodedata.normalize("NFKC", name).lower().rstrip(".") for name in names}
    counts = Counter(spellings.values())
    if len(counts) < len(names) and not isinstance(feature, ClassLabel):
        alike = [name for name in names if counts[spellings[name]] > 1]
        raise UsageError(f"The labels {alike} look alike. Spell each class in one way.")
    if len(wanted) == len(names) and wanted <= known.keys() and (len(wanted) == len(known) or not training.do_train):
        return {name: known[name.lower()] for name in names}
    if not training.do_train and len(names) != len(config.id2label):
        raise UsageError(f"The data has the classes {names}, and the model {list(known)}. Pass --do_train.")
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    return config.label2id


def _numbers_by_value(name: str) -> tuple[float, str]:
    return int(name) if name.removeprefix("-").isdecimal() else float("inf"), name


def best_class(logits: Any, labels: Any) -> Any:
    """Reduce logits to the predicted class, so that evaluation does not gather every logit."""
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def run(trainer: Trainer, derived: Callable[[dict[str, float]], dict[str, float]] | None = None) -> None:
    """Train, save the model with its processor, and evaluate. `derived` adds metrics computed from the others."""
    results = {}
    if trainer.args.do_train:
        results["train"] = trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint).metrics
        trainer.save_model()
        trainer.save_state()
    if trainer.args.do_eval:
        results["eval"] = trainer.evaluate()
        results["eval"].update(derived(results["eval"]) if derived else {})
    for split, metrics in results.items():
        trainer.log_metrics(split, metrics)
        trainer.save_metrics(split, metrics)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
