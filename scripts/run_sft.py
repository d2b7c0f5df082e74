"""Fine-tune a chat model on conversations, with or without images, under its own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import common
import text_files
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin, Trainer

from procfeatures import Collator, ProcFeaturesError, check, infer_features, map_with_processor, pack

USUAL = ("messages", "conversations", "prompt", "instruction", "question", "query", "input", "text")


@dataclass(kw_only=True)
class Arguments(common.TextArguments):
    labels: Literal["assistant", "completion", "all"] = common.flag("assistant", "Which tokens carry loss.")
    messages_column_name: str | None = common.flag(None, "Read only this column of conversations.")
    ignore: str = common.flag("", "Columns or message keys to go without, separated by commas.")
    chat_template_file: str | None = common.flag(None, "A Jinja file to use, and save, as the chat template.")
    max_length: int = common.flag(2048, "Cut each conversation to this many tokens.")
    packing: bool = common.flag(False, "Put conversations together into rows of up to --max_length tokens.")
    share_prefixes: bool = common.flag(False, "Pack, and compute what conversations start with once in each pack.")
    padding_free: bool = common.flag(False, "Join the rows of each batch into one.")
    skip_bad_rows: bool = common.flag(False, "Leave out rows that cannot be used, such as those cut before an answer.")
    streaming: bool = common.flag(False, "Read and tokenize while training. Needs --max_steps.")


def process(raw: Any, processor: Any, args: Arguments) -> Any:
    options: dict[str, Any] = {
        "labels": args.labels,
        "ignore": [name for name in args.ignore.split(",") if name],
        "processor_kwargs": {"truncation": True, "max_length": args.max_length},
        "on_error": "skip" if args.skip_bad_rows else "raise",
    }
    if args.messages_column_name:
        options["inputs"] = args.messages_column_name
    try:
        print(infer_features(raw, processor, **options))
        data = map_with_processor(raw, processor, **options, **({} if args.streaming else args.storing))
    except ProcFeaturesError as error:
        message = re.sub(r'ignore=\["(.*?)"\]', r"--ignore \1", str(error))
        raise common.UsageError(message.replace('on_error="skip"', "--skip_bad_rows")) from error
    if "chosen_input_ids" in next(iter(data.values())).features:
        raise common.UsageError("These are preference pairs. To learn one side, pass --messages_column_name chosen.")
    # Drop the source columns, such as a score, which only describe a row and are not model inputs.
    for split, rows in data.items():
        data[split] = rows.remove_columns([name for name in common.columns_of(raw[split]) if name in rows.features])
    if args.packing or args.share_prefixes:
        return pack(data, args.max_length, share_prefixes=args.share_prefixes)
    return data


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    common.prepare_streaming(args.streaming, training)
    raw = text_files.load(args, [args.messages_column_name] if args.messages_column_name else USUAL, args.streaming)
    raw = common.limit(common.needed_splits(raw, args, training), args)

    processor = AutoProcessor.from_pretrained(args.model_name_or_path)
    if args.chat_template_file:
        processor.chat_template = Path(args.chat_template_file).read_text(encoding="utf-8-sig")
    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    data = process(raw, processor, args)
    if args.streaming and training.do_train:
        data["train"] = data["train"].shuffle(seed=training.seed)

    kind: Any = AutoModelForImageTextToText if isinstance(processor, ProcessorMixin) else AutoModelForCausalLM
    model = kind.from_pretrained(args.model_name_or_path, dtype="float32")
    print(check(data, processor, model))
    trainer = Trainer(
        model,
        training,
        data_collator=Collator(data, processor, model=model, padding_free=args.padding_free),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=processor,
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
