"""Planning the load of a partitioned module or optimizer, each rank reading only its own parts.

The live objects decide which parts those are. So the checkpoint may be from any number of ranks,
from another kind of sharding, or from one process.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from keepstep.format.decode import members
from keepstep.format.encode import Node
from keepstep.format.source import Source
from keepstep.format.trees import FORMS, Form, children, form_of, mapping_of, tag_of
from keepstep.interop.mismatch import Difference, compare
from keepstep.torch.loading import foreign_optimizer
from keepstep.torch.loading.planned import Plan, Reads, unfit
from keepstep.torch.stacks import deepspeed, layouts, modules, optimizer_state
from keepstep.torch.stacks.optimizer_state import MASTERS, Array, Scalar, master_of
from keepstep.torch.stacks.parts import Layout, Member, Part
from keepstep.torch.stacks.private import zero
from keepstep.torch.state.in_place import can_overwrite, refill
from keepstep.torch.state.tensors import read_value, short_name

_MEMBERS: tuple[str, ...] = ("params", "param_names")
_COUNTS = ("step", "mu_product", "eta", "mu")
"""The slots that hold one number for a parameter, even if that too has only one element."""


def plan_module(stored: Source, name: str, tree: Node, module: Module) -> Plan:
    saved = members(tree)
    if saved is None:
        return unfit(name, "the checkpoint holds no state dict under this name")
    live = {key: (value, owner) for key, value, owner in modules.entries(module)}
    parts = {key: value for key, (value, _) in live.items() if isinstance(value, Part)}
    there = {key: form_of(stored.manifest, node) for key, node in saved.items()}
    here = {key: _form(value, there.get(key)) for key, (value, _) in live.items()}
    loaded = {parts[key].parameter for key in parts.keys() & saved.keys()}
    for key in parts.keys() - saved.keys():
        if parts[key].parameter in loaded:  # Other programs store a tied weight once.
            del here[key]
    fitting = [key for key in saved if key in here and here[key] == there[key]]
    reads = {parts[k].parameter: (saved[k]["leaf"], parts[k]) for k in fitting if k in parts}

    def load(state: dict[str, Any]) -> None:
        for key, value in state.items():
            own, owner = live[key]
            if key.endswith("_extra_state"):
                owner.set_extra_state(value)
            else:
                own.copy_(value)

    rest = {key: saved[key] for key in fitting if key not in parts}
    return Plan(rest, load, compare(name, there, here), parts=lambda: list(reads.values()))


def _form(value: Any, saved: Form | None) -> Form | None:
    if isinstance(value, Part):
        return short_name(value.held.dtype), value.shape
    if not isinstance(value, torch.Tensor):
        return None
    # FSDP1 casts the buffers to its own type in the first forward pass.
    is_cast = saved is not None and "float" in saved[0] and value.is_floating_point()
    return saved[0] if saved and is_cast else short_name(value.dtype), tuple(value.shape)


def plan_optimizer(
    stored: Source,
    name: str,
    tree: Node,
    optimizer: Optimizer,
    layout: Layout,
    parameters: Mapping[str, Hashable],
) -> Plan:
    """``parameters`` has what ``Member.parameter`` is for each name in the state."""
    saved = members(tree) or {}
    if "param_groups" not in saved:
        return unfit(name, "the checkpoint holds no optimizer state under this name")
    groups = read_value(stored, saved["param_groups"])
    states = {key: mapping_of(n) or {} for key, n in (children(saved["state"]) or {}).items()}
    forms = read_value(stored, saved[FORMS]) if FORMS in saved else None
    if len(groups) != len(layout.groups):
        counts = f"{len(groups)} parameter groups in the checkpoint, {len(layout.groups)} here"
        return unfit(name, counts)
    if forms is None and (cause := _why_not_foreign(groups, states.values(), layout)):
        return unfit(name, cause)
    keys, differences = _match(name, layout, [each["params"] for each in groups], forms, parameters)
    if differences:
        return Plan(None, None, differences)
    loader = _StateLoader(stored, optimizer, layout, [states.get(key, {}) for key in keys])
    if cause := loader.why_unfit():
        return unfit(name, cause)
    # Renaming a parameter leaves the keys of the master weights as they were, but not their order.
    in_order = (key for group in groups for key in group["params"])
    masters = dict(zip(in_order, (mapping_of(saved.get(MASTERS)) or {}).values(), strict=False))
    pairs = [(masters.get(key), member) for key, member in zip(keys, layout.members, strict=True)]

    def parts() -> Reads:
        found = ((node, master_of(member)) for node, member in pairs if node)
        return loader.reads() + [(node["leaf"], part) for node, part in found if part]

    def load(_: object) -> None:
        for live, group in zip(optimizer.param_groups, groups, strict=True):
            own = {key: live.pop(key) for key in _MEMBERS if key in live}
            given = {key: x for key, x in group.items() if key not in _MEMBERS}
            refill(live, given if forms is not None else live | given)
            live.update(own)
        loader.finish()
        _follow_weights(member for node, member in pairs if not node)

    return Plan(None, load, parts=parts)


def settle(loaded: Iterable[Any]) -> None:
    """Have DeepSpeed's engines take up the weights that were just ``loaded``.

    An update writes the master weights over the weights, so those that were not loaded must follow.
    """
    loaded = list(loaded)
    for engine in deepspeed.around(each for each in loaded if isinstance(each, Module)):
        zero.release(engine)
        if deepspeed.partitions(engine) and all(layouts.engine_of(x) is not engine for x in loaded):
            _follow_weights(each for group in zero.groups_of(engine.optimizer) for each in group)


def _follow_weights(trained: Iterable[Member]) -> None:
    for member in trained:
        if member.weight is not None and (part := master_of(member)) is not None:
            master, weight = part.held, member.weight.to(part.held.device)
            # Where a weight is unchanged, its master has more digits of it.
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))


def _why_not_foreign(groups: Any, states: Any, layout: Layout) -> str | None:
    if not layout.is_in_order:
        return "its parameters are numbered in the checkpoint, and FSDP has reordered them here"
    return foreign_optimizer.other_kind(groups, states, layout.inner)


def _match(
    name: str,
    layout: Layout,
    groups: list[list[Any]],
    forms: Mapping[str, Any] | None,
    parameters: Mapping[str, Hashable],
) -> tuple[list[Any], list[Difference]]:
    """Return the saved key of each member, and what does not fit."""
    first = {parameter: key for key, parameter in reversed(list(parameters.items()))}
    keys, found = [], []
    own_names = optimizer_state.names_in(layout, first)
    for saved, live, own in zip(groups, layout.groups, own_names, strict=True):
        known = {parameters[key]: key for key in saved if key in parameters}
        unknown = [key for key in saved if key not in parameters]
        unnamed = [each.parameter for each in live if each.parameter not in known]
        if layout.is_in_order and len(unknown) == len(unnamed):
            known.update(zip(unnamed, unknown, strict=True))
        matched = [known.get(each.parameter, key) for each, key in zip(live, own, strict=True)]
        there = {str(k): forms and forms[k] and (forms[k][0], tuple(forms[k][1])) for k in saved}
        here = {str(k): (short_name(x.dtype), x.shape) for k, x in zip(matched, live, strict=True)}
        found += compare(name, there, here)  # type: ignore[arg-type]
        keys += matched
    return keys, found


class _StateLoader:
    """Builds this rank's optimizer state from the saved ``slots`` of each member."""

    def __init__(
        self, stored: Source, optimizer: Optimizer, layout: Layout, slots: list[dict[str, Node]]
    ) -> None:
        self._optimizer, self._layout, self._nodes = optimizer, layout, slots
        self._members = layout.members
        arrays = [
            {
                slot: Array(getattr(torch, form[0]), form[1])
                for slot, node in nodes.items()
                if tag_of(node) == "tensor" and (form := form_of(stored.manifest, node))
                if form[1] or (member.span and not member.shape and slot not in _COUNTS)
            }
            for member, nodes in zip(self._members, slots, strict=True)
        ]
        small = [
            {slot: node for slot, node in nodes.items() if slot not in large}
            for nodes, large in zip(slots, arrays, strict=True)
        ]
        self._outlines = [
            {slot: large[slot] if slot in large else _outlined(values[slot]) for slot in nodes}
            for nodes, large, values in zip(slots, arrays, read_value(stored, small), strict=True)
        ]
        self._state: dict[torch.Tensor, dict[str, Any]] = {}

    def why_unfit(self) -> str | None:
        counts: dict[int, dict[str, Any]] = {}
        for member, outline in zip(self._members, self._outlines, strict=True):
            shapes = {each.shape for each in outline.values() if isinstance(each, Array)}
            if member.span and shapes - {member.shape}:
                return (
                    f"a parameter of shape {list(member.shape)} has state of another shape in the "
                    "checkpoint, which cannot be partitioned with it"
                )
            own = {slot: each for slot, each in outline.items() if not isinstance(each, Array)}
            if own and counts.setdefault(id(member.stepped), own) != own:
                return "parameters that are flattened together here have taken different steps"
        return None

    def reads(self) -> Reads:
        """Make the state, in the live tensors where they fit, and return what to read into it."""
        reads: Reads = []
        groups = zip(self._optimizer.param_groups, self._layout.groups, strict=True)
        settings = (group for group, inside in groups for _ in inside)
        every = zip(self._members, self._outlines, self._nodes, settings, strict=True)
        for member, outline, nodes, group in every:
            if not (member.is_here and outline):
                continue
            state = self._state.setdefault(member.stepped, {})
            for slot, each in outline.items():
                if slot not in state:
                    state[slot] = self._made(member, slot, each, group)
                if isinstance(each, Array):
                    held = state[slot]
                    span = member.span
                    part = span.part_of(held.view(-1)) if span else Part(held, each.shape, 0, "")
                    reads.append((nodes[slot]["leaf"], part))
        return reads

    def finish(self) -> None:
        live = self._layout.state
        for member in self._members:
            if member.is_here and member.stepped not in self._state:
                live.pop(member.stepped, None)
        for member, outline in zip(self._members, self._outlines, strict=True):
            for slot, value in self._state.get(member.stepped, {}).items():
                if member.span and slot not in outline and torch.is_tensor(value) and value.dim():
                    member.span.part_of(value).held.zero_()
        for stepped, state in self._state.items():
            live[stepped] = state
        optimizer_state.note_outline(self._optimizer, dict(enumerate(self._outlines)))

    def _made(self, member: Member, slot: str, outline: Any, group: Mapping[str, Any]) -> Any:
        stepped = member.stepped
        if isinstance(outline, Scalar):
            is_on_device = slot not in _COUNTS or group.get("fused") or group.get("capturable")
            device = stepped.device if is_on_device else "cpu"
            return torch.tensor(outline.value, dtype=outline.dtype, device=device)
        if not isinstance(outline, Array):
            return outline
        shape = stepped.shape if member.span else outline.shape
        old = self._layout.state.get(stepped, {}).get(slot)
        if can_overwrite(old, old) and (old.shape, old.dtype) == (shape, outline.dtype):
            return old
        if shape == stepped.shape:
            return torch.zeros_like(stepped, dtype=outline.dtype)
        return torch.zeros(shape, dtype=outline.dtype, device=stepped.device)


def _outlined(value: Any) -> Any:
    return Scalar(value.dtype, value.item()) if isinstance(value, torch.Tensor) else value
