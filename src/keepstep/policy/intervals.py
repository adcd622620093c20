"""The save policies, which turn measurements into the number of steps between two saves.

All built-in policies must stay in this module, as ``explain`` recognises them by it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from datetime import timedelta
from typing import Protocol

from keepstep._arguments import (
    Duration,
    argument_error,
    is_bare_number,
    require_int,
    require_positive,
    require_real,
    require_seconds,
    usage,
)
from keepstep.errors import ArgumentError
from keepstep.policy import formulas

Bound = int | str | timedelta
_PERCENT = "a percentage of wall time above 0 and at most 100 (3 means 3%, 0.03 means 0.03%)"
_RATE = 'failures per step, above 0 and at most 1 (for failures in time, give mtbf="6h")'
_BOUND = 'a whole number of steps, or a duration with its unit such as "10m"'
_NEVER = 2**62
_YOUNG_RUN_BUDGETS = 3
"""A new run may spend this many times its budget, so that it has saved before an early failure.

Its interval then grows with the uptime, which makes about three more saves in all.
"""
_ROUNDING = 1e-12
"""Keeps 1980.0000000000002 steps from being rounded up to 1981."""


@dataclass(frozen=True)
class Conditions:
    """The measurements that a policy decides on, all in seconds."""

    step_time: float
    """The time of one step, including the wait for data."""
    save_cost: float
    """All training time lost to one save: the stall, and the slowing of steps during the write."""
    write_time: float = 0.0
    """The time that a save's background write takes."""
    failures: Sequence[float] = ()
    """The uptime that ended in each counted failure, oldest first."""
    uptime: float = 0.0
    """The uptime since the last failure."""

    def __post_init__(self) -> None:
        require_positive("Conditions(step_time=)", self.step_time, "a number of seconds above 0")
        for name in ("save_cost", "write_time", "uptime"):
            _check_seconds(name, getattr(self, name))
        try:
            failures = tuple(self.failures)
        except TypeError:
            accepted = "a sequence of uptimes in seconds, one for each failure"
            raise argument_error(
                "Conditions(failures=)", accepted, self.failures, of_type=True
            ) from None
        for uptime in failures:
            _check_seconds("failures", uptime)
        object.__setattr__(self, "failures", failures)


class Policy(Protocol):
    """Decides how often to save. Any object with this method can be passed as ``every=``."""

    def interval(self, conditions: Conditions) -> int:
        """Return the number of steps between two saves."""


@dataclass(frozen=True, repr=False, kw_only=True)
class BoundedPolicy:
    """The bounds that every built-in policy takes as keywords.

    Each is a number of steps, or a duration such as ``"10m"``.

    Args:
        min_interval: The policy saves no more often than this.
        max_interval: The policy saves at least this often. It wins if the two bounds cross.
    """

    min_interval: Bound | None = None
    max_interval: Bound | None = None

    def __post_init__(self) -> None:
        low = self._check_bound("min_interval", self.min_interval)
        high = self._check_bound("max_interval", self.max_interval)
        if low and high and low[1] == high[1] and low[0] > high[0]:
            raise ArgumentError(
                f"{self._name('min_interval')} must not exceed max_interval; "
                f"got {self.min_interval!r} and {self.max_interval!r}"
            )

    def interval(self, conditions: Conditions) -> int:
        """The number of steps between two saves. Where the bounds cross, the upper one wins."""
        steps = self._unbounded(conditions)
        if isinstance(self.min_interval, str | timedelta):
            seconds = require_seconds("", self.min_interval)
            steps = max(steps, _round_up(seconds / conditions.step_time))
        elif self.min_interval is not None:
            steps = max(steps, int(self.min_interval))
        return max(1, min(steps, self.ceiling(conditions.step_time)))

    def ceiling(self, step_time: float) -> int:
        """``max_interval`` in steps."""
        if isinstance(self.max_interval, str | timedelta):
            steps = require_seconds("", self.max_interval) / step_time
            return max(1, math.floor(min(steps * (1 + _ROUNDING), _NEVER)))
        return _NEVER if self.max_interval is None else int(self.max_interval)

    def longest_seconds(self) -> float:
        """The wall time that may pass between two saves, whatever the steps take."""
        if isinstance(self.max_interval, str | timedelta):
            return require_seconds("", self.max_interval)
        return math.inf

    def _unbounded(self, conditions: Conditions) -> int:
        raise NotImplementedError

    def _name(self, argument: str) -> str:
        return f"{type(self).__name__}({argument}=)"

    def _check_bound(self, argument: str, bound: object) -> tuple[float, str] | None:
        name = self._name(argument)
        if bound is None:
            return None
        if isinstance(bound, float) or (isinstance(bound, str) and is_bare_number(bound)):
            raise argument_error(name, _BOUND, bound, of_type=True)
        if isinstance(bound, str | timedelta):
            return require_seconds(name, bound, _BOUND), "seconds"
        return require_int(name, bound, "steps"), "steps"

    def __repr__(self) -> str:
        ordered = sorted(fields(self), key=lambda field: field.name.endswith("_interval"))
        shown = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in ordered
            if getattr(self, field.name) is not None or field.default is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


@usage('Every(steps=500), Every(epochs=1) or Every("10m")')
@dataclass(frozen=True, repr=False)
class Every(BoundedPolicy):
    """Save at a fixed interval. Give exactly one of the arguments.

    Args:
        duration: Save at the first boundary after this much time, such as ``"10m"``.
        steps: Save at each multiple of this many steps.
        epochs: Save after each multiple of this many epochs. It takes no ``min_interval``.
    """

    duration: str | timedelta | None = None
    _: KW_ONLY
    steps: int | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        if [self.duration, self.steps, self.epochs].count(None) != 2:
            raise ArgumentError(
                "Every takes either steps, epochs or a duration: Every(steps=500), "
                'Every(epochs=1) or Every("10m")'
            )
        if self.epochs is not None:
            require_int(self._name("epochs"), self.epochs, "epochs")
            if self.min_interval is not None:
                raise ArgumentError("Every(epochs=) takes no min_interval: give more epochs")
        elif self.steps is not None:
            require_int(self._name("steps"), self.steps, "steps")
        elif isinstance(self.duration, str | timedelta):
            require_seconds(self._name("duration"), self.duration)
        else:
            accepted = 'a duration such as "90s" or "10m" (for steps, write Every(steps=500))'
            raise argument_error(self._name("duration"), accepted, self.duration, of_type=True)
        super().__post_init__()

    def longest_seconds(self) -> float:
        if self.duration is None or self.min_interval is not None:
            return super().longest_seconds()
        return min(require_seconds("", self.duration), super().longest_seconds())

    def _unbounded(self, conditions: Conditions) -> int:
        if self.steps is not None:
            return int(self.steps)
        if self.epochs is not None:
            return _NEVER
        return _round(require_seconds("", self.duration) / conditions.step_time)


@dataclass(frozen=True, repr=False)
class MeasuredPolicy(BoundedPolicy):
    """A policy based on the measured cost of a save. Its interval is at least one write long."""

    def _unbounded(self, conditions: Conditions) -> int:
        floor = _round_up(conditions.write_time / conditions.step_time)
        return max(floor, self._wanted(conditions))

    def _wanted(self, conditions: Conditions) -> int:
        raise NotImplementedError


@usage("Overhead(percent=3)")
@dataclass(frozen=True, repr=False)
class Overhead(MeasuredPolicy):
    """Save as often as a share of the wall time pays for.

    Args:
        percent: The share, as a percentage: 3 means 3%, and 0.03 means 0.03%.
    """

    percent: float = 3

    def __post_init__(self) -> None:
        require_positive(self._name("percent"), self.percent, _PERCENT, most=100)
        super().__post_init__()

    def _wanted(self, conditions: Conditions) -> int:
        return budget_steps(conditions, self.percent)


@usage('Optimal(mtbf="6h"), or Optimal(failure_rate=5e-6) in failures per step')
@dataclass(frozen=True, repr=False, kw_only=True)
class Optimal(MeasuredPolicy):
    """Save at the interval that wastes the least time, for a known rate of failure.

    Give either ``mtbf`` or ``failure_rate``.

    Args:
        mtbf: The mean time between failures, in seconds or as a duration such as ``"6h"``.
        failure_rate: The number of failures per step, such as ``5e-6``.
        exact: With False, Young's first-order formula replaces the exact optimum.
    """

    mtbf: Duration | None = None
    failure_rate: float | None = None
    exact: bool = True

    def __post_init__(self) -> None:
        if (self.mtbf is None) == (self.failure_rate is None):
            raise ArgumentError(
                'Optimal takes either mtbf, a duration such as "6h", '
                "or failure_rate, in failures per step such as 5e-6"
            )
        if self.mtbf is not None:
            require_seconds(self._name("mtbf"), self.mtbf)
        else:
            require_positive(self._name("failure_rate"), self.failure_rate, _RATE, most=1)
        if not isinstance(self.exact, bool):
            raise argument_error(self._name("exact"), "True or False", self.exact, of_type=True)
        super().__post_init__()

    def _mtbf(self, conditions: Conditions) -> float:
        if self.failure_rate is not None:
            return conditions.step_time / self.failure_rate
        return require_seconds("", self.mtbf)

    def _wanted(self, conditions: Conditions) -> int:
        period = formulas.optimal_period if self.exact else formulas.first_order_period
        return _round(period(conditions.save_cost, self._mtbf(conditions)) / conditions.step_time)


@usage('Adaptive(overhead=3, prior_mtbf="1h")')
@dataclass(frozen=True, repr=False)
class Adaptive(MeasuredPolicy):
    """Save within a budget until the first failure, and then by the rate of failure seen so far.

    A new run's first few saves come sooner, so that an early failure does not lose all its work.

    Args:
        overhead: The budget, as a percentage of wall time.
        prior_mtbf: A first guess at the mean time between failures. It steadies the early
            estimates, and keeps cheap saves from running without pause. With None, the policy is
            ``Overhead`` until a failure, and then uses the plain mean.
    """

    overhead: float = 3
    prior_mtbf: Duration | None = "1h"

    def __post_init__(self) -> None:
        require_positive(self._name("overhead"), self.overhead, _PERCENT, most=100)
        if self.prior_mtbf is not None:
            require_seconds(self._name("prior_mtbf"), self.prior_mtbf)
        super().__post_init__()

    def _mtbf(self, conditions: Conditions) -> float | None:
        prior = None if self.prior_mtbf is None else require_seconds("", self.prior_mtbf)
        if prior is not None and conditions.failures:
            prior = formulas.scaled_prior(prior, conditions.save_cost)
        return formulas.estimate_mtbf(conditions.failures, conditions.uptime, prior)

    def _wanted(self, conditions: Conditions) -> int:
        steps = self._best(conditions)
        if conditions.failures:
            return steps
        least = budget_steps(conditions, self.overhead)
        if conditions.uptime and self.prior_mtbf is not None:  # 0 means that it was not given.
            young = formulas.new_run_period(conditions.uptime)
            steps = min(steps, _round(young / conditions.step_time))
            age = conditions.uptime / conditions.step_time
            least = min(least, _round_up(max(least, age) / _YOUNG_RUN_BUDGETS))
        return max(steps, least)

    def _best(self, conditions: Conditions) -> int:
        """Return the interval that wastes least at the estimated MTBF."""
        period = self._period(conditions.save_cost, self._mtbf(conditions) or 0.0)
        return _round(period / conditions.step_time)

    def _period(self, save_cost: float, mtbf: float) -> float:
        return formulas.optimal_period(save_cost, mtbf)


@dataclass(frozen=True, repr=False)
class FirstOrderAdaptive(Adaptive):
    """``Adaptive`` with Young's formula in place of the exact optimum."""

    def _period(self, save_cost: float, mtbf: float) -> float:
        return formulas.first_order_period(save_cost, mtbf)


def check_policy(every: object) -> None:
    if every is None:
        return
    if isinstance(every, type) or not callable(getattr(every, "interval", None)):
        accepted = 'a policy such as Adaptive(), Every(steps=500) or Every("10m"), or None'
        raise argument_error("every", accepted, every, of_type=True)


def is_by_epoch(policy: Policy | None) -> bool:
    """Whether only the end of an epoch makes ``policy`` save."""
    return isinstance(policy, Every) and policy.epochs is not None and policy.max_interval is None


def is_due_at(policy: Policy | None, epochs_done: int) -> bool:
    """Whether ``policy`` wants a save at the end of that epoch."""
    return (
        isinstance(policy, Every) and policy.epochs is not None and not epochs_done % policy.epochs
    )


def assumed_mtbf(policy: Policy | None, conditions: Conditions) -> float | None:
    """The MTBF that ``policy`` acts on; for a policy that needs none, the observed one."""
    if isinstance(policy, Adaptive | Optimal):
        return policy._mtbf(conditions)
    return formulas.estimate_mtbf(conditions.failures, conditions.uptime, None)


def budget_steps(conditions: Conditions, percent: float) -> int:
    return _round_up(formulas.budget_period(conditions.save_cost, percent) / conditions.step_time)


def _check_seconds(field: str, value: object) -> None:
    if type(value) is float and 0 <= value < float("inf"):
        return
    name, accepted = f"Conditions({field}=)", "a number of seconds, 0 or more"
    if require_real(name, value, accepted) < 0:
        raise argument_error(name, accepted, value)


def _round(steps: float) -> int:
    return round(min(steps, _NEVER))


def _round_up(steps: float) -> int:
    return math.ceil(min(steps * (1 - _ROUNDING), _NEVER))
