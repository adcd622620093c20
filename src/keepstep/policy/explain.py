"""Explains in one sentence why a policy chose its interval."""

from __future__ import annotations

from dataclasses import dataclass

from keepstep._units import count_text, duration_text
from keepstep.policy.intervals import (
    Adaptive,
    BoundedPolicy,
    Conditions,
    Every,
    FirstOrderAdaptive,
    MeasuredPolicy,
    Optimal,
    Overhead,
    Policy,
    assumed_mtbf,
    budget_steps,
    is_by_epoch,
)

NO_POLICY = "There is no policy: it saves only on request, on preemption and at the end."

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Decision:
    """The interval that a policy chose, with the measurements that it was given."""

    policy: Policy
    conditions: Conditions
    interval: int
    cost_is_measured: bool = True


def name_of(policy: Policy | None) -> str:
    """Return a built-in policy's ``repr``, or the class name of a user's policy.

    A user's ``repr`` may be slow, or contain anything.
    """
    if policy is None:
        return "None"
    return (repr(policy) if _built_in(policy) else type(policy).__name__)[:_LONGEST_NAME]


def explain(decision: Decision) -> str:
    steps = decision.interval
    if isinstance(policy := decision.policy, Every) and policy.epochs and is_by_epoch(policy):
        often = "epoch" if policy.epochs == 1 else count_text(policy.epochs, "epoch")
        return f"It saves every {often}, because that interval is fixed."
    seconds = duration_text(min(steps, 2**62) * decision.conditions.step_time)
    often = "step" if steps == 1 else count_text(min(steps, 2**62), "step")
    return f"It saves every {often} ({seconds}), because {_cause(decision)}."


def _built_in(policy: Policy) -> BoundedPolicy | None:
    """Return ``policy`` if it is built in, else None. A user's subclass may decide differently."""
    is_ours = type(policy).__module__ == BoundedPolicy.__module__
    return policy if is_ours and isinstance(policy, BoundedPolicy) else None


def _cause(decision: Decision) -> str:
    policy, conditions = _built_in(decision.policy), decision.conditions
    if policy is None:
        return f"the policy {name_of(decision.policy)} says so"
    unbounded = max(1, policy._unbounded(conditions))
    is_capped = unbounded != decision.interval == policy.ceiling(conditions.step_time)
    if is_capped and policy.max_interval is not None:
        return f"max_interval={policy.max_interval!r} allows no longer"
    if decision.interval > unbounded:
        return f"min_interval={policy.min_interval!r} allows no shorter"
    if isinstance(policy, Every):
        return "that interval is fixed"
    if not decision.cost_is_measured:
        return "no save has been measured yet, and an early one shows what they cost"
    assert isinstance(policy, MeasuredPolicy)
    if unbounded > max(1, policy._wanted(conditions)):
        return (
            f"a write takes {duration_text(conditions.write_time)}, and the next must wait for it"
        )
    return _trade_off(policy, conditions, unbounded)


def _trade_off(policy: MeasuredPolicy, conditions: Conditions, steps: int) -> str:
    cost = f"a save costs {duration_text(conditions.save_cost)}"
    if isinstance(policy, Overhead):
        return f"{cost}, and saving may take {float(policy.percent):g}% of the time"
    mtbf = duration_text(assumed_mtbf(policy, conditions) or 0.0)
    is_rough = isinstance(policy, FirstOrderAdaptive) or not getattr(policy, "exact", True)
    least = "least, by Young's approximation," if is_rough else "least"
    best = f"that wastes {least} when {cost} and a failure comes every {mtbf}"
    if isinstance(policy, Optimal):
        return f"{best}, as the policy was told"
    assert isinstance(policy, Adaptive)
    if not conditions.failures:
        if policy.prior_mtbf is None or steps == budget_steps(conditions, policy.overhead):
            budget = f"saving may take {float(policy.overhead):g}% of the time"
            return f"{cost}, and until the first failure {budget}"
        if steps < max(policy._best(conditions), budget_steps(conditions, policy.overhead)):
            uptime = duration_text(conditions.uptime)
            return (
                f"the run has been up for only {uptime}, and puts little at risk while it is young"
            )
        return f"{best}, as prior_mtbf and the uptime suggest while nothing has failed"
    prior = "" if policy.prior_mtbf is None else " and prior_mtbf"
    return f"{best}, as estimated from {count_text(len(conditions.failures), 'failure')}{prior}"
