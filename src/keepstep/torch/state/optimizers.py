"""Saving and loading optimizer state, keyed by the parameters' names and not by their order."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from keepstep.format.encode import Node, Ready, are_names
from keepstep.format.trees import FORMS as FORMS
from keepstep.format.trees import Form
from keepstep.interop.mismatch import Difference, compare
from keepstep.torch import private
from keepstep.torch.copy import devices
from keepstep.torch.copy.host import plain_mode
from keepstep.torch.stacks import modules
from keepstep.torch.stacks.parts import Part
from keepstep.torch.state.in_place import can_overwrite, refill
from keepstep.torch.state.tensors import identity, is_dense, short_name

SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
"""The keys that torch's schedulers add to a parameter group."""


def is_standard(value: object) -> bool:
    """Return whether ``value`` is an optimizer with torch's own layout of state."""
    return isinstance(value, Optimizer) and type(value).state_dict is Optimizer.state_dict


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def parameters_by_name(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return every parameter and bare tensor in ``state``. A shared one has several names."""
    found: dict[str, torch.Tensor] = {}
    for name, value in sorted(state.items(), key=lambda item: item[0]):
        if isinstance(value, torch.nn.Module):
            found.update(private.named_parameters(value, name))
        elif isinstance(value, torch.Tensor):
            found[name] = value
    return found


def identities_by_name(state: Mapping[str, Any]) -> dict[str, Hashable]:
    """Return what tells each parameter from the others, even if it was flattened with them."""
    flattened = {
        f"{name}.{key}": value.parameter
        for name, module in sorted(state.items(), key=lambda item: item[0])
        if modules.is_partitioned(module)
        for key, value in modules.state_dict(module).items()
        if isinstance(value, Part)
    }
    return flattened | {name: id(each) for name, each in parameters_by_name(state).items()}


def first_names(parameters: Mapping[str, torch.Tensor]) -> dict[int, str]:
    """Map the ``id`` of each parameter to the first of its names."""
    return dict(zip(map(id, list(parameters.values())[::-1]), list(parameters)[::-1], strict=True))


def export(
    optimizer: Optimizer, packed: Mapping[str, Any], names: Mapping[int, str]
) -> dict[str, Any]:
    """Return the state dict ``packed`` with names for indices. ``load_state_dict`` accepts that."""
    members: dict[Any, torch.Tensor] = {}
    for group, live in zip(packed["param_groups"], optimizer.param_groups, strict=True):
        members.update(zip(group["params"], live["params"], strict=True))
    renamed = {index: names.get(id(each), f"#{index}") for index, each in members.items()}
    forms = dict(zip(renamed.values(), _forms_as_trees(members.values()), strict=True))
    as_it_is = Ready if are_names(forms) else lambda tree: tree
    return {
        **packed,
        "state": {renamed.get(key, key): value for key, value in packed["state"].items()},
        "param_groups": [
            {**group, "params": as_it_is([renamed[index] for index in group["params"]])}
            for group in packed["param_groups"]
        ],
        FORMS: as_it_is(forms),
    }


def match(
    owner: str,
    optimizer: Optimizer,
    groups: list[list[str]],
    forms: Mapping[str, Any],
    parameters: Mapping[str, torch.Tensor],
    may_grow: bool = False,
) -> tuple[list[list[str]], list[Difference]]:
    """Return the saved name of each live parameter, group by group, and what does not fit.

    Parameters that no module in the state gives a name are matched by position. If the optimizer
    ``may_grow``, saved groups beyond its own fit, provided that their parameters have names.
    """
    live_groups = [group["params"] for group in optimizer.param_groups]
    added = groups[len(live_groups) :]
    if may_grow and all(name in parameters for names in added for name in names):
        live_groups += [[parameters[name] for name in names] for names in added]
    if len(groups) != len(live_groups):
        counts = f"{len(groups)} parameter groups in the checkpoint, {len(optimizer.param_groups)}"
        return [], [Difference(owner, f"{counts} here")]
    live_names = first_names(parameters)
    order, found = [], []
    for number, (saved, live) in enumerate(zip(groups, live_groups, strict=True)):
        known = {id(parameters[name]): name for name in saved if name in parameters}
        unknown = [name for name in saved if name not in parameters]
        unnamed = [p for p in live if id(p) not in known]
        if len(unknown) == len(unnamed):
            known.update(zip(map(id, unnamed), unknown, strict=True))
        names = [
            known.get(id(p)) or live_names.get(id(p), f"#{number}.{index}")
            for index, p in enumerate(live)
        ]
        there = {name: forms[name] and (forms[name][0], tuple(forms[name][1])) for name in saved}
        found += compare(owner, there, dict(zip(names, map(form, live), strict=True)))
        order.append(names)
    return order, found


def load(
    optimizer: Optimizer,
    saved: dict[str, Any],
    order: list[list[Any]],
    parameters: Mapping[str, torch.Tensor],
) -> None:
    """Load ``saved`` in the ``order`` from ``match``, and keep the live groups and tensors."""
    for names in order[len(optimizer.param_groups) :]:
        named = "param_names" in optimizer.param_groups[0]
        added = [(name, parameters[name]) if named else parameters[name] for name in names]
        optimizer.add_param_group({"params": added})
    saved = {key: value for key, value in saved.items() if key != FORMS}
    groups = zip(saved["param_groups"], order, strict=True)
    # torch pairs "params" with the live parameters by position, and keeps the live "param_names".
    saved["param_groups"] = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": _Members(names)}
        for group, names in groups
    ]
    before, old_state = optimizer.param_groups, dict(optimizer.state)
    optimizer.load_state_dict(saved)
    # Scripts and schedulers hold on to the groups, and captured graphs to a tensor learning rate.
    for old, new in zip(before, optimizer.param_groups, strict=True):
        members = new.pop("params")
        del old["params"]
        refill(old, new)
        old["params"] = members
    optimizer.param_groups = before
    for names, group in zip(order, optimizer.param_groups, strict=True):
        for name, parameter in zip(names, group["params"], strict=True):
            if name in saved["state"]:
                state = optimizer.state[parameter]
                optimizer.state[parameter] = _undo_casts(state, saved["state"][name])
    if old_state:
        _into_live_tensors(optimizer, old_state)
    private.mark_stepped(optimizer)


def _into_live_tensors(optimizer: Optimizer, old_state: Mapping[Any, Any]) -> None:
    """Move the loaded state into the old tensors, ``step`` too: a captured graph uses those."""
    others: list[Any] = [each for p in parameters_of(optimizer) for each in (p, p.grad)]
    taken = {each.data_ptr() for each in filter(is_dense, others)}
    kept: set[int] = set()

    def keep(old: Any, new: Any) -> Any:
        if type(old) is dict and type(new) is dict:
            return {key: keep(old.get(key), part) for key, part in new.items()}
        if type(old) is list and type(new) is list and len(old) == len(new):
            return list(map(keep, old, new))
        if not _can_stand_for(old, new):
            return new
        if old.data_ptr() in taken:  # Several parameters may share one count.
            return old if torch.equal(old, new) and id(old) in kept else new
        taken.add(old.data_ptr())
        kept.add(id(old))
        return old if identity(old) == identity(new) else old.copy_(new)

    with plain_mode():
        for key in old_state.keys() & optimizer.state.keys():
            optimizer.state[key] = keep(old_state[key], optimizer.state[key])


def _can_stand_for(old: Any, new: Any) -> bool:
    return (
        can_overwrite(old, new)
        and (old.stride(), old.requires_grad) == (new.stride(), new.requires_grad)
        and devices.device_of(old) == devices.device_of(new)
    )


class _Members(list[Any]):
    """A list with a fast ``in``. torch searches a group's list for each tensor that it loads."""

    def __init__(self, names: Iterable[Any] = ()) -> None:
        super().__init__(names)
        self._places = {name: place for place, name in enumerate(self)}

    def __contains__(self, name: object) -> bool:
        place = self._places.get(name, len(self))
        # A hook may have changed the list since.
        return (place < len(self) and self[place] == name) or super().__contains__(name)


def _undo_casts(loaded: Any, saved: Any) -> Any:
    """Undo torch's cast to the parameter's dtype, which loses bits and garbles strings."""
    if loaded is saved:
        return loaded
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {k: _undo_casts(v, saved[k]) if k in saved else v for k, v in loaded.items()}
    if type(saved) is list and type(loaded) is list and len(saved) == len(loaded):
        return list(map(_undo_casts, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def _forms_as_trees(parameters: Collection[torch.Tensor]) -> Iterator[Node]:
    """Return each parameter's dtype and shape as a tree. Equal ones share one tree."""
    as_tree = cache(lambda dtype, shape: [short_name(dtype), list(shape)])
    if set(map(type, parameters)) == {torch.nn.Parameter}:
        return starmap(as_tree, map(attrgetter("dtype", "shape"), parameters))
    return (None if is_lazy(each) else as_tree(each.dtype, each.shape) for each in parameters)


def form(parameter: torch.Tensor) -> Form | None:
    if type(parameter) is not torch.nn.Parameter and is_lazy(parameter):
        return None
    return short_name(parameter.dtype), tuple(parameter.shape)
