"""Finds out which ranks of a job see the same directory."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress

from keepstep.distributed.all_or_none import AllOrNone
from keepstep.distributed.collective import Collective
from keepstep.rundir.catalog import NODE
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage
from keepstep.tiers.nodes.storage import NodeStorage

_TOKEN = ".keepstep.job."


def join_nodes(storage: Storage, mirror: Storage | None, job: Collective | None = None) -> Storage:
    """Return the run directory of the whole ``job``: ``storage`` itself, if all ranks share it.

    All ranks must call it, and in the end ``leave_nodes``.
    """
    if mirror is None or not isinstance(storage, LocalStorage):
        return storage
    if job is not None:
        leaders, is_in_memory = _group(storage, AllOrNone(job))
        if any(leaders):
            return NodeStorage(storage, mirror, leaders, is_in_memory, job.open_channel())
    if (job is None or not job.rank) and storage.exists(NODE):  # The other nodes have left.
        return NodeStorage(storage, mirror, [0], storage.is_in_memory)
    return storage


def leave_nodes(storage: Storage, error: BaseException | None) -> None:
    """Undo ``join_nodes``, once this rank has released the run. ``error`` is why it leaves."""
    if isinstance(storage, NodeStorage):
        storage.leaders.close(error)


def _group(storage: LocalStorage, ranks: AllOrNone) -> tuple[list[int], bool]:
    """Return each rank's leader, and whether any directory is in memory.

    Rank 0 leaves a token in its directory, and then so does each rank that does not see one.
    Making a file also ends whatever an NFS client has cached of the directory.
    """
    was_there = os.path.isdir(storage.root)
    has_token = False

    def leave_token(prefix: str) -> str:
        nonlocal has_token
        has_token = True
        storage.make_folder("")
        storage.create(f"{prefix}{ranks.rank}", memoryview(b""))
        return prefix

    def begin() -> str | None:
        try:
            return leave_token(f"{_TOKEN}{secrets.token_hex(8)}.")
        except OSError:
            if os.path.exists(storage.locate(NODE)):  # It must not be taken for a shared one.
                raise
            return None  # The launch reports it. A full disk must not stop a resume.

    def look() -> tuple[int, bool]:
        seen = (name for name in storage.list("") if name.startswith(prefix))
        lowest = min((int(name.removeprefix(prefix)) for name in seen), default=ranks.rank)
        return lowest, storage.is_in_memory

    def decide(seen: list[tuple[int, bool]]) -> list[tuple[list[int], bool]]:
        leaders: list[int] = []
        for rank, (lowest, _) in enumerate(seen):
            leaders.append(leaders[lowest] if lowest < rank else rank)
        in_memory = any(each for _, each in seen)
        return [(leaders if any(leaders) else [0], in_memory)] * len(seen)

    try:
        if (prefix := ranks.broadcast(begin)) is None:
            return [0], False
        ranks.run(lambda: f"{prefix}0" in storage.list("") or leave_token(prefix))
        leaders, is_in_memory = ranks.gather_and_decide(look, decide)
    finally:
        if has_token:
            with suppress(OSError):  # Those of killed launches go too.
                storage.remove(*(name for name in storage.list("") if name.startswith(_TOKEN)))
                if not was_there:  # A launch that is refused leaves no folder behind.
                    storage.remove_folder("")
    ranks.run(lambda: None)  # No rank may use a directory that another is about to remove.
    return leaders, is_in_memory
