"""Following what a dataset builds up inside one worker: counters, a curriculum, a small buffer.

A worker runs ahead of training, so it cannot be asked at a save. It sends what has changed with
each batch, and that must stay cheap: large attributes are never copied, and hardly looked at.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from keepstep.errors import UnstorableError
from keepstep.loop.cursor import length_of
from keepstep.objects.attributes import Attributes, Saved
from keepstep.objects.capture import SEQUENCES, Origins, TooLargeError
from keepstep.torch.data.attributes import PartKinds, is_shared

MOST_VALUES = 4096
MOST_BYTES = 1 << 18
_STRUCTURE = 16
"""In a container with more members, only their replacement is noticed."""


class _WorkerKinds(PartKinds):
    def __init__(self, generators: Collection[Any]) -> None:
        super().__init__()
        self._generators = set(map(id, generators))

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        """Leave out what is reported anyway, and the memory that other processes write to."""
        found = super().watched_attributes(value)
        return {
            name: member
            for name, member in found.items()
            if id(member) not in self._generators and not _is_common(member)
            if not is_shared(found.get(name.partition(".")[0]))
        }


class WorkerAttributes(Attributes):
    """The attributes that a worker has changed in its copy of the dataset and of ``collate_fn``.

    What is too large or cannot be stored is taken for a cache or a handle, which the next worker
    makes again, unless it looks like a buffer. The values that change only together with it, such
    as the number of the shard that is loaded, are left out too.
    """

    def __init__(self, dataset: Any, collate: Any, generators: Collection[Any]) -> None:
        self._dataset = dataset
        self._latest: dict[tuple[str, str], Any] = {}
        """The form in which each attribute was last sent."""
        self._now: dict[tuple[str, str], Any] = {}
        self._unsaved: dict[tuple[str, str], Any] = {}
        """The identity and length of each value that is left out."""
        self._free: set[tuple[str, str]] = set()
        """The attributes that have been seen to change by themselves."""
        self._restored: set[tuple[str, str]] = set()
        self._sent: dict[tuple[str, str], Any] = {}
        root = SimpleNamespace(dataset=dataset, collate_fn=collate)
        super().__init__("", root, Origins(_WorkerKinds(generators), {}))

    def news(self) -> Saved | None:
        """Return a copy of all that has changed, or None if that is as it was last time."""
        self._now = {}
        self.export()
        now, replaced = self._now, self._replaced()
        for key, value in now.items():
            if value != self._latest.get(key) and key[0] not in replaced:
                self._free.add(key)
        self._latest = now
        wanted = {key: value for key, value in now.items() if key in self._free}
        if wanted == self._sent:
            return None
        self._sent, saved = wanted, dict[str, dict[str, Any]]()
        for (path, name), value in wanted.items():
            saved.setdefault(path, {})[name] = pickle.loads(value)
        return saved

    def restore(self, saved: Saved) -> None:
        super().restore(saved)
        self._restored = {(path, name) for path in saved for name in saved[path]}
        self._free |= self._restored

    def _replaced(self) -> set[str]:
        """Return the paths of the objects in which this batch has changed an unsaved value."""
        found = set()
        for (path, name), before in self._unsaved.items():
            value = getattr(self._holders[path].owner, name, None)
            if (now := (id(value), isinstance(value, dict | list) and len(value))) != before:
                self._unsaved[path, name] = now
                found.add(path)
        return found

    def _capture(self, found: dict[str, Any], name: str, path: str) -> Any:
        value = found.get(name)
        if self._is_large(value) or (
            _are_flags(value) and any(map(self._is_table, found.values()))
        ):
            raise TooLargeError(path)  # Flags may tell which rows of the table are filled.
        data = super()._capture(found, name, path)
        # The bytes are a copy that is quick to compare. They never leave this process.
        try:
            copied = pickle.dumps(data)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnstorableError(path) from error
        if len(copied) > MOST_BYTES:
            raise TooLargeError(path)
        self._now[path.removesuffix(f".{name}"), name] = copied
        return data

    def _give_up(self, holder: Any, name: str, path: str, error: UnstorableError) -> None:
        at, value = path.removesuffix(f".{name}"), getattr(holder.owner, name, None)
        holder.ignored.add(name)
        self._unsaved[at, name] = None
        is_large = isinstance(error, TooLargeError)
        if is_large and self._origins.is_at(value, path) and self._is_buffer(value):
            self.lost[path.lstrip(".")] = "too large"
        # Any other attribute may describe this one, but for counts and for lists beside a handle.
        self._free = {key for key in self._free if key[0] != at}
        if (at, name) not in self._restored:
            self._free |= self._restored
        is_handle = not (is_large or isinstance(value, (dict, *SEQUENCES)))
        for other, signature in holder.signatures.items():
            first = getattr(signature, "value", None)
            is_count = type(first) in (int, float) and first == 0
            if is_count or (is_handle and isinstance(signature, tuple)):
                self._free.add((at, other))

    def _signature(self, value: Any, depth: int = 3) -> Any:
        if self._is_large(value):
            return id(value), length_of(value)
        is_data = isinstance(value, (dict, *SEQUENCES)) and len(value) > _STRUCTURE
        return super()._signature(value, 0 if is_data else depth)

    def _is_large(self, value: Any) -> bool:
        if isinstance(value, (dict, *SEQUENCES)):
            return len(value) > MOST_VALUES
        return self._is_table(value)

    def _is_table(self, value: Any) -> bool:
        return self._kinds.is_array(value) and bool(value.nbytes > MOST_BYTES)

    def _is_buffer(self, value: Any) -> bool:
        """Return whether a container holds samples in turn, and not each under its index."""
        return isinstance(value, list | deque) and len(value) != length_of(self._dataset)


def _is_common(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    is_foreign = isinstance(value, np.ndarray) and not isinstance(value.base, bytes | None)
    return is_foreign and value.nbytes <= MOST_BYTES


def _are_flags(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and type(value[0]) is bool
    return isinstance(value, set) or str(getattr(value, "dtype", "")).endswith("bool")
