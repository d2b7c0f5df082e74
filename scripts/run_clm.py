"""Fine-tune a causal language model on text packed into blocks, stored or streamed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import common
import numpy as np
import text_files
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from procfeatures import Collator, ProcFeaturesError, check, infer_features, map_with_processor, pack


@dataclass(kw_only=True)
class Arguments(common.TextArguments):
    text_column_name: str = common.flag("text", "The column of texts.")
    block_size: int | None = common.flag(None, "Tokens in a block. Default: the model's limit, up to 1024.")
    append_eos: bool = common.flag(False, "Make each row a document, with an end-of-text token after it.")
    streaming: bool = common.flag(False, "Read and tokenize while training. Needs --max_steps.")


def continuous(batch: Any, tokenizer: Any, size: int) -> dict[str, list[np.ndarray]]:
    """Join a batch's texts, as the lines of one book, and cut them into blocks. The last may be shorter."""
    tokens = np.array([token for row in tokenizer(batch["text"], verbose=False).input_ids for token in row], np.int32)
    blocks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return {"input_ids": blocks, "labels": blocks}


def collating(data: Any, tokenizer: Any, model: Any) -> tuple[Any, Collator]:
    """The data in a form that this model can take, and its collator."""
    try:
        return data, Collator(data, tokenizer, model=model)
    except ProcFeaturesError:
        print(f"{type(model).__name__} cannot keep the texts of a block apart, so it reads each block as one.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    data = data.remove_columns(["position_ids", "seq_lengths"])
    return data, Collator(data, tokenizer, model=model)


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    common.prepare_streaming(args.streaming, training)
    raw = text_files.load(args, [args.text_column_name], args.streaming)
    raw = common.select_columns(raw, {"text": (args.text_column_name, "--text_column_name")})
    raw = raw.filter(bool, input_columns="text")
    raw = common.needed_splits(raw, args, training, shuffle=False)

    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path)
    most = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    size = min(args.block_size or 1024, most)
    options: dict[str, Any] = {"labels": "all"} if args.append_eos else {"function": partial(continuous, size=size)}
    print(infer_features(raw, tokenizer, **options))
    data = map_with_processor(raw, tokenizer, **options, **({} if args.streaming else args.storing))
    data, collator = collating(common.limit(pack(data, size, overlong="split"), args), tokenizer, model)
    if args.streaming and training.do_train:
        data["train"] = data["train"].shuffle(seed=training.seed)
    print(check(data, tokenizer, model))
    trainer = Trainer(
        model,
        training,
        data_collator=collator,
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=tokenizer,
    )
    common.run(trainer, lambda metrics: {"eval_perplexity": float(np.exp(metrics["eval_loss"]))})


if __name__ == "__main__":
    common.launch(main)
