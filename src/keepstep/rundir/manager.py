"""Adds a snapshot to a run directory: commits it, checks its health, and then prunes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from keepstep._log import WarnOnce, log, warn
from keepstep.errors import KeepstepError
from keepstep.format.decode import leaf_names
from keepstep.format.dtypes import NAN
from keepstep.format.manifest import Manifest, Summary
from keepstep.rundir import catalog, commit, dedup, native_names
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.commit import Written
from keepstep.rundir.dedup import EarlierFiles, FilePlacer
from keepstep.rundir.prune import Pruner
from keepstep.rundir.reader import read_manifest
from keepstep.snapshot.snapshot import Snapshot
from keepstep.storage.base import Storage


class CheckpointManager:
    """Commits each snapshot into a new folder of the run, and only then prunes older ones.

    Call it on the writer's thread, or while that is idle.
    """

    def __init__(
        self, storage: Storage, pruner: Pruner, confirm_lock: Callable[[], None], series: int = 0
    ) -> None:
        self.newest: Checkpoint | None = None
        """The last checkpoint that this manager committed."""
        self.unhealthy: Mapping[str, str] | None = None
        """The tensors that were not finite in the previous checkpoint, or None if unknown."""
        self._series = series
        self._storage = storage
        self._pruner = pruner
        self._confirm_lock = confirm_lock
        self._tries = 0
        """The saves begun since the last successful commit."""
        self._placer = FilePlacer(storage)
        self._warn_once = WarnOnce()
        self._short_of_space = False
        self._diverged = self._is_first_of_step = False

    def write(self, snapshot: Snapshot) -> Written:
        folder = self.new_folder(snapshot.summary.step)
        manifest, fresh = self._commit(folder, snapshot)
        self.register(folder, manifest)
        return Written(manifest.size, fresh)

    def earlier_files(self, summary: Summary) -> EarlierFiles:
        """Return the files that the checkpoint with this ``summary`` may link to."""
        # A file that has gone since the listing is merely written again.
        known = self._pruner.in_play if self._is_listed() else self._pruner.refresh()
        if not any(map(self._pruner.contents.get, known)):
            return {}
        coming = Manifest(summary, {}, (), {}, {}, {}, unhealthy=self.unhealthy)
        new = Checkpoint.of(coming, self._storage.locate(catalog.name(summary.step, self._series)))
        ours = {f: self._pruner.contents[f] for f in known if not self._storage.is_link(f)}
        return dedup.earlier_files({**known, "": new}, self._pruner.retention, ours)

    def new_folder(self, step: int) -> str:
        self._confirm_lock()
        self._tries += 1
        plain = catalog.name(step, self._series)
        is_new = self._is_listed() and self._pruner.is_newest((self._series, step))
        is_free = is_new and not self._storage.list(plain)
        folder = plain if is_free else catalog.new_folder(self._storage, step, self._series)
        self._is_first_of_step = folder == plain
        return folder

    def _is_listed(self) -> bool:
        """Return whether the pruner knows the run's checkpoints, during a save.

        A failed save may have left one more, and a rollback may precede a launch's first save.
        """
        return self.newest is not None and self._tries == 1

    def register(self, folder: str, manifest: Manifest) -> None:
        """Register the newly committed ``folder``, warn if it is unhealthy, and prune."""
        written = self._pruner.add(folder, manifest)
        log.debug("keepstep: saved %s (%s)", written.path, written.reason)
        self._warn_if_unhealthy(manifest)
        self.newest, self._tries = written, 0
        self._pruner.prune(folder)
        self.check_space(written.size)

    def _warn_if_unhealthy(self, manifest: Manifest) -> None:
        step, before, now = manifest.summary.step, self.unhealthy, manifest.unhealthy or {}
        if before is None:  # Outside an optimizer, infinity may be a mask's normal content.
            trees = (each.tree for each in manifest.objects.values() if each.kind == "optimizer")
            moments = {name for tree in trees for name in leaf_names(tree)} if now else ()
            new = [name for name in now if now[name] == NAN or name in moments]
        else:
            new = [name for name in now if now[name] != before.get(name)]
        if manifest.not_finite and not self._diverged:
            warn(
                f"training has diverged: {manifest.not_finite[0]} is not finite at step "
                f"{step}. The checkpoint is marked, and the last healthy one is kept"
            )
        elif new and not manifest.not_finite:
            more = f" (and {len(new) - 1} more tensors)" * (len(new) > 1)
            kept = ". The checkpoint before is kept: keepstep rollback goes back to it"
            warn(f"{new[0]}{more} holds {now[new[0]]} at step {step}{kept * (before is not None)}")
        self._diverged, self.unhealthy = bool(manifest.not_finite), now

    def _commit(self, folder: str, snapshot: Snapshot) -> tuple[Manifest, int]:
        storage, name = self._storage, None
        claims: dict[str, list[str]] = defaultdict(list)
        if snapshot.native is not None:
            for claimant, checkpoint in self._pruner.refresh().items():
                claims[checkpoint.path.name].append(claimant)
            name = native_names.choose(storage, snapshot.native.names, claims)
        is_large = any(file.is_large for file in snapshot.files)
        earlier = self.earlier_files(snapshot.summary) if is_large else {}
        result = commit.write(
            storage, folder, snapshot, None, self.inherit_metrics, name, (self._placer, earlier)
        )
        if name is not None:
            try:
                native_names.move_to_output_dir(storage, folder, name, claims[name])
            except OSError as error:
                self._warn_once(f"{name} is saved, but could not be put in place: {error}")
        return result

    def inherit_metrics(self, manifest: Manifest) -> Manifest:
        """Add the metrics of the checkpoint that this one replaces, if the weights are equal."""
        if self._is_first_of_step:
            return manifest
        summary = manifest.summary
        same_step = catalog.at_step(self._storage, summary.step, self._series)
        same_step = [each for each in same_step if catalog.was_committed(self._storage, each)]
        with suppress(KeepstepError):
            for folder in same_step[-1:]:
                earlier = read_manifest(self._storage, folder)
                if earlier.summary.metrics and _weights(earlier) == _weights(manifest):
                    metrics = {**earlier.summary.metrics, **summary.metrics}
                    return replace(manifest, summary=replace(summary, metrics=metrics))
        return manifest

    def check_space(self, size: int) -> None:
        free = self._storage.free_bytes()
        # In memory, the next checkpoint already has its files.
        short = free is not None and free < size and not self._storage.is_in_memory
        if short and not self._short_of_space:
            warn(
                f"too little space for the next checkpoint: it needs {size:,} bytes, and "
                f"{self._storage.locate('')} has {free:,} free. Old checkpoints are removed only "
                "after the new one is complete"
            )
        self._short_of_space = short


def _weights(manifest: Manifest) -> dict[str, object]:
    if manifest.job is not None:
        return {"": manifest.job.content}
    trees = (entry.tree for entry in manifest.objects.values() if entry.kind != "generator")
    names = (name for tree in trees for name in leaf_names(tree))
    return {name: [chunk.hashes for chunk in manifest.tensor(name).chunks] for name in names}
