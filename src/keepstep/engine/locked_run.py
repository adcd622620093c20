"""Locking a run directory and its mirror, and resuming from the newest valid checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from shlex import quote

from keepstep._log import warn
from keepstep.engine.memory_directory import COPIES
from keepstep.engine.on_save import SaveCallback
from keepstep.engine.settings import Settings
from keepstep.errors import KeepstepError, StorageError
from keepstep.history import records
from keepstep.history.records import LaunchRecord
from keepstep.policy.retention import NewestOnly
from keepstep.rundir import catalog, commit, native_names, rollback
from keepstep.rundir.lineage import RunTip, continue_lineage, went_back
from keepstep.rundir.manager import CheckpointManager
from keepstep.rundir.prune import Consumer, Pruner
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.restore import (
    Restore,
    Resume,
    ResumePoint,
    check_resume,
    committed_folders,
    report_missing,
    resume_run,
)
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage
from keepstep.system.clock import Clock
from keepstep.system.deadline import seconds_until
from keepstep.tiers.base import Pace, Tier
from keepstep.tiers.mirror.mirror import Mirror
from keepstep.tiers.nodes.storage import NodeStorage

_WAIT_WHEN_STOPPING = 120.0
_UPLOADS_WHEN_STOPPING = 4 / 3
"""With the margin of ``seconds_to_flush``, this makes three times an upload."""


class CheckpointChooser:
    """Chooses the checkpoint to resume from, where one process decides for the whole run."""

    def choose(
        self, storage: Storage, resume: Resume, before: LaunchRecord | None, restore: Restore
    ) -> CheckpointReader | None:
        """Restore the checkpoint that ``resume`` asks for. ``before`` is the last launch."""
        report_missing(storage, before, resume)
        tidy_all(storage)
        return resume_run(storage, resume, restore)

    def next_series(self, storage: Storage) -> int:
        """Return the series number for the checkpoints of a launch that has restored nothing."""
        present = committed_folders(storage)
        return catalog.series_of(present[-1]) + 1 if present else 0


class LockedRun:
    """A run directory, and its second tier if it has one, locked for one launch.

    The constructor takes the locks and restores a checkpoint, if there is one. A launch that it
    refuses leaves no folder behind, and does not take an object store's lease from a live job.
    """

    def __init__(
        self,
        storage: Storage,
        settings: Settings,
        clock: Clock,
        restore: Restore,
        chooser: CheckpointChooser | None = None,
    ) -> None:
        self._nodes = nodes = storage if isinstance(storage, NodeStorage) else None
        if nodes is not None:
            nodes.survey()
        self._tier = tier = _open_tier(storage, settings, clock)
        self._clock, self._end_time = clock, settings.end_time
        self._is_transient = tier is not None and storage.is_in_memory
        """Whether the directory only holds what the tier lacks, and the newest checkpoint."""
        self._has_flushed = False
        if tier is None and (mirror := catalog.holder_of(storage)) is not storage:
            what = "one node's directory" if catalog.NODE in storage.list("") else "in memory"
            raise KeepstepError(
                f"{storage.root} is {what}, and has left its checkpoints to its mirror. "
                f"Give mirror={mirror.root!r} to continue that run, or give a new directory"
            )
        resume = _resume(storage, settings.resume, tier)
        if tier is not None:
            tier.check_resume(resume)
        elif storage.has_lease or not storage.list(""):
            with storage.caching_listings():
                check_resume(storage, resume)
        with ExitStack() as closing, storage.caching_listings():
            storage.make_folder("")
            lock = storage.lock()
            closing.callback(lock.release)
            open_run = partial(_open_run, storage, resume, chooser or CheckpointChooser())
            if tier is None:
                stored, record, before = open_run(restore)
            else:
                closing.callback(tier.close)
                stored, record, before = tier.open(open_run, restore, resume)
            if nodes is not None:
                nodes.settle(has_mirror=tier is not None and tier.location is not None)
            lineage = continue_lineage(
                RunTip(before, stored.manifest.summary if stored else None).lineage,
                settings.retention.stored(record.number),
                _as_argument(resume) if isinstance(resume, int) else "",
                storage.root,
                tier.location if tier else None,
            )
            if isinstance(resume, int):  # After a rollback, the run no longer counts as finished.
                record = replace(record, past=replace(record.past, finished_at=None))
            has_failed = before and record.past.failure_count > before.past.failure_count
            if has_failed and tier is not None and tier.has_fetched:
                record = replace(record, past=record.past.with_loss())
            self.resume_point = ResumePoint(stored, replace(record, lineage=lineage), before)
            consumers: list[Consumer] = [tier] if tier else []
            self._callback = settings.on_save and SaveCallback(settings.on_save, settings.retention)
            if self._callback is not None:
                closing.callback(self._callback.close)
                self._callback.resume(record.number, before.on_save_done if before else None)
                is_remote = self._is_transient or nodes is not None
                follow = tier.add_consumer if tier and is_remote else consumers.append
                follow(self._callback)
            retention = NewestOnly() if self._is_transient else settings.retention
            self.pruner = Pruner(storage, retention, consumers, may_rename=nodes is None)
            self.manager = CheckpointManager(storage, self.pruner, lock.confirm, record.series)
            if stored is not None:
                self.manager.unhealthy = stored.manifest.unhealthy
            # They may still have to deal with checkpoints of earlier launches.
            checkpoints = self.pruner.refresh() if consumers else {}
            for consumer in consumers:
                consumer.offer(checkpoints)
            self._closing = closing.pop_all()

    def start(self, pace: Pace, write_record: Callable[[], None]) -> None:
        """Start the tier and ``on_save``. Call it once the launch's record has been written."""
        if self._tier is not None:
            self._tier.start(self.resume_point.record, pace)
        if self._callback is not None:
            self._callback.start(write_record)

    def make_room(self, is_stopping: Callable[[], bool]) -> None:
        """Before a snapshot, wait for uploads rather than let a directory in memory grow."""
        while self._tier and self._is_transient and len(self.pruner.known) >= COPIES:
            is_uploading = not is_stopping() and self._tier.await_copy()
            self.pruner.prune()
            if not is_uploading:
                return

    def flush(self, is_stopping: Callable[[], bool]) -> None:
        """Wait until the tier and ``on_save`` have had the launch's last checkpoint.

        ``is_stopping`` says whether a signal, the deadline or an error is ending the launch. Then
        the wait is limited, and a tier that is not up to date is a warning and not an error.
        """
        self._has_flushed, stopped_at = True, math.inf
        limit = max(_WAIT_WHEN_STOPPING, _UPLOADS_WHEN_STOPPING * self.seconds_to_flush(0))

        def time_left() -> float:
            nonlocal stopped_at
            now = self._clock.now()
            stopped_at = min(stopped_at, now if is_stopping() else math.inf)
            return min(stopped_at + limit - now, seconds_until(self._end_time, self._clock))

        problem = self._tier.flush(time_left) if self._tier else None
        if self._callback is not None:
            self._callback.flush(time_left)
        if problem and not is_stopping():
            raise StorageError(problem)
        if problem:
            warn(problem)
        if (self._tier or self._callback) and self.manager.newest is not None:
            self.pruner.prune()  # A checkpoint is not pruned while it is being read.

    def seconds_to_flush(self, size: int) -> float:
        return self._tier.seconds_to_flush(size) if self._tier else 0.0

    def stats(self) -> dict[str, float]:
        return self._tier.stats() if self._tier else {}

    def noted_in(self, record: LaunchRecord) -> LaunchRecord:
        """Return ``record``, with how far the tier and ``on_save`` are. Any thread may call it."""
        step = self.stats().get("mirror_step")
        done = self._callback.done if self._callback else None
        return replace(record, mirror_step=None if step is None else int(step), on_save_done=done)

    def close(self, has_finished: bool, may_wait: bool) -> None:
        """End a launch that has started. Call it once the writer is idle, and the record final."""
        if self._nodes is not None:
            self._nodes.leaders.begin_to_leave()
        with self._closing:
            if may_wait and not self._has_flushed:
                self.flush(lambda: True)
            if has_finished and self._is_transient and self._tier and self._tier.is_up_to_date():
                self.pruner.remove_all()

    def release(self) -> None:
        """Unlock, for a launch that has failed to start."""
        self._closing.close()


def tidy_all(storage: Storage) -> None:
    """Clear away what interrupted saves and removals have left."""
    for folder in catalog.folders(storage):
        commit.tidy(storage, folder)


def _open_tier(storage: Storage, settings: Settings, clock: Clock) -> Tier | None:
    if settings.mirror is None:
        return None
    return Mirror(storage, settings.mirror, settings.retention, clock, settings.end_time)


def _resume(storage: Storage, resume: Resume, tier: Tier | None) -> Resume:
    """Return the ``resume`` to act on. A step rolls back only once, even in a requeued job."""
    if not isinstance(resume, int):
        return resume
    with storage.caching_listings():
        tiers = RunTip.of(storage), tier.tip if tier else RunTip()
    if went_back(*tiers) != _as_argument(resume):
        return resume
    warn(
        f"resume={resume} has already taken this run back, so this launch continues from the "
        "newest checkpoint. To go back once more, run: "
        f"keepstep rollback {quote(storage.root)} {resume}"
    )
    return "must"


def _as_argument(step: int) -> str:
    return f"resume={step}"


def _open_run(
    storage: Storage, resume: Resume, chooser: CheckpointChooser, restore: Restore
) -> ResumePoint:
    """Restore a checkpoint, and make this launch's record. The caller holds the lock."""
    highest, before = records.latest_record(storage)
    stored = chooser.choose(storage, resume, before, restore)
    if isinstance(storage, LocalStorage) and (stored is None or stored.manifest.native is not None):
        native_names.settle(storage)
    resumed = stored.manifest.summary if stored else None
    # Even if records are lost, number this launch so that no earlier rollback undoes its saves.
    highest = max([highest, *(each.launch - 1 for each in rollback.read_rollbacks(storage))])
    record = records.next_record(storage, highest, before, resumed)
    if resumed is not None and isinstance(resume, int):
        rollback.record_rollback(storage, resumed.step, resumed.created, record.number)
    series = catalog.series_of(stored.folder) if stored else chooser.next_series(storage)
    return ResumePoint(stored, replace(record, series=series), before)
