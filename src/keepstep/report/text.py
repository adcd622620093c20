"""Puts a report into words, for both the terminal and the HTML page."""

from __future__ import annotations

from keepstep._units import count_text, duration_text, size_text, time_text
from keepstep.history.records import FAILURES_KEPT
from keepstep.policy.formulas import CONFIDENCE
from keepstep.report.model import PARTS, Entry, Report

HEADINGS = ("launch", "started", "host", "steps", "ran", "saves", "lost", "ended")
RIGHT_ALIGNED = (0, 4, 5, 6)


def status(report: Report) -> str:
    if not report.entries:
        return "no launches are known"
    last = report.entries[-1]
    how = "ended by an error" if last.ended == "error" else last.ended
    return f"{how} at step {last.last_step:,}, in launch {last.record.number:,}"


def split(report: Report) -> list[tuple[str, str, str]]:
    """Return the name, length and share of each part of wall time. The shares add up to 100%."""
    seconds = [report.figures[f"{part}_seconds"] for part in PARTS]
    shares = (f"{tenths / 10:.1f}%" for tenths in _thousandths(seconds))
    return list(zip(PARTS.values(), map(duration_text, seconds), shares, strict=True))


def row(entry: Entry) -> tuple[str, ...]:
    record = entry.record
    steps = f"{record.first_step:,} to {entry.last_step:,}"
    if record.lead_in is None:
        steps = "none"
    return (
        str(record.number),
        time_text(record.started - entry.startup),
        record.host,
        steps + (f" (series {record.series})" if record.series else ""),
        duration_text(entry.end - entry.begin),
        f"{record.saves:,}",
        duration_text(entry.lost) if entry.lost else "-",
        ending(entry),
    )


def ending(entry: Entry) -> str:
    how = f"error: {entry.record.error}" if entry.ended == "error" else entry.ended
    if entry.ended not in ("killed", "error") or entry.is_failure:
        return how
    return how + (", before its first step" if entry.record.recovery_time is None else ", again")


def mtbf(report: Report) -> tuple[str, str]:
    """Return the MTBF as text, and a phrase on how certain it is."""
    observed, low, high = (report.figures[f"mtbf_{name}"] for name in ("observed", "low", "high"))
    if low is None:
        return "unknown", "no launch has trained yet"
    if observed is None:
        one_sided = (1 + CONFIDENCE) / 2
        return f"over {duration_text(low)}", f"with {one_sided:.0%} confidence; no failure yet"
    failures = count_text(report.figures["failures"], "failure")
    if report.figures["failures"] > FAILURES_KEPT:
        failures = f"the last {FAILURES_KEPT} of {failures}"
    bounds = f"{duration_text(low)} to {duration_text(high)}"
    return duration_text(observed), f"{bounds} with {CONFIDENCE:.0%} confidence, from {failures}"


def facts(report: Report) -> list[tuple[str, str]]:
    total, daily = report.figures["bytes_written"], report.figures["bytes_per_day"]
    return [
        ("MTBF", "{} ({})".format(*mtbf(report))),
        ("written", f"{size_text(daily or 0)} a day ({size_text(total)} in all)"),
        *([("policy", report.policy)] if report.policy else []),
        ("interval", report.reason),
        *([("mirror", _uploads(report))] if report.figures["upload_interval"] else []),
    ]


def _uploads(report: Report) -> str:
    figures = report.figures
    period, seconds, mtbf = (
        duration_text(figures[name]) for name in ("upload_interval", "upload_time", "loss_mtbf")
    )
    cost = figures["upload_cost"]
    costs = "" if cost is None else f" and costs {duration_text(cost)}"
    losses = count_text(figures["losses"], "time") if figures["losses"] else "not yet"
    step = figures["mirror_step"]
    held = "" if step is None else f" The mirror has step {step:,}."
    return (
        f"It uploads every {period}, because an upload takes {seconds}{costs}, and a failure is "
        f"taken to lose the directory every {mtbf} (seen: {losses}).{held}"
    )


def _thousandths(parts: list[float]) -> list[int]:
    """Return each part's share in thousandths, rounded by largest remainder to add up to 1000."""
    if not (whole := sum(parts)):
        return [0] * len(parts)
    exact = [1000 * part / whole for part in parts]
    rounded = list(map(int, exact))
    by_remainder = sorted(range(len(parts)), key=lambda at: rounded[at] - exact[at])
    for at in by_remainder[: 1000 - sum(rounded)]:
        rounded[at] += 1
    return rounded
