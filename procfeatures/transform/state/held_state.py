"""`HeldState`: watches the variables and containers that a user's function holds, and reads and sets them."""

from __future__ import annotations

import copy
import dis
import inspect
import operator
import re
import types
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile

from procfeatures.compat.memos import Memo, results_of
from procfeatures.hashing import code
from procfeatures.transform.state.listing import Listing, has_grown


@dataclass
class _Global:
    """A global variable that a function assigns to. Other code may change the module's other variables at any time."""

    variables: dict[str, object]
    name: str


Container = dict | list | set | deque
#: A mutable container of state. An object's variables are a dict, and a closure's variable is a cell.
#: Of a function under a bounded `lru_cache`, only the number of results can be watched.
Holder = Container | types.CellType | _Global | Memo | Listing
#: A holder's size, and its items unless there are too many.
Snapshot = tuple[int, list]
#: The items of some holders, by the holder's index. Those of a dict are its keys, followed by its values.
Contents = dict[int, list]
#: A holder's index, and the key if it is a dict.
Variable = tuple[int, object]
#: Places among a holder's items, and whether each was given a longer collection.
Places = tuple[tuple[int, bool], ...]

# These limits bound the cost of the check after every batch. For a container with more than `_MOST_ITEMS` items, only
# the length is watched.
_MOST_HOLDERS = 500
_MOST_ITEMS = 500
_MOST_VISITS = 20_000
_PYTHONS_OWN = re.compile(r"__\w+__|_abc_impl")


class HeldState:
    """Watches the mutable containers that can be reached from `roots`, except those in `unwatched`."""

    def __init__(self, roots: Iterable[object], unwatched: Iterable[object]) -> None:
        left_out = set(map(id, unwatched))
        held = list(reachable(roots))
        objects = (value for value in held if _is_an_object(value) or isinstance(value, types.FunctionType))
        self._attributes = {id(vars(value)) for value in objects if hasattr(value, "__dict__")}
        holders = islice(_holders_among(held), _MOST_HOLDERS)
        self.holders = [holder for holder in holders if id(holder) not in left_out]
        self._glance = _Glance(self.holders)
        self._latest = list(map(_snapshot, self.holders))

    def changes(self) -> dict[int, Snapshot]:
        """For each holder that has changed since the previous call: what it was then."""
        if not self._glance.sees_a_change():
            return {}
        before = self._latest
        self._latest = list(map(_snapshot, self.holders))
        pairs = enumerate(zip(before, self._latest, strict=True))
        return {number: old for number, (old, new) in pairs if old[0] != new[0] or not are_same(old[1], new[1])}

    def replaced_places(self, number: int, before: Snapshot) -> Places:
        """Where a holder that has kept its size has other items than `before`, as of the last call of `changes`."""
        size, items = self._latest[number]
        if size != before[0]:
            return ()
        pairs = enumerate(zip(before[1], items, strict=False))
        return tuple((at, has_grown(old, new)) for at, (old, new) in pairs if old is not new)

    def has_lost_items(self, number: int, before: Snapshot) -> bool:
        """Whether a container lacks an item, or a dict a key, that it had `before`. A large one shows only its size."""
        size, items = self._latest[number]
        if not isinstance(self.holders[number], Container) or size > _MOST_ITEMS:
            return size < before[0]
        old, _ = self.keys_and_values(number, before[1])
        return size < before[0] or not set(map(id, old)) <= set(map(id, items))

    def identity(self, number: int) -> Hashable:
        """A value that stands for the holder in any `HeldState`, as long as the holder exists."""
        holder = self.holders[number]
        return (id(holder.variables), holder.name) if isinstance(holder, _Global) else id(holder)

    def has_attributes(self, number: int) -> bool:
        """Whether the holder is the dict of an object's attributes."""
        return id(self.holders[number]) in self._attributes

    def extended(self, listings: Iterable[Listing]) -> HeldState:
        """A copy for a trial, with these as its last holders. It cannot tell `changes`."""
        copied = copy.copy(self)
        copied.holders = [*self.holders, *listings]
        return copied

    def distinct(self, numbers: Iterable[int]) -> list[int]:
        """The first of these holders for each collection. A listing may show one that is a holder itself."""
        first: dict[int, int] = {}
        for number in numbers:
            holder = self.holders[number]
            first.setdefault(id(holder.get() if isinstance(holder, Listing) else holder), number)
        return list(first.values())

    def size(self, number: int) -> int:
        """A holder's size, as of the last call of `changes`."""
        return self._latest[number][0]

    def contents(self, numbers: Iterable[int]) -> Contents:
        return {number: _items(self.holders[number]) for number in numbers}

    def put(self, contents: Mapping[int, list]) -> None:
        for number, items in contents.items():
            if not are_same(_items(self.holders[number]), items):
                _fill(self.holders[number], items)

    def keys_and_values(self, number: int, items: list) -> tuple[list, list]:
        """Split a holder's items. Those of a list or a set all count as keys."""
        return _halves(items) if isinstance(self.holders[number], dict) else (items, [])

    def keys(self, number: int) -> list:
        return self.keys_and_values(number, _items(self.holders[number]))[0]

    def added_keys(self, changes: Mapping[int, Snapshot]) -> dict[int, list]:
        """For each container that has grown since `changes`: its new keys. Those of a large set are not known."""
        added = {}
        for number, (size, items) in changes.items():
            holder = self.holders[number]
            if isinstance(holder, (dict, list, deque)):
                added[number] = list(islice(holder, size, None))
            elif isinstance(holder, set) and size <= _MOST_ITEMS:
                added[number] = list(holder.difference(items))
        return {number: keys for number, keys in added.items() if keys}

    def keeps_its_keys(self, number: int, before: list) -> bool:
        """Whether a dict has dropped no key since it had these items. A cache may give a key another's place later."""
        if not isinstance(self.holders[number], dict):
            return True
        keys, values = _halves(before)
        present, present_values = _halves(_items(self.holders[number]))
        old = list(map(id, values))
        new = list(map(id, present_values[: len(values)]))
        have_swapped_places = old != new and sorted(old) == sorted(new)
        return are_same(keys, present[: len(keys)]) and not have_swapped_places

    def replaced(self, before: Mapping[int, list]) -> dict[Variable, tuple[object, object]]:
        """The old and the new value of each variable that has changed since its holder had these items."""
        old = self._variables({number: items for number, items in before.items() if self.keeps_its_keys(number, items)})
        return {name: (old[name], new) for name, new in self.values(old).items() if new is not old[name]}

    def replaced_since(self, changes: Mapping[int, Snapshot]) -> dict[Variable, tuple[object, object]]:
        return self.replaced({number: items for number, (_, items) in changes.items() if items})

    def assigned_since(self, changes: Mapping[int, Snapshot]) -> dict[Variable, tuple[object, object]]:
        """Like `replaced_since`, but with the attributes that objects have gained. Their old value counts as 0."""
        added = self.added_keys({number: before for number, before in changes.items() if self.has_attributes(number)})
        values = self.values([(number, key) for number, keys in added.items() for key in keys])
        return {name: (0, value) for name, value in values.items()} | self.replaced_since(changes)

    def values(self, names: Collection[Variable]) -> dict[Variable, object]:
        """The present values of those variables that still exist."""
        present = self._variables(self.contents({number for number, _ in names}))
        return {name: present[name] for name in names if name in present}

    def assign(self, values: Mapping[Variable, object]) -> None:
        for (number, key), value in values.items():
            holder = self.holders[number]
            if isinstance(holder, dict):
                holder[key] = value
            else:
                _fill(holder, [value])

    def _variables(self, contents: Mapping[int, list]) -> dict[Variable, object]:
        """The values of the variables among `contents`. Each key of a dict counts as a variable."""
        found: dict[Variable, object] = {}
        for number, items in contents.items():
            if isinstance(self.holders[number], dict):
                found |= {(number, key): value for key, value in zip(*_halves(items), strict=True)}
            elif isinstance(self.holders[number], (types.CellType, _Global)) and items:
                found[number, None] = items[0]
        return found


class _Glance:
    """Tells whether any holder has changed, in one pass over them all. That is much quicker than their snapshots."""

    def __init__(self, holders: list[Holder]) -> None:
        self._containers = [holder for holder in holders if isinstance(holder, Container)]
        self._others = [holder for holder in holders if not isinstance(holder, Container)]
        self._sizes: list[int] = []
        #: Live views of the containers whose items are watched.
        self._views: list[Iterable[object]] = []
        self._items: list[object] = []
        self.sees_a_change()

    def sees_a_change(self) -> bool:
        sizes = list(map(len, self._containers))
        if sizes != self._sizes[: len(sizes)]:
            small = [each for each in self._containers if len(each) <= _MOST_ITEMS]
            self._views = [*small, *(each.values() for each in small if isinstance(each, dict))]
        items = list(chain.from_iterable(self._views))
        for size, own in map(_snapshot, self._others):
            sizes.append(size)
            items += own
        has_changed = sizes != self._sizes or not are_same(items, self._items)
        self._sizes = sizes
        self._items = items
        return has_changed


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """The objects that can be reached from `roots`, breadth first, apart from strings and numbers."""
    waiting = deque(roots)
    seen: dict[int, object] = {}  # Keeping the objects alive stops their ids from being reused.
    while waiting and len(seen) < _MOST_VISITS:
        value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += (part for part in _parts(value) or () if not isinstance(part, (str, int, float, bytes)))


def _holders_among(values: Iterable[object]) -> Iterator[Holder]:
    for value in values:
        if isinstance(value, Memo):
            if isinstance(value.__wrapped__, types.FunctionType) and code.is_user_code(value.__wrapped__):
                results = results_of(value)
                yield value if results is None else results
        elif isinstance(value, Holder):
            yield value
        elif isinstance(value, types.FunctionType) and code.is_user_code(value):
            yield from _assigned_globals(value)
        elif isinstance(value, types.ModuleType) and not code.is_installed(value):
            yield vars(value)


def _assigned_globals(function: types.FunctionType) -> Iterator[Holder]:
    waiting = [function.__code__]
    for body in waiting:
        if "globals" in body.co_names:
            yield function.__globals__
        names = dict.fromkeys(step.argval for step in dis.get_instructions(body) if step.opname == "STORE_GLOBAL")
        yield from (_Global(function.__globals__, name) for name in names)
        waiting += [inner for inner in body.co_consts if isinstance(inner, types.CodeType)]


def is_looked_into(value: object) -> bool:
    return isinstance(value, Holder) or _parts(value) is not None


def _parts(value: object) -> Iterable[object] | None:
    """What a value holds. None for a library's object, such as a logger or a session."""
    if isinstance(value, (dict, types.MappingProxyType)):
        return list(islice(value.values(), _MOST_ITEMS))
    if isinstance(value, (list, tuple, deque)):
        return list(islice(value, _MOST_ITEMS))
    if isinstance(value, types.FunctionType):
        return [value.__closure__, *code.function_parts(value)]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (staticmethod, classmethod)) or hasattr(type(value), "cache_clear"):
        return [value.__wrapped__]  # type: ignore[attr-defined]
    if isinstance(value, type):
        if not code.is_user_code(value):
            return []
        # Python's own notes on a class, such as the fields of a dataclass, are no state.
        members = [each for name, each in vars(value).items() if callable(each) or not _PYTHONS_OWN.fullmatch(name)]
        return [*members, value.__bases__]
    if _is_an_object(value):
        slots = [each for cls in type(value).__mro__ for each in vars(cls).values() if inspect.ismemberdescriptor(each)]
        return [getattr(value, "__dict__", None), type(value), *(getattr(value, each.__name__, None) for each in slots)]
    return None


def _is_an_object(value: object) -> bool:
    """Whether the function's state may be in this value's attributes."""
    return isinstance(value, (types.SimpleNamespace, Namespace, UserDict, UserList)) or code.is_user_code(type(value))


def _snapshot(holder: Holder) -> Snapshot:
    if isinstance(holder, Memo):
        return holder.cache_info().currsize, []
    size = 1 if isinstance(holder, (types.CellType, _Global)) else len(holder)
    return size, _items(holder) if size <= _MOST_ITEMS else []


def _items(holder: Holder) -> list:
    if isinstance(holder, dict):
        return list(chain(holder.keys(), holder.values()))  # In one step, so that no other thread adds a key halfway.
    if isinstance(holder, Memo):
        return []
    if isinstance(holder, Listing):
        return holder.entries()
    if isinstance(holder, _Global):
        return [holder.variables[holder.name]] if holder.name in holder.variables else []
    if not isinstance(holder, types.CellType):
        return list(holder)
    with suppress(ValueError):  # The variable is not assigned yet.
        return [holder.cell_contents]
    return []


def _halves(items: list) -> tuple[list, list]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _fill(holder: Holder, items: list) -> None:
    """The inverse of `_items`."""
    if isinstance(holder, dict):
        keys, values = _halves(items)
        # Keys that are in their place stay, since another thread may be reading them, as among a module's variables.
        in_place = sum(takewhile(bool, map(operator.is_, holder, keys)))
        # A subclass's own methods may write or remove files.
        base: type[dict] = OrderedDict if isinstance(holder, OrderedDict) else dict
        for key in list(holder)[in_place:]:
            base.__delitem__(holder, key)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(holder, key, value)
    elif isinstance(holder, set):
        holder.clear()
        holder.update(items)
    elif isinstance(holder, (list, deque)):
        holder.clear()
        holder.extend(items)
    elif isinstance(holder, Listing):
        holder.fill(items)
    elif not items or isinstance(holder, Memo):
        return  # The variable was not assigned yet, or the results cannot be put back.
    elif isinstance(holder, _Global):
        holder.variables[holder.name] = items[0]
    else:
        holder.cell_contents = items[0]


def are_same(first: list, second: list) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
