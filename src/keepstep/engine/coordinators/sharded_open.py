"""Opening a run on all ranks of a sharded job.

Rank 0 chooses the checkpoint. If any rank finds it damaged, all fall back to an older one.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keepstep.distributed.all_or_none import AllOrNone, raiser
from keepstep.engine.locked_run import LockedRun
from keepstep.engine.settings import Settings
from keepstep.errors import CorruptCheckpointError, KeepstepError, RankLostError
from keepstep.format.checksums import digest
from keepstep.rundir import replicas
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.restore import Restore, ResumePoint
from keepstep.storage.base import Storage
from keepstep.storage.lock import LOCK
from keepstep.storage.reads import read_whole
from keepstep.system.clock import Clock
from keepstep.tiers.nodes.storage import NodeStorage

_MARKER = ".keepstep.job"
_LOOKS, _SECONDS_BETWEEN_LOOKS = 40, 0.25


class JointOpen:
    """Opens the run in step on all ranks.

    Rank 0 calls ``lead``, which broadcasts orders. The other ranks call ``follow``, which obeys
    them.
    """

    def __init__(self, storage: Storage, ranks: AllOrNone, restore: Restore) -> None:
        self._storage, self._ranks, self._restore = storage, ranks, restore
        self._is_known_to_be_shared = isinstance(storage, NodeStorage)
        self._is_over = False
        """Whether an error has reached all ranks, so that they no longer wait for orders."""

    def lead(self, settings: Settings, clock: Clock) -> LockedRun:
        try:
            run = LockedRun(self._storage, settings, clock, self._restore_on_all)
        except Exception as error:
            if not (self._is_over or isinstance(error, RankLostError)):
                self._ranks.broadcast(raiser(error))
            raise
        try:
            self._check_shared()
            point = run.resume_point
            folder = point.checkpoint and point.checkpoint.folder
            self._ranks.broadcast(lambda: ["begin", folder, point.export_records()])
        except BaseException:
            run.release()
            raise
        return run

    def follow(self) -> ResumePoint:
        stored: CheckpointReader | None = None

        def restore(folder: str) -> None:
            nonlocal stored
            self._restore(stored := replicas.open_to_resume(self._storage, folder))

        while True:
            order, *details = self._ranks.broadcast(lambda: None)
            if order == "look":
                self._ranks.run(lambda: self._find_token(*details))  # noqa: B023
            elif order == "restore":
                with suppress(CorruptCheckpointError):
                    self._ranks.run(lambda: restore(*details))  # noqa: B023
            else:
                break
        folder, records = details
        if stored is not None:
            stored.moved_to(folder)  # A rollback may have brought it back from set-aside.
        return ResumePoint.parse(stored, records, self._storage)

    def _restore_on_all(self, stored: CheckpointReader) -> None:
        self._check_shared()
        self._order(["restore", stored.folder], lambda: self._restore(stored))

    def _order(self, order: list[Any], work: Callable[[], None]) -> None:
        self._ranks.broadcast(lambda: order)
        try:
            self._ranks.run(work)
        except Exception as error:
            self._is_over = not isinstance(error, CorruptCheckpointError)
            raise

    def _check_shared(self) -> None:
        """Raise unless all ranks see the same directory.

        Otherwise a rank that reads elsewhere would have valid checkpoints set aside as damaged.
        """
        if self._is_known_to_be_shared:
            return
        self._is_known_to_be_shared = True
        storage = self._storage
        if storage.has_lease:  # Its lock file is the marker, so a refused launch writes nothing.
            return self._order(["look", LOCK, self._token(LOCK), storage.root], lambda: None)
        try:
            storage.publish(_MARKER, secrets.token_hex(8).encode())
        except OSError:  # A full disk must not stop a resume.
            return None
        try:
            self._order(["look", _MARKER, self._token(_MARKER), storage.root], lambda: None)
        finally:
            with suppress(OSError):
                storage.remove(_MARKER)

    def _token(self, name: str) -> str:
        return digest(read_whole(self._storage, name, 1024))

    def _find_token(self, name: str, token: str, where: str) -> None:
        """Raise unless this rank sees the file ``name``, with the digest that rank 0 saw."""
        here = self._storage.locate("")
        for look in range(_LOOKS if here == where else 1):  # NFS may take a moment to show it.
            time.sleep(_SECONDS_BETWEEN_LOOKS if look else 0)
            with suppress(FileNotFoundError, NotADirectoryError):
                self._storage.list("")  # This makes NFS forget that a name was absent.
                if self._token(name) == token:
                    return
        raise KeepstepError(
            f"{here} is not the directory that rank 0 sees as {where}. All ranks need the same "
            "one, on a shared file system or an object store. Or give such a place as mirror=, "
            "and each node may have a directory of its own"
        )
