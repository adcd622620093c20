"""Tracks the position of the loader inside Accelerate's wrapper, which prefetches one batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from keepstep.loop.cursor import Saved
from keepstep.torch.data.wrappers import AccelerateWrapper, StandIn, wrapper_class
from keepstep.trainers.session import Session


class Loader:
    """One pass over a Trainer's loader, whose position can be exported and resumed."""

    def __init__(self, session: Session, name: str, loader: Any) -> None:
        self.used = 0
        """The batches that the Trainer has taken in this epoch."""
        self._loader = loader
        self._rank = session.ranks.rank
        is_wrapped = wrapper_class(loader) is AccelerateWrapper
        self._wrapper = wrapper = AccelerateWrapper(loader) if is_wrapped else None
        self._dispatches = wrapper is not None and wrapper.dispatches
        self._draws_a_batch = wrapper.draws_a_batch if wrapper else 1
        base, reads_ahead = (wrapper.base, wrapper.reads_ahead) if wrapper else (loader, 0)
        self._tracked = session.track(name, base, reads_ahead)

    @contextmanager
    def tracked(self) -> Iterator[Any]:
        """Yield the object that the Trainer must iterate for this pass to be tracked."""
        with closing(self._tracked) as tracked:
            if self._wrapper is None:
                yield StandIn(tracked.loader, tracked.__iter__)
                return
            with self._wrapper.drawing_from(tracked.__iter__, resumed=False):
                yield self._loader

    @property
    def has_ended(self) -> bool:
        """Whether Accelerate's wrapper has yielded the last batch of the pass."""
        return self._wrapper is not None and self._wrapper.has_ended

    def skip(self, batches: int, epoch: int) -> None:
        """Skip ``batches``, for a checkpoint of the Trainer's own, which has only that count."""
        self._set_epoch(epoch)
        self._tracked.skip(0 if self._dispatches and self._rank else batches * self._draws_a_batch)
        self.used = batches

    def export(self) -> Saved:
        saved = {"used": self.used, "pass": self._tracked.export(self.used * self._draws_a_batch)}
        return {**saved, "padding": self._wrapper and self._wrapper.padding}

    def resume(self, saved: Saved, epoch: int) -> None:
        self._set_epoch(epoch)
        self._tracked.resume(saved["pass"])
        self.used = saved["used"]
        if self._wrapper is not None and saved["pass"] is not None:
            self._wrapper.padding = (
                None if "resized" in saved["pass"]["place"] else saved.get("padding")
            )
        if saved["pass"] is not None and not self._dispatches:  # A new batch size shifts the count.
            self.used += self._tracked.draws - saved["pass"]["place"]["taken"]

    def _set_epoch(self, epoch: int) -> None:
        """Call ``set_epoch`` early: the Trainer calls it only after a resumed pass has begun."""
        wrapped_sampler = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", 0)
        for owner in (self._loader, wrapped_sampler):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
