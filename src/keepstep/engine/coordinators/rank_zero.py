"""Jobs in which rank 0 writes the whole checkpoint, as under the trainers' DDP.

The front end gathers each rank's state to rank 0 as it encodes. The other ranks run the same
``Launch``, so that they encode at the same boundaries, but they copy and write nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from keepstep.distributed.all_or_none import AllOrNone
from keepstep.distributed.collective import Collective
from keepstep.engine.coordinators.base import Vote
from keepstep.engine.coordinators.voting import VotingCoordinator
from keepstep.engine.frontend import Progress
from keepstep.engine.locked_run import LockedRun
from keepstep.engine.settings import Settings
from keepstep.engine.writer import Destination
from keepstep.errors import KeepstepError
from keepstep.format.leaves import Leaves
from keepstep.rundir.commit import Written
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.replicas import open_to_resume
from keepstep.rundir.restore import Restore, ResumePoint
from keepstep.snapshot.snapshot import EncodedState, Snapshot
from keepstep.storage import open_storage
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage
from keepstep.storage.lock import LOCK
from keepstep.storage.reads import await_file
from keepstep.system.clock import Clock
from keepstep.tiers.nodes.discovery import join_nodes
from keepstep.tiers.nodes.storage import NodeStorage


class RankZero(VotingCoordinator):
    """Lets rank 0 decide and write. The other ranks only pass on their stop signals."""

    def __init__(self, collective: Collective) -> None:
        super().__init__(collective)
        self._collective, self._ranks = collective, AllOrNone(collective)

    def join(self, storage: Storage, settings: Settings) -> Storage:
        return join_nodes(storage, settings.mirror, self._collective)

    def open(
        self, storage: Storage, settings: Settings, clock: Clock, restore: Restore
    ) -> tuple[ResumePoint, LockedRun | None]:
        run: LockedRun | None = None
        with ExitStack() as undo:

            def lock() -> CheckpointReader | None:
                nonlocal run
                run = LockedRun(storage, settings, clock, restore)
                undo.callback(run.release)
                return run.resume_point.checkpoint

            nodes = storage if isinstance(storage, NodeStorage) else None
            stored = follow_rank_zero(self._ranks, lock, restore, nodes)
            if stored is None:
                self._check_shared(storage)
            records = self._ranks.broadcast(lambda: run and run.resume_point.export_records())
            undo.pop_all()
        return run.resume_point if run else ResumePoint.parse(stored, records, storage), run

    def _check_shared(self, storage: Storage) -> None:
        """Refuse to start a run that the other ranks could not resume from."""

        def describe() -> tuple[str, list[str]]:
            listed = storage.list("") if isinstance(storage, LocalStorage) else []
            return storage.root, [name for name in listed if name.startswith(LOCK)]

        def look() -> None:
            is_asked = self._ranks.rank and locks
            if is_asked and not await_file(LocalStorage(root), locks[0], is_patient=True):
                raise _unseen(self._ranks.rank, f"{root} as rank 0 does")

        root, locks = self._ranks.broadcast(describe)
        self._ranks.run(look)

    def destination(self, storage: Storage, run: LockedRun | None) -> Destination:
        return run.manager if run else _Nowhere()

    def vote(self, at: Progress, own: Vote, after_step: bool) -> Vote:
        if self._ranks.rank:
            own = Vote(stop=bool(own.signal), signal=own.signal)
        return super().vote(at, own, after_step)

    def select(self, encode: Callable[[], EncodedState]) -> EncodedState:
        encoded = encode()
        return EncodedState({}, (), Leaves()) if self._ranks.rank else encoded


def follow_rank_zero(
    ranks: AllOrNone,
    lead: Callable[[], CheckpointReader | None],
    restore: Restore,
    nodes: NodeStorage | None = None,
) -> CheckpointReader | None:
    """Have rank 0 choose and restore a checkpoint in ``lead``, and the others ``restore`` it.

    They find it by its path, or with ``nodes`` by its folder there.
    """
    stored: CheckpointReader | None = None

    def choose() -> tuple[str, str] | None:
        nonlocal stored
        stored = lead()
        return (stored.where, stored.folder) if stored else None

    def follow() -> None:
        nonlocal stored
        if not ranks.rank or chosen is None:
            return
        where, folder = chosen
        place = (open_storage(where), "") if nodes is None else (nodes, folder)
        if not place[0].list(place[1]):
            raise _unseen(ranks.rank, f"{where}, which rank 0 resumes from")
        restore(stored := open_to_resume(*place))

    chosen = ranks.broadcast(choose)
    ranks.run(follow)
    return stored


def _unseen(rank: int, what: str) -> KeepstepError:
    return KeepstepError(
        f"rank {rank} cannot see {what}. Give a directory on a file system that all ranks share. "
        "Or give such a place, or an object store, as mirror=, and each node may have a directory "
        "of its own"
    )


class _Nowhere:
    """The destination of a rank that writes nothing."""

    def write(self, snapshot: Snapshot) -> Written:
        return Written()

    def check_space(self, size: int) -> None:
        pass
