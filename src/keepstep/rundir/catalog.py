"""Names, orders and lists the checkpoints of a run, and sets them aside.

A checkpoint that is *set aside* is no longer part of the run, but is not deleted. A *series* is a
sequence of checkpoints that began without resuming from those already in the directory.
"""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from keepstep._log import notice, warn
from keepstep.errors import (
    CorruptCheckpointError,
    KeepstepError,
    NoCheckpointError,
    StorageError,
    storage_errors,
)
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import MANIFEST, RUN_STEM, Manifest, rank_manifest_name
from keepstep.history import records
from keepstep.rundir import native_files
from keepstep.rundir.commit import PENDING
from keepstep.rundir.native_paths import RUN_SUFFIX, NativePath
from keepstep.rundir.reader import read_manifest
from keepstep.storage import open_storage
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage
from keepstep.storage.urls import Url, is_url

SET_ASIDE = "set-aside"
UNDONE = "undone"
NODE = ".keepstep.node"
"""A file that marks a directory with only one node's part of each checkpoint."""
RELISTINGS = 20
"""How often a reader starts over when a live writer removes what it was reading."""

_SERIES = re.compile(r"series-([1-9][0-9]{0,8})-")
_NAME = re.compile(rf"(?:{_SERIES.pattern})?" r"step-([0-9]{9,19})(?:\.([0-9]{1,9}))?")
_MARKER = re.compile(rf"(?P<folder>{_NAME.pattern})-(?P<why>[a-z]+)\.marker")


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint of a run, as ``checkpoints`` lists it and ``on_save`` receives it.

    Attributes:
        step: The number of steps completed.
        path: Its folder, or under MindSpore the framework's own file. On an object store it is a
            string that has a ``name``.
        metrics: The metrics that it was saved with.
        epoch: The number of epochs completed.
        mid_epoch: Whether another epoch had begun.
        reason: Why it was saved: ``interval``, ``request``, ``milestone``, ``preemption``,
            ``deadline`` or ``end``.
        created: When it was saved, as a Unix time.
        size: Its size in bytes.
        diverged: Whether a trained parameter holds NaN or infinity.
        series: How often MindSpore's training had started afresh in this run, without resuming.
    """

    step: int
    path: Path | Url
    metrics: Mapping[str, float]
    epoch: int
    mid_epoch: bool
    reason: str
    created: float
    size: int
    diverged: bool
    series: int = 0
    # The rest is internal, for the retention rules.
    launch: int = field(default=0, repr=False)
    rules: Mapping[str, int] | None = field(default=None, repr=False)
    """The retention rules that the run had. None if the checkpoint was stored without them."""
    unhealthy: Mapping[str, str] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, manifest: Manifest, where: str) -> Checkpoint:
        summary, own = manifest.summary, manifest.native
        return cls(
            step=summary.step,
            path=Url(where)
            if is_url(where)
            else Path(NativePath.of(where, own.name).path() if own else where),
            metrics=dict(summary.metrics),
            epoch=summary.epoch,
            mid_epoch=summary.mid_epoch,
            reason=summary.reason,
            created=summary.created,
            size=manifest.size,
            diverged=bool(manifest.not_finite),
            series=series_of(os.path.basename(where)),
            launch=summary.launch,
            # A framework's own files have never had Best or Milestones.
            rules=summary.lineage.rules if summary.lineage else {} if own else None,
            unhealthy=manifest.unhealthy,
        )


def checkpoints(directory: str | os.PathLike[str]) -> list[Checkpoint]:
    """List the checkpoints of the run in ``directory``, oldest first.

    It reads only manifests, and is safe while the run is training. A damaged manifest is left out
    with a warning.
    """
    storage = open_storage(directory)
    with storage_errors(f"could not list {storage.root}"):
        found, damaged = survey_all(runs_in(storage))
    for problem in damaged.values():
        warn(f"{problem}, so that checkpoint is not listed")
    return found


def runs_in(storage: Storage) -> Sequence[Storage]:
    """Return the runs, or the single checkpoint folder, that a user's path refers to.

    A framework's output directory gives the run of each prefix in it, and a native file gives its
    checkpoint. Any other path gives itself, whatever it holds, so the result is never empty.
    """
    storage = holder_of(storage)
    if not isinstance(storage, LocalStorage):
        return [storage]
    if os.path.isfile(storage.root):
        for run in _runs_in_output_dir(LocalStorage(os.path.dirname(storage.root))):
            for folder in reversed(folders(run)):
                entry = native_files.entry_of(run, folder)
                if entry and NativePath.of(run.locate(folder), entry.name).path() == storage.root:
                    return [LocalStorage(run.locate(folder))]
        beside = LocalStorage(os.path.dirname(storage.root))
        entry = native_files.entry_of(beside, "")
        return [beside if entry and beside.locate(entry.name) == storage.root else storage]
    inner = _runs_in_output_dir(storage)
    return [storage, *inner] if not inner or _is_run(storage) else inner


def holder_of(run: Storage) -> Storage:
    """Return the mirror's copy of a run or a checkpoint that is not whole here; or ``run``.

    That is so for one node's directory, and for a finished run that has freed its memory.
    """
    if not isinstance(run, LocalStorage):
        return run
    if os.path.exists(run.locate(NODE)):
        return _mirror_of_node(run)
    above, folder = os.path.split(run.root)
    if is_named(folder) and os.path.exists(os.path.join(above, NODE)):
        return _whole_copy(LocalStorage(above), folder)
    if run.is_in_memory and not any(was_committed(run, folder) for folder in folders(run)):
        with suppress(KeepstepError):
            for number in records.launch_numbers(run)[-1:]:
                record = records.read_record(run, number)
                if record.mirror_step is not None and record.lineage and record.lineage.mirrors:
                    return open_storage(record.lineage.mirrors[0])
    return run


def _mirror_of_node(node: Storage) -> Storage:
    for number in reversed(records.launch_numbers(node)):
        with suppress(CorruptCheckpointError):
            if (lineage := records.read_record(node, number).lineage) and lineage.mirrors:
                mirror = open_storage(lineage.mirrors[0])
                notice(f"{node.root} is one node's directory, whose mirror is {mirror.root}")
                return mirror
    raise NoCheckpointError(
        f"{node.root} has only one node's part of each checkpoint. Give the run's mirror"
    )


def _whole_copy(node: Storage, folder: str) -> Storage:
    """Return a checkpoint of which ``node`` has a part, or once had one."""
    ours, present = None, set(node.list(folder))
    if MANIFEST in present and present >= (ours := read_manifest(node, folder)).files.keys():
        return open_storage(node.locate(folder))
    mirror = _mirror_of_node(node)
    for each in reversed(at_step(mirror, position(folder)[0])):
        if was_committed(mirror, each) and ours in (None, read_manifest(mirror, each)):
            return open_storage(mirror.locate(each))
    raise NoCheckpointError(
        f"{node.locate(folder)} is only one node's part of a checkpoint, which the mirror does not "
        f"have. Give {mirror.root}, or a checkpoint in it"
    )


def _runs_in_output_dir(output_dir: Storage) -> list[LocalStorage]:
    named = sorted(name for name in output_dir.list("") if name.endswith(RUN_SUFFIX))
    return list(filter(_is_run, (LocalStorage(output_dir.locate(name)) for name in named)))


def _is_run(storage: Storage) -> bool:
    return bool(folders(storage) or records.launch_numbers(storage))


def survey_all(runs: Sequence[Storage]) -> tuple[list[Checkpoint], dict[str, str]]:
    """As ``survey``, for several runs: merged by time, and with the damage by full path."""
    surveys = [(run, *survey(run)) for run in runs]
    merged = heapq.merge(*(found for _, found, _ in surveys), key=lambda each: each.created)
    damaged = {run.locate(f): why for run, _, problems in surveys for f, why in problems.items()}
    return list(merged), damaged


def survey(storage: Storage) -> tuple[list[Checkpoint], dict[str, str]]:
    """Return the checkpoints with a valid manifest, and the problem with each damaged folder."""
    for _ in range(RELISTINGS):
        found, damaged, settled = [], {}, True
        listed = folders(storage)
        for folder in listed:
            try:
                found.append(Checkpoint.of(_listable(storage, folder), storage.locate(folder)))
            except CorruptCheckpointError as error:
                if is_damaged(storage, folder):
                    damaged[folder] = str(error)
                else:
                    settled = False
        if settled or folders(storage) == listed:
            break
    return found, damaged


def folders(storage: Storage) -> list[str]:
    """Every folder that is named as a checkpoint, oldest first, whatever it holds."""
    listed = storage.list("")
    named = set(filter(_NAME.fullmatch, listed))
    if SET_ASIDE in listed:
        named -= _marked(storage).keys()
    return sorted(named, key=lambda folder: (series_of(folder), position(folder), folder))


def is_named(folder: str) -> bool:
    """Whether ``folder`` has the name of a run's checkpoint."""
    return _NAME.fullmatch(folder) is not None


def _marked(storage: Storage) -> dict[str, str]:
    """Return the folders that a marker file sets aside, each with the reason."""
    markers = filter(None, map(_MARKER.fullmatch, storage.list(SET_ASIDE)))
    return {match["folder"]: match["why"] for match in markers}


def _marker(folder: str, why: str) -> str:
    return f"{SET_ASIDE}/{folder}-{why}.marker"


def position(folder: str) -> tuple[int, int]:
    """Return the step in a folder's name, and the folder's index among those of that step."""
    step, _, rank = folder.rpartition("step-")[2].partition(".")
    return int(step), int(rank or 0)


def series_of(folder: str) -> int:
    """Return a folder's series. A new series sorts after all earlier checkpoints."""
    match = _SERIES.match(folder)
    return int(match[1]) if match else 0


def point(folder: str) -> tuple[int, int]:
    """Return a folder's series and step."""
    return series_of(folder), position(folder)[0]


def was_committed(storage: Storage, folder: str) -> bool:
    """Whether a folder is or was a checkpoint, and not one being written or removed."""

    def looks_so() -> bool:
        present = storage.list(folder)
        if MANIFEST in present:
            return True
        if folder:
            has_data = RUN_STEM + SUFFIX in present or rank_manifest_name(0) in present
        else:
            has_data = any(file.endswith(SUFFIX) for file in present)
        return has_data and PENDING not in present

    # A listing is not atomic: one taken during a rename may show neither name.
    return looks_so() and looks_so()


def name(step: int, series: int = 0) -> str:
    return (f"series-{series}-" if series else "") + f"step-{step:09d}"


def at_step(storage: Storage, step: int, series: int = 0) -> list[str]:
    return [folder for folder in folders(storage) if point(folder) == (series, step)]


def new_folder(storage: Storage, step: int, series: int = 0) -> str:
    named = filter(_NAME.fullmatch, storage.list(""))  # Including those that a marker sets aside.
    taken = [position(folder)[1] for folder in named if point(folder) == (series, step)]
    return name(step, series) + (f".{max(taken) + 1}" if taken else "")


def undone(storage: Storage, step: int) -> list[str]:
    """The checkpoints of ``step`` that rollbacks have set aside, oldest first."""
    pattern = re.compile(rf"{name(step)}(?:\.([0-9]+))?-{UNDONE}(?:-([0-9]+))?")
    found = filter(None, map(pattern.fullmatch, storage.list(SET_ASIDE)))
    ordered = sorted(found, key=lambda match: (int(match[2] or 1), int(match[1] or 0)))
    moved = [f"{SET_ASIDE}/{match[0]}" for match in ordered if storage.can_rename_folders]
    marked = [f for f, why in _marked(storage).items() if (point(f), why) == ((0, step), UNDONE)]
    return [*moved, *sorted(marked, key=position)]


def reinstate(storage: Storage, folder: str, step: int) -> str:
    """Return a folder listed by ``undone`` to the run, and return its name there."""
    if not folder.startswith(SET_ASIDE):
        storage.remove(_marker(folder, UNDONE))
        storage.sync_folder(SET_ASIDE)
        return folder
    storage.rename(folder, returned := new_folder(storage, step))
    return returned


def set_aside(storage: Storage, folder: str, why: str) -> str:
    """Take a checkpoint out of the run without deleting it, and return where it is now listed.

    An object store cannot move a folder quickly or atomically, so there it only gets a marker file.
    """
    if not storage.can_rename_folders:
        storage.publish(_marker(folder, why), f"{folder} is set aside as {why}.\n".encode())
        return storage.locate(_marker(folder, why))
    storage.make_folder(SET_ASIDE)
    taken = storage.list(SET_ASIDE)
    new_name, copies = f"{folder}-{why}", 1
    while new_name in taken:
        copies += 1
        new_name = f"{folder}-{why}-{copies}"
    with suppress(StorageError):  # A manifest that cannot be read must not stop a rollback.
        native_files.move_into_folder(storage, folder, even_if_changed=True)
    storage.rename(folder, f"{SET_ASIDE}/{new_name}")
    return storage.locate(f"{SET_ASIDE}/{new_name}")


def is_damaged(storage: Storage, folder: str) -> bool:
    """Return whether an unreadable manifest is damaged, and not just being written or pruned."""
    for _ in range(2):  # A later checkpoint of its step may take over the folder's name.
        with suppress(CorruptCheckpointError):
            if was_committed(storage, folder):
                _listable(storage, folder)
            return False
    return was_committed(storage, folder)


def _listable(storage: Storage, folder: str) -> Manifest:
    """Read a manifest, and raise if its native file is missing, as users delete those by hand."""
    manifest = read_manifest(storage, folder)
    if manifest.native is not None:
        place = NativePath.of(storage.locate(folder), manifest.native.name)
        if place.is_lost:
            raise CorruptCheckpointError(f"{place.path()} is missing")
    return manifest
