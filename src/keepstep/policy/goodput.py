"""What a save period is expected to yield under exponential failures. All times are seconds."""

from __future__ import annotations

import math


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


def waste(
    period: float,
    save_cost: float,
    mtbf: float,
    *,
    write_time: float = 0.0,
    recovery: float = 0.0,
    downtime: float = 0.0,
) -> float:
    """The share of wall time that is not useful work.

    With no ``recovery`` or ``downtime`` it is what the period decides: saving and lost work.
    """
    kept = goodput(
        period, save_cost, mtbf, write_time=write_time, recovery=recovery, downtime=downtime
    )
    return max(0.0, 1 - kept)
