"""The other workers of a distributed job."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, ops
from mindspore.communication import GlobalComm, get_group_size, get_local_rank_size, get_rank

from keepstep._log import notice, warn
from keepstep.cluster.agreement import Agreement
from keepstep.format.hashing import digest
from keepstep.mindspore.roll_call import Seat

_PATIENCE = 60.0


def are_several() -> bool:
    return bool(GlobalComm.INITED and get_group_size() > 1)


def take_seat() -> Seat | None:
    """Let the others know, before the first step, that this worker has a callback."""
    return Seat(get_rank(), get_group_size()) if are_several() else None


def all_take_part(seat: Seat, network: Any) -> bool:
    """Asked after the first step, which no worker ends before all have begun it."""
    for parameter in network.trainable_params()[-1:]:
        parameter.asnumpy()  # On a device, the step may still be under way.
    seated, here = seat.count(), get_local_rank_size()
    if seated is None or seated >= here:
        return True
    seat.leave()  # One that comes later must not wait for this one.
    notice(f"{seated} of the {here} workers here have the callback, so this one saves by itself")
    return False


def agreement() -> Agreement:
    """Returns once all workers have come to ask for one."""
    all_gather = ops.AllGather()

    def gather(numbers: Sequence[int]) -> list[list[int]]:
        # float32 is the one type that every backend has.
        gathered = all_gather(Tensor(np.array([numbers], np.float32))).asnumpy()
        rows: list[list[int]] = gathered.astype(np.int64).tolist()
        return rows

    waiting = (
        f"worker {get_rank()} has waited {_PATIENCE:.0f} s for the others. It will wait for ever "
        "unless all have an AdaptiveModelCheckpoint, and all or none go through train_or_resume"
    )
    reminder = threading.Timer(_PATIENCE, warn, [waiting])
    reminder.start()
    try:
        gather([0])
    finally:
        reminder.cancel()
    return Agreement(gather)


def suffix(workers: Agreement | None, path: str) -> str:
    """What this worker adds to its prefix: nothing, unless an earlier one has the same ``path``."""
    if workers is None:
        return ""
    own = int(digest(path.encode(errors="surrogateescape")), 16) >> 1
    rank = get_rank()
    return f"_rank{rank}" if (own,) in workers.share([own])[:rank] else ""
