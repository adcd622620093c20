"""Regions of a tensor, and copies between the row-major buffers that hold them.

A box with one axis, in a tensor that has more, is a *run* of its elements in row-major order. That
is what a rank holds of a flattened parameter. A run can be compared with runs and with whole rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from keepstep.format.dtypes import Bytes


class Box(NamedTuple):
    """A rectangular region of a tensor, such as one shard: its first index and its shape."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...]) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def as_run(self) -> Box:
        """Return the elements of this box, which must be made of whole rows, as a run."""
        return Box((sum(self.origin[:1]) * math.prod(self.shape[1:]),), (self.volume,))

    def overlap(self, other: Box) -> Box | None:
        if len(self.shape) != len(other.shape):
            return self.as_run().overlap(other.as_run())
        origin, shape = [], []
        for a, n, b, m in zip(*self, *other, strict=True):
            first, stop = max(a, b), min(a + n, b + m)
            if stop <= first:
                return None
            origin.append(first)
            shape.append(stop - first)
        return Box(tuple(origin), tuple(shape))

    def rows_of(self, inner: Box) -> Box:
        """Return the whole rows of this box that ``inner`` touches, which are contiguous."""
        if len(inner.shape) != len(self.shape):
            return inner
        return Box((*inner.origin[:1], *self.origin[1:]), (*inner.shape[:1], *self.shape[1:]))

    def span_of(self, rows: Box, element_size: int) -> tuple[int, int]:
        """Return the start and end offsets of ``rows`` in this box's buffer."""
        if len(rows.shape) != len(self.shape):
            return self.as_run().span_of(rows, element_size)
        if not self.shape:
            return 0, element_size
        row = element_size * math.prod(self.shape[1:])
        first = rows.origin[0] - self.origin[0]
        return first * row, (first + rows.shape[0]) * row


def are_comparable(boxes: Sequence[Box], shape: tuple[int, ...]) -> bool:
    """Return whether the overlaps of ``boxes`` are boxes: a run's with part of a row are not."""
    others = [box for box in boxes if len(box.shape) == len(shape)]
    return len(others) == len(boxes) or all(box.shape[1:] == shape[1:] for box in others)


def is_grid(boxes: Sequence[Box], shape: tuple[int, ...]) -> bool:
    """Return whether ``boxes`` are distinct cells of one grid inside ``shape``, as in a mesh."""
    if len(shape) > 1 and all(len(box.shape) == 1 for box in boxes):
        shape = (math.prod(shape),)
    if any(len(box.origin) != len(shape) or len(box.shape) != len(shape) for box in boxes):
        return False
    for axis, length in enumerate(shape):
        spans = sorted({(box.origin[axis], box.shape[axis]) for box in boxes})
        if any(at + n > following for (at, n), (following, _) in pairwise([*spans, (length, 0)])):
            return False
    return len(set(boxes)) == len(boxes)


def copy_overlap(element_size: int, source: Box, data: Bytes, target: Box, into: Bytes) -> None:
    """Copy the elements that both boxes cover from ``data`` to ``into``."""
    if len(source.shape) != len(target.shape):
        source, target = source.as_run(), target.as_run()
    if (shared := source.overlap(target)) is not None:
        _cut(into, target, shared, element_size)[...] = _cut(data, source, shared, element_size)


def _cut(data: Bytes, outer: Box, inner: Box, element_size: int) -> NDArray[Any]:
    ranges = zip(outer.origin, inner.origin, inner.shape, strict=True)
    index = tuple(slice(at - base, at - base + n) for base, at, n in ranges)
    return data.reshape(*outer.shape, element_size)[index]
