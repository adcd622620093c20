"""Modules whose parameters FSDP1 or stage 3 of DeepSpeed has partitioned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from keepstep.errors import ArgumentTypeError
from keepstep.torch.private import named_modules
from keepstep.torch.stacks import wrappers
from keepstep.torch.stacks.parts import Part
from keepstep.torch.stacks.private import fsdp, zero

_views: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()
"""The attributes of each module that FSDP1 replaces in each pass."""


def fsdp_wrappers(module: object) -> list[Any]:
    """Return the FSDP1 wrappers in a module that have a flat parameter."""
    kinds = fsdp.wrapper_classes()
    if not (kinds and isinstance(module, Module) and torch.distributed.is_initialized()):
        return []
    inside = dict.fromkeys(each for _, each in named_modules(module) if isinstance(each, kinds))
    return [each for each in inside if fsdp.handle_of(each) is not None]


def handles(module: object) -> list[Any]:
    return list(map(fsdp.handle_of, fsdp_wrappers(module)))


def is_partitioned(module: object) -> bool:
    if not isinstance(module, Module):
        return False
    is_of_stage_3 = zero.is_imported() and any(map(zero.is_partitioned, module.parameters()))
    return is_of_stage_3 or bool(fsdp_wrappers(module))


def adopt(module: Module, what: str) -> None:
    """Take note of the FSDP1 wrappers in a module, and raise if it cannot be saved."""
    if not (fsdp.wrapper_classes() and torch.distributed.is_initialized()):
        return
    covered: set[int] = set()
    for wrapper in fsdp_wrappers(module):
        if reason := fsdp.why_unsupported(handle := fsdp.handle_of(wrapper)):
            raise ArgumentTypeError(
                f"{what} is a FullyShardedDataParallel that {reason}, which keepstep does not "
                "support. Shard it with fully_shard instead"
            )
        wrappers.remember(wrapper)
        covered.add(id(handle.flat_param))
        for each in fsdp.flattened(handle):
            covered.add(id(each.original))
            for owner, name in each.places:
                _views.setdefault(owner, set()).add(name)
    if any(fsdp.is_flattened(each) and id(each) not in covered for each in module.parameters()):
        raise ArgumentTypeError(
            f"{what} is inside a FullyShardedDataParallel, which has its parameters. "
            "Give the wrapper"
        )


def has_views(module: Module) -> bool:
    return bool(_views) and module in _views


def libraries_attributes(module: Module) -> set[str]:
    """Return the attributes that a library changes in a module, and that are no state."""
    own = _views[module] if has_views(module) else set()
    return own | zero.OF_MODULES if zero.is_imported() else own


def reshard(objects: Iterable[Any]) -> None:
    for module in objects:
        for handle in handles(module):
            fsdp.reshard(handle)


def state_dict(module: Module) -> dict[str, Any]:
    """Return a module's state dict. Of a partitioned one, nothing is gathered: it has ``Part``s."""
    if not is_partitioned(module):
        return module.state_dict()
    return {key: value for key, value, _ in entries(module)}


def entries(root: Module) -> Iterator[tuple[str, Any, Module]]:
    """Yield each key of a partitioned module's state dict, its value, and that value's module."""
    parts: dict[int, dict[str, Part]] = {}
    for handle in handles(root):
        shard, flat = fsdp.shard_of(handle), handle.flat_param
        for each in fsdp.flattened(handle):
            is_trained = (flat if each.original is None else each.original).requires_grad
            part = each.span.part_of(shard, each.identity, is_trained)
            for owner, name in each.places:
                parts.setdefault(id(owner), {})[name] = part
    for path, module in named_modules(root):
        prefix = "".join(f"{name}." for name in path.split(".") if name not in ("", *fsdp.WRAPPED))
        own = parts.get(id(module), {})
        rest = {name: x for name, x in fsdp.own_state(module, "").items() if name not in own}
        rest.pop(fsdp.FLAT, None)
        for name, value in (own | rest).items():
            if zero.is_partitioned(value):
                value = zero.part_of(value)
            yield prefix + name, value.detach() if torch.is_tensor(value) else value, module
