"""Chooses a save interval by formula, and forecasts its overhead and goodput."""

from __future__ import annotations

import math
from dataclasses import dataclass

from keepstep.policy.formulas import goodput, optimal_period
from keepstep.policy.intervals import Conditions, Optimal, Overhead


@dataclass(frozen=True)
class MirrorCosts:
    """What a job's uploads take, and how often it needs them. All in seconds."""

    upload_cost: float
    upload_time: float
    loss_mtbf: float
    """The mean time between the failures that also lose the run directory."""

    def as_json(self) -> dict[str, float]:
        return {
            "upload_cost": self.upload_cost,
            "upload_time": self.upload_time,
            "loss_mtbf": self.loss_mtbf,
        }

    def best_period(self, save_period: float) -> float:
        """Return the best training time between uploads. Each sends one of the saves."""
        best = max(optimal_period(self.upload_cost, self.loss_mtbf), self.upload_time)
        return whole_saves(best, save_period)

    def goodput(self, save_period: float) -> float:
        """Return the share of the goodput that the best uploads, and the losses, leave."""
        period = self.best_period(save_period)
        further_back = (period - save_period) / 2 + self.upload_time
        return period / (period + self.upload_cost) * math.exp(-further_back / self.loss_mtbf)


def whole_saves(period: float, save_period: float) -> float:
    return save_period * max(1, math.ceil(period / save_period - 1e-9))


@dataclass(frozen=True)
class Costs:
    """The seconds that a job spends on a step, a save and a failure."""

    step_time: float
    save_cost: float
    write_time: float = 0.0
    recovery_time: float = 0.0
    """From the start of a launch until it trains."""
    downtime: float = 0.0
    """From a failure to the next launch."""
    mirror: MirrorCosts | None = None

    def as_json(self) -> dict[str, float]:
        return {
            "step_time": self.step_time,
            "save_cost": self.save_cost,
            "write_time": self.write_time,
            "recovery_time": self.recovery_time,
            "downtime": self.downtime,
            **(self.mirror.as_json() if self.mirror else {}),
        }

    def conditions(self, failures: tuple[float, ...] = (), uptime: float = 0.0) -> Conditions:
        return Conditions(self.step_time, self.save_cost, self.write_time, failures, uptime)

    def cycle(self, steps: int) -> float:
        """Return the seconds from one save to the next. A save waits for the previous write."""
        return max(steps * self.step_time, self.write_time) + self.save_cost

    def goodput(self, steps: int, mtbf: float) -> float:
        """Return the expected goodput with a save every ``steps``, and failures at random."""
        period = steps * self.step_time
        return (self.mirror.goodput(period) if self.mirror else 1.0) * goodput(
            period,
            self.cycle(steps) - period,
            mtbf,
            write_time=self.write_time,
            recovery=self.recovery_time,
            downtime=self.downtime,
        )


@dataclass(frozen=True)
class Forecast:
    """What the formula expects of one interval."""

    interval: int
    interval_seconds: float
    overhead: float
    """The percentage of time that saves and uploads take while nothing fails."""
    goodput: float
    """Without an MTBF, the goodput of a job that never fails."""
    upload_interval: float | None = None
    """With a mirror, the seconds of training between two uploads."""

    def as_json(self) -> dict[str, float]:
        return {
            "interval": self.interval,
            "interval_seconds": self.interval_seconds,
            "overhead": self.overhead,
            "goodput": self.goodput,
            **({"upload_interval": self.upload_interval} if self.upload_interval else {}),
        }


def forecast(costs: Costs, steps: int, mtbf: float | None) -> Forecast:
    period = steps * costs.step_time
    training, uploads = period / costs.cycle(steps), None
    if costs.mirror is not None:
        uploads = costs.mirror.best_period(period)
        training *= uploads / (uploads + costs.mirror.upload_cost)
    expected = costs.goodput(steps, mtbf or math.inf)
    return Forecast(steps, period, 100 * (1 - training), expected, uploads)


def choose(costs: Costs, mtbf: float | None, percent: float | None) -> Optimal | Overhead:
    """Return the policy that wastes least within the budget. Needs ``mtbf`` or ``percent``."""
    policies: list[Optimal | Overhead] = [Optimal(mtbf=float(f"{mtbf:.6g}"))] if mtbf else []
    policies += [Overhead(percent=percent)] if percent else []
    return max(policies, key=lambda policy: policy.interval(costs.conditions()))
