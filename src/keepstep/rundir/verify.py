"""Verifies every byte of a run or of one checkpoint, without changing anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from keepstep.errors import (
    CorruptCheckpointError,
    KeepstepError,
    NoCheckpointError,
    StorageError,
    UnsupportedCheckpointError,
)
from keepstep.history import records
from keepstep.rundir import catalog
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.restore import committed_folders, missing_checkpoint
from keepstep.storage.base import Storage

Status = Literal["ok", "damaged", "unreadable", "newer"]


@dataclass(frozen=True)
class Finding:
    """The result of verifying one checkpoint or launch record."""

    path: str
    status: Status
    problem: str | None = None


def checkpoint_folders(storage: Storage, may_be_none: bool = False) -> list[str]:
    """A run's checkpoints; or ``""`` if the storage is itself a checkpoint."""
    if found := committed_folders(storage):
        return found
    if catalog.was_committed(storage, ""):
        return [""]
    if may_be_none or records.launch_numbers(storage):
        return []
    problem = f"{storage.locate('')} is neither a keepstep run nor a checkpoint"
    if names := sorted(storage.list("")):
        shown = ", ".join(names[:5]) + (", ..." if names[5:] else "")
        raise NoCheckpointError(f"{problem}. It holds {shown}")
    raise NoCheckpointError(f"{problem}. There is no such folder, or it is empty")


def check_checkpoint(
    storage: Storage, folder: str, expect: Callable[[int], None], progress: Callable[[int], None]
) -> Finding | None:
    """Verify one checkpoint. Return None if a live writer pruned it meanwhile.

    ``expect`` is called first, with the number of bytes that ``progress`` will add up to.
    """

    opened: list[CheckpointReader] = []

    def check() -> None:
        opened.append(reader := CheckpointReader(storage, folder))
        manifest = reader.manifest
        expect(manifest.size - sum(file.header_size for file in manifest.files.values()))
        reader.verify(progress=progress)

    finding = _finding(storage.locate(folder), check)
    if finding.status == "ok" and opened[0].manifest.native is not None:
        return Finding(opened[0].native_path(), "ok")
    if finding.status != "damaged":
        return finding
    pruned = not opened[0].is_current() if opened else not catalog.is_damaged(storage, folder)
    return None if pruned else finding


def check_nothing_is_missing(storage: Storage) -> list[Finding]:
    record = None
    with suppress(KeepstepError):  # check_history reports that.
        for number in records.launch_numbers(storage)[-1:]:
            record = records.read_record(storage, number)
    if record is None and records.launch_numbers(storage):
        return []
    problem = missing_checkpoint(storage, record)
    return [Finding(storage.locate(""), "damaged", problem)] if problem else []


def check_history(storage: Storage, at_least: int) -> Iterator[Finding]:
    """Verify each launch record. ``at_least`` is a launch that a checkpoint proves took place."""
    present = records.launch_numbers(storage)
    expected = {*present, max([at_least, *present])}

    def check(number: int) -> None:
        expected.add(records.read_record(storage, number).follows)

    done = {0}
    while waiting := sorted(expected - done):
        done.update(waiting)
        for number in waiting:
            yield _finding(storage.locate(records.name_of(number)), partial(check, number))


def _finding(where: str, check: Callable[[], object]) -> Finding:
    try:
        check()
    except CorruptCheckpointError as error:
        return Finding(where, "damaged", str(error))
    except UnsupportedCheckpointError as error:
        return Finding(where, "newer", str(error))
    except StorageError as error:
        return Finding(where, "unreadable", str(error))
    return Finding(where, "ok")
