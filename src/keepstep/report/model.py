"""The contents of a run's report, and the waste that they predict for other intervals."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

from keepstep.history.accounting import Spent
from keepstep.history.records import LaunchRecord, past_after
from keepstep.policy import formulas
from keepstep.policy.formulas import waste

PARTS = {
    "useful": "useful work",
    "saving": "saving",
    "lost": "lost work",
    "recovery": "recovery",
    "downtime": "downtime",
}
"""The parts of wall time, with their labels. Each has the figure ``<part>_seconds``."""


@dataclass(frozen=True)
class Entry:
    """One launch, as the report accounts for it."""

    record: LaunchRecord
    ended: str
    """How the launch ended: as in the record, or else ``killed`` or ``running``."""
    at: float
    """The run's wall time at the record's ``started``."""
    startup: float
    spent: Spent
    useful: float
    downtime: float | None
    """The downtime before this launch. None if the previous record is missing."""

    @property
    def begin(self) -> float:
        return self.at - self.startup

    @property
    def end(self) -> float:
        return self.at + self.spent.total

    @property
    def recovery(self) -> float:
        return self.startup + self.spent.recovery

    @property
    def lost(self) -> float:
        return self.spent.work - self.useful

    @property
    def last_step(self) -> int:
        record = self.record
        if record.lead_in is None:
            return record.first_step
        return max(record.step, record.durable_step or 0) if record.saves else record.step

    @property
    def is_failure(self) -> bool:
        """Whether the estimate of the MTBF counts this launch as a failure."""
        counted = past_after(self.record).failure_count > self.record.past.failure_count
        return counted and self.ended != "running"

    def as_json(self) -> dict[str, Any]:
        record = self.record
        return {
            "number": record.number,
            "host": record.host,
            "series": record.series,
            "started": record.started - self.startup,
            "ended": self.ended,
            "error": record.error,
            "failure": self.is_failure,
            "first_step": record.first_step,
            "last_step": self.last_step,
            "saves": record.saves,
            "uploads": record.uploads,
            "bytes_written": record.bytes_written,
            "interval": record.interval,
            "useful_seconds": self.useful,
            "saving_seconds": self.spent.saving,
            "lost_seconds": self.lost,
            "recovery_seconds": self.recovery,
            "downtime_seconds": self.downtime,
        }


@dataclass(frozen=True)
class Report:
    """Where one run's wall time went, in total and for each launch."""

    path: str
    entries: tuple[Entry, ...]
    figures: dict[str, Any]
    """Numbers under the names that ``run.stats`` gives them; None for what is not known."""
    policy: str | None
    reason: str
    notes: tuple[str, ...]
    """What the report lacks, and what it has assumed instead."""

    @property
    def live(self) -> bool:
        return bool(self.entries) and self.entries[-1].ended == "running"

    def as_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "live": self.live,
            **self.figures,
            "policy": self.policy,
            "reason": self.reason,
            "notes": list(self.notes),
            "launches": [entry.as_json() for entry in self.entries],
        }


@dataclass(frozen=True)
class WasteModel:
    """A run's measured times in seconds, from which the waste of any interval is predicted."""

    period: float
    """The run's own training time between saves."""
    step_time: float
    save_cost: float
    write_time: float
    recovery: float
    downtime: float
    mtbf: float
    basis: str
    """Where ``mtbf`` comes from, in words."""

    @property
    def best_period(self) -> float:
        """The best interval that is possible: a save needs a finished step and an idle writer."""
        optimum = formulas.optimal_period(self.save_cost, self.mtbf)
        return max(optimum, self.step_time, self.write_time)

    def waste(self, period: float, mtbf: float | None = None) -> float:
        wait_for_writer = max(0.0, self.write_time - period)
        return waste(
            period,
            self.save_cost + wait_for_writer,
            mtbf or self.mtbf,
            write_time=self.write_time,
            recovery=self.recovery,
            downtime=self.downtime,
        )


def waste_model_of(report: Report) -> WasteModel | None:
    """Return a run's ``WasteModel``, or None until a step and a save have been measured."""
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
    # A process's start-up counts as downtime here, as the MTBF's uptimes leave it out.
    gaps = (
        later.startup + later.downtime
        for earlier, later in itertools.pairwise(report.entries)
        if earlier.is_failure and later.downtime is not None
    )
    return WasteModel(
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
    """Return the policy's interval in seconds, or if none is recorded, the mean of the saves."""
    interval, step_time = report.figures["interval"], report.figures["step_time"]
    if interval and step_time:
        return float(interval * step_time)
    saves = sum(entry.record.saves for entry in report.entries)
    return sum(entry.spent.work for entry in report.entries) / saves if saves else None
