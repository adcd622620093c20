"""The plan for loading one object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from keepstep.format.encode import Node
from keepstep.interop.mismatch import Difference
from keepstep.torch.loading.shard_specs import ShardSpecs
from keepstep.torch.stacks.parts import Part

Reads = list[tuple[str, Part]]


@dataclass
class Plan:
    """How to load one object, and what does not fit."""

    tree: Node
    """What to read. With differences, only the part that fits."""
    load: Callable[[Any], None] | None
    """Loads the decoded tree into the object. None if no part fits."""
    differences: list[Difference] = field(default_factory=list)
    targets: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    """Leaves, and the live tensors that may be overwritten with them."""
    trial: Callable[[], list[Difference]] | None = None
    """Tries the load and undoes it, where only the object's ``load_state_dict`` can tell a fit."""
    specs: ShardSpecs = field(default_factory=dict)
    parts: Callable[[], Reads] = list
    """Returns leaves, each with the part of a partitioned tensor to read it into."""


def unfit(name: str, cause: str) -> Plan:
    return Plan(None, None, [Difference(name, cause)])
