"""Watching the attributes of one part of a loader: its dataset, a sampler, or the loader itself.

A part is held weakly, so that a script which drops a loader gets its workers and memory back.
"""

from __future__ import annotations

import ctypes
import math
import random
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from keepstep.errors import UnstorableError
from keepstep.objects.attributes import Attributes, Saved
from keepstep.objects.capture import SEQUENCES, TYPE, Origins
from keepstep.objects.kinds import SCALARS
from keepstep.torch.copy import devices
from keepstep.torch.data.search import is_loader, parts_of
from keepstep.torch.data.wrappers import wrapper_class
from keepstep.torch.state.kinds import TorchKinds
from keepstep.torch.state.objects import content_hash

_SHARED = ".value"
"""Follows the name of a ``multiprocessing.Value``. It is stored in checkpoints."""
_MISSING = object()
_SMALL = 256


class PartKinds(TorchKinds):
    """Tells which attributes of a loader's part are its own state."""

    def is_code(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Module):  # A collator may hold the model.
            return next(value.parameters(), None) is not None
        return super().is_code(value) or isinstance(value, Iterator | torch.optim.Optimizer)

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        if (value := _target(value)) is None:
            return {}
        if is_loader(value):
            return parts_of(value)
        if (wrapper := wrapper_class(value)) is not None:
            return {wrapper.count_name: vars(value)[wrapper.count_name]}
        found = super().watched_attributes(value)
        if type(value).__module__.startswith("datasets."):  # The rest is its place in a pass.
            return {name: x for name, x in found.items() if name == "_epoch"}
        shared = {name + _SHARED: x.value for name, x in found.items() if is_shared(x)}
        return {name: x for name, x in found.items() if not isinstance(x, DataLoader)} | shared

    def has_only_attributes(self, value: Any) -> bool:
        return super().has_only_attributes(value) and not any(map(is_shared, vars(value).values()))

    def children(self, value: Any) -> dict[str, Any]:
        return super().children(_target(value))

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        owner = _target(owner)
        if name.endswith(_SHARED):
            getattr(owner, name.removesuffix(_SHARED)).value = value
            return
        live = getattr(owner, "__dict__", {}).get(name)
        if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
            value = devices.moved(value, devices.device_of(live))
        super().set_attribute(owner, name, value)

    def delete_attribute(self, owner: Any, name: str) -> None:
        super().delete_attribute(_target(owner), name)


_KINDS = PartKinds()


class KnownObjects:
    """The objects that an attribute is stored as a reference to, as each launch has its own."""

    def __init__(self) -> None:
        self.code: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The functions and transforms in the script's variables."""
        self._strong: dict[str, Any] = {}
        self._weak: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.elsewhere: Mapping[str, Any] = ChainMap(self._strong, self._weak)
        """The objects that are saved or watched under names of their own."""
        self._names: dict[int, str] = {}
        self.add("torch.default_generator", torch.default_generator)
        self.add("numpy.random", getattr(np.random.get_state, "__self__", np.random))
        self.add("random.random", getattr(random.random, "__self__", random))

    def add(self, name: str, value: Any, weakly: bool = False) -> None:
        (self._weak if weakly else self._strong)[name] = value
        self._names[id(value)] = name

    def name_of(self, value: Any) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self.elsewhere.get(name) is value else None

    def clear(self) -> None:
        self._strong.clear()


class _PartOrigins(Origins):
    def __init__(self, known: KnownObjects) -> None:
        super().__init__(_KINDS, known.elsewhere)
        self._known = known

    def name_elsewhere(self, value: Any) -> str | None:
        return self._known.name_of(value)

    def at(self, path: str) -> Any:
        found = super().at(path)
        return self._known.code.get(path) if found is None else found

    def path_of(self, value: Any) -> str | None:
        path = super().path_of(value)
        if path is None and callable(value):
            return next((name for name, x in self._known.code.items() if x is value), None)
        return path


class PartAttributes(Attributes):
    """``Attributes`` that can also go back to an earlier snapshot, such as that of a pass's start.

    If an attribute cannot be saved, neither are those that changed together with it: labels without
    their samples, or the number of a shard without the shard, would be worse than neither.
    """

    def __init__(self, name: str, part: Any, known: KnownObjects) -> None:
        self.part = weakref.ref(part)
        self.kind = type(part).__name__
        self.checkpoint: Saved | None = None
        """The values in the checkpoint that this launch has resumed from."""
        self.is_used = False
        self.in_pass = False
        self._is_whole = False
        self._as_built: Saved = {}
        """What the set-up has given the small attributes, and those in the checkpoint."""
        self._latest: Saved = {}
        self._dropped: set[tuple[str, str]] = set()
        super().__init__(name, self.part, _PartOrigins(known))

    def entry(self) -> dict[str, Any]:
        """Return what a checkpoint stores of this part."""
        values = self.export()
        first = {
            (path, name): before
            for path in values
            for name in values[path]
            if type(before := self._first_atom(path, name)) in SCALARS
        }
        by_rank = [path for path in values if _has_place(self._holders[path].owner)]
        facts = {"dropped": self._dropped, "first": first, "by_rank": by_rank}
        return {"kind": self.kind, "values": values, **facts}

    def expect(self, entry: Mapping[str, Any]) -> None:
        """Take a checkpoint's ``entry``, while the attributes are still as the set-up left them."""
        self.checkpoint, self._is_whole = entry["values"], not entry.get("resized")
        self._dropped, self._as_built = set(entry["dropped"]), {}
        for path, holder in self._holders.items():
            holder.ignored.update(name for at, name in self._dropped if at == path)
            found = _KINDS.watched_attributes(holder.owner)
            small = (name for name, value in found.items() if _is_small(value))
            for name in {*entry["values"].get(path, ()), *small}:
                with suppress(UnstorableError):
                    value = _copied(self._capture(found, name, f"{path}.{name}"))
                    self._as_built.setdefault(path, {})[name] = value

    def expect_late(self, entry: Mapping[str, Any]) -> None:
        """Restore the numbers and flags that the next epoch's code, which has run, has not set."""
        self.expect(entry)
        self._is_whole, wanted = False, dict[str, dict[str, Any]]()
        for (path, name), first in entry["first"].items():
            is_untouched = _same(self._as_built.get(path, {}).get(name, _MISSING), first)
            if is_untouched and name in entry["values"].get(path, ()):
                wanted.setdefault(path, {})[name] = entry["values"][path][name]
        self._write(wanted, self.export(), undo=False)

    def snapshot(self) -> Saved:
        """Return a copy of the attributes that have changed."""
        self._latest = {path: _copied(values) for path, values in self.export().items()}
        return self._latest

    def go_to(self, snapshot: Saved) -> None:
        """Make the attributes what they were at ``snapshot``."""
        now, wanted = self.export(), dict[str, dict[str, Any]]()
        for path in {*now, *snapshot}:
            built = self._as_built.get(path, {})
            changed = {name: built[name] for name in built.keys() & now.get(path, {}).keys()}
            wanted[path] = changed | snapshot.get(path, {})
        self._write(wanted, now, undo=True)

    def catch_up(self, start: Saved, end: Saved, is_behind: bool) -> None:
        """Apply the changes from ``start`` to ``end`` that replaying a pass has not made itself.

        With ``is_behind``, the pass is about to draw batches again that ``end`` has seen drawn.
        """
        now, wanted = self.export(), dict[str, dict[str, Any]]()
        for path in end.keys() & self._holders.keys():
            if is_behind and _has_place(self._holders[path].owner):
                continue
            built = self._as_built.get(path, {})
            before, after = built | start.get(path, {}), built | now.get(path, {})
            for name, value in end[path].items():
                is_unmoved = _same(before.get(name, _MISSING), after.get(name, _MISSING))
                if is_unmoved and not (is_behind and _has_rng(value)):
                    wanted.setdefault(path, {})[name] = value
        self._write(wanted, now, undo=False)

    def reset(self, is_wanted: Callable[[str], bool]) -> None:
        """Set the attributes with wanted names to the checkpoint's."""
        saved = (self.checkpoint or {}).items()
        wanted = {path: {n: x for n, x in each.items() if is_wanted(n)} for path, each in saved}
        self._write(wanted, self.export(), undo=False)

    def holds(self, value: Any) -> bool:
        return self._origins.path_of(value) is not None

    def has_restored(self, owner: Any, name: str | None) -> bool:
        """Return whether the checkpoint speaks for an attribute, or without a name, a generator."""
        if not self._is_whole:
            return False
        if name is None:
            return self.holds(owner)
        return self.saves(owner, name)

    def saves(self, owner: Any, name: str) -> bool:
        """Return whether a change to an attribute would be saved."""
        holders = (each for each in self._holders.values() if _target(each.owner) is owner)
        return any(name not in each.ignored for each in holders)

    def forget(self) -> None:
        """Let go of all that the part holds."""
        self._holders, self._origins = {}, Origins(_KINDS, {})

    def _first_atom(self, path: str, name: str) -> Any:
        return getattr(self._holders[path].signatures.get(name), "value", _MISSING)

    def _write(self, wanted: Saved, now: Saved, undo: bool) -> None:
        """Restore what differs from ``now``. Replacing an equal value would break aliases to it."""
        differing: Saved = {}
        spared = []
        for path, holder in self._holders.items():
            values, live = wanted.get(path, {}), now.get(path, {})
            differing[path] = {
                name: _copied(value)
                for name, value in values.items()
                if name not in holder.ignored and not _same(value, live.get(name, _MISSING))
            }
            names = (set(values) if undo else holder.changed) - differing[path].keys()
            spared.append((holder, names - holder.ignored))
            holder.ignored |= names
        try:
            self.restore(differing)
        finally:
            for holder, names in spared:
                holder.ignored -= names

    def _give_up(self, holder: Any, name: str, path: str, error: UnstorableError) -> None:
        at, ignored, named = path.removesuffix(f".{name}"), set(holder.ignored), set(self.lost)
        super()._give_up(holder, name, path, error)
        found = _KINDS.watched_attributes(holder.owner)
        is_code = callable(found.get(name))
        for other in () if is_code else holder.changed - holder.ignored:
            with suppress(UnstorableError):
                value = self._capture(found, other, f"{at}.{other}")
                if not _same(value, self._latest.get(at, {}).get(other, _MISSING)):
                    holder.ignored.add(other)
                    self.lost[f"{self._name}{at}.{other}"] = f"changes with {name}"
        self._dropped.update((at, each) for each in holder.ignored - ignored)
        if self.in_pass and _has_place(holder.owner) and not is_code:
            # The replay of a pass rebuilds these, or ``SamplerState`` saves them.
            self.lost = {key: reason for key, reason in self.lost.items() if key in named}

    def _is_watched(self, value: Any, parent: Any) -> bool:
        return super()._is_watched(value, _target(parent))


def _target(value: Any) -> Any:
    return value() if type(value) is weakref.ref else value


def is_shared(value: Any) -> bool:
    return type(value).__name__ == "Synchronized" or isinstance(value, ctypes._SimpleCData)


def _has_place(owner: Any) -> bool:
    """Return whether an object is iterated, and so may keep its place in a pass in itself."""
    owner = _target(owner)
    if wrapper_class(owner) is not None:
        return False
    is_iterable = hasattr(type(owner), "__iter__") and not hasattr(type(owner), "__getitem__")
    return isinstance(owner, Sampler | IterableDataset) or (is_iterable and not is_loader(owner))


def _is_small(value: Any) -> bool:
    if _KINDS.is_array(value):
        return math.prod(value.shape) <= _SMALL
    return not isinstance(value, (dict, *SEQUENCES)) or len(value) <= _SMALL


def _has_rng(data: Any) -> bool:
    tag = data.get(TYPE) if type(data) is dict else None
    return tag == "rng" or (tag == "new" and _has_rng(data["value"]))


def _same(a: Any, b: Any) -> bool:
    if a is _MISSING or b is _MISSING or type(a) in SCALARS or type(b) in SCALARS:
        return bool(type(a) is type(b) and a == b)
    return content_hash(a) == content_hash(b)


def _copied(data: Any) -> Any:
    """Copy captured data, whose arrays point at the live ones."""
    if type(data) is dict:
        return {key: _copied(value) for key, value in data.items()}
    if type(data) is list:
        return list(data) if set(map(type, data)) <= SCALARS else list(map(_copied, data))
    if isinstance(data, torch.Tensor):
        return devices.moved(data.detach().clone(), devices.device_of(data))
    return data.copy() if isinstance(data, np.ndarray | bytearray) else data
