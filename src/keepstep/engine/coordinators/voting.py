"""Agreeing on when to save and stop, with one blocking collective and no thread.

The ranks vote only at steps that they have agreed on. Each rank says what it wants now, and how
many steps may pass until the next vote, so the steps in between need no collective.
"""

from __future__ import annotations

from keepstep.distributed.collective import AllGather
from keepstep.engine.coordinators.base import Coordinator, Vote
from keepstep.engine.frontend import Progress

_REASONS = (None, "interval", "milestone", "request", "end")
"""Where the ranks want a save for different reasons, the later one counts."""


class VotingCoordinator(Coordinator):
    """Has all ranks do what any of them wants. Subclasses decide who writes what."""

    def __init__(self, collective: AllGather) -> None:
        self.size = collective.size
        self._all_gather = collective.all_gather
        self._next_vote = 0

    def must_vote(self, step: int, is_wanted: bool) -> bool:
        return step >= self._next_vote

    def vote(self, at: Progress, own: Vote, after_step: bool) -> Vote:
        numbers = [own.signal, int(own.stop), _REASONS.index(own.save), int(own.retry), own.lease]
        signals, stops, saves, retries, leases = zip(*self._all_gather(numbers), strict=True)
        # A save changes each rank's timings, and so makes its ``lease`` out of date.
        self._next_vote = at.step + (1 if any(saves) else min(leases))
        return Vote(any(stops), _REASONS[max(saves)], max(signals), any(retries))

    def close(self, error: BaseException | None, has_stopped: bool) -> None:
        if has_stopped:
            self._all_gather([0])
