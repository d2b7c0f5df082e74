"""Runs tiny random models on batches of rows of mixed sizes, against the same models on each row alone.

Each model runs in float32 and in bfloat16.

    make conformance-models                       all models
    make conformance-models ARGS="Detr Whisper"   the cases whose names contain these

It exits with 1 if any batch is wrong or refused, or if a model that mixes documents is accepted.
"""

import itertools
import sys
import tempfile
import warnings
from functools import partial

import datasets
import torch
import transformers
from support.oracle import same

from conformance import judges, packs
from conformance.cases import CASES
from procfeatures import Collator, ProcFeaturesError, loader

TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 8 * torch.finfo(torch.bfloat16).eps}
# Their losses have no bfloat16 kernels on a CPU.
ONLY_FLOAT32 = ("detection", "instance")


def _ways(case, has_tokens):
    """The side of padding, whether rows are stored padded, `pad_to_multiple_of`, and whether the model is given."""
    sides, multiples = (("right", "left"), (None, 8)) if has_tokens else (("right",), (None,))
    stored = (False, True) if case.padding else (False,)
    for side, padded, multiple, given in itertools.product(sides, stored, multiples, (False, True)):
        needs_model = case.needs_model == "always" or case.needs_model == side
        if given or not (needs_model or case.refusal):
            yield side, padded, multiple, given


@torch.no_grad()
def check(name, dtype=torch.float32):
    """What went wrong in each way of batching. It is empty if the case conforms."""
    case, faults = CASES[name], {}
    processor = case.processor()
    tokenizer = getattr(processor, "tokenizer", processor)
    model, rows, data = case.model(processor), list(case.data(processor, {})), {}
    if dtype != torch.float32:
        model.to(dtype).register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
    judges.TOLERANCE.set(TOLERANCES[dtype])
    for side, padded, multiple, given in _ways(case, hasattr(tokenizer, "pad_token")):
        try:
            tokenizer.padding_side = side
            if (side, padded) not in data:
                data[side, padded] = case.data(processor, case.padding if padded else {})
            processed = data[side, padded]
            collator = Collator(
                processed, processor, pad_to_multiple_of=multiple, **({"model": model} if given else {})
            )
            batch = collator(list(processed))
            assert same(next(iter(loader(processed, batch_size=len(rows), collate_fn=collator))), batch), (
                "loader differs"
            )
            assert not case.refusal, "it was not refused"
            getattr(judges, case.judge)(model, batch, rows)
        except Exception as error:
            if isinstance(error, ProcFeaturesError) and case.refusal and case.refusal in str(error):
                continue
            way = f"{side}{', stored padded' * padded}{', to a multiple' * bool(multiple)}{', model=' * given}"
            faults[way] = f"{type(error).__name__}: {error}"
    judges.TOLERANCE.set(TOLERANCES[torch.float32])
    return faults


def _cast_inputs(dtype, model, args, kwargs):
    """As mixed precision would, for the models that do not cast their own inputs."""
    floats = [name for name, value in kwargs.items() if torch.is_tensor(value) and value.is_floating_point()]
    inputs = [name for name in floats if name != "labels" or kwargs[name].ndim == 3]  # A spectrogram is an input too.
    return args, {**kwargs, **{name: kwargs[name].to(dtype) for name in inputs}}


def _print(name, kind, dtype, faults):
    print(name, kind, dtype, "WRONG" if faults else "conforms", sep="\t", flush=True)
    for way, fault in faults.items():
        print(f"    {way}: {fault[:300]}")


def main(patterns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    names = [name for name in CASES if not patterns or any(pattern in name for pattern in patterns)]
    runs = [(name, dtype) for name in names for dtype in TOLERANCES]
    runs = [(name, dtype) for name, dtype in runs if dtype == torch.float32 or CASES[name].kind not in ONLY_FLOAT32]
    failed = 0
    with tempfile.TemporaryDirectory() as datasets.config.HF_DATASETS_CACHE:
        for name, dtype in runs:
            faults = check(name, dtype)
            failed += bool(faults)
            _print(name, CASES[name].kind, dtype, faults)
        packed = [name for name in packs.CASES if not patterns or any(pattern in name for pattern in patterns)]
        for name in packed:
            faults = packs.check(name)
            failed += bool(faults)
            _print(name, "packs", torch.float32, faults)
    print(f"{len(runs) + len(packed) - failed} of {len(runs) + len(packed)} conform")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
