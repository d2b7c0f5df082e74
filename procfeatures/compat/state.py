"""Process-wide state that processors touch: seeding it, and leaving it as it was found."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
import torch
import xxhash

from procfeatures.columns.dtypes import to_numpy
from procfeatures.compat import host


def random_position() -> Any:
    """Something that changes whenever one of the global generators is drawn from."""
    return random.getstate(), digest_outputs([np.random.get_state(), torch.get_rng_state()])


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


def reseed(generator: Any, seed: int) -> None:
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
def keep_tokenizer_settings(tokenizer: Any) -> Iterator[None]:
    """Calling a tokenizer leaves that call's padding and truncation on it, where `save_pretrained` finds them."""
    backend = host.rust_tokenizer(tokenizer)
    if not hasattr(backend, "no_padding"):
        yield
        return
    padding, truncation, warned = backend.padding, backend.truncation, dict(tokenizer.deprecation_warnings)
    special = backend.encode_special_tokens
    try:
        yield
    finally:
        backend.enable_padding(**padding) if padding else backend.no_padding()
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        backend.encode_special_tokens, tokenizer.deprecation_warnings = special, warned


def digest_outputs(value: Any) -> Any:
    """Something small and hashable that is equal for bit-equal outputs."""
    if isinstance(value, Mapping):
        return tuple((name, digest_outputs(item)) for name, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(digest_outputs, value))
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(to_numpy(value).tobytes())
    return (value.mode, value.size, hash(value.tobytes())) if isinstance(value, PIL.Image.Image) else repr(value)
