"""Where in its script a run stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.torch.rng import States

_ENDS_KEPT = 8


class End(NamedTuple):
    """How one loop ended."""

    kind: str
    broken: bool
    rng: States


@dataclass
class Scope:
    """The ``with`` block, or one epoch. Its loops are told apart by the order they come in."""

    start: States
    """The generators as they were at its start."""
    done: int = 0
    ends: dict[int, End] = field(default_factory=dict)

    def end_loop(self, end: End) -> None:
        # A script can hold any number of loops: keep the first few, and the latest.
        if self.done > _ENDS_KEPT:
            self.ends.pop(self.done - 1, None)
        self.ends[self.done] = end
        self.done += 1

    def copy(self, done: int | None = None) -> Scope:
        return Scope(self.start, self.done if done is None else done, dict(self.ends))

    def export(self) -> dict[str, Any]:
        return {**vars(self), "ends": {at: tuple(end) for at, end in self.ends.items()}}

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> Scope:
        ends = {at: End(*end) for at, end in saved["ends"].items()}
        return cls(dict(saved["start"]), int(saved["done"]), ends)


@dataclass(frozen=True)
class Position:
    loop: str
    """The innermost loop under way: ``epochs``, ``batches``, ``steps`` or ``tick``; or ``end``."""
    step: int
    epoch: int
    batch: int
    epoch_began: int
    """The step count at the end of the last epoch."""
    bare: bool
    """Whether the last epoch marked no step, and so counted as one."""
    top: Scope
    inner: Scope | None
    rng: States
    place: dict[str, Any] | None = None
    """The place in the loader, for a ``batches`` loop that has begun."""

    def export(self) -> dict[str, Any]:
        return {**vars(self), "top": self.top.export(), "inner": self.inner and self.inner.export()}

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> Position:
        inner = saved["inner"] and Scope.parse(saved["inner"])
        return cls(**{**saved, "top": Scope.parse(saved["top"]), "inner": inner})
