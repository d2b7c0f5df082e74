"""The fast path that computes Whisper's log-mel frames only as far as the audio goes, and repeats the silent one.

The extractor itself does the work, padding to a shorter length. Another length may take other kernels, whose sums
round differently. So there are only a few lengths, and each is first compared with the reference call on noise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from procfeatures.compat import hf_processor
from procfeatures.fastpath.base import FastPath
from procfeatures.hashing.equality import same_bits
from procfeatures.processor import Processor

_FRAMES_PER_STEP = 128
_KNOWN_OPTIONS = {"sampling_rate", "return_attention_mask", "truncation"}
_PER_FRAME = ("input_features", "attention_mask")


class LogMelPath(FastPath[Mapping[str, Any], dict[str, object], dict[int, bool]]):
    """Takes one row's arguments. The state records, for each length tried so far, whether it matched."""

    name = "The log-mel of only the real samples"
    is_thread_safe = True

    def takes(self, value: Mapping[str, Any]) -> bool:
        is_one_clip = isinstance(value.get("audio"), np.ndarray) and value["audio"].ndim == 1
        return is_one_clip and value.keys() <= {"audio", "text"} and isinstance(value.get("text", ""), str)

    def prepare(self, processor: Processor) -> dict[int, bool] | None:
        if "audio" not in processor.parts or not hf_processor.is_whispers(processor.original, processor.parts["audio"]):
            return None
        is_random = bool(getattr(processor.parts["audio"], "dither", 0))
        # Asked for in this way and not in the call, the mask has a value for each sample and not for each frame.
        masks_samples = getattr(processor.parts["audio"], "return_attention_mask", False)
        masks_samples = masks_samples and not processor.kwargs["audio"].get("return_attention_mask")
        return None if is_random or masks_samples or processor.kwargs["audio"].keys() - _KNOWN_OPTIONS else {}

    def run(self, matches: dict[int, bool], processor: Processor, value: Mapping[str, Any]) -> dict[str, object] | None:
        extractor = processor.parts["audio"]
        step = _FRAMES_PER_STEP * extractor.hop_length
        silence = 2 * extractor.n_fft + extractor.hop_length  # enough for the last frames to hear nothing
        length = -(-(len(value["audio"]) + silence) // step) * step
        if length >= extractor.n_samples:
            return None
        if length not in matches:
            noise = np.random.default_rng(0).random(length - silence, np.float32) - 0.5
            trial = {**value, "audio": noise}
            matches[length] = same_bits(_shortened(processor, trial, length), self.reference(processor, trial))
        return _shortened(processor, value, length) if matches[length] else None

    def reference(self, processor: Processor, value: Mapping[str, Any]) -> dict[str, object]:
        return dict(processor({name: [each] for name, each in value.items()}))


def _shortened(processor: Processor, row: Mapping[str, Any], length: int) -> dict[str, object]:
    extractor = processor.parts["audio"]
    output = dict(processor.with_options("audio", max_length=length)({name: [each] for name, each in row.items()}))
    for name in output.keys() & _PER_FRAME:
        short = output[name].numpy()
        full = np.empty((*short.shape[:-1], extractor.n_samples // extractor.hop_length), short.dtype)
        full[..., : short.shape[-1]] = short
        full[..., short.shape[-1] :] = short[..., -1:]
        output[name] = torch.from_numpy(full)
    return output
