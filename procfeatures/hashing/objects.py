"""A hash of a Python object that is the same in every process, and changes when the code it would run changes."""

import copyreg
import gc
import marshal
import os
import random
import types
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from datasets import Dataset

from procfeatures.compat import hf_dataset, hf_processor
from procfeatures.compat.global_state import RandomGenerator, state_of
from procfeatures.compat.tensors import to_numpy
from procfeatures.hashing import code
from procfeatures.hashing.path_strings import LONGEST_PATH, paths_among

_ATOMS = {type(None), bool, int, float, complex, str, bytes, type(...)}
# Shorter tuples are hashed every time they occur, because whether equal ones are the same object differs between runs.
_SHORT = 200
_DEEPEST_TREE = 8
_MARSHAL_VERSION = 2  # The last version whose output does not depend on which objects are shared.


class Unhashable(Exception):
    pass


@dataclass
class Captured:
    """The hashes of everything that a function can reach, and what was found on the way."""

    #: A hash of everything except the states of its random generators.
    digest: str = ""
    #: A hash of those generators' states.
    draws: str = ""
    generators: list[RandomGenerator] = field(default_factory=list)
    #: The strings that it holds. Any of them may be a path.
    strings: set[str] = field(default_factory=set)
    #: The names of the global variables and attributes that its code uses.
    names: set[str] = field(default_factory=set)
    #: The `functools.lru_cache` functions that it calls. `digest` leaves out their cached results.
    memoized: list[Any] = field(default_factory=list)
    #: Why some value could not be hashed, or None if all could.
    fault: str | None = None


def digest(value: object) -> str:
    hasher = _Hasher()
    hasher.feed(value)
    if hasher.found.fault is not None:
        raise Unhashable(hasher.found.fault)
    hasher.feed(list(map(state_of, hasher.found.generators)))
    return hasher.hash.hexdigest()


def captured_by(function: object) -> Captured:
    hasher = _Hasher()
    hasher.feed(function)
    found = hasher.found
    if not found.names.isdisjoint({"environ", "getenv"}):
        variables = {name: os.environ[name] for name in sorted(found.strings & os.environ.keys())}
        hasher.feed(variables)  # Their values may be paths too.
    found.digest = hasher.hash.hexdigest()
    found.draws = digest(list(map(state_of, found.generators)))
    return found


def digest_memos(memoized: list[Any]) -> str:
    """A hash of the cached results of some `functools.lru_cache` functions. It is empty if they have none."""
    # Only the garbage collector can see their contents. Their index of entries cannot be hashed, and adds nothing.
    parts = [part for function in memoized if function.cache_info().currsize for part in gc.get_referents(function)]
    parts = [part for part in parts if not (type(part) is dict and any(map(_is_lru_entry, part.values())))]
    try:
        return digest(parts) if parts else ""
    except Unhashable:
        return uuid.uuid4().hex


def _is_lru_entry(value: object) -> bool:
    return type(value).__name__ == "_lru_list_elem"


def _digest_array(array: np.ndarray | torch.Tensor) -> str:
    """Hash an array's memory, without copying it if it is contiguous. For objects, that is only their addresses."""
    flat = to_numpy(array).ravel()
    return xxhash.xxh3_128_hexdigest(flat.tobytes() if flat.dtype.hasobject else flat.view(np.uint8).data)


def digest_table(table: pa.Table) -> str:
    sink = _Sink()
    with pa.ipc.new_stream(sink, table.schema.remove_metadata()) as writer:
        writer.write_table(table)
    return sink.hash.hexdigest()


class _Sink:
    closed = False

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.write = self.hash.update


class _Hasher:
    """Hashes a graph of objects, visiting each once. It records a value that cannot be hashed, and carries on."""

    def __init__(self, members: dict[int, tuple[str, object]] | None = None) -> None:
        self.hash = xxhash.xxh3_128()
        self.found = Captured()
        # The members of a set have no order, so each is hashed by itself.
        self._members = {} if members is None else members
        self._seen: dict[int, tuple[int, object]] = {}  # Keeping the objects alive stops their ids from being reused.

    def feed(self, value: Any) -> None:
        if type(value) in _ATOMS or (type(value) is tuple and len(value) < _SHORT and _are_atoms(value)):
            self._plain(value)
        elif id(value) in self._seen:
            self.hash.update(b"again %d" % self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self.hash.update(type(value).__name__.encode() + b"(")
            try:
                self._feed_parts(value)
            except Exception as error:
                self.found.fault = f"{type(error).__name__}: {error}"
            self.hash.update(b")")

    def _plain(self, value: Any) -> None:
        self.hash.update(marshal.dumps(value, _MARSHAL_VERSION))
        self._note_strings([value])

    def _note_strings(self, level: Collection[object]) -> None:
        while level:
            self.found.strings.update(item for item in level if type(item) is str and len(item) < LONGEST_PATH)
            level = _items_of([item for item in level if type(item) in (list, tuple, dict)])

    def _feed_parts(self, value: Any) -> None:
        if isinstance(value, RandomGenerator) and not isinstance(value, random.SystemRandom):
            self.found.generators.append(value)
        elif type(value) in (list, tuple) and (_are_atoms(value) or _is_plain_tree(value)):
            self._plain(value)
        elif type(value) in (set, frozenset):
            member_text = ascii if _are_atoms(value) else self._member
            self.hash.update(ascii(sorted(map(member_text, value))).encode())
            self._note_strings(value)
        else:
            if isinstance(value, Path):
                self.found.strings.add(str(value))
            if isinstance(value, np.ndarray) and value.dtype.kind == "U":
                self._note_strings(value.ravel().tolist())
            if isinstance(value, (pa.Array, pa.ChunkedArray)):  # A DataFrame keeps its strings in these.
                self._note_strings(list(paths_among(value)))
            if isinstance(value, Dataset):
                self._note_strings([path for column in value.data.columns for path in paths_among(column)])
            if hasattr(type(value), "cache_clear"):
                self.found.memoized.append(value)
            if isinstance(value, types.CodeType):
                self.found.names.update(value.co_names)
            for part in _parts(value):
                self.feed(part)

    def _member(self, value: object) -> str:
        if id(value) not in self._members:
            self._members[id(value)] = "", value  # A placeholder, in case the member refers back to the set.
            own = _Hasher(self._members)
            own.feed(value)
            self._members[id(value)] = own.hash.hexdigest(), value
            self.found.strings |= own.found.strings
            if own.found.fault is not None:
                self.found.fault = own.found.fault
        return self._members[id(value)][0]


def _are_atoms(items: Collection[object]) -> bool:
    return set(map(type, items)) <= _ATOMS


def _is_plain_tree(level: Collection[Any]) -> bool:
    """Whether this is a long sequence of nested lists, tuples and dicts of plain data, none of which occurs twice.

    Such a tree can be hashed with one call to `marshal`.
    """
    if len(level) < _SHORT:
        return False
    for _ in range(_DEEPEST_TREE):
        if not set(map(type, level)) <= _ATOMS | {list, tuple, dict}:
            return False
        nests = [item for item in level if type(item) not in _ATOMS and item]
        if not nests:
            return True
        if len(set(map(id, nests))) < len(nests):
            return False
        level = _items_of(nests)
    return False


def _items_of(nests: list) -> list:
    """The items of some lists and tuples, and the keys and values of some dicts."""
    return [*chain.from_iterable(nests), *chain.from_iterable(each.values() for each in nests if type(each) is dict)]


def _as_name(key: object) -> object:
    """Encode a key that looks like an identifier, so that an attribute called `data` is not taken for a folder.

    Upper-case keys stay strings, because they may name environment variables.
    """
    return (key.encode(),) if type(key) is str and key.isidentifier() and not key.isupper() else key


def _parts(value: Any) -> Iterator[object]:
    if type(value) in (list, tuple):
        yield from value
    elif type(value) in (dict, types.MappingProxyType):
        yield list(map(_as_name, value)) if len(value) < _SHORT else list(value)
        yield list(value.values())
    elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        yield str(value.dtype), str(value.shape), _digest_array(value)
    elif isinstance(value, Dataset):
        yield value.features.to_dict(), hf_dataset.indices(value), value.format["format_kwargs"].get("transform")
        yield [digest_table(block.table) for block in hf_dataset.blocks(value)]
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, ascii((value.co_names, value.co_varnames)), value.co_argcount)
        yield getattr(value, "co_exceptiontable", b"")
    elif isinstance(value, types.FunctionType):
        yield from code.function_parts(value)
    elif isinstance(value, types.ModuleType):
        yield from code.module_parts(value)
    elif isinstance(value, type):
        yield from code.class_parts(value)
    elif isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        yield value.gi_code, None if frame is None else (frame.f_lasti, dict(frame.f_locals))
        raise TypeError("a generator does not show all of its state")
    elif isinstance(value, property):
        yield value.fget, value.fset
    elif isinstance(value, cached_property):
        yield value.func
    elif isinstance(value, types.MethodType):
        yield value.__func__, value.__self__
    elif isinstance(value, (staticmethod, classmethod)) or hasattr(type(value), "cache_clear"):
        yield value.__wrapped__
    elif any(cls.__name__ == "PreTrainedTokenizerBase" for cls in type(value).__mro__):
        yield type(value), hf_processor.lasting_state(value)
    else:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        yield type(value)
        if isinstance(reduced, str):
            reduced = [reduced]
        for part in reduced:
            yield list(part) if isinstance(part, Iterator) else part
