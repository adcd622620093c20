"""The mathematics behind the policies: best save periods, goodput and estimates of the MTBF.

All times are in seconds. The MTBF is the mean time between failures, which are assumed to be
exponentially distributed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

_MEMORY = 0.9
"""The weight that earlier failures keep at each new one."""
_USUAL_MTBF = 500
"""In multiples of the save cost. At this MTBF the best period spends about 3% on saving."""
_SHARE_AT_RISK = 0.25
_NOT_WORTH_A_SAVE = 2.0
_PRIOR_LOSS_MTBF = 3600.0
_UPLOAD_BUDGET = 3
_LEAST_UPLOAD_COST = 0.05
"""As a share of an upload's time. A smaller cost is lost in the noise of the step times."""
_CHEAPEST_UPLOAD = 1e-3
CONFIDENCE = 0.9


def budget_period(save_cost: float, percent: float) -> float:
    """The training time between saves at which saving takes ``percent`` of wall time."""
    return 100 * save_cost / percent - save_cost


def first_order_period(save_cost: float, mtbf: float) -> float:
    """Young's (1974) approximation of the period that wastes least."""
    return math.sqrt(2 * save_cost * mtbf)


def optimal_period(save_cost: float, mtbf: float) -> float:
    """The period ``x * mtbf`` that wastes least: ``-x - log(1 - x) = save_cost / mtbf``."""
    if save_cost <= 0 or mtbf <= 0:
        return 0.0
    ratio = save_cost / mtbf
    if ratio < 1e-10:  # The equation cancels to rounding error here; its series does not.
        return first_order_period(save_cost, mtbf) - 2 * save_cost / 3
    if ratio > 40:
        return mtbf
    # With y = -log(1 - x) it is convex and has no pole, so Newton's method cannot stray.
    y = math.sqrt(2 * ratio) + ratio
    for _ in range(12):
        y -= (y + math.expm1(-y) - ratio) / -math.expm1(-y)
    return -math.expm1(-y) * mtbf


def new_run_period(uptime: float) -> float:
    """Return the longest period for a new run, which has only shown that it can last ``uptime``.

    Such periods grow geometrically, so they add only a few saves to a whole run.
    """
    return max(_NOT_WORTH_A_SAVE, _SHARE_AT_RISK * uptime)


def upload_period(cost: float, seconds: float, losses: Sequence[float], uptime: float) -> float:
    """Return the time between two uploads to a mirror, each of which takes ``seconds``.

    ``cost`` is the training time that one loses. ``losses`` are the uptimes that ended in a failure
    which lost the run directory, and ``uptime`` is the time since the last.

    The prior is that of all failures, as if each lost the directory. Until the first loss, uploads
    keep to a budget, and within that the mirror has at least half of the run.
    """
    cost = max(cost, _LEAST_UPLOAD_COST * seconds, _CHEAPEST_UPLOAD)
    mtbf = loss_mtbf(cost, losses, uptime)
    period = optimal_period(cost, mtbf)
    if not losses:
        period = min(period, max(_NOT_WORTH_A_SAVE, uptime / 2))
        period = max(period, budget_period(cost, _UPLOAD_BUDGET))
    return max(period, seconds)


def loss_mtbf(cost: float, losses: Sequence[float], uptime: float) -> float:
    """Estimate the mean time between the failures that lose the run directory."""
    prior = scaled_prior(_PRIOR_LOSS_MTBF, cost) if losses else _PRIOR_LOSS_MTBF
    return estimate_mtbf(losses, uptime, prior) or prior


def scaled_prior(prior: float, save_cost: float) -> float:
    """Return the prior MTBF to use after a failure, when it only guards against saving too often.

    Cheap saves need less of a guard. The geometric mean still gives weight to the user's figure.
    """
    return min(prior, math.sqrt(prior * _USUAL_MTBF * save_cost))


def estimate_mtbf(failures: Sequence[float], uptime: float, prior: float | None) -> float | None:
    """Estimate the mean time between failures, or return None if there is no evidence.

    Without a prior, this is the plain mean. With one, old failures fade. The prior counts as one
    failure, and each real failure halves that weight, but divides the prior's uptime by eight.
    Otherwise a prior that is too long would outweigh many short uptimes, whereas one that is too
    short is outweighed by a single long uptime.
    """
    if prior is None:
        return (sum(failures) + uptime) / len(failures) if failures else None
    count = exposure = 0.0
    for lifetime in failures:
        count = _MEMORY * count + 1
        exposure = _MEMORY * exposure + lifetime
    weight: float = 0.5 ** len(failures)
    return (weight**3 * prior + exposure + uptime) / (weight + count)


def mtbf_bounds(failures: int, uptime: float) -> tuple[float, float | None]:
    """The exact (Garwood) confidence interval of the MTBF, if failures are independent.

    Without a failure there is no upper bound.
    """
    tail = (1 - CONFIDENCE) / 2
    low = uptime / _poisson_mean(failures, tail)
    return low, uptime / _poisson_mean(failures - 1, 1 - tail) if failures else None


def goodput(
    period: float,
    save_cost: float,
    mtbf: float,
    *,
    write_time: float = 0.0,
    recovery: float = 0.0,
    downtime: float = 0.0,
) -> float:
    """The share of wall time that is useful work, with ``period`` of training between saves.

    ``recovery`` and ``downtime`` are for each failure. They and ``write_time`` lower the result,
    but do not move the best period. An infinite ``mtbf`` leaves only the cost of saving.
    """
    if period <= 0 or mtbf <= 0:
        return 0.0
    cycle = period + save_cost
    exposure = cycle / mtbf
    if exposure == 0:
        return period / cycle
    # T exp(-(R+L)/M) / ((M+D) (exp((T+C)/M) - 1)), arranged so that no term can overflow.
    survival = math.exp(-(recovery + write_time + cycle) / mtbf)
    return period * survival / ((mtbf + downtime) * -math.expm1(-exposure))


def waste(period: float, save_cost: float, mtbf: float, **delays: float) -> float:
    """The share of wall time that is not useful work. ``delays`` are the keywords of ``goodput``.

    Without ``recovery`` and ``downtime``, this is the part that the period decides: saving and lost
    work.
    """
    return max(0.0, 1 - goodput(period, save_cost, mtbf, **delays))


@functools.lru_cache(maxsize=16)
def _poisson_mean(count: int, chance: float) -> float:
    """The mean at which ``count`` events or fewer have this ``chance``."""
    low, high = 0.0, 2.0 * count + 20
    for _ in range(40):
        mean = (low + high) / 2
        terms = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(count + 1))
        low, high = (mean, high) if sum(map(math.exp, terms)) > chance else (low, mean)
    return (low + high) / 2
