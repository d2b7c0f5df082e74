"""Fine-tune Whisper to transcribe or translate audio of any sampling rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import common
import jiwer
import numpy as np
import speech_files
from transformers import (
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    EvalPrediction,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from procfeatures import Collator, check


@dataclass(kw_only=True)
class Arguments(speech_files.Arguments):
    language: str | None = common.flag(None, 'The language spoken, such as "hindi" or "hi".')
    task: Literal["transcribe", "translate"] = common.flag("transcribe", "Translation is into English.")


def set_prompt(generation: Any, tokenizer: Any, args: Arguments) -> None:
    """Make labels start with the tokens that generation will start with."""
    if not getattr(generation, "is_multilingual", False):
        if args.task != "transcribe" or (args.language or "en").lower() not in ("en", "english"):
            raise common.UsageError("This model is not multilingual. Leave out --language and --task.")
        return
    language = args.language or getattr(generation, "language", None)
    if language is None:
        raise common.UsageError("This model is multilingual. Say what is spoken, with --language.")
    tokenizer.set_prefix_tokens(language=language, task=args.task)
    generation.language, generation.task, generation.forced_decoder_ids = language.lower(), args.task, None


def metrics(result: EvalPrediction, tokenizer: Any) -> dict[str, float]:
    heard, said = (
        tokenizer.batch_decode(np.where(ids == -100, tokenizer.pad_token_id, ids), skip_special_tokens=True)
        for ids in (result.predictions, result.label_ids)
    )
    bare = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return {"wer": jiwer.wer(said, heard), "normalized_wer": jiwer.wer(bare(said), bare(heard))}


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv, Seq2SeqTrainingArguments)
    training.predict_with_generate = True  # the word error rate needs transcripts
    raw = speech_files.load(args, training)

    processor = AutoProcessor.from_pretrained(args.model_name_or_path)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(args.model_name_or_path)
    set_prompt(model.generation_config, processor.tokenizer, args)
    data = speech_files.process(raw, processor, args)

    print(check(data, processor, model))
    trainer = Seq2SeqTrainer(
        model,
        training,
        data_collator=Collator(data, processor, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=processor,
        compute_metrics=partial(metrics, tokenizer=processor.tokenizer),
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
