"""Shows the entries of ``hparams`` as attributes, to save each once training changes it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from keepstep.format import scalars
from keepstep.format.secrets import masked

_DEPTH = 8


class Entries:
    """The entries of an object's ``hparams``, at any depth. Slashes join the keys of each."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(_flat(self._owner.hparams, "", _DEPTH))

    def set(self, name: str, value: Any) -> None:
        holder, key = self._place(name)
        holder[key] = value

    def delete(self, name: str) -> None:
        holder, key = self._place(name)
        if key in holder:
            del holder[key]

    def _place(self, name: str) -> tuple[Any, str]:
        holder, (*path, key) = self._owner.hparams, name.split("/")
        for step in path:
            if holder.get(step) is None:
                holder[step] = {}
            holder = vars(inner) if isinstance(inner := holder[step], Namespace) else inner
        return holder, key


def _flat(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    value = scalars.as_written(value) if scalars.is_omegaconf(value) else value
    inside = vars(value) if isinstance(value, Namespace) else value
    if isinstance(inside, Mapping) and depth and (not name or all(map(_is_name, inside))):
        for key in filter(_is_name, inside):
            yield from _flat(inside[key], f"{name}/{key}" if name else key, depth - 1)
    elif isinstance(value, str):  # A secret is never stored, so it must not seem to change.
        entry = {name.rpartition("/")[2]: value}
        yield name, value if masked(entry) == entry else None
    elif not isinstance(value, Module):
        yield name, value


def _is_name(key: object) -> bool:
    return isinstance(key, str) and bool(key) and "/" not in key
