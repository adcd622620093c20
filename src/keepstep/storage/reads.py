"""Reading whole files from a ``Storage``, with retries and read-ahead."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np

from keepstep.errors import CorruptCheckpointError, StorageError
from keepstep.storage.base import Storage
from keepstep.system.mapped import map_to_read

T = TypeVar("T")


_PIECE = 16 << 20
_AHEAD = 6
_ATTEMPTS = 3
_LOOKS, _SECONDS_BETWEEN_LOOKS = 40, 0.25


def read_pieces(storage: Storage, name: str, size: int) -> Iterator[memoryview]:
    """Yield the first ``size`` bytes of a file in pieces, reading ahead on an object store."""

    def read(start: int) -> memoryview:
        piece = np.empty(min(_PIECE, size - start), np.uint8).data
        with storage.open(name) as file:
            return piece[: file.read_into(start, piece)]

    starts = range(0, size, _PIECE)
    if size > _PIECE and storage.is_in_memory and storage.size(name) == size:
        data = map_to_read(storage.locate(name))
        yield from (data[start : start + _PIECE] for start in starts)
        return
    if len(starts) == 1 or not storage.has_high_latency:
        yield from map(read, starts)
        return
    with ThreadPoolExecutor(_AHEAD, "keepstep-fetch") as pool:
        coming = deque(pool.submit(read, start) for start in starts[:_AHEAD])
        for start in starts[_AHEAD:]:
            yield coming.popleft().result()
            coming.append(pool.submit(read, start))
        yield from (piece.result() for piece in coming)


def read_whole(storage: Storage, name: str, size: int) -> bytes:
    data = memoryview(bytearray(size))
    with storage.open(name) as file:
        return bytes(data[: file.read_into(0, data)])


def await_file(storage: Storage, name: str, is_patient: bool) -> bool:
    """Return whether a file that another machine has made is seen here. NFS may take a moment."""
    parts = name.split("/")
    for look in range(_LOOKS if is_patient else 1):
        time.sleep(_SECONDS_BETWEEN_LOOKS if look else 0)
        with suppress(FileNotFoundError, NotADirectoryError):
            for depth in range(0 if storage.has_high_latency else len(parts)):
                storage.list("/".join(parts[:depth]))  # NFS then forgets that a name was absent.
            storage.size(name)
            return True
    return False


def with_read_retries(storage: Storage, name: str, attempt: Callable[[], T]) -> T:
    """Call ``attempt`` to read ``name``, retrying on errors.

    A missing file raises ``CorruptCheckpointError``. Any other failure may be transient and is no
    evidence of damage, so it raises ``StorageError``.
    """
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{storage.locate(name)} is missing") from None
        except OSError as error:
            last = error
    raise StorageError.wrapping(
        last,
        f"could not read {storage.locate(name)}: {last.strerror or last}. This is not a sign of "
        "damage, and the file was left as it is: try again once the cause is gone",
    )


def read_document(storage: Storage, name: str, limit: int) -> bytes:
    """Return a whole file, with retries. A file over ``limit`` bytes counts as damaged."""

    def attempt() -> bytes:
        size = storage.size(name)
        if size > limit:
            raise CorruptCheckpointError(
                f"{storage.locate(name)} is {size:,} bytes long, over the limit of {limit:,}"
            )
        # A heartbeat may replace a record with a longer one between the two calls.
        return read_whole(storage, name, size + (1 << 16))

    return with_read_retries(storage, name, attempt)
