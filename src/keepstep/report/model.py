"""What a report holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from keepstep.engine.accounts import Spent
from keepstep.engine.history import Record, fold

PARTS = {
    "useful": "useful work",
    "saving": "saving",
    "lost": "lost work",
    "recovery": "recovery",
    "downtime": "downtime",
}
"""Of wall time. The figure of each is ``<part>_seconds``."""


@dataclass(frozen=True)
class Entry:
    """One launch, as the report accounts for it."""

    record: Record
    ended: str
    """As in the record, or else ``killed`` or ``running``."""
    at: float
    """The run's wall time at the record's ``started``."""
    startup: float
    spent: Spent
    useful: float
    downtime: float | None
    """Before it. None if the record before it is lacking."""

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
        """Whether the estimate of the MTBF counts it as one."""
        counted = fold(self.record).failure_count > self.record.past.failure_count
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
