"""Which loaders with persistent workers would already be running, but for the restart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol
from weakref import WeakSet

from torch.utils.data import DataLoader

from keepstep.torch import private
from keepstep.torch.loaders.feed import describe
from keepstep.torch.loaders.shadow import Shadow

_KEPT = 64


class Progressing(Protocol):
    @property
    def epoch(self) -> int: ...
    @property
    def replaying(self) -> bool: ...
    @property
    def in_epoch(self) -> bool: ...
    @property
    def has_begun(self) -> bool: ...


class Persistence:
    """Loaders have no names, so they are known again by their kind and measures."""

    def __init__(self, saved: Mapping[str, Any], loop: Progressing) -> None:
        self._saved = saved
        self._loop = loop
        self._known: dict[str, tuple[int, bool]] = dict(saved)
        """The epoch in which each was first started, and whether it is used again."""
        self._made_in_loop: WeakSet[DataLoader[Any]] = WeakSet()
        self._started: WeakSet[DataLoader[Any]] = WeakSet()
        self._started_here: set[str] = set()
        self.tracked: WeakSet[DataLoader[Any]] = WeakSet()
        """Those that ``run.batches`` has taken charge of."""

    def made(self, loader: DataLoader[Any]) -> None:
        if loader.persistent_workers and self._loop.has_begun:
            self._made_in_loop.add(loader)

    def needs_warming(self, loader: DataLoader[Any]) -> bool:
        return not isinstance(loader, Shadow) and loader not in self.tracked and self.begins(loader)

    def begins(self, loader: DataLoader[Any]) -> bool:
        """Note that a pass begins. True if the unbroken run had the workers running by now."""
        key, loop = repr(describe(loader)), self._loop
        first_here = key not in self._started_here
        if loader in self._started:
            reused = True
        elif key in self._saved and first_here:
            reused = self._saved[key][1]
        else:
            reused = first_here and loader not in self._made_in_loop
        first_epoch = self._known.get(key, (loop.epoch,))[0]
        self._started.add(loader)
        if key in self._known or len(self._known) < _KEPT:
            self._started_here.add(key)
            self._known[key] = first_epoch, reused
        # Code that is being replayed may be the very code that first started it.
        later = not loop.replaying or (loop.in_epoch and loop.epoch > first_epoch)
        cold = first_here and not private.has_running_workers(loader)
        return key in self._saved and reused and later and cold

    def export(self) -> dict[str, Any]:
        return self._known
