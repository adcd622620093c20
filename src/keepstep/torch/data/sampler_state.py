"""Saving what a loader remembers from one pass to the next, in the training process.

That is its random number generators, and whatever its samplers change in themselves while they run:
a count of epochs, a list that is shuffled in place, or their own ``state_dict``.

The data itself is not saved, so a loader that shuffles its data in place of indices cannot be
restored. ``Reordering`` detects such a loader.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from keepstep.objects.kinds import SCALARS, is_stateful
from keepstep.torch import rng
from keepstep.torch.copy import devices
from keepstep.torch.copy.devices import Devices
from keepstep.torch.data.fingerprint import device_fingerprint, fingerprint
from keepstep.torch.data.search import attributes, find_generators, parts_of, restores_itself
from keepstep.torch.state.in_place import refill
from keepstep.torch.state.objects import content_hash
from keepstep.torch.state.tensors import is_dense

Values = dict[tuple[str, str, Any], Any]
"""Saved values, by kind (generator, attribute, device or state), holder's path, and name."""

_MAX_ELEMENTS = 1 << 21
Key = tuple[str, str]
"""The path of a holder (a sampler, a dataset or the loader), and the name of its attribute."""
Data = Callable[[], Mapping[Key, Any]]
"""Returns the arrays that the loader holds, and that cannot be saved."""
Restored = Callable[[Any, str | None], bool]
"""Tells whether an object's attribute, or a generator, is restored before any epoch's code runs."""
_BATCHES_WATCHED = 4


class SamplerState:
    """Finds, saves and restores the state of one loader's samplers and random number generators.

    It compares their attributes before and after each pass, and saves only those that change.
    """

    def __init__(self, saved: Mapping[str, Any] | None, on: Devices, restored: Restored) -> None:
        self._restored = restored
        self.generators: dict[str, Any] = {}
        self.loaded_state = False
        """Whether a ``load_state_dict`` had to be called for this pass."""
        self.reordering = Reordering(saved.get("reordered", ()) if saved else ())
        self._devices = on
        self._holders: dict[str, Any] = {}
        self._carried: Values | None = saved["values"] if saved else None
        self._initial: dict[Any, str] = dict(saved["initial"]) if saved else {}
        """The hash of each changing value, from before the first pass that changed it."""
        self._moving: set[Any] = set(saved["values"]) if saved else set()
        """The keys of the values to save, which include each attribute that a pass has changed."""
        self._reset: set[Any] = set(saved["reset"]) if saved else set()
        """The keys of the values that the script resets before each pass."""
        self._start: Values = {}
        self._end: Values = dict(self._carried or {})

    def begin(self, loader: Any, registered: Collection[Any], start: Values | None = None) -> None:
        """Begin a pass. With ``start``, begin the one that a checkpoint was taken in."""
        self.generators = find_generators(parts_of(loader), registered)
        self._holders, self.loaded_state = _holders(loader), False
        self.reordering.begin(self.data)
        if start is not None:
            self.write(start)
        elif self._carried is not None:
            # The code before the batch loop has already run, and what it has set must stay.
            touched = {key for key, now in self._read().items() if not self._is_initial(key, now)}
            skipped = touched | self._reset | set(filter(self._is_restored, self._carried))
            self.write({key: value for key, value in self._carried.items() if key not in skipped})
        self._start = self._read()
        if self._carried is None:
            moved = (key for key in self._moving if key in self._start and key in self._end)
            self._reset.update(
                key
                for key in moved
                if not _same(self._start[key], self._end[key])
                and self._is_initial(key, self._start[key])
            )
        self._carried = None

    def end(self) -> None:
        self.reordering.end(self.data)
        self._end = self._read()
        self._moving.update(self._moved(self._end))
        for key in self._moving - self._initial.keys():
            self._initial[key] = content_hash(self._start[key]) if key in self._start else ""
        self._end = {key: value for key, value in self._end.items() if key in self._moving}
        self._start = self.at_start()
        self._holders = {}

    def at_start(self) -> Values:
        """Return the values that are needed to begin this pass again."""
        stateful = {key[1] for key in self._start if key[0] == "state"}
        return {
            key: value
            for key, value in self._start.items()
            if key[0] != "attribute"
            or key in self._moving
            or (key[1] in stateful and type(value) in SCALARS)
        }

    def now(self, *, with_dataset: bool = False) -> Values:
        """Return the current values that skipping indices would not reproduce."""
        values = self._generator_states()
        if with_dataset and is_stateful(dataset := self._holders.get("dataset")):
            values |= _state_of("dataset", dataset)
        return values

    def at_end(self) -> Values:
        """Return the values that an exhausted pass leaves behind."""
        if not self._holders:
            values: Values = self.export()["values"]
            return values
        self.reordering.end(self.data)
        return self._moved(self._read())

    def export(self) -> dict[str, Any]:
        values = self._end | self._generator_states()
        return {
            "values": values,
            "initial": self._initial,
            "reset": self._reset,
            "reordered": self.reordering.found,
        }

    def write(self, wanted: Values) -> None:
        """Set the loader's generators, attributes and state dicts to ``wanted``."""
        for (kind, path, name), value in wanted.items():
            if kind == "generator" and path in self.generators:
                rng.thaw(self.generators[path], value)
            elif kind == "attribute" and path in self._holders:
                members = attributes(self._holders[path])
                value = self._placed(value, members.get(name), wanted.get(("device", path, name)))
                members[name] = refill(members.get(name), value)
        # A state_dict is loaded only if the attributes were not enough: it may mean "skip ahead".
        for path, holder in self._holders.items():
            state = {key: value for key, value in wanted.items() if key[:2] == ("state", path)}
            current = _state_of(path, holder) if state else {}
            if any(not _same(value, current.get(key)) for key, value in state.items()):
                merged = {key[2]: value for key, value in copy.deepcopy(current | state).items()}
                holder.load_state_dict(merged.get(None, merged) if len(merged) == 1 else merged)
                self.loaded_state = True

    def data(self) -> dict[Key, Any]:
        """Return the arrays that cannot be saved, and that no ``state_dict`` covers."""
        arrays = (each for each in self._attributes() if _is_array(each[2]))
        return {
            (path, name): value
            for path, name, value in arrays
            if not (_can_save(value) or restores_itself(self._holders[path]))
        }

    def _placed(self, value: Any, live: Any, device: tuple[str, int] | None) -> Any:
        """Return a copy of ``value``, on the device where the loader has or had that attribute."""
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        if is_dense(live):
            return devices.moved(value.clone(), devices.device_of(live))
        found = self._devices.find(*device) if device else None
        return devices.moved(value.clone(), found or value.device)

    def _attributes(self) -> Iterator[tuple[str, str, Any]]:
        for path, holder in self._holders.items():
            if not type(holder).__module__.startswith("torch.utils.data."):
                yield from ((path, *member) for member in attributes(holder).items())

    def unrestored_data(self) -> list[str]:
        """Return the names of the arrays that the loader reorders, and that are not saved."""
        keys = (("attribute", *key) for key in self.reordering.found)
        return sorted(key[2] for key in keys if not self._is_restored(key))

    def unsaved_data(self, is_saved: Callable[[Any, str], bool]) -> list[str]:
        """Return the names of the arrays that this pass has reordered, and that nothing saves."""
        found = self.reordering.so_far(self.data)
        return sorted(name for path, name in found if not is_saved(self._holders[path], name))

    def _is_restored(self, key: Any) -> bool:
        kind, path, name = key
        owner = (self.generators if kind == "generator" else self._holders).get(path)
        return kind != "state" and owner is not None and self._restored(owner, name)

    def _is_initial(self, key: Any, value: Any) -> bool:
        return key in self._initial and content_hash(value) == self._initial[key]

    def _generator_states(self) -> Values:
        return {("generator", path, None): rng.freeze(g) for path, g in self.generators.items()}

    def _moved(self, values: Values) -> Values:
        """Return ``values`` without the attributes that no pass has changed."""
        return {
            key: value
            for key, value in values.items()
            if key[0] != "attribute"
            or key in self._moving
            or key not in self._start
            or not _same(value, self._start[key])
        }

    def _read(self) -> Values:
        values = self._generator_states()
        # Labels that were restored without their samples would no longer belong to them.
        in_pieces = {path for path, _ in self.reordering.found}
        for path, name, value in self._attributes():
            if _can_save(value) and not (path in in_pieces and _is_array(value)):
                values["attribute", path, name] = _copy(value)
                if is_dense(value) and (device := devices.device_of(value)).type != "cpu":
                    values["device", path, name] = device.type, self._devices.number_of(device)
        for path, holder in self._holders.items():
            values |= _state_of(path, holder)
        return values


def _holders(loader: Any) -> dict[str, Any]:
    parts = parts_of(loader)
    holders: dict[str, Any] = {
        name: parts[name] for name in ("sampler", "batch_sampler", "loader") if name in parts
    }
    for path, holder in list(holders.items()):
        for name, member in attributes(holder).items():
            if isinstance(member, Sampler) and all(member is not h for h in holders.values()):
                holders[f"{path}.{name}"] = member
    dataset = parts.get("dataset")
    runs_here = isinstance(loader, DataLoader) and not loader.num_workers
    if runs_here and (isinstance(dataset, IterableDataset) or is_stateful(dataset)):
        holders["dataset"] = dataset
    return holders


def _state_of(path: str, holder: Any) -> Values:
    if not restores_itself(holder):
        return {}
    state = copy.deepcopy(holder.state_dict())
    members = state if isinstance(state, dict) else {None: state}
    return {("state", path, name): value for name, value in members.items()}


def _can_save(value: Any) -> bool:
    if is_dense(value) and value.dim() <= 1:  # Outside a container, it may be on a device.
        return bool(value.numel() <= _MAX_ELEMENTS)
    return _size(value, depth=2) <= _MAX_ELEMENTS


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | list | tuple)


def _size(value: Any, depth: int) -> float:
    """Return how many numbers ``value`` holds, or infinity if it cannot be an order of samples."""
    if type(value) in SCALARS:
        return 1
    if isinstance(value, np.ndarray):
        return value.size if value.ndim <= 1 and value.dtype.kind in "biuf" else np.inf
    if isinstance(value, torch.Tensor):
        return value.numel() if is_dense(value) and value.dim() <= 1 and value.is_cpu else np.inf
    if type(value) is dict and set(map(type, value)) <= SCALARS:
        value = list(value.values())
    if type(value) not in (list, tuple) or not depth or len(value) > _MAX_ELEMENTS:
        return np.inf
    if set(map(type, value)) <= SCALARS:
        return len(value)
    total = 0.0
    for member in value:
        total += _size(member, depth - 1) + 64  # Each container costs about that much to store.
        if total > _MAX_ELEMENTS:
            break
    return total


def _copy(value: Any) -> Any:
    if type(value) is list and set(map(type, value)) <= SCALARS:
        return list(value)
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def _same(a: Any, b: Any) -> bool:
    if type(a) in SCALARS or type(b) in SCALARS:
        return bool(type(a) is type(b) and a == b)
    return content_hash(a) == content_hash(b)


class Reordering:
    """Detects arrays of data that a loader reorders from pass to pass, and lists them in ``found``.

    Labels may be small enough to save, but restored alone they would no longer match their samples.
    """

    def __init__(self, found: Iterable[Key]) -> None:
        self.found = set(found)
        self.is_watching = False
        self._first: dict[Key, Any] | None = None
        self._early: list[dict[Key, Any]] = []

    def begin(self, data: Data) -> None:
        """Fingerprint the arrays before the first pass. Any later array is made from those."""
        if self._first is None:
            self._first = _fingerprints(data)
            self.is_watching = bool(self._first)

    def after_batch(self, data: Data) -> None:
        """Stop watching an array that changes from batch to batch: it is a buffer, not data."""
        self._early.append(now := _fingerprints(data))
        first = (self._first or {}).items()
        self._first = {key: sign for key, sign in first if now.get(key) == self._early[0].get(key)}
        self.is_watching = len(self._early) < _BATCHES_WATCHED

    def end(self, data: Data) -> None:
        self.is_watching = False
        self.found.update(self.so_far(data))

    def so_far(self, data: Data) -> set[Key]:
        if not self._first or self.is_watching:
            return set()
        # A loader that still has the original, under any name, makes each order from that.
        now = _fingerprints(data)
        return now.keys() & (key for key, sign in self._first.items() if sign not in now.values())


def _fingerprints(data: Data) -> dict[Key, Any]:
    return {key: _fingerprint(value) for key, value in data().items()}


def _fingerprint(data: Any) -> tuple[int, int]:
    on_device: list[torch.Tensor] = []
    return fingerprint(data, on_device), device_fingerprint([on_device])
