"""A launch's measurements: when it saved, and how long its steps and saves took."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

MOST_SAVE_EVENTS = 64
_NEWEST = 16
"""The newest events are never dropped, as a resume or a fallback returns to one of them."""


@dataclass(frozen=True)
class Timings:
    """A launch's measured times, in seconds. None means not measured yet."""

    step_time: float | None = None
    stall: float | None = None
    excess: float | None = None
    """The total time by which one background write slows the steps that overlap it."""
    write_time: float | None = None
    longest_gap: float = 0.0
    """The longest recent time between two steps, as for the code before or after the batch loop."""
    upload_cost: float | None = None
    """The total time by which one upload to the mirror slows the steps that overlap it."""
    upload_time: float | None = None

    @property
    def save_cost(self) -> float | None:
        return None if self.stall is None else self.stall + (self.excess or 0.0)


class SaveEvent(NamedTuple):
    """The moment of a snapshot. It is stored as a list, to keep the record small."""

    step: int
    uptime: float
    saving: float
    """How much of ``uptime`` had gone to saving."""
    interval: int
    """The policy's interval at that time; 0 if there was none."""


def with_event(marks: tuple[SaveEvent, ...], mark: SaveEvent) -> tuple[SaveEvent, ...]:
    """Append an event. Over the limit, drop the most crowded one, so the rest spread evenly."""
    marks = (*marks, mark)
    if len(marks) <= MOST_SAVE_EVENTS:
        return marks
    older = range(1, len(marks) - _NEWEST)
    crowded = min(older, key=lambda at: marks[at + 1].uptime - marks[at - 1].uptime)
    return marks[:crowded] + marks[crowded + 1 :]


class Stopwatch:
    """Adds up the time spent in ``running``. One thread runs it, and any may always read it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._state: tuple[float, float | None] = 0.0, None

    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + self._now() - since

    @contextmanager
    def running(self) -> Iterator[None]:
        self._state = self.seconds(), self._now()
        try:
            yield
        finally:
            self._state = self.seconds(), None
