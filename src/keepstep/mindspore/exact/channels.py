"""Masks for ``nn.Dropout1d``, and for the functions ``ops.dropout1d``, ``2d`` and ``3d``.

These make a new operator at each call, as ``ops.Dropout2D(p)(x)`` in a ``construct`` does. It has
no seed to move on a resume. So each gets masks that follow from the step, and from its place among
such calls in that step.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import mindspore
from mindspore import ops

from keepstep.mindspore import private
from keepstep.mindspore.exact.dropout import Dropout, Masks


class ChannelFunctions:
    """Makes the operators for those functions."""

    def __init__(self, steps_done: Callable[[], int]) -> None:
        self._steps_done = steps_done
        self._made: dict[tuple[int, float], Dropout] = {}
        self._calls = 0

    @property
    def are_used(self) -> bool:
        return bool(self._made)

    def installed(self) -> AbstractContextManager[None]:
        def make(keep_prob: float) -> Any:
            return self._next(keep_prob)

        # In a graph, this runs as each call is compiled.
        constant = ops.constexpr(make, reuse_result=False)

        def operator(keep_prob: float = 0.5) -> Any:  # There, a constexpr takes no keyword.
            return constant(keep_prob)

        return private.channel_operators_from(operator)

    def begin_step(self) -> None:
        self._calls = 0

    def _next(self, keep_prob: float) -> Any:
        if not 0 < keep_prob < 1:
            return _Constant(keep_prob)
        self._calls += 1
        if (key := (self._calls, keep_prob)) not in self._made:
            seeds = mindspore.get_seed() or 0, zlib.crc32(f"function {self._calls}".encode())
            masks = Masks(keep_prob, seeds, axes=2)
            masks.graph_runs = self._steps_done
            self._made[key] = Dropout(masks)
        return self._made[key]


class _Constant(mindspore.nn.Cell):  # type: ignore[misc,unused-ignore]
    """Keeps every channel, or none."""

    def __init__(self, keep_prob: float) -> None:
        super().__init__(auto_prefix=False)
        self.keeps = keep_prob > 0

    def construct(self, x: Any) -> Any:
        mask = ops.ones_like(x) if self.keeps else ops.zeros_like(x)
        return x * mask, mask
