"""``keepstep ls``."""

from __future__ import annotations

from keepstep.cli import output
from keepstep.cli.output import JsonOption, PathArgument
from keepstep.engine import audit, catalog
from keepstep.engine.catalog import Checkpoint
from keepstep.engine.reader import read_manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.storage.local import LocalStorage


def ls(path: PathArgument, as_json: JsonOption = False) -> None:
    """List a run's checkpoints, oldest first."""
    storage = LocalStorage(path, "PATH")
    damaged: dict[str, str] = {}
    if audit.checkpoint_folders(storage) == [""]:
        found = [Checkpoint.of(read_manifest(storage, ""), storage.root)]
    else:
        found, damaged = catalog.survey(storage)
    if as_json:
        output.say_json([output.as_json(checkpoint) for checkpoint in found])
    else:
        _say(storage, found)
    if damaged:
        raise CorruptCheckpointError("\n".join(damaged.values()))


def _say(storage: LocalStorage, found: list[Checkpoint]) -> None:
    if found:
        heading = ("step", "epoch", "size", "saved", "reason", "folder", "")
        output.say_table([heading, *map(_row, found)], right=(0, 1, 2))
    else:
        output.say("no checkpoints")
    if aside := storage.list(catalog.SET_ASIDE):
        output.say(f"{len(aside)} more in {storage.locate(catalog.SET_ASIDE)}")


def _row(checkpoint: Checkpoint) -> tuple[object, ...]:
    return (
        checkpoint.step,
        checkpoint.epoch,
        output.size_text(checkpoint.size),
        output.time_text(checkpoint.created),
        checkpoint.reason,
        checkpoint.path.name,
        ("DIVERGED " if checkpoint.diverged else "") + output.metrics_text(checkpoint),
    )
