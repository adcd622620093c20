"""The interface of a tier: a second place that holds copies of a run's checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from keepstep.history.records import LaunchRecord
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.prune import Consumer
from keepstep.rundir.restore import Restore, Resume, ResumePoint


class Pace(Protocol):
    """Chooses how often a tier copies, from what its copies cost. Any thread may call it."""

    def period(self) -> float:
        """Return how old the tier's newest checkpoint may get, in seconds."""

    def began(self) -> None: ...

    def ended(self, seconds: float | None) -> None:
        """Note that the copy has ended after ``seconds``, or with None that it has failed."""


class Tier(Consumer, Protocol):
    """Copies checkpoints out of the run directory, and back into it at a launch's start.

    A launch calls ``check_resume``, ``open``, ``start``, ``flush`` and ``close`` in that order.
    Training never waits for a tier, except in ``flush`` and ``await_copy``.
    """

    @property
    def tip(self) -> RunTip:
        """The newest launch record and checkpoint there; empty if the tier is out of reach."""

    @property
    def location(self) -> str | None:
        """The tier's path or URL, if the run is known to have written there."""

    @property
    def has_fetched(self) -> bool:
        """Whether ``open`` found a checkpoint or a launch that the run directory had lost."""

    def add_consumer(self, consumer: Consumer) -> None:
        """Offer the tier's own copies to ``consumer``, and keep those that it needs."""

    def check_resume(self, resume: Resume) -> None:
        """Raise if neither the tier nor the run directory can honour ``resume``. Write nothing."""

    def open(
        self, open_run: Callable[[Restore], ResumePoint], restore: Restore, resume: Resume
    ) -> ResumePoint:
        """Return ``open_run(restore)``, after fetching any better checkpoint that the tier has."""

    def start(self, record: LaunchRecord, pace: Pace) -> None:
        """Begin to copy in the background. ``record`` is in the run directory by now."""

    def await_copy(self) -> bool:
        """Wait a moment for the copies that are due. Return False if none is making progress."""

    def is_up_to_date(self) -> bool:
        """Return whether the tier has all that it should have of the checkpoints on offer."""

    def flush(self, time_left: Callable[[], float]) -> str | None:
        """Wait until the tier has the newest checkpoint. Otherwise return what has gone wrong."""

    def seconds_to_flush(self, size: int) -> float:
        """Return a safe estimate for ``flush`` after a checkpoint of ``size`` bytes."""

    def stats(self) -> dict[str, float]:
        """Return the figures to add to ``run.stats``."""

    def close(self) -> None:
        """Stop copying and unlock. It is called also where ``open`` has failed."""
