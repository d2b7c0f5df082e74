"""Fine-tune a CTC speech recogniser, such as Wav2Vec2, on audio of any sampling rate."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import common
import jiwer
import numpy as np
import speech_files
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModelForCTC,
    AutoProcessor,
    EvalPrediction,
    Trainer,
    Wav2Vec2BertProcessor,
    Wav2Vec2CTCTokenizer,
    Wav2Vec2Processor,
)

from procfeatures import Collator, check

TAG = re.compile(r"\[.*?\]|<\S*?>|\{.*?\}")  # such as [noise], which is left out of the labels


@dataclass(kw_only=True)
class Arguments(speech_files.Arguments):
    chars_to_ignore: list[str] | None = field(default=None, metadata={"help": "Characters to remove from transcripts."})
    new_vocabulary: bool = common.flag(False, "Take the alphabet from the data, even if the model has one.")
    freeze_feature_encoder: bool = common.flag(True, "Do not train the convolutions that read the waveform.")


def new_processor(name: str, alphabet: set[str]) -> Any:
    tokens = ["<pad>", "<unk>", "|", *sorted(alphabet - {" ", "|"})]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "vocab.json")
        file.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
        tokenizer = Wav2Vec2CTCTokenizer(file, bos_token=None, eos_token=None)
    extractor = AutoFeatureExtractor.from_pretrained(name)
    kind = Wav2Vec2Processor if "input_values" in extractor.model_input_names else Wav2Vec2BertProcessor
    return kind(extractor, tokenizer)


def metrics(result: EvalPrediction, tokenizer: Any) -> dict[str, float]:
    guess, truth = (
        np.where(ids == -100, tokenizer.pad_token_id, ids) for ids in (result.predictions, result.label_ids)
    )
    # A letter that lasts several frames is one letter, but a double letter in a transcript is two.
    heard, said = tokenizer.batch_decode(guess), tokenizer.batch_decode(truth, group_tokens=False)
    return {"wer": jiwer.wer(said, heard), "cer": jiwer.cer(said, heard)}


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    raw = speech_files.load(args, training)
    ignored = dict.fromkeys(map(ord, "".join(args.chars_to_ignore or ())))
    raw = raw.map(lambda text: {"text": " ".join(text.translate(ignored).split())}, input_columns="text")

    config = AutoConfig.from_pretrained(args.model_name_or_path, ctc_loss_reduction="mean", ctc_zero_infinity=True)
    if args.new_vocabulary or not any(name.endswith("ForCTC") for name in config.architectures or ()):
        alphabet = {letter for rows in raw.values() for text in rows["text"][:] for letter in TAG.sub("", text).lower()}
        processor = new_processor(args.model_name_or_path, alphabet)
        config.update({"vocab_size": len(processor.tokenizer), "pad_token_id": processor.tokenizer.pad_token_id})
    else:
        processor = AutoProcessor.from_pretrained(args.model_name_or_path)
    data = speech_files.process(raw, processor, args)

    model = AutoModelForCTC.from_pretrained(args.model_name_or_path, config=config, ignore_mismatched_sizes=True)
    if args.freeze_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    print(check(data, processor, model))
    trainer = Trainer(
        model,
        training,
        data_collator=Collator(data, processor, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=processor,
        compute_metrics=partial(metrics, tokenizer=processor.tokenizer),
        preprocess_logits_for_metrics=common.best_class,
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
