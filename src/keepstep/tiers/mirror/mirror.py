"""The mirror as a ``Tier``: opens it, resumes from it, and waits for its uploads at the end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress

from keepstep._log import warn
from keepstep.errors import ArgumentError, KeepstepError, NoCheckpointError, StorageError
from keepstep.history import exits, records
from keepstep.history.records import LaunchRecord
from keepstep.policy.retention import Retention
from keepstep.rundir import catalog, rollback
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.prune import Consumer
from keepstep.rundir.restore import (
    Restore,
    Resume,
    ResumePoint,
    check_resume,
    committed_folders,
    missing_checkpoint,
)
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.system.deadline import SECONDS_TO_EXIT, seconds_until
from keepstep.tiers.base import Pace, Tier
from keepstep.tiers.mirror.fetch import MirrorFetch
from keepstep.tiers.mirror.identity import MissingMirrorError
from keepstep.tiers.mirror.index import MirrorIndex
from keepstep.tiers.mirror.uploader import Uploader
from keepstep.tiers.nodes.storage import NodeStorage

PATIENCE = 35.0
"""Seconds to wait for a silent mirror, if the launch can continue without it. Retries last 30 s."""


class Mirror(Tier):
    """The tier behind ``mirror=``: a second run directory, in a folder or an object store."""

    def __init__(
        self,
        primary: Storage,
        storage: Storage,
        retention: Retention,
        clock: Clock,
        end_time: float | None,
    ) -> None:
        """Survey the mirror, and raise if the launch cannot continue. Nothing is written yet."""
        if storage.root == primary.root:
            raise ArgumentError(
                f"mirror must be another place than directory; both are {primary.root}"
            )
        self._primary, self._clock, self._end_time = primary, clock, end_time
        self._index = MirrorIndex(storage, primary, retention)
        self._uploader = Uploader(self._index, retention, clock)
        self._launch: int | None = None
        self._flushed = False
        self._fetch: MirrorFetch | None = None
        self._looking = threading.Thread(target=self._look, name="keepstep-mirror", daemon=True)
        self._survey_error: Exception | None = TimeoutError("it does not answer")
        """The outcome of the survey. It is a time-out until the survey has ended."""
        self._can_start_alone = bool(committed_folders(primary))
        self._lack = "lacks a recent checkpoint" if self._can_start_alone else "has no checkpoint"
        if isinstance(primary, NodeStorage):  # All that is whole may be a stale node's.
            self._can_start_alone &= not missing_checkpoint(primary, RunTip.of(primary).record)
        self._looking.start()
        answers = None
        while answers != self._index.answers:  # Keep waiting while the survey makes progress.
            answers = self._index.answers
            self._looking.join(PATIENCE if self._can_start_alone else None)
        if problem := self._survey_error:
            self._continue_without(problem)

    @property
    def tip(self) -> RunTip:
        """The mirror's newest launch record and checkpoint; empty if it is unreachable."""
        return (self._uploader.problem is None and self._index.latest) or RunTip()

    @property
    def location(self) -> str | None:
        """The mirror's path or URL, if the run is known to have written there."""
        problem = self._uploader.problem
        is_used = problem is None or isinstance(problem, MissingMirrorError)
        return self._index.storage.root if is_used else None

    @property
    def has_fetched(self) -> bool:
        has_lost_node = isinstance(self._primary, NodeStorage) and self._primary.has_lost_node
        return has_lost_node or (self._fetch is not None and self._fetch.has_fetched)

    def add_consumer(self, consumer: Consumer) -> None:
        self._index.consumers.append(consumer)

    def check_resume(self, resume: Resume) -> None:
        """Raise if neither tier can honour ``resume``."""
        if self._uploader.problem is not None:
            return
        mirror = self._index.storage
        if resume == "never" and (self._index.held or self._index.unreadable):
            check_resume(mirror, resume)
        try:
            check_resume(self._primary, resume)
        except NoCheckpointError as error:
            folders = (*self._index.held, *self._index.unreadable)
            steps = sorted({catalog.position(folder)[0] for folder in folders})
            if isinstance(resume, int) and (resume in steps or catalog.undone(mirror, resume)):
                return
            if resume != "must" or not steps:
                shown = ", ".join(map(str, steps[-20:])) or "none"
                raise NoCheckpointError(f"{error}. The mirror {mirror.root} has: {shown}") from None

    def open(
        self, open_run: Callable[[Restore], ResumePoint], restore: Restore, resume: Resume
    ) -> ResumePoint:
        """As ``open_run``, but from the better tier. Needs the lock of the run's directory."""
        primary, fetch = self._primary, None
        if self._uploader.problem is None:
            try:
                self._index.lock()
            except OSError as error:
                self._continue_without(error)
            else:
                self._fetch = fetch = MirrorFetch(primary, self._index, resume)
        if fetch is None:
            rollback.start_tracking(primary)
            return open_run(restore)
        opened = fetch.open(open_run, restore)
        fetch.settle(opened[0])
        if fetch.failure is not None:
            self._can_start_alone = True
            self._continue_without(fetch.failure)
        return opened

    def start(self, record: LaunchRecord, pace: Pace) -> None:
        """Start the uploader. A new mirror first gets ``record``, which ties it to this run."""
        self._launch = record.number
        if self._uploader.problem is None and not self.tip.lineage.run:
            try:
                self._index.send_record(record.number, is_own=True)
            except OSError as error:
                self._can_start_alone = True  # A new mirror has nothing that this launch lacks.
                self._continue_without(error)
        self._uploader.start(record.number, pace, after=self._looking.join)

    def pinning(self, checkpoints: Mapping[str, Checkpoint]) -> AbstractContextManager[list[str]]:
        return self._uploader.paused(checkpoints)

    def await_copy(self) -> bool:
        return self._uploader.await_upload()

    def is_up_to_date(self) -> bool:
        return self._uploader.is_up_to_date()

    def offer(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        self._uploader.offer(checkpoints)

    def seconds_to_flush(self, size: int) -> float:
        """Allow for half an upload that is under way, and half as much again for bad luck."""
        return 1.5 * 1.5 * self._uploader.seconds_for(size)

    def stats(self) -> dict[str, float]:
        return self._uploader.stats()

    def flush(self, time_left: Callable[[], float]) -> str | None:
        self._flushed = True
        problem = self._uploader.drain(time_left)
        return problem and (
            f"the newest checkpoints are in {self._primary.root}, but not all are in the mirror "
            f"{self._index.storage.root}: {problem}. The next launch from there uploads them"
        )

    def close(self) -> None:
        """Send the launch's last record, if the checkpoints have been flushed."""
        if self._launch is None:
            self._index.release()
            return
        ended = None
        with suppress(KeepstepError):
            ended = records.read_record(self._primary, self._launch).ended
        try:
            if self._flushed and self._uploader.is_up_to_date():
                give_up = self._clock.now() + PATIENCE
                self._uploader.drain(
                    lambda: min(give_up - self._clock.now(), self._until_deadline())
                )
        finally:
            is_up_to_date = self._uploader.is_up_to_date()
            # The next launch can take over a lease, but a folder stays locked until this is done.
            is_folder = not self._index.storage.has_lease
            self._uploader.stop(
                min(PATIENCE, self._until_deadline()) if is_folder else SECONDS_TO_EXIT
            )
        if ended == "finished" and is_up_to_date:
            exits.note_at_exit(self._index.storage, self._launch)

    def _until_deadline(self) -> float:
        return seconds_until(self._end_time, self._clock)

    def _look(self) -> None:
        try:
            self._index.survey()
            self._survey_error = None
        except Exception as error:
            self._survey_error = error

    def _continue_without(self, problem: Exception) -> None:
        if not isinstance(problem, OSError):
            raise problem
        where = self._index.storage.root
        if not self._can_start_alone:
            raise StorageError.wrapping(
                problem,
                f"cannot use the mirror {where}: {problem}. {self._primary.root} {self._lack}, "
                "and the mirror may have one, so nothing was started",
            )
        self._uploader.problem = problem
        self._index.mark_dirty()
        warn(
            f"cannot use the mirror {where}: {problem}. Continuing with what {self._primary.root} "
            "has; uploads begin when the mirror can be reached"
        )
