"""The checkpoints of a run: their names, their order, and which are there."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from keepstep._log import warn
from keepstep.engine.commit import PENDING
from keepstep.engine.reader import read_manifest
from keepstep.errors import CorruptCheckpointError, storage_errors
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import MANIFEST, Manifest
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage

SET_ASIDE = "set-aside"
UNDONE = "undone"
OWN_STEM = "_run"
"""Each checkpoint of a run has a file of this name, by which one with no manifest is known."""
RELISTINGS = 20
"""How often a reader starts over when a live writer removes what it was reading."""

_NAME = re.compile(r"step-([0-9]{9,19})(?:\.([0-9]{1,9}))?")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as its manifest describes it."""

    step: int
    path: Path
    metrics: Mapping[str, float]
    epoch: int
    mid_epoch: bool
    reason: str
    created: float
    size: int
    diverged: bool

    @classmethod
    def of(cls, manifest: Manifest, where: str) -> Checkpoint:
        summary = manifest.summary
        return cls(
            step=summary.step,
            path=Path(where),
            metrics=dict(summary.metrics),
            epoch=summary.epoch,
            mid_epoch=summary.mid_epoch,
            reason=summary.reason,
            created=summary.created,
            size=sum(file.size for file in manifest.files.values()),
            diverged=bool(manifest.not_finite),
        )


def checkpoints(directory: str | os.PathLike[str]) -> list[Checkpoint]:
    """The checkpoints in ``directory``, oldest first. Safe beside a live run.

    Only manifests are read. One that is damaged is warned of and left out.
    """
    storage = LocalStorage(directory)
    with storage_errors(f"could not list {storage.root}"):
        found, damaged = survey(storage)
    for problem in damaged.values():
        warn(f"{problem}, so that checkpoint is not listed")
    return found


def survey(storage: Storage) -> tuple[list[Checkpoint], dict[str, str]]:
    """The checkpoints with a sound manifest, and for each other folder what is wrong."""
    for _ in range(RELISTINGS):
        found, damaged, settled = [], {}, True
        listed = folders(storage)
        for folder in listed:
            try:
                found.append(Checkpoint.of(read_manifest(storage, folder), storage.locate(folder)))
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
    return sorted(filter(_NAME.fullmatch, storage.list("")), key=position)


def position(folder: str) -> tuple[int, int]:
    """The step in a folder's name, and its rank among the folders of that step."""
    step, _, rank = folder.removeprefix("step-").partition(".")
    return int(step), int(rank or 0)


def was_committed(storage: Storage, folder: str) -> bool:
    """Whether a folder is or was a checkpoint, and not one being written or removed."""

    def looks_so() -> bool:
        present = storage.list(folder)
        if MANIFEST in present:
            return True
        if folder:
            return PENDING not in present and OWN_STEM + SUFFIX in present
        return PENDING not in present and any(file.endswith(SUFFIX) for file in present)

    # A listing is not atomic: one taken during a rename may show neither name.
    return looks_so() and looks_so()


def name(step: int) -> str:
    return f"step-{step:09d}"


def at_step(storage: Storage, step: int) -> list[str]:
    return [folder for folder in folders(storage) if position(folder)[0] == step]


def new_folder(storage: Storage, step: int) -> str:
    taken = at_step(storage, step)
    return name(step) + (f".{position(taken[-1])[1] + 1}" if taken else "")


def undone(storage: Storage, step: int) -> list[str]:
    """The checkpoints of ``step`` that rollbacks have set aside, oldest first."""
    pattern = re.compile(rf"{name(step)}(?:\.([0-9]+))?-{UNDONE}(?:-([0-9]+))?")
    found = filter(None, map(pattern.fullmatch, storage.list(SET_ASIDE)))
    ordered = sorted(found, key=lambda match: (int(match[2] or 1), int(match[1] or 0)))
    return [f"{SET_ASIDE}/{match[0]}" for match in ordered]


def set_aside(storage: Storage, folder: str, why: str) -> str:
    """Move a checkpoint out of the run's line, and return where it went."""
    storage.make_folder(SET_ASIDE)
    taken = storage.list(SET_ASIDE)
    new_name, copies = f"{folder}-{why}", 1
    while new_name in taken:
        copies += 1
        new_name = f"{folder}-{why}-{copies}"
    storage.rename(folder, f"{SET_ASIDE}/{new_name}")
    return storage.locate(f"{SET_ASIDE}/{new_name}")


def is_damaged(storage: Storage, folder: str) -> bool:
    """For a manifest that could not be read: damage, or just a live writer at work?"""
    if not was_committed(storage, folder):
        return False
    try:
        read_manifest(storage, folder)
    except CorruptCheckpointError:
        return was_committed(storage, folder)
    return False
