"""Files in memory that are written through a mapping, and reused once nobody else has them."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import signal
import weakref

import numpy as np
from numpy.typing import NDArray

from keepstep.system import pages


class MappedFile:
    """An open file on a file system in memory. It is closed when it is garbage."""

    def __init__(self, path: str, *, is_new: bool) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL) * is_new, 0o666)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def other_names(self) -> int | None:
        """Return how many hard links it has besides ``path``. None if ``path`` is gone."""
        own = os.fstat(self._descriptor)
        try:
            return own.st_nlink - 1 if os.path.samestat(own, os.stat(self.path)) else None
        except FileNotFoundError:
            return None

    def is_open_elsewhere(self) -> bool | None:
        """Return whether anything else has the file open or mapped. None if Linux cannot tell.

        The kernel grants a write lease only to the one open description of a file.
        """
        try:
            # The signal for a broken lease is SIGIO by default, which would end the process.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return True if error.errno == errno.EAGAIN else None
        fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False

    def sized(self, size: int) -> NDArray[np.uint8]:
        """Give the file this size, and return its pages. A full file system raises here.

        The result is the same array for as long as the number of pages is.
        """
        length = pages.whole_pages(size)
        if length != len(self._memory):
            self._memory = np.empty(0, np.uint8)
            # Otherwise a write to a page for which there is no room would be a SIGBUS.
            for at in range(0, length, _ALLOCATED_AT_ONCE):
                os.posix_fallocate(self._descriptor, at, min(_ALLOCATED_AT_ONCE, length - at))
            memory = np.frombuffer(mmap.mmap(self._descriptor, length), np.uint8)
            pages.populate(memory)
            self._memory = memory
        os.ftruncate(self._descriptor, size)
        return self._memory


_ALLOCATED_AT_ONCE = 16 << 20
"""A signal undoes the call that it interrupts, so one long call might never end."""


def map_to_read(path: str) -> memoryview:
    """Return the bytes of a file in memory, without a copy. They start on a page boundary."""
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
