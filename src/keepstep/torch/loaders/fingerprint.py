"""A cheap sign of which batch this is, to check that a resumed loader repeats itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from keepstep.torch.memory import bytes_in, is_flat

_MEMBERS = 4
_DEPTH = 2
_SAMPLES = 128


def fingerprint(batch: Any) -> int:
    """Looks at a bounded part of ``batch``, and never waits for a device."""
    return xxhash.xxh32_intdigest(b"".join(_parts(batch, _DEPTH)))


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if is_flat(value):
            yield _sample(bytes_in(value))
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            yield _sample(value.flat)
    elif isinstance(value, str | bytes):
        yield ascii(value[:_SAMPLES]).encode()
    elif isinstance(value, int | float | np.number):
        yield str(hash(value) if value == value else 0).encode()
    elif isinstance(value, list | tuple | range):
        if set(map(type, value[:_SAMPLES])) == {int}:
            yield str(hash(tuple(value[:_SAMPLES]))).encode()
        elif depth:
            for member in value[:_MEMBERS]:
                yield from _parts(member, depth - 1)
    elif isinstance(value, Mapping) and depth:
        for member in islice(value.values(), _MEMBERS):
            yield from _parts(member, depth - 1)


def _sample(flat: Any) -> bytes:
    return bytes(flat[:: (len(flat) // _SAMPLES) | 1].tobytes())
