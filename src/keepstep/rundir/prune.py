"""Removing the checkpoints that no retention rule wants."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Protocol

from keepstep._log import WarnOnce
from keepstep.errors import KeepstepError
from keepstep.format.manifest import Manifest
from keepstep.policy.retention import Retention
from keepstep.rundir import catalog, commit, native_files
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.reader import read_manifest
from keepstep.storage.base import Storage

_LISTED_PER_SAVE = 64
"""A run with more checkpoints is listed less often, so that thousands do not slow a save."""


class Consumer(Protocol):
    """Whatever reads a run's checkpoints in the background, such as a mirror or ``on_save``."""

    def pinning(
        self, checkpoints: Mapping[str, Checkpoint]
    ) -> AbstractContextManager[Collection[str]]:
        """Yield the folders that are being read, or have yet to be. No read begins in the block."""

    def offer(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Take note of the checkpoints, by folder. It must not block.

        Those that an earlier offer had, and that were not pinned since, may be left out.
        """


@contextmanager
def pinned_by(
    consumers: Sequence[Consumer], checkpoints: Mapping[str, Checkpoint]
) -> Iterator[set[str]]:
    """Yield the folders that any of ``consumers`` needs, while none of them begins a read."""
    with ExitStack() as pauses:
        yield {f for each in consumers for f in pauses.enter_context(each.pinning(checkpoints))}


class Pruner:
    """Lists a run's checkpoints, and applies the retention rules to them.

    A checkpoint that cannot be read is never removed. Call it on the writer's thread, or while
    that is idle.
    """

    def __init__(
        self,
        storage: Storage,
        retention: Retention,
        consumers: Sequence[Consumer] = (),
        may_rename: bool = True,
    ) -> None:
        """``may_rename`` is false where a crash could leave a checkpoint under two names."""
        self.known: dict[str, Checkpoint] = {}
        """By folder, oldest first: the last listing, with the changes made here since."""
        self.in_play = self.known
        """The part of ``known`` that saves bear on until the next listing."""
        self.retention = self._all_rules = retention
        """The rules for ``in_play``."""
        self.contents: dict[str, Mapping[str, str]] = {}
        """By folder, the signatures of its large files."""
        self.held: tuple[int, int] | None = None
        """The series and step of a checkpoint that other ranks rely on, and that stays."""
        self._spared: tuple[int, int] | None = None
        self._saves_until_listing = 0
        self._storage = storage
        self._consumers = consumers
        self._may_rename = may_rename and storage.can_rename_folders
        self._warn_once = WarnOnce()

    def add(self, folder: str, manifest: Manifest) -> Checkpoint:
        checkpoint = Checkpoint.of(manifest, self._storage.locate(folder))
        if not self.is_newest(catalog.point(folder)):
            self._saves_until_listing = 0
        self.known[folder] = self.in_play[folder] = checkpoint
        self.contents[folder] = manifest.contents
        return checkpoint

    def is_newest(self, point: tuple[int, int]) -> bool:
        """Return whether that series and step come after those of all known checkpoints."""
        return not self.known or point > catalog.point(next(reversed(self.known)))

    def refresh(self) -> dict[str, Checkpoint]:
        """List the checkpoints again, and clear away what unfinished saves have left."""
        self.in_play, self.retention, self._saves_until_listing = self.known, self._all_rules, 0
        folders = catalog.folders(self._storage)
        for folder in folders:
            if folder in self.known:
                continue
            if not catalog.was_committed(self._storage, folder):
                commit.tidy(self._storage, folder)
                continue
            try:
                self.add(folder, read_manifest(self._storage, folder))
            except KeepstepError as error:
                self._warn_once(f"{error}. That checkpoint is left alone")
        self.in_play = self.known = {f: self.known[f] for f in folders if f in self.known}
        self.contents = {folder: self.contents[folder] for folder in self.known}
        return self.known

    def prune(self, newest: str | None = None) -> None:
        """Remove what no rule wants and no consumer needs, and offer the rest to the consumers.

        ``newest`` is the folder that has just been committed.
        """
        self._saves_until_listing -= 1
        is_listing = newest is None or self._saves_until_listing < 0
        with ExitStack() as pauses:
            with self._tolerating_errors():
                checkpoints = self.refresh() if is_listing else self.in_play
                pinned = pauses.enter_context(pinned_by(self._consumers, checkpoints))
                self._remove(self.retention.unwanted(list(checkpoints.values())), pinned)
                if newest is not None and self._may_rename:
                    self._drop_suffix(newest)
                if is_listing and len(self.known) >= _LISTED_PER_SAVE:
                    self._narrow(pinned)
            for consumer in self._consumers:
                consumer.offer(self.in_play)

    def remove_all(self) -> None:
        """Remove every checkpoint that no consumer needs."""
        self._spared = None
        with self._tolerating_errors(), pinned_by(self._consumers, self.refresh()) as pinned:
            self._remove(list(self.known.values()), pinned)
            for consumer in self._consumers:
                consumer.offer(self.known)

    def spare_newest(self, spare: bool) -> None:
        """Keep the checkpoint that is the newest now whatever the rules want, or stop doing so."""
        self._spared = None
        with suppress(OSError):
            for folder in list(self.refresh())[-1:] if spare else ():
                self._spared = catalog.point(folder)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._saves_until_listing = 0
            self._warn_once(f"could not remove an old checkpoint: {error}")

    def _remove(self, unwanted: Sequence[Checkpoint], pinned: Collection[str]) -> None:
        storage = self._storage
        folder_of = {id(checkpoint): folder for folder, checkpoint in self.in_play.items()}
        for checkpoint in unwanted:
            folder = folder_of[id(checkpoint)]
            # The files behind a link are someone's archive.
            is_spared = storage.is_link(folder) or folder in pinned
            if not is_spared and catalog.point(folder) not in (self.held, self._spared):
                if checkpoint.path.name != folder:
                    native_files.move_into_folder(storage, folder)
                commit.remove(storage, folder)
                del self.known[folder]
                self.in_play.pop(folder, None)

    def _narrow(self, pinned: set[str]) -> None:
        """Have the next saves look only at the checkpoints that they bear on."""
        known = self.known
        self._saves_until_listing = saves = len(known) // _LISTED_PER_SAVE
        # The newest has no pin if it has just been renamed, but is in play in any case.
        needed = (known[folder] for folder in pinned & known.keys())
        few, self.retention = self._all_rules.in_play(list(known.values()), saves, needed)
        ids = set(map(id, few))
        self.in_play = {folder: each for folder, each in known.items() if id(each) in ids}

    def _drop_suffix(self, folder: str) -> None:
        """Rename a checkpoint that is now the only one of its step to that step's plain name."""
        series, step = catalog.point(folder)
        plain = catalog.name(step, series)
        if folder == plain or catalog.at_step(self._storage, step, series) != [folder]:
            return
        if plain not in self._storage.list(""):  # A marker may have set one of that name aside.
            self._storage.rename(folder, plain)
            self.refresh()
