"""Saving, restoring and seeding shared state: random generators, torch's thread count and tokenizer settings."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from procfeatures.compat.hf_processor import Tokenizer, rust_tokenizer
from procfeatures.errors import device_fault

RandomGenerator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator


class _OpenBlocks:
    """Tracks `keep_random_state` blocks that overlap in several threads.

    The last block to end restores the state that the first one saved.
    """

    lock = threading.Lock()
    count = 0
    first: tuple


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdigit() else 1


def next_draws() -> tuple[object, ...]:
    """Draw from each global generator. That tells two states apart, and is ten times quicker than reading them."""
    return random.random(), np.random.random(), torch.randint(2**62, (), device="cpu").item(), _cuda_states()


@contextmanager
def keep_random_state(generators: Sequence[RandomGenerator] = ()) -> Iterator[None]:
    """Restore the global random generators, and also `generators`, when the block ends."""
    states = list(map(state_of, generators))
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state(), _cuda_states()
    with _OpenBlocks.lock:
        if not _OpenBlocks.count:
            _OpenBlocks.first = saved
        _OpenBlocks.count += 1

    def restore() -> None:
        with _OpenBlocks.lock:
            _OpenBlocks.count -= 1
            try:
                for generator, state in zip(generators, states, strict=True):
                    _restore(generator, state)
            finally:
                _restore_globals(*(saved if _OpenBlocks.count else _OpenBlocks.first))

    try:
        yield
    except BaseException:
        try:
            restore()
        except RuntimeError as error:
            # After an error on the GPU, setting its generators raises that error again and would hide the block's own.
            if device_fault(error) is None:
                raise
        raise
    restore()


def _restore_globals(python: tuple, numpy: Any, tensors: torch.Tensor, cuda: list[torch.Tensor]) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(tensors)
    if cuda:
        torch.cuda.set_rng_state_all(cuda)
    elif torch.cuda.is_initialized():
        # CUDA started inside the block, so no state was saved. Give it the CPU's seed, as `set_seed` does.
        torch.cuda.manual_seed_all(torch.initial_seed())


def _cuda_states() -> list[torch.Tensor]:
    """The states of CUDA's generators. Empty until CUDA has started, because asking for them would start it."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


def state_of(generator: RandomGenerator) -> object:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _restore(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def reseed(generator: RandomGenerator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Limit torch to one thread inside the block.

    Sums then do not depend on the number of workers, and a forked worker never waits on OpenMP's threads.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def keep_tokenizer_settings(tokenizer: Tokenizer | None) -> Iterator[None]:
    """Restore a tokenizer's settings when the block ends.

    Calling a tokenizer leaves that call's padding and truncation set on it, and `save_pretrained` would save them.
    """
    backend = rust_tokenizer(tokenizer)
    if tokenizer is None or backend is None:
        yield
        return
    padding = backend.padding
    truncation = backend.truncation
    warned = dict(tokenizer.deprecation_warnings)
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
        backend.encode_special_tokens = special
        tokenizer.deprecation_warnings = warned
