"""Saving what training changes in the parts of loaders: datasets, samplers and ``collate_fn``.

A part that is known before the first epoch is watched under a name, and is restored with the rest
of the state, before any code of the next epoch. Any other is watched from its loader's first pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Dataset, Sampler

from keepstep._log import warn_for_all
from keepstep.objects.attributes import Saved, describe_lost
from keepstep.torch.data.attributes import KnownObjects, PartAttributes
from keepstep.torch.data.search import attributes, inner_loaders, is_loader, is_progress_bar
from keepstep.torch.data.wrappers import wrapper_class

Snapshot = dict[str, Saved]
"""The changed attributes of several parts, by the name of each."""
Entries = Mapping[str, Mapping[str, Any]]
_ROLES = ("dataset", "sampler", "batch_sampler")


class Parts:
    """The parts of a run's loaders that are known by name."""

    def __init__(self) -> None:
        self.known = KnownObjects()
        self.watched: dict[str, PartAttributes] = {}
        self._entries: dict[str, Mapping[str, Any]] = {}
        self._unclaimed: dict[str, Mapping[str, Any]] = {}
        self._named: set[str] = set()

    def load(self, entries: Entries) -> None:
        self._unclaimed = dict(entries)

    def add(self, found: Mapping[str, Any], may_be_renamed: bool = False) -> list[PartAttributes]:
        """Watch loaders, datasets and samplers under their names. Return the new watchers."""
        new: dict[int, tuple[str, Any]] = {}
        for name, value in found.items():
            for path, loader in {"": value, **inner_loaders(value)}.items():
                roles = _ROLES if is_loader(loader) else ()
                parts = {"": loader} | {f".{role}": getattr(loader, role) for role in roles}
                for role, part in parts.items():
                    if _can_watch(part) and self.known.name_of(part) is None:
                        new.setdefault(id(part), (name + path + role, part))
        taken = {name for name, _ in new.values()} if may_be_renamed else set(self._unclaimed)
        named = {self._key(name, part, taken): (name, part) for name, part in new.values()}
        for key, (_, part) in named.items():
            self.known.add(key, part, weakly=True)
        for key, (name, part) in named.items():
            self.watched[key] = watcher = PartAttributes(name, part, self.known)
            self._entries.pop(key, None)
            if (entry := self._unclaimed.pop(key, None)) and entry["kind"] == watcher.kind:
                self._entries[key] = entry
                watcher.expect(entry)
        return [self.watched[key] for key in named]

    def stored_name(self, name: str, former: str | None) -> str:
        """Return ``name``, unless the checkpoint knows the loader only by a ``former`` one."""
        is_former = former in self._unclaimed and name not in self._unclaimed
        return former if former and is_former else name

    def begin(self) -> None:
        """Count what the script has set so far as its own settings, unless a pass has begun."""
        for key, watcher in self.watched.items():
            if watcher.is_used:
                continue
            watcher.begin()
            if key in self._entries:
                watcher.expect(self._entries[key])

    def reset(self) -> None:
        """Make every part what it is in the checkpoint."""
        for watcher in self._saved().values():
            if watcher.checkpoint is not None:
                watcher.go_to(watcher.checkpoint)

    def snapshot(self) -> Snapshot:
        return {key: watcher.snapshot() for key, watcher in self._saved().items()}

    def go_to(self, snapshot: Snapshot) -> None:
        for key, watcher in self._saved().items():
            if key in snapshot:
                watcher.go_to(snapshot[key])

    def export(self) -> dict[str, Any]:
        return {**self._unclaimed, **self.entries(self._saved())}

    def entries(self, watchers: Mapping[str, PartAttributes]) -> dict[str, Any]:
        """Return what to store of ``watchers``, and warn of what cannot be."""
        entries = {key: watcher.entry() for key, watcher in watchers.items()}
        lost = (item for each in watchers.values() if each.is_used for item in each.lost.items())
        if new := {path: reason for path, reason in lost if path not in self._named}:
            self._named.update(new)
            warn_for_all(describe_lost(new))
        return entries

    def around(self, first: Mapping[str, PartAttributes]) -> dict[str, PartAttributes]:
        """Return the watchers ``first``, and those of all the parts that they lead to."""
        found, queue = dict(first), list(first.values())
        while queue:
            holder = queue.pop()
            for key, watcher in self.watched.items():
                if key not in found and (part := watcher.part()) is not None and holder.holds(part):
                    found[key] = watcher
                    queue.append(watcher)
        return found

    def of(self, value: Any) -> dict[str, PartAttributes]:
        """Return the watchers of a known loader and of its parts."""
        keys = map(self.known.name_of, [value, *inner_loaders(value).values()])
        return self.around({key: self.watched[key] for key in keys if key in self.watched})

    def has_restored(self, owner: Any, name: str | None = None) -> bool:
        return any(each.has_restored(owner, name) for each in self.watched.values())

    def close(self) -> None:
        for watcher in self.watched.values():
            watcher.forget()
        self.watched = {}
        self.known.clear()

    def _key(self, name: str, part: Any, taken: set[str]) -> str:
        """Return the name that a part is stored under: its first, if its variable was renamed."""
        if name in self._unclaimed:
            return name
        kind = type(part).__name__
        alike = (key for key, entry in self._unclaimed.items() if entry["kind"] == kind)
        key = next((key for key in alike if key not in taken), name)
        taken.add(key)
        return key

    def _saved(self) -> dict[str, PartAttributes]:
        """Return the watchers but for those of mere iterables that no loop has used."""
        while dead := [key for key, each in self.watched.items() if each.part() is None]:
            for key in dead:
                self.watched.pop(key).forget()
        return {
            key: each
            for key, each in self.watched.items()
            if each.is_used or each.checkpoint is not None or is_torch_part(each.part())
        }


class LoaderParts:
    """The parts of one cursor's loader, and what they were when its pass began.

    A sampler makes its order, and workers get their copy of the dataset, at the start of a pass.
    So a resume goes back to ``start``, replays the pass, and then applies the later changes.
    """

    def __init__(self, parts: Parts, carried: Entries) -> None:
        self.start: Snapshot = {}
        self._parts = parts
        self._carried = carried
        self._loader: Callable[[], Any] = lambda: None
        self._own: dict[str, PartAttributes] = {}
        """The watchers of what has no name."""
        self._watched: dict[str, PartAttributes] = {}

    def attach(self, loader: Any, is_late: bool = False, is_new: bool = False) -> None:
        """Watch ``loader``. ``is_late`` says that code has run since the checkpoint's position.

        ``is_new`` says that this code has built the loader, which so has nothing to take over.
        """
        if self._loader() is loader:
            return
        carried, self._carried, self._own = self._carried, {}, {}
        for path, each in {"": loader, **inner_loaders(loader)}.items():
            if _can_watch(each) and self._parts.known.name_of(each) is None:
                name = type(loader).__name__ + path
                self._own[f"~{path}"] = watcher = PartAttributes(name, each, self._parts.known)
                if (entry := carried.get(f"~{path}")) and not is_late:
                    watcher.expect(entry)
                    watcher.go_to(entry["values"])
                elif entry and not is_new:
                    watcher.expect_late(entry)
        self._watched = self._parts.around(self._own) | self._parts.of(loader)
        if isinstance(loader, Iterator):  # It may draw from any loader.
            found = self._parts.watched.items()
            self._watched |= {key: each for key, each in found if is_torch_part(each.part())}
        self._loader = weakref.ref(loader) if _can_watch(loader) else lambda: None

    def begin(self) -> None:
        self.start = self.snapshot()
        for watcher in self._watched.values():
            watcher.is_used = watcher.in_pass = True

    def include(self, loader: Any) -> None:
        """Add the parts of a loader that the pass is about to draw from for the first time."""
        new = {k: each for k, each in self._parts.of(loader).items() if k not in self.start}
        self._watched |= new
        self.start = self.start | {key: watcher.snapshot() for key, watcher in new.items()}

    def end(self) -> None:
        for watcher in self._watched.values():
            watcher.snapshot()  # This tells the changes in the pass from those after it.
            watcher.in_pass = False

    def snapshot(self, also: Snapshot | None = None) -> Snapshot:
        """Return the attributes as they are now, also those of the parts in another snapshot."""
        known = self._parts.watched
        self._watched |= {key: known[key] for key in also or () if key in known}
        return {key: watcher.snapshot() for key, watcher in self._watched.items()}

    def go_to(self, snapshot: Snapshot) -> None:
        for key in snapshot.keys() & self._watched.keys():
            self._watched[key].go_to(snapshot[key])

    def reset(self) -> None:
        """Undo what code that has run again since the restore has done to the parts."""
        found = self._watched.items()
        self.go_to({key: each.checkpoint for key, each in found if each.checkpoint is not None})

    def catch_up(self, end: Snapshot, is_behind: bool) -> None:
        for key in end.keys() & self._watched.keys():
            self._watched[key].catch_up(self.start.get(key, {}), end[key], is_behind)

    @contextmanager
    def as_of(self, snapshot: Snapshot | None) -> Iterator[None]:
        """Make the parts what they were at ``snapshot``, for the length of the block."""
        now = self.snapshot(snapshot) if snapshot else {}
        self.go_to(snapshot or {})
        try:
            yield
        finally:
            self.go_to(now)

    def has_restored(self, owner: Any, name: str | None = None) -> bool:
        return any(each.has_restored(owner, name) for each in self._watched.values())

    def saves(self, owner: Any, name: str) -> bool:
        return any(each.saves(owner, name) for each in self._watched.values())

    def export(self) -> dict[str, Any]:
        alive = {key: each for key, each in self._own.items() if each.part() is not None}
        return {**self._carried, **self._parts.entries(alive)}


def is_torch_part(value: Any) -> bool:
    is_wrapper = wrapper_class(value) is not None
    return is_wrapper or is_loader(value) or issubclass(type(value), Dataset | Sampler)


def _can_watch(value: Any) -> bool:
    if isinstance(value, dict | list | tuple) or is_progress_bar(value):
        return False
    return bool(attributes(value)) and hasattr(type(value), "__weakref__")
