"""Optimizers whose state is partitioned: DeepSpeed's, FSDP1's and ``ZeroRedundancyOptimizer``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from keepstep.errors import ArgumentTypeError
from keepstep.torch.stacks import deepspeed, wrappers
from keepstep.torch.stacks.imported import classes
from keepstep.torch.stacks.parts import Layout, Member
from keepstep.torch.stacks.private import fsdp, zero


def is_zero_redundancy(value: object) -> bool:
    return isinstance(value, classes("ZeroRedundancyOptimizer", "torch.distributed.optim"))


def engine_of(optimizer: object) -> Any:
    """Return the DeepSpeed engine that has partitioned an optimizer, or None."""
    engines = wrappers.seen(deepspeed.is_engine) if zero.is_imported() else []
    ours = (x for x in engines if deepspeed.partitions(x) and x.optimizer.optimizer is optimizer)
    return next(ours, None)


def is_partitioned(value: object) -> bool:
    if not isinstance(value, Optimizer):
        return False
    return is_zero_redundancy(value) or engine_of(value) is not None or _is_of_fsdp(value)


def layout_of(value: Any) -> Layout | None:
    """Return how an optimizer is partitioned. None for any other object."""
    if not is_partitioned(value):
        return None
    if (engine := engine_of(value)) is not None:
        return Layout(value, zero.groups_of(engine.optimizer))
    if not is_zero_redundancy(value):
        return _of_fsdp(value)
    own = {id(each) for each in _parameters(value.optim)}
    groups = [[_whole(p, id(p) in own) for p in group["params"]] for group in value.param_groups]
    return Layout(value.optim, groups, has_gaps=True)


def check(value: Any, what: str) -> None:
    """Raise if ``value`` is a partitioned optimizer that cannot be saved."""
    if is_zero_redundancy(value) and not isinstance(getattr(value, "optim", None), Optimizer):
        raise ArgumentTypeError(
            f"{what} is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which keepstep does "
            "not support. Leave that argument out"
        )
    if isinstance(value, Optimizer) and _is_of_fsdp(value):
        members = _flat_members()
        if any(fsdp.is_flattened(each) and id(each) not in members for each in _parameters(value)):
            raise ArgumentTypeError(
                f"{what} trains a FullyShardedDataParallel that is not given with it. Add that too"
            )


def _parameters(optimizer: Optimizer) -> Iterable[torch.Tensor]:
    return (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])


def _is_of_fsdp(optimizer: Optimizer) -> bool:
    may_be = fsdp.wrapper_classes() and torch.distributed.is_initialized()
    return bool(may_be) and any(map(fsdp.is_flattened, _parameters(optimizer)))


def _whole(parameter: torch.Tensor, is_here: bool) -> Member:
    return Member(id(parameter), parameter.dtype, tuple(parameter.shape), parameter, is_here)


def _of_fsdp(optimizer: Optimizer) -> Layout:
    members = _flat_members()
    groups = [
        [member for p in group["params"] for member in members.get(id(p), [_whole(p, True)])]
        for group in optimizer.param_groups
    ]
    # Each of the script's own parameters has state only on the ranks that hold some of it.
    are_original = not any(map(fsdp.is_flat, _parameters(optimizer)))
    return Layout(optimizer, groups, is_in_order=are_original, has_gaps=are_original)


def _flat_members() -> dict[int, list[Member]]:
    """Return the members for each tensor that FSDP1 gives to an optimizer, by its ``id``."""
    members: dict[int, list[Member]] = {}
    for wrapper in wrappers.seen(lambda each: isinstance(each, fsdp.wrapper_classes())):
        handle = fsdp.handle_of(wrapper)
        dtype = fsdp.shard_of(handle).dtype
        for each in fsdp.flattened(handle):
            stepped, is_here, span = handle.flat_param, True, each.span
            if each.original is not None:
                stepped, is_here, span = each.original, span.length > 0, span._replace(at=0)
            member = Member(each.identity, dtype, span.shape, stepped, is_here, span)
            members.setdefault(id(stepped), []).append(member)
    return members
