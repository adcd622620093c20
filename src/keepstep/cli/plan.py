"""``keepstep plan``: computes a save interval from a job's costs and failure rate."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from keepstep._arguments import require_positive
from keepstep._units import count_text, duration_text
from keepstep.cli import common, cost_options
from keepstep.cli.common import JsonOption
from keepstep.errors import ArgumentError
from keepstep.planning.plan import Costs, Forecast, choose, forecast
from keepstep.policy.explain import Decision, explain
from keepstep.policy.intervals import Optimal, Overhead

_POOR_GOODPUT = 0.5


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


def plan(
    step_time: cost_options.StepTime = None,
    save_cost: cost_options.SaveCost = None,
    write_time: cost_options.WriteTime = None,
    recovery_time: cost_options.RecoveryTime = None,
    downtime: cost_options.Downtime = None,
    upload_cost: cost_options.UploadCost = None,
    upload_time: cost_options.UploadTime = None,
    loss_mtbf: cost_options.LossMtbf = None,
    directory: cost_options.FromRun = None,
    mtbf: Annotated[str | None, _option("TIME", "The job's mean time between failures.")] = None,
    node_mtbf: Annotated[
        str | None, _option("TIME", "One node's mean time between failures. It needs --nodes.")
    ] = None,
    nodes: Annotated[
        int | None, _option("N", "The number of nodes in the job.", min=1, max=10**9)
    ] = None,
    failure_rate: Annotated[
        float | None, _option("RATE", "The failures per step, such as 5e-6.")
    ] = None,
    overhead: Annotated[
        str | None, _option("PERCENT", "The largest share of wall time that saving may take.")
    ] = None,
    interval: Annotated[
        str | None,
        typer.Option(
            metavar="STEPS|TIME", help="An interval to compare, such as 500 steps or 30m."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compute how often to save, and the share of time that will be useful work (the goodput).

    For example: keepstep plan --step-time 2s --save-cost 30s --mtbf 6h --interval 500

    A TIME is written as 350ms, 1h30m or 02:00:00; a bare number is seconds.
    """
    run = cost_options.measured(directory)
    costs = cost_options.costs(
        run,
        step_time=step_time,
        save_cost=save_cost,
        write_time=write_time,
        recovery_time=recovery_time,
        downtime=downtime,
    )
    percent = None if overhead is None else cost_options.percent(overhead)
    mean, basis = _mtbf(costs, mtbf, node_mtbf, nodes, failure_rate)
    if mean is None and run is not None:
        mean, basis = run.mtbf, run.basis
    if mean is None and percent is None:
        raise ArgumentError(
            "there is nothing to plan for. Give --mtbf 6h, or --node-mtbf 1y with --nodes 512, "
            "or --failure-rate 5e-6, or a budget with --overhead 3"
        )
    costs = cost_options.with_mirror(costs, mean, upload_cost, upload_time, loss_mtbf)
    policy, conditions = choose(costs, mean, percent), costs.conditions()
    planned = forecast(costs, policy.interval(conditions), mean)
    steps = run.interval if run else None
    if interval is not None:
        steps = cost_options.fixed_policy(interval).interval(conditions)
    current = None if steps is None else forecast(costs, steps, mean)
    reason = explain(Decision(policy, conditions, planned.interval))
    notes = _notes(costs, planned, mean)
    if as_json:
        choice = {
            "policy": _code(policy),
            "reason": reason,
            "current": current and current.as_json(),
        }
        common.say_json(
            {**costs.as_json(), "mtbf": mean, **planned.as_json(), **choice, "notes": notes}
        )
        return
    failing = f"{duration_text(mean)} ({basis})" if mean else "not given: goodput counts no failure"
    common.say_table([*cost_options.job_rows(costs), ("MTBF", failing)])
    common.say()
    _say_forecasts(costs, planned, current)
    if current is not None and mean:  # Without failures, the longer interval would always win.
        _say_gain(86400 * (planned.goodput - current.goodput))
    common.say(f"\n{reason}\nIn a script: every={_code(policy)}")
    for note in notes:
        common.say(f"note: {note}")


def _notes(costs: Costs, planned: Forecast, mtbf: float | None) -> list[str]:
    if mtbf is None:
        return []
    notes = []
    best = forecast(costs, choose(costs, mtbf, None).interval(costs.conditions()), mtbf)
    if best.interval < planned.interval:
        notes.append(
            f"Without --overhead, saving every {cost_options.interval_text(best.interval, costs)} "
            f"takes {best.overhead:.2f}% and gives a goodput of {best.goodput:.2%}."
        )
    if best.goodput < _POOR_GOODPUT:
        notes.append(
            f"With a failure every {duration_text(mtbf)}, most of the time is wasted at any "
            "interval. Check the units: a bare number is seconds, and m is minutes."
        )
    return notes


def _code(policy: Optimal | Overhead) -> str:
    if isinstance(policy, Overhead):
        return f"Overhead(percent={policy.percent:g})"
    return f"Optimal(mtbf={policy.mtbf:.10g})"


def _mtbf(
    costs: Costs, of_job: str | None, of_node: str | None, nodes: int | None, rate: float | None
) -> tuple[float | None, str]:
    """Return the job's MTBF in seconds, and in words where it comes from."""
    options = {"--mtbf": of_job, "--node-mtbf": of_node, "--failure-rate": rate}
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(f"{' and '.join(given)} each set the rate of failure. Give only one")
    if (of_node is None) != (nodes is None):
        raise ArgumentError(
            "--node-mtbf and --nodes go together, as in --node-mtbf 1y --nodes 512. "
            "--mtbf is the MTBF of the whole job"
        )
    if of_node is not None and nodes is not None:
        each = cost_options.duration("--node-mtbf", of_node)
        return each / nodes, f"{duration_text(each)} over {count_text(nodes, 'node')}"
    if rate is not None:
        accepted = "failures per step, above 0 and at most 1 (for failures in time, give --mtbf)"
        require_positive("--failure-rate", rate, accepted, most=1)
        return min(costs.step_time / rate, 1e30), f"{rate:g} failures a step"
    return None if of_job is None else cost_options.duration("--mtbf", of_job), "as given"


def _say_forecasts(costs: Costs, planned: Forecast, current: Forecast | None) -> None:
    rows = [("", "interval", "overhead", "goodput", "uploads" if costs.mirror else "")]
    for name, each in (("planned", planned), ("current", current)):
        if each is not None:
            interval = cost_options.interval_text(each.interval, costs)
            uploads = f"every {duration_text(each.upload_interval)}" if each.upload_interval else ""
            rows.append((name, interval, f"{each.overhead:.2f}%", f"{each.goodput:.2%}", uploads))
    common.say_table(rows, right=(2, 3))


def _say_gain(gain: float) -> None:
    amount = f"{duration_text(abs(gain))} {'less' if gain < 0 else 'more'}"
    common.say(f"\nThe plan yields {amount if gain else 'the same'} useful work a day.")
