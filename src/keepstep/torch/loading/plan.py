"""Comparing one live object with its entry in a checkpoint, and planning how to load it."""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.format.decode import MALFORMED, members
from keepstep.format.encode import Node
from keepstep.format.manifest import ObjectEntry
from keepstep.format.source import Source, digests
from keepstep.format.trees import FORMS, Form, form_of, tag_of, with_members
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.interop.mismatch import Difference, compare
from keepstep.interop.roles import ADAPTER, OPTIMIZER, role_of
from keepstep.objects.plain import load_own_state, own_state, without_objects
from keepstep.objects.rng import set_state
from keepstep.torch import private, rng
from keepstep.torch.copy import cuda, devices, to_gpu
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.host import is_freed
from keepstep.torch.dtensor import is_sharded, local
from keepstep.torch.loading import foreign_optimizer, partitioned, shard_specs
from keepstep.torch.loading.planned import Plan, unfit
from keepstep.torch.loading.prefixes import is_of_adapter, with_live_keys_inside
from keepstep.torch.stacks import layouts, modules
from keepstep.torch.state import optimizers
from keepstep.torch.state.in_place import move_back, tensors_in
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import (
    State,
    addresses_in,
    addresses_of,
    content_hash,
    kind_of,
    state_dict_has_effects,
    type_of,
)
from keepstep.torch.state.tensors import identity, is_dense, read_value, short_name

_WRAPPERS = ("Accelerated", "Fabric")
"""How the types begin of the entries that hold a wrapper's plain state dict."""


class PlanContext(NamedTuple):
    """The whole state, as context for the plan of one object."""

    state: State
    parameters: Mapping[str, Any]
    devices: Devices


def plan_load(
    stored: Source,
    name: str,
    entry: ObjectEntry,
    live: Any,
    context: PlanContext,
    may_grow: bool,
) -> Plan:
    """Compare ``live`` with its entry, and return how to load it. The object stays unchanged."""
    kind, parameters = kind_of(live), context.parameters
    if entry.kind == "object" and entry.type.startswith(_WRAPPERS) and entry.type != type_of(live):
        entry = entry._replace(kind="value")
    typed = kind in ("optimizer", "generator") or isinstance(live, LRScheduler)
    if entry.kind != "value" and (entry.kind != kind or (typed and entry.type != type_of(live))):
        return unfit(name, f"a {entry.type} in the checkpoint, a {type_of(live)} here")
    if modules.is_partitioned(live):
        return partitioned.plan_module(stored, name, entry.tree, live)
    if (layout := layouts.layout_of(live)) is not None:
        named = optimizers.identities_by_name(context.state)
        return partitioned.plan_optimizer(stored, name, entry.tree, live, layout, named)
    if kind == "module":
        return _module(stored, name, entry, live)
    if kind == "optimizer":
        return _optimizer(stored, name, entry.tree, live, parameters, may_grow)
    if kind == "tensor":
        return _tensor(stored, name, entry.tree, live)
    if kind == "generator" and entry.kind == kind:
        return Plan(entry.tree, lambda state: set_state(live, state))
    if kind == "generator":
        return _generator(stored, name, entry.tree, live)
    # A scheduler's or an optimizer's loading code takes anything, so a trial would tell nothing.
    saved, differences = members(entry.tree) or {}, []
    if entry.kind == "value" and isinstance(live, LRScheduler):
        cause = foreign_optimizer.other_scheduler(saved, live.state_dict(), type(live))
        differences = [Difference(name, cause)] if cause else []
    elif entry.kind == "value" and isinstance(live, Optimizer) and role_of(entry) == OPTIMIZER:
        _, differences = foreign_optimizer.match_optimizer(stored, name, saved, live, parameters)
    if differences:
        return Plan(None, None, differences)
    return _object(stored, name, entry.tree, live, context)


def _module(stored: Source, name: str, entry: ObjectEntry, module: torch.nn.Module) -> Plan:
    saved = members(entry.tree)
    if saved is None:
        return unfit(name, "the checkpoint holds no state dict under this name")
    live = module.state_dict()
    here = {key: _live_form(value) for key, value in live.items()}
    for prefix, owner in private.named_modules(module):
        if private.resizes_on_load(owner):
            buffers = owner.named_buffers(prefix, recurse=False)
            here.update((key, None) for key, _ in buffers if key in here)
    there = {key: form_of(stored.manifest, node) for key, node in saved.items()}
    for key in saved.keys() & live.keys():
        if here[key] is not None and there[key] is None:
            there[key] = "no tensor", here[key][1]  # type: ignore[index]
    if entry.kind == "value":
        for key in _expected_absent(entry, saved, live, module):
            del here[key]
        if extra := saved.keys() - live.keys():
            for pattern in set(private.outdated_keys(module)):
                there = {
                    k: v for k, v in there.items() if not (k in extra and re.search(pattern, k))
                }
    differences = compare(name, there, here)
    fitting = {k: v for k, v in saved.items() if k in here and here[k] in (None, there[k])}
    owned = addresses_of([*module.parameters(), *module.buffers()])
    targets = [
        (node["leaf"], own)
        for key, node in fitting.items()
        if is_dense(own := local(live[key])) and _is_tensor(node)
        if there[key] == (here[key] or _live_form(live[key])) and own.data_ptr() in owned
    ]
    differences += _broken_ties(stored, name, targets)

    as_arrays = {
        k for k, node in fitting.items() if tag_of(node) == "numpy.array" and is_dense(live[k])
    }

    def load(state: dict[str, Any]) -> None:
        if _is_loaded(module, state, live):
            # As after a copy, autograd must notice that a graph's saved tensors have changed.
            return torch.autograd.graph.increment_version(list(live.values()))
        # A lazy module that never ran has nothing to restore.
        for key in [key for key, value in state.items() if is_lazy(value)]:
            del state[key]
        state.update({k: torch.from_numpy(v) for k, v in state.items() if k in as_arrays})
        module.load_state_dict(state, strict=len(state) == len(live))

    sharded = {key: node for key, node in fitting.items() if is_sharded(live[key])}
    found = shard_specs.like_counterparts(stored.manifest, sharded, live, ())
    return Plan(with_members(entry.tree, fitting), load, differences, targets, specs=found)


def _is_loaded(module: torch.nn.Module, state: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    """Return whether all was read in place, so that ``load_state_dict`` can be skipped.

    That method takes quadratic time in the number of a module's children.
    """

    def is_in_place(value: Any, own: Any) -> bool:
        if value is own:
            return isinstance(own, torch.Tensor)
        return is_dense(value) and is_dense(own) and identity(value) == (identity(own) or ())

    return (
        state.keys() == live.keys()
        and all(is_in_place(value, live[key]) for key, value in state.items())
        and private.only_copies_on_load(module)
    )


def _expected_absent(
    entry: ObjectEntry, saved: Mapping[str, Node], live: Mapping[str, Any], module: torch.nn.Module
) -> list[str]:
    """Return the keys that other programs may leave out.

    They are tied weights, a count that old torch lacked, and an adapter's base model.
    """
    loaded = {identity(live[key]) for key in saved if is_dense(live.get(key))} - {None}
    return [
        key
        for key, value in live.items()
        if key not in saved
        if (is_dense(value) and identity(value) in loaded)
        or key.replace("num_batches_tracked", "running_mean") in saved
        or (entry.type == ADAPTER and not is_of_adapter(key, module))
    ]


def _broken_ties(
    stored: Source, name: str, targets: list[tuple[str, torch.Tensor]]
) -> Iterator[Difference]:
    """Yield a difference for live tensors that are tied, but differ in the checkpoint."""
    if len({tensor.data_ptr() for _, tensor in targets}) == len(targets):
        return
    first: dict[Any, str] = {}
    for leaf, tensor in targets:
        other = first.setdefault(identity(tensor) or leaf, leaf)
        is_apart = stored.manifest.stored_name(other) != stored.manifest.stored_name(leaf)
        if is_apart and digests(stored, leaf) != digests(stored, other):
            yield Difference(name, "tied here, but not in the checkpoint", f"{leaf}, {other}")


def _optimizer(
    stored: Source,
    name: str,
    tree: Node,
    optimizer: Any,
    parameters: Mapping[str, Any],
    may_grow: bool,
) -> Plan:
    saved = members(tree) or {}
    if "param_groups" not in saved:
        return unfit(name, "the checkpoint holds no optimizer state under this name")
    if FORMS in saved:
        groups = [group["params"] for group in read_value(stored, saved["param_groups"])]
        forms = read_value(stored, saved[FORMS])
        order, differences = optimizers.match(name, optimizer, groups, forms, parameters, may_grow)
    else:
        order, differences = foreign_optimizer.match_optimizer(
            stored, name, saved, optimizer, parameters
        )

    def load(state: dict[str, Any]) -> None:
        state = state if FORMS in saved else foreign_optimizer.complete_groups(state, optimizer)
        optimizers.load(optimizer, state, order, parameters)

    if differences:
        return Plan(None, None, differences)
    live = chain(optimizers.parameters_of(optimizer), repeat(None))  # It may be about to grow.
    pairs = zip(chain(*order), live, strict=False)
    owners = {key: parameters.get(key) if p is None else p for key, p in pairs}
    moments = stored.manifest, saved.get("state"), owners
    targets = list(to_gpu.optimizer_targets(*moments, optimizer.state))
    return Plan(tree, load, targets=targets, specs=shard_specs.like_parameters(*moments))


def _generator(stored: Source, name: str, tree: Node, live: Any) -> Plan:
    """Plan for a random state of unknown type. The only test of a fit is to set it."""
    before = rng.get_state(live)
    try:
        set_state(live, read_value(stored, tree))
    except (*MALFORMED, RuntimeError):
        return unfit(name, f"the checkpoint holds no state of a {type_of(live)} under this name")
    finally:
        set_state(live, before)
    return Plan(tree, lambda state: set_state(live, state))


def _tensor(stored: Source, name: str, tree: Node, live: Any) -> Plan:
    there, here = form_of(stored.manifest, tree), _live_form(live)
    if there is None:
        return unfit(name, "the checkpoint holds no tensor under this name")
    if differences := compare(name, {name: there}, {name: here}):
        return Plan(None, None, differences)

    def load(value: Any) -> None:
        if isinstance(live, np.ndarray):
            live[...] = value
        else:
            live.copy_(torch.as_tensor(value))

    in_place = is_dense(held := local(live)) and _is_tensor(tree)
    targets = [(tree["leaf"], held.detach())] if in_place else []
    found = shard_specs.like_counterparts(stored.manifest, tree, live, ())
    return Plan(tree, load, targets=targets, specs=found)


def _object(stored: Source, name: str, tree: Node, live: Any, context: PlanContext) -> Plan:
    """Plan for a custom object.

    Its tensors may rightly change shape, as a replay buffer's do. So a difference is no error until
    a trial load fails.
    """
    if state_dict_has_effects(live):
        return Plan(tree, live.load_state_dict)
    whole = live.state_dict()
    current = without_objects(whole, live, KINDS)

    def load_state(state: Any) -> None:
        load_own_state(live, state, KINDS, whole)

    tree = with_live_keys_inside(tree, current)
    found = shard_specs.like_counterparts(
        stored.manifest, tree, current, context.parameters.values()
    )

    # A graph writes to the memory that it was captured with, whatever the object does on loading.
    held = tensors_in(current)
    captured = held if held and cuda.has_graphs() else {}

    def load(state: Any) -> None:
        load_state(_on_devices_of(current, state))
        if captured:
            now = tensors_in(live.state_dict())
            move_back(now, captured, lambda: addresses_in(context.state))

    def trial() -> list[Difference]:
        state = read_value(stored, tree, to_device=context.devices, specs=found)
        backup = copy.deepcopy(current)
        try:
            load_state(_on_devices_of(current, state))
            if is_alien and content_hash(own_state(live, KINDS)) == content_hash(backup):
                return [Difference(name, "its load_state_dict takes nothing from this entry")]
        except Exception as error:
            return [Difference(name, f"its load_state_dict raised {error!r}"[:300])]
        finally:
            with suppress(Exception):
                load_state(backup)
        return []

    is_alike = _looks_alike(stored, tree, current)
    # Loading code that has a default for each key accepts any other program's dict.
    is_foreign = isinstance(getattr(stored, "source", stored), ForeignCheckpoint)
    is_alien = is_foreign and _shares_no_key(tree, current)
    return Plan(tree, load, trial=None if is_alike else trial, specs=found)


def _shares_no_key(tree: Node, live: Any) -> bool:
    saved = members(tree)
    return bool(saved and isinstance(live, Mapping) and live and live.keys().isdisjoint(saved))


def _looks_alike(stored: Source, tree: Node, live: Any) -> bool:
    if isinstance(live, torch.Tensor):
        return form_of(stored.manifest, tree) == _live_form(live)
    if isinstance(live, Mapping) and (saved := members(tree)) is not None:
        if saved.keys() != live.keys():
            return False
        return all(_looks_alike(stored, saved[key], live[key]) for key in saved)
    if isinstance(live, list) and live and isinstance(live[0], torch.Tensor):
        if not isinstance(tree, list) or len(tree) != len(live):
            return False
        return all(_looks_alike(stored, *pair) for pair in zip(tree, live, strict=True))
    return True


def _on_devices_of(live: Any, saved: Any) -> Any:
    """Return ``saved``, with each tensor on the device of the live tensor that it replaces."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return devices.moved(saved, devices.device_of(live))
    if isinstance(live, Mapping) and type(saved) in (dict, OrderedDict):
        for key in saved.keys() & live.keys():
            saved[key] = _on_devices_of(live[key], saved[key])
    elif isinstance(live, list) and isinstance(saved, list):
        saved[: len(live)] = map(_on_devices_of, live, saved)
    return saved


def _is_tensor(node: Node) -> bool:
    return tag_of(node) == "tensor"


def _live_form(value: Any) -> Form | None:
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape
    if not isinstance(value, torch.Tensor) or is_lazy(value):
        return None
    layout = "" if value.layout == torch.strided else f"{short_name(value.layout)} "
    layout = "freed " if is_dense(value) and is_freed(value) else layout
    return layout + short_name(value.dtype), tuple(value.shape)
