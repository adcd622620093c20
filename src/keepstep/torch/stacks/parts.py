"""A rank's part of a tensor that a library has flattened, and partitioned among the ranks."""

from __future__ import annotations

import math
from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from keepstep.format.boxes import Box
from keepstep.format.leaves import Placement


@dataclass(frozen=True, eq=False)
class Part:
    """Stands in a state dict for a whole tensor, of which this rank has ``held``."""

    held: torch.Tensor
    """The whole tensor, or some of its elements in a row, which may be none."""
    shape: tuple[int, ...]
    first: int
    pattern: str
    """Equal on all ranks, and for tensors of one shape that are partitioned alike."""
    parameter: Hashable = None
    """Tells which parameter it is, if it is one. Tied ones have the same."""
    is_trained: bool = False

    @property
    def box(self) -> Box:
        is_whole = tuple(self.held.shape) == self.shape
        return Box.whole(self.shape) if is_whole else Box((self.first,), (self.held.numel(),))

    @property
    def placement(self) -> Placement:
        return Placement(self.shape, self.box.origin, self.pattern)


class Span(NamedTuple):
    """Where some elements of a parameter lie in this rank's flat tensor."""

    shape: tuple[int, ...]
    first: int
    """The first element's index in the flattened parameter."""
    length: int
    at: int
    """Its index in the flat tensor."""
    pattern: str

    @classmethod
    def within(cls, shape: tuple[int, ...], offset: int, size: int, rank: int) -> Span:
        """Place a parameter that begins at ``offset`` of a tensor cut into parts of ``size``."""
        start = max(offset, rank * size)
        length = min(offset + math.prod(shape), (rank + 1) * size) - start
        first, at = (start - offset, start - rank * size) if length > 0 else (0, 0)
        return cls(tuple(shape), first, max(0, length), at, f"flat {offset} {size}")

    def part_of(
        self, flat: torch.Tensor, parameter: Hashable = None, is_trained: bool = False
    ) -> Part:
        held = flat.detach()[self.at : self.at + self.length]
        if self.length == math.prod(self.shape):
            held = held.view(self.shape)
        return Part(held, self.shape, self.first, self.pattern, parameter, is_trained)


class Member(NamedTuple):
    """One of the model's parameters, as a partitioned optimizer has it."""

    parameter: Hashable
    """As in ``Part``."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    stepped: torch.Tensor
    """The tensor under which the optimizer keeps this parameter's state."""
    is_here: bool
    """Whether this rank keeps state for ``stepped``."""
    span: Span | None = None
    """Its place in ``stepped``, if that is flat."""
    weight: torch.Tensor | None = None
    """This rank's part of the weight, if ``stepped`` is a master copy."""


class Layout(NamedTuple):
    """How an optimizer's state is partitioned."""

    inner: Optimizer
    """The optimizer that does the arithmetic on this rank."""
    groups: list[list[Member]]
    is_in_order: bool = True
    """Whether each group has its parameters in the order that the script gave them in."""
    has_gaps: bool = False
    """Whether there may be parameters of whose state a rank knows nothing."""

    @property
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group]

    @property
    def state(self) -> MutableMapping[torch.Tensor, Any]:
        return self.inner.state
