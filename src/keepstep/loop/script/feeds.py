"""Telling whether an iterator that feeds the steps has a place in its data that a resume loses.

One that draws from a DataLoader is none of these: that is followed, or named, as it is drawn from.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from keepstep.loop.script import bytecode, live
from keepstep.loop.script.source import Site

_MOST_REACHED, _MOST_MEMBERS, _DEEPEST = 2_000, 64, 6
_WITHOUT_PLACE = (itertools.repeat, type(iter(int, 0)))


class Feed:
    """An object outside ``state`` that training takes its batches from."""

    def __init__(self, name: str, site: Site, value: Any, saved: live.SavedObjects) -> None:
        self.name, self.site = name, site
        self._generator: Callable[[], Any] = lambda: None
        """A generator shows what it draws from only once it has begun."""
        self._is_lost = False
        if isinstance(value, GeneratorType) and not _has_begun(value):
            self._generator = weakref.ref(value)
        else:
            self._is_lost = _has_place(value, saved)

    def is_lost(self, saved: Callable[[], live.SavedObjects]) -> bool:
        if (generator := self._generator()) is not None and _has_begun(generator):
            self._is_lost, self._generator = _has_place(generator, saved()), lambda: None
        return self._is_lost

    def describe(self) -> str:
        return (
            f"{self.site}: the place in `{self.name}` is not saved, so a resume starts its batches "
            f"over. Loop over run.batches({self.name}), or keep the place in an object in state"
        )


def _has_place(value: Any, saved: live.SavedObjects) -> bool:
    reached = list(itertools.islice(_reached_from(value), _MOST_REACHED))
    if any(_is_followed(each, saved) for each in reached):
        return False
    if not issubclass(type(value), Iterator):
        return True
    has_own_rng = any(live.is_rng(x) and not saved.value(x).saved for x in reached)
    return has_own_rng or any(_moves_on(x) for x in reached if issubclass(type(x), Iterator))


def _is_followed(value: Any, saved: live.SavedObjects) -> bool:
    """Return whether an object may have the place, and is saved or watched in another way."""
    kind = type(value)
    if isinstance(value, GeneratorType) and not _has_begun(value):
        return True
    if any("DataLoader" in each.__name__ for each in kind.__mro__):
        return True
    is_data = live.is_array(value) or live.is_rng(value) or live.is_atom(value)
    is_ours = str(kind.__module__).startswith("keepstep.")
    return is_ours or (not is_data and bool(saved.value(value).saved))


def _moves_on(iterator: Any) -> bool:
    """Return whether an iterator's next item depends on how many it has given."""
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame
        return frame is not None and bytecode.counts_in_loop(frame.f_code, frame.f_lasti)
    if isinstance(method := inspect.getattr_static(iterator, "__next__"), FunctionType):
        return any(name.startswith("self.") for name in bytecode.updated_by(method.__code__))
    return not isinstance(iterator, _WITHOUT_PLACE)


def _has_begun(generator: Any) -> bool:
    return inspect.getgeneratorstate(generator) != inspect.GEN_CREATED


def _reached_from(root: Any) -> Iterator[Any]:
    waiting, seen = [(root, 0)], set()
    for value, depth in waiting:
        is_globals = type(value) is dict and ("__builtins__" in value or "__import__" in value)
        is_code = issubclass(type(value), type | ModuleType | FunctionType)
        if id(value) in seen or is_globals or is_code:
            continue
        seen.add(id(value))
        yield value
        if depth < _DEEPEST and not live.is_array(value):
            is_sequence = type(value) in (list, tuple)
            inside = value[:_MOST_MEMBERS] if is_sequence else gc.get_referents(value)
            waiting += ((each, depth + 1) for each in inside[:_MOST_MEMBERS])
