"""What a policy is told, and what it must answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from keepstep._arguments import positive, real, wrong


@dataclass(frozen=True)
class Conditions:
    """The measurements that a policy decides on, all in seconds."""

    step_time: float
    """One step, waiting for data included."""
    save_cost: float
    """All training time lost to one save: the stall, and the slowing of steps during the write."""
    write_time: float = 0.0
    """The background write."""
    failures: Sequence[float] = ()
    """The uptime that ended in each counted failure, oldest first."""
    uptime: float = 0.0
    """The uptime since the last failure."""

    def __post_init__(self) -> None:
        positive("Conditions(step_time=)", self.step_time, "a number of seconds above 0")
        for name in ("save_cost", "write_time", "uptime"):
            _check_seconds(name, getattr(self, name))
        try:
            failures = tuple(self.failures)
        except TypeError:
            accepted = "a sequence of uptimes in seconds, one for each failure"
            raise wrong("Conditions(failures=)", accepted, self.failures, of_type=True) from None
        for uptime in failures:
            _check_seconds("failures", uptime)
        object.__setattr__(self, "failures", failures)


class Policy(Protocol):
    def interval(self, conditions: Conditions) -> int:
        """The number of steps between two saves."""


def _check_seconds(field: str, value: object) -> None:
    if type(value) is float and 0 <= value < float("inf"):
        return
    name, accepted = f"Conditions({field}=)", "a number of seconds, 0 or more"
    if real(name, value, accepted) < 0:
        raise wrong(name, accepted, value)
