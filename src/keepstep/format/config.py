"""Hyperparameters as plain JSON, and how two sets of them differ."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import numpy as np

from keepstep._arguments import wrong

_MAX_DEPTH = 16
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ABSENT = object()


def plain_config(config: object) -> dict[str, Any] | None:
    """A config is only compared and shown, so a value that JSON lacks is stored as its text."""
    if config is None:
        return None
    if _as_mapping(config) is None:
        raise wrong("config", "a mapping, a Namespace or a dataclass", config, of_type=True)
    plain: dict[str, Any] = _plain(config, 0)
    return plain


def config_changes(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> list[str]:
    if old is None or new is None:
        return []
    return list(_changes(old, new, ""))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key in {**old, **new}:
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"config `{prefix}{key}` was {_show(before)} and is now {_show(after)}"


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
