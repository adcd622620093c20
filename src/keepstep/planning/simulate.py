"""Replays a job on a virtual clock under given failures, and compares policies on them.

The intervals come from the real policies, which learn of failures by the launch history's own
rules. Only the measuring is left out: a policy is given the true costs.
"""

from __future__ import annotations

import functools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keepstep._units import duration_text
from keepstep.errors import KeepstepError
from keepstep.history.records import LaunchRecord, Past, past_after
from keepstep.planning.plan import Costs, whole_saves
from keepstep.policy.formulas import optimal_period, upload_period
from keepstep.policy.intervals import Every, Optimal, Overhead, Policy

_DRIFT = 0.03
"""Saves are replayed in batches, each until the policy's interval has moved by this share."""

IntervalAt = Callable[[float], int]
"""Returns the policy's interval in steps, given the launch's age in seconds."""
_JITTER = 0.1
_FAILURES_WANTED = 4000
_MAX_REPLICAS = 1000
_GIVE_UP_FACTOR = 30
"""A job is abandoned once it has run this many times as long as its work."""
_MAX_LAUNCHES = 3_000_000
MOST_REPLAYED = 10_000
"""In one pass over a log. More failures would change a result by under 1%, and take minutes."""
_STRETCH = 100
_GRID = 2**0.25
_REACH = 12
"""The search tries this many grid points on each side, and then refines around the best."""


@dataclass
class Tally:
    """Where the wall time of replayed jobs went, in seconds."""

    useful: float = 0.0
    saving: float = 0.0
    lost: float = 0.0
    recovery: float = 0.0
    downtime: float = 0.0
    saves: int = 0
    saved: float = 0.0
    """The part of ``useful`` that a save covers: all but the end of each job."""
    finished: int = 0
    """How many jobs did all their work."""

    @property
    def waste(self) -> float:
        """The part of wall time that depends on the interval."""
        return self.saving + self.lost

    @property
    def wall(self) -> float:
        return self.useful + self.waste + self.recovery + self.downtime


def replay(
    policy: Policy,
    costs: Costs,
    jobs: Iterable[Iterable[float]],
    work: float = math.inf,
    loss_share: float = 1.0,
) -> Tally:
    """Replay ``jobs``, each of which is the lifetimes of its launches, and return the totals.

    A job starts with no history. It ends with its last lifetime, or after ``work`` seconds of
    steps. With a mirror, ``loss_share`` of the failures lose the run directory.
    """
    tally, chance = Tally(), random.Random(0)
    steady = steady_interval(policy, costs)  # Asked once, as the search for the best tries many.

    def interval_at(past: Past, age: float) -> int:
        return steady or policy.interval(costs.conditions(past.failures, past.uptime + age))

    for lifetimes in jobs:
        past, goal = Past(), tally.useful + work
        mirror = _Mirror(costs, tally) if costs.mirror else None
        for lifetime in lifetimes:
            launch = functools.partial(interval_at, past), costs, lifetime, goal, tally
            if mirror.replay(*launch) if mirror else _replay_launch(*launch):
                tally.finished += 1
                break
            tally.downtime += costs.downtime
            if mirror and chance.random() < loss_share:
                mirror.lose_directory()
            if not steady:
                first_step = costs.recovery_time + costs.step_time
                stepped = first_step if lifetime >= first_step else None
                past = past_after(
                    LaunchRecord(0, uptime=lifetime, recovery_time=stepped, past=past)
                )
    return tally


class _Mirror:
    """Adds one job's uploads to its replay, at the period that a run would learn.

    Their cost is spread evenly over each launch.
    """

    def __init__(self, costs: Costs, tally: Tally) -> None:
        assert costs.mirror is not None
        self._mirror, self._write_time, self._tally = costs.mirror, costs.write_time, tally
        self._past, self._first = Past(), tally.useful
        self._unsent = self._since_durable = self._period = 0.0
        """The saved work since the last upload began, and the time since the last save."""

    def replay(
        self, interval_at: IntervalAt, costs: Costs, lifetime: float, goal: float, tally: Tally
    ) -> bool:
        """As ``_replay_launch``."""
        mirror, past, before = self._mirror, self._past, replace(tally)
        uptime = past.loss_uptime + lifetime / 2
        wanted = upload_period(mirror.upload_cost, mirror.upload_time, past.losses, uptime)
        self._period = whole_saves(wanted, interval_at(lifetime / 2) * costs.step_time)
        drag, recovery = mirror.upload_cost / self._period, min(lifetime, costs.recovery_time)
        shortened = recovery + (lifetime - recovery) / (1 + drag)
        has_finished = _replay_launch(interval_at, costs, shortened, goal, tally)
        tally.saving += drag * (tally.useful + tally.waste - before.useful - before.waste)
        self._unsent = (self._unsent + tally.useful - before.useful + 1e-6) % self._period
        self._since_durable = max(0.0, tally.lost - before.lost - self._write_time)
        self._past = replace(past, loss_uptime=past.loss_uptime + lifetime)
        return has_finished

    def lose_directory(self) -> None:
        """Take the job back to its last upload that has ended."""
        tally, lost = self._tally, self._unsent
        if lost + self._since_durable < self._mirror.upload_time:
            lost += self._period
        lost = min(lost, tally.useful - self._first)
        tally.useful, tally.lost = tally.useful - lost, tally.lost + lost
        self._unsent, self._past, self._first = 0.0, self._past.with_loss(), tally.useful


def steady_interval(policy: Policy, costs: Costs) -> int | None:
    """Return the interval of a policy that ignores failures, and None for any other policy."""
    is_steady = type(policy) in (Every, Overhead, Optimal)
    return policy.interval(costs.conditions()) if is_steady else None


def _replay_launch(
    interval_at: IntervalAt, costs: Costs, lifetime: float, goal: float, tally: Tally
) -> bool:
    """Add one launch to ``tally``. Return True if the useful work has reached ``goal``."""
    age = min(lifetime, costs.recovery_time)
    tally.recovery += age
    stride = math.inf
    while age < lifetime:
        steps = _steps_until_due(interval_at, costs, age)
        period, cycle = steps * costs.step_time, costs.cycle(steps)
        left = goal - tally.useful
        needed = max(0, math.ceil(left / period - 1e-9) - 1) if left < math.inf else math.inf
        durable = max(0, int((lifetime - costs.write_time - age) / cycle))
        # The last saves of a job that gets to its end need not have become durable.
        ends = age + left + needed * (cycle - period) <= lifetime
        count = int(min(needed, math.inf if ends else durable, 2 * stride))
        while (
            count > 1
            and abs(interval_at(age + (count - 1) * cycle + period) - steps) > _DRIFT * steps
        ):
            count //= 2
        if not count:
            if ends:
                tally.useful = goal
            else:
                _add_lost_work(lifetime - age, period, cycle, tally)
            return ends
        tally.useful += count * period
        tally.saved += count * period
        tally.saving += count * (cycle - period)
        tally.saves += count
        age, stride = age + count * cycle, count
    return False


def _steps_until_due(interval_at: IntervalAt, costs: Costs, age: float) -> int:
    """Return the steps until the next save.

    A run asks its policy repeatedly, so an interval that grows with the uptime postpones the save.
    """
    steps = interval_at(age + costs.step_time)
    while (later := interval_at(age + steps * costs.step_time)) > steps:
        if later <= (1 + _DRIFT) * steps:
            return later
        steps = later
    return steps


def _add_lost_work(seconds: float, period: float, cycle: float, tally: Tally) -> None:
    """Count a launch's last ``seconds`` as waste, as no save begun in them became durable."""
    whole, rest = divmod(seconds, cycle)
    lost = whole * period + min(rest, period)
    tally.lost += lost
    tally.saving += seconds - lost


@dataclass(frozen=True)
class Result:
    """How one policy did in a ``Comparison``."""

    name: str
    tally: Tally
    interval: int | None
    """In steps; if it varies, the mean over the saves that became durable."""
    ratio: float | None
    """The waste over that of the best fixed interval. None if some job was abandoned."""


class Comparison:
    """Replays policies on the same failures, against the best fixed interval in hindsight.

    Results are summed over replicas of the job, as on a single replay the best interval would fit
    the exact timestamps. Each replica starts at a random failure, wraps around at the log's end,
    and has each uptime scaled by 0.9 to 1.1. It ends after ``work`` seconds of training, or without
    ``work``, after one pass over the log.
    """

    def __init__(
        self,
        uptimes: Sequence[float],
        costs: Costs,
        work: float = math.inf,
        replicas: int | None = None,
        seed: int = 0,
    ) -> None:
        self.costs, self.work, self.mtbf = costs, work, statistics.fmean(uptimes)
        self._loss_share = self.mtbf / costs.mirror.loss_mtbf if costs.mirror else 0.0
        self.scale = 1.0
        """How many times longer the log is than the part of it that is replayed."""
        if work == math.inf and len(uptimes) > MOST_REPLAYED:
            whole, uptimes = sum(uptimes), _stretches_of(uptimes)
            self.scale = whole / sum(uptimes)
        failures = len(uptimes) if work == math.inf else work / self.mtbf + 1
        self.replicas = replicas or min(_MAX_REPLICAS, math.ceil(_FAILURES_WANTED / failures))
        count = len(uptimes) if work == math.inf else math.ceil(_GIVE_UP_FACTOR * (failures + 1))
        if count * self.replicas > _MAX_LAUNCHES:
            raise KeepstepError(
                f"{self.replicas:,} replicas of about {failures:,.0f} failures each are too many "
                "to replay. Give a shorter --work, or fewer --replicas"
            )
        rng = random.Random(seed)
        self._jobs = [_replica(uptimes, count, rng) for _ in range(self.replicas)]
        self.fixed: dict[int, Tally] = {}
        """The totals of each fixed interval that the search has tried."""
        self.best = self._search()
        if not self._all_finished(self.fixed[self.best]) or not self.fixed[self.best].useful:
            needed = costs.recovery_time + costs.cycle(1) + costs.write_time
            raise KeepstepError(
                f"the job hardly advances at any interval: a failure comes every "
                f"{duration_text(self.mtbf)}, and to recover, take a step and save it takes "
                f"{duration_text(needed)}. Check the costs, and the log's --unit"
            )

    def result(self, name: str, policy: Policy) -> Result:
        tally = self._replay(policy)
        least = self.fixed[self.best].waste
        ratio = tally.waste / least if least else 1.0 if not tally.waste else None
        mean = round(tally.saved / tally.saves / self.costs.step_time) if tally.saves else None
        interval = steady_interval(policy, self.costs) or mean
        return Result(name, tally, interval, ratio if self._all_finished(tally) else None)

    def figures(self, result: Result) -> dict[str, Any]:
        """Return a result as ``--json`` prints it, averaged over the replicas."""
        tally, share = result.tally, self.scale / self.replicas
        parts = ("wall", "useful", "saving", "lost", "recovery", "downtime")
        return {
            "policy": result.name,
            "interval": result.interval,
            "goodput": tally.useful / tally.wall,
            "waste_ratio": result.ratio,
            "saves": tally.saves * share,
            **{f"{part}_seconds": getattr(tally, part) * share for part in parts},
        }

    def _replay(self, policy: Policy) -> Tally:
        return replay(policy, self.costs, self._jobs, self.work, self._loss_share)

    def _all_finished(self, tally: Tally) -> bool:
        return self.work == math.inf or tally.finished == self.replicas

    def _search(self) -> int:
        """Return the fixed interval that wastes least, searching out from the formula's optimum."""
        period = max(optimal_period(self.costs.save_cost, self.mtbf), self.costs.write_time)
        best = max(1.0, period / self.costs.step_time)
        for ratio, reach in ((_GRID, _REACH), (_GRID, 4), (_GRID**0.25, 3)):
            tried = {max(1, round(best * ratio**place)) for place in range(-reach, reach + 1)}
            for steps in tried - self.fixed.keys():
                self.fixed[steps] = self._replay(Every(steps=steps))
            best = min(self.fixed, key=lambda n: (-self.fixed[n].finished, self.fixed[n].waste, n))
        return int(best)


def _stretches_of(uptimes: Sequence[float]) -> list[float]:
    """Return evenly spaced stretches of a long log, which keep its bursts and its drift."""
    count = MOST_REPLAYED // _STRETCH
    starts = (number * len(uptimes) // count for number in range(count))
    return [uptime for start in starts for uptime in uptimes[start : start + _STRETCH]]


def _replica(uptimes: Sequence[float], count: int, rng: random.Random) -> list[float]:
    first = rng.randrange(len(uptimes))
    return [
        uptimes[at % len(uptimes)] * rng.uniform(1 - _JITTER, 1 + _JITTER)
        for at in range(first, first + count)
    ]
