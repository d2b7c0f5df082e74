"""Loads audio at the processor's sampling rate and channel count, and refuses truncation unless the user allows it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Audio

from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.fastpath.base import first_output
from procfeatures.fastpath.wav_decode import AudioFile
from procfeatures.modalities import size_limits
from procfeatures.modalities.audio_truncation import TruncationProbe, noise
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.open_recordings import OpenRecordings
from procfeatures.modalities.segments import Segment
from procfeatures.processor import Processor

_MOST_CHANNELS = 8
_WORTH_REFUSING_EARLY = 60  # seconds
_LEAD_IN = 0.25  # seconds
_MAX_AMPLITUDE = 32  # Floats may exceed 1 when audio clips are mixed. Even a quiet recording in int16 exceeds this.


class AudioModality(Modality):
    names = ("audio", "audios", "speech", "waveform", "audio_path", "audio_file")
    feature_type = Audio

    def __init__(self, processor: Processor, reading: ReadOptions) -> None:
        super().__init__(processor, reading)
        #: 0 for a processor that takes any rate.
        self.rate: int = processor.kwargs["audio"].get("sampling_rate", 0)
        #: Audio codecs store their number of channels in `feature_size`.
        self.is_stereo = getattr(processor.parts["audio"], "feature_size", None) == 2
        #: False if `function=` or `augment=` gets the audio before the processor does, and may shorten it.
        self.is_passed_directly = not (reading.for_function or reading.for_augment)
        self._recordings = OpenRecordings()
        self._truncation = TruncationProbe(processor.name, self.rate)

    def check(self, column: str, feature: Feature) -> None:
        lacks_rate = isinstance(feature, dict) and "array" in feature and "sampling_rate" not in feature
        bare = lacks_rate or tensor_leaf(feature) is not None
        stated = self.processor.stated_rate
        if bare and stated is None and self.rate:
            raise ProcFeaturesError(
                f"Column {column!r} holds bare arrays, whose sampling rate is unknown. State it, as in "
                f'processor_kwargs={{"sampling_rate": {self.rate}}}, or store {{"array", "sampling_rate"}} dicts.'
            )
        if not bare and stated not in (None, self.rate):
            raise ProcFeaturesError(
                f"processor_kwargs has sampling_rate={stated}, but column {column!r} knows its own rate and is "
                f"resampled to {self.processor.name}'s {self.rate}. Remove the option."
            )

    def load(self, value: object, feature: Feature | None) -> np.ndarray:
        segment = Segment.of(value)
        if isinstance(value, dict) and value.get("array") is not None:
            clip = self._from_array(value["array"], value.get("sampling_rate", self.processor.stated_rate), segment)
        elif isinstance(value, (np.ndarray, list)):
            clip = self._from_array(value, self.processor.stated_rate, segment)
        else:
            clip = self._from_file(self.files.recording(value), feature, segment)
        peak = np.maximum(clip.max(), -clip.min()) if clip.size else np.nan
        if not np.isfinite(peak):
            raise BadInput(
                "expected an audio clip, found " + ("NaN or infinite samples" if clip.size else "no samples")
            )
        if peak > _MAX_AMPLITUDE:
            raise BadInput(
                f"expected samples from -1 to 1, found up to {peak:,.0f}. Divide those of int16 by 32,768",
                blames_option=True,
            )
        if self.is_stereo and (clip.ndim == 1 or len(clip) == 1):
            clip = np.vstack([clip, clip])
        if self.is_passed_directly:
            self.check_is_not_cut(clip.shape[-1])
        return clip

    def check_is_not_cut(self, samples: int) -> None:
        if not self.processor.may_cut_audio:
            option = '{"audio_kwargs": {"truncation": True}}' if self.processor.multimodal else '{"truncation": True}'
            self._truncation.check(samples, self._process, f"processor_kwargs={option}")

    def is_cut(self, samples: int) -> bool:
        try:
            self.check_is_not_cut(samples)
        except BadInput:
            return True
        return False

    def samples(self) -> list[np.ndarray]:
        rate = self.rate or 16000
        return [self._with_channels(noise(round(rate * seconds))) for seconds in (0.61, 1.37)]

    def _with_channels(self, clip: np.ndarray) -> np.ndarray:
        return np.vstack([clip, clip]) if self.is_stereo else clip

    def _from_file(self, file: bytes | str, feature: Feature | None, segment: Segment) -> np.ndarray:
        encoded = {"bytes": None, "path": None, "path" if isinstance(file, str) else "bytes": file}
        decode = partial(self._decode, encoded, feature, segment)
        if segment != Segment() or self.is_stereo or not _has_usual_settings(feature):
            return decode()
        clip = first_output(self.reading.fast_paths.decode_audio, self.processor, AudioFile(file, self.rate, decode))
        return decode() if clip is None else clip

    def _decode(self, encoded: dict[str, Any], feature: Feature | None, segment: Segment) -> np.ndarray:
        """Decode with the feature's own settings except its rate, because resampling twice would lose quality."""
        own = feature if isinstance(feature, Audio) else Audio()
        channels = getattr(own, "num_channels", None)
        if channels and segment.channel is not None:
            own = replace(own, num_channels=None)
        own = replace(own, sampling_rate=self.rate or None, decode=True)
        if encoded["bytes"] is None and segment.start > _LEAD_IN:
            decoder = self._recordings.decoder(encoded["path"], own)
        else:
            decoder = own.decode_example(encoded)
        found = decoder.metadata
        if self.is_stereo and found.num_channels > 2 and not channels and segment.channel is None:
            return self._decode(encoded, replace(own, num_channels=2), segment)
        span = segment.span(found.duration_seconds_from_header)
        if span is None and segment.start > _LEAD_IN:  # It is cut already, and is read by a decoder of its own.
            return self._decode(encoded, own, Segment(channel=segment.channel))
        start, end = span or (0, found.duration_seconds_from_header)
        if end is not None and end - start > _WORTH_REFUSING_EARLY:
            size_limits.check_audio(end - start)
            if self.is_passed_directly:
                self._refuse_early(end - start)
        samples = decoder.get_all_samples().data if span is None else _samples_between(decoder, start, end, self.rate)
        clip = segment.pick_channel(samples.numpy())
        if self.is_stereo:
            return clip
        return clip[0] + 0 if len(clip) == 1 else clip.mean(axis=0)  # Adding 0 turns -0.0 into 0.0, as a mean does.

    def _refuse_early(self, seconds: float) -> None:
        """Refuse long audio before decoding it. The header's duration may be an estimate, so half must be too long."""
        try:
            self.check_is_not_cut(round(seconds * self.rate / 2))
        except BadInput:
            self.check_is_not_cut(round(seconds * self.rate))

    def _from_array(self, array: np.ndarray | list, rate: Any, segment: Segment) -> np.ndarray:
        if isinstance(array, list) or array.ndim > 2:
            raise BadInput("expected samples or (channels, samples), found lists that do not form such an array")
        if array.dtype.kind != "f":
            raise BadInput(f"expected float samples from -1 to 1, found {array.dtype}. Divide by the largest value")
        if array.ndim == 2 and array.shape[1] <= _MOST_CHANNELS < array.shape[0]:
            array = array.T
        if (self.rate or segment.has_times) and not rate:
            raise BadInput(f"expected a sampling rate, found {rate}")
        if segment.has_times and (span := segment.span(array.shape[-1] / rate)):
            array = array[..., round(span[0] * rate) : round(span[1] * rate)]
        if (picked := segment.pick_channel(array)) is not array:
            array = picked[0]
        size_limits.check_audio(array.shape[-1] / rate if rate else 0)
        array = np.array(array, np.float32, order="C")
        has_right_channels = array.ndim <= 1 or (self.is_stereo and array.shape[:-1] == (2,))
        is_ready = has_right_channels and (not self.rate or rate == self.rate)
        if not array.size or not np.isfinite(array).all() or is_ready:
            return array
        # datasets' `Audio` feature encodes an array as a 16-bit WAV file, which would clip samples beyond 1.
        headroom = np.float32(2 ** np.ceil(np.log2(max(np.abs(array).max(), 1))))
        encoded = Audio().encode_example({"array": array / headroom, "sampling_rate": int(rate)})
        return self._decode(encoded, None, Segment()) * headroom

    def _process(self, clip: np.ndarray) -> Mapping[str, object]:
        processor = self.processor
        clips = [self._with_channels(clip)]
        token = getattr(processor.original, "audio_token", None)
        try:
            return processor({"audio": clips, **({"text": [str(token)]} if token else {})})
        except Exception:  # The processor needs text too, so test its feature extractor alone.
            return processor.parts["audio"](clips, **processor.kwargs["audio"], return_tensors="pt")


def _has_usual_settings(feature: Feature | None) -> bool:
    return getattr(feature, "num_channels", None) in (None, 1) and not getattr(feature, "stream_index", None)


def _samples_between(decoder: Any, start: float, end: float | None, rate: int) -> torch.Tensor:
    """Start a little early, because an MP3 frame cannot be decoded without those before it."""
    rate = rate or decoder.metadata.sample_rate
    early = int(min(start, _LEAD_IN) * rate)
    first = decoder.metadata.begin_stream_seconds_from_header or 0  # The encoder's delay comes before the first sample.
    if start > _LEAD_IN:
        # A decoder that was used before may read on instead of seeking, and then resamples to other times. Going
        # backwards always makes it seek.
        decoder.get_samples_played_in_range(first + start, first + start + 1 / rate)
    found = decoder.get_samples_played_in_range(first + start - early / rate, None if end is None else first + end)
    return found.data[:, early:]
