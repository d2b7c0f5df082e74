"""One request through `Preprocessor`, against the processor called directly."""

import io
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import samples
import texts
import torch
from harness import Bench, ratios, spread, table

from procfeatures import Preprocessor

_SECONDS_A_TRIAL = 0.2
_CHAT = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}


def requests(bench: Bench) -> None:
    torch.set_num_threads(1)
    bert = samples.bert()
    smollm = samples.smollm()
    vit = samples.vit()
    whisper = samples.whisper()
    words = " ".join(texts.english(50)).split()
    image = PIL.Image.open(io.BytesIO(samples.jpegs(1)[0]["bytes"])).convert("RGB")
    audio = np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32)
    rows = []
    for count in (15, 300):
        text = " ".join(words[:count])
        messages = [{"role": "user", "content": text}]
        rows.append(_row(bench, f"BERT, {count} words", bert, {"text": text}, partial(bert, text, return_tensors="pt")))
        chat = partial(smollm.apply_chat_template, messages, **_CHAT)
        rows.append(_row(bench, f"a chat of {count} words", smollm, {"messages": messages}, chat))
    rows.append(_row(bench, "ViT", vit, {"image": image}, partial(vit, image, return_tensors="pt")))
    speech = partial(whisper, audio, sampling_rate=16_000, return_tensors="pt")
    rows.append(_row(bench, "Whisper, 3 s", whisper, {"audio": {"array": audio, "sampling_rate": 16_000}}, speech))
    print("### One request\n")
    table(["", "The processor, µs", "`Preprocessor`, relative time"], rows)


def _row(bench: Bench, title: str, processor: Any, example: dict, direct: Callable[[], Mapping]) -> list[str]:
    ways: dict[str, Callable[[], Mapping]] = {"direct": direct, "ours": partial(Preprocessor(processor), example)}
    ours = ways["ours"]()
    assert all(torch.equal(ours[name], value) for name, value in direct().items()), title
    seconds = bench.interleave(ways, lambda name: _cpu_seconds_a_call(ways[name]), rounds=5)
    return [
        title,
        spread([1e6 * each for each in seconds["direct"]]),
        spread(ratios(seconds["ours"], seconds["direct"])),
    ]


def _cpu_seconds_a_call(call: Callable[[], object]) -> float:
    calls = 0
    started = time.process_time()
    while (seconds := time.process_time() - started) < _SECONDS_A_TRIAL:
        call()
        calls += 1
    return seconds / calls
