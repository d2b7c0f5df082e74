"""Fine-tune a model to classify or score texts, or pairs of texts: a GLUE task, or your own files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import common
import numpy as np
import pandas as pd
import text_files
from datasets import ClassLabel, DatasetDict
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, EvalPrediction, Trainer

from procfeatures import Collator, check, infer_features, map_with_processor

# The text columns are the first of these sets that the data has in full. They cover all of GLUE.
USUAL_TEXTS = (
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["text", "text_pair"],
    ["sentence"],
    ["text"],
)
ROW_NUMBERS = ("id", "idx", "index", "unnamed: 0")
TOTALS = re.compile(r"\W*((grand |sub)?totals?|sum)\W*", re.IGNORECASE)


@dataclass(kw_only=True)
class Arguments(common.TextArguments):
    task_name: str | None = common.flag(None, "A GLUE task, such as mrpc, stsb or mnli.")
    text_column_names: list[str] | None = field(
        default=None, metadata={"help": "The column of texts, or the two of a pair."}
    )
    label_column_name: str = common.flag("label", "The column of classes or scores.")
    do_regression: bool | None = common.flag(None, "Whether labels are scores. Default: if any is a fraction.")
    max_seq_length: int = common.flag(128, "Cut longer texts to this many tokens.")
    pad_to_max_length: bool = common.flag(False, "Pad to max_seq_length, not to each batch's longest row.")


def choose_columns(raw: DatasetDict, args: Arguments) -> DatasetDict:
    """The columns "label", "text" and, for pairs, "text_pair"."""
    label = {"label": (args.label_column_name, "--label_column_name")}
    common.select_columns(raw, label)  # a wrong header is best reported as a missing label
    names = [common.plain_name(name) for name in next(iter(raw.values())).column_names]
    others = [name for name in names if name not in (*ROW_NUMBERS, common.plain_name(args.label_column_name))]
    usual = next((texts for texts in USUAL_TEXTS if set(texts) <= set(others)), others if len(others) == 1 else [])
    texts = args.text_column_names or usual
    if len(texts) not in (1, 2):
        raise common.UsageError(f"Say which one or two of the columns {names} hold text, with --text_column_names.")
    print(f"Text columns: {texts}")
    wanted = {new: (old, "--text_column_names") for new, old in zip(("text", "text_pair"), texts, strict=False)}
    raw = common.select_columns(raw, {**wanted, **label})
    for (split, rows), (new, (old, _)) in product(raw.items(), wanted.items()):
        if None in (cells := rows[new][:]):
            raise common.UsageError(f"Row {cells.index(None)} of the {split} data has no {old!r}. Rows count from 0.")
        if not any(cells):
            raise common.UsageError(f"The column {old!r} of the {split} data is empty.")
    return raw


def check_no_totals(raw: DatasetDict) -> None:
    """Refuse a last row that holds a spreadsheet's totals."""
    for split, rows in raw.items():
        last, labels = rows[-1], rows["label"][:]
        is_odd = TOTALS.fullmatch(str(last["label"])) or re.fullmatch(
            r"|totals? \w+:?", str(last["text"]), re.IGNORECASE
        )
        if (is_odd and labels.count(last["label"]) == 1) or TOTALS.fullmatch(str(last["text"])):
            raise common.UsageError(
                f"The last row of the {split} data, {last}, looks like totals. Delete it, or move it up if it is data."
            )


def encode_labels(raw: DatasetDict, config: Any, regression: bool | None, training: Any) -> DatasetDict:
    """Turn labels into class numbers or scores, and tell `config` which."""
    feature, labels = next(iter(raw.values())).features["label"], common.label_names(raw)
    found = sorted({label for split in labels.values() for label in split})
    numbers = {
        label: float(n) for label, n in zip(found, pd.to_numeric(found, "coerce"), strict=True) if np.isfinite(n)
    }
    words = [label for label in found if label not in numbers]
    if regression is None and isinstance(feature, ClassLabel):
        regression = False
    numeric = regression or numbers or any(re.fullmatch(r"[-+]?[\d.,]+ ?%?", word) for word in words)
    if words and numeric and regression is not False:
        raise common.UsageError(
            f"The labels look like numbers, but {words[:5]} are not. Write them as in 3 or 2.5, or pass "
            "--do_regression false to make each a class."
        )
    if regression or (regression is None and not all(number.is_integer() for number in numbers.values())):
        config.num_labels, config.problem_type = 1, "regression"
        print("Labels: scores")
        return common.with_labels(raw, {split: [numbers[label] for label in labels[split]] for split in raw})
    # 1, "1" and 1.0 are one class.
    whole = {} if isinstance(feature, ClassLabel) else {k: str(int(n)) for k, n in numbers.items() if n.is_integer()}
    ids = common.set_classes(config, feature, {whole.get(label, label) for label in found}, training)
    if config.num_labels < 2:
        raise common.UsageError(f"Every row has the label {found[0]!r}, so there is nothing to learn.")
    config.problem_type = "single_label_classification"
    print(f"Labels: classes {ids}")
    return common.with_labels(raw, {split: [ids[whole.get(label, label)] for label in labels[split]] for split in raw})


def metrics(result: EvalPrediction) -> dict[str, float]:
    logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    truth = result.label_ids
    if logits.shape[1] == 1:
        return {"pearson": pearsonr(logits[:, 0], truth)[0], "spearmanr": spearmanr(logits[:, 0], truth)[0]}
    guess = logits.argmax(1)
    return {
        "accuracy": accuracy_score(truth, guess),
        "f1": f1_score(truth, guess, average="binary" if logits.shape[1] == 2 else "macro", zero_division=0),
        "matthews_correlation": matthews_corrcoef(truth, guess),
    }


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    if args.task_name:
        args.dataset_name, args.dataset_config_name = args.dataset_name or "nyu-mll/glue", args.task_name.lower()
    config = AutoConfig.from_pretrained(args.model_name_or_path)
    raw = choose_columns(text_files.load(args, [args.label_column_name]), args)
    check_no_totals(raw)
    raw = encode_labels(raw, config, args.do_regression, training)
    raw = common.limit(common.needed_splits(raw, args, training), args)

    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id
    options: dict[str, Any] = {
        "inputs": [name for name in next(iter(raw.values())).column_names if name != "label"],
        "processor_kwargs": {
            "truncation": True,
            "max_length": min(args.max_seq_length, tokenizer.model_max_length),
            "padding": "max_length" if args.pad_to_max_length else False,
        },
    }
    print(infer_features(raw, tokenizer, **options))
    data = map_with_processor(raw, tokenizer, **options, **args.storing)

    model = AutoModelForSequenceClassification.from_pretrained(
        args.model_name_or_path, config=config, ignore_mismatched_sizes=True
    )
    print(check(data, tokenizer, model))
    trainer = Trainer(
        model,
        training,
        data_collator=Collator(data, tokenizer, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=tokenizer,
        compute_metrics=metrics,
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
