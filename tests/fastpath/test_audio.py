"""The fast paths for audio give the plain call's bits."""

import io
import wave

import numpy as np
import pytest
import torch
import transformers
from datasets import Audio, Dataset
from torchcodec.encoders import AudioEncoder

from procfeatures import map_with_processor
from procfeatures.fastpath import log_mel, wav_decode
from procfeatures.fastpath.log_mel import LogMelPath
from procfeatures.fastpath.waveform import WaveformPath
from procfeatures.hashing.equality import same_bits
from procfeatures.processor import Processor


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), ({"feature_size": 128}, {"return_attention_mask": True})],
)
def test_the_log_mel_of_the_real_samples(settings, options, clip, assert_same):
    extractor = transformers.WhisperFeatureExtractor(**settings)
    path = LogMelPath()
    step = 128 * 160
    for length in (1, 399, step - 961, step - 960, step - 959, step, 50_001, 23 * step - 960):
        for samples in (clip(30)[:length], 1e-4 * clip(30)[:length], np.zeros(length, np.float32)):
            expected = extractor([samples], sampling_rate=16000, return_tensors="pt", **options)
            assert_same(path(Processor(extractor, options), {"audio": samples}), dict(expected))
    assert path(Processor(extractor, options), {"audio": clip(29.9)}) is None


def test_whispers_processor_takes_it_with_a_transcript(whisper, clip, monkeypatch, assert_rows):
    lengths = []
    shortened = log_mel._shortened
    monkeypatch.setattr(log_mel, "_shortened", lambda *args: lengths.append(args[2]) or shortened(*args))
    clips = [clip(1), clip(2.5)]
    source = Dataset.from_dict(
        {"audio": [{"array": each, "sampling_rate": 16000} for each in clips], "text": ["a", "b"]}
    )
    expected = [whisper.feature_extractor(each, sampling_rate=16000, return_tensors="pt") for each in clips]
    assert_rows(map_with_processor(source, whisper), expected)
    assert len(set(lengths)) == 2


def test_a_length_whose_kernels_round_otherwise_is_not_used(clip, monkeypatch):
    """Silence comes out the same either way, so no spot check would see it."""
    extractor = transformers.WhisperFeatureExtractor()
    extract = extractor._torch_extract_fbank_features

    def rounded_otherwise(waveform, device):
        return extract(waveform * np.float32(1 + 1e-6 * (waveform.shape[-1] == 256 * 160)), device)

    monkeypatch.setattr(extractor, "_torch_extract_fbank_features", rounded_otherwise)
    path = LogMelPath()
    assert path(Processor(extractor), {"audio": 0 * clip(2)}) is None
    assert same_bits(
        path(Processor(extractor), {"audio": clip(1)}), path.reference(Processor(extractor), {"audio": clip(1)})
    )


def test_dither_and_subclasses_get_the_plain_call(clip):
    class Own(transformers.WhisperFeatureExtractor):
        pass

    for extractor in (Own(), transformers.WhisperFeatureExtractor(dither=1e-4)):
        assert LogMelPath()(Processor(extractor), {"audio": clip(1)}) is None


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_waveform_is_normalised_directly(normalises, has_mask, clip, assert_same):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=normalises, return_attention_mask=has_mask)
    path = WaveformPath()
    for length in (1, 7, 129, 16_001, 160_000):
        for samples in (clip(10)[:length], 1e-6 * clip(10)[:length] + 0.5, np.zeros(length, np.float32)):
            expected = extractor([samples], sampling_rate=16000, return_tensors="pt")
            assert_same(path(Processor(extractor), {"audio": samples}), dict(expected))


def test_a_waveform_with_options_or_for_a_subclass_gets_the_plain_call(clip):
    class Own(transformers.Wav2Vec2FeatureExtractor):
        pass

    padded = Processor(transformers.Wav2Vec2FeatureExtractor(), {"padding": "max_length", "max_length": 32_000})
    for processor in (Processor(Own()), padded):
        assert WaveformPath()(processor, {"audio": clip(1)}) is None


def wav(samples, rate=16000, channels=1, width=2):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Skipped")
def test_wav_files_fare_as_they_do_with_ffmpeg(tmp_path, monkeypatch, assert_same):
    every_value = np.random.default_rng(0).permutation(np.arange(-32768, 32768))
    short = every_value[:1200]
    whole = wav(short)
    (tmp_path / "clip.wav").write_bytes(whole)
    with_list = AudioEncoder(torch.zeros(1, 900) + 0.25, sample_rate=16000).to_tensor("wav").numpy().tobytes()
    plain = [whole] * 5 + [wav(every_value), with_list]
    others = [
        wav(short, 8000),
        wav(short, channels=2),
        wav(short, width=1),
        wav(short[:0]),
        whole[:-100],
        whole + b"ab",
    ]
    damaged = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(44)]
    cells = [{"bytes": file, "path": None} for file in plain + others + damaged]
    source = Dataset.from_dict({"audio": [{"bytes": None, "path": str(tmp_path / "clip.wav")}, *cells]})
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    assert [wav_decode._samples_start(file, 16000) is not None for file in plain + others] == [True] * 7 + [False] * 6
    decodes = []
    decode = Audio.decode_example
    monkeypatch.setattr(Audio, "decode_example", lambda *args: decodes.append(1) or decode(*args))
    map_with_processor(source.select([0, 1] * 20), extractor)
    assert len(decodes) < 10
    quick = map_with_processor(source, extractor, on_error="skip")
    monkeypatch.setattr(wav_decode.WavDecodePath, "takes", lambda *_: False)
    slow = map_with_processor(source, extractor, on_error="skip", load_from_cache_file=False)
    assert [row for row, _ in quick.skipped] == [row for row, _ in slow.skipped]
    assert_same(list(quick), list(slow))


def test_a_mask_of_samples_is_left_to_the_extractor(clip, assert_rows):
    extractor = transformers.WhisperFeatureExtractor(return_attention_mask=True)
    source = Dataset.from_dict({"audio": [{"array": clip(1), "sampling_rate": 16000}]})
    assert_rows(map_with_processor(source, extractor), [extractor(clip(1), sampling_rate=16000, return_tensors="pt")])
