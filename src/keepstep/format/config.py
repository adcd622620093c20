"""Hyperparameters as plain JSON, and how two sets of them differ."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np

from keepstep._arguments import wrong
from keepstep.format import omegaconf

_MAX_DEPTH = 16
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ABSENT = object()
_SIZE = re.compile(
    r"(?i)\bn[gd]?f$|width|dim|hidden|chan|feat|filter|emb|d_model|class|label|vocab"
)
_NO_SIZE = re.compile(r"(?i)batch|epoch|worker|seed|step|interval")


def plain_config(config: object) -> dict[str, Any] | None:
    """A config is only compared and shown, so a value that JSON lacks is stored as its text."""
    if config is None:
        return None
    if _as_mapping(config) is None:
        raise wrong("config", "a mapping, a Namespace or a dataclass", config, of_type=True)
    plain: dict[str, Any] = _plain(config, 0)
    return plain


def config_changes(
    old: Mapping[str, Any] | None, new: Mapping[str, Any] | None, *, shared: bool = False
) -> list[str]:
    """With ``shared``, a setting that only one side has is no change."""
    if old is None or new is None:
        return []
    pairs = (pair for pair in _pairs(old, new) if not (shared and _ABSENT in pair))
    return [_change(key, before, after) for key, before, after in pairs if before != after]


def scaled_settings(
    sizes: Collection[tuple[int, int]], old: Mapping[str, Any] | None, new: Mapping[str, Any] | None
) -> list[str]:
    """The settings that would explain axes which have changed from one size to another.

    Where only one side has a setting, it is a guess, and is made only for the name of a size.
    """
    ratios = {Fraction(*pair) for pair in sizes}
    known, guesses = [], []
    exact = []
    for key, before, after in _pairs(old or {}, new or {}) if len(ratios) == 1 else ():
        (ratio,) = ratios
        if _is_count(before) and _is_count(after):
            if Fraction(before, after) == ratio and not _NO_SIZE.search(key):
                known.append(_change(key, before, after))
        elif not _SIZE.search(key) or _NO_SIZE.search(key):
            continue
        elif before is _ABSENT and _divides(after, [here for _, here in sizes], ratio):
            guesses.append(f"config `{key}` is {after}: was it {after * ratio}?")
            exact += guesses[-1:] if all(after == here for _, here in sizes) else []
        elif after is _ABSENT and _divides(before, [there for there, _ in sizes], 1 / ratio):
            guesses.append(f"config `{key}` was {before}: is it {before / ratio} now?")
            exact += guesses[-1:] if all(before == there for there, _ in sizes) else []
    return known[:3] or (exact or guesses)[:2]


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _divides(value: Any, sizes: list[int], ratio: Fraction) -> bool:
    fits = _is_count(value) and (value * ratio).denominator == 1
    return fits and not any(size % value for size in sizes)


def _pairs(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for key in {**old, **new}:
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _pairs(before, after, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", before, after


def _change(key: str, before: object, after: object) -> str:
    return f"config `{key}` was {_show(before)} and is now {_show(after)}"


def _show(value: object) -> str:
    if value is _ABSENT:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _as_mapping(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return None


def _plain(value: Any, depth: int) -> Any:
    if omegaconf.is_container(value):
        value = omegaconf.as_written(value)
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        value = value.tolist()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if depth > _MAX_DEPTH:
        return "..."
    if (mapping := _as_mapping(value)) is not None:
        return {str(key): _plain(item, depth + 1) for key, item in mapping.items()}
    if isinstance(value, Set):
        return sorted((_plain(item, depth + 1) for item in value), key=json.dumps)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [_plain(item, depth + 1) for item in value]
    return _ADDRESS.sub("", repr(value))
