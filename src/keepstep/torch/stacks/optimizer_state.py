"""The state dict of a partitioned optimizer, laid out as that of a plain one on the whole model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import distributed
from torch.optim import Optimizer

from keepstep.errors import UnstorableError
from keepstep.format.trees import FORMS
from keepstep.torch.stacks.layouts import layout_of
from keepstep.torch.stacks.parts import Layout, Member, Part

MASTERS = "master_weights"
"""The key that keepstep adds for the copies of the weights that the optimizer steps."""


class Scalar(NamedTuple):
    """A tensor with no axes in a parameter's state, such as its count of steps."""

    dtype: torch.dtype
    value: Any


class Array(NamedTuple):
    """Any other tensor in a parameter's state, with the shape that it has in full."""

    dtype: torch.dtype
    shape: tuple[int, ...]


Outline = dict[int, dict[str, Any]]
"""The state of each member, by its number, with each tensor as a ``Scalar`` or an ``Array``."""

_elsewhere: WeakKeyDictionary[Optimizer, Outline] = WeakKeyDictionary()
"""The state of all ranks, as of the last save or restore."""


def share_outlines(objects: Iterable[Any]) -> None:
    """Tell each rank which state the others have, but none of its data. This is a collective.

    Each rank must describe the whole state dict, as a checkpoint shows that of rank 0.
    """
    for optimizer in objects:
        if (layout := layout_of(optimizer)) is not None and layout.has_gaps:
            outlines: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(outlines, _outline(layout))
            note_outline(optimizer, {n: each for found in outlines for n, each in found.items()})


def note_outline(optimizer: Optimizer, outline: Outline) -> None:
    _elsewhere[optimizer] = outline


def names_in(layout: Layout, names: Mapping[Hashable, str]) -> list[list[str]]:
    """Return each group's names. A parameter that has none in ``names`` gets its number."""
    numbers = iter(range(len(layout.members)))
    return [
        [names.get(each.parameter, f"#{n}") for each, n in zip(group, numbers, strict=False)]
        for group in layout.groups
    ]


def state_dict(
    what: str, optimizer: Optimizer, layout: Layout, names: Mapping[Hashable, str]
) -> dict[str, Any]:
    """Return the state by the parameters' names, with a ``Part`` for each partitioned tensor."""
    groups = names_in(layout, names)
    named = dict(zip((name for group in groups for name in group), layout.members, strict=True))
    own, others = _outline(layout), _elsewhere.get(optimizer, {})
    state = {}
    for number, (name, member) in enumerate(named.items()):
        if outline := (own if member.is_here else others).get(number):
            kept = layout.state[member.stepped] if member.is_here else {}
            state[name] = {
                slot: _value(what, name, member, each, kept.get(slot))
                for slot, each in outline.items()
            }
    settings = zip(optimizer.param_groups, groups, strict=True)
    packed = {
        "state": state,
        "param_groups": [{**_settings(group), "params": members} for group, members in settings],
        FORMS: {name: [dtype_name(x.dtype), list(x.shape)] for name, x in named.items()},
    }
    masters = {name: master_of(member) for name, member in named.items()}
    return packed | {MASTERS: masters} if any(masters.values()) else packed


def master_of(member: Member) -> Part | None:
    if member.span is None or member.weight is None:
        return None
    return member.span.part_of(member.stepped, is_trained=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _outline(layout: Layout) -> Outline:
    scalars: dict[int, Scalar] = {}  # Members share theirs, and reading one waits for its device.

    def described(member: Member, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.dim() and (member.span is None or member.stepped.dim()):
            if id(value) not in scalars:
                scalars[id(value)] = Scalar(value.dtype, value.item())
            return scalars[id(value)]
        return Array(value.dtype, member.shape if member.span else tuple(value.shape))

    return {
        number: {slot: described(member, value) for slot, value in kept.items()}
        for number, member in enumerate(layout.members)
        if member.is_here and (kept := layout.state.get(member.stepped))
    }


def _value(what: str, name: str, member: Member, outline: Any, own: Any) -> Any:
    if isinstance(outline, Scalar):  # A tensor each, as a plain optimizer adds to each in place.
        return torch.tensor(outline.value, dtype=outline.dtype, device="cpu")
    if outline is None or isinstance(outline, int | float | str):
        return outline
    if isinstance(outline, Array):
        if own is None:
            own = torch.empty(0, dtype=outline.dtype, device=member.stepped.device)
        if member.span is None:
            return Part(own.detach(), outline.shape, 0, f"whole {what} {name}")
        if not member.is_here or own.shape == member.stepped.shape:
            return member.span.part_of(own.view(-1))
    raise UnstorableError(
        f"{what} has state for {name} that is neither a number nor one value for each element, "
        "and so cannot be stored in parts. Use an optimizer such as AdamW or SGD"
    )
