"""Keeping a loader's position from before the batches that a framework has fetched ahead."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from keepstep.loop.cursor import Saved
from keepstep.loop.draw_log import END
from keepstep.objects.rng import RngSet, RngStates


class _BeforeDraw(NamedTuple):
    """The loader's position and the random number generators' states before one draw."""

    number: int
    place: Saved
    rng: RngStates


class Prefetch(Iterator[Any]):
    """One pass over a loader, of which at most ``depth`` draws are ever made ahead of their use.

    Those batches are not stored. A resume goes back to before them, and draws them again.
    """

    def __init__(
        self,
        source: Iterator[Any],
        place: Callable[[], Saved | None],
        rng: RngSet,
        depth: int,
        draws: int = 0,
    ) -> None:
        self.draws = draws
        """The calls of ``next`` in this pass, including those that found it exhausted."""
        self._source, self._place, self._rng = source, place, rng
        self._history: deque[_BeforeDraw] = deque(maxlen=depth)
        self._fetched: deque[Any] = deque()

    def draw_again(self, ahead: Iterable[RngStates]) -> None:
        """Repeat the draws that ``export`` has found ahead. This changes the random states."""
        for offset, states in enumerate(ahead):
            self._rng.set(states)
            self._fetched.append(self._fetch(self.draws + offset))

    def export(self, used: int) -> Saved:
        """Return the position after ``used`` draws, and the random states before each later one."""
        ahead = [before for before in self._history if before.number >= used]
        place = ahead[0].place if ahead else self._place()
        return {"place": place, "ahead": [before.rng for before in ahead]}

    def close(self) -> None:
        """Let go of the loader's iterator. The position can still be exported."""
        self._source = iter(())
        self._fetched.clear()

    def __next__(self) -> Any:
        item = self._fetched.popleft() if self._fetched else self._fetch(self.draws)
        self.draws += 1
        if item is END:
            raise StopIteration
        return item

    def _fetch(self, number: int) -> Any:
        if self._history.maxlen and (place := self._place()) is not None:
            place["own"] = copy.deepcopy(place["own"])  # It may point into the live dataset.
            self._history.append(_BeforeDraw(number, place, self._rng.get()))
        return next(self._source, END)
