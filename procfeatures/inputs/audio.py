"""Audio: mono at the processor's rate, and never cut short without the user's consent."""

from typing import Any

import numpy as np
from datasets import Audio as AudioFeature

from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.state import keep_random_state
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.inputs.modality import Modality, file_of, open_file
from procfeatures.inputs.processor import Processor

_MOST_CHANNELS = 8


class Audio(Modality):
    names = ("audio", "audios", "speech", "waveform", "audio_path", "audio_file")
    feature_type = AudioFeature

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        #: 0 for a processor that takes any rate.
        self.rate: int = processor.kwargs["audio"].get("sampling_rate", 0)
        self.may_cut = processor.kwargs["audio"].get("truncation") not in (None, False, "do_not_truncate")
        # The longest clip known to be heard to its end, and whether the next longer one is known not to be.
        self._heard, self._is_limit = 0, False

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
        if isinstance(value, dict) and value.get("array") is not None:
            clip = self._from_array(value["array"], value.get("sampling_rate", self.processor.stated_rate))
        elif isinstance(value, (np.ndarray, list)):
            clip = self._from_array(value, self.processor.stated_rate)
        else:
            with open_file(file_of(value)) as file:
                clip = self._decode({"bytes": file.read(), "path": None}, getattr(feature, "stream_index", None))
        if not clip.size or not np.isfinite(clip).all():
            raise BadInput("expected a clip, found " + ("NaN or infinite samples" if clip.size else "no samples"))
        if not self.may_cut and self.rate and (limit := self._limit_below(len(clip))):
            consent = '{"audio_kwargs": {"truncation": True}}' if self.processor.multimodal else '{"truncation": True}'
            raise BadInput(
                f"the clip is {len(clip) / self.rate:.2f} s long, and {self.processor.name} would cut it to "
                f"{limit / self.rate:.2f} s. Split long clips first, or let them through with "
                f"processor_kwargs={consent}"
            )
        return clip

    def samples(self) -> list[np.ndarray]:
        rate = self.rate if self.rate else 16000
        return [_noise(round(rate * seconds)) for seconds in (0.61, 1.37)]

    def _decode(self, encoded: dict[str, object], stream_index: int | None = None) -> np.ndarray:
        feature = AudioFeature(sampling_rate=self.rate if self.rate else None, stream_index=stream_index)
        return feature.decode_example(encoded)["array"]

    def _from_array(self, array: np.ndarray | list, rate: Any) -> np.ndarray:
        if isinstance(array, list) or array.ndim > 2:
            raise BadInput("expected samples or (channels, samples), found lists that do not form such an array")
        if array.dtype.kind != "f":
            raise BadInput(f"expected float samples from -1 to 1, found {array.dtype}. Divide by the largest value")
        if array.ndim == 2 and array.shape[1] <= _MOST_CHANNELS < array.shape[0]:
            array = array.T
        if self.rate and not rate:
            raise BadInput(f"expected a sampling rate, found {rate}")
        array = np.array(array, np.float32, order="C")
        if not array.size or not np.isfinite(array).all() or (array.ndim == 1 and (not self.rate or rate == self.rate)):
            return array
        # An `Audio` feature holds an array as a 16-bit WAV file, which would clip samples beyond 1.
        headroom = np.float32(2 ** np.ceil(np.log2(max(np.abs(array).max(), 1))))
        return (
            self._decode(AudioFeature().encode_example({"array": array / headroom, "sampling_rate": int(rate)}))
            * headroom
        )

    def _limit_below(self, length: int) -> int | None:
        """The most samples that the processor listens to, if that is fewer than `length`."""
        while length > self._heard and not self._is_limit:
            with keep_random_state():
                low, high = self._heard, max(2 * length, self.rate)
                if self._hears(high):
                    self._heard = max(self._heard, high)  # Another thread may have got further.
                    continue
                low = low if low else self.rate // 10
                if not self._hears(low):  # NaN does not pass through this processor, so nothing can be learnt.
                    self.may_cut = True
                    return None
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (middle, high) if self._hears(middle) else (low, middle)
                self._heard, self._is_limit = low, True
        return self._heard if length > self._heard else None

    def _hears(self, length: int) -> bool:
        """Whether both ends of a clip of this length reach the output, which a NaN placed there shows.

        Many extractors drop a last partial frame, so the NaN at the end runs on for a while.
        """
        head, tail = _noise(length), _noise(length + self.rate // 4)
        head[: self.rate // 100] = tail[length - 1 :] = np.nan
        return self._shows_nan(tail) and self._shows_nan(head)

    def _shows_nan(self, clip: np.ndarray) -> bool:
        processor = self.processor
        token = getattr(processor.original, "audio_token", None)
        calls = (
            lambda: processor({"audio": [clip], **({"text": [str(token)]} if token else {})}),
            lambda: processor.parts["audio"]([clip], **processor.kwargs["audio"], return_tensors="pt"),
        )
        for call in calls:
            try:
                with np.errstate(all="ignore"):
                    arrays = [to_numpy(value) for value in call().values() if hasattr(value, "shape")]
                return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)
            except Exception:
                continue  # A processor that wants text as well is judged by its extractor.
        return True  # It refuses the clip aloud, which is not a silent cut.


def _noise(length: int) -> np.ndarray:
    return np.resize(np.random.default_rng(0).random(min(length, 50_021), np.float32) - 0.5, length)
