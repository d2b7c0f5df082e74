"""Segments of one long recording, against the same audio in short files."""

from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from harness import Bench
from short import cpu_seconds, use_one_core
from torchcodec.encoders import AudioEncoder
from transformers import Wav2Vec2FeatureExtractor

from procfeatures import map_with_processor

RATE = 22050
SECONDS = 3.6


def segments(bench: Bench) -> None:
    use_one_core()
    rows = bench.size(1000, 8)
    samples = torch.rand(1, round(rows * SECONDS * RATE), generator=torch.Generator().manual_seed(0)) - 0.5
    for extension in ("wav", "flac", "mp3"):
        with bench.scratch() as folder:
            files = [_saved(part, folder / f"{row}.{extension}") for row, part in enumerate(samples.chunk(rows, 1))]
            whole = [_saved(samples, folder / f"whole.{extension}")] * rows
            times = {"offset": [row * SECONDS for row in range(rows)], "duration": [SECONDS] * rows}
            sources: dict[str, dict] = {"short files": {"audio": files}, "segments": {"audio": whole, **times}}
            seconds = bench.interleave(sources, partial(_cpu_seconds, bench, sources), rounds=3)
        bench.report(f"{extension.upper()} at {RATE} Hz for wav2vec2, in CPU time", seconds, rows=rows)


def _saved(samples: torch.Tensor, path: Path) -> str:
    AudioEncoder(samples, sample_rate=RATE).to_file(path)
    return str(path)


def _cpu_seconds(bench: Bench, sources: dict[str, dict], name: str) -> float:
    with bench.scratch() as folder:
        source = Dataset.from_dict(sources[name])
        return cpu_seconds(partial(map_with_processor, source, Wav2Vec2FeatureExtractor(), cache_dir=folder))[0]
