"""Timing steps and saves, and asking the policy when the next save is due."""

from __future__ import annotations

import math
from collections import deque

from keepstep._arguments import require_int
from keepstep.engine.estimators import QueueLead, SaveMeter, StepMeter
from keepstep.engine.upload_meter import UploadMeter
from keepstep.history.records import Past
from keepstep.history.timeline import Timings
from keepstep.policy.explain import Decision
from keepstep.policy.intervals import (
    BoundedPolicy,
    Conditions,
    Every,
    MeasuredPolicy,
    Policy,
    is_by_epoch,
)
from keepstep.system.clock import Clock
from keepstep.system.deadline import SECONDS_TO_EXIT

_REVIEW_SECONDS = 1.0
_EARLY_STEPS = 16
_WARM_UP_STEPS = 8
_WARM_UP_SECONDS = 30.0
_UNMEASURED_COST = 1e-6
"""The save cost that the policy is given until one is measured. It makes the first save early."""
_SAVES_PER_PROBE = 16
_PROBE_STEPS = 3
_MOST_OWED, _SAVES_TO_REPAY = 2, 8
"""The usual stall leaves slow ones out, so a budget pays for those later, up to two stalls."""
_ASSUMED_BYTES_PER_SECOND = 100e6


class SaveScheduler:
    """Measures what steps and saves cost, and tells from the policy when a save is due.

    It does no I/O and knows no writer, so it can also schedule a framework's own save. A step is
    "quiet" if no write or upload runs beside it, and "busy" otherwise. Their difference is the
    slowdown that a write or an upload causes.
    """

    def __init__(
        self,
        policy: Policy | None,
        clock: Clock,
        timings: Timings,
        past: Past = Past(),  # noqa: B008 - it is frozen
        first_policy: Policy | None = None,
    ) -> None:
        """Start from the ``timings`` and the ``past`` of earlier launches.

        ``first_policy``, if given, decides on the first save in place of ``policy``.
        """
        self.policy = policy
        self._first_policy = first_policy
        self.interval: int | None = None
        """The policy's last answer, in steps."""
        self.slowed = 0.0
        """The seconds that all steps have lost to the writes beside them."""
        self._signed_slowing = 0.0
        self._prefault: tuple[int, float] | None = None
        self._asked: tuple[Policy, Conditions, int] | None = None
        self._now = clock.now
        self._failures = past.failures
        self.uploads = UploadMeter(clock, timings, past)
        self._met_upload = False
        """Whether an upload has run beside the write under way, or since the last save."""
        self._step_began = self._started = self._now()
        self._up_since = self._started - past.uptime
        self._quiet = StepMeter(timings.step_time)
        self._busy = StepMeter()
        self._stall = SaveMeter(timings.stall)
        self._charges = self._owed = 0.0
        """Work outside the stalls since the last save; and stalls beyond what was expected."""
        self._excess = SaveMeter(timings.excess, window=16)
        self._write = SaveMeter(timings.write_time)
        self._overlap: deque[float] | None = None
        self._lead = QueueLead()
        self._caught_up_at = 0, 0
        """The counts of all steps and of quiet steps when the device's queue was last drained."""
        self._steps = 0
        self._stride = 1
        self._saved_at = 0
        self._saved_time = self._started
        self._seconds_between_steps = 0.0
        """The time since the last save that was spent between steps."""
        self._quiet_at_save = 0
        self._saves_without_quiet = 0
        self._gaps: deque[float] = deque([timings.longest_gap], maxlen=8)
        self._review_step = 0.0
        self._review_time = math.inf

    @property
    def decision(self) -> Decision | None:
        """The policy's last answer, with the conditions behind it. Any thread may read this."""
        asked = self._asked
        return asked and Decision(*asked, asked[1].save_cost != _UNMEASURED_COST)

    def step(self, count: int = 1) -> bool:
        """Note the end of ``count`` steps, and return whether to call ``due``. The hot path."""
        now = self._now()
        seconds = now - self._step_began
        if self._lead.is_growing:
            seconds = self._lead.corrected(seconds, count)
        if self.uploads.is_beside_steps:
            self._met_upload = True
            self._busy.add(seconds / count)
            self._add_slowing(self.uploads.step(seconds / count, self._quiet, count))
        elif self._overlap is None:
            self._quiet.add(seconds / count)
        else:
            self._overlap.append(seconds / count)
        self._step_began = now
        self._steps += count
        self._stride = count
        return self._steps >= self._review_step or now >= self._review_time

    def between_steps(self) -> None:
        """Note that the time since the last step, as for validation, belongs to no step."""
        now = self._now()
        if self._steps:
            self._gaps.append(now - self._step_began)
            self._seconds_between_steps += now - self._step_began
        self._step_began = now

    def exclude(self, seconds: float) -> None:
        """Leave ``seconds`` of keepstep's own work out of the current step's time."""
        self._step_began += seconds

    def charge(self, seconds: float) -> None:
        """Add keepstep's own work outside a stall, as for deciding, to the next save's cost."""
        self._charges += seconds

    def caught_up(self, waited: float) -> None:
        """Add a wait for the device's queue to the times of the steps that had filled the queue."""
        steps, quiet = self._caught_up_at
        if self._steps == steps:
            return
        each = self._lead.unseen(waited) / (self._steps - steps)
        self._quiet.lengthen(self._quiet.count - quiet, each)
        if self._overlap:
            overlap = (max(0.0, seconds + each) for seconds in self._overlap)
            self._overlap = deque(overlap, self._overlap.maxlen)
        self._caught_up_at = self._steps, self._quiet.count
        self._lead.restart(waited, self.timings().step_time or 0.0)

    def saved(self, stall: float) -> None:
        """Note that a snapshot was taken. The steps from here to ``written`` overlap its write."""
        self._first_policy = None
        # What is charged between saves that are hours apart would not shrink with the interval.
        stall, self._charges = stall + min(stall, self._charges), 0.0
        self._stall.add(stall)
        usual = self._stall.value() or 0.0
        owed = self._owed - self._surcharge() + stall - usual
        self._owed = max(-_MOST_OWED * usual, min(_MOST_OWED * usual, owed))
        if self._stall.follow_shift():
            self._owed = 0.0
        probed = self._quiet.count - self._quiet_at_save >= _PROBE_STEPS
        unprobed = self._saves_without_quiet + (not self._met_upload)
        self._saves_without_quiet, self._met_upload = 0 if probed else unprobed, False
        if probed:
            self._quiet_at_save = self._quiet.count
        self._saved_at, self._saved_time = self._steps, self._now()
        self._seconds_between_steps = 0.0
        self._review_step = 0
        self._overlap = deque(maxlen=1 << 16)

    def written(self, seconds: float | None) -> None:
        """Note that the write has ended after ``seconds``, or with None that it has failed."""
        overlap, self._overlap = list(self._overlap or ()), None
        for step_time in overlap[-64:]:
            self._busy.add(step_time)
        if seconds is None:
            return
        self._write.add(seconds)
        if self._met_upload:  # The steps cannot tell the two apart.
            self.uploads.overlapped_write(self.timings().excess or 0.0)
        elif overlap or not seconds:
            # Signed, so that noise cancels. A write cannot take more from training than it lasts.
            excess = self._stride * self._quiet.excess(overlap)
            self._excess.add(excess := max(-seconds, min(seconds, excess)))
            self._add_slowing(excess)
        if self._write.follow_shift():
            self._excess.keep_last(2)

    def prefaulted(self, seconds: float) -> None:
        """Note that prefaulting ran beside the steps after the first. Any thread may call this."""
        self._prefault = self._quiet.count + 1, seconds

    def due(self, step: int, writer_busy: bool = False, may_wait: bool = False) -> bool:
        """Return whether the policy wants a save now that ``step`` steps are done.

        With ``may_wait``, return True only for a save that is tied to this very step.
        """
        self._settle_prefault()
        self._review_time = self._now() + _REVIEW_SECONDS
        self._review_step = math.inf
        policy, conditions = self._first_policy or self.policy, self.conditions()
        if policy is None or conditions is None:
            return False
        name = f"the result of {type(policy).__name__}.interval()"
        interval = require_int(name, policy.interval(conditions), "steps")
        self.interval = None if is_by_epoch(policy) else interval
        self._asked = policy, conditions, interval
        since = self._steps - self._saved_at
        left: float = interval - since
        overdue = False
        if isinstance(policy, BoundedPolicy) and since:
            self.wake_by(latest := self._saved_time + policy.longest_seconds())
            overdue = self._now() >= latest or since >= policy.ceiling(conditions.step_time)
            left = 0 if overdue else self._steps_left(policy, interval, step, conditions)
        self._review_step = self._steps + (1 if self._steps < _EARLY_STEPS else left)
        if left > 0 or (may_wait and _goes_by_time(policy, since)):
            return False
        if overdue or not isinstance(policy, MeasuredPolicy):
            return True
        return not (writer_busy or self._needs_quiet(conditions))

    def goes_by_time(self) -> bool:
        """Return whether a save that is due now would do as well at another step."""
        policy = self._first_policy or self.policy
        return policy is not None and _goes_by_time(policy, self._steps - self._saved_at)

    def wake_by(self, moment: float) -> None:
        """Have ``step`` return True from ``moment`` on, until the next ``due``."""
        self._review_time = min(self._review_time, moment)

    def steps_until_review(self) -> float:
        """Return after how many steps ``step`` is expected to return True."""
        conditions = self.conditions()
        if conditions is None or self._steps < _EARLY_STEPS:
            return 1
        by_time = (self._review_time - self._now()) / conditions.step_time
        return min(self._review_step - self._steps, by_time)

    def timings(self) -> Timings:
        step_time = self._quiet.value()
        if step_time is None or self._saves_without_quiet > 2 * _SAVES_PER_PROBE:
            step_time = self._busy.value() or step_time
        excess = self._excess.value()
        excess = excess and max(0.0, excess)
        stall = self._stall.value()
        of_saves = stall and stall + self._surcharge(), excess, self._write.value()
        uploads = self.uploads
        return Timings(step_time, *of_saves, max(self._gaps), uploads.cost, uploads.seconds)

    def conditions(self) -> Conditions | None:
        timings = self.timings()
        step_time = timings.step_time or (self._overlap and max(self._overlap[-1], 1e-9))
        if not step_time:
            return None
        return Conditions(
            step_time=step_time,
            save_cost=timings.save_cost or _UNMEASURED_COST,
            write_time=timings.write_time or 0.0,
            failures=self._failures,
            uptime=max(0.0, self._now() - self._up_since),
        )

    def longest_step(self) -> float:
        """Return the time of the longest recent step. Steps taken together count as one."""
        overlapped = self._overlap[-1] if self._overlap else 0.0
        longest = max(self._quiet.longest_recent(), self._busy.longest_recent(), overlapped)
        return self._stride * longest

    def seconds_to_stop(self, size: int, gap_ahead: bool) -> float:
        """Return a safe time to reach one more boundary, save ``size`` bytes there, and exit."""
        timings = self.timings()
        write = timings.write_time or size / _ASSUMED_BYTES_PER_SECOND
        wait = max(self.longest_step(), timings.longest_gap * gap_ahead)
        # Two writes, as one may be under way; and half as much again for bad luck.
        return 1.5 * (wait + (timings.stall or 0) + 2 * write) + SECONDS_TO_EXIT

    def _surcharge(self) -> float:
        return max(0.0, self._owed) / _SAVES_TO_REPAY

    def _add_slowing(self, seconds: float) -> None:
        self._signed_slowing += seconds
        self.slowed = max(self.slowed, self._signed_slowing)

    def _settle_prefault(self) -> None:
        """Move the steps that prefaulting slowed out of the quiet samples.

        If they counted as usual, the steps beside a write would seem usual too.
        """
        if self._prefault is not None and self._quiet.count >= self._prefault[0] + _PROBE_STEPS:
            (count, seconds), self._prefault = self._prefault, None
            beside = self._quiet.keep_last(self._quiet.count - count)[1:]
            self._add_slowing(max(0.0, min(seconds, self._stride * self._quiet.excess(beside))))

    def _steps_left(
        self, policy: BoundedPolicy, interval: int, step: int, conditions: Conditions
    ) -> float:
        since = self._steps - self._saved_at
        if isinstance(policy, Every) and policy.steps is not None:
            on_round_steps = policy.steps == interval and not policy.min_interval
            return min(interval - since, -step % interval if on_round_steps else math.inf)
        # Validation and rollouts are not steps, but they take wall time and can be lost.
        left = interval - since - self._seconds_between_steps / conditions.step_time
        if isinstance(policy.min_interval, int):
            return max(left, min(policy.min_interval, interval) - since)
        return left

    def _needs_quiet(self, conditions: Conditions) -> bool:
        """Return whether to delay a save until there are quiet steps to measure a write against."""
        if self._stall.value() is None:
            young = self._now() - self._started < _WARM_UP_SECONDS
            return young and self._steps < _WARM_UP_STEPS
        return (
            self._saves_without_quiet >= _SAVES_PER_PROBE
            and not self.uploads.is_beside_steps
            and self._quiet.count - self._quiet_at_save < _PROBE_STEPS
            and conditions.write_time > 0.01 * conditions.step_time
        )


def _goes_by_time(policy: Policy, since: int) -> bool:
    """Return whether a save now is due by time, and not by a step count that the user gave."""
    if not isinstance(policy, BoundedPolicy) or (isinstance(policy, Every) and policy.steps):
        return False
    return not isinstance(policy.max_interval, int) or since < policy.max_interval
