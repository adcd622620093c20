"""Saving and restoring the gradients of parameters that no optimizer has.

A script may apply them by hand, or let them pile up and count them in ``clip_grad_norm_``. No
update tells when they have been used, so all that exist are saved.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from keepstep.torch.copy.host import plain_mode
from keepstep.torch.dtensor import ShardSpec, is_sharded, local
from keepstep.torch.stacks import layouts
from keepstep.torch.state.gradients import optimizers_in, put_gradient
from keepstep.torch.state.objects import State
from keepstep.torch.state.optimizers import parameters_of


class LooseGradients:
    """Follows the parameters and the tensors in a state that none of its optimizers steps."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._optimizers = list(optimizers_in(state).values())
        self._groups: int | None = None
        self._found: dict[str, torch.Tensor] = {}

    def export(self) -> dict[str, Any]:
        """Return the gradients by their objects' names. They are not copied."""
        found = ((name, each.grad) for name, each in self._loose().items())
        return {
            name: [local(each), ShardSpec.of(each).codes if is_sharded(each) else None]
            for name, each in found
            if each is not None
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        with plain_mode():
            for name, parameter in self._loose().items():
                if name in saved:
                    put_gradient(parameter, *saved[name])
                elif parameter.grad is not None:
                    parameter.grad = None

    def _loose(self) -> dict[str, torch.Tensor]:
        groups = sum(len(each.param_groups) for each in self._optimizers)
        if groups != self._groups:  # To list all parameters would slow each save.
            self._groups, self._found = groups, {}
            known = {id(each) for owner in self._optimizers for each in parameters_of(owner)}
            # A library that partitions an optimizer keeps the gradients in its own way.
            is_partitioned = any(map(layouts.is_partitioned, self._optimizers))
            for name, each in () if is_partitioned else _tensors_in(self._state):
                if id(each) not in known and each.is_leaf:
                    known.add(id(each))
                    self._found[name] = each
        return self._found


def _tensors_in(state: State) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in state.items():
        if isinstance(value, torch.nn.Module):
            # By number, as a wrapper that a later launch adds would change the names.
            yield from ((f"{name}.{at}", each) for at, each in enumerate(value.parameters()))
        elif isinstance(value, torch.Tensor):
            yield name, value
