"""A hash of a Python object that is the same in every process, and changes when the code it would run changes."""

import copyreg
import dis
import importlib.util
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from datasets import Dataset

from procfeatures.compat import hf_dataset, hf_processor
from procfeatures.compat.state import RandomGenerator
from procfeatures.compat.tensors import to_numpy

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented))
# These may be installed in editable mode, and are libraries all the same.
_HOSTS = ("datasets", "transformers", "procfeatures")
# What Python and `abc` put in a class by themselves.
_CLASS_PLUMBING = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "__doc__", "_abc_impl"}
_CLASS_PLUMBING |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__", "__static_attributes__"}


class Unhashable(Exception):
    pass


def digest(value: object) -> str:
    hasher = _Hasher()
    try:
        hasher.feed(value)
    except Unhashable:
        raise
    except Exception as error:
        raise Unhashable(f"{type(error).__name__}: {error}") from error
    return hasher.hash.hexdigest()


@dataclass
class Captured:
    """What a function can reach: a hash of what can be hashed, its own random generators, and folders' names."""

    digest: str = ""
    generators: list[RandomGenerator] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


def captured_by(function: object) -> Captured:
    found = Captured()
    hasher = _Hasher(found)
    hasher.feed(function)
    found.digest = hasher.hash.hexdigest()
    found.folders = sorted(filter(os.path.isdir, set(found.folders)))
    return found


def digest_table(table: pa.Table) -> str:
    sink = _Sink()
    with pa.ipc.new_stream(sink, table.schema.remove_metadata()) as writer:
        writer.write_table(table)
    return sink.hash.hexdigest()


def file_version(path: str | Path) -> tuple[int, ...] | None:
    """What changes when a file is written or replaced. None if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


class _Sink:
    closed = False

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.write = self.hash.update


class _Hasher:
    """Users' own code is hashed by what it is. Installed code is hashed by name, version and the state of its file."""

    def __init__(self, found: Captured | None = None) -> None:
        self.hash, self._found = xxhash.xxh3_128(), found
        self._open: dict[int, int] = {}  # the objects being hashed, by depth, to cut cycles
        self._code: dict[int, tuple[int, object]] = {}  # the functions, classes and modules already hashed

    def feed(self, value: Any) -> None:
        if self._found:
            self._note(self._found, value)
        if type(value) is str and len(value) > 1000:
            self.hash.update(b"%d:%b" % (len(value), value.encode(errors="surrogatepass")))
        elif type(value) in _ATOMS:
            self.hash.update(ascii(value).encode() + b"\0")
        elif type(value) in (list, tuple) and set(map(type, value)).issubset(_ATOMS):
            self.hash.update(ascii(value).encode())
        elif id(value) in self._open:
            self.feed(("cycle", self._open[id(value)]))
        elif id(value) in self._code:
            self.feed(("again", self._code[id(value)][0]))
        else:
            if isinstance(value, (type, types.FunctionType, types.ModuleType)):
                self._code[id(value)] = len(self._code), value
            self._open[id(value)] = len(self._open)
            self.hash.update(type(value).__name__.encode() + b"(")
            try:
                for part in self._parts(value):
                    self.feed(part)
            except Exception:
                if not self._found:  # A search goes on past what cannot be hashed.
                    raise
            self.hash.update(b")")
            del self._open[id(value)]

    def _note(self, found: Captured, value: Any) -> None:
        if isinstance(value, RandomGenerator):
            found.generators.append(value)
        items = value if type(value) in (list, tuple) and len(value) < 200 else [value]
        found.folders += [str(item) for item in items if isinstance(item, (str, Path)) and len(str(item)) < 1000]

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from (list(value), list(value.values()))
        elif type(value) in (set, frozenset):
            yield sorted(map(digest, value))
        elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype != object):
            yield str(value.dtype), str(value.shape), xxhash.xxh3_128_hexdigest(to_numpy(value).tobytes())
        elif isinstance(value, Dataset):
            yield from _dataset_parts(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount)
            yield getattr(value, "co_exceptiontable", b"")
        elif isinstance(value, types.FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, types.ModuleType):
            yield from _module_parts(value)
        elif isinstance(value, type):
            yield from _class_parts(value)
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
            for part in [reduced] if isinstance(reduced, str) else reduced:
                yield list(part) if isinstance(part, Iterator) else part


def _dataset_parts(dataset: Dataset) -> Iterator[object]:
    """Rows in memory are hashed themselves, since stock fingerprints miss an edit to the function that made them."""
    indices = hf_dataset.indices(dataset)
    yield dataset.features.to_dict(), indices, dataset.format["format_kwargs"].get("transform")
    for block in hf_dataset.blocks(dataset):
        if isinstance(block, str):
            yield hf_dataset.fingerprint(dataset), block, file_version(block)
        else:
            yield digest_table(block)


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    yield function.__qualname__, function.__code__
    cells = []
    for cell in () if function.__closure__ is None else function.__closure__:
        with suppress(ValueError):  # a variable that is not yet assigned
            cells.append(cell.cell_contents)
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if module is not None and _is_installed(module):
        yield module, cells, function.__defaults__  # A library's decorator or factory may hold the user's values.
        return
    names, loaded, imported = _names_in(function.__code__)
    used = [function.__globals__[name] for name in loaded if name in function.__globals__]
    for level, name in imported:
        name = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
        with suppress(ImportError):
            used.append(importlib.import_module(name))
    yield function.__defaults__, function.__kwdefaults__, cells, used, vars(function)
    # Of a user's module, the function uses what it names: `helpers.clean`, or `package.helpers.clean`.
    modules = [value for value in (*cells, *used) if isinstance(value, types.ModuleType)]
    for module in modules:
        members = [] if _is_installed(module) else [vars(module)[name] for name in names if name in vars(module)]
        modules += [value for value in members if isinstance(value, types.ModuleType) and value not in modules]
        yield members


def _names_in(code: types.CodeType) -> tuple[list[str], list[str], list[tuple[int, str]]]:
    """Every name in some code, the globals that it loads, and the (level, module) of each import."""
    names, steps = list(code.co_names), [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = []
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            imported.append((level, step.argval))
            if members is not None:
                imported += [(level, f"{step.argval}.{member}".lstrip(".")) for member in members]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _names_in(inner)
            names, loaded, imported = names + more[0], loaded + more[1], imported + more[2]
    return names, loaded, imported


def _module_parts(module: types.ModuleType) -> Iterator[object]:
    path = vars(module).get("__file__")
    yield module.__name__
    if _is_installed(module):
        version = getattr(sys.modules.get(module.__name__.partition(".")[0]), "__version__", None)
        yield str(version), _contents(path, file_version(path)) if path else None
    elif path and module.__name__ != "__main__":
        yield _contents(path, file_version(path))  # covers what `getattr` reaches


def _class_parts(cls: type) -> Iterator[object]:
    yield cls.__qualname__
    module = sys.modules.get(cls.__module__)
    if module is not None and _is_installed(module):
        yield module
    else:
        slots = (types.MemberDescriptorType, types.GetSetDescriptorType)
        yield (
            cls.__bases__,
            {n: v for n, v in vars(cls).items() if n not in _CLASS_PLUMBING and not isinstance(v, slots)},
        )


@cache
def _contents(path: str, version: tuple[int, ...] | None) -> str | None:
    return xxhash.xxh3_128_hexdigest(Path(path).read_bytes()) if version and path.endswith(".py") else None


@cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["purelib"], paths["platlib"], *site.getsitepackages(), site.getusersitepackages()}
    hosts = [os.path.dirname(str(sys.modules[name].__file__)) for name in _HOSTS]
    return tuple(os.path.join(folder, "") for folder in (*folders, *hosts))


def _is_installed(module: types.ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    top, path = module.__name__.partition(".")[0], vars(module).get("__file__")
    if not path:
        path = next(iter(vars(module).get("__path__", ())), None)
    if path is None:
        parent = sys.modules.get(top)
        return top in sys.stdlib_module_names or (parent is not None and parent is not module and _is_installed(parent))
    if path.startswith(_library_folders()) or "site-packages" in path:
        return True
    return any(top in _installed_in(folder) for folder in Path(path).parents[: module.__name__.count(".") + 2])


@cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level modules that `pip install --target` put in a folder."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines())
    return {re.split(r"[/.,]", line)[0] for line in lines}
