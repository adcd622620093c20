"""Loading a checkpoint into live objects: compare all, then read all, then load each."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from keepstep.engine.reader import Stored
from keepstep.errors import KeepstepError, MismatchError
from keepstep.format.compare import Difference, mismatch
from keepstep.format.decode import MALFORMED, leaf_names
from keepstep.format.hashing import block_digests
from keepstep.format.manifest import ObjectEntry
from keepstep.torch import fitting, optimizers
from keepstep.torch.memory import bytes_of, is_flat, plain_mode
from keepstep.torch.state import State, kind_of, peek
from keepstep.torch.tensors import TorchDecoder

_LOAD_ORDER = ("module", "tensor", "object", "optimizer", "generator")
"""Optimizers follow schedulers, some of which set the learning rate when they are loaded."""


def restore(
    stored: Stored,
    state: State,
    *,
    entries: Mapping[str, ObjectEntry] | None = None,
    only: Collection[str] | None = None,
    growing: Collection[str] = (),
    strict: bool = True,
    verify_first: bool = False,
    known: Sequence[Difference] = (),
    hints: Iterable[str] = (),
) -> list[Difference]:
    """Load ``state``, or just the objects in ``only``. Returns what was skipped.

    Tensors are read straight into live memory, so damage shows after some are overwritten.
    ``verify_first`` prevents that, for a second pass over the bytes. The optimizers in ``growing``
    are given the parameter groups that the script had added to them.
    """
    entries = stored.manifest.objects if entries is None else entries
    stored.check_files()
    plans = make_plans(stored, state, entries, only, growing)
    found = [*known, *(d for plan in plans.values() for d in plan.differences)]
    for plan in plans.values():
        if plan.trial is not None and not (strict and found) and (refusals := plan.trial()):
            found += refusals
            plan.load = None
    if strict and found:
        raise mismatch(stored.where, found, hints)
    trees = [plan.tree for plan in plans.values() if plan.load is not None]
    if verify_first:
        stored.verify(name for tree in trees for name in leaf_names(tree))
    targets = [target for plan in plans.values() for target in plan.targets]
    with plain_mode():
        decoder = TorchDecoder(stored, trees, _in_place(stored, targets))
        for name in sorted(plans, key=lambda name: _LOAD_ORDER.index(kind_of(state[name]))):
            if (load := plans[name].load) is None:
                continue
            # Only a custom object keeps the very tensors that it is handed.
            decoder.to_device = kind_of(state[name]) == "object"
            value = decoder.decode(plans[name].tree)
            try:
                load(value)
            except Exception as error:
                cause = f"loading {name} from {stored.where} raised {error!r}"
                raise MismatchError(f"{cause}. Other objects may be loaded", [cause]) from error
    return found


def make_plans(
    stored: Stored,
    state: State,
    entries: Mapping[str, ObjectEntry],
    only: Collection[str] | None = None,
    growing: Collection[str] = (),
) -> dict[str, fitting.Plan]:
    parameters = optimizers.parameters_by_name(state)
    plans = {}
    for name in state if only is None else only:
        if name not in entries:
            cause = f"not in the checkpoint, which holds {_listed(entries)}"
            plans[name] = fitting.Plan(None, None, [Difference(name, cause)])
            continue
        try:
            entry, live = entries[name], state[name]
            plans[name] = fitting.plan(stored, name, entry, live, parameters, name in growing)
        except MALFORMED as error:
            if isinstance(error, KeepstepError):
                raise
            cause = f"cannot be compared with the checkpoint ({error!r})"
            plans[name] = fitting.Plan(None, None, [Difference(name, cause)])
    return plans


def changed(stored: Stored, state: State) -> list[str]:
    """The objects that are no longer as ``stored`` has them, judged by content."""
    manifest = stored.manifest
    live = peek(state)

    def same_bytes(name: str) -> bool:
        leaf, entry = (
            live.leaves.by_name[live.leaves.aliases.get(name, name)],
            manifest.tensor(name),
        )
        return (leaf.spec.dtype, leaf.spec.shape) == (entry.dtype, entry.shape) and (
            block_digests(bytes_of(leaf.source)) == entry.chunks[0].hashes
        )

    return [
        name
        for name, entry in live.objects.items()
        if name in manifest.objects
        if json.dumps(entry.tree, sort_keys=True)
        != json.dumps(manifest.objects[name].tree, sort_keys=True)
        or not all(map(same_bytes, leaf_names(entry.tree)))
    ]


def _in_place(stored: Stored, targets: list[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The targets that can be read into directly: no two reads may touch the same byte."""
    chosen: dict[str, torch.Tensor] = {}
    for leaf, tensor in targets:
        if is_flat(tensor) and tensor.numel() and not tensor.is_inference():
            chosen.setdefault(stored.manifest.stored_name(leaf), tensor)
    reached, last = 0, ""
    for name, tensor in sorted(chosen.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < reached:
            chosen.pop(last, None)
            del chosen[name]
        if tensor.data_ptr() + tensor.nbytes > reached:
            reached, last = tensor.data_ptr() + tensor.nbytes, name
    return chosen


def _listed(names: Collection[str]) -> str:
    return (", ".join(list(names)[:8]) + (", ..." if len(names) > 8 else "")) or "nothing"
