"""Chooses the checkpoint to resume from, and falls back if it is damaged or has diverged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from keepstep._log import warn
from keepstep.errors import CorruptCheckpointError, KeepstepError, NoCheckpointError, itemised
from keepstep.format.checksums import is_sealed
from keepstep.format.manifest import MANIFEST, Summary
from keepstep.history.records import LAUNCHES, LaunchRecord, as_document, parse_record
from keepstep.rundir import catalog, replicas, rollback
from keepstep.rundir.reader import CheckpointReader, read_summary
from keepstep.storage.base import Storage
from keepstep.storage.reads import read_whole

T = TypeVar("T")

Resume = str | int
Restore = Callable[[CheckpointReader], None]

ANEW = "anew"
"""For adapters only: restore nothing, and let the checkpoints that are there rotate out in turn."""


class ResumePoint(NamedTuple):
    """Where a launch starts: the checkpoint that it restored, and its place in the history."""

    checkpoint: CheckpointReader | None
    """The checkpoint that was restored."""
    record: LaunchRecord
    before: LaunchRecord | None
    """The record of the previous launch."""

    def export_records(self) -> list[Any]:
        """Return both records as JSON, for the ranks that do not read the history."""
        return [each and as_document(each) for each in (self.record, self.before)]

    @classmethod
    def parse(
        cls, checkpoint: CheckpointReader | None, records: list[Any], run: Storage
    ) -> ResumePoint:
        record, before = (each and parse_record(each, run.locate(LAUNCHES)) for each in records)
        return cls(checkpoint, record, before)


@dataclass(frozen=True)
class _Choice(Generic[T]):
    folder: str
    reader: CheckpointReader
    result: T
    damaged: dict[str, str]
    diverged: dict[str, str]


def committed_folders(storage: Storage) -> list[str]:
    """Return the committed folders, oldest first. List again if a writer replaces the newest."""
    for _ in range(catalog.RELISTINGS):
        listed = catalog.folders(storage)
        found = [folder for folder in listed if catalog.was_committed(storage, folder)]
        if found[-1:] == listed[-1:] or catalog.folders(storage) == listed:
            break
    return found


def check_resume(storage: Storage, resume: Resume) -> list[str]:
    """Return the folders that ``resume`` may choose from, or raise if it cannot be honoured."""
    where = storage.locate("")
    if MANIFEST in storage.list("") and is_sealed(read_whole(storage, MANIFEST, 64)):
        raise KeepstepError(
            f"{where} is one checkpoint, not a run's directory. Give the folder above it "
            "(with resume=STEP to go back), or start a new run from it with init_from="
        )
    present = committed_folders(storage)
    if resume == "never" and present:
        raise KeepstepError(
            f'{where} holds checkpoints up to {present[-1]}, and resume="never". '
            'Give a new directory, or resume="auto" to continue'
        )
    if resume == "must" and not present:
        raise NoCheckpointError(f'{where} holds no checkpoint, and resume="must"')
    if isinstance(resume, str):
        return [] if resume == ANEW else present
    wanted = [folder for folder in present if catalog.position(folder)[0] == resume]
    wanted = wanted or catalog.undone(storage, resume)
    if not wanted:
        steps = sorted({catalog.position(folder)[0] for folder in present})
        shown = ", ".join(map(str, steps[-20:])) or "none"
        raise NoCheckpointError(
            f"cannot resume from step {resume}: {where} has no checkpoint at that step. "
            f"Its newest steps: {shown}"
        )
    return wanted


def resume_run(
    storage: Storage, resume: Resume, restore: Restore, only: str | None = None
) -> CheckpointReader | None:
    """Restore a run's checkpoint, then set aside all later ones. Needs the writer's lock.

    Nothing is moved until a restore has succeeded, so a run without a usable checkpoint fails
    the same way at each launch, and never starts afresh.
    """
    candidates = check_resume(storage, resume) if only is None else [only]
    if not candidates:
        return None

    choice = choose(storage, candidates, restore)
    reader = choice.reader
    if isinstance(resume, int) and reader.folder not in catalog.folders(storage):
        # Bring this checkpoint back before any other is set aside.
        reader.moved_to(catalog.reinstate(storage, reader.folder, resume))
    present = committed_folders(storage)
    # Newest first, so that a crash half-way leaves no gap among the checkpoints.
    for folder in reversed(present[present.index(reader.folder) + 1 :]):
        if problem := choice.damaged.get(folder) or choice.diverged.get(folder):
            why = "damaged" if folder in choice.damaged else "diverged"
            moved = catalog.set_aside(storage, folder, why)
            warn(f"{problem}. That checkpoint is now in {moved}; using {choice.folder}")
        else:
            _roll_back(storage, folder)
    return reader


def missing_checkpoint(storage: Storage, record: LaunchRecord | None) -> str | None:
    """Return evidence that the newest checkpoint has been deleted, as by a purge, or None.

    ``record`` is the latest launch's, and must be read before this is called.
    """
    if record is not None and record.durable_step is not None:
        present = committed_folders(storage)
        name = catalog.name(record.durable_step, record.series)
        is_here = bool(present) and catalog.point(present[-1]) >= catalog.point(name)
        if not is_here and not any(f.startswith(name) for f in storage.list(catalog.SET_ASIDE)):
            return f"{storage.locate(name)} was saved, and its files are missing"
    for folder in catalog.folders(storage)[-1:] if storage.has_empty_folders else ():
        # Only a launch leaves an empty folder behind, and each launch leaves a record first.
        if not storage.list(folder) and (storage.is_link(folder) or record is None):
            return f"the files of {storage.locate(folder)} are missing"
    return None


def report_missing(storage: Storage, record: LaunchRecord | None, resume: Resume) -> None:
    """Warn if the newest checkpoint is missing, as it may have been deleted on purpose.

    Raise instead if checkpoint folders are left, and none of them holds a checkpoint.
    """
    problem = missing_checkpoint(storage, record) if resume in ("auto", "must") else None
    if problem is None:
        return
    if catalog.folders(storage) and not committed_folders(storage):
        raise CorruptCheckpointError(
            f"{problem}, and there is no other checkpoint. Restore it, or start afresh with "
            'a new directory or resume="never"'
        )
    warn(f"{problem}; continuing without it")


def withdraw_newest(storage: Storage, folder: str, may_start_over: bool) -> bool:
    """Set ``folder`` aside if it is the run's newest checkpoint, and return whether it was.

    The only checkpoint of a run is set aside only with ``may_start_over``.
    """
    present = committed_folders(storage)
    if present[-1:] != [folder] or (len(present) < 2 and not may_start_over):
        return False
    with suppress(CorruptCheckpointError):
        earlier = read_summary(storage, present[-2]) if len(present) > 1 else Summary()
        rollback.record_rollback(storage, earlier.step, earlier.created)
    catalog.set_aside(storage, folder, catalog.UNDONE)
    return True


def set_aside_after(storage: Storage, step: int) -> None:
    """Roll a run back to ``step``, for a launch whose state of that step comes from elsewhere."""
    rollback.record_rollback(storage, step)
    for folder in reversed(committed_folders(storage)):
        if catalog.position(folder)[0] > step:
            _roll_back(storage, folder)


def choose(
    storage: Storage,
    candidates: Sequence[str],
    use: Callable[[CheckpointReader], T],
    opening: Callable[[Storage, str], CheckpointReader] = replicas.open_to_resume,
    on_damage: Callable[[str, CheckpointReader | None], None] = lambda folder, reader: None,
) -> _Choice[T]:
    """Call ``use`` on the newest intact checkpoint, preferring one that has not diverged."""
    damaged: dict[str, str] = {}
    diverged: dict[str, str] = {}
    for accept_diverged in (False, True):
        for folder in list(diverged) if accept_diverged else reversed(candidates):
            reader = None
            try:
                reader = opening(storage, folder)
                if reader.manifest.not_finite and not accept_diverged:
                    first = reader.manifest.not_finite[0]
                    diverged[folder] = f"{reader.where} has diverged ({first} is not finite)"
                    continue
                result = use(reader)
            except CorruptCheckpointError as error:
                on_damage(folder, reader)
                damaged[folder] = str(error)
                continue
            if accept_diverged:
                warn(f"{diverged[folder]}, and is used as there is no healthy one to choose")
            return _Choice(folder, reader, result, damaged, {} if accept_diverged else diverged)
    among = "" if set(candidates) >= set(committed_folders(storage)) else " at that step"
    raise CorruptCheckpointError(
        f"{storage.locate('')} has no usable checkpoint{among}:{itemised(damaged.values())}\n"
        "Nothing was moved or deleted. Restore a backup, or choose another step or directory"
    )


def _roll_back(storage: Storage, folder: str) -> None:
    warn(f"rolling back: {folder} is now {catalog.set_aside(storage, folder, catalog.UNDONE)}")
