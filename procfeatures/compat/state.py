"""Process-wide state that processors touch: seeding it, and leaving it as it was found."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from procfeatures.compat.hf_processor import Tokenizer, rust_tokenizer

RandomGenerator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator


def random_position() -> tuple[object, ...]:
    """Values that change whenever one of the global generators is drawn from."""
    return hash(random.getstate()), np.random.get_state(), torch.get_rng_state()


@contextmanager
def keep_random_state() -> Iterator[None]:
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def reseed(generator: RandomGenerator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Sums come out the same whatever the number of workers, and a forked worker never waits on OpenMP's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def keep_tokenizer_settings(tokenizer: Tokenizer | None) -> Iterator[None]:
    """Calling a tokenizer leaves that call's padding and truncation on it, where `save_pretrained` finds them."""
    backend = rust_tokenizer(tokenizer)
    if tokenizer is None or backend is None:
        yield
        return
    padding, truncation, warned = backend.padding, backend.truncation, dict(tokenizer.deprecation_warnings)
    special = backend.encode_special_tokens
    try:
        yield
    finally:
        backend.no_padding()
        backend.no_truncation()
        if padding:
            backend.enable_padding(**padding)
        if truncation:
            backend.enable_truncation(**truncation)
        backend.encode_special_tokens, tokenizer.deprecation_warnings = special, warned
