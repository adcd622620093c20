"""``keepstep simulate``: compares the policies on a log of failures."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from keepstep._arguments import argument_error
from keepstep._units import count_text, duration_text
from keepstep.cli import common, cost_options, progress
from keepstep.cli.common import JsonOption
from keepstep.planning.failure_log.model import DateOrder, DecimalMark, Hints, Trace, Values
from keepstep.planning.failure_log.reading import read_trace
from keepstep.planning.simulate import MOST_REPLAYED, Comparison, Result
from keepstep.policy.intervals import Adaptive, Every, Optimal, Overhead, Policy
from keepstep.storage.atomic_output import atomic_output, local_path

_USUAL_INTERVALS = ("10m", "1h")
_FEW_FAILURES = 10
_HEADINGS = ("policy", "mean interval", "saving", "lost work", "goodput", "waste to best")


def _hint(help: str, metavar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, case_sensitive=False)


def simulate(
    trace: Annotated[
        str,
        typer.Argument(
            metavar="TRACE", help="The log, as CSV, TSV, JSON or sacct's output. Give - for stdin."
        ),
    ],
    step_time: cost_options.StepTime = None,
    save_cost: cost_options.SaveCost = None,
    write_time: cost_options.WriteTime = None,
    recovery_time: cost_options.RecoveryTime = None,
    downtime: cost_options.Downtime = None,
    upload_cost: cost_options.UploadCost = None,
    upload_time: cost_options.UploadTime = None,
    loss_mtbf: cost_options.LossMtbf = None,
    directory: cost_options.FromRun = None,
    work: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="End the job after this much training, and not when the log ends."
        ),
    ] = None,
    interval: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STEPS|TIME", help="A fixed interval to compare. You can give several."
        ),
    ] = None,
    overhead: Annotated[
        str, typer.Option(metavar="PERCENT", help="The share of wall time that saving may take.")
    ] = "3",
    replicas: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The number of simulated jobs to average over."),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The random seed of the simulated jobs.")
    ] = 0,
    plot: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also draw a chart in this .png, .svg or .pdf file."),
    ] = None,
    column: Annotated[
        str | None, _hint("The name or number of the column to read.", "NAME")
    ] = None,
    values: Annotated[
        Values | None, _hint("Whether the values are times of failure, or uptimes.")
    ] = None,
    unit: Annotated[
        str | None, _hint("The unit of bare numbers: ms, s, min, h or d.", "UNIT")
    ] = None,
    dates: Annotated[
        DateOrder | None, _hint("The order of the parts in a date such as 01/02/2024.")
    ] = None,
    decimal: Annotated[DecimalMark | None, _hint("The decimal mark in numbers.")] = None,
    failure_states: Annotated[
        str | None, _hint("The states that count as failures, such as NODE_FAIL,TIMEOUT.", "A,B")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a log of failures, and compare the policies with fixed intervals.

    For example: keepstep simulate failures.csv --step-time 2s --save-cost 30s

    A TIME is written as 350ms, 1h30m or 02:00:00; a bare number is seconds. The options from
    --column on are only for a log that can be read in more than one way.
    """
    draw = None if plot is None else _plotter(plot)
    with progress.shown("reading the log"):
        log = read_trace(trace, Hints(column, values, unit, dates, decimal, failure_states))
    print(common.printable(f"keepstep: read {log.reading}"), file=sys.stderr)
    run = cost_options.measured(directory)
    costs = cost_options.costs(
        run,
        step_time=step_time,
        save_cost=save_cost,
        write_time=write_time,
        recovery_time=recovery_time,
        downtime=downtime,
    )
    if downtime is None and log.downtime is not None:
        costs = replace(costs, downtime=log.downtime)
    costs = cost_options.with_mirror(costs, log.mtbf, upload_cost, upload_time, loss_mtbf)
    policies = _policies(log, cost_options.percent(overhead))
    for policy in map(cost_options.fixed_policy, interval or _USUAL_INTERVALS):
        policies[f"every {policy.duration or count_text(policy.steps or 0, 'step')}"] = policy
    seconds = math.inf if work is None else cost_options.duration("--work", work)
    with progress.shown("finding the best fixed interval") as describe:
        comparison = Comparison(log.uptimes, costs, seconds, replicas, seed)
        policies["best fixed, in hindsight"] = Every(steps=comparison.best)
        results = []
        for number, name in enumerate(policies, 1):
            describe(f"replaying policy {number} of {len(policies)}")
            results.append(comparison.result(name, policies[name]))
    if draw is not None:
        draw(comparison, results)
    if as_json:
        common.say_json(_as_json(log, comparison, results))
    else:
        _say(log, comparison, results)
    if plot is not None:
        sys.stdout.flush()
        print(common.printable(f"keepstep: wrote {plot}"), file=sys.stderr)


def _policies(log: Trace, percent: float) -> dict[str, Policy]:
    return {
        "Adaptive": Adaptive(percent),
        "Adaptive, without a prior": Adaptive(percent, prior_mtbf=None),
        "Optimal, told the MTBF": Optimal(mtbf=log.mtbf),
        f"Overhead, {percent:g}%": Overhead(percent),
    }


def _plotter(path: str) -> Callable[[Comparison, Sequence[Result]], None]:
    """Return a function that writes the plot. Any mistake fails now, and not after the replay."""
    file_format = os.path.splitext(path)[1][1:].lower()
    if file_format not in ("png", "svg", "pdf"):
        raise argument_error("--plot", "the name of a file that ends in .png, .svg or .pdf", path)
    target = local_path(path, "--plot")
    with common.needing_report_extra("--plot needs matplotlib"):
        from keepstep.planning.plot import draw

    def write(comparison: Comparison, results: Sequence[Result]) -> None:
        with atomic_output(target, replace=True) as (draft,):
            draft.write_bytes(draw(comparison, results, file_format))

    return write


def _notes(log: Trace, comparison: Comparison, results: Sequence[Result]) -> list[str]:
    notes = list(log.notes)
    if comparison.scale > 1:
        notes.append(
            f"The log is long, so each replica replays {MOST_REPLAYED:,} of its failures, in "
            "stretches from all over it. Totals are scaled to the whole log."
        )
    if log.failures < _FEW_FAILURES:
        notes.append("With so few failures, the best interval in hindsight is largely luck.")
    if any(result.ratio is None for result in results):
        notes.append("A row has no ratio if some of its jobs advanced too slowly to finish.")
    return notes


def _as_json(log: Trace, comparison: Comparison, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "failures": log.failures,
        "mtbf": log.mtbf,
        **comparison.costs.as_json(),
        "work": comparison.work if comparison.work < math.inf else None,
        "replicas": comparison.replicas,
        "best_interval": comparison.best,
        "policies": [comparison.figures(result) for result in results],
        "notes": _notes(log, comparison, results),
    }


def _say(log: Trace, comparison: Comparison, results: Sequence[Result]) -> None:
    costs, work = comparison.costs, comparison.work
    length = f"{duration_text(work)} of training" if work < math.inf else "the whole log"
    common.say_table(
        [
            ("log", f"{count_text(log.failures, 'failure')}, MTBF {duration_text(log.mtbf)}"),
            *cost_options.job_rows(costs),
            ("replay", f"{length}; the mean of {count_text(comparison.replicas, 'replica')}"),
        ]
    )
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for result in results:
        tally = result.tally
        shares = (f"{part / tally.wall:.2%}" for part in (tally.saving, tally.lost, tally.useful))
        interval = cost_options.interval_text(result.interval, costs) if result.interval else "-"
        ratio = "-" if result.ratio is None else f"{result.ratio:.2f}x"
        rows.append((result.name, interval, *shares, ratio))
    common.say()
    common.say_table(rows, right=(2, 3, 4, 5))
    for note in _notes(log, comparison, results):
        common.say(f"note: {note}")
