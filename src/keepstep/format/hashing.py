"""The checksums of tensor data."""

from __future__ import annotations

import xxhash

from keepstep.format.dtypes import Bytes

BLOCK = 16 << 20
"""Each block of this many bytes has a hash of its own, so that blocks are read in parallel."""

_WORTH_A_SWITCH = 1 << 17


def digest(data: Bytes | bytes) -> str:
    view = data if isinstance(data, bytes) else data.data
    if len(data) < _WORTH_A_SWITCH:
        return xxhash.xxh3_64_hexdigest(view)
    # Unlike the one-shot function, update() releases the GIL in every version of xxhash.
    hasher = xxhash.xxh3_64()
    hasher.update(view)
    return hasher.hexdigest()


def block_digests(data: Bytes) -> tuple[str, ...]:
    return tuple(digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))


def block_count(size: int) -> int:
    return -(-size // BLOCK)
