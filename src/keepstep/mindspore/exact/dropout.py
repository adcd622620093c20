"""Computes dropout's masks on the CPU from a count of calls, so that a resume can continue them.

MindSpore's kernel has a generator that can be neither read nor set. Its threads also share that
generator without a lock, so from the sixth call on, even two uninterrupted runs differ. The
generator is ``minstd_rand0``, seeded with a Philox hash of the operator's seeds and stepped once
for each element, and any stretch of it can be computed directly. So these masks are the ones that
the kernel gives with one thread, and a resume costs the same at any step.
"""

from __future__ import annotations

import functools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, float16, float32, nn, ops

_MODULUS, _MULTIPLIER = 2**31 - 1, 16807
_CHUNK = 1 << 14
_WORD = 1 << 32


class Masks:
    """The masks of one operator. Like MindSpore's kernels, each form of input has its own count."""

    def __init__(self, keep_prob: float, seeds: tuple[int, int], axes: int | None = None) -> None:
        """With ``axes``, only so many leading axes vary, so that whole channels are dropped."""
        self.keep_prob = keep_prob
        self.calls: Counter[str] = Counter()
        self.graph_runs: Callable[[], int] | None = None
        """Replaces ``calls`` in graph mode, where each call in a graph has its own kernel."""
        self._axes = axes
        self.seed(seeds)
        # The kernel keeps an element if float32(state - 1) / 2**31 is less than keep_prob.
        limit = np.float32(keep_prob) * np.float32(2**31)
        self._most = bisect_left(range(_MODULUS), limit, key=np.float32)

    def seed(self, seeds: tuple[int, int]) -> None:
        self._first = _philox(*seeds) % _MODULUS or 1

    def next(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an array that has 1 for each element to keep, and 0 for the others."""
        if self.graph_runs is None:
            form = _form(dtype, shape)
            earlier, self.calls[form] = self.calls[form], self.calls[form] + 1
        else:
            earlier = self.graph_runs()
        varying = shape[: self._axes]
        mask = np.empty(size := math.prod(varying), dtype)
        state = self._first * pow(_MULTIPLIER, earlier * size, _MODULUS) % _MODULUS
        for start in range(0, size, _CHUNK):
            states = _powers()[: size - start] * np.uint64(state)
            states -= states // np.uint64(_MODULUS) * np.uint64(_MODULUS)  # Faster than %.
            mask[start : start + _CHUNK], state = states <= self._most, int(states[-1])
        mask = mask.reshape(varying + (1,) * (len(shape) - len(varying)))
        return mask if varying == shape else np.broadcast_to(mask, shape).copy()


class Dropout(nn.Cell):  # type: ignore[misc,unused-ignore]
    """Takes the place of a dropout operator, and like it returns the output and the mask."""

    def __init__(self, masks: Masks, gives_mask: bool = True) -> None:
        """Without ``gives_mask``, the second result may be anything, which saves an operation."""
        super().__init__(auto_prefix=False)

        def dropout_mask(x: Any) -> Any:
            return masks.next(x.shape, x.dtype)

        self.next_mask = masks.next
        self.mask_in_graph = ops.Custom(dropout_mask, lambda x: x, lambda x: x, "pyfunc")
        self.scale = Tensor(np.float32(1) / np.float32(masks.keep_prob))
        self.keep_prob = masks.keep_prob
        self.mul = ops.Mul()
        self.factor = None if gives_mask else np.float32(1) / np.float32(masks.keep_prob)

    def __call__(self, x: Any) -> Any:
        """Run outside a graph. The compiler reads ``construct`` instead."""
        mask = self.next_mask(x.shape, dtype := _numpy_type(x.dtype))
        if self.factor is None or dtype != np.float32:
            return self.masked(x, Tensor(mask))
        mask *= self.factor
        return self.mul(x, Tensor.from_numpy(mask)), None

    def construct(self, x: Any) -> Any:
        return self.masked(x, ops.stop_gradient(self.mask_in_graph(ops.stop_gradient(x))))

    def masked(self, x: Any, mask: Any) -> Any:
        if x.dtype == float32:
            return self.mul(self.mul(x, mask), self.scale), mask
        wide = float32 if x.dtype == float16 else x.dtype  # The kernel rounds only once.
        scaled = self.mul(ops.cast(self.mul(x, mask), wide), ops.cast(self.scale, wide))
        return ops.cast(scaled, x.dtype), mask


@functools.cache
def _numpy_type(dtype: Any) -> Any:
    return np.dtype(str(dtype).lower())


@functools.lru_cache(1024)
def _form(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype}{shape}"


@functools.cache
def _powers() -> Any:
    """Return the factors that take the generator 1, 2, 3 and so on elements ahead."""
    powers = np.array([_MULTIPLIER], np.uint64)
    while len(powers) < _CHUNK:
        powers = np.concatenate([powers, powers * powers[-1] % np.uint64(_MODULUS)])
    return powers


def _philox(seed0: int, seed1: int) -> int:
    """Return what MindSpore's ``random::GetSeed`` does."""
    (b, a), (d, c) = divmod(seed0 % _WORD**2, _WORD), divmod(seed1 % _WORD**2, _WORD)
    key0, key1 = 0x3EC8F720, 0x02461E29
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, _WORD), divmod(c * 0xCD9E8D57, _WORD)
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) % _WORD, (key1 + 0xBB67AE85) % _WORD
    return b * _WORD + a
