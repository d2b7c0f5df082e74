"""Runs tiny random models on batches of rows of mixed sizes, against the same models on each row alone.

    make conformance-models                       all models
    make conformance-models ARGS="Detr Whisper"   the cases whose names contain these

It exits with 1 if any batch is wrong or refused.
"""

import itertools
import sys
import tempfile
import warnings

import datasets
import torch
import transformers
from support.oracle import same

from conformance import judges
from conformance.cases import CASES
from procfeatures import Collator, loader


def _ways(case, has_tokens):
    """The side of padding, whether rows are stored padded, `pad_to_multiple_of`, and whether the model is given."""
    sides, multiples = (("right", "left"), (None, 8)) if has_tokens else (("right",), (None,))
    stored = (False, True) if case.padding else (False,)
    for side, padded, multiple, given in itertools.product(sides, stored, multiples, (False, True)):
        needs_model = case.needs_model == "always" or case.needs_model == side
        # A row that is stored with padding on its left is as wrong alone as in a batch, for a model that counts it.
        is_wrong_alone = padded and side == "left" and case.needs_model == "left"
        if (given or not needs_model) and not is_wrong_alone:
            yield side, padded, multiple, given


@torch.no_grad()
def check(name):
    """What went wrong in each way of batching. It is empty if the case conforms."""
    case, faults = CASES[name], {}
    processor = case.processor()
    tokenizer = getattr(processor, "tokenizer", processor)
    model, rows, data = case.model(processor), list(case.data(processor, {})), {}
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
            getattr(judges, case.judge)(model, batch, rows)
        except Exception as error:
            way = f"{side}{', stored padded' * padded}{', to a multiple' * bool(multiple)}{', model=' * given}"
            faults[way] = f"{type(error).__name__}: {error}"
    return faults


def main(patterns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    names = [name for name in CASES if not patterns or any(pattern in name for pattern in patterns)]
    failed = 0
    with tempfile.TemporaryDirectory() as datasets.config.HF_DATASETS_CACHE:
        for name in names:
            faults = check(name)
            failed += bool(faults)
            print(name, CASES[name].kind, "WRONG" if faults else "conforms", sep="\t", flush=True)
            for way, fault in faults.items():
                print(f"    {way}: {fault[:200]}")
    print(f"{len(names) - failed} of {len(names)} conform")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
