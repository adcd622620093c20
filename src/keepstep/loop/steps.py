"""What a loop knows of the current step, for scripts that save or break before its work."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from keepstep.objects.rng import RngSet, RngStates

Place = dict[str, Any] | None
_SLOW = 0.002
"""Seconds of CPU time. A stream with a large state takes longer to report its position."""
_MOST_SLOW = 3


class StepActivity:
    """Tells whether the current step has done work. This base class assumes so when in doubt."""

    def watching(self, current_step: Callable[[], int]) -> AbstractContextManager[None]:
        """Return a context for the length of the run, in which the framework may be hooked."""
        return nullcontext()

    def begin_loop(self, may_ask: bool) -> None:
        """Start watching. ``may_ask`` says whether ``has_worked`` is likely to be asked."""

    def end_step(self) -> None:
        """Note a completed step. Called at each step."""

    def has_worked(self, is_idle: bool = False) -> bool:
        """Return whether the step has done work. ``is_idle`` says that its code could not."""
        return not is_idle

    def lacks_updates(self) -> bool:
        """Return whether the step has begun its work, and made fewer updates than any before it."""
        return False

    def export(self) -> Any:
        """Return what has been learned of whole steps, so that each launch judges a step alike."""
        return None

    def carried_gradients(self) -> dict[str, list[int]]:
        """Return the gradients that steps have been seen to leave for the next, by optimizer."""
        return {}

    def expect_gradients(self, carried: Mapping[str, Sequence[int]]) -> None:
        """Take over what ``carried_gradients`` returned in an earlier launch."""


class StepStart:
    """Keeps the random states and the loader's position from the start of the current step."""

    def __init__(self, rng: RngSet) -> None:
        self.rng: RngStates | None = None
        """The random states, or None while nothing is kept."""
        self.place: Place = None
        """The loader's position before the step's batch was drawn."""
        self._generators = rng
        self._slow_in_a_row = 0

    @property
    def is_too_slow(self) -> bool:
        """Whether the loader is so slow to report its position that nothing is kept any more."""
        return self._slow_in_a_row >= _MOST_SLOW

    def forget(self) -> None:
        self.rng = self.place = None

    def keep(self, place: Callable[[], Place], in_full: bool) -> None:
        """Keep the state as it is now. ``in_full`` asks for all that ``rewound`` needs."""
        self.forget()
        if self.is_too_slow:
            return
        began = time.thread_time()
        if (found := place()) is not None:
            found["own"] = copy.deepcopy(found["own"])  # It may point into the live dataset.
        self._slow_in_a_row = (self._slow_in_a_row + 1) * (time.thread_time() - began > _SLOW)
        self.rng, self.place = self._generators.get(), found

    def can_rewind(self) -> bool:
        """Return whether ``rewound`` can undo all that has changed since the step's start."""
        return False

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Make the state what it was at the step's start, for the length of the block."""
        assert self.rng is not None
        with self._generators.preserved():
            self._generators.set(self.rng)
            yield
