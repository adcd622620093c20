"""What a run's own measurements predict for other intervals."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass

from keepstep.policy import formulas, goodput
from keepstep.report.model import Report


@dataclass(frozen=True)
class Outlook:
    """All in seconds."""

    period: float
    """The run's own training time between saves."""
    step_time: float
    save_cost: float
    write_time: float
    recovery: float
    downtime: float
    mtbf: float
    basis: str
    """Where ``mtbf`` is from."""

    @property
    def best_period(self) -> float:
        """Of those that can be had: a save needs a step's end, and an idle writer."""
        optimum = formulas.optimal_period(self.save_cost, self.mtbf)
        return max(optimum, self.step_time, self.write_time)

    def waste(self, period: float, mtbf: float | None = None) -> float:
        wait_for_writer = max(0.0, self.write_time - period)
        return goodput.waste(
            period,
            self.save_cost + wait_for_writer,
            mtbf or self.mtbf,
            write_time=self.write_time,
            recovery=self.recovery,
            downtime=self.downtime,
        )


def outlook_of(report: Report) -> Outlook | None:
    """None until a step and a save have been measured."""
    figures, period = report.figures, _period(report)
    choices = {
        "the observed MTBF": figures["mtbf_observed"],
        "the MTBF that the policy assumes": figures["mtbf"],
        "the least MTBF that is likely": figures["mtbf_low"],
    }
    basis = next((name for name, mtbf in choices.items() if mtbf), None)
    if basis is None or not period or not figures["save_cost"]:
        return None
    recoveries = [e.spent.recovery for e in report.entries if e.record.lead_in is not None]
    # The start of a process is no part of the uptime that the MTBF is made of.
    gaps = (
        later.startup + later.downtime
        for earlier, later in itertools.pairwise(report.entries)
        if earlier.is_failure and later.downtime is not None
    )
    return Outlook(
        period=period,
        step_time=figures["step_time"] or 0.0,
        save_cost=figures["save_cost"],
        write_time=figures["write_time"] or 0.0,
        recovery=statistics.fmean(recoveries or [0.0]),
        downtime=statistics.fmean(list(gaps) or [0.0]),
        mtbf=choices[basis],
        basis=basis,
    )


def _period(report: Report) -> float | None:
    """The policy's; or where there is none, or none recorded, the mean of the saves made."""
    interval, step_time = report.figures["interval"], report.figures["step_time"]
    if interval and step_time:
        return float(interval * step_time)
    saves = sum(entry.record.saves for entry in report.entries)
    return sum(entry.spent.work for entry in report.entries) / saves if saves else None
