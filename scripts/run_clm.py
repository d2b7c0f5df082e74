"""Fine-tune a causal language model on text packed into blocks of one length, stored or streamed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import common
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from procfeatures import Collator, check, infer_features, map_with_processor


@dataclass(kw_only=True)
class Arguments(common.TextArguments):
    text_column_name: str = common.flag("text", "The column of texts.")
    block_size: int | None = common.flag(None, "Tokens in a block. Default: the model's limit, up to 1024.")
    append_eos: bool = common.flag(False, "Put an end-of-text token after each row.")
    streaming: bool = common.flag(False, "Read and tokenize while training. Needs --max_steps.")


def pack(batch: Any, tokenizer: Any, size: int, end: list[int]) -> dict[str, np.ndarray]:
    """Join a batch's texts and cut them into blocks. Tokens after the last whole block are dropped."""
    texts = [text for text in batch["text"] if text not in (None, "")]
    rows = tokenizer(texts, verbose=False)["input_ids"] if texts else []
    tokens = np.array([token for row in rows for token in row + end], np.int32)
    blocks = tokens[: len(tokens) // size * size].reshape(-1, size)
    labels = blocks.copy()
    labels[:, 0] = -100  # Nothing predicts it, yet for some models Trainer would count it and understate the loss.
    return {"input_ids": blocks, "labels": labels}


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    if args.streaming and training.do_train and training.max_steps <= 0:
        raise common.UsageError("A stream has no length, so --streaming needs --max_steps.")
    raw = common.load_text(args, args.streaming)
    raw = common.select_columns(raw, {"text": (args.text_column_name, "--text_column_name")})
    raw = common.needed_splits(raw, args, training, shuffle=False)

    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path)
    most = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    size = min(args.block_size or 1024, most)
    function = partial(pack, size=size, end=[tokenizer.eos_token_id] if args.append_eos else [])
    print(infer_features(raw, tokenizer, function=function))
    data = map_with_processor(raw, tokenizer, function=function, **({} if args.streaming else args.storing))

    data = common.limit(data, args)
    for split, blocks in data.items():
        if next(iter(blocks), None) is None:
            raise common.UsageError(f"The {split} data does not fill one block of {size} tokens. Lower --block_size.")
    if args.streaming and training.do_train:
        data["train"] = data["train"].shuffle(seed=training.seed)
    print(check(data, tokenizer, model))
    trainer = Trainer(
        model,
        training,
        data_collator=Collator(data, tokenizer, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=tokenizer,
    )
    common.run(trainer, lambda metrics: {"eval_perplexity": float(np.exp(metrics["eval_loss"]))})


if __name__ == "__main__":
    common.launch(main)
