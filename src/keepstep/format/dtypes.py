"""The element types of stored tensors, by the names that torch and NumPy give them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
"""A flat array of bytes."""


@dataclass(frozen=True)
class DType:
    """An element type: its size in bytes, and how safetensors stores it."""

    size: int
    code: str
    """The safetensors type that holds it."""
    parts: int = 1
    """How many elements of type ``code`` make one element, where safetensors lacks the type."""
    exponent: tuple[int, int] | None = None
    """For IEEE floats: the bytes in one real number, and the bits of its infinity."""


NAN = "NaN"
IN_CACHE = 1 << 19
"""Bytes that stay in a core's own cache from one pass over them to the next."""
_HALF, _SINGLE, _DOUBLE = (2, 0x7C00), (4, 0x7F800000), (8, 0x7FF << 52)

DTYPES: dict[str, DType] = {
    "bool": DType(1, "BOOL"),
    **{f"int{bits}": DType(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    "float16": DType(2, "F16", exponent=_HALF),
    "bfloat16": DType(2, "BF16", exponent=(2, 0x7F80)),
    "float32": DType(4, "F32", exponent=_SINGLE),
    "float64": DType(8, "F64", exponent=_DOUBLE),
    "complex32": DType(4, "F16", parts=2, exponent=_HALF),
    "complex64": DType(8, "C64", exponent=_SINGLE),
    "complex128": DType(16, "F64", parts=2, exponent=_DOUBLE),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "bits16": DType(2, "U16"),
    **{
        name: DType(1, "U8")
        for name in (
            *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
            *("bits8", "bits1x8", "bits2x4", "bits4x2"),
            *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
        )
    },
}


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return DTYPES[dtype].size * math.prod(shape)


def as_numbers(dtype: str, data: Bytes) -> NDArray[Any] | None:
    """Return ``data`` as an array that NumPy can compute with; None for float8 and bit types."""
    if dtype == "bfloat16":
        widened: NDArray[Any] = data.view("<u2").astype("<u4") << 16
        return widened.view("<f4")
    if dtype == "complex32":
        return data.view("<f2").astype("<f4").view("<c8")
    return data.view(dtype) if dtype == "bool" or dtype in np.sctypeDict else None


def find_non_finite(dtype: str, data: Bytes) -> str:
    """Return ``"NaN"`` if any element is NaN, else ``"infinity"`` if any is infinite, else ``""``.

    One-byte types always count as finite.
    """
    exponent = DTYPES[dtype].exponent
    if exponent is None or not data.size:
        return ""
    size, infinity = exponent
    # As integers, inf and NaN are the largest positive values, or with the sign bit the largest
    # unsigned ones. Two reductions need no temporary, and work for bfloat16, which NumPy lacks.
    largest = 0
    for at in range(0, data.size, IN_CACHE):
        part = data[at : at + IN_CACHE]
        positive, negative = int(part.view(f"<i{size}").max()), int(part.view(f"<u{size}").max())
        largest = max(largest, positive, negative - (1 << (8 * size - 1)))
    return NAN if largest > infinity else "infinity" if largest == infinity else ""
