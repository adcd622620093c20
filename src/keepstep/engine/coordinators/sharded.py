"""Jobs in which every rank writes its share of one checkpoint, as under ``Run``.

Rank 0 holds the lock, and writes the manifest and the history. ``sharded_open`` has the resume,
``sharded_write`` each rank's side of a save, and ``sharded_commit`` the commit.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from keepstep.distributed.all_or_none import AllOrNone
from keepstep.distributed.collective import Collective
from keepstep.distributed.step_sync import StepSync
from keepstep.engine.coordinators.base import Coordinator, Vote
from keepstep.engine.coordinators.sharded_commit import JointDestination
from keepstep.engine.coordinators.sharded_open import JointOpen
from keepstep.engine.coordinators.sharded_write import replication_hash, share
from keepstep.engine.frontend import Progress
from keepstep.engine.locked_run import LockedRun
from keepstep.engine.settings import Settings
from keepstep.engine.writer import Destination
from keepstep.errors import KeepstepError, RankLostError, is_abrupt
from keepstep.rundir.restore import Restore, ResumePoint
from keepstep.snapshot.snapshot import EncodedState
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.tiers.nodes.discovery import join_nodes

_REASONS = (None, "interval", "milestone", "request", "end")


class Sharded(Coordinator):
    """Has the ranks save and stop at the same boundary, with no collective in other steps."""

    commits_jointly = True

    def __init__(self, control: Collective, data: Collective, timeout: float) -> None:
        """Use ``control`` on a thread that polls the other ranks, and ``data`` on the writer's.

        The training thread uses ``data`` only while the writer is idle. No rank waits longer than
        ``timeout`` seconds for another.
        """
        self.size = data.size
        self._data, self._ranks = data, AllOrNone(data)
        self._sync = StepSync(control, timeout)

    def join(self, storage: Storage, settings: Settings) -> Storage:
        return join_nodes(storage, settings.mirror, self._data)

    def open(
        self, storage: Storage, settings: Settings, clock: Clock, restore: Restore
    ) -> tuple[ResumePoint, LockedRun | None]:
        opening = JointOpen(storage, self._ranks, restore)
        if self._ranks.rank:
            return opening.follow(), None
        run = opening.lead(settings, clock)
        return run.resume_point, run

    def destination(self, storage: Storage, run: LockedRun | None) -> Destination:
        return JointDestination(storage, self._ranks, run.manager if run else None)

    def start(self, wake: Callable[[], None]) -> None:
        self._sync.start(wake)

    def start_at(self, step: int) -> None:
        self._sync.start_at(step)

    def must_vote(self, step: int, is_wanted: bool) -> bool:
        return is_wanted or not self._sync.lets_pass(step)

    def vote(self, at: Progress, own: Vote, after_step: bool) -> Vote | None:
        if own.is_timed and self._ranks.rank:  # Else the fastest clock would always decide.
            own = own._replace(save=None)
        if after_step:
            is_here = own.stop or own.is_urgent or bool(own.save and not own.is_timed)
            if is_here or own.save or own.retry:
                self._sync.request_meeting(here=is_here)
            if not self._sync.arrive(at.step):
                return None
        wishes = [own.signal, own.stop, _REASONS.index(own.save), own.retry]
        signal, stop, save, retry, last, first, latest, earliest = self._sync.meet(
            [*wishes, at.step, -at.step, at.epoch, -at.epoch]
        )
        if last != -first or latest != -earliest:
            where = f"steps ({-first} to {last})" if last != -first else "epochs"
            raise KeepstepError(
                f"the ranks are out of step: they reached this checkpoint at different {where}. "
                "Every rank must run the same loops for the same number of steps. Check that each "
                "rank's DataLoader yields the same number of batches"
            )
        return Vote(bool(stop), _REASONS[save], signal, bool(retry))

    def select(self, encode: Callable[[], EncodedState]) -> EncodedState:
        encoded: list[EncodedState] = []

        def describe() -> str:
            encoded.append(own := encode())
            return replication_hash(own.leaves) + own.sample

        try:
            trust_replicas = self._ranks.gather_and_decide(
                describe, lambda all: [len(set(all)) == 1] * len(all)
            )
        except RankLostError as error:
            raise self._sync.failure() or error from None
        return share(encoded[0], self.size, trust_replicas=trust_replicas)

    def close(self, error: BaseException | None, has_stopped: bool) -> None:
        try:
            if has_stopped or error is None:
                with suppress(RankLostError):  # Everything is saved by now.
                    self._sync.meet([])
        finally:
            self._sync.close(wait=not is_abrupt(error))
