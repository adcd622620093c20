"""Reads and writes the record of each launch, and derives the run's failure history from them."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import socket
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from keepstep._log import warn
from keepstep.errors import CorruptCheckpointError, KeepstepError
from keepstep.format.checksums import seal, unseal
from keepstep.format.decode import MALFORMED
from keepstep.format.manifest import Lineage, Summary
from keepstep.history.timeline import SaveEvent, Timings
from keepstep.storage.base import Storage, draft_of
from keepstep.storage.reads import read_document
from keepstep.system.processes import pid_space, process_exists, this_process

T = TypeVar("T")
LAUNCHES = "launches"
FAILURES_KEPT = 256
LARGEST_NUMBER = 2**62
"""The cap on a policy's numbers in a record, as reading rejects much larger ones."""

_NAME = re.compile(r"([0-9]{6,12})\.json")
_MAX_BYTES = 1 << 20
_RECORDS_CHECKED = 8


@dataclass(frozen=True)
class Past:
    """A summary of all earlier launches. Each record holds one, so a launch need read only one."""

    failures: tuple[float, ...] = ()
    """The uptime that ended in each of the latest failures."""
    failure_count: int = 0
    uptime: float = 0.0
    """The uptime since the last failure."""
    last_error: str | None = None
    """The type and step of the exception that ended the last launch, if one did."""
    exited_at: int | None = None
    """The last step of the latest launch that finished, and whose process then exited cleanly."""
    finished_at: int | None = None
    """The same, or None if a launch has trained since. A process that still runs counts too."""
    left_at: int | None = None
    """The last step at which a run's block ended normally, however its process ended."""
    losses: tuple[float, ...] = ()
    """The uptime that ended in each of the latest failures that also lost the run directory."""
    loss_count: int = 0
    loss_uptime: float = 0.0
    """The uptime since the last of those."""

    def with_loss(self) -> Past:
        """Return this past, given that its last failure has lost the run directory."""
        losses = (*self.losses, self.loss_uptime)[-FAILURES_KEPT:]
        return dataclasses.replace(
            self, losses=losses, loss_count=self.loss_count + 1, loss_uptime=0.0
        )


@dataclass(frozen=True)
class Ledger:
    """The run's time before a launch's ``started``, by category, in seconds."""

    since: int
    """The first launch that it counts."""
    work: float = 0.0
    useful: float = 0.0
    """The part of ``work`` that the launch continues from."""
    saving: float = 0.0
    recovery: float = 0.0
    downtime: float = 0.0
    bytes_written: int = 0


@dataclass(frozen=True)
class LaunchRecord:
    """What one launch has done so far. It is stored as ``launches/<number>.json``."""

    number: int
    follows: int = 0
    """The record that ``past`` was made from; 0 if there was none."""
    host: str = ""
    pid: int = 0
    process: str = ""
    """Identifies the process uniquely, which a pid does not."""
    started: float = 0.0
    """Unix time."""
    uptime: float = 0.0
    """From the start to the last heartbeat."""
    period: float = 0.0
    """From the last heartbeat to the next."""
    resumed_from: int | None = None
    step: int = 0
    recovery_time: float | None = None
    """From the start of the process to the end of its first step. None until then."""
    timings: Timings = field(default_factory=Timings)
    durable_step: int | None = None
    """The step of the run's newest checkpoint, at the last heartbeat."""
    saves: int = 0
    bytes_written: int = 0
    stall_total: float = 0.0
    ended: str | None = None
    """``finished``, ``preempted``, ``interrupted`` or ``error``; None if killed or still alive."""
    error: str | None = None
    exited: bool = False
    past: Past = field(default_factory=Past)
    series: int = 0
    """The series of the checkpoints that it writes. Steps are comparable only within one series."""
    startup: float | None = None
    """From the start of the process to ``started``."""
    pid_space: str = ""
    """Where ``pid`` is valid: containers can share a host's name, but not its pids."""
    heard: float = 0.0
    """Unix time of the last heartbeat. ``uptime`` ignores suspends and changes to the clock."""
    parent: int = 0
    """The launch that wrote the checkpoint of ``resumed_from``."""
    first_step: int = 0
    """Where training began. It differs from ``resumed_from`` if the state came from elsewhere."""
    saving: float = 0.0
    """Time lost to stalls, to waits for the writer, and to steps that a background write slowed."""
    lead_in: float | None = None
    """The uptime, less saving, at which the first step began. None until that step is done."""
    reached: float = 0.0
    """The uptime, less saving, at which ``step`` was noted."""
    marks: tuple[SaveEvent, ...] = ()
    """A sample of the launch's saves."""
    policy: str = ""
    interval: int | None = None
    reason: str = ""
    mtbf: float | None = None
    """The mean time between failures that the policy acted on."""
    ledger: Ledger | None = None
    lineage: Lineage | None = None
    uploads: int = 0
    upload_period: float | None = None
    """The time between two uploads to the mirror, as last chosen."""
    loss_mtbf: float | None = None
    """The mean time between losses of the run directory that ``upload_period`` was chosen for."""
    mirror_step: int | None = None
    on_save_done: tuple[int, ...] | None = None
    """The launch and the step of the last checkpoint that ``on_save`` is done with."""


_OPTIONAL_KEYS = (
    *("series", "startup", "pid_space", "heard", "parent", "first_step", "saving", "lead_in"),
    *("reached", "marks", "policy", "interval", "reason", "mtbf", "ledger", "lineage"),
    *("uploads", "upload_period", "loss_mtbf", "mirror_step", "on_save_done"),
)
STORED_KEYS: dict[type, tuple[str, ...]] = {
    LaunchRecord: (
        *("number", "follows", "host", "pid", "process", "started", "uptime", "period"),
        *("resumed_from", "step", "recovery_time", "timings", "durable_step", "saves"),
        *("bytes_written", "stall_total", "ended", "error", "exited", "past", *_OPTIONAL_KEYS),
    ),
    Timings: (
        *("step_time", "stall", "excess", "write_time", "longest_gap"),
        *("upload_cost", "upload_time"),
    ),
    Past: (
        *("failures", "failure_count", "uptime", "last_error"),
        *("exited_at", "finished_at", "left_at", "losses", "loss_count", "loss_uptime"),
    ),
    Ledger: ("since", "work", "useful", "saving", "recovery", "downtime", "bytes_written"),
}
"""The keys of a launch record. They are part of the format, so these fields keep their names."""
_OPTIONAL = {name: getattr(LaunchRecord, name) for name in _OPTIONAL_KEYS}
_OPTIONAL_PAST = {
    name: getattr(Past, name)
    for name in ("finished_at", "left_at", "losses", "loss_count", "loss_uptime")
}
_OPTIONAL_TIMINGS = {"upload_cost": None, "upload_time": None}


def past_after(record: LaunchRecord, this_process: str = "", is_alive: bool = False) -> Past:
    """Return the ``Past`` for the launch after ``record``.

    ``is_alive`` says that the process of ``record`` is still running.
    """
    past = record.past
    # Releases without lineages noted the exit of a process only after a `break`.
    has_trained = record.recovery_time is not None  # If not, a later block may be about to train.
    ended_well = record.exited or (is_alive and has_trained) or record.lineage is None
    if record.ended == "finished":
        past = dataclasses.replace(past, left_at=record.step)
    if record.ended == "finished" and ended_well:
        past = dataclasses.replace(past, finished_at=record.step)
    elif has_trained and record.durable_step != past.finished_at:
        past = dataclasses.replace(past, finished_at=None)
    if record.ended == "finished" and (record.exited or record.process == this_process):
        past = dataclasses.replace(past, exited_at=record.step)
    if record.recovery_time is None:
        return past
    # A killed launch died somewhere between two heartbeats.
    lived = record.uptime + (record.period / 2 if record.ended is None else 0)
    uptime, loss_uptime = past.uptime + lived, past.loss_uptime + lived
    error = f"{record.error} at step {record.step}" if record.ended == "error" else None
    if record.ended is None or (error is not None and error != past.last_error):
        failures = (*past.failures, uptime)[-FAILURES_KEPT:]
        of_losses = past.losses, past.loss_count, loss_uptime
        count = past.failure_count + 1
        return Past(failures, count, 0.0, error, past.exited_at, None, None, *of_losses)
    return dataclasses.replace(past, uptime=uptime, last_error=error, loss_uptime=loss_uptime)


def is_running(record: LaunchRecord) -> bool | None:
    """Return whether a launch's process exists; None if it is on another host or PID namespace."""
    if (record.host, record.pid_space) != (socket.gethostname(), pid_space()):
        return None
    if record.pid == os.getpid():  # A container that is started again has the same pids.
        return record.process == this_process()
    return process_exists(record.pid)


def name_of(number: int) -> str:
    return f"{LAUNCHES}/{number:06d}.json"


def launch_numbers(storage: Storage) -> list[int]:
    return sorted(int(match[1]) for match in map(_NAME.fullmatch, storage.list(LAUNCHES)) if match)


def write_record(storage: Storage, record: LaunchRecord) -> None:
    storage.publish(name_of(record.number), seal(as_document(record)))


def as_document(record: LaunchRecord) -> dict[str, Any]:
    return _members(record) | {"lineage": record.lineage and record.lineage.export()}


def _members(value: object) -> dict[str, Any]:
    found = {key: getattr(value, key) for key in STORED_KEYS[type(value)]}
    return {key: _members(x) if type(x) in STORED_KEYS else x for key, x in found.items()}


def read_record(storage: Storage, number: int) -> LaunchRecord:
    name = name_of(number)
    where = storage.locate(name)
    return parse_record(unseal(read_document(storage, name, _MAX_BYTES), where), where)


def parse_record(document: dict[str, Any], where: str) -> LaunchRecord:
    try:
        past: dict[str, Any] = {**_OPTIONAL_PAST, **document["past"]}
        past["failures"], past["losses"] = tuple(past["failures"]), tuple(past["losses"])
        done = document.get("on_save_done")
        nested = {
            "timings": _build(Timings, {**_OPTIONAL_TIMINGS, **document["timings"]}),
            "on_save_done": None if done is None else (done[0], done[1]),
            "past": _build(Past, past),
            "ledger": _ledger(document.get("ledger")),
            "lineage": Lineage.parse(document.get("lineage")),
            "marks": tuple(map(_mark, document.get("marks", ()))),
        }
        return _build(LaunchRecord, {**_OPTIONAL, **document, **nested})
    except MALFORMED as error:
        raise CorruptCheckpointError(f"{where} is not a launch record ({error!r})") from None


def latest_record(storage: Storage) -> tuple[int, LaunchRecord | None]:
    """Return the highest launch number in use, and the newest record that can be read.

    The history only tunes the save interval, so damage to it causes a warning and never stops a
    run.
    """
    present = launch_numbers(storage)
    highest = max(present, default=0)
    newest, number, checked = None, highest, 0
    while number and (newest is None or checked < _RECORDS_CHECKED):
        checked += 1
        try:
            record = read_record(storage, number)
        except KeepstepError as error:
            effect = "ignores that launch" if newest is None else "is not affected"
            warn(f"{error}. The estimate of the failure rate {effect}")
            number = max((n for n in present if n < number), default=0)
        else:
            newest, number = newest or record, min(record.follows, number - 1)
    return highest, newest


def next_record(
    storage: Storage, highest: int, before: LaunchRecord | None, resumed: Summary | None
) -> LaunchRecord:
    """Make a launch's record, from what ``latest_record`` found and the resumed checkpoint."""
    if resumed is not None and resumed.launch > highest:
        highest = resumed.launch
        where = storage.locate(name_of(highest))
        warn(f"{where} is missing. The estimate of the failure rate ignores that launch")
    if storage.can_rename_folders:  # There ``publish`` writes a draft, and renames it.
        storage.remove(*(draft_of(name_of(number)) for number in (highest, highest + 1)))
    step = resumed.step if resumed else None
    parent = resumed.launch if resumed else 0
    record = LaunchRecord(highest + 1, resumed_from=step, durable_step=step, parent=parent)
    if before is None:
        return record
    past = past_after(before, this_process(), is_alive=bool(is_running(before)))
    return dataclasses.replace(record, follows=before.number, timings=before.timings, past=past)


def _build(kind: Callable[..., T], members: dict[str, Any]) -> T:
    """Build a dataclass from JSON, checking each field's type. Unknown keys are ignored."""
    checks = _checks(kind)
    for name, conforms in checks.items():
        if not conforms(members[name]):
            raise ValueError(f"{name} is not valid")
    return kind(**{name: members[name] for name in checks})


def _ledger(members: Any) -> Ledger | None:
    """Parse a ledger, or return None if it is invalid.

    Each ledger is computed from the last, so rejecting the record would also reject all later ones.
    """
    try:
        return _build(Ledger, members)
    except MALFORMED:
        return None


def _mark(values: list[Any]) -> SaveEvent:
    mark = SaveEvent(*values[: len(SaveEvent._fields)])
    if not all(map(_is_number, mark)) or type(mark.step) is not int:
        raise ValueError("marks is not valid")
    return mark


@functools.cache
def _checks(kind: Any) -> dict[str, Callable[[Any], bool]]:
    """Return a type check for each field. Cached, as a report reads thousands of records."""
    return {name: _check_of(hint) for name, hint in typing.get_type_hints(kind).items()}


def _check_of(hint: Any) -> Callable[[Any], bool]:
    options = [_check_of(option) for option in typing.get_args(hint)]
    if typing.get_origin(hint) is tuple:
        return lambda value: type(value) is tuple and all(map(options[0], value))
    if options:
        return lambda value: any(conforms(value) for conforms in options)
    if hint is float:
        return _is_number
    return lambda value: type(value) is hint and (hint is not int or _is_number(value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63
