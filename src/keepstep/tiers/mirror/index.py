"""Tracks what the mirror holds, makes every change to it, and works out what it still lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace

from keepstep._log import warn
from keepstep.errors import CorruptCheckpointError, KeepstepError, UnsupportedCheckpointError
from keepstep.format.manifest import Manifest, Summary
from keepstep.history import records
from keepstep.policy.retention import Retention
from keepstep.rundir import catalog, commit, dedup, restore, rollback
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.prune import Consumer, pinned_by
from keepstep.rundir.reader import CheckpointReader, read_manifest
from keepstep.rundir.rollback import Rollback
from keepstep.storage.base import Lock, Storage
from keepstep.tiers.mirror.identity import check_same_run
from keepstep.tiers.mirror.transfer import transfer


def checkpoint_id(checkpoint: Checkpoint) -> Hashable:
    """Return a value that is equal for all copies of a checkpoint, whatever their folders."""
    each = checkpoint
    return each.step, each.created, each.launch, each.reason, each.size, repr(each.metrics)


def age(checkpoint: Checkpoint | Summary) -> tuple[int, float, int]:
    """Return a key that sorts the oldest first. A rewritten checkpoint has more metrics."""
    return checkpoint.step, checkpoint.created, len(checkpoint.metrics)


def pending_uploads(
    retention: Retention, offered: Mapping[str, Checkpoint], held: Collection[Checkpoint]
) -> list[str]:
    """Return the primary's folders that the mirror lacks and should have, newest first.

    A newer checkpoint makes one that only ``Last`` wants unnecessary, but not the best, a
    milestone, or the last healthy one.
    """
    there = set(map(checkpoint_id, held))
    lacking = {
        id(each): folder for folder, each in offered.items() if checkpoint_id(each) not in there
    }
    both = sorted([*held, *(each for each in offered.values() if id(each) in lacking)], key=age)
    wanted = [each for each in retention.lasting(both) if id(each) in lacking]
    # Checkpoints of one step stay oldest first, as their folders are numbered in upload order.
    wanted.sort(key=lambda each: -each.step)
    return [lacking[id(each)] for each in wanted]


def newest_step(held: Collection[Checkpoint]) -> int | None:
    return max((each.step for each in held), default=None)


class MirrorIndex:
    """Lists, uploads and prunes the mirror's checkpoints. Use it from one thread at a time."""

    def __init__(self, storage: Storage, primary: Storage, retention: Retention) -> None:
        """``primary`` is the run's directory."""
        self.storage = storage
        self.held: Mapping[str, Checkpoint] = {}
        """The mirror's checkpoints by folder. Never mutated, so any thread may read it."""
        self.unreadable: dict[str, KeepstepError] = {}
        self.summaries: dict[str, Summary] = {}
        self.rollbacks: list[Rollback] = []
        self.latest: RunTip | None = None
        """The tip that the first survey found. None until the mirror is known to be this run's."""
        self.answers = 0
        """Grows as a survey proceeds, which shows that a slow mirror is still answering."""
        self.consumers: list[Consumer] = []
        self._primary = primary
        self._retention = retention
        self._lock: Lock | None = None
        self._contents: dict[str, Mapping[str, str]] = {}
        self._placer = dedup.FilePlacer(storage)
        self._is_tidy = self._may_prune = False
        self._history_sent = False
        self._sends_own_record = True

    def survey(self) -> None:
        """Read what the mirror holds. This changes nothing, and needs no lock."""
        storage, held = self.storage, {}
        self.unreadable = {}
        with storage.caching_listings():
            if (latest := self.latest) is None:
                latest = RunTip.of(storage)
                check_same_run(self._primary, storage, RunTip.of(self._primary), latest)
            for folder in catalog.folders(storage):
                self.answers += 1
                storage.list(folder)  # Fills the cache of listings.
            for folder in restore.check_resume(storage, "auto"):
                self.answers += 1
                try:
                    manifest = read_manifest(storage, folder)
                except (CorruptCheckpointError, UnsupportedCheckpointError) as error:
                    self.unreadable[folder] = error
                else:
                    held[folder] = self._note(folder, manifest)
            self.rollbacks = rollback.read_rollbacks(storage)
        self.held, self.latest = held, latest

    def lock(self) -> None:
        """Become the mirror's writer. Raise ``KeepstepError`` if another job keeps the lock."""
        if self._lock is None:
            storage, parent = self.storage, os.path.dirname(self.storage.root)
            lacks_parents = storage.has_empty_folders and not os.path.isdir(parent)
            storage.make_folder("")
            if lacks_parents:
                warn(
                    f"{parent} did not exist, and was made for the mirror. If it should lie on a "
                    "file system that is not mounted, stop this run and mount that"
                )
            self._lock = storage.lock()
            storage.make_folder(records.LAUNCHES)  # Its absence later shows a missing mirror.

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def prepare(self) -> None:
        """Get ready for an upload. After a failure, find out what the last one left behind."""
        if self.latest is None:
            self.survey()
        self.lock()
        assert self._lock is not None
        self._lock.confirm()
        if not self._is_tidy:
            folders = catalog.folders(self.storage)
            if set(folders) != {*self.held, *self.unreadable}:
                for folder in folders:
                    if folder not in self.held:
                        commit.tidy(self.storage, folder)
                self.survey()
            self._is_tidy = True
            self.prune()
        self.follow_rollbacks()

    def mark_dirty(self) -> None:
        """Note that a change was interrupted, so that ``prepare`` checks the mirror again."""
        self._is_tidy = False

    def follow_rollbacks(self) -> None:
        known = sorted({*self.rollbacks, *rollback.read_rollbacks(self._primary)})
        if known != self.rollbacks:
            rollback.write_rollbacks(self.storage, known)
            self.rollbacks = known
        for folder in reversed([*self.held]):
            if rollback.is_undone(self.summaries[folder], known):
                warn(f"rolling back: {folder} is now {self.set_aside(folder, catalog.UNDONE)}")

    def set_aside(self, folder: str, why: str) -> str:
        moved = catalog.set_aside(self.storage, folder, why)
        self._forget(folder)
        return moved

    def upload(self, folder: str, launch: int, progress: Callable[[int], None]) -> None:
        reader = CheckpointReader(self._primary, folder)
        if rollback.is_undone(summary := reader.manifest.summary, self.rollbacks):
            problem = f"a rollback in {self.storage.root} has undone {reader.where}"
            # If this launch saved it, all its later checkpoints will be undone too.
            raise (KeepstepError if summary.launch == launch else CorruptCheckpointError)(problem)
        earlier = self._earlier_files(reader.manifest)
        self._may_prune |= summary.launch == launch
        there = transfer(reader, self.storage, progress, (self._placer, earlier))
        self.held = {**self.held, there: self._note(there, reader.manifest)}

    def _earlier_files(self, manifest: Manifest) -> dedup.EarlierFiles:
        new = Checkpoint.of(manifest, self.storage.locate(catalog.name(manifest.summary.step)))
        line = sorted({**self.held, "": new}.items(), key=lambda item: age(item[1]))
        ours = {f: self._contents[f] for f in self.held if not self.storage.is_link(f)}
        return dedup.earlier_files(dict(line), self._retention, ours)

    def is_in_primary(self, folder: str) -> bool:
        return folder in catalog.folders(self._primary)

    def prune(self) -> None:
        """Apply the retention rules to the mirror, once this launch has saved something.

        The rules see only the mirror's checkpoints, so a loss in the primary removes nothing here.
        """
        held = sorted(self.held.values(), key=age) if self._may_prune else []
        folder_of = {id(checkpoint): folder for folder, checkpoint in self.held.items()}
        unwanted = [folder_of[id(each)] for each in self._retention.unwanted(held)]
        with pinned_by(self.consumers, self.held) as pinned:
            doomed = [f for f in unwanted if f not in pinned and not self.storage.is_link(f)]
            for consumer in self.consumers:
                consumer.offer({f: each for f, each in self.held.items() if f not in doomed})
        for folder in doomed:
            self._forget(folder)
            commit.remove(self.storage, folder)

    def send_history(self, own: int) -> None:
        """Send this launch's record, and the first time also those that the mirror lacks."""
        there = [] if self._history_sent else records.launch_numbers(self.storage)
        if own in there and not self._is_same_launch(own):
            self._sends_own_record = False
            warn(
                f"{self.storage.root} has another launch {own}, which this one could not see when "
                "it began. That record is kept"
            )
        if self._sends_own_record and not self.send_record(own, is_own=True):
            return
        if not self._history_sent:
            for number in records.launch_numbers(self._primary):
                # The mirror's newest record may have been sent before its launch ended.
                is_stale = number == max(there, default=0) and self._is_same_launch(number)
                if number < own and (number not in there or is_stale):
                    self.send_record(number)
            self._history_sent = True

    def send_record(self, number: int, is_own: bool = False) -> bool:
        try:
            record = records.read_record(self._primary, number)
        except (CorruptCheckpointError, UnsupportedCheckpointError):
            return False
        if is_own and record.durable_step is not None:
            # The mirror is a run too, and `verify` would report a pending upload as missing.
            newest = newest_step(self.held.values())
            durable = None if newest is None else min(newest, record.durable_step)
            record = replace(record, durable_step=durable)
        self.storage.make_folder(records.LAUNCHES)
        records.write_record(self.storage, record)
        return True

    def _is_same_launch(self, number: int) -> bool:
        with suppress(CorruptCheckpointError, UnsupportedCheckpointError):
            ours = records.read_record(self._primary, number)
            theirs = records.read_record(self.storage, number)
            return (ours.process, ours.started) == (theirs.process, theirs.started)
        return False

    def _note(self, folder: str, manifest: Manifest) -> Checkpoint:
        """Keep a manifest's summary and signatures, and return its entry for ``held``."""
        self.summaries[folder] = replace(manifest.summary, config=None)
        self._contents[folder] = manifest.contents
        return Checkpoint.of(manifest, self.storage.locate(folder))

    def _forget(self, folder: str) -> None:
        self.held = {name: each for name, each in self.held.items() if name != folder}
        self.unreadable.pop(folder, None)
        self.summaries.pop(folder, None)
        self._contents.pop(folder, None)
