"""Taking snapshots, handing them to the writer, and dealing with writes that fail."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from keepstep._log import warn_for_all
from keepstep.engine.coordinators.base import Coordinator
from keepstep.engine.frontend import Frontend
from keepstep.engine.memory_directory import check_room, copies_for
from keepstep.engine.scheduler import SaveScheduler
from keepstep.engine.settings import Settings
from keepstep.engine.writer import Outcome, Writer
from keepstep.errors import (
    ChangedError,
    FrozenChangedError,
    KeepstepError,
    RankLostError,
    StorageError,
)
from keepstep.format.manifest import Summary
from keepstep.history.records import LARGEST_NUMBER
from keepstep.history.timeline import SaveEvent, Stopwatch, with_event
from keepstep.snapshot.snapshot import Snapshot
from keepstep.snapshot.spares import SpareFiles
from keepstep.snapshot.staging import Staging
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.system.memory import ranks_on_machine

_FIRST_RETRY = 10.0
_LONGEST_RETRY = 600.0
_SLOWS_STEPS_FROM = 16 << 20


class Saver:
    """Takes snapshots on the training thread, and follows each until it is durable.

    A failed write is repeated from the same snapshot, until ``max_failed_saves`` have failed.
    """

    def __init__(
        self,
        writer: Writer,
        scheduler: SaveScheduler,
        clock: Clock,
        entered: float,
        frontend: Frontend,
        coordinator: Coordinator,
        settings: Settings,
        storage: Storage,
        make_room: Callable[[], None],
    ) -> None:
        """``make_room`` is called before each snapshot, while the writer is idle."""
        self.durable_step: int | None = None
        self.saves = 0
        self.bytes_written = 0
        self.stall_total = 0.0
        self.marks: tuple[SaveEvent, ...] = ()
        """The timeline of saves, for the launch's record."""
        self.size = 0
        """The bytes in one snapshot."""
        self.written_size = 0
        """The bytes in the last durable checkpoint. In a job, the files of all ranks count."""
        self.retry_at = math.inf
        self.stale: Outcome | None = None
        """A write whose tensors changed under it, so that only a new snapshot can replace it."""
        self.writer = writer
        self._scheduler = scheduler
        self._now = clock.now
        self._entered = entered
        self.blocked = Stopwatch(clock.now)
        """Runs while training waits for a save."""
        self._encode = partial(coordinator.select, frontend.encode)
        self._max_failed_saves = settings.max_failed_saves
        self._blocking = settings.blocking
        self._writer_idle = coordinator.writer_idle
        spares = SpareFiles(storage, copies_for(settings)) if storage.is_in_memory else None
        self._staging = Staging(frontend.copy, settings.staging_limit, spares)
        self._make_room = make_room
        ranks = ranks_on_machine() if coordinator.commits_jointly else 1
        self._check_room = partial(check_room, storage, settings, ranks=ranks)
        self._final: Snapshot | None = None
        """The run's final snapshot, once it is durable.

        No other snapshot is kept, as it may hold tensors that training has freed.
        """
        self._failed: Outcome | None = None
        self._failed_in_a_row = 0
        self._is_retry = self._has_buffers = self._has_committed = False

    def seconds(self) -> float:
        """Return all the time that training has lost to saving. Any thread may call this."""
        return self.blocked.seconds() + self._scheduler.slowed

    def prepare(self) -> None:
        """Allocate the staging buffers, and fault their pages in on the writer's thread.

        Call it after the first step, as optimizers have no state before that.
        """
        if not self._has_buffers:
            self._has_buffers, began = True, self._now()
            with self.blocked.running():
                self._check_room(encoded := self._encode())
                self.size = self._staging.prepare(encoded)
                self.writer.prepare(self._prefault, self.size)
            self._scheduler.charge(began - self._now())  # It happens once, and is no save's cost.

    def check_room(self) -> None:
        """Raise if a directory in memory is too small even for the state before the first step."""
        self._check_room(self._encode())

    def save(self, summary: Summary, last: bool = False) -> None:
        """Copy the state and start its write. Waits if the writer is still busy.

        The ``last`` save of a launch is tried however many have failed before it.
        """
        with self.blocked.running():
            self._save(summary, last)

    def rescore(self, metrics: Mapping[str, float]) -> None:
        """Write the run's final snapshot, which is durable, once more with further ``metrics``."""
        if (last := self._final) is not None:
            summary = replace(last.summary, metrics={**last.summary.metrics, **metrics})
            self.writer.submit(replace(last, summary=summary))
            self.wait()

    def poll(self) -> None:
        """Collect a finished write, and retry a failed one when its time has come."""
        self._collect()
        self._replenish()
        if self._now() >= self.retry_at:
            self._retry()
            if self._blocking:
                self._await_writer(may_raise=True)

    def needs_joint_retry(self) -> bool:
        """Return whether the ranks must meet for ``retry_jointly``."""
        return False

    def retry_jointly(self) -> None:
        """Repeat the write that has failed, or give up, on all ranks at once."""
        self._await_writer(may_raise=True)
        self._retry()

    def wait(self) -> None:
        """Return when the last snapshot is durable or ``stale``. Raise if a retry fails too."""
        self._await_writer()
        if self._failed is not None:
            self._retry()
            self._await_writer()
        self._raise_if_failed()

    def is_durable(self) -> bool:
        """Wait for the write under way, and return whether the last snapshot is durable."""
        self._await_writer()
        return self._failed is None and self.stale is None

    def wait_alone(self) -> None:
        """Wait as ``wait`` does, where other ranks may not be waiting. Also raise if ``stale``."""
        self.wait()
        self._raise_if_stale()

    def finish(self) -> None:
        """Wait for the write under way and free the buffers. A failed write does not raise here."""
        self._await_writer()
        self._staging.release()
        self._failed = self._final = self.stale = None

    def _prefault(self) -> None:
        began = self._now()
        self._staging.buffers.prefault()
        if self.size >= _SLOWS_STEPS_FROM:
            self._scheduler.prefaulted(self._now() - began)

    def _replenish(self) -> None:
        """After a commit, get the memory for the next snapshot ready in the background."""
        if self._has_committed and not self.writer.busy:
            self._has_committed = False
            if self._staging.buffers.needs_prefault():
                self.writer.prepare(self._staging.buffers.prefault, self.size)

    def _await_writer(self, may_raise: bool = False) -> None:
        with self.blocked.running():
            self.writer.join()
        self._collect(may_raise)

    def _save(self, summary: Summary, last: bool) -> None:
        waiting_since = self._now()
        self.writer.join()
        self._collect(may_raise=not last)
        if self._failed is not None and not last:
            self._retry_before_replacing(self._failed.snapshot.summary)
        self._writer_idle()
        self._make_room()
        began = self._now()
        encoded = self._encode()
        if not (self._has_buffers or last):
            self._check_room(encoded)
        self._add_event(summary.step)
        self._failed = self._final = self.stale = None  # Their memory is about to be reused.
        self.retry_at, self._is_retry = math.inf, False
        snapshot = self._staging.take(summary, encoded)
        self.size, self._has_buffers = snapshot.size, True
        del encoded  # Freeing a tensor releases the GIL, which a busy writer is slow to return.
        self.writer.submit(snapshot)
        if snapshot.has_live_files:
            snapshot.live_written.wait()
        if self._blocking:
            self.writer.join()
            self._writer_idle()  # A save costs each rank as much as the slowest rank's write.
        self._scheduler.saved(self._now() - began)
        self.stall_total += self._now() - waiting_since
        if self._blocking:
            self._collect(may_raise=not last)

    def _add_event(self, step: int) -> None:
        """Add a save to the timeline, in place of the last one if its write has failed."""
        interval = min(self._scheduler.interval or 0, LARGEST_NUMBER)
        event = SaveEvent(
            step, round(self._now() - self._entered, 4), round(self.seconds(), 4), interval
        )
        self.marks = with_event(self.marks if self._failed is None else self.marks[:-1], event)

    def _retry_before_replacing(self, failed: Summary) -> None:
        """Retry a failed write once more, if the next snapshot could not make up for it."""
        if self._deserves_another_try(failed):
            self._retry()
            self.writer.join()
            self._collect(may_raise=False)
            if self._failed is not None:
                warn_for_all(f"the checkpoint of step {failed.step} is given up, for a newer one")

    def _deserves_another_try(self, failed: Summary) -> bool:
        """A newer checkpoint is no substitute for a milestone, or for one with metrics."""
        return bool(failed.metrics) or failed.reason in ("milestone", "end")

    def _retry(self) -> None:
        if self._failed is not None:
            self.writer.submit(self._failed.snapshot)
            self._failed, self.retry_at, self._is_retry = None, math.inf, True

    def _collect(self, may_raise: bool = True) -> None:
        """Handle the outcome of a finished write, and schedule a retry if it has failed."""
        outcome = self.writer.collect()
        if outcome is None:
            return
        if outcome.error is None:
            self._scheduler.written(0.0 if self._blocking else outcome.seconds)
            self._failed_in_a_row, self._has_committed = 0, True
            self._final = outcome.snapshot if outcome.snapshot.summary.reason == "end" else None
            self.durable_step = outcome.snapshot.summary.step
            self.saves += 1
            self.written_size = outcome.written.size
            self.bytes_written += outcome.written.fresh
            self._staging.learn(outcome.snapshot)
            return
        self._scheduler.written(None)
        if self._is_retry and isinstance(outcome.error, ChangedError):
            return self._give_up(outcome)  # Training has moved on, which is no new failure.
        self._failed_in_a_row = count = self._failed_in_a_row + 1
        if isinstance(outcome.error, FrozenChangedError) or (
            isinstance(outcome.error, ChangedError) and count < self._max_failed_saves
        ):
            return self._give_up(outcome)
        self._failed = outcome
        self.retry_at = self._now() + min(_LONGEST_RETRY, _FIRST_RETRY * 2 ** min(count - 1, 16))
        if may_raise:
            self._raise_if_hopeless()
        then = ", and the save will be tried again" if may_raise else ""
        cause = f"{_cause(outcome)}. Earlier checkpoints are intact{then}"
        warn_for_all(f"{cause} (failure {count} in a row)")

    def _give_up(self, outcome: Outcome) -> None:
        """Drop a snapshot whose tensors have changed, as a retry cannot succeed."""
        if self._final is not None:  # It was only being rescored.
            step = self._final.summary.step
            warn_for_all(f"step {step} is saved, but without its last metrics: {outcome.error}")
            return
        self.stale, self.marks = outcome, self.marks[:-1]
        then = "The next boundary is saved in its place"
        if isinstance(outcome.error, FrozenChangedError):
            self._staging.unfreeze()
            then += ", and from now on nothing counts as frozen"
        warn_for_all(f"{_cause(outcome)}. {then}")

    def _is_hopeless(self) -> bool:
        return self._failed is not None and (
            self._failed_in_a_row >= self._max_failed_saves
            or not isinstance(self._failed.error, OSError)
        )

    def _raise_if_hopeless(self) -> None:
        if self._is_hopeless():
            count, limit = self._failed_in_a_row, self._max_failed_saves
            self._raise_if_failed(f" Failed saves in a row: {count} (max_failed_saves={limit}).")

    def _raise_if_stale(self) -> None:
        if self.stale is not None:
            raise _error(self.stale, "")

    def _raise_if_failed(self, detail: str = "") -> None:
        if self._failed is not None:
            raise _error(self._failed, detail)


def _cause(outcome: Outcome) -> str:
    return f"could not save step {outcome.snapshot.summary.step}: {outcome.error}"


def _error(outcome: Outcome, detail: str) -> KeepstepError:
    assert outcome.error is not None
    message = f"{_cause(outcome)}.{detail} Earlier checkpoints are intact"
    if isinstance(outcome.error, OSError):
        return StorageError.wrapping(outcome.error, message)
    error = KeepstepError(message)
    error.__cause__ = outcome.error
    return error


class JointSaver(Saver):
    """A ``Saver`` for ranks that write one checkpoint together.

    Each rank learns of a failed write at a different step, so none retries or raises until all have
    met.
    """

    def poll(self) -> None:
        self._collect(may_raise=False)
        self._replenish()
        if self._failed is not None and isinstance(self._failed.error, RankLostError):
            self._raise_if_hopeless()

    def needs_joint_retry(self) -> bool:
        return self._is_hopeless() or self._now() >= self.retry_at

    def wait_alone(self) -> None:
        """Wait without a retry, as the other ranks may not be waiting."""
        self._await_writer()
        self._raise_if_failed()
        self._raise_if_stale()

    def _deserves_another_try(self, failed: Summary) -> bool:
        """Decide by the reason, which all ranks share. Only one rank may have the metrics."""
        return failed.reason in ("request", "milestone", "end")

    def _collect(self, may_raise: bool = True) -> None:
        super()._collect(may_raise=False)
        if may_raise:  # Also for a failure that this rank collected earlier than the others.
            self._raise_if_hopeless()
