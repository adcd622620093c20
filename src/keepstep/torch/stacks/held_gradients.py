"""The gradients that a library holds in the middle of an accumulation, outside any ``grad``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from keepstep.torch.copy.host import plain_mode
from keepstep.torch.private import named_modules
from keepstep.torch.stacks import layouts, modules
from keepstep.torch.stacks.private import fsdp, zero


def export(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return this rank's gradients by the name of their object. They are not copied."""
    found: dict[str, dict[Any, Any]] = {}
    for name, value in state.items():
        if (engine := layouts.engine_of(value)) is not None:
            found[name] = zero.gradients(engine.optimizer)
        elif isinstance(value, Module):
            whole = [
                *map(fsdp.unreduced_gradient, modules.handles(value)),
                *map(fsdp.fsdp2_gradient, _records(value)),
            ]
            found[name] = {n: x for n, x in enumerate(whole) if type(x) is torch.Tensor}
    return {name: gradients for name, gradients in found.items() if gradients}


def restore(state: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Set the gradients to what ``export`` returned. Any others are dropped."""
    with plain_mode():
        for name, value in state.items():
            gradients = saved.get(name, {})
            if (engine := layouts.engine_of(value)) is not None:
                zero.set_gradients(engine.optimizer, gradients)
            elif isinstance(value, Module):
                handles = modules.handles(value)
                for number, handle in enumerate(handles):
                    if number in gradients or fsdp.unreduced_gradient(handle) is not None:
                        fsdp.set_unreduced_gradient(handle, gradients.get(number))
                for number, record in enumerate(_records(value), len(handles)):
                    fsdp.set_fsdp2_gradient(record, gradients.get(number))


def _records(root: Module) -> list[Any]:
    if not (fsdp.wrapper_classes() and torch.distributed.is_initialized()):
        return []
    found = (each for _, module in named_modules(root) for each in fsdp.fsdp2_parameters(module))
    return list({id(each): each for each in found}.values())
