"""The other workers of a distributed job."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor, ops
from mindspore.communication import GlobalComm, get_group_size, get_rank

from keepstep.cluster.agreement import Agreement
from keepstep.format.hashing import digest


def agreement() -> Agreement | None:
    """None if this process trains alone."""
    if not GlobalComm.INITED or get_group_size() == 1:
        return None
    all_gather = ops.AllGather()

    def gather(numbers: Sequence[int]) -> list[list[int]]:
        # float32 is the one type that every backend has.
        gathered = all_gather(Tensor(np.array([numbers], np.float32))).asnumpy()
        rows: list[list[int]] = gathered.astype(np.int64).tolist()
        return rows

    return Agreement(gather)


def suffix(workers: Agreement | None, path: str) -> str:
    """What this worker adds to its prefix: nothing, unless an earlier one has the same ``path``."""
    if workers is None:
        return ""
    own = int(digest(path.encode(errors="surrogateescape")), 16) >> 1
    rank = get_rank()
    return f"_rank{rank}" if (own,) in workers.share([own])[:rank] else ""
