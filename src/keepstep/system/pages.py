"""Page-aligned memory, and page cache queries. Outside Linux the hints to the kernel do nothing."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

PAGE = 4096
HUGE = 2 << 20
_HUGE_FROM = 4 << 20
_BOUNCE_SIZE = 1 << 20
"""With a larger buffer, the bytes would leave the CPU's cache before they are copied out."""
_GATHER_SIZE = 2 * HUGE
_MADV_WIPEONFORK, _MADV_POPULATE_READ = 18, 22
_per_thread = threading.local()


def allocate(size: int) -> NDArray[np.uint8]:
    """Return whole pages of new memory, which forked children do not share."""
    region = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Otherwise each fork of a loader worker makes these pages copy-on-write, and the next
        # snapshot ten times slower. Unlike MADV_DONTFORK, this leaves the child a valid mapping.
        with suppress(OSError):
            region.madvise(_MADV_WIPEONFORK)
        if size >= _HUGE_FROM:
            with suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def populate(memory: NDArray[np.uint8]) -> None:
    """Fault in the pages of a shared mapping, without changing them."""
    # In parts, as no other thread can map or unmap memory during a call.
    for at in range(0, len(memory), HUGE):
        _libc().madvise(memory.ctypes.data + at, min(HUGE, len(memory) - at), _MADV_POPULATE_READ)


def whole_pages(size: int) -> int:
    return size + -size % PAGE


def is_cached(descriptor: int, start: int, size: int) -> bool:
    """Return whether most of that range of a file is in the page cache; True if unknown."""
    if sys.platform != "linux" or not size:
        return True
    before = start % mmap.ALLOCATIONGRANULARITY
    try:
        region = mmap.mmap(descriptor, before + size, prot=mmap.PROT_READ, offset=start - before)
    except (OSError, ValueError):
        return True
    with region:
        flags = np.empty(-(-len(region) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(region, np.uint8).ctypes.data
        if _libc().mincore(address, len(region), flags.ctypes.data):
            return True
    return bool(2 * np.count_nonzero(flags & 1) >= len(flags))


def prefer_huge(address: int, size: int) -> None:
    """Ask for huge pages for new memory, so that filling it takes fewer page faults."""
    start, stop = address + -address % HUGE, (address + size) // HUGE * HUGE
    if sys.platform == "linux" and start < stop:
        _libc().madvise(start, stop - start, mmap.MADV_HUGEPAGE)


def bounce_buffer() -> memoryview:
    """Return this thread's page-aligned buffer, which direct reads need."""
    if not hasattr(_per_thread, "buffer"):
        _per_thread.buffer = _aligned(HUGE)[:_BOUNCE_SIZE].data
    buffer: memoryview = _per_thread.buffer
    return buffer


def repack_into_pages(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """Repack ``pieces`` into blocks of whole pages, followed by the remainder.

    All blocks share one buffer, so each is valid only until the next is requested.
    """
    block, used = _aligned(_GATHER_SIZE), 0
    for rest in map(np.asarray, pieces):
        if not used and not rest.ctypes.data % PAGE and len(rest) >= PAGE:
            whole = len(rest) - len(rest) % PAGE
            yield rest[:whole].data
            rest = rest[whole:]
        while len(rest):
            count = min(len(rest), len(block) - used)
            block[used : used + count], rest, used = rest[:count], rest[count:], used + count
            if used == len(block):
                yield block.data
                used = 0
    yield block[:used].data


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + HUGE, np.uint8)
    prefer_huge(memory.ctypes.data, len(memory))
    return memory[-memory.ctypes.data % HUGE :][:size]


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc
