"""A GPU's errors and generators, with a stand-in for CUDA."""

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from procfeatures import ProcFeaturesError, map_with_processor

ANY = transformers.ViTImageProcessor(do_resize=False)
SOURCE = Dataset.from_dict({"row": range(100)})


def wrapped():
    error = ValueError("the embedding failed")
    error.__cause__ = RuntimeError("CUDA error: an illegal memory access was encountered")
    return error


@pytest.mark.parametrize(
    "fault",
    [
        torch.AcceleratorError("device-side assert triggered"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("Cannot re-initialize CUDA in forked subprocess."),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        AssertionError("Torch not compiled with CUDA enabled"),
        wrapped(),
    ],
)
@pytest.mark.parametrize("is_stream", [False, True])
def test_an_error_of_the_gpu_stops_the_job(fault, is_stream):
    def function(batch, _):
        if batch["row"][0] >= 70:
            raise fault
        return {"x": batch["row"]}

    source = SOURCE.to_iterable_dataset() if is_stream else SOURCE
    with pytest.raises(ProcFeaturesError, match=r"Row \d+: .* the job stops and no row is skipped"):
        list(map_with_processor(source, ANY, function=function, on_error="skip"))


@pytest.mark.parametrize("bad_row", [0, 70], ids=["in the probe", "in the run"])
def test_the_error_names_its_row_although_the_generators_fail_too(monkeypatch, bad_row):
    """After a device-side assert, every call to CUDA raises it again."""
    monkeypatch.setattr(torch.cuda, "is_broken", False, raising=False)

    def call_cuda(*_):
        if torch.cuda.is_broken:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return [torch.zeros(1)]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name in ("manual_seed_all", "get_rng_state_all", "set_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, call_cuda)

    own = np.random.default_rng(0)

    def function(batch, _):
        torch.cuda.is_broken |= batch["row"] == [bad_row]
        noise = own.random()
        torch.cuda.get_rng_state_all()
        return {"x": [noise]}

    with pytest.raises(ProcFeaturesError, match=rf"Row {bad_row}: .* the job stops and no row is skipped"):
        map_with_processor(SOURCE, ANY, function=function, on_error="skip")
    assert own.random() == np.random.default_rng(0).random()


class Gpu:
    """Its state is not the function's, just as CUDA's is not."""

    is_started, generator = False, torch.Generator()

    @classmethod
    def draw(cls):
        cls.is_started = True
        return torch.rand((), generator=cls.generator).item()


@pytest.mark.parametrize("is_started", [True, False])
def test_its_generators_are_seeded_and_put_back(monkeypatch, is_started):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: Gpu.is_started)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", Gpu.generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [Gpu.generator.get_state()])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: Gpu.generator.set_state(states[0]))
    monkeypatch.setattr(torch.cuda, "draw", Gpu.draw, raising=False)

    def draws(seed):
        Gpu.is_started = is_started
        transformers.set_seed(seed)
        before = Gpu.generator.get_state()
        processed = map_with_processor(SOURCE.take(5), ANY, function=lambda *_: {"x": [torch.cuda.draw()]})
        assert torch.equal(Gpu.generator.get_state(), before)
        return processed[:]["x"].tolist()

    assert len({*draws(1), *draws(2)}) == 10
