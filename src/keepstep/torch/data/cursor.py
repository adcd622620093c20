"""The cursor that works for any loader, and is the base of the faster ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch.utils.data import DataLoader, IterableDataset, Subset

from keepstep._log import WarnOnce, warn_for_all
from keepstep.interop.mismatch import listed
from keepstep.loop.cursor import CursorContext, DataCursor, Saved, length_of
from keepstep.torch import private
from keepstep.torch.copy.devices import Devices
from keepstep.torch.data import limits
from keepstep.torch.data.fingerprint import TorchDrawLog, fingerprint
from keepstep.torch.data.loader_hooks import start_without_seed_draw
from keepstep.torch.data.partition import Partition, partition_of, replicas_of
from keepstep.torch.data.parts import LoaderParts, Parts, Snapshot
from keepstep.torch.data.sampler_state import SamplerState
from keepstep.torch.data.workers import again_if_empty
from keepstep.torch.rng import TorchRngSet


@dataclass(frozen=True)
class LoaderContext(CursorContext):
    """Adds what a cursor needs to tell a loader's own random number generators from the state's."""

    registered: Mapping[str, Any]
    """The random number generators in ``state``."""
    devices: Devices
    parts: Parts = field(default_factory=Parts)
    drawing: list[LoaderCursor] = field(default_factory=list)
    """The cursors that are inside their loader's code, the innermost last."""
    iterators: dict[int, str] = field(default_factory=dict)
    """The variables that hold an iterator as the first loop begins, by its identity."""
    twins: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """For a subclass of DataLoader, the held one that has its workers."""
    warn: WarnOnce = field(default_factory=lambda: WarnOnce(warn_for_all))


def describe(loader: Any) -> tuple[str, dict[str, Any]]:
    """Return the loader's kind, and the ``measures``: the settings that a position relies on."""
    if not isinstance(loader, DataLoader):
        return type(loader).__name__, {"length": length_of(loader)}
    measures = {
        "dataset length": length_of(loader.dataset),
        "batch size": getattr(loader.batch_sampler, "batch_size", loader.batch_size),
        "worker count": loader.num_workers,
        "persistent_workers": bool(loader.persistent_workers),
        "drop_last": bool(loader.drop_last),
    }
    if not isinstance(loader.dataset, IterableDataset):
        measures["sampler"] = type(loader.sampler).__name__
    if isinstance(loader.dataset, Subset):  # An unseeded random_split differs at each launch.
        measures["checksum of the subset"] = fingerprint(loader.dataset.indices)
    plain = {k: v if isinstance(v, int | str) else None for k, v in measures.items()}
    return f"{type(loader).__name__}({type(loader.dataset).__name__})", plain


class LoaderCursor(DataCursor):
    """A cursor that also restores what a loader keeps between passes: samplers and random states.

    ``carry`` exports that state, and the next launch gives it to the constructor as ``carried``.
    """

    _log_type = TorchDrawLog
    _context: LoaderContext
    kind: ClassVar[str] = "Feed"
    """Identifies the class in checkpoints. Never change it, even if the class is renamed."""
    reads_again: ClassVar[bool] = True
    """Whether a resume reads the loader again from the start of its pass."""
    follows_workers: ClassVar[bool] = False
    """Whether the state of workers that outlive a pass is saved."""

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(context, TorchRngSet(context.registered, context.devices))
        self.name, self.measures = describe(loader)
        self.varies = bool(carried and carried["varies"])
        """Whether the script is known to rebuild this loader with other ``measures``."""
        self.parts = LoaderParts(context.parts, carried.get("parts", {}) if carried else {})
        self.sampler_state = SamplerState(
            carried and carried["belongings"], context.devices, self.parts.has_restored
        )
        self.inner: dict[str, Saved] = {}
        """The held loaders that this pass draws from, as they were before it did."""
        self.running: private.RunningPass | None = None
        """The pass, if the script has begun it before keepstep saw the loader."""
        self._seen: Snapshot | None = carried.get("seen") if carried else None
        """The parts as the persistent workers have them, who see no later change."""
        self._drawn_before = carried.get("drawn") if carried else None
        self.slot = 0
        self.reused = False
        """Whether this pass runs on workers that an earlier pass started."""
        self.seed: tuple[int, int] | None = None
        self.partition: Partition | None = None
        """The samples of this pass, if it finishes one that began at another world size."""
        self._restarted = carried is not None
        self._is_new = carried is None
        self._carried: Saved = carried["own"] if carried and carried["kind"] == self.kind else {}
        self.loader = _reference(loader)

    def replaced(self, loader: Any) -> None:
        """Track ``loader``, which the script has built in place of the old one."""
        self.loader = _reference(loader)
        self.varies |= describe(loader)[1] != self.measures

    @property
    def loader_is_gone(self) -> bool:
        """Whether the loader has been freed. True if no weak reference can tell."""
        return not isinstance(self.loader, weakref.ref) or self.loader() is None

    def open(self, loader: Any, warm: bool = False) -> Iterator[Any]:
        """Begin a pass. ``warm`` says that its workers would be running but for a restart."""
        # The script's set-up may have started them again.
        is_started = isinstance(loader, DataLoader) and private.has_running_workers(loader)
        with self._inside():
            if (warm or (self._restarted and is_started)) and self.running is None:
                self._warm_up(loader)
            self._prepare(loader, None)
            self._restarted = False
            source = self._open_pass(loader)
        self._carried = {}
        if self.sampler_state.loaded_state:
            source = again_if_empty(source, lambda: self._begin(loader))
        return self._finished(source, loader)

    def resume(self, loader: Any, place: Saved, taken: int, same: bool) -> Iterator[Any]:
        """Continue after ``taken`` batches. ``same`` is false if the ``measures`` have changed."""
        is_persistent = getattr(loader, "persistent_workers", False)
        now = self.parts.snapshot(also=place.get("parts"))
        with self._inside():
            if place["reused"] and is_persistent and self.running is None:
                self._warm_up(loader)
            self.parts.go_to(place.get("parts", {}))
            self._prepare(loader, place["belongings"])
            self.inner = dict(place.get("inner", {}))
            source = self._resume_pass(loader, place, taken, same)
        self._restarted = False
        self._carried = {}
        self.sampler_state.write(place["now"])
        at = place["taken"], place["exhausted"]
        self.parts.catch_up(now, is_behind=(self._drawn_before or at) != at)
        return self._finished(source, loader)

    def close(self) -> None:
        self.parts.end()
        self.sampler_state.reordering.is_watching = False
        self._warn_of_limits()
        self.sampler_state.end()

    def release(self) -> None:
        """Leave the loader as it was before this cursor, for another to take."""
        private.remove_proxy_iterator(self.loader())

    def place(self, loader: Any) -> Saved:
        """Return what ``resume`` needs to continue the pass from here.

        The keys are part of the format: ``deal`` is the partition, ``hands`` the sampler's number
        of replicas, and ``belongings`` the sampler state at the start of the pass. ``joined``
        tells how far the script had taken a pass that it began itself.
        """
        sampler_state = self.sampler_state
        return {
            **super().place(loader),
            "reused": self.reused,
            "seed": self.seed,
            "deal": (partition := self.partition or partition_of(loader)) and tuple(partition),
            "is_rest": self.partition is not None,
            "hands": replicas_of(loader),
            "belongings": sampler_state.at_start(),
            "now": sampler_state.at_end() if self.exhausted else self._now(),
            "parts": self.parts.start,
            "inner": dict(self.inner),
            "joined": self.running and (self.running.ordered,),
        }

    def carry(self, is_open: bool) -> Saved:
        """Return what the loader keeps between passes. ``is_open`` is true during a pass."""
        if is_open:
            self._warn_of_limits()
        return {
            "kind": self.kind,
            "name": self.name,
            "measures": self.measures,
            "varies": self.varies,
            "slot": self.slot,
            "belongings": self.sampler_state.export(),
            "own": self._own_carry(is_open),
            "parts": self.parts.export(),
            "start": {} if is_open else self.parts.start,
            "seen": self._seen,
            "drawn": (self.taken, self.exhausted),
        }

    def _warn_of_limits(self) -> None:
        """Say what a resume would get wrong, in the launch that first uses the loader."""
        loader, warn = self.loader(), self._context.warn
        if not self._is_new or loader is None:
            return
        if not (self.follows_workers or self._has_twin(loader)) and limits.keeps_workers(loader):
            warn(limits.describe_workers(loader, self.name))
        if data := self.sampler_state.unsaved_data(self.parts.saves):
            warn(limits.describe_data(data, self.name))
        if self._log.outgrows(self.length) and (part := limits.part_with_memory(loader)):
            warn(limits.describe_shared_generator(part))

    def _prepare(self, loader: Any, start: Any) -> None:
        registered = self._context.registered
        self.sampler_state.begin(loader, registered.values(), start)
        if self._restarted and (reordered := self.sampler_state.unrestored_data()):
            self._context.warn_inexact(
                f"this {self.name} changes its {listed(reordered)} from pass to pass, and data is "
                "not saved, so its order starts over. Have it shuffle indices instead"
            )
        self.parts.begin()
        self.inner = {}
        generators = {**registered, **self.sampler_state.generators}
        self._generators = TorchRngSet(generators, self._context.devices)
        self.taken, self.exhausted = 0, False
        self.measures = describe(loader)[1]
        # Asking a stream's loader would make torch warn later, if the answer was an estimate.
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self.length = None if is_stream else length_of(loader)
        self.reused = isinstance(loader, DataLoader) and private.has_running_workers(loader)

    def _finished(self, source: Iterator[Any], loader: Any) -> Iterator[Any]:
        """Return the batches of a pass that has been set up."""
        if not self.reused and getattr(loader, "persistent_workers", False):
            self._seen = self.parts.start
        return self._counted(source if type(loader) in (list, tuple, range) else self._own(source))

    def _own(self, source: Iterator[Any]) -> Iterator[Any]:
        """Mark the draws from ``source`` as this cursor's, and not the script's."""
        drawing = self._context.drawing
        while True:
            drawing.append(self)
            try:
                batch = next(source)
            except StopIteration:
                return
            finally:
                drawing.pop()
            yield batch

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._context.drawing.append(self)
        try:
            yield
        finally:
            self._context.drawing.pop()

    def _first_batches(self, loader: Any) -> Iterator[Any]:
        if self.running is None:
            return self._begin(loader)
        self.taken = self.running.yielded
        return self._join(loader, self.running, None)

    def _later_batches(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        if self.running is None:
            return self._skip(loader, own)
        return self._join(loader, self.running, own)

    def _join(self, loader: Any, running: private.RunningPass, own: Saved | None) -> Iterator[Any]:
        """Return the batches after the first ``taken``, of a pass that the script has begun."""
        self._log.draws = running.yielded
        return self._read_again(running, first=running.yielded)

    def _as_workers_saw(self) -> AbstractContextManager[None]:
        return self.parts.as_of(self._seen)

    def _after_batch(self) -> None:
        if (reordering := self.sampler_state.reordering).is_watching:
            reordering.after_batch(self.sampler_state.data)

    def _warm_up(self, loader: Any) -> None:
        """Start the persistent workers that an uninterrupted run would have by now."""
        if self._has_twin(loader):
            return
        if not private.has_running_workers(loader):
            with self._as_workers_saw():
                start_without_seed_draw(loader)
        self._warn_of_workers()

    def _has_twin(self, loader: Any) -> bool:
        return isinstance(loader, DataLoader) and loader in self._context.twins

    def _warn_of_workers(self) -> None:
        self._context.warn_inexact(
            f"if the persistent workers of this {self.name} draw random numbers, those differ now. "
            "They are restored for a plain DataLoader, and over a stream only if the with block "
            "starts them"
        )

    def _now(self) -> Any:
        return self.sampler_state.now()

    def _own_carry(self, is_open: bool) -> Saved:
        return {}


def _reference(loader: Any) -> Callable[[], Any]:
    """Return a weak reference if possible, so that dropping a loader ends its workers."""
    try:
        return weakref.ref(loader)
    except TypeError:
        return lambda: loader
