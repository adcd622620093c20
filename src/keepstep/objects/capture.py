"""Turning a graph of plain objects into data that a checkpoint can hold.

An object becomes a dict of its attributes, with the name of its class under ``TYPE``. Other values
of ``TYPE`` stand for references, random number generators, and long sequences stored by column.
``objects.revive`` turns the data back into objects.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from keepstep._gc import collector_paused
from keepstep.errors import UnstorableError
from keepstep.format.scalars import FACTORIES
from keepstep.objects.kinds import MAX_BYTES, SCALARS, Kinds

TYPE = "__type__"
"""Its values are stored in checkpoints, as are the other keys of the dicts that have it."""
_SMALL = 64
"""A container with more members is stored by column."""
_MOST_ORIGINS = 4096
"""A container with more members is data, and they are never restored in place."""
_LARGEST_STACKED = 1 << 20
SEQUENCES = (list, tuple, deque, set, frozenset)


class TooLargeError(UnstorableError):
    """A value is over the limit that it was captured with."""


class Origins:
    """The objects that the script has made itself, by the path at which each was first seen.

    A value that is still at its path has been changed in place, and is restored in place. Any other
    has replaced what was there, which may be a constant that the script uses again, so it is
    restored as a new object.
    """

    def __init__(self, kinds: Kinds, elsewhere: Mapping[str, Any]) -> None:
        """``elsewhere`` has the objects that are saved under names of their own."""
        self.kinds = kinds
        self.elsewhere = elsewhere
        self.replaced: set[str] = set()
        """The paths whose values an earlier launch had replaced."""
        self._at: dict[str, Callable[[], Any]] = {}
        self._paths: dict[int, str] = {}

    @cached_property
    def _names(self) -> dict[int, str]:
        return {id(value): name for name, value in self.elsewhere.items()}

    def name_elsewhere(self, value: Any) -> str | None:
        return self._names.get(id(value))

    def note(self, value: Any, path: str) -> None:
        if path in self.replaced:
            return
        is_array = self.kinds.is_array(value)  # It may be large, and be replaced in the first step.
        self._at[path] = weakref.ref(value) if is_array else lambda: value
        if not is_array and self.path_of(value) is None:
            self._paths[id(value)] = path

    def release(self, path: str) -> None:
        """Let go of a container that training has replaced, as it may hold much memory."""
        if isinstance(self.at(path), dict | list | deque):
            del self._at[path]

    def note_all(self, value: Any, path: str) -> None:
        for each_path, each in walk(self, value, path):
            self.note(each, each_path)

    def at(self, path: str) -> Any:
        return self._at[path]() if path in self._at else None

    def is_at(self, value: Any, path: str) -> bool:
        return self.at(path) is value and path not in self.replaced

    def path_of(self, value: Any) -> str | None:
        path = self._paths.get(id(value))
        return path if path is not None and self.at(path) is value else None


def walk(origins: Origins, root: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield ``root`` and what can change below it, without entering what is saved elsewhere."""
    kinds, seen, queue = origins.kinds, set(), deque([(path, root)])
    while queue:
        path, value = queue.popleft()
        if kinds.is_atom(value) or origins.name_elsewhere(value) is not None:
            continue
        yield path, value
        is_whole = kinds.is_code(value) or kinds.is_array(value) or kinds.is_rng(value)
        if is_whole or id(value) in seen or kinds.is_separate(value):
            continue
        seen.add(id(value))
        if not isinstance(value, (dict, *SEQUENCES)):
            found = kinds.attributes(value) or {}
            queue.extend((f"{path}.{name}", member) for name, member in found.items())
        elif len(value) <= _MOST_ORIGINS:
            queue.extend((f"{path}[{key!r}]", member) for key, member in items_of(value))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's members with their keys, or with numbers for keys that are objects."""
    if not isinstance(container, dict):
        return enumerate(container)
    pairs = enumerate(container.items())
    return ((key if type(key) in SCALARS else number, item) for number, (key, item) in pairs)


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@collector_paused()
def capture(origins: Origins, value: Any, path: str, most_values: int | None = None) -> Any:
    """Return ``value`` as plain data, whose arrays still point at the live ones.

    With ``most_values``, it is one attribute of an object whose other parts are watched too. It is
    then limited in size, and an object that the script has made itself is only referred to.
    """
    try:
        return _Capture(origins, most_values).of(value, path)
    except RecursionError:
        raise UnstorableError(f"{path} cannot be stored: it is nested too deeply") from None


class _Capture:
    def __init__(self, origins: Origins, most_values: int | None) -> None:
        self._origins, self._kinds = origins, origins.kinds
        self._is_attribute = most_values is not None
        self._values_left = most_values or math.inf
        self._bytes_left = MAX_BYTES if self._is_attribute else math.inf
        self._seen: dict[int, tuple[str, Any]] = {}

    def of(self, value: Any, path: str) -> Any:
        kinds, origins = self._kinds, self._origins
        if kinds.is_atom(value):
            return value
        if (name := origins.name_elsewhere(value)) is not None:
            return {TYPE: "elsewhere", "name": name}
        if isinstance(value, Enum):
            return {TYPE: "enum", "class": class_name(type(value)), "value": value.value}
        if isinstance(value, tuple | frozenset):
            return self._content(value, path)
        if id(value) in self._seen:
            return {TYPE: "same", "as": self._seen[id(value)][0]}
        is_code = kinds.is_code(value) or kinds.is_separate(value)
        is_watched = self._is_attribute and not isinstance(value, (dict, *SEQUENCES))
        at = origins.path_of(value)
        if (is_code or is_watched) and not kinds.is_rng(value) and at is not None:
            return {TYPE: "origin", "at": at}
        if kinds.is_code(value):
            if self._is_attribute:
                raise _refuse(path, value)
            return {TYPE: "code", "name": getattr(value, "__qualname__", type(value).__name__)}
        self._seen[id(value)] = path, value
        content = self._content(value, path)
        if origins.is_at(value, path):
            return content
        origins.release(path)
        return {TYPE: "new", "value": content}

    def _content(self, value: Any, path: str) -> Any:
        kinds = self._kinds
        if kinds.is_array(value):
            self._spend(path, 0, value.nbytes)
            return kinds.detached(value)
        if kinds.is_rng(value):
            algorithm, state = kinds.rng_state(value)
            return {TYPE: "rng", "algorithm": algorithm, "state": state}
        if type(value) is bytearray:
            self._spend(path, 0, len(value))
            return value
        if type(value) is np.ndarray:
            self._spend(path, value.size, 0)
            items = self._sequence(list(value.flat), path)
            return {TYPE: "array of objects", "shape": value.shape, "items": items}
        if isinstance(value, (dict, *SEQUENCES)):
            self._spend(path, len(value), 0)
            return self._container(value, path)
        if (found := kinds.attributes(value)) is None:
            raise _refuse(path, value)
        self._spend(path, len(found), 0)
        members = {name: self.of(member, f"{path}.{name}") for name, member in found.items()}
        return {TYPE: class_name(type(value)), **members}

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if isinstance(value, dict):
            items = self._mapping(value, path)
        elif isinstance(value, set | frozenset):  # Sorted, as their order differs by process.
            items = self._sequence(sorted(value, key=repr), path)
        else:
            items = self._sequence(list(value), path)
        if kind in (dict, list):
            return items
        node = {TYPE: "container", "class": class_name(kind), "items": items}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            node["fields"] = list(value._fields)
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            factory = value.default_factory
            name = next((n for n, known in FACTORIES.items() if known is factory), None)
            node["factory"] = name or self.of(factory, f"{path}.default_factory")
        if getattr(value, "__dict__", value) is not value:
            members = vars(value).items()
            node["attributes"] = {name: self.of(x, f"{path}.{name}") for name, x in members}
        return node

    def _mapping(self, value: dict[Any, Any], path: str) -> Any:
        has_plain_keys = TYPE not in value and set(map(type, value)) <= SCALARS
        first = next(iter(value.items()), (None, None))
        if has_plain_keys and (len(value) <= _SMALL or self._stays(first[1], path, first[0])):
            return {key: self.of(item, f"{path}[{key!r}]") for key, item in value.items()}
        is_by_identity = _hash_of(type(first[0])) is _hash_of(object) and first[0] is not None
        if is_by_identity or self._kinds.is_array(first[0]):
            raise UnstorableError(f"{path} cannot be stored: its keys are told apart by identity")
        keys = self._columns(list(value), f"{path}.keys()")
        return {TYPE: "pairs", "keys": keys, "values": self._columns(list(value.values()), path)}

    def _sequence(self, items: list[Any], path: str) -> Any:
        if len(items) <= _SMALL or self._stays(items[0], path, 0):
            return [self.of(item, f"{path}[{index}]") for index, item in enumerate(items)]
        return self._columns(items, path)

    def _stays(self, member: Any, path: str, key: Any) -> bool:
        """Return whether a container's first member shows that each must keep its identity."""
        is_tensor = self._kinds.is_array(member)
        if is_tensor and self._kinds.form(member) is None:
            return True
        is_own = self._origins.is_at(member, f"{path}[{key!r}]") and member is not None
        return is_own and not isinstance(member, tuple)

    def _columns(self, items: list[Any], path: str, depth: int = 0) -> Any:
        """Store many values as a few arrays: a leaf for each would swell the manifest."""
        if set(map(type, items)) <= SCALARS:
            return items
        numbers: dict[Hashable, int] = {}
        order = [numbers.setdefault(self._group_of(item, depth), len(numbers)) for item in items]
        groups: list[list[Any]] = [[] for _ in numbers]
        for number, item in zip(order, items, strict=True):
            groups[number].append(item)
        stored = [
            self._group(key, groups[number], f"{path}[group {number}]", depth)
            for key, number in numbers.items()
        ]
        return {TYPE: "columns", "groups": stored, "order": order if len(groups) > 1 else None}

    def _group_of(self, item: Any, depth: int) -> tuple[Any, ...]:
        kinds, kind = self._kinds, type(item)
        if kind in SCALARS:
            return "scalars", kind
        if isinstance(item, np.number | np.bool_):
            return "numbers", kind
        if kinds.is_array(item):
            form = kinds.form(item) if item.nbytes <= _LARGEST_STACKED else None
            return ("each",) if form is None else ("stack", kind, form)
        is_record = kind in (tuple, list) or hasattr(kind, "_fields")
        if is_record and 0 < len(item) <= _SMALL and depth < 4:
            return "rows", kind, tuple(range(len(item)))
        if kind is dict and 0 < len(item) <= _SMALL and depth < 4 and TYPE not in item:
            return ("rows", kind, tuple(item)) if set(map(type, item)) <= SCALARS else ("each",)
        if not depth and dataclasses.is_dataclass(kind) and (found := kinds.attributes(item)):
            return "rows", kind, tuple(found)
        return ("each",)

    def _group(self, key: Any, items: list[Any], path: str, depth: int) -> Any:
        how, *details = key
        if how == "scalars":
            return items
        if how == "numbers":
            return {TYPE: "numbers", "array": np.array(items)}
        if how == "stack":
            self._spend(path, 0, len(items) * items[0].nbytes)
            return {TYPE: "stack", "array": self._kinds.stack(items)}
        if how == "each":
            return [self.of(item, f"{path}[{index}]") for index, item in enumerate(items)]
        kind, keys = details
        self._spend(path, len(items) * len(keys), 0)
        getter = attrgetter if dataclasses.is_dataclass(kind) else itemgetter
        columns = [
            self._columns(list(map(getter(key), items)), f"{path}[{key!r}]", depth + 1)
            for key in keys
        ]
        names = list(getattr(kind, "_fields", keys))
        return {TYPE: "rows", "class": class_name(kind), "fields": names, "columns": columns}

    def _spend(self, path: str, values: int, size: int) -> None:
        self._values_left -= values
        self._bytes_left -= size
        if self._values_left < 0 or self._bytes_left < 0:
            raise TooLargeError(f"{path} is too large")


def _hash_of(kind: type) -> object:
    return kind.__hash__


def _refuse(path: str, value: Any) -> UnstorableError:
    kind = type(value)
    return UnstorableError(
        f"{path} cannot be stored: it is of type {kind.__module__}.{kind.__qualname__}, whose "
        "state Python cannot read and set. Keep it outside the object, or give the object "
        "state_dict and load_state_dict methods that leave it out"
    )
