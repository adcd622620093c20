"""The passes that the script has under way over one loader, and the iterators that it has of them.

A script's iterator is only a handle. After a resume it is pointed at the saved pass, whichever pass
the set-up had begun with it.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from keepstep.loop.cursor import Saved
from keepstep.torch.data.cursor import LoaderContext, LoaderCursor
from keepstep.torch.data.held import counts
from keepstep.torch.data.observer import LoaderObserver
from keepstep.torch.data.wrapped import UnwrappingRegistry


class HeldIterator(Iterator[Any]):
    """What ``iter(loader)`` returns for a loader that keepstep holds."""

    def __init__(self, draw: Callable[[HeldIterator], Any], loader: Any) -> None:
        self.lane: Lane | None = None
        self.source: Iterator[Any] | None = None
        """The batches. None until the pass is begun or resumed, at the first draw."""
        self.begin: Callable[[], Iterator[Any]] | None = None
        """Begins a pass that replayed code has asked for, and may never draw from."""
        self.facts: Saved = {}
        """How the script came by this pass, to know it again in the next launch."""
        self.moment: tuple[int, bool] | None = None
        """When it was last drawn from."""
        self.counted: int | None = None
        """How many batches an ``enumerate`` around it has counted, if there may be one."""
        self.turn = 0
        """Orders the first draws of all iterators in one step."""
        self.original: Callable[[], Any] = lambda: None
        """Returns torch's iterator, if the script has that one and it leads here."""
        self._draw, self._loader = draw, loader

    def __next__(self) -> Any:
        return self._draw(self)

    def __len__(self) -> int:
        return len(self._loader)

    def count_up_to(self, taken: int) -> None:
        """Have the ``enumerate`` around it count the batches that a resume has skipped."""
        if (behind := taken - (self.counted or 0)) > 0:
            draw, self._draw = self._draw, lambda iterator: None
            counts.count_on(self, behind)
            self._draw, self.counted = draw, taken

    def end(self) -> None:
        self.lane, self.source, self.begin = None, iter(()), None


class Lane(UnwrappingRegistry):
    """Runs one pass over a held loader at a time. A pass beside it needs another lane."""

    def __init__(self, context: LoaderContext, observer: LoaderObserver, saved: Saved | None):
        super().__init__(context, saved and {"carried": saved["carried"], "observed": None})
        self.pending: Saved | None = saved and saved["pass"]
        """The saved pass, until it is resumed. It has no ``place`` if it was exhausted."""
        self.is_loops = False
        """Whether ``run.batches`` has the pass."""
        self.observer = observer
        self._is_restored = saved is not None
        self._iterator: Callable[[], HeldIterator | None] = lambda: None

    @property
    def iterator(self) -> HeldIterator | None:
        found = self._iterator()
        return found if found is not None and found.lane is self else None

    @property
    def draws_at_once(self) -> bool:
        return self.is_loops

    @property
    def is_free(self) -> bool:
        """Whether no batch is left for the script to draw in this lane."""
        if self.is_loops or self.pending is not None:
            return False
        iterator = self.iterator
        return iterator is None or (iterator.begin is None and bool(self.gave_last_batch()))

    def give_to(self, iterator: HeldIterator) -> None:
        if (earlier := self.iterator) is not None:
            earlier.end()
        iterator.lane, iterator.source, iterator.begin = self, None, None
        self._iterator = weakref.ref(iterator)
        if self.pending is not None:
            iterator.facts = dict(self.pending["facts"])

    def count_failure(self) -> None:
        """Count a batch whose loading has raised, as the loader continues with the next."""
        if self._open is not None:
            self._open.taken += 1

    def save(self, lasting: bool) -> Saved:
        """Return the lane's state. A ``lasting`` one stays true while training continues."""
        iterator, saved = self.iterator, self.pending
        if iterator is None and not self.is_loops:
            self.close()
        elif iterator is not None and saved is None:
            if (place := self.place()) is not None and lasting:
                place["own"] = copy.deepcopy(place["own"])  # It may point into the live dataset.
            saved = {"place": place, "facts": dict(iterator.facts)}
        return {"carried": self.carried(), "pass": saved}

    def _note_pass(self, loader: Any) -> bool:
        is_known_warm = super()._note_pass(loader)
        if not self._is_restored:
            return is_known_warm
        self._is_restored = False
        return bool(self._saved["carried"] and getattr(loader, "persistent_workers", False))

    def _undo_replayed_code(self, cursor: LoaderCursor) -> None:
        """A pass is resumed at its first draw, and what the step has set by then must stay."""
