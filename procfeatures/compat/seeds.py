"""Which of the global random generators the user has seeded, and how."""

import random
from typing import Any

import numpy as np
import torch

_WORDS = 624  # the size of a Mersenne Twister's state, in 32-bit words
_LONGEST_SEED = 64  # in words
# The first word and the position of NumPy's state, right after it has been initialised from the system's entropy.
_NUMPY_UNSEEDED = 1 << 31, _WORDS - 1


def chosen_seeds() -> list[object]:
    """For torch, NumPy and Python: a value that depends on the user's seed, or None if the generator is unseeded.

    NumPy and Python do not record the seed, so their whole state is used instead. Their generators count as seeded
    once they have been drawn from.
    """
    of_torch = torch.initial_seed()
    of_numpy: Any = np.random.get_state()
    of_python = random.getstate()[1]
    return [
        of_torch if of_torch < 2**48 else None,  # Unseeded, torch takes 64 random bits.
        None if (of_numpy[1][0], of_numpy[2]) == _NUMPY_UNSEEDED else of_numpy,
        None if _is_unseeded(of_python) else of_python,
    ]


def _is_unseeded(state: tuple[int, ...]) -> bool:
    """Whether Python's generator is still as the system's entropy left it.

    Python keeps no record of `random.seed`. But seeding mixes a key into a fixed table in two passes, which can be
    undone. A user's seed is a short key that repeats along the table, and the system's is a key of full length.
    """
    if state[0] != 1 << 31 or state[_WORDS] != _WORDS:  # It has been drawn from.
        return False
    words = np.array(state[:_WORDS], np.uint32)
    table = np.array(np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"], np.uint32)
    first_pass = (words[3:] + np.arange(3, _WORDS, dtype=np.uint32)) ^ _mixed(words[2:-1], 1566083941)
    key = first_pass[1:] - (table[4:] ^ _mixed(first_pass[:-1], 1664525))
    return key[0] not in key[1 : _LONGEST_SEED + 1]


def _mixed(words: np.ndarray, factor: int) -> np.ndarray:
    return (words ^ (words >> 30)) * np.uint32(factor)
