"""The loaders of a run, and the cursor that tracks each."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from keepstep._arguments import argument_error
from keepstep._log import warn_for_all
from keepstep.errors import ArgumentError
from keepstep.loop.cursor import CursorRegistry, Saved
from keepstep.objects.kinds import is_stateful
from keepstep.torch import private
from keepstep.torch.data.cursor import LoaderContext, LoaderCursor, describe
from keepstep.torch.data.iterable import (
    BareStreamCursor,
    IteratorCursor,
    StatefulCursor,
    StreamCursor,
)
from keepstep.torch.data.loader_hooks import observing
from keepstep.torch.data.map_style import MapStyleCursor
from keepstep.torch.data.observer import LoaderObserver, LoopProgress
from keepstep.torch.data.partition import Partition
from keepstep.torch.data.parts import Snapshot
from keepstep.torch.data.reshard import Remainder, differently_seeded, plan_remainder, reseeded
from keepstep.torch.data.search import is_loader, is_one_shot, restores_itself
from keepstep.torch.data.streams import is_library_stream
from keepstep.torch.rng import TorchRngSet

_KEPT = 16
_WORKER_MEASURES = ("worker count", "persistent_workers")


def check_seed(loader: object, seed: object) -> None:
    """Raise unless ``seed`` is a valid argument of ``run.batches`` for this loader."""
    if seed is None:
        return
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise argument_error("run.batches(seed=)", "a whole number, or None", seed, of_type=True)
    if not is_plain(loader) or isinstance(getattr(loader, "dataset", None), IterableDataset):
        raise ArgumentError("run.batches(seed=) needs a plain DataLoader over a map-style dataset")


class LoaderRegistry(CursorRegistry):
    """Chooses a cursor for each loader, and recognises each loader again after a restart."""

    _context: LoaderContext
    _open: LoaderCursor | None
    _last: tuple[LoaderCursor, Any, int] | None

    def __init__(self, context: LoaderContext, saved: Mapping[str, Any] | None) -> None:
        super().__init__(context, TorchRngSet(context.registered, context.devices))
        self._saved = saved or {"carried": [], "observed": None}
        self._unclaimed: list[Saved] = list(self._saved["carried"])
        """The saved states of loaders that this launch has not met yet."""
        self._cursors: list[LoaderCursor] = []
        self._beside: list[LoaderRegistry] = []
        self._number: int | None = None
        """Which of the registries ``beside`` the first this is."""

    @contextmanager
    def watching(self, loop: LoopProgress) -> Iterator[None]:
        """Observe all DataLoaders for the length of the block, and then drop the cursors."""
        self.observer = LoaderObserver(
            self._saved["observed"], loop, self._context, self._is_followed
        )
        self._context.parts.load(self._saved.get("parts", {}))
        try:
            with observing(self.observer):
                yield
        finally:
            # Left to the cycle collector, a loader's iterator waits seconds for each worker.
            for each in (self, *self._beside):
                each._forget()
            self._context.parts.close()

    def beside(self, saved: Mapping[str, Any] | None) -> LoaderRegistry:
        """Return a registry for a loader that runs at the same time. Only while ``watching``."""
        other = LoaderRegistry(self._context, saved)
        other.observer, other._number = self.observer, len(self._beside)
        self._beside.append(other)
        return other

    def meet(self, loader: Any) -> None:
        """Watch and restore the parts of ``loader``, before any hook of an epoch changes them."""
        for watcher in self._context.parts.add({f"loader {self._number or 0}": loader}):
            if watcher.checkpoint is not None:
                watcher.go_to(watcher.checkpoint)

    def saved_for(self, loader: Any) -> list[Saved]:
        """Return the states that are saved for loaders just like this one, and not claimed yet."""
        kind = describe(loader)
        return [saved for saved in self._unclaimed if (saved["name"], saved["measures"]) == kind]

    def hand_over(self, loader: Any) -> Saved | None:
        """Return the state that is saved for a loader just like this one, if there is only one."""
        if len(alike := self.saved_for(loader)) != 1:
            return None
        self._unclaimed = [each for each in self._unclaimed if each is not alike[0]]
        return alike[0]

    def release(self) -> None:
        """Drop the cursors and their workers."""
        for cursor in self._cursors:
            cursor.release()
        self._forget()

    def pass_over(self, loader: Any, seed: int | None) -> None:
        if seed is None and isinstance(loader, DataLoader):
            self.claim(loader)

    def claim(self, loader: Any) -> None:
        """Restore what an earlier launch saved for ``loader``, without beginning a pass."""
        cursor = self._cursor_for(loader, None, 0)[0]
        cursor.parts.attach(loader)
        sampler_state = cursor.sampler_state
        sampler_state.begin(loader, self._context.registered.values())
        sampler_state.end()

    def open(
        self,
        loader: Any,
        accumulate: int,
        seed: int | None,
        step: int,
        slot: int,
        partition: Partition | None = None,
        running: private.RunningPass | None = None,
    ) -> Iterator[Any]:
        """Begin a pass in an epoch's ``slot``-th loop. A ``partition`` replaces the sampler."""
        self._last = None
        cursor, carried = self._cursor_for(loader, seed, slot)
        cursor.slot, cursor.partition, cursor.running = slot, partition, running
        made_in_loop = isinstance(loader, DataLoader) and loader in self.observer.made_in_loop
        cursor.parts.attach(loader, is_late=True, is_new=made_in_loop)
        if carried is not None and not (carried["varies"] or made_in_loop):
            now = _measures_then(cursor, loader, carried, carried.get("start"))
            self._report_changes(carried["measures"], now, seed)
        cursor.seed = None if seed is None else (seed, step)
        self._open, self._last = cursor, (cursor, loader, accumulate)
        batches = cursor.open(loader, warm=self._note_pass(loader))
        own = cursor.sampler_state.generators.values()
        if carried and any(id(generator) in self.observer.unrestored for generator in own):
            self.observer.report_unrestored()
        return batches

    def resume(
        self,
        loader: Any,
        accumulate: int,
        seed: int | None,
        place: Saved,
        slot: int,
        running: private.RunningPass | None = None,
        carried: Saved | None = None,
    ) -> Iterator[Any]:
        """``carried`` is what was saved for the loader, if another registry has saved it."""
        carried = carried or self._saved["carried"][place["feed"]]
        is_indexed = self._kind_for(loader, seed) is MapStyleCursor
        if (rest := plan_remainder(loader, is_indexed, place, carried["measures"])) is not None:
            return self._resume_resized(loader, accumulate, seed, place, slot, rest)
        cursor, _ = self._cursor_for(loader, seed, slot, carried)
        cursor.running = running
        cursor.parts.attach(loader)
        self._undo_replayed_code(cursor)
        before = {**carried["measures"], "seed": place["seed"] and place["seed"][0]}
        now = {**_measures_then(cursor, loader, carried, place.get("parts")), "seed": seed}
        if carried["kind"] != cursor.kind or before.keys() != now.keys():
            before, now = {"loader": carried["name"]}, {"loader": f"another {cursor.name}"}
        same = self._report_changes(before, now, seed)
        self._report_changes({"accumulate": place["accumulate"]}, {"accumulate": accumulate}, seed)
        if (seeds := place.get("own_seeds")) is not None:  # This rank is new.
            own = differently_seeded(loader, self._context.registered.values(), place, carried)
            place = reseeded(place, {**seeds, **own})
            same = same and not own and "torch" not in seeds
        taken = place["taken"]
        if before.get("batch size") and now.get("batch size"):
            taken = taken * before["batch size"] // now["batch size"]
        cursor.seed = None if seed is None else (seed, place["seed"][1] if place["seed"] else 0)
        self._open, self._last = cursor, (cursor, loader, accumulate)
        cursor.slot = slot
        cursor.partition = (
            Partition(*place["deal"]) if place.get("is_rest") and is_indexed else None
        )
        self._note_pass(loader)
        return cursor.resume(loader, place, taken, same)

    def skip(self, loader: Any, taken: int) -> Iterator[Any]:
        """Begin a pass after ``taken`` batches, where no checkpoint has a position in it."""
        self.open(loader, 1, None, 0, 0)
        assert self._open is not None
        return self._open.resume(loader, self._open.place(loader), taken, same=True)

    def lost_a_worker(self, error: BaseException) -> bool:
        at_boundary = self._open is not None and self._last is not None and self._last[2] == 1
        return at_boundary and isinstance(error, RuntimeError) and "DataLoader worker" in str(error)

    def place(self, *, left: bool = False) -> Saved | None:
        if (place := super().place(left=left)) is None or self._last is None:
            return None
        return {**place, "feed": self._cursors.index(self._last[0])}

    def export(self, in_own_loop: bool) -> Saved:
        if self._number is not None:  # The first registry saves what all have in common.
            return {"carried": self.carried(), "observed": None}
        shared = {"observed": self.observer.export(), "parts": self._context.parts.export()}
        return {"carried": self.carried(), **shared}

    def carried(self) -> list[Saved]:
        """Return what each loader keeps between passes."""
        carried = [cursor.carry(is_open=cursor is self._open) for cursor in self._cursors]
        return carried + self._unclaimed

    def _forget(self) -> None:
        self._cursors, self._open, self._last = [], None, None

    def _undo_replayed_code(self, cursor: LoaderCursor) -> None:
        cursor.parts.reset()

    def _resume_resized(
        self,
        loader: Any,
        accumulate: int,
        seed: int | None,
        place: Saved,
        slot: int,
        rest: Remainder,
    ) -> Iterator[Any]:
        """Finish a pass that began at another world size."""
        step = place["seed"][1] + place["taken"] if place["seed"] else 0
        batches = self.open(loader, accumulate, seed, step, slot, rest.partition)
        assert self._open is not None
        if rest.shortfall:
            warn_for_all(f"this resume is not exact: {rest.shortfall}")
        if rest.taken or rest.is_over:
            start = {**self._open.place(loader), "exhausted": rest.is_over}
            return self._open.resume(loader, start, rest.taken, same=False)
        return batches

    def _cursor_for(
        self, loader: Any, seed: int | None, slot: int, carried: Saved | None = None
    ) -> tuple[LoaderCursor, Saved | None]:
        """Return the cursor of ``loader`` and, if it is new, the state saved for it."""
        for cursor in self._cursors:
            if cursor.loader() is loader and (seed is None or isinstance(cursor, MapStyleCursor)):
                return cursor, None
        private.remove_proxy_iterator(loader)
        kind, (name, measures) = self._kind_for(loader, seed), describe(loader)
        for cursor in self._cursors:
            if type(cursor) is kind and cursor.name == name and cursor.loader_is_gone:
                cursor.replaced(loader)
                return cursor, None
        alike = [saved for saved in self._unclaimed if saved["name"] == name]
        ranks = [(saved["measures"] != measures, saved["slot"] != slot) for saved in alike]
        alike = [saved for saved, rank in zip(alike, ranks, strict=True) if rank == min(ranks)]
        is_known = self._context.parts.has_restored(loader, "dataset")
        is_told_apart = is_known and not loader.persistent_workers if is_loader(loader) else False
        is_unsure = carried is None and len(alike) > 1 and not is_told_apart
        if is_unsure and alike[0]["belongings"]["values"]:
            self._context.warn_inexact(
                f"several loaders of the kind {name} take turns, and cannot be told apart. "
                "Put their generators and samplers in state"
            )
        carried = carried or next(iter(alike), None)
        is_old = carried is not None and carried["kind"] == LoaderCursor.kind and seed is None
        if is_old and kind is MapStyleCursor and private.has_running_workers(loader):
            kind = LoaderCursor  # Release 0.1 read such a loader again.
        self._unclaimed = [saved for saved in self._unclaimed if saved is not carried][:_KEPT]
        self._cursors = [*self._cursors[-_KEPT:], kind(loader, self._context, carried)]
        return self._cursors[-1], carried

    def _kind_for(self, loader: Any, seed: int | None) -> type[LoaderCursor]:
        return _kind_for(loader, seed)

    def _note_pass(self, loader: Any) -> bool:
        if not isinstance(loader, DataLoader):
            return False
        self.observer.tracked.add(loader)
        return loader.persistent_workers and self.observer.begins(loader)

    def _is_followed(self, generator: Any) -> bool:
        cursors = (cursor for each in (self, *self._beside) for cursor in each._cursors)
        found = (g for cursor in cursors for g in cursor.sampler_state.generators.values())
        is_restored = self._context.parts.has_restored(generator)
        return is_restored or any(generator is each for each in found)

    def _report_changes(self, before: Saved, now: Saved, seed: int | None) -> bool:
        """Warn of what has changed in a loader. Return True if nothing has that matters."""
        changes = [
            f"the {name} was {before[name]} and is now {now[name]}"
            for name in before
            if before[name] != now.get(name, before[name])
            if seed is None or name not in _WORKER_MEASURES
        ]
        if changes:
            self._context.warn_inexact(
                f"{'; '.join(changes)}. Training resumes from the same position"
            )
        return not changes


def _measures_then(
    cursor: LoaderCursor, loader: Any, carried: Saved, start: Snapshot | None
) -> Saved:
    """Return the loader's measures, without training's changes since its saved pass began."""
    if (measures := describe(loader)[1]) == carried["measures"]:
        return measures
    with cursor.parts.as_of(start):
        return describe(loader)[1]


def is_plain(loader: Any) -> bool:
    """Return whether ``loader`` makes its batches as ``DataLoader`` itself does."""
    return (
        is_loader(loader)
        and not private.has_own_iteration(loader)
        and not isinstance(loader.dataset, IterDataPipe | MapDataPipe)
    )


def _kind_for(loader: Any, seed: int | None) -> type[LoaderCursor]:
    """Return the fastest class of cursor that can resume ``loader``."""
    if restores_itself(loader) and seed is None:
        return StatefulCursor
    if is_one_shot(loader):
        return IteratorCursor
    if not is_plain(loader):
        return BareStreamCursor if is_library_stream(loader) else LoaderCursor
    if not isinstance(loader.dataset, IterableDataset):
        return MapStyleCursor
    if private.has_running_workers(loader):
        return LoaderCursor
    return (
        StreamCursor if loader.persistent_workers or is_stateful(loader.dataset) else LoaderCursor
    )
