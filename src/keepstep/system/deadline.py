"""Turns the ``deadline=`` argument into the Unix time by which the job must have exited."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from datetime import datetime
from typing import Any

from keepstep._arguments import Duration, argument_error, is_bare_number, require_seconds
from keepstep._log import warn
from keepstep.system.clock import Clock

SECONDS_TO_EXIT = 1.0
Deadline = Duration | datetime | None

_ACCEPTED = (
    'a duration such as "4h", a datetime, a time such as "2027-03-01T18:00", '
    '"auto" (the end of the SLURM job, if any) or None'
)
_SLURM_END = "SLURM_JOB_END_TIME"
_A_TIMESTAMP = 1e9


class Date(float):
    """A deadline that the user gave as a date. Unlike a duration, it also binds later launches."""


def end_time(deadline: Any, now: float) -> float | None:
    """Return ``deadline`` as a Unix time, or None for none. A duration starts at ``now``."""
    if deadline is None:
        return None
    if isinstance(deadline, datetime):
        return Date(deadline.timestamp())
    if isinstance(deadline, str):
        if deadline == "auto":
            return _slurm_end_time(now)
        if not is_bare_number(deadline):
            with suppress(ValueError):
                text = deadline.strip().replace("Z", "+00:00")
                return Date(datetime.fromisoformat(text).timestamp())
    duration = require_seconds("deadline", deadline, _ACCEPTED)
    if duration > _A_TIMESTAMP:
        accepted = "a duration (for a Unix time, pass datetime.fromtimestamp(...))"
        raise argument_error("deadline", accepted, deadline)
    return now + duration


def _slurm_end_time(now: float) -> float | None:
    text = os.environ.get(_SLURM_END, "").strip()
    if not text:
        return None
    if not is_bare_number(text) or float(text) <= now:
        # SLURM sets the variable once, at the start, so a job that outlives it has been extended.
        warn(f"{_SLURM_END}={text} is not a Unix time in the future, so no deadline is set")
        return None
    return float(text)


def seconds_until(end: float | None, clock: Clock) -> float:
    """Return how long a process may still wait, and yet exit before the Unix time ``end``."""
    return math.inf if end is None else end - clock.unix() - SECONDS_TO_EXIT
