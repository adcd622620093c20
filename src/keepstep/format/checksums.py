"""Checksums of tensor data, and *sealed* JSON documents, which carry their own checksum.

A sealed document starts with the checksum of all the bytes that follow, and then its format
version. That is the same in every version, so a reader can tell a newer file from a damaged one.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import xxhash

from keepstep.errors import CorruptCheckpointError, UnsupportedCheckpointError
from keepstep.format.dtypes import Bytes

BLOCK = 16 << 20
"""Each block of this many bytes has a hash of its own, so that blocks are read in parallel."""

SHARD_BLOCK = 1 << 20
"""The block size for shards. It is smaller, as reading a few rows means verifying whole blocks."""

_RELEASE_GIL_FROM = 1 << 17

small_digest = xxhash.xxh3_64_hexdigest
"""The same hash as ``digest``, with less overhead, for buffers that are known to be small."""
new_hasher = xxhash.xxh3_64
"""Makes the same hash from pieces."""
FORMAT_VERSION = 2
"""The newest version that this release reads."""
SHARDED_VERSION = 2
"""The version of sharded checkpoints. All other documents stay readable as version 1."""
_OPENING = b'{"checksum":"'
_BODY_AT = len(_OPENING) + 16 + len(b'",')


def digest(data: Bytes | bytes) -> str:
    view = data if isinstance(data, bytes) else data.data
    if len(data) < _RELEASE_GIL_FROM:
        return xxhash.xxh3_64_hexdigest(view)
    # Unlike the one-shot function, update() releases the GIL in every version of xxhash.
    hasher = new_hasher()
    hasher.update(view)
    return hasher.hexdigest()


def block_digests(data: Bytes, block: int = BLOCK) -> tuple[str, ...]:
    if 0 < len(data) <= block:
        return (digest(data),)
    return tuple(digest(data[at : at + block]) for at in range(0, len(data), block))


def block_count(size: int, block: int = BLOCK) -> int:
    return -(-size // block)


def block_size(chunk: tuple[int, ...], tensor: tuple[int, ...]) -> int:
    """Return how many bytes each hash covers, given the shapes of a chunk and of its tensor."""
    return BLOCK if chunk == tensor else SHARD_BLOCK


def seal(document: dict[str, Any], version: int = 1) -> bytes:
    """Serialise ``document`` as JSON, with its checksum and format version in front."""
    versioned = {"format_version": version, **document}
    body = json.dumps(versioned, separators=(",", ":"), allow_nan=False).encode()[1:]
    return _head(body) + body


def is_sealed(data: bytes) -> bool:
    """Whether ``data`` begins like one of keepstep's documents."""
    return data.startswith(_OPENING)


def unseal(data: bytes, where: str, before: str | None = None) -> dict[str, Any]:
    """Verify and parse a sealed document. Errors name it as ``where``.

    With ``before``, parsing stops at the member of that name, which is returned as None.
    """
    if not data:
        raise CorruptCheckpointError(f"{where} is empty")
    if data[:_BODY_AT] != _head(memoryview(data)[_BODY_AT:]):
        raise CorruptCheckpointError(f"{where} does not match its checksum: it is cut or damaged")
    try:
        document: dict[str, Any] = json.loads(data) if before is None else _front(data, before)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is not readable JSON ({error})") from None
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise CorruptCheckpointError(f"{where} has no valid format version")
    if version > FORMAT_VERSION:
        raise UnsupportedCheckpointError(
            f"{where} has format version {version}, newer than this keepstep reads "
            f"({FORMAT_VERSION}). It is not damaged: upgrade keepstep to open it"
        )
    return document


def _front(data: bytes, last: str) -> dict[str, Any]:
    """Parse the members before ``last``. A match inside a nested value fails, and is skipped."""
    mark, at = f',"{last}":'.encode(), 0
    while (at := data.find(mark, at + 1)) > 0:
        with suppress(ValueError):
            return dict(json.loads(data[:at] + mark + b"null}"))
    return dict(json.loads(data))


def _head(body: bytes | memoryview) -> bytes:
    return _OPENING + xxhash.xxh3_64_hexdigest(body).encode() + b'",'
