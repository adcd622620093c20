"""Keeping the launch's record in the run's history up to date."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from keepstep._log import warn
from keepstep.engine.locked_run import LockedRun
from keepstep.engine.saver import Saver
from keepstep.engine.scheduler import SaveScheduler
from keepstep.errors import KeepstepError
from keepstep.history import accounting, exits, records
from keepstep.history.heartbeat import Heartbeat
from keepstep.history.records import LARGEST_NUMBER, LaunchRecord, Ledger
from keepstep.policy import explain
from keepstep.policy.intervals import assumed_mtbf
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.system.processes import pid_space, this_process
from keepstep.tiers.nodes.storage import on_this_node

_MOST_LOOKUPS = 8


class Recorder:
    """Collects a launch's progress and timings, for its record and for ``run.stats``.

    The training thread only stores a few numbers here. The heartbeat thread builds the record from
    them and writes it.
    """

    def __init__(
        self,
        storage: Storage,
        clock: Clock,
        record: LaunchRecord,
        before: LaunchRecord | None,
        scheduler: SaveScheduler,
        saver: Saver,
        entered: float,
        startup: float,
        run: LockedRun | None,
    ) -> None:
        """Write the first record, or raise.

        The process was ``startup`` seconds old at the time ``entered``. In a job only rank 0
        has a ``run`` and writes, so that a failure counts once.
        """
        self.number = record.number
        self._storage, self._clock, self._entered = storage, clock, entered
        self._scheduler, self._saver = scheduler, saver
        self._before, self._run = before, run
        self._warned = False
        policy = type(scheduler.policy).__name__
        with self._best_effort():
            policy = explain.name_of(scheduler.policy)
        record = replace(
            record,
            host=socket.gethostname(),
            pid=os.getpid(),
            process=this_process(),
            pid_space=pid_space(),
            started=clock.unix() - self._uptime(),
            startup=max(0.0, startup),
            first_step=record.resumed_from or 0,
            policy=policy,
        )
        self._record = self._with_ledger(record)
        self._progress = record.first_step, 0.0, record.timings
        self._ready: float | None = None
        self._first_steps: tuple[int, float] | None = None
        """The number of steps done when the first was noticed, and the time of that."""
        self._heartbeat = Heartbeat(storage, self._uptime, self._described) if run else None

    def start_at(self, step: int) -> None:
        if step != self._record.first_step:
            self._record = self._with_ledger(replace(self._record, first_step=step))
        self._ready = self._busy()
        self._progress = step, self._ready, self._progress[2]

    def first_step(self, step: int) -> None:
        """Record the first step on disk at once, as from here on a death counts as a failure."""
        recovery_time = (self._record.startup or 0.0) + self._uptime()
        self._record = replace(self._record, recovery_time=recovery_time)
        self.progress(step)
        if self._heartbeat is not None:
            self._heartbeat.beat()
            # On a busy disk that write takes a while, which counts as recovery and not as work.
            self._first_steps = step - self._record.first_step, self._busy()
            self.progress(step)

    def write(self) -> None:
        """Write the record now. Any thread may call this."""
        if self._heartbeat is not None:
            self._heartbeat.beat()

    def progress(self, step: int) -> None:
        self._progress = step, self._busy(), self._scheduler.timings()
        if self._first_steps is None and step > self._record.first_step:
            self._first_steps = step - self._record.first_step, self._progress[1]

    def end(self, how: str, error: str | None) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
        self._record = replace(self._current(), ended=how, error=error)
        if self._heartbeat is not None:
            self._heartbeat.beat()
            if how == "finished":
                # By then the other nodes have left.
                exits.note_at_exit(on_this_node(self._storage), self.number)

    def stats(self) -> dict[str, float]:
        record, scheduler = self._current(), self._scheduler
        timings, conditions = scheduler.timings(), scheduler.conditions()
        known: dict[str, float | None] = {
            "interval": scheduler.interval,
            "step_time": timings.step_time,
            "save_cost": timings.save_cost,
            "write_time": timings.write_time,
            "recovery_time": record.recovery_time,
            "failures": record.past.failure_count,
            "mtbf": None,
            "saves": self._saver.saves,
            "upload_cost": timings.upload_cost,
            "upload_interval": record.upload_period,
            "uploads": record.uploads or None,
            "loss_mtbf": record.loss_mtbf,
            "losses": record.past.loss_count if record.upload_period else None,
        }
        with self._best_effort():
            known["mtbf"] = assumed_mtbf(scheduler.policy, conditions) if conditions else None
        with self._best_effort():
            for name, value in accounting.figures(record, live=record.ended is None).items():
                known.setdefault(name, value)
        return {name: value for name, value in known.items() if value is not None}

    @contextmanager
    def _best_effort(self) -> Iterator[None]:
        """Turn an error in computing a figure into one warning.

        Old records and a user's policy may hold anything, and no figure is worth failing a run.
        """
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn(f"run.stats and the report will lack a figure ({error!r}). Training continues")

    def _uptime(self) -> float:
        return self._clock.now() - self._entered

    def _busy(self) -> float:
        """Return the uptime less the time lost to saving."""
        return max(0.0, self._uptime() - self._saver.seconds())

    def _current(self) -> LaunchRecord:
        if self._record.ended is not None:
            return self._record
        saver, (step, reached, timings) = self._saver, self._progress
        lead_in, uploads = None, self._scheduler.uploads
        is_paced = uploads.seconds is not None
        if self._first_steps is not None:
            # Each launch pays again for the extra time of its first steps, as for compiling.
            count, done = self._first_steps
            lead_in = max(self._ready or 0.0, done - count * (timings.step_time or 0.0))
        return replace(
            self._record,
            step=step,
            reached=reached,
            timings=replace(timings, upload_cost=uploads.cost, upload_time=uploads.seconds),
            uploads=uploads.count,
            upload_period=uploads.period() if is_paced else None,
            loss_mtbf=uploads.loss_mtbf() if is_paced else None,
            lead_in=lead_in,
            durable_step=saver.durable_step,
            saves=saver.saves,
            bytes_written=saver.bytes_written,
            stall_total=saver.stall_total,
            marks=saver.marks,
            saving=saver.seconds(),
            uptime=self._uptime(),
            heard=self._clock.unix(),
        )

    def _described(self) -> LaunchRecord:
        """Return the record with the policy's explanation, which is too slow for each ``stats``."""
        record, decision = self._current(), self._scheduler.decision
        if self._run is not None:
            record = self._run.noted_in(record)
        if self._scheduler.policy is None:
            return replace(record, reason=explain.NO_POLICY)
        if decision is None:
            return record
        if (interval := self._scheduler.interval) is not None:
            record = replace(record, interval=min(interval, LARGEST_NUMBER))
        with self._best_effort():
            record = replace(record, reason=explain.explain(decision))
            if mtbf := assumed_mtbf(self._scheduler.policy, decision.conditions):
                record = replace(record, mtbf=float(min(LARGEST_NUMBER, mtbf)))
        return record

    def _with_ledger(self, record: LaunchRecord) -> LaunchRecord:
        """Add the totals of earlier launches. If that fails, the totals begin again here."""
        with self._best_effort():
            record = replace(record, ledger=self._ledger_for(record))
        return record

    def _ledger_for(self, record: LaunchRecord) -> Ledger:
        allowed = iter(range(_MOST_LOOKUPS))

        def lookup(number: int) -> LaunchRecord | None:
            with suppress(KeepstepError):  # A resume must not depend on old records.
                if number and next(allowed, None) is not None:
                    return accounting.with_estimates(records.read_record(self._storage, number))
            return None

        before = self._before
        handover = (
            accounting.hand_over(accounting.with_estimates(before), record) if before else None
        )
        return accounting.ledger_for(record, handover, lookup)
