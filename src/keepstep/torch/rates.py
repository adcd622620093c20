"""Noticing that a checkpoint's learning rate has replaced a new one that the script asked for."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real

import torch

from keepstep.torch.gradients import optimizers_in
from keepstep.torch.state import State

Rates = dict[str, list[float | None]]
"""For each optimizer, the learning rate of each group."""


def base_rates(state: State) -> Rates:
    """The rates before any scheduler's changes, where a scheduler has kept them."""
    return {
        name: [_number(group.get("initial_lr", group.get("lr"))) for group in each.param_groups]
        for name, each in optimizers_in(state).items()
    }


def overridden(asked: Rates, restored: Rates, asked_before: Mapping[str, object]) -> list[str]:
    """A rate that the script has always asked for is not new: the script has since decayed it."""
    found = []
    for name, rates in asked.items():
        pairs = zip(rates, restored.get(name, ()), strict=False)
        unequal = [(new, old) for new, old in pairs if new != old and None not in (new, old)]
        if unequal and asked_before.get(name) != rates:
            new, old = unequal[0]
            found.append(
                f"the restored learning rate of {name}, {old:g}, overrides the new one, {new:g}"
            )
    return found


def _number(rate: object) -> float | None:
    is_number = isinstance(rate, Real) or (isinstance(rate, torch.Tensor) and rate.numel() == 1)
    return float(rate) if is_number else None  # type: ignore[arg-type]
