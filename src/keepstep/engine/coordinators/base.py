"""The interface between a launch and the other ranks of its job."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from keepstep.engine.frontend import Progress
from keepstep.engine.locked_run import LockedRun
from keepstep.engine.settings import Settings
from keepstep.engine.writer import Destination
from keepstep.rundir.restore import Restore, ResumePoint
from keepstep.snapshot.snapshot import EncodedState
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.tiers.nodes.discovery import join_nodes

LONGEST_LEASE = 1 << 20


class Vote(NamedTuple):
    """What one rank wants at a boundary, or what all ranks have agreed to do there."""

    stop: bool = False
    save: str | None = None
    """The reason for a save, if one is wanted."""
    signal: int = 0
    """The number of the stop signal that has come, or 0."""
    retry: bool = False
    """Whether a failed write that all ranks took part in is due to be repeated or given up."""
    is_timed: bool = False
    """Whether only the clock asks for the save, so that a later step would do as well."""
    is_urgent: bool = False
    """Whether the ranks must vote at this very step, even if this rank wants nothing."""
    lease: int = LONGEST_LEASE
    """How many steps may pass before this rank could want anything."""


class Coordinator(Protocol):
    """Decides, with the other ranks, which checkpoint to resume, and when and what to save.

    Every method but ``must_vote`` may communicate, so all ranks call them in the same order. The
    defaults are right for a rank that has a run directory to itself.
    """

    size: int
    """The number of ranks."""
    commits_jointly: bool = False
    """Whether all ranks write one checkpoint, so that none may retry a failed write alone."""

    def join(self, storage: Storage, settings: Settings) -> Storage:
        """Return the job's run directory, of which ``storage`` may be only this node's part."""
        return join_nodes(storage, settings.mirror)

    def open(
        self, storage: Storage, settings: Settings, clock: Clock, restore: Restore
    ) -> tuple[ResumePoint, LockedRun | None]:
        """Restore the same step on all ranks. Only a rank that holds the lock gets a run."""
        run = LockedRun(storage, settings, clock, restore)
        return run.resume_point, run

    def destination(self, storage: Storage, run: LockedRun | None) -> Destination:
        """Return where this rank's writer puts its snapshots."""
        assert run is not None
        return run.manager

    def start(self, wake: Callable[[], None]) -> None:
        """Note that the launch is open. Any thread may call ``wake`` to ask for a boundary."""
        return None

    def start_at(self, step: int) -> None:
        """Note the step that training continues from."""
        return None

    def must_vote(self, step: int, is_wanted: bool) -> bool:
        """Return whether ``vote`` is due, given whether this rank wants it. Called at each step."""
        return is_wanted

    def vote(self, at: Progress, own: Vote, after_step: bool) -> Vote | None:
        """Return what all ranks do at this boundary.

        If ``after_step`` is true, the answer may be None instead: the ranks vote at a later step.
        """
        return own

    def select(self, encode: Callable[[], EncodedState]) -> EncodedState:
        """Call ``encode``, and return the part of the state that this rank copies."""
        return encode()

    def writer_idle(self) -> None:
        """Note that this rank has no write under way."""
        return None

    def close(self, error: BaseException | None, has_stopped: bool) -> None:
        """Leave the job. A launcher ends all ranks when one exits, so this may wait for them."""
        return None


class Solo(Coordinator):
    """Coordinates a single process, which needs no agreement."""

    size = 1
