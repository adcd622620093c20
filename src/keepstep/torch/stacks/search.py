"""Finding a library's object that the script has, but has left out of ``state``."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any


def in_memory(kinds: tuple[type[Any], ...]) -> list[Any]:
    """Return all instances of ``kinds``, but for those that ``gc.freeze`` has hidden."""
    # isinstance would wake lazy proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)] if kinds else []


def in_script(kinds: tuple[type[Any], ...], objects: Iterable[Any]) -> list[Any]:
    """Return the ``kinds`` among the callers' variables, their attributes and the ``objects``'."""
    found = {}
    for value in (*objects, *_variables()) if kinds else ():
        for each in (value, *_attributes(value)):
            if issubclass(type(each), kinds):
                found[id(each)] = each
    return list(found.values())


def _variables() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("keepstep."):
            yield from (*frame.f_locals.values(), *frame.f_globals.values())
        frame = frame.f_back


def _attributes(value: Any) -> list[Any]:
    with suppress(AttributeError, TypeError):
        if not issubclass(type(value), type | ModuleType):
            return list(object.__getattribute__(value, "__dict__").values())
    return []
