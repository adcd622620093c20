"""Builds a run's report from its launch records.

Nothing is written and no lock is taken, so it is safe beside a live run.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from keepstep._units import duration_text
from keepstep.errors import KeepstepError, NoCheckpointError, storage_errors
from keepstep.format.manifest import Summary
from keepstep.history import accounting
from keepstep.history.accounting import Handover
from keepstep.history.records import LaunchRecord, is_running, launch_numbers, read_record
from keepstep.report.model import Entry, Report
from keepstep.rundir import catalog, restore
from keepstep.rundir.reader import read_manifest
from keepstep.storage.base import Storage

_MAX_NOTES = 5
"""How many notes of one kind are shown."""
_CLOCK_NOISE = 1.0
_GRACE = 60.0
"""Seconds that a heartbeat may be late: for a slow disk, cached attributes and clock skew."""


def reports_in(storage: Storage, now: float) -> list[Report]:
    """Return a report for each run under ``storage``. ``now`` is the Unix time."""
    with storage_errors(f"could not read {storage.root}"):
        return [_report_on(run, now) for run in catalog.runs_in(storage)]


def _report_on(storage: Storage, now: float) -> Report:
    newest = _newest_checkpoint(storage)  # Read first, so that its launch is in the listing.
    numbers = launch_numbers(storage)
    if not numbers and not catalog.folders(storage):
        raise _no_run(storage)
    stored, problems = [], []
    for number in numbers:
        try:
            stored.append(replace(read_record(storage, number), number=number))
        except KeepstepError as error:
            problems.append(f"{error}.")
    highest = max([*numbers, newest.launch if newest else 0])
    notes = _capped(problems, "records cannot be read")
    if not stored:
        notes.append("No launch record can be read, so nothing is known of this run's time.")
        return _make_report(storage, [], LaunchRecord(0), notes)

    records, handovers, gaps = _with_ledgers(stored)
    last, live = records[-1], False
    if last.number < highest:
        gaps.append(_gap(last.number + 1, highest, "is left out"))
    elif last.ended is None:
        live, doubt = liveness(last, now)
        notes += [doubt] if doubt else []
    if not live and newest is not None and newest.launch == last.number:
        last = accounting.with_durable_step(last, newest.step)
    notes += _capped(gaps, "gaps are in the records")
    notes += _capped(_clock_notes(records, handovers), "launches had such a clock")
    if old := sum(record.startup is None for record in stored):
        notes.append(
            f"An earlier keepstep wrote {old} of the {len(stored)} records, without the times of "
            "their saves, so their lost work and recovery are estimates."
        )
    return _make_report(storage, _entries(records[0], handovers, last, live), last, notes)


def _newest_checkpoint(storage: Storage) -> Summary | None:
    for folder in restore.committed_folders(storage)[-1:]:
        with suppress(KeepstepError):  # It only refines the figures. `verify` reports damage.
            return read_manifest(storage, folder).summary
    return None


def _no_run(storage: Storage) -> KeepstepError:
    if catalog.was_committed(storage, ""):
        return KeepstepError(
            f"{storage.root} is one checkpoint, and a report is of a run. Give the run's directory"
        )
    return NoCheckpointError(
        f"{storage.root} is not a keepstep run: it has no launch records and no checkpoints"
    )


def _with_ledgers(
    stored: list[LaunchRecord],
) -> tuple[list[LaunchRecord], list[Handover], list[str]]:
    """Return the records with their ledgers, the handovers between them, and notes on gaps.

    Ledgers are recomputed, because in a run that an earlier release began they do not reach back to
    the start. Across a gap in the records, though, only the stored ledger knows what happened.
    """
    known: dict[int, LaunchRecord] = {}
    handovers: list[Handover] = []
    before: LaunchRecord | None = None
    gaps = []
    for record in map(accounting.with_estimates, stored):
        handover = accounting.hand_over(before, record) if before else None
        ledger = accounting.ledger_for(record, handover, known.get)
        lacking = any(n and n not in known for n in (record.follows, accounting.parent_of(record)))
        bridged = False
        if lacking and record.ledger is not None and record.ledger.since <= ledger.since:
            ledger, bridged = record.ledger, record.follows not in known
        first, last = before.number + 1 if before else 1, record.number - 1
        if first <= last:
            effect = "counts as downtime" if before else "is left out"
            if bridged and record.follows == last:
                effect = "is in the totals all the same, from a later record"
            gaps.append(_gap(first, last, effect))
        handovers += [handover] if handover else []
        known[record.number] = before = replace(record, ledger=ledger)
    return list(known.values()), handovers, gaps


def _entries(
    first: LaunchRecord, handovers: list[Handover], last: LaunchRecord, live: bool
) -> list[Entry]:
    records = [*(handover.before for handover in handovers), last]
    spent = [handover.spent for handover in handovers]
    spent.append(accounting.spent_by(last, 0.0 if live else accounting.unseen_time(last)))
    startups = [first.startup or 0.0, *(handover.startup for handover in handovers)]
    useful = _useful(records, spent, live)
    entries = []
    for index, record in enumerate(records):
        ledger = accounting.ledger_of(record)
        follows_on = record.number == (records[index - 1].number if index else 0) + 1
        downtime = handovers[index - 1].downtime if index else 0.0
        entries.append(
            Entry(
                record,
                ended=record.ended or ("running" if live and record is last else "killed"),
                at=ledger.work + ledger.saving + ledger.recovery + ledger.downtime,
                startup=startups[index],
                spent=spent[index],
                useful=useful[index],
                downtime=downtime if follows_on else None,
            )
        )
    return entries


def _useful(records: list[LaunchRecord], spent: list[accounting.Spent], live: bool) -> list[float]:
    """Return each launch's useful work, following the launches that led to the latest state."""
    index_of = {record.number: index for index, record in enumerate(records)}
    shares, index = [0.0] * len(records), len(records) - 1
    own = spent[-1].work if live else accounting.safe_work(records[-1], spent[-1])
    left = accounting.ledger_of(records[-1]).useful + own
    while index >= 0:
        record = records[index]
        inherited = accounting.ledger_of(record).useful
        share, work = max(0.0, left - inherited), spent[index].work
        shares[index] = work if share > work - 1e-6 else share  # Rounding is not lost work.
        left = min(left, inherited)
        index = min(index - 1, index_of.get(accounting.parent_of(record), index))
    return shares


def _make_report(
    storage: Storage, entries: list[Entry], last: LaunchRecord, notes: list[str]
) -> Report:
    live = bool(entries) and entries[-1].ended == "running"
    # A launch with no step yet has not asked its policy, but an earlier launch may have.
    same_policy = (
        entry.record for entry in reversed(entries) if entry.record.policy == last.policy
    )
    deciding = next((record for record in same_policy if record.reason), last)
    unknown = "The policy has not been asked yet." if last.policy else "It was not recorded."
    figures = {
        **accounting.figures(last, live),
        "mtbf": deciding.mtbf,
        "interval": deciding.interval,
        "step_time": last.timings.step_time,
        "save_cost": last.timings.save_cost,
        "write_time": last.timings.write_time,
        "recovery_time": last.recovery_time,
        "mirror_step": last.mirror_step,
        "upload_cost": last.timings.upload_cost,
        "upload_time": last.timings.upload_time,
        "upload_interval": last.upload_period,
        "loss_mtbf": last.loss_mtbf,
        "losses": last.past.loss_count if last.upload_period else None,
    }
    reason = deciding.reason or unknown
    return Report(storage.root, tuple(entries), figures, last.policy or None, reason, tuple(notes))


def _gap(first: int, last: int, effect: str) -> str:
    if first == last:
        return f"Launch {first} has no usable record. Its time {effect}."
    return f"Launches {first} to {last} have no usable record. Their time {effect}."


def _clock_notes(records: list[LaunchRecord], handovers: list[Handover]) -> list[str]:
    return [
        f"The clock of launch {record.number} was at least {duration_text(handover.set_back)} "
        "behind that of the one before, so the downtime between them is taken as none."
        for record, handover in zip(records[1:], handovers, strict=True)
        if handover.set_back > _CLOCK_NOISE
    ]


def _capped(notes: list[str], what: str) -> list[str]:
    more = len(notes) - _MAX_NOTES
    return notes if more <= 1 else [*notes[:_MAX_NOTES], f"{more:,} more {what}."]


def liveness(record: LaunchRecord, now: float) -> tuple[bool, str | None]:
    """Return whether a launch with no recorded ending is running, and a note if that is a guess.

    It is a guess where it rests on the clock alone. The run's lock would tell for certain, but
    trying the lock could make a starting launch fail.
    """
    if is_running(record) is False:
        return False, None
    silence = now - (record.heard or record.started + record.uptime)
    if silence > record.period + _GRACE:
        return False, (
            f"Launch {record.number} has sent no heartbeat for {duration_text(silence)}, "
            "so it is taken as killed."
        )
    if silence < -_GRACE:
        return True, (
            f"The last heartbeat of launch {record.number} is {duration_text(-silence)} ahead of "
            "this machine's clock. It is taken as running, but may not be."
        )
    return True, None
