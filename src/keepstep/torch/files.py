"""``save`` and ``load``: one checkpoint, with no loop around it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, overload

from keepstep._arguments import wrong
from keepstep.engine.reader import Stored
from keepstep.engine.recovery import read_newest
from keepstep.engine.single import write_single
from keepstep.errors import ArgumentError
from keepstep.format.manifest import ObjectEntry
from keepstep.storage.local import LocalStorage
from keepstep.torch import optimizers
from keepstep.torch.memory import copy_in, plain_mode
from keepstep.torch.restore import make_plans, restore
from keepstep.torch.state import check_names, check_restorable, encode, kind_of
from keepstep.torch.tensors import TorchDecoder

PathLike = str | os.PathLike[str]


def save(path: PathLike, state: Mapping[str, Any]) -> None:
    """Write ``state`` to the folder ``path``, and return when it is durable.

    Its values may be stateful objects, generators, tensors or plain nested data. A checkpoint
    that is at ``path`` already stays whole until the new one is.
    """
    storage = LocalStorage(path, "path")
    write_single(storage, encode(check_names(state, "state")), copy_in)


@overload
def load(path: PathLike, into: None = None, *, strict: bool = True) -> dict[str, Any]: ...
@overload
def load(path: PathLike, into: object, *, strict: bool = True) -> list[str]: ...
def load(path: PathLike, into: object = None, *, strict: bool = True) -> dict[str, Any] | list[str]:
    """Read a checkpoint, or the newest good one of a run.

    Without ``into``, return its nested state, on the CPU. With one object or a mapping of names
    to objects, load those; neither a mismatch nor damage changes any of them. ``strict=False``
    loads what fits. Returns what was skipped, one line each.
    """
    storage = LocalStorage(path, "path")
    if not isinstance(strict, bool):
        raise wrong("strict", "True or False", strict, of_type=True)
    if into is None:
        return read_newest(storage, _nested)
    single = kind_of(into) != "value"
    state = {} if single else check_restorable(into, "into")

    def load_into(stored: Stored) -> list[str]:
        entries = _entry_for(stored, into) if single else None
        targets = dict.fromkeys(entries, into) if entries else state
        skipped = restore(stored, targets, entries=entries, strict=strict, verify_first=True)
        return list(map(str, skipped))

    return read_newest(storage, load_into)


def _nested(stored: Stored) -> dict[str, Any]:
    objects = stored.manifest.objects
    stored.check_files()
    with plain_mode():
        decoder = TorchDecoder(stored, [entry.tree for entry in objects.values()])
        state = {name: decoder.decode(entry.tree) for name, entry in objects.items()}
    for name, entry in objects.items():
        if entry.kind == "optimizer" and isinstance(state[name], dict):
            state[name].pop(optimizers.FORMS, None)
    return state


def _entry_for(stored: Stored, live: object) -> dict[str, ObjectEntry]:
    """The one entry that a lone object can mean."""
    objects, kind = stored.manifest.objects, kind_of(live)
    candidates = {name: entry for name, entry in objects.items() if entry.kind == kind}
    if not candidates:  # Perhaps a state dict was saved: under a name, or as the whole.
        candidates = {
            name: entry
            for name, entry in objects.items()
            if entry.kind == "value" and entry.type in ("dict", "OrderedDict")
        }
    if not candidates:
        whole = {name: entry.tree for name, entry in objects.items()}
        return {type(live).__name__: ObjectEntry("value", "dict", whole)}
    if len(candidates) > 1:
        plans = {name: make_plans(stored, {name: live}, objects)[name] for name in candidates}
        fits = {name: objects[name] for name, plan in plans.items() if not plan.differences}
        candidates = fits or candidates
    if len(candidates) > 1:
        first = next(iter(candidates))
        raise ArgumentError(
            f"into could mean any of {', '.join(candidates)} in {stored.where}. "
            f"Say which, as in into={{{first!r}: ...}}"
        )
    return candidates
