"""Restoring ``run.vars`` in place, so that the script's references to its contents stay valid."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keepstep.objects.kinds import SCALARS

Overwrite = Callable[[Any, Any], bool]
"""Copies its second argument, a framework's tensor, into its first. Returns False if it cannot."""


def scalars_in(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in mapping.items() if type(value) in SCALARS}


def refill(live: Any, saved: Any, overwrite: Overwrite = lambda live, saved: False) -> Any:
    """Make ``live`` equal to ``saved`` and return it, or return ``saved`` if that cannot be done.

    A script may hold ``losses = run.vars["losses"]``, and ``losses`` must remain the list that is
    saved.
    """
    return _refill(live, saved, set(), overwrite)


def _refill(live: Any, saved: Any, used: set[int], overwrite: Overwrite) -> Any:
    if type(live) is not type(saved) or id(live) in used:
        return saved
    used.add(id(live))
    if isinstance(live, dict):
        items = {k: _refill(live.get(k), v, used, overwrite) for k, v in saved.items()}
        live.clear()
        for key, item in items.items():
            live[key] = item
    elif isinstance(live, list):
        paired = [_refill(old, new, used, overwrite) for old, new in zip(live, saved, strict=False)]
        live[:] = [*paired, *saved[len(paired) :]]
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, deque) and live.maxlen == saved.maxlen:
        live.clear()
        live.extend(saved)
    elif isinstance(live, np.ndarray) and live.flags.owndata and live.flags.writeable:
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved
        live[...] = saved
    elif not overwrite(live, saved):
        return saved
    return live
