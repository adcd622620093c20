"""Resumes from the better of the primary and the mirror.

A checkpoint from the mirror is first copied to the primary, and then restored from there.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import TypeVar

from keepstep._log import notice, warn
from keepstep.errors import (
    CorruptCheckpointError,
    KeepstepError,
    NoCheckpointError,
    UnsupportedCheckpointError,
    itemised,
)
from keepstep.format.layout import MAX_MANIFEST_BYTES
from keepstep.format.manifest import Manifest
from keepstep.history import records
from keepstep.rundir import catalog, commit, rollback
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.reader import CheckpointReader, read_manifest
from keepstep.rundir.restore import Restore, Resume, committed_folders
from keepstep.snapshot.spares import remove_spares
from keepstep.storage.base import Storage
from keepstep.storage.reads import read_document
from keepstep.tiers.mirror.index import MirrorIndex, age
from keepstep.tiers.mirror.transfer import transfer

T = TypeVar("T")

_RECORDS_AT_ONCE = 8


class _MirrorIsBetter(Exception):
    """The checkpoint that was about to be restored is not the best that is left."""


class MirrorFetch:
    """Fetches what a resume needs from the mirror. Needs both tiers' locks, and a survey."""

    def __init__(self, primary: Storage, index: MirrorIndex, resume: Resume) -> None:
        self.failure: OSError | None = None
        """The mirror's error, if it failed half-way and the launch could continue without it."""
        self.has_fetched = False
        self._primary, self._index, self._resume = primary, index, resume
        self._rollbacks = sorted({*rollback.read_rollbacks(primary), *index.rollbacks})
        self._damaged_in_primary: dict[str, CorruptCheckpointError] = {}
        self._damaged_in_mirror = {folder: str(why) for folder, why in index.unreadable.items()}
        self._untried: dict[str, Checkpoint] = {}
        self._undo = ExitStack()

    def open(self, open_run: Callable[[Restore], T], restore: Restore) -> T:
        """Call ``open_run`` until it restores the best checkpoint. A failure undoes all fetches."""

        def restore_if_best(reader: CheckpointReader) -> None:
            if reader.folder in self._damaged_in_primary:
                raise self._damaged_in_primary[reader.folder]
            if self._has_better(reader.manifest):
                raise _MirrorIsBetter
            try:
                restore(reader)
            except CorruptCheckpointError as error:
                self._damaged_in_primary[reader.folder] = error
                raise

        with self._undo:
            self._untried = self._candidates()
            self._follow_rollbacks()
            self._fetch_history()
            if self._has_better(self._newest_in_primary()):
                self._fetch()
            self._refuse_a_fresh_start()
            while True:
                try:
                    opened = open_run(restore_if_best)
                    break
                except _MirrorIsBetter:
                    self._fetch()
                except CorruptCheckpointError as error:
                    if not self._fetch():
                        raise CorruptCheckpointError(
                            f"{error}{self._mirror_damage_text()}"
                        ) from None
            self._undo.pop_all()
        return opened

    def settle(self, reader: CheckpointReader | None) -> None:
        """Set aside, in both tiers, the checkpoints that were skipped in favour of ``reader``."""
        if reader is None:
            return
        step, index = reader.manifest.summary.step, self._index
        for folder in catalog.at_step(self._primary, step):
            if folder != reader.folder and (problem := self._problem_in_primary(folder)):
                moved = catalog.set_aside(self._primary, folder, "damaged")
                warn(f"{problem}. That checkpoint is now in {moved}; using {reader.folder}")
        if self.failure is not None:
            return
        try:
            for folder, damage in self._damaged_in_mirror.items():
                is_listed = folder in index.held or folder in index.unreadable
                if is_listed and catalog.position(folder)[0] >= step:
                    moved = index.set_aside(folder, "damaged")
                    warn(f"{damage}. That checkpoint is now in {moved}; using {reader.where}")
            index.follow_rollbacks()
            for folder, checkpoint in index.held.items():
                if checkpoint.diverged and age(checkpoint) > age(reader.manifest.summary):
                    warn(f"{folder} has diverged, and is now {index.set_aside(folder, 'diverged')}")
        except OSError as error:
            self.failure = error

    def _candidates(self) -> dict[str, Checkpoint]:
        index, resume = self._index, self._resume
        for error in index.unreadable.values():
            if isinstance(error, UnsupportedCheckpointError):
                raise error
        if isinstance(resume, str):
            return {
                folder: each
                for folder, each in index.held.items()
                if not rollback.is_undone(index.summaries[folder], self._rollbacks)
            }
        found = {folder: each for folder, each in index.held.items() if each.step == resume}
        if not found and not catalog.at_step(self._primary, resume):
            for folder in catalog.undone(index.storage, resume):
                with suppress(CorruptCheckpointError):
                    manifest = read_manifest(index.storage, folder)
                    found[folder] = Checkpoint.of(manifest, index.storage.locate(folder))
        return found

    def _follow_rollbacks(self) -> None:
        """Apply the mirror's rollbacks to the primary, as another machine may have made them."""
        rollback.start_tracking(self._primary)
        if self._rollbacks == (ours := rollback.read_rollbacks(self._primary)):
            return
        for folder in reversed(committed_folders(self._primary)):
            with suppress(CorruptCheckpointError):
                summary = read_manifest(self._primary, folder).summary
                if rollback.is_undone(summary, self._rollbacks):
                    moved = catalog.set_aside(self._primary, folder, catalog.UNDONE)
                    warn(f"rolling back, as the mirror has: {folder} is now {moved}")
        self._undo.callback(rollback.write_rollbacks, self._primary, ours)
        rollback.write_rollbacks(self._primary, self._rollbacks)

    def _fetch_history(self) -> None:
        def fetch(number: int) -> None:
            name = records.name_of(number)
            with suppress(CorruptCheckpointError):
                data = read_document(self._index.storage, name, MAX_MANIFEST_BYTES)
                self._undo.callback(self._primary.remove, name)
                self._primary.publish(name, data)

        try:
            theirs = set(records.launch_numbers(self._index.storage))
            lacking = theirs.difference(records.launch_numbers(self._primary))
            if lacking:
                self.has_fetched |= max(theirs) in lacking
                self._primary.make_folder(records.LAUNCHES)
                with ThreadPoolExecutor(_RECORDS_AT_ONCE, "keepstep-fetch") as pool:
                    list(pool.map(fetch, sorted(lacking)))
        except OSError as error:
            self._give_up(error)

    def _newest_in_primary(self) -> Manifest | None:
        if isinstance(self._resume, int):
            folders = catalog.at_step(self._primary, self._resume)
            folders = folders or catalog.undone(self._primary, self._resume)
        else:
            folders = committed_folders(self._primary)
        for folder in reversed(folders):
            with suppress(CorruptCheckpointError):
                if not (manifest := read_manifest(self._primary, folder)).not_finite:
                    return manifest
        return None

    def _has_better(self, ours: Manifest | None) -> bool:
        if ours is None:
            return bool(self._untried)
        bar = not ours.not_finite, age(ours.summary)
        return any(_preference(each) > bar for each in self._untried.values())

    def _fetch(self) -> bool:
        """Fetch the best untried checkpoint. Return whether there was one, even if damaged."""
        if not self._untried:
            return False
        folder = max(self._untried, key=lambda folder: _preference(self._untried[folder]))
        del self._untried[folder]
        for begun in catalog.folders(self._primary):  # Killed fetches would fill the disk.
            if commit.PENDING in self._primary.list(begun):
                commit.tidy(self._primary, begun)
        remove_spares(self._primary)
        try:
            reader = CheckpointReader(self._index.storage, folder)
            notice(f"fetching step {reader.manifest.summary.step} from {reader.where}")
            self._undo.callback(commit.remove, self._primary, transfer(reader, self._primary))
            self.has_fetched = True
        except CorruptCheckpointError as error:
            self._damaged_in_mirror[folder] = str(error)
            if self._newest_in_primary() is None:
                self._fetch()
        except OSError as error:
            self._give_up(error)
        return True

    def _give_up(self, error: OSError) -> None:
        if not committed_folders(self._primary):
            raise error
        self.failure, self._untried = error, {}

    def _refuse_a_fresh_start(self) -> None:
        if isinstance(self._resume, int) or committed_folders(self._primary):
            return
        if self._damaged_in_mirror:
            raise CorruptCheckpointError(
                f"{self._primary.root} has no checkpoint{self._mirror_damage_text()}"
            )
        if self._rollbacks and self._rollbacks[-1].step and self._resume != "never":
            raise NoCheckpointError(
                f"the run in {self._index.storage.root} was rolled back to step "
                f"{self._rollbacks[-1].step}, and neither tier has a checkpoint since. Name one "
                "that was set aside with resume=STEP, or give a new mirror"
            )

    def _mirror_damage_text(self) -> str:
        problems = itemised(self._damaged_in_mirror.values())
        return f". The mirror has no usable one either{':' if problems else ''}{problems}"

    def _problem_in_primary(self, folder: str) -> KeepstepError | None:
        try:
            if catalog.was_committed(self._primary, folder):
                read_manifest(self._primary, folder)
        except CorruptCheckpointError as error:
            return error
        return self._damaged_in_primary.get(folder)


def _preference(checkpoint: Checkpoint) -> tuple[bool, tuple[int, float, int]]:
    return not checkpoint.diverged, age(checkpoint)
