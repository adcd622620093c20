"""How far an observed failure rate can be trusted."""

from __future__ import annotations

import functools
import math

CONFIDENCE = 0.9


def mtbf_bounds(failures: int, uptime: float) -> tuple[float, float | None]:
    """The exact (Garwood) confidence interval of the MTBF, if failures are independent.

    Without a failure there is no upper bound.
    """
    tail = (1 - CONFIDENCE) / 2
    low = uptime / _poisson_mean(failures, tail)
    return low, uptime / _poisson_mean(failures - 1, 1 - tail) if failures else None


@functools.lru_cache(maxsize=16)
def _poisson_mean(count: int, chance: float) -> float:
    """The mean at which ``count`` events or fewer have this ``chance``."""
    low, high = 0.0, 2.0 * count + 20
    for _ in range(40):
        mean = (low + high) / 2
        terms = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(count + 1))
        low, high = (mean, high) if sum(map(math.exp, terms)) > chance else (low, mean)
    return (low + high) / 2
