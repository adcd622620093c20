"""Passes over a loader that Accelerate or Fabric has wrapped, tracked at the DataLoader inside.

The place of such a pass is that of the DataLoader, with these under the key ``wrapper``:

- ``count``: the number of the pass, and ``used``: how many batches the wrapper has yielded.
- ``ahead``: the random states before each draw that it has made beyond those.
- ``first``: whether Accelerate has begun this pass itself, as it prepared the loader.
- ``ended`` and ``padding``: as in ``Wrapper``.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset

from keepstep.loop.cursor import Saved, length_of
from keepstep.torch.data import private
from keepstep.torch.data.cursor import LoaderContext, LoaderCursor
from keepstep.torch.data.map_style import MapStyleCursor
from keepstep.torch.data.partition import Partition
from keepstep.torch.data.prefetch import Prefetch
from keepstep.torch.data.registry import LoaderRegistry
from keepstep.torch.data.wrappers import Wrapper, unwrapped, wrapper_class
from keepstep.torch.private import RunningPass
from keepstep.torch.rng import CpuRngSet

_UNSTARTED: Saved = {"exhausted": False, "taken": 0, "feed": None, "own": {}, "wrapper": None}
"""The place of a pass that has been asked for, and not yet drawn from."""


class _WrapperPass(Iterator[Any]):
    """Runs the wrapper's own ``__iter__`` over the batches that ``begin`` returns."""

    def __init__(self, wrapper: Wrapper, begin: Callable[[], Prefetch], saved: Saved | None):
        self.wrapper = wrapper
        self.count: int = saved["count"] if saved else 0
        self.used: int = saved["used"] if saved else 0
        self.ended: bool | None = saved["ended"] if saved else None
        self.is_first = saved["first"] if saved else private.has_unused_iterator(wrapper.base)
        self.is_exhausted = False
        self.inner = begin() if saved else None
        self._begin, self._is_resumed = begin, saved is not None
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        wrapper = self.wrapper
        if self.is_exhausted:
            raise StopIteration
        if self._batches is None:
            wrapper.count = self.count = self.count if self._is_resumed else wrapper.count
            if (
                self.ended
            ):  # The wrapper would take this for an empty pass, which it does not count.
                wrapper.count, self.is_exhausted = self.count + 1, True
                raise StopIteration
            self._batches = inspect.unwrap(type(wrapper.loader).__iter__)(wrapper.loader)
        with wrapper.drawing_from(self._inner, self._is_resumed):
            try:
                batch = next(self._batches)
            except StopIteration:
                self.is_exhausted = True
                raise
        self.used, self.ended = self.used + 1, wrapper.has_ended
        return batch

    def place(self, used: int) -> Saved | None:
        if self.inner is None:
            return dict(_UNSTARTED)
        saved = self.inner.export((used + self.wrapper.skips) * self.wrapper.draws_a_batch)
        own: Saved = {"count": self.count, "used": used, "ended": self.ended and used == self.used}
        own.update(ahead=saved["ahead"], padding=self.wrapper.padding, first=self.is_first)
        return saved["place"] and {**saved["place"], "wrapper": own}

    def close(self) -> None:
        self._batches = iter(())
        if self.inner is not None:
            self.inner.close()

    def _inner(self) -> Iterator[Any]:
        if self.inner is None:
            self.inner = self._begin()
        return self.inner


class UnwrappingRegistry(LoaderRegistry):
    """A registry that gives its cursors the DataLoader inside a framework's wrapper."""

    def __init__(self, context: LoaderContext, saved: Mapping[str, Any] | None) -> None:
        super().__init__(context, saved)
        self._rng = CpuRngSet(context.registered)
        self._pass: _WrapperPass | None = None
        self._early: list[Any] = []
        """The first batch of the pass, until the script has it."""
        self._wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By the identity of the DataLoader in each."""

    @property
    def draws_at_once(self) -> bool:
        """Whether the first draw from a new pass follows with no code of the script between."""
        return True

    def open(
        self,
        loader: Any,
        accumulate: int,
        seed: int | None,
        step: int,
        slot: int,
        partition: Partition | None = None,
        running: RunningPass | None = None,
    ) -> Iterator[Any]:
        self._pass, self._early, open_base = None, [], super().open
        if (wrapper := self._wrapper_of(loader)) is None:
            return open_base(loader, accumulate, seed, step, slot, partition, running)
        self._restore_count(wrapper)
        if self.saved_for(wrapper.base):
            self._first_pass(wrapper.base, is_wanted=False)

        def begin() -> Prefetch:
            running = self._first_pass(wrapper.base, is_wanted=True)
            source = open_base(wrapper.base, accumulate, seed, step, slot, None, running)
            return self._prefetch(wrapper, source, 0)

        self._pass = made = _WrapperPass(wrapper, begin, None)
        if not self.draws_at_once:
            return made
        # The position before the first batch is known only once the wrapper has begun its pass.
        self._early = early = list(islice(made, 1))
        return chain((early.pop() for _ in early[:]), made)

    def resume(
        self,
        loader: Any,
        accumulate: int,
        seed: int | None,
        place: Saved,
        slot: int,
        running: RunningPass | None = None,
        carried: Saved | None = None,
    ) -> Iterator[Any]:
        self._pass, self._early = None, []
        if "wrapper" in place and place["wrapper"] is None:
            return self.open(loader, accumulate, seed, 0, slot)
        if "wrapper" not in place or (wrapper := self._wrapper_of(loader)) is None:
            return super().resume(loader, accumulate, seed, place, slot, running, carried)
        own, base = dict(place["wrapper"]), wrapper.base
        wrapper.set_epoch(own["count"])
        running = self._first_pass(base, own["first"] and "resized" not in place)
        source = super().resume(base, accumulate, seed, place, slot, running, carried)
        inner = self._prefetch(wrapper, source, taken := super().taken)
        if "resized" in place or taken != place["taken"]:
            is_over = "resized" in place and bool(own["ended"])
            own.update(used=taken // wrapper.draws_a_batch, ended=is_over)
        else:
            wrapper.padding = own["padding"]
            inner.draw_again(own["ahead"])
        self._pass = _WrapperPass(wrapper, lambda: inner, own)
        return self._pass

    def pass_over(self, loader: Any, seed: int | None) -> None:
        if (wrapper := self._wrapper_of(loader)) is not None:
            self._restore_count(wrapper)
            self._first_pass(loader := wrapper.base, is_wanted=False)
        super().pass_over(loader, seed)

    def hand_over(self, loader: Any) -> Saved | None:
        return super().hand_over(unwrapped(loader))

    @property
    def taken(self) -> int:
        if self._pass is None or self._open is None:
            return super().taken
        return self._pass.used - len(self._early)

    @property
    def length(self) -> int | None:
        length = super().length
        return length and (length if self._pass is None else length_of(self._pass.wrapper.loader))

    def gave_last_batch(self) -> bool | None:
        if (wrapped := self._pass) is not None and wrapped.inner is None:
            return wrapped.is_exhausted
        if wrapped is None or wrapped.ended is None or self._open is None:
            return super().gave_last_batch()
        return wrapped.ended

    def place(self, *, left: bool = False) -> Saved | None:
        if (wrapped := self._pass) is None:
            return super().place(left=left)
        if self._open is None and wrapped.inner is not None and not left:
            return None
        return wrapped.place(wrapped.used - len(self._early))

    def close(self) -> None:
        super().close()
        if (wrapped := self._pass) is not None:
            wrapped.close()
            if wrapped.is_exhausted or wrapped.inner is None:
                self._pass = None

    def carried(self) -> list[Saved]:
        carried = super().carried()
        for saved, cursor in zip(carried, self._cursors, strict=False):
            if (wrapper := self._wrapper_of(self._wrappers.get(id(cursor.loader())))) is not None:
                saved["passes"] = wrapper.count
        return carried

    def begun_elsewhere(self) -> list[str]:
        """Return the names of the untracked loaders that have used up their first pass.

        Accelerate begins that pass as it prepares torchdata's loader, so it draws no seed later.
        A validation loader must not get it a second time after a resume.
        """
        found = self._untracked().items()
        return [name for name, base in found if not private.has_unused_iterator(base)]

    def drop_first_passes(self, names: Collection[str]) -> None:
        for name, base in self._untracked().items() if names else ():
            if name in names and private.has_unused_iterator(base):
                private.take_unused_iterator(base)

    def _untracked(self) -> dict[str, Any]:
        parts = ((name, each.part()) for name, each in self._context.parts.watched.items())
        bases = ((name, unwrapped(part)) for name, part in parts if wrapper_class(part))
        tracked = self.observer.tracked
        return {name: x for name, x in bases if private.is_torchdata(x) and x not in tracked}

    def _forget(self) -> None:
        super()._forget()
        self._pass = None

    def _kind_for(self, loader: Any, seed: int | None) -> type[LoaderCursor]:
        if id(loader) not in self._wrappers or not private.is_torchdata(loader):
            return super()._kind_for(loader, seed)
        # Its state lacks the order of torch's own samplers, which Accelerate gives it.
        return LoaderCursor if isinstance(loader.dataset, IterableDataset) else MapStyleCursor

    def _wrapper_of(self, loader: Any) -> Wrapper | None:
        """Return None also for a wrapper that the checkpoint knows only from the outside."""
        if (kind := wrapper_class(loader)) is None:
            return None
        names = (*(saved["name"] for saved in self._unclaimed), *(x.name for x in self._cursors))
        if type(loader).__name__ in names:
            return None
        wrapper = kind(loader)
        self._wrappers[id(wrapper.base)] = loader
        return wrapper

    def _restore_count(self, wrapper: Wrapper) -> None:
        """Restore the count of a wrapper that is not among the parts that are known by name."""
        is_named = self._context.parts.known.name_of(wrapper.loader) is not None
        if not (is_named or wrapper.count or wrapper.base in self.observer.made_in_loop):
            wrapper.count = next((x.get("passes", 0) for x in self.saved_for(wrapper.base)), 0)

    def _first_pass(self, base: Any, is_wanted: bool) -> RunningPass | None:
        """Return the pass that Accelerate has begun in preparing torchdata's loader, or drop it."""
        if not private.has_unused_iterator(base):
            return None
        if not is_wanted and base not in self.observer.made_in_loop:
            private.drop_unused_iterator(base)
        elif not isinstance(base.dataset, IterableDataset):
            return RunningPass(private.take_unused_iterator(base))
        return None

    def _prefetch(self, wrapper: Wrapper, source: Iterator[Any], draws: int) -> Prefetch:
        place = super().place
        return Prefetch(source, lambda: place(left=True), self._rng, wrapper.reads_ahead, draws)
