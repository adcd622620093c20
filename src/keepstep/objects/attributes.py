"""Finding and saving what training changes in an object's attributes, outside its ``state_dict``.

Each attribute gets a cheap signature when training begins, and again at each save. Only those whose
signature has ever changed are stored. So a dataset's contents are not copied, and a setting that
the script now gives otherwise takes effect.
"""

from __future__ import annotations

import copy
import site
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from operator import is_
from types import SimpleNamespace
from typing import Any

from keepstep._gc import collector_paused
from keepstep.errors import KeepstepError, UnstorableError
from keepstep.format.decode import MALFORMED
from keepstep.objects.capture import SEQUENCES, TYPE, Origins, TooLargeError, capture, items_of
from keepstep.objects.kinds import MAX_BYTES
from keepstep.objects.revive import revive

MAX_VALUES = 100_000
"""An attribute with more members is only sampled for changes, and is never saved."""
_STRUCTURE = 256
"""In a container with more members, only their replacement is noticed, and no change in one."""
_DEPTH = 8
"""Of objects inside objects. Submodules do not count."""
_MARKED_BYTES = 1 << 16
"""A larger array is not copied at each epoch's start."""
CURE = (
    "Unless it is only a cache or a handle, put it in the object's state_dict, or give it a name "
    "of its own in state"
)
_ABSENT = {TYPE: "absent"}
_STANDARD_LIBRARY = sys.stdlib_module_names - {"__main__"}
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())

Saved = dict[str, dict[str, Any]]
"""Captured values, by the path of the object and the name of the attribute."""


class _Same:
    """Compares equal to another that holds the very same objects."""

    def __init__(self, members: Iterable[Any]) -> None:
        self._members = list(members)

    def __eq__(self, other: object) -> bool:
        theirs = other._members if isinstance(other, _Same) else None
        is_like = theirs is not None and len(theirs) == len(self._members)
        return is_like and all(map(is_, self._members, theirs or ()))


@dataclass(slots=True, eq=False)
class _Holder:
    """One object, and what is known of its attributes."""

    owner: Any
    signatures: dict[str, Any] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    quiet: dict[str, Any] | None = None
    """A copy of its ``__dict__``, if none of its attributes can change without being replaced."""
    parts: list[tuple[str, Any]] = field(default_factory=list)
    """The watched objects in its attributes, by path."""


class Attributes:
    """Watches the attributes of one object, and of the objects inside it."""

    def __init__(
        self,
        name: str,
        root: Any,
        origins: Origins,
        is_saved: Callable[[Any], bool] = lambda array: False,
        ignored: Collection[str] = (),
    ) -> None:
        """``is_saved`` tells the arrays in a state dict. ``ignored`` are names in ``root``."""
        self.lost: dict[str, str] = {}
        """By path, why an attribute that has changed is not saved."""
        self._name, self._root, self._ignored = name, root, ignored
        self._origins, self._kinds, self._is_saved = origins, origins.kinds, is_saved
        self._holders: dict[str, _Holder] = {}
        self.begin()

    @collector_paused()
    def begin(self) -> None:
        """Take the attributes as they are now for the script's own, unless known to change."""
        earlier, self._holders = self._holders, {}
        queue, seen = deque([("", self._root, 0)]), {id(self._root)}
        while queue:
            path, owner, depth = queue.popleft()
            holder = earlier.get(path)
            if holder is None or holder.owner is not owner or not self._is_quiet(holder):
                holder = self._new_holder(path, owner, holder.changed if holder else set())
            self._holders[path] = holder
            inside = [(f"{path}.{n}", x, depth) for n, x in self._kinds.children(owner).items()]
            if holder.parts and depth < _DEPTH:
                inside += ((at, part, depth + 1) for at, part in holder.parts)
            for each in inside:
                if id(each[1]) not in seen:
                    seen.add(id(each[1]))
                    queue.append(each)

    @collector_paused()
    def export(self) -> Saved:
        """Return the attributes that have changed. Any that cannot be stored go into ``lost``."""
        saved: Saved = {}
        for path, holder in self._holders.items():
            if self._is_quiet(holder):
                continue
            found = self._look(holder)
            values = {}
            for name in sorted(holder.changed - holder.ignored):
                try:
                    values[name] = self._capture(found, name, f"{path}.{name}")
                except UnstorableError as error:
                    self._give_up(holder, name, f"{path}.{name}", error)
            if values := {k: v for k, v in values.items() if k not in holder.ignored}:
                saved[path] = values
        return saved

    @collector_paused()
    def restore(self, saved: Saved) -> None:
        """Set the attributes to ``saved``, and undo changes to any other plain values."""
        for path, holder in reversed(self._holders.items()):
            values = saved.get(path, {})
            if not values and self._is_quiet(holder):
                continue
            found = self._look(holder)
            for name in holder.changed - values.keys() - holder.ignored:
                # A file or a progress bar that the script has just opened again must stay.
                before = holder.signatures.get(name)
                if isinstance(before, _Atom) and self._kinds.is_atom(found.get(name)):
                    self._kinds.set_attribute(holder.owner, name, before.value)
            self._put(holder, path, found, values)

    def small_values(self, changed: bool) -> Saved:
        """Return a copy of the small attributes that have ``changed``, or else of the others.

        Of the others it has only containers and arrays, as ``first_value`` knows the rest.
        """
        saved: Saved = {}
        for path, holder in self._holders.items():
            found = {} if self._is_quiet(holder) else self._look(holder)
            for name, value in found.items():
                if name in holder.ignored or (name in holder.changed) != changed:
                    continue
                if changed or self._can_change(value):
                    with suppress(UnstorableError):
                        data = capture(self._origins, value, f"{path}.{name}", _STRUCTURE)
                        data = self._small_copy(data)
                        saved.setdefault(path, {})[name] = data
        return saved

    def changes(self) -> set[tuple[str, str]]:
        """Return the path and the name of each attribute that is known to have changed."""
        found = ((path, each) for path, each in self._holders.items() if each.changed)
        return {(path, name) for path, each in found for name in each.changed - each.ignored}

    def first_value(self, path: str, name: str) -> dict[str, Any]:
        """Return an attribute by its name, if it was plain or absent when training began."""
        signature = self._holders[path].signatures.get(name, _Atom(_ABSENT))
        return {name: signature.value} if isinstance(signature, _Atom) else {}

    def put_back(self, saved: Saved) -> None:
        """Set the attributes in ``saved`` to copies of those values, and leave all others."""
        for path, values in saved.items():
            if (holder := self._holders.get(path)) is not None:
                found = self._kinds.watched_attributes(holder.owner)
                self._put(holder, path, found, self._small_copy(values))

    def _put(self, holder: _Holder, path: str, found: dict[str, Any], new: dict[str, Any]) -> None:
        for name, data in new.items():
            holder.changed.add(name)
            holder.quiet = None
            if type(data) is dict and data.get(TYPE) == _ABSENT[TYPE]:
                self._kinds.delete_attribute(holder.owner, name)
                continue
            try:
                value = revive(self._origins, found.get(name), data, f"{path}.{name}")
            except (KeepstepError, *MALFORMED) as error:
                self.lost[f"{self._name}{path}.{name}"] = f"cannot be restored: {error}"
            else:
                self._kinds.set_attribute(holder.owner, name, value)

    def _small_copy(self, data: Any) -> Any:
        """Copy captured data, whose arrays point at the live ones."""
        if type(data) is dict:
            return {key: self._small_copy(value) for key, value in data.items()}
        if type(data) is list:
            return list(map(self._small_copy, data))
        if not self._kinds.is_array(data):
            return copy.copy(data)
        if data.nbytes > _MARKED_BYTES or self._kinds.form(data) is None:
            raise TooLargeError("the array is too large to copy")
        return self._kinds.unstack(self._kinds.stack([data]))[0]

    def _new_holder(self, path: str, owner: Any, changed: set[str]) -> _Holder:
        holder = _Holder(owner, changed=changed)
        holder.ignored.update(self._ignored if owner is self._root else ())
        found = self._kinds.watched_attributes(owner)
        for name, value in found.items():
            holder.parts += self._note(holder, name, value, f"{path}.{name}")
        self._rest(holder, found)
        return holder

    def _note(self, holder: _Holder, name: str, value: Any, path: str) -> list[tuple[str, Any]]:
        """Take an attribute's signature, and return the objects in it that are to be watched."""
        if self._kinds.is_atom(value):
            holder.signatures[name] = _Atom(value)
            return []
        if self._is_in_state_dict(value):
            holder.ignored.add(name)
        if name not in holder.ignored:
            holder.signatures[name] = self._signature(value)
        parts = []
        for at, part in _members(value, path, depth=3):
            is_data = isinstance(part, (dict, *SEQUENCES)) or self._kinds.is_array(part)
            if not (self._kinds.is_atom(part) or (is_data and name in holder.ignored)):
                self._origins.note(part, at)
                parts += [(at, part)] * self._is_watched(part, holder.owner)
        return parts

    def _rest(self, holder: _Holder, found: dict[str, Any]) -> None:
        """Let saves pass over an object with one comparison, if that can tell any change."""
        can_change = any(self._can_change(x) for n, x in found.items() if n not in holder.ignored)
        is_quiet = not (can_change or holder.changed or holder.ignored)
        holder.quiet = None
        if is_quiet and hasattr(holder.owner, "__dict__"):
            holder.quiet = dict(vars(holder.owner))

    def _is_quiet(self, holder: _Holder) -> bool:
        quiet = holder.quiet
        if quiet is None or not self._kinds.has_only_attributes(holder.owner):
            return False
        now = holder.owner.__dict__
        try:  # It compares by identity first, so this takes a few nanoseconds an attribute.
            if now == quiet:
                return True
            quiet.update((name, now[name]) for name in self._kinds.ignored_flags if name in now)
            return bool(now == quiet)
        except Exception:  # A value has been replaced by one with an == of its own, as arrays have.
            return False

    def _look(self, holder: _Holder) -> dict[str, Any]:
        """Update which of an object's attributes have changed, and return them all."""
        found = self._kinds.watched_attributes(holder.owner)
        for name in (found.keys() | holder.signatures.keys()) - holder.changed - holder.ignored:
            is_in_both = name in found and name in holder.signatures
            if is_in_both and self._signature(found[name]) == holder.signatures[name]:
                continue
            is_saved = name in found and self._is_in_state_dict(found[name])
            (holder.ignored if is_saved else holder.changed).add(name)
        self._rest(holder, found)
        return found

    def _capture(self, found: dict[str, Any], name: str, path: str) -> Any:
        return capture(self._origins, found[name], path, MAX_VALUES) if name in found else _ABSENT

    def _give_up(self, holder: _Holder, name: str, path: str, error: UnstorableError) -> None:
        holder.ignored.add(name)
        is_large = isinstance(error, TooLargeError)
        if holder.signatures.get(name, _Atom(None)) == _Atom(None) and not is_large:
            # A file that is opened on first use must not be restored as "already open".
            flags = (n for n in holder.changed if holder.signatures.get(n) == _Atom(False))
            holder.ignored.update(flags)
        method = getattr(getattr(type(holder.owner), "state_dict", None), "__code__", None)
        if name not in getattr(method, "co_names", ()):  # Otherwise a copy of it is in there.
            self.lost[self._name + path] = "too large" if is_large else "cannot be stored"

    def _signature(self, value: Any, depth: int = 3) -> Any:
        kinds = self._kinds
        if kinds.is_atom(value):
            return _Atom(value)
        if kinds.is_array(value):
            return kinds.checksum(value)
        if kinds.is_rng(value):
            return kinds.rng_state(value)
        if not isinstance(value, (dict, *SEQUENCES)):
            return _Same([value])
        keys, members = (value, value.values()) if isinstance(value, dict) else ((), value)
        if len(value) > MAX_VALUES:
            if isinstance(value, list | tuple):
                return len(value), _Same(value[:: len(value) // _STRUCTURE])
            return len(value), _Same(islice(members, 16))
        if len(value) > _STRUCTURE or not depth:
            return _Same(keys), _Same(members)
        return list(keys), [self._signature(member, depth - 1) for member in members]

    def _can_change(self, value: Any) -> bool:
        if type(value) is tuple:
            return len(value) > _STRUCTURE or any(map(self._can_change, value))
        is_data = self._kinds.is_array(value) or self._kinds.is_rng(value)
        return is_data or isinstance(value, (dict, *SEQUENCES))

    def _is_in_state_dict(self, value: Any) -> bool:
        arrays = (x for _, x in _members(value, "", depth=3, most=4) if self._kinds.is_array(x))
        return any(map(self._is_saved, islice(arrays, 1)))

    def _is_watched(self, value: Any, parent: Any) -> bool:
        """Return whether an object belongs to the training, unlike a logger or a progress bar."""
        kinds, kind = self._kinds, type(value)
        if isinstance(value, (dict, *SEQUENCES, Enum)) or kinds.is_rng(value):
            return False
        if self._origins.name_elsewhere(value) is not None or kinds.is_array(value):
            return False
        package = kind.__module__.partition(".")[0]
        is_plain = isinstance(value, Namespace | SimpleNamespace)
        if kinds.is_code(value) or (package in _STANDARD_LIBRARY and not is_plain):
            return False
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_users = not file.startswith(_LIBRARIES)
        is_akin = package == type(parent).__module__.partition(".")[0]
        return is_users or is_akin or is_plain or kinds.is_part_of_training(value)


class _Atom:
    """A value that cannot change. It equals only one of the same type."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Atom) or type(other.value) is not type(self.value):
            return False
        return other.value is self.value or bool(other.value == self.value)


def _members(
    value: Any, path: str, depth: int, most: int = _STRUCTURE
) -> Iterator[tuple[str, Any]]:
    """Yield ``value``, and the first members of the small containers in it."""
    yield path, value
    is_container = isinstance(value, dict | list | tuple | deque)
    if depth and is_container and (len(value) <= most or most < _STRUCTURE):
        for key, member in islice(items_of(value), most):
            yield from _members(member, f"{path}[{key!r}]", depth - 1, most)


class LostAttributes:
    """Warns of the attributes that training changes and that are not saved, once for each."""

    def __init__(self, warn: Callable[[str], None], cure: str = CURE) -> None:
        self._warn, self._cure = warn, cure
        self._named: set[str] = set()

    def report(self, found: Iterable[Mapping[str, str]]) -> None:
        """``found`` has the ``lost`` of each watcher."""
        lost = (item for each in found for item in each.items())
        if new := {path: reason for path, reason in lost if path not in self._named}:
            self._named.update(new)
            self._warn(describe_lost(new, self._cure))


def describe_lost(lost: Mapping[str, str], cure: str = CURE) -> str:
    """Return the warning for attributes that training changes, and that are not saved."""
    named = ", ".join(f"{path} ({reason})" for path, reason in islice(lost.items(), 8))
    named += f" and {len(lost) - 8} more" * (len(lost) > 8)
    return (
        f"training changes {named}, so a resume starts that over. An attribute is saved up to "
        f"{MAX_BYTES >> 20} MiB or {MAX_VALUES:,} values. {cure}"
    )
