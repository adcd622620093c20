"""Reading whatever a user's path stands for: keepstep's checkpoint, or another program's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from keepstep.engine import catalog
from keepstep.engine.reader import Stored
from keepstep.engine.recovery import committed_folders, read_newest
from keepstep.errors import KeepstepError, NoCheckpointError, StorageError
from keepstep.format.foreign.held import Progress
from keepstep.format.foreign.opening import Unpickle, open_foreign
from keepstep.format.source import Source
from keepstep.storage.local import LocalStorage

T = TypeVar("T")


def read_source(path: str, unpickle: Unpickle, use: Callable[[Source], T]) -> T:
    """Apply ``use`` to the checkpoint at this absolute path, or to a folder's newest good one.

    A native file is another program's in form, but is first checked against keepstep's hashes.
    """

    def opened(stored: Stored) -> T:
        if stored.manifest.native is None:
            return use(stored)
        stored.verify()
        file, summary = stored.native_path(), stored.manifest.summary
        try:
            held = open_foreign(file, unpickle)
        except NoCheckpointError:
            raise KeepstepError(
                f"{file} is intact, but only its framework can read it. Is it encrypted?"
            ) from None
        assert held is not None  # It is a file.
        progress = Progress(summary.epoch, summary.step, summary.mid_epoch)
        held.describe(dict(held.manifest.objects), progress, None)
        return use(held)

    storage = LocalStorage(path)
    if (run := _run_behind(storage)) is not None:
        return read_newest(run, opened)
    held = open_foreign(path, unpickle)
    return read_newest(storage, opened) if held is None else use(held)


def _run_behind(storage: LocalStorage) -> LocalStorage | None:
    """A native file's checkpoint; or, in a framework's directory, the run that saved last."""
    with suppress(OSError, StorageError):  # A file may be readable in a folder that is not.
        runs = catalog.runs_in(storage)
        if runs[0].root != storage.root:
            saved = (
                run for run in runs if committed_folders(run) or catalog.was_committed(run, "")
            )
            return max(saved, key=_last_saved, default=None)
    return None


def _last_saved(run: LocalStorage) -> float:
    for folder in reversed(committed_folders(run)):
        with suppress(KeepstepError):
            return Stored(run, folder).manifest.summary.created
    return 0.0
