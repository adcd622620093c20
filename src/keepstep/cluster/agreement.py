"""How the ranks of a job come to save, and to stop, at the same step.

They meet only at steps that they have agreed on. At each meeting every rank says what it wants
now, and how many steps may pass until the next; so fast steps carry no collective of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

Gather = Callable[[Sequence[int]], Sequence[Sequence[int]]]
"""Blocks until each rank has given its numbers, and returns them all. They are exact in float32."""

LONGEST_LEASE = 1 << 20

_DIGIT_BITS = 21
_SHIFTS = (0, _DIGIT_BITS, 2 * _DIGIT_BITS)


class Vote(NamedTuple):
    signal: int = 0
    """The stop signal that has come, if one has."""
    stop: bool = False
    save: bool = False
    lease: int = LONGEST_LEASE
    """The steps that may pass before the next meeting."""


class Agreement:
    def __init__(self, gather: Gather) -> None:
        self.next_meeting = 0
        self._gather = gather

    def meet(self, step: int, vote: Vote) -> Vote:
        """What any rank wants, all do."""
        signals, stops, saves, leases = zip(*self._gather(list(map(int, vote))), strict=True)
        agreed = Vote(int(max(signals)), any(stops), any(saves), int(min(leases)))
        # A save changes what each rank knows, and so makes its lease out of date.
        self.next_meeting = step + (1 if agreed.save else agreed.lease)
        return agreed

    def share(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Each rank's ``numbers``. They may be as large as 2**63, which float32 alone is not."""
        digits = [(n >> shift) % (1 << _DIGIT_BITS) for n in numbers for shift in _SHIFTS]
        return [
            tuple(
                sum(int(row[at + i]) << shift for i, shift in enumerate(_SHIFTS))
                for at in range(0, len(digits), len(_SHIFTS))
            )
            for row in self._gather(digits)
        ]

    def wait_for_all(self) -> None:
        self._gather(list(map(int, Vote())))
