"""One process's time in a run: deciding at each boundary whether to save, and whether to stop."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import TypeVar

from keepstep.engine.coordinators.base import LONGEST_LEASE, Coordinator, Vote
from keepstep.engine.frontend import Frontend, Progress
from keepstep.engine.metrics import SaveRequest
from keepstep.engine.preemption import Preemption
from keepstep.engine.recorder import Recorder
from keepstep.engine.saver import JointSaver, Saver
from keepstep.engine.scheduler import SaveScheduler
from keepstep.engine.settings import Settings
from keepstep.engine.writer import Writer
from keepstep.errors import KeepstepError, RankLostError, is_abrupt, storage_errors
from keepstep.format.manifest import Lineage, Summary
from keepstep.policy.intervals import is_due_at
from keepstep.rundir import catalog
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.lookup import own_writers
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.restore import set_aside_after, withdraw_newest
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.system.memory import reset_peak_usage
from keepstep.tiers.nodes.discovery import leave_nodes
from keepstep.tiers.nodes.storage import on_this_node

T = TypeVar("T")
_SHORT_EPOCH_END = 2.0
"""Seconds. After a signal, the code that ends an epoch may run if it has been faster than this."""
_FREE_LOOP_ENDS = 3
_LOOP_END_SHARE = 0.03
"""The share of the uptime that saves at further loop ends may cost.

A script may start a new outermost loop for each epoch.
"""

_launched_in: set[int] = set()


class Launch:
    """Holds a run for one process, and saves or stops when the policy or a signal says so.

    A front end calls ``start_at`` once, ``step`` after each step, ``boundary`` when ``step`` asks
    for it and at the ends of epochs, ``finish`` when training has ended, and always ``close``.
    """

    def __init__(
        self,
        storage: Storage,
        settings: Settings,
        clock: Clock,
        frontend: Frontend,
        coordinator: Coordinator,
    ) -> None:
        """Lock the run directory, and restore its newest valid checkpoint if it has one.

        In a job, all ranks must call ``boundary`` and ``finish`` at the same places.
        """
        self.policy = settings.policy
        self._settings = settings
        self.is_alone = coordinator.size == 1
        """Whether this process can save without other ranks."""
        self._frontend, self._coordinator = frontend, coordinator
        self._clock = clock
        self._entered = entered = clock.now()
        # Imports and model building are part of recovery, but only for a process's first run.
        startup = 0.0 if os.getpid() in _launched_in else clock.process_age()
        _launched_in.add(os.getpid())
        self._pid = os.getpid()
        self._wants_boundary = True
        """Whether the next step must be followed by a call of ``boundary``. Any thread sets it."""
        self._request: SaveRequest | None = None
        self._is_outdated = self._is_sparing = False
        self._last_saved: Summary | None = None
        self._loop_ends: list[float] = []
        """The stall of each save that was taken at the end of a loop."""
        self._preemption = Preemption(clock, settings.end_time, self._seconds_to_stop, self._attend)
        self._stepped = self._votes_at_each_step = False
        where = storage.locate("")
        with storage_errors(f"cannot use {where} as a run's directory"), ExitStack() as undo:
            self.storage = storage = coordinator.join(storage, settings)
            undo.push(lambda kind, error, traceback: leave_nodes(storage, error))
            point, self._run = coordinator.open(storage, settings, clock, frontend.restore)
            self._stored, record, before = point
            undo.callback(self._release)
            self.resumed = self._stored.manifest.summary if self._stored else None
            writer = Writer(coordinator.destination(storage, self._run), clock, self._attend)
            own_writers[self._pid, storage.root] = writer.idle
            self.past = past = record.past
            timings = record.timings
            first = None if self.resumed and timings.stall else settings.first_policy
            self._scheduler = SaveScheduler(settings.policy, clock, timings, past, first)
            parts = writer, self._scheduler, clock, entered, frontend, coordinator, settings
            saver = JointSaver if coordinator.commits_jointly else Saver
            self._saver = saver(*parts, on_this_node(storage), self._make_room)
            self._saver.durable_step = record.durable_step
            times = entered, startup
            self._recorder = Recorder(
                storage, clock, record, before, self._scheduler, self._saver, *times, self._run
            )
            if self._run is not None:
                self._run.start(self._scheduler.uploads, self._recorder.write)
            undo.pop_all()
        assert record.lineage is not None
        went_back = settings.went_back or record.lineage.went_back
        self._lineage = Lineage(record.lineage.run, record.lineage.rules, went_back)
        self._first_step = 0
        self.saved_step = record.durable_step
        """The step of the last snapshot, which may not be durable yet."""
        self._next_milestone = self._device_waits = 0.0
        self.rescore = self._saver.rescore
        self._preemption.signals.listen()
        coordinator.start(self._attend)

    def start_at(self, step: int) -> None:
        """Note that set-up is over, and that training continues from ``step``."""
        self._first_step = step
        self._next_milestone = self._settings.retention.next_milestone(step)
        self._recorder.start_at(step)
        reset_peak_usage()
        self._coordinator.start_at(step)

    def between_steps(self) -> None:
        """Note that the time since the last step, as for validation, belongs to no step."""
        self._scheduler.between_steps()

    def watch_batches(self, batches: Iterator[T], taken: int, length: int | None) -> Iterator[T]:
        """Return ``batches``. The drill's launch wraps them, to compare them across launches."""
        return batches

    def step(self, step: int, count: int = 1) -> bool:
        """Note that ``step`` steps are done, ``count`` just now.

        Return True if ``boundary`` is due.
        """
        is_wanted = (
            self._scheduler.step(count) or self._wants_boundary or step >= self._next_milestone
        )
        if self.is_alone:  # This saves a call in each step.
            return is_wanted
        return self._coordinator.must_vote(step, is_wanted or self._votes_at_each_step)

    def request(
        self, metrics: Mapping[str, float], still_true: Callable[[], bool] | None = None
    ) -> None:
        """Ask for a save at the next boundary. See ``SaveRequest.add`` for ``still_true``."""
        self._request = self._request or SaveRequest()
        self._request.add(metrics, still_true)
        self._wants_boundary = True

    @property
    def requested(self) -> bool:
        return self._request is not None

    @property
    def newest(self) -> Checkpoint | None:
        """The last checkpoint that this launch made durable."""
        return self._run.manager.newest if self._run else None

    @property
    def holds_lock(self) -> bool:
        """Whether this rank writes the manifest and the history."""
        return self._run is not None

    @property
    def signalled(self) -> bool:
        return self._preemption.signalled

    @property
    def has_stopped(self) -> bool:
        return self._preemption.has_stopped

    @property
    def follows_a_clean_exit(self) -> bool:
        """Whether the process that saved the resumed checkpoint then exited without an error."""
        return self.resumed is not None and self.past.exited_at == self.resumed.step

    @property
    def had_finished(self) -> bool:
        """Whether the last launch that trained ended normally, at the step that was resumed."""
        return self.resumed is not None and self.past.finished_at == self.resumed.step > 0

    @property
    def follows_a_finish(self) -> bool:
        """``had_finished``, unless ``resume="must"`` or a SLURM requeue makes that expected."""
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return self.had_finished and self._settings.resume != "must" and not is_requeued

    def expect_scores(self, expected: bool) -> None:
        """Say whether the coming steps may give metrics.

        If so, the ranks vote at each step, so that none runs past a step that another has scored.
        """
        self._votes_at_each_step = expected and bool(self._settings.retention.metrics)

    def drop_request(self) -> None:
        self._request = None

    def outdate(self) -> None:
        """Save again at the next boundary, as the last save was at a loop's last step."""
        self._is_outdated = True

    def boundary(
        self,
        at: Progress,
        *,
        epoch_ended: bool = False,
        is_last_step: bool | None = None,
        in_epoch: bool = False,
        entering: bool = False,
        loop_ended: bool = False,
        may_stop: bool = True,
    ) -> None:
        """Save if anything asks for it. Raise ``Preempted`` if it is time to stop.

        ``is_last_step`` says whether the loop's last step is done, or is None if that is not known.
        A resume from there would run the code after the loop without the variables that steps set,
        so a save waits for the next boundary, which has the same step. A save with metrics
        ``in_epoch`` does not wait, as that code may change the weights.

        ``entering`` marks the boundary before a loop's first step, and ``loop_ended`` the one after
        an outermost loop.
        """
        began, (step, epoch, _) = self._clock.now(), at
        self._wants_boundary = False
        first_step = not self._stepped and step > self._first_step
        if first_step:
            self._stepped = True
            self._recorder.first_step(step)
        if not self.signalled:
            self._saver.poll()
        due = self._stepped and self._scheduler.due(
            step, self._saver.writer.busy, bool(is_last_step)
        )
        milestone = step >= self._next_milestone or (
            epoch_ended and self._settings.retention.is_milestone_epoch(epoch)
        )
        stop = may_stop and self._preemption.is_due(gap_ahead=is_last_step is not False)
        reasons = {
            "request": self.requested or self._saver.stale is not None,
            "milestone": milestone,
            "interval": due
            or self._is_outdated
            or (epoch_ended and is_due_at(self._settings.policy, epoch)),
        }
        is_scored = in_epoch and bool(self._request and self._request.metrics)
        reason = (
            None if is_last_step and not is_scored else next(filter(reasons.get, reasons), None)
        )
        if loop_ended and (reason or (step != self.saved_step and self._affords_loop_end())):
            reason = "end"
        after_step = not (epoch_ended or entering or loop_ended)
        voting_since, not_own = self._clock.now(), self._waited()
        stop, reason = self._decide(at, stop, reason, after_step)
        not_own -= self._clock.now() - voting_since  # Waiting for a slower rank costs nothing.
        if stop:
            self._stop(at, bool(is_last_step), in_epoch)
            return
        self._wants_boundary |= self.signalled and not may_stop
        if reason is not None:
            self._save(at, reason, spares=bool(is_last_step) or loop_ended)
        elif first_step:
            self._saver.prepare()
        elif entering and self.is_alone and self.storage.is_in_memory and self.saved_step is None:
            self._saver.check_room()
        if reason == "end":
            self._loop_ends.append(self._clock.now() - began)
        self._scheduler.wake_by(
            min(self._saver.retry_at, self._preemption.last_safe_time(gap_ahead=True))
        )
        self._recorder.progress(step)
        self._scheduler.exclude(seconds := self._clock.now() - began)
        self._scheduler.charge(seconds - (self._waited() - not_own))

    def save_requested(self, at: Progress) -> None:
        """Take the requested save now. The launch must be alone, and its state as at ``at``."""
        began = self._clock.now()
        self._save(at, "request")
        self._scheduler.exclude(self._clock.now() - began)

    def saved_at_loop_end(self, step: int) -> CheckpointReader | None:
        """Return the last checkpoint, if it is from a loop's end at ``step`` and is durable."""
        last = self._last_saved
        if last and (last.step, last.reason) == (step, "end") and self._saver.is_durable():
            with suppress(OSError, KeepstepError):  # The caller then saves again.
                for folder in catalog.at_step(self.storage, step)[-1:]:
                    return CheckpointReader(self.storage, folder)
        return None

    def stop_if_asked(self, step: int) -> None:
        """Raise ``Preempted`` if a stop is due, without saving.

        Call it only while nothing has changed since the resume. In a job it does nothing, as no
        rank may stop alone.
        """
        if self.is_alone and self._preemption.is_due(gap_ahead=False):
            raise self._preemption.preempted(step)

    def withdraw_resumed(self, may_start_over: bool) -> bool:
        """Make the next launch resume from the checkpoint before the one that this launch used."""
        with suppress(OSError):
            if self._stored is not None and self.holds_lock:
                return withdraw_newest(self._stored.storage, self._stored.folder, may_start_over)
        return False

    def roll_back_to(self, step: int) -> None:
        """Continue from a state of ``step`` that came from outside the run, and save it soon.

        Later checkpoints would outrank the new ones, so they are set aside.
        """
        if self._stored is not None and self.holds_lock:
            set_aside_after(self.storage, step)
        self.request({})

    def wait(self) -> None:
        """Return once the last snapshot is durable, or raise. Other ranks need not call it."""
        began = self._clock.now()
        try:
            self._saver.wait_alone()
        finally:
            self._scheduler.exclude(self._clock.now() - began)

    def finish(self, at: Progress, *, save: bool) -> None:
        """Handle the last boundary: take the final save if any rank wants it, and wait for it.

        A signal that came too late for the earlier boundaries still raises ``Preempted``.
        """
        if self._preemption.has_stopped:
            return
        if self._on_any_rank(at.step, save=save).save:
            self._save(at, "end", last=True)
        elif self._is_sparing and self._saver.is_durable():
            self._spare(False)
            if self._run is not None:
                self._run.pruner.prune()
        self._settle(at.step)
        if self._on_any_rank(at.step, stop=self.signalled).stop:
            raise self._preemption.preempted(self.saved_step or 0)

    @property
    def is_forked(self) -> bool:
        """Whether this is a forked child, which is leaving its copy of the ``with`` block."""
        return os.getpid() != self._pid

    def close(self, step: int, error: BaseException | None) -> None:
        """Wait for the writer, record how the launch ended, and unlock the run."""
        if self.is_forked:
            return
        with ExitStack() as closing:
            closing.callback(self._preemption.signals.restore)
            closing.callback(self._coordinator.close, error, self.has_stopped)
            closing.callback(leave_nodes, self.storage, error)
            closing.callback(self._release_lock, error)
            closing.callback(self._recorder.end, *self._preemption.how_it_ended(error))
            closing.callback(self._recorder.progress, step)
            if not is_abrupt(error):
                self._saver.finish()
        self._preemption.honour_late_signal(step, error)

    def stats(self) -> dict[str, float]:
        return self._recorder.stats() | (self._run.stats() if self._run else {})

    def _decide(
        self, at: Progress, stop: bool, reason: str | None, after_step: bool
    ) -> tuple[bool, str | None]:
        """Return whether all ranks stop, and why they save, given what this rank wants."""
        if self.is_alone:
            return stop, reason
        own = self._own_vote(at.step, stop, reason)._replace(
            retry=self._saver.needs_joint_retry(),
            is_timed=reason == "interval" and self._scheduler.goes_by_time(),
            is_urgent=self._votes_at_each_step,
        )
        if (agreed := self._coordinator.vote(at, own, after_step)) is None:
            self._wants_boundary |= stop or own.retry or reason == "request"
            return False, None
        self._preemption.note_signal(agreed.signal)
        if agreed.retry and not (agreed.stop or agreed.save):
            self._saver.retry_jointly()
        return agreed.stop, agreed.save

    def _on_any_rank(self, step: int, *, stop: bool = False, save: bool = False) -> Vote:
        """Vote at a place that all ranks are known to reach."""
        own = self._own_vote(step, stop, "request" if save else None)
        agreed = self._coordinator.vote(Progress(step, -1, False), own, after_step=False)
        assert agreed is not None
        self._preemption.note_signal(agreed.signal)
        return agreed

    def _own_vote(self, step: int, stop: bool, reason: str | None) -> Vote:
        lease = min(
            self._scheduler.steps_until_review(), self._next_milestone - step, LONGEST_LEASE
        )
        return Vote(stop, reason, self._preemption.signals.received or 0, lease=max(1, int(lease)))

    def _attend(self) -> None:
        self._wants_boundary = True

    def _save(self, at: Progress, reason: str, last: bool = False, spares: bool = False) -> None:
        """Take a snapshot, and start its write.

        With ``spares``, the previous checkpoint is not pruned: a resume from the new one may fail
        in the code after the loop.
        """
        step, epoch, mid_epoch = at
        request = self._request or SaveRequest()
        mismatch = request.mismatch(step, self.is_alone)
        summary = Summary(
            step=step,
            epoch=epoch,
            mid_epoch=mid_epoch,
            reason=reason,
            created=self._clock.unix(),
            launch=self._recorder.number,
            metrics={} if mismatch else request.metrics,
            config=self._settings.config,
            lineage=self._lineage,
        )
        began = self._clock.now()
        if self._frontend.synchronize():
            self._scheduler.caught_up(waited := self._clock.now() - began)
            self._device_waits += waited
        if spares or self._is_sparing:
            self._spare(spares)
        self._saver.save(summary, last)
        self.saved_step, self._request, self._is_outdated = step, None, False
        self._last_saved = summary
        self._next_milestone = self._settings.retention.next_milestone(step)
        if mismatch is not None:
            raise mismatch

    def _waited(self) -> float:
        """Return the time so far in stalls, and in waits for the writer and for the device."""
        return self._saver.stall_total + self._device_waits

    def _spare(self, spares: bool) -> None:
        self._saver.is_durable()  # Wait for the writer, which uses the pruner.
        self._is_sparing = spares
        if self._run is not None:
            self._run.pruner.spare_newest(spares)

    def _affords_loop_end(self) -> bool:
        allowed = max(1.0, _LOOP_END_SHARE * (self._clock.now() - self._entered))
        return len(self._loop_ends) < _FREE_LOOP_ENDS or sum(self._loop_ends) < allowed

    def _seconds_to_stop(self, gap_ahead: bool) -> float:
        size, run = self._saver.size, self._run
        upload = run.seconds_to_flush(self._saver.written_size or size) if run else 0.0
        return self._scheduler.seconds_to_stop(size, gap_ahead) + upload

    def _stop(self, at: Progress, is_last_step: bool, in_epoch: bool) -> None:
        """Save, and raise ``Preempted``.

        If only some short code is left before the epoch's end, return instead, and stop there.
        """
        self._save(at, "preemption" if self.signalled else "deadline", True, is_last_step)
        self._settle(at.step, stopping=True)
        is_short = at.epoch > 0 and self._scheduler.timings().longest_gap < _SHORT_EPOCH_END
        hurries = not (is_short and self.signalled)
        if not (is_last_step and in_epoch) or self._on_any_rank(at.step, stop=hurries).stop:
            raise self._preemption.preempted(at.step)
        self._wants_boundary = True

    def _settle(self, step: int, stopping: bool = False) -> None:
        """Wait until the launch's last checkpoint is durable, in the run and in its mirror."""
        self._saver.wait()
        try:
            # The state is still at its boundary. All ranks encode it again, even if one writes.
            while self._on_any_rank(step, save=self._saver.stale is not None).save:
                assert self._last_saved is not None
                self._saver.save(self._last_saved, last=True)
                self._saver.wait()
            self._coordinator.writer_idle()
        except RankLostError:  # What is durable here must still reach the mirror.
            self._flush(stopping=True)
            raise
        self._flush(stopping)

    def _flush(self, stopping: bool) -> None:
        if self._run is not None:
            with self._saver.blocked.running():
                self._run.flush(lambda: stopping or self.signalled)

    def _release(self) -> None:
        if self._run is not None:
            self._run.release()

    def _make_room(self) -> None:
        if self._run is not None:
            self._run.make_room(lambda: self.signalled)

    def _release_lock(self, error: BaseException | None) -> None:
        """Unlock the run once the writer is idle. After a second Ctrl-C it may still be writing."""

        def release() -> None:
            self._saver.writer.join()
            if self._run is not None:
                has_finished = error is None and not self.has_stopped
                self._run.close(has_finished, may_wait=not is_abrupt(error))

        if self._saver.writer.busy:
            threading.Thread(target=release, name="keepstep-release", daemon=True).start()
        else:
            release()
