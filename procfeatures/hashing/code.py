"""What to hash for a function, class or module.

The user's own code is hashed by its contents. Installed code is hashed by its name, its version and its files.
"""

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
from functools import cache
from pathlib import Path

from procfeatures.hashing.files import content

# These count as libraries even when they are installed in editable mode.
_ALWAYS_LIBRARIES = ("datasets", "transformers", "procfeatures")
_SETTINGS = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
# Attributes that Python and `abc` add to a class automatically.
_AUTOMATIC_ATTRIBUTES = {
    "__dict__",
    "__weakref__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "__doc__",
    "_abc_impl",
}
_AUTOMATIC_ATTRIBUTES |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__", "__static_attributes__"}


def function_parts(function: types.FunctionType) -> Iterator[object]:
    yield function.__qualname__.encode(), function.__code__
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            cells.append(cell.cell_contents)
    if not is_user_code(function):
        # A library's decorator or factory may hold the user's values.
        yield _module_of(function), cells, function.__defaults__
        return
    names, loaded, imported = _names_in(function.__code__)
    used = [function.__globals__[name] for name in loaded if name in function.__globals__]
    for level, name in imported:
        name = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
        with suppress(ImportError):
            used.append(importlib.import_module(name))
    yield function.__defaults__, function.__kwdefaults__, cells, used, vars(function)
    # From a user's module, hash the members that the function names: `helpers.clean` or `package.helpers.clean`.
    modules = [value for value in (*cells, *used) if isinstance(value, types.ModuleType)]
    for module in modules:
        members = [] if is_installed(module) else [vars(module)[name] for name in names if name in vars(module)]
        modules += [value for value in members if isinstance(value, types.ModuleType) and value not in modules]
        yield members


def _names_in(code: types.CodeType) -> tuple[list[str], list[str], list[tuple[int, str]]]:
    """Every name in some code, the globals that it loads, and the (level, module) of each import."""
    names = list(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = []
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level = steps[at - 2].argval
            members = steps[at - 1].argval
            imported.append((level, step.argval))
            if members is not None:
                imported += [(level, f"{step.argval}.{member}".lstrip(".")) for member in members]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, inner_loaded, inner_imported = _names_in(inner)
            names += inner_names
            loaded += inner_loaded
            imported += inner_imported
    return names, loaded, imported


def module_parts(module: types.ModuleType) -> Iterator[object]:
    path = vars(module).get("__file__")
    yield module.__name__.encode()  # Names are yielded as bytes, because any string is treated as a possible path.
    if is_installed(module):
        yield _release(module.__name__.partition(".")[0])
    elif module.__name__ != "__main__":
        # Hash all of the module's plain values, because code may read one through `getattr` without naming it.
        yield {name: value for name, value in vars(module).items() if type(value) in _SETTINGS and name[:2] != "__"}
    if path and path.endswith(".py") and module.__name__ != "__main__":
        yield content(path)


@cache
def _release(name: str) -> object:
    """A package's version, or else the contents of its files."""
    package = sys.modules.get(name)
    version = getattr(package, "__version__", None)
    path = getattr(package, "__file__", None)
    if (
        version is not None
        or name in (*sys.stdlib_module_names, *_ALWAYS_LIBRARIES)
        or not hasattr(package, "__path__")
        or not path
    ):
        return str(version)
    files = sorted(file for file in Path(path).parent.rglob("*") if file.suffix != ".pyc" and file.is_file())
    return [content(str(file)) for file in files]


def class_parts(cls: type) -> Iterator[object]:
    yield cls.__qualname__.encode()
    if not is_user_code(cls):
        yield _module_of(cls)
    else:
        slots = (types.MemberDescriptorType, types.GetSetDescriptorType)
        yield (
            cls.__bases__,
            {n: v for n, v in vars(cls).items() if n not in _AUTOMATIC_ATTRIBUTES and not isinstance(v, slots)},
        )


@cache
def library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["purelib"], paths["platlib"], *site.getsitepackages(), site.getusersitepackages()}
    editable = [os.path.dirname(str(sys.modules[name].__file__)) for name in _ALWAYS_LIBRARIES]
    return tuple(os.path.join(folder, "") for folder in (*folders, *editable))


def is_user_code(value: types.FunctionType | type) -> bool:
    """Whether it is the user's own code, and not a library's."""
    module = _module_of(value)
    return module is None or not is_installed(module)


def _module_of(value: types.FunctionType | type) -> types.ModuleType | None:
    return sys.modules.get(value.__module__ if isinstance(value, type) else value.__globals__.get("__name__", ""))


def is_installed(module: types.ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    top = module.__name__.partition(".")[0]
    path = vars(module).get("__file__")
    if not path:
        path = next(iter(vars(module).get("__path__", ())), None)
    if path is None:
        parent = sys.modules.get(top)
        return top in sys.stdlib_module_names or (parent is not None and parent is not module and is_installed(parent))
    if path.startswith(library_folders()) or "site-packages" in path:
        return True
    return any(top in _installed_in(folder) for folder in Path(path).parents[: module.__name__.count(".") + 2])


@cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level modules that `pip install --target` put in a folder."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines())
    return {re.split(r"[/.,]", line)[0] for line in lines}
