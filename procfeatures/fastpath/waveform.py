"""The fast path that normalises one audio clip for wav2vec2, without the extractor's steps for padding a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from procfeatures.compat import hf_processor
from procfeatures.fastpath.base import FastPath
from procfeatures.processor import Processor


class WaveformPath(FastPath[Mapping[str, Any], dict[str, object], bool]):
    """Takes one row's arguments. The state says whether the outputs have a mask."""

    name = "The direct normalising of waveforms"
    is_thread_safe = True

    def takes(self, value: Mapping[str, Any]) -> bool:
        clip = value.get("audio")
        return len(value) == 1 and isinstance(clip, np.ndarray) and clip.ndim == 1 and clip.dtype == np.float32

    def prepare(self, processor: Processor) -> bool | None:
        extractor = processor.original
        if not hf_processor.is_wav2vec2s(extractor) or processor.kwargs["audio"].keys() - {"sampling_rate"}:
            return None
        return bool(extractor.return_attention_mask)

    def run(self, has_mask: bool, processor: Processor, value: Mapping[str, Any]) -> dict[str, object]:
        extractor = processor.original
        clip = value["audio"]
        clip = extractor.zero_mean_unit_var_norm([clip], None)[0] if extractor.do_normalize else clip.copy()
        outputs: dict[str, object] = {"input_values": torch.from_numpy(clip[None])}
        if has_mask:
            outputs["attention_mask"] = torch.ones((1, len(clip)), dtype=torch.int32)
        return outputs

    def reference(self, processor: Processor, value: Mapping[str, Any]) -> dict[str, object]:
        return dict(processor({"audio": [value["audio"]]}))
