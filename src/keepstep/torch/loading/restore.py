"""Loading a checkpoint into live objects: compare all, then read all, then load each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from keepstep._gc import collector_paused
from keepstep.errors import KeepstepError, MismatchError
from keepstep.format.decode import MALFORMED
from keepstep.format.manifest import ObjectEntry
from keepstep.format.source import Source
from keepstep.interop.mismatch import Config, Difference, listed, mismatch
from keepstep.torch.copy import to_gpu
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.host import is_flat, plain_mode
from keepstep.torch.loading import partitioned
from keepstep.torch.loading.plan import PlanContext, plan_load
from keepstep.torch.loading.planned import Plan
from keepstep.torch.loading.prefixes import with_live_keys
from keepstep.torch.loading.shard_specs import ShardSpecs
from keepstep.torch.state import optimizers, reading
from keepstep.torch.state.objects import State, kind_of, reshard
from keepstep.torch.state.tensors import TorchDecoder

_LOAD_ORDER = ("module", "tensor", "object", "optimizer", "generator")
"""Optimizers follow schedulers, some of which set the learning rate when they are loaded."""


@collector_paused()
def restore(
    stored: Source,
    state: State,
    *,
    entries: Mapping[str, ObjectEntry] | None = None,
    only: Collection[str] | None = None,
    growing: Collection[str] = (),
    strict: bool = True,
    verify_first: bool = False,
    known: Sequence[Difference] = (),
    hints: Iterable[str] = (),
    config: Config = None,
) -> list[Difference]:
    """Load ``state``, or just the objects in ``only``, and return what was skipped.

    Tensors are read straight into live memory, so damage shows after some are overwritten.
    ``verify_first`` prevents that, at the cost of reading them twice. The optimizers in ``growing``
    are given the parameter groups that the script had added to them. ``config`` is the script's,
    and helps to explain a mismatch.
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
        raise mismatch(stored.where, found, hints, stored.manifest.summary.config, config)
    loaded = [name for name, plan in plans.items() if plan.load is not None]
    trees = [plans[name].tree for name in loaded]
    targets = [target for plan in plans.values() for target in plan.targets]
    specs = {leaf: spec for plan in plans.values() for leaf, spec in plan.specs.items()}
    devices = Devices(state.values, stored)
    with plain_mode():
        in_place = _in_place(stored, targets, specs)
        parts = [each for name in loaded for each in plans[name].parts()]
        if verify_first and parts:
            stored.verify({leaf for leaf, _ in parts})
        decoder = TorchDecoder(stored, trees, in_place, specs=specs, verify_first=verify_first)
        reading.fill(stored, [(leaf, part.box, part.held) for leaf, part in parts])
        for name in sorted(plans, key=lambda name: _LOAD_ORDER.index(kind_of(state[name]))):
            if (load := plans[name].load) is None:
                continue
            # Only a custom object keeps the very tensors that it is handed.
            decoder.to_device = devices if kind_of(state[name]) == "object" else None
            value = decoder.decode(plans[name].tree)
            try:
                load(value)
            except Exception as error:
                cause = f"loading {name} from {stored.where} raised {error!r}"
                raise MismatchError(f"{cause}. Other objects may be loaded", [cause]) from error
        partitioned.settle(state[name] for name in loaded)
    return found


def make_plans(
    stored: Source,
    state: State,
    entries: Mapping[str, ObjectEntry],
    only: Collection[str] | None = None,
    growing: Collection[str] = (),
) -> dict[str, Plan]:
    """Plan the loading of each object in ``state``, or in ``only``."""
    reshard(state)
    parameters = optimizers.parameters_by_name(state)
    context = PlanContext(state, parameters, Devices(state.values, stored))
    entries, plans = with_live_keys(entries, state), {}
    for name in state if only is None else only:
        if name not in entries:
            cause = f"not in the checkpoint, which holds {listed(stored.manifest.objects)}"
            plans[name] = Plan(None, None, [Difference(name, cause)])
            continue
        try:
            entry, live = entries[name], state[name]
            plans[name] = plan_load(stored, name, entry, live, context, name in growing)
        except MALFORMED as error:
            if isinstance(error, KeepstepError):
                raise
            cause = f"cannot be compared with the checkpoint ({error!r})"
            plans[name] = Plan(None, None, [Difference(name, cause)])
    return plans


def _in_place(
    stored: Source, targets: list[tuple[str, torch.Tensor]], specs: ShardSpecs
) -> dict[str, torch.Tensor]:
    """Return the targets that can be read into directly: no two reads may touch the same byte."""
    chosen: dict[str, torch.Tensor] = {}
    for leaf, tensor in targets:
        name = stored.manifest.stored_name(leaf)
        fits = name not in specs or tensor.shape == specs[name].box.shape
        fits = fits and (is_flat(tensor) or to_gpu.can_fill(tensor))
        if fits and tensor.numel() and not tensor.is_inference():
            chosen.setdefault(name, tensor)
    reached, last = 0, ""
    for name, tensor in sorted(chosen.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < reached:
            chosen.pop(last, None)
            del chosen[name]
        if tensor.data_ptr() + tensor.nbytes > reached:
            reached, last = tensor.data_ptr() + tensor.nbytes, name
    return chosen
