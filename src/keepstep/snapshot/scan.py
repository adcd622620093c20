"""Hashing a snapshot's tensors, and finding NaN and infinity, in one pass over their memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from keepstep.format.checksums import block_count, digest, new_hasher
from keepstep.format.dtypes import IN_CACHE, NAN, Bytes, find_non_finite
from keepstep.system.processes import usable_cores

_MOST_THREADS = 4
"""More would not get the bytes from memory any faster."""


class Scanned(NamedTuple):
    """The hashes of a tensor's blocks, and what it holds that is not finite, if anything."""

    hashes: tuple[str, ...]
    flaw: str


def scan_all(tensors: Sequence[tuple[str, Bytes, int]], in_parallel: bool) -> list[Scanned]:
    """Scan tensors, each given as its dtype, its bytes and the size of its blocks."""
    large = [
        (dtype, data[at : at + block])
        for dtype, data, block in tensors
        if len(data) > IN_CACHE
        for at in range(0, len(data), block)
    ]
    blocks = iter(_scan_blocks(large, in_parallel))
    return [
        joined(islice(blocks, block_count(len(data), block)))
        if len(data) > IN_CACHE
        else Scanned((digest(data),) if len(data) else (), find_non_finite(dtype, data))
        for dtype, data, block in tensors
    ]


def scan_block(dtype: str, data: Bytes) -> tuple[str, str]:
    """Return a block's hash and flaw. Each piece is checked while the hash has it in the cache."""
    hasher, flaws = new_hasher(), []
    for at in range(0, len(data), IN_CACHE):
        piece = data[at : at + IN_CACHE]
        hasher.update(piece.data)
        flaws.append(find_non_finite(dtype, piece))
    return hasher.hexdigest(), _worst(flaws)


def joined(blocks: Iterable[tuple[str, str]]) -> Scanned:
    found = list(blocks)
    return Scanned(tuple(each for each, _ in found), _worst([flaw for _, flaw in found]))


def _worst(flaws: Sequence[str]) -> str:
    return NAN if NAN in flaws else max(flaws, default="")


def _scan_blocks(blocks: Sequence[tuple[str, Bytes]], in_parallel: bool) -> list[tuple[str, str]]:
    count = min(_MOST_THREADS, usable_cores(), len(blocks)) if in_parallel else 1
    found = [("", "")] * len(blocks)
    waiting = iter(list(enumerate(blocks)))

    def work() -> None:
        for index, block in waiting:
            found[index] = scan_block(*block)

    with ThreadPoolExecutor(_MOST_THREADS, "keepstep-hash") as pool:
        helpers = []
        with suppress(RuntimeError):  # Out of threads, or the interpreter is exiting.
            for _ in range(count - 1):
                helpers.append(pool.submit(work))
        work()
        for helper in helpers:
            helper.result()
    return found
