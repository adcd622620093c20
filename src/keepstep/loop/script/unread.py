"""Watching the variables that functions count in, where the trace does not get to those functions.

A hook, a module's ``forward``, a library's callback or a function without source may update a
global or a closure's variable. Its bytecode shows that it may, and the value shows that it has.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from keepstep.loop.script import live, words
from keepstep.loop.script.source import Sources, variables_of

_STORES = {dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_DEREF"]}
_MOST_VALUES = 20_000


class Updated(NamedTuple):
    """A variable that a function reads and then sets."""

    name: str
    site: str
    home: dict[str, Any] | CellType

    def sign(self) -> object:
        """Return a value that differs once a number or a tensor in the variable is replaced."""
        value = None
        with suppress(ValueError):  # The cell is empty.
            home = self.home
            value = home.get(self.name) if isinstance(home, dict) else home.cell_contents
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return repr(value) if is_number else id(value) if live.is_array(value) else None


class UnreadVariables:
    """Names the variables that have changed since the first loop was entered."""

    def __init__(self, caller: FrameType) -> None:
        sources = Sources(caller)
        roots = [*variables_of(caller).values(), *caller.f_globals.values()]
        found = (x for each in _functions(roots, sources) for x in _updated_by(each))
        self._watched = {(id(x.home), x.name): (x, x.sign()) for x in found}

    def changed(self, judged: set[str]) -> list[Updated]:
        """Return each such variable once, unless its name is among those that a trace has set."""
        found = []
        for key, (variable, before) in list(self._watched.items()):
            if variable.name in judged or before is None:  # None is how a cache starts.
                del self._watched[key]
            elif variable.sign() != before:
                found.append(self._watched.pop(key)[0])
        return found


def _functions(roots: Iterable[Any], sources: Sources) -> Iterator[FunctionType]:
    """Yield the script's own functions and methods that ``roots`` lead to."""
    waiting, seen = list(roots), set()
    for value in islice(waiting, _MOST_VALUES):
        if not issubclass(type(value), FunctionType | ModuleType | type) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if sources.is_own(value.__code__, value.__globals__):
                yield value
                if id(value.__globals__) not in seen:
                    seen.add(id(value.__globals__))
                    waiting += value.__globals__.values()
        elif isinstance(value, type):
            members = [x for x in vars(value).values() if type(x) is FunctionType]
            waiting += members if members and _is_own(members[0], sources) else ()
        elif sources.is_own_module(value):
            waiting += vars(value).values()


def _is_own(function: FunctionType, sources: Sources) -> bool:
    return sources.is_own(function.__code__, function.__globals__)


def _updated_by(function: FunctionType) -> Iterator[Updated]:
    code = function.__code__
    if _STORES.isdisjoint(code.co_code[::2]) or not words.CLOCKS.isdisjoint(code.co_names):
        return
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    read = set()
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            read.add(each.argval)
        elif each.opcode in _STORES and each.argval in read:
            home = function.__globals__ if each.opname == "STORE_GLOBAL" else cells.get(each.argval)
            if home is not None:
                yield Updated(each.argval, f"{code.co_filename}:{code.co_firstlineno}", home)
