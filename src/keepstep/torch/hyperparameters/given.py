"""Reading the settings of optimizers, schedulers and other objects, as the script gives them."""

from __future__ import annotations

import dis
import re
import reprlib
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.objects.plain import PlainObject
from keepstep.torch import private
from keepstep.torch.rng import CpuRngSet
from keepstep.torch.stacks.layouts import is_zero_redundancy
from keepstep.torch.state import small_state
from keepstep.torch.state.gradients import held_by, optimizers_in
from keepstep.torch.state.objects import State, kind_of, state_dict_has_effects

Entry = dict[str, Any]
"""One object's settings as ``values``, and its ``age``: how many steps it had taken by then."""

_NO_SETTING = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_BY_CHANCE = re.compile(r"(?i)seed|rand|rng|offset|time|stamp|start|(?<![a-z])(p?id|port|hash)$")
_LONGEST = 64
_SAMPLED = sorted({int(1.5**power) - 1 for power in range(36)})
_EFFECTS = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
_CALLS_WITH_EFFECTS = {"next", "pop", "popleft", "append", "send", "print"}

_earlier: dict[int, tuple[str, Entry, Entry]] = {}
"""For each object that a run has held in this process: the run, and its first and last entry."""


def holders(state: State) -> dict[str, Any]:
    """Return the objects in ``state`` that have settings, by name."""
    found: dict[str, Any] = dict(optimizers_in(state))
    inner = {id(each.optim) for each in found.values() if is_zero_redundancy(each)}
    found = {name: each for name, each in found.items() if id(each) not in inner}
    for name, value in state.items():
        inside = [each for each in held_by(value) if isinstance(each, LRScheduler)]
        found.update((f"{name}.scheduler {number}", each) for number, each in enumerate(inside))
        if kind_of(value) == "object" and not state_dict_has_effects(value):
            found[name] = value
    nested = {id(part) for each in found.values() for part in parts_of(each)[1:]}
    first = {id(each): name for name, each in reversed(found.items()) if id(each) not in nested}
    return {name: each for name, each in found.items() if first.get(id(each)) == name}


def parts_of(scheduler: Any) -> list[Any]:
    """Return ``scheduler`` and all the schedulers that it chains."""
    inner = private.chained(scheduler) if isinstance(scheduler, LRScheduler) else ()
    return [scheduler, *(part for each in inner for part in parts_of(each))]


def read(holder: Any) -> Entry:
    """Return the current settings of an optimizer, a scheduler or a custom object."""
    if isinstance(holder, Optimizer):
        values = [_settings(group, _NO_SETTING) for group in holder.param_groups]
        return {"values": values, "age": _updates(holder)}
    if isinstance(holder, LRScheduler):
        state = small_state.schedule_of(holder)
        return {"values": state, "age": steps_in(state), "factors": _factors(holder)}
    is_plain = isinstance(holder, PlainObject)
    state = holder.settings() if is_plain else holder.state_dict()
    found = _settings(state, ()) if isinstance(state, Mapping) else {}
    schedules = any(isinstance(each, Optimizer) for each in held_by(holder))
    # A seed or a time that the script draws anew at each launch is meant to be restored.
    return {
        "values": {
            key: value
            for key, value in found.items()
            if schedules or is_plain or isinstance(value, Number)
            if not _BY_CHANCE.search(key)
            and not (isinstance(value, int | float) and 1e9 < value < 1e30)
            if is_plain or not isinstance(value, str)
        },
        "age": 0,
    }


def as_given(named: Mapping[str, Any], place: str) -> dict[str, Entry]:
    """Return the settings that the script gives to the objects, for the run in ``place``.

    A notebook may enter a run again with trained objects. Then only what it has set since it left
    the run counts as new.
    """
    known = {name for name, each in named.items() if _earlier.get(id(each), ("",))[0] == place}
    given = {}
    for name, holder in named.items():
        given[name] = now = read(holder)
        if name in known:
            _, first, left = _earlier[id(holder)]
            values = first["values"]
            if now["age"] == left["age"] and len(known) == len(named):  # The objects are intact.
                values = _edited(values, left["values"], now["values"])
            given[name] = {**first, "values": values}
    return given


def remember(named: Mapping[str, Any], given: Mapping[str, Entry], place: str) -> None:
    """Keep the objects' settings as the run is left, for the next ``as_given`` in this process."""
    for name, holder in named.items():
        with suppress(Exception):  # The run may be ending because the device has failed.
            left = read(holder)
            if id(holder) not in _earlier:
                weakref.finalize(holder, _earlier.pop, id(holder), None)
            _earlier[id(holder)] = place, given[name], left


def steps_in(schedule: Mapping[str, Any]) -> int:
    """Return the number of steps that a scheduler with this state has taken."""
    inner = schedule.get("_schedulers") or [{"last_epoch": 0}]
    return int(schedule["last_epoch"]) if "last_epoch" in schedule else steps_in(inner[0])


def plain(value: Any) -> Any:
    """Convert tensors and all sequences to Python's numbers and lists, for comparing."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(plain, value))
    return "nan" if isinstance(value, float) and value != value else value


def differ(one: Any, other: Any) -> bool:
    return bool(plain(one) != plain(other))


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of ``new`` for which ``old`` has another value."""
    return {key: new[key] for key in new if key in old and differ(old[key], new[key])}


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else reprlib.repr(plain(value))


def _settings(values: Mapping[Any, Any], but: Any) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        is_small = isinstance(value, Sequence) and len(value) <= _LONGEST
        if not isinstance(key, str) or key in but:
            continue
        if isinstance(value, torch.Tensor | np.generic) and not value.ndim and "lr" in key:
            found[key] = value.item()
        elif type(value) in (bool, int, float, str, type(None)):
            found[key] = value
        elif isinstance(value, np.number):
            found[key] = value.item()
        elif is_small and all(isinstance(each, int | float) for each in value):
            found[key] = (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return found


def _updates(optimizer: Optimizer) -> float:
    for kept in getattr(optimizer, "state", {}).values():
        step = kept.get("step", 1) if isinstance(kept, dict) and kept else 0
        return float(step) if isinstance(step, int | float | torch.Tensor) else 1.0
    return 0.0


def _factors(scheduler: LRScheduler) -> list[list[float | None]]:
    """Sample the scheduler's functions at some steps, as no state dict holds a function."""
    functions = (f for part in parts_of(scheduler) for f in getattr(part, "lr_lambdas", ()))
    distinct = list(filter(_is_pure, {id(each): each for each in functions}.values()))
    with CpuRngSet().preserved():
        return [[_value(each, step) for step in _SAMPLED] for each in distinct]


def _is_pure(function: Any) -> bool:
    """Return whether a function's own code shows no side effect that sampling would cause."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None or not _CALLS_WITH_EFFECTS.isdisjoint(code.co_names):
        return False
    return not any(each.opname in _EFFECTS for each in dis.get_instructions(code))


def _value(function: Any, step: int) -> float | None:
    try:
        return float(function(step))
    except Exception:  # The step lies beyond the schedule.
        return None


def _edited(first: Any, left: Any, now: Any) -> Any:
    """Return the ``first`` settings, with the script's edits between ``left`` and ``now``."""
    if isinstance(first, list):
        return list(map(_edited, first, left, now))
    values = dict(first)
    for key in first.keys() & left.keys() & now.keys():
        if differ(left[key], now[key]):
            is_decayed = key == "lr" and left[key]
            values[key] = first[key] * now[key] / left[key] if is_decayed else now[key]
    return values
