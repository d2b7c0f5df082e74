"""The two speech recognition scripts, end to end, on clips at 22 kHz."""

import wave

import numpy as np
import pytest
import torch
import transformers
from datasets import Audio, load_dataset
from transformers import AutoProcessor, EvalPrediction, pipeline

pytestmark = [pytest.mark.newest, pytest.mark.slow]

RATE = 22050
SECONDS = [0.05, 0.5, 0.6, 0.7, 31, 0.8, 0.9, 1.0, 0.55, 0.65]
BOUNDS = {"text_column_name": "sentence", "min_duration_in_seconds": 0.1, "max_duration_in_seconds": 2}
WAV2VEC2 = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16], "num_conv_pos_embedding_groups": 2}


@pytest.fixture(scope="module")
def clips(tmp_path_factory, write_lines):
    root, random = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for split, durations in (("train", SECONDS), ("validation", SECONDS[1:4] + SECONDS[5:6])):
        (root / split).mkdir()
        rows = []
        for number, seconds in enumerate(durations):
            channels = 1 + number % 2
            with wave.open(str(root / split / f"{number}.wav"), "wb") as file:
                file.setparams((channels, 2, RATE, 0, "NONE", ""))
                file.writeframes(random.integers(-9000, 9000, int(seconds * RATE) * channels, np.int16).tobytes())
            rows.append({"file_name": f"{number}.wav", "sentence": "Hello, " + "all " * (number % 3) + "bees!"})
        write_lines(root / split / "metadata.jsonl", rows)
    return root


@pytest.fixture(scope="module")
def recogniser(tmp_path_factory, save, tiny_sizes):
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**tiny_sizes, **WAV2VEC2))
    return save(tmp_path_factory.mktemp("ctc"), model, AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h"))


@pytest.fixture(scope="module")
def transcriber(tmp_path_factory, save):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.AutoConfig.from_pretrained("openai/whisper-tiny", d_model=8, init_std=0.3, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained("openai/whisper-tiny", max_length=12)
    return save(tmp_path_factory.mktemp("whisper"), model, AutoProcessor.from_pretrained("openai/whisper-tiny"))


def stock_rows(clips, processor, spell):
    rows = load_dataset(str(clips), split="train").select([n for n, s in enumerate(SECONDS) if 0.1 <= s <= 2])
    name = processor.feature_extractor.model_input_names[0]
    return rows.cast_column("audio", Audio(sampling_rate=16000)).map(
        lambda row: {
            name: processor.feature_extractor(row["audio"]["array"], sampling_rate=16000)[name][0],
            "labels": processor.tokenizer(spell(row["sentence"])).input_ids,
        },
        remove_columns=rows.column_names,
    )


def stock_collator(processor, skip):
    def collate(rows):
        labels = [torch.tensor(row.pop("labels")[skip:]) for row in rows]
        batch = processor.feature_extractor.pad(rows, return_tensors="pt")
        return {**batch, "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}

    return collate


def test_ctc_trains_as_with_stock_preprocessing(recogniser, wav2vec2, clips, tmp_path, capsys, run, stock_losses):
    options = {"dataset_name": clips, **BOUNDS}
    result = run("run_speech_recognition_ctc", recogniser, tmp_path / "out", **options)
    printed = capsys.readouterr().out
    assert "8 of 10 train clips" in printed and "input_values" in printed

    stock = stock_rows(clips, wav2vec2, lambda text: text.replace(",", "").replace("!", "").upper())
    model = transformers.AutoModelForCTC.from_pretrained(recogniser, ctc_loss_reduction="mean")
    model.freeze_feature_encoder()
    assert result.losses == stock_losses(model, stock, stock_collator(wav2vec2, 0), tmp_path)
    assert result.metrics["eval_wer"] > 0 and result.metrics["eval_cer"] > 0
    assert pipeline("automatic-speech-recognition", result.folder)(str(clips / "train" / "1.wav"))["text"]


def test_ctc_makes_an_alphabet_for_a_model_without_one(clips, tmp_path, run, save, tiny_sizes):
    encoder = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**tiny_sizes, **WAV2VEC2))
    model = save(tmp_path / "encoder", encoder, transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))
    result = run(
        "run_speech_recognition_ctc", model, tmp_path / "out", dataset_name=clips, chars_to_ignore="!", **BOUNDS
    )
    recognise = pipeline("automatic-speech-recognition", result.folder)
    assert set(recognise.tokenizer.get_vocab()) == {"<pad>", "<unk>", "|", *"hello,allbees"}
    assert recognise.model.lm_head.out_features == len(recognise.tokenizer)
    assert recognise(str(clips / "train" / "1.wav"))["text"]


def test_ctc_error_rates_merge_repeats_only_in_what_was_heard(wav2vec2, load_script):
    def ids(letters):
        return np.array([[*wav2vec2.tokenizer.convert_tokens_to_ids([c.replace("_", "<pad>") for c in letters]), -100]])

    result = EvalPrediction(ids("AAL_L||BEE"), ids("ALL|BEE"))
    assert load_script("run_speech_recognition_ctc").metrics(result, wav2vec2.tokenizer) == {"wer": 1 / 2, "cer": 1 / 7}


def test_whisper_trains_as_with_stock_preprocessing(transcriber, whisper, clips, tmp_path, capsys, run, stock_losses):
    options = {"dataset_name": clips, "language": "French", "task": "translate", **BOUNDS}
    result = run("run_speech_recognition_seq2seq", transcriber, tmp_path / "out", **options)
    assert "input_features" in capsys.readouterr().out

    whisper.tokenizer.set_prefix_tokens(language="french", task="translate")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(transcriber)
    assert result.losses == stock_losses(model, stock_rows(clips, whisper, str), stock_collator(whisper, 1), tmp_path)
    assert result.metrics["eval_wer"] >= result.metrics["eval_normalized_wer"] > 0

    recognise = pipeline("automatic-speech-recognition", result.folder)
    generation = recognise.model.generation_config
    assert (generation.language, generation.task) == ("french", "translate")
    assert recognise(str(clips / "train" / "1.wav"), generate_kwargs={"max_new_tokens": 3})["text"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("ctc", {"text_column_name": "text"}, r"'sentence'.*--text_column_name"),
        ("ctc", {"min_duration_in_seconds": 1.5}, "0 of 10 train clips"),
        ("ctc", {"eval_split_name": "dev"}, r"the splits are \['train', 'validation'\]"),
        ("seq2seq", {}, "--language"),
    ],
)
def test_flags_that_cannot_work_are_explained(
    recogniser, transcriber, clips, tmp_path, kind, options, message, run, usage_error
):
    model = recogniser if kind == "ctc" else transcriber
    with pytest.raises(usage_error, match=message):
        run(f"run_speech_recognition_{kind}", model, tmp_path, dataset_name=clips, **{**BOUNDS, **options})


@pytest.mark.parametrize("kind", ["ctc", "seq2seq"])
def test_a_manifest_of_segments_trains_as_the_cut_files_do(recogniser, transcriber, tmp_path, kind, run, write_lines):
    samples = np.random.default_rng(0).integers(-9000, 9000, 40 * 16000, np.int16)
    segments, files = [], []
    for name, offset, duration in [("meeting", 0, 40), *((n, 4 * n, 0.5 + n / 8) for n in range(8))]:
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(samples[offset * 16000 : int((offset + duration) * 16000)].tobytes())
        text = "Hello " + "all " * (offset % 3)
        segments.append({"audio_filepath": "meeting.wav", "offset": offset, "duration": duration, "text": text})
        files.append({"audio_filepath": f"{name}.wav", "duration": duration, "text": text})
    model, options = (recogniser, {}) if kind == "ctc" else (transcriber, {"language": "en"})
    found, expected = (
        run(
            f"run_speech_recognition_{kind}",
            model,
            tmp_path / name,
            train_file=write_lines(tmp_path / f"{name}.json", rows),
            **options,
        )
        for name, rows in (("segments", segments), ("files", files))
    )
    assert len(set(found.losses)) == 3 and found[1:] == expected[1:]
