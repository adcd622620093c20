"""Jobs in which every rank writes its share of one checkpoint, as under the trainers' FSDP2.

The ranks open and write as under ``Sharded``. They agree by votes, because a trainer has no
boundary after some steps, and only rank 0 has its metrics.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from keepstep.distributed.collective import Collective
from keepstep.engine.coordinators.base import Vote
from keepstep.engine.coordinators.sharded import Sharded
from keepstep.engine.coordinators.voting import VotingCoordinator
from keepstep.engine.frontend import Progress
from keepstep.snapshot.snapshot import EncodedState


class VotingSharded(VotingCoordinator, Sharded):
    """Lets rank 0 choose when to save, and has every rank write."""

    def __init__(self, control: Collective, data: Collective, timeout: float) -> None:
        """Use ``control`` on the training thread, and ``data`` as ``Sharded`` does."""
        Sharded.__init__(self, control, data, timeout)
        VotingCoordinator.__init__(self, control)

    def start(self, wake: Callable[[], None]) -> None:
        """Start no thread: the training thread has ``control`` to itself."""

    def vote(self, at: Progress, own: Vote, after_step: bool) -> Vote:
        if self._ranks.rank:  # It may still ask to replace a snapshot of its own that is stale.
            request = own.save if own.save == "request" else None
            own = Vote(own.stop, request, own.signal, own.retry)
        return super().vote(at, own, after_step)

    def select(self, encode: Callable[[], EncodedState]) -> EncodedState:
        """Have each rank copy its replica of a DTensor, and let hashes tell if they are equal.

        Under tensor parallelism, replicas drift apart where the ranks draw other dropout masks.
        """

        def without_trust() -> EncodedState:
            encoded = encode()
            placed = (leaf.placement for leaf in encoded.leaves.by_name.values())
            if any(at is not None and at.pattern and at.replicas > 1 for at in placed):
                return replace(encoded, sample=f"rank {self._ranks.rank}")
            return encoded

        return super().select(without_trust)
