"""``save`` and ``load``: one checkpoint, with no loop around it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, overload

from torch.optim import Optimizer

from keepstep._arguments import argument_error
from keepstep._log import warn
from keepstep.engine.single_checkpoint import write_single
from keepstep.errors import ArgumentError
from keepstep.format.source import Source
from keepstep.format.trees import FORMS
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.objects.revive import as_plain, is_captured
from keepstep.policy.retention import Best
from keepstep.storage import open_storage
from keepstep.torch.copy.frontend import copy_in
from keepstep.torch.copy.host import plain_mode
from keepstep.torch.loading import init_from
from keepstep.torch.loading.init_from import InitSource, check_entry_names, renamed
from keepstep.torch.loading.match import Names, match, match_lone
from keepstep.torch.loading.restore import restore
from keepstep.torch.stacks.expand import expand, is_launcher
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import State, check_names, check_restorable, encode, kind_of
from keepstep.torch.state.tensors import TorchDecoder, read_value

PathLike = str | os.PathLike[str]


def save(path: PathLike, state: Mapping[str, Any]) -> None:
    """Write one checkpoint outside any run, and return when it is durable.

    Args:
        path: A folder or a URL. A checkpoint that is already there stays intact until the new one
            is complete.
        state: The objects to save, by name, as for ``Run``. Plain nested values are accepted too.
    """
    storage = open_storage(path, "path")
    write_single(storage, encode(expand(check_names(state, "state"))), copy_in)


@overload
def load(
    path: PathLike,
    into: None = None,
    *,
    strict: bool = True,
    trusted: bool = False,
    best: str | Best | None = None,
) -> dict[str, Any]: ...
@overload
def load(
    path: PathLike,
    into: object,
    *,
    strict: bool = True,
    names: Mapping[str, str | None] | None = None,
    trusted: bool = False,
    best: str | Best | None = None,
) -> list[str]: ...
def load(
    path: PathLike,
    into: object = None,
    *,
    strict: bool = True,
    names: Mapping[str, str | None] | None = None,
    trusted: bool = False,
    best: str | Best | None = None,
) -> dict[str, Any] | list[str]:
    """Read a checkpoint in any known format, or the newest good one in a folder.

    Neither a mismatch nor a damaged file changes any object. If this process is still writing a
    checkpoint of that run, ``load`` waits for it first.

    Args:
        path: A keepstep checkpoint or run, or another program's file or folder.
        into: A mapping of names to objects, or one object, which gets the only entry that fits it.
            An optimizer's state is written into the tensors that the optimizer already has.
        strict: With False, whatever fits is loaded and the rest is skipped.
        names: Maps names in ``into`` to the checkpoint's entries, as for ``Run``.
        trusted: Whether reading may run code from the file, as for ``Run``.
        best: The name of a metric. The run's checkpoint with the best value is read, also from its
            mirror, and no other if that one is damaged. The run's ``Best`` rule, or a usual name
            such as ``loss``, tells whether high or low is best. Otherwise give a rule, such as
            ``Best("score", "max")``.

    Returns:
        Without ``into``, the checkpoint's nested state, on the CPU. With it, one line for each
            thing that was skipped.
    """
    origin = InitSource(path, "path", trusted, best)
    if not isinstance(strict, bool):
        raise argument_error("strict", "True or False", strict, of_type=True)
    into = {"accelerator": into} if is_launcher(into) else into
    if into is not None and kind_of(into) == "value":
        state = check_restorable(into, "into")
        told = check_entry_names(names, state, "into")
        return origin.read(lambda source: _load_named(source, state, told, strict))
    if names is not None:
        raise ArgumentError(
            "names= needs a mapping as into. For one object, write into={entry: obj}"
        )
    if into is None:
        return origin.read(_nested)
    live = expand({"": into}, "into")[""]
    return origin.read(lambda source: _load_lone(source, live, strict))


def _nested(source: Source) -> dict[str, Any]:
    if isinstance(source, ForeignCheckpoint):
        value: dict[str, Any] = read_value(source, source.tree)
        return value
    objects = source.manifest.objects
    source.check_files()
    with plain_mode():
        decoder = TorchDecoder(source, [entry.tree for entry in objects.values()])
        state = {name: decoder.decode(entry.tree) for name, entry in objects.items()}
    for name, entry in objects.items():
        if entry.kind == "optimizer" and isinstance(state[name], dict):
            state[name].pop(FORMS, None)
        if entry.kind == "object" and is_captured(entry.tree):
            state[name] = as_plain(state[name], KINDS)
    return state


def _load_lone(source: Source, live: object, strict: bool) -> list[str]:
    name, entry = match_lone(source, live)
    skipped = restore(source, {name: live}, entries={name: entry}, strict=strict, verify_first=True)
    return list(map(str, skipped))


def _load_named(source: Source, state: State, names: Names, strict: bool) -> list[str]:
    found = match(source, state, names)
    hints = found.hints()
    if found.absent and isinstance(source, ForeignCheckpoint):
        hints += [f"Without {line}" for line in init_from.effects(state, found.absent)[:3]]
        hints.append("To load the rest, give strict=False; to point at an entry, give names=")
    skipped = restore(
        source,
        state,
        entries=renamed(source, found, state).manifest.objects,
        only=[name for name in state if name in found.entries or name in found.absent],
        strict=strict,
        verify_first=True,
        hints=hints,
    )
    # Only a script that loads an optimizer is about to train.
    will_train = any(isinstance(each, Optimizer) for each in state.values())
    if will_train and isinstance(source, ForeignCheckpoint):
        warn(f"this resume is not exact: {init_from.describe_unrestored(source, state, found, ())}")
    return list(map(str, skipped))
