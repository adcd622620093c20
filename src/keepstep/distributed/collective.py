"""The collective calls that keepstep needs between ranks. A front end implements them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from keepstep.distributed.requests import Channel
from keepstep.distributed.watchdog import Watchdog

_DIGIT_BITS = 21
_SHIFTS = (0, _DIGIT_BITS, 2 * _DIGIT_BITS)


class AllGather(Protocol):
    """The part of ``Collective`` that is enough for ranks to vote on when to save and stop."""

    rank: int
    size: int

    def all_gather(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Return each rank's ``numbers``, in the order of the ranks. They lie in [0, 2**63)."""


class Collective(AllGather, Protocol):
    """Collective calls on a group that nothing else uses. One thread at a time may make them.

    Each call raises ``RankLostError`` if a rank has gone, or has not taken part in time.
    """

    watchdog: Watchdog
    """Reports long waits in these calls, and in any other wait that it is told of."""

    def max(self, numbers: Sequence[int]) -> list[int]:
        """Return the maximum over all ranks of each of ``numbers``. They must fit in 64 bits."""

    def gather(self, text: str) -> list[str]:
        """Return the ASCII texts of all ranks on rank 0. They may gain trailing spaces."""

    def scatter(self, texts: Sequence[str]) -> str:
        """Return the one of rank 0's ``texts`` that is for this rank."""

    def open_channel(self) -> Channel:
        """Connect all ranks once more, for messages between any two. The caller closes it."""

    def close(self) -> None:
        """Disconnect, so that a rank which waits for this one gets an error."""


class Float32AllGather(AllGather):
    """Gathers 63-bit integers exactly, over a backend that can gather only float32."""

    def __init__(
        self, rank: int, size: int, gather: Callable[[Sequence[int]], Sequence[Sequence[int]]]
    ) -> None:
        self.rank, self.size, self._gather = rank, size, gather

    def all_gather(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        digits = [(n >> shift) % (1 << _DIGIT_BITS) for n in numbers for shift in _SHIFTS]
        return [
            tuple(
                sum(int(row[at + i]) << shift for i, shift in enumerate(_SHIFTS))
                for at in range(0, len(digits), len(_SHIFTS))
            )
            for row in self._gather(digits)
        ]
