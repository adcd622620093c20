"""Which workers on this machine have a callback, learned without a collective.

Scripts often give the callback to rank 0 alone, and a collective would then wait for ever. So each
callback locks one byte, chosen by its job and rank, of a file that stays empty. The kernel frees
such a lock when its holder dies, and forked children do not inherit it.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import itertools
import os
import tempfile
from contextlib import suppress

from keepstep.format.hashing import digest

_JOB = ("MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE", "PMIX_NAMESPACE")
"""What tells one job from another under msrun, with a rank table, and under mpirun."""
_BYTES_PER_JOB = 1 << 30

_held: set[int] = set()


class Seat:
    """One callback's entry in the roll. A worker's n-th callback meets the others' n-th."""

    def __init__(self, rank: int, workers: int) -> None:
        job = [os.environ.get(name) for name in _JOB]
        start = int(digest(repr(job).encode()), 16) % (1 << 32) * _BYTES_PER_JOB
        row = next(at for at in itertools.count(start, workers) if at + rank not in _held)
        self._row, self._own = range(row, row + workers), row + rank
        self._is_taken = False
        if any(job):
            with suppress(OSError):
                fcntl.lockf(_roll(), fcntl.LOCK_EX, 1, self._own)
                self._is_taken = True
                _held.add(self._own)

    def count(self) -> int | None:
        """How many are seated on this machine, this one included. None if there is no telling."""
        with suppress(OSError):
            if self._is_taken:
                return sum(at == self._own or _is_locked(at) for at in self._row)
        return None

    def leave(self) -> None:
        if self._is_taken:
            self._is_taken = False
            _held.discard(self._own)
            with suppress(OSError):
                fcntl.lockf(_roll(), fcntl.LOCK_UN, 1, self._own)


@functools.cache
def _roll() -> int:
    """Never closed: closing any descriptor of a file drops all the process's locks on it."""
    path = os.path.join(tempfile.gettempdir(), f"keepstep-workers-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _is_locked(at: int) -> bool:
    try:
        # Shared, so that two who look at one byte do not take each other for its holder.
        fcntl.lockf(_roll(), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, at)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return True
    fcntl.lockf(_roll(), fcntl.LOCK_UN, 1, at)
    return False
