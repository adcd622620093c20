"""What bytecode alone tells of the variables and attributes that carry a value."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import NamedTuple

from keepstep.loop.script import words

LOAD, STORE, MEMBER = "load", "store", "member"
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ADDS = ("append", "appendleft", "extend", "insert")
_RESTORED = ("vars", "step", "resumed_from")
_COUNTERS = ("enumerate", "islice", "zip")


class Access(NamedTuple):
    """One use of a variable, of an attribute of ``self``, or of any other ``MEMBER``."""

    how: str
    name: str
    line: int
    offset: int
    follows_constant: bool


@lru_cache(512)
def accesses(code: CodeType) -> tuple[Access, ...]:
    lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end, 2)}
    found: list[Access] = []
    instructions = list(dis.get_instructions(code))
    for before, each in zip(["", *(x.opname for x in instructions)], instructions, strict=False):
        place = lines.get(each.offset, 0), each.offset, before in _CONSTANTS
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            how = STORE if each.opname == "STORE_ATTR" else LOAD
            if found and found[-1][:2] == (LOAD, "self"):
                found[-1] = Access(how, f"self.{each.argval}", *place)
            elif how == STORE and _is_augmented(found, f"self.{each.argval}", place[0]):
                found.append(Access(how, f"self.{each.argval}", *place))
            else:
                found.append(Access(MEMBER, each.argval, *place))
        elif hows := _VARIABLE.findall(each.opname):
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            found += (Access(x.lower(), n, *place) for x, n in zip(hows, names, strict=False))
    return tuple(found)


def updated_by(code: CodeType) -> set[str]:
    """Return the names whose new value, after a call of this function, depends on the old one."""
    found = accesses(code)
    if any(each.name in words.CLOCKS for each in found):
        return set()
    methods: dict[str, set[str]] = {}
    for each, after in zip(found, (*found[1:], None), strict=False):
        if each.how == LOAD:
            method = after.name if after and after.how == MEMBER else ""
            methods.setdefault(each.name, set()).add(method)
    return _read_first(found) | {name for name in methods if _builds_on_itself(methods[name])}


def carried_by_loop(code: CodeType, offset: int) -> dict[str, int]:
    """Return what the loop that calls the run at ``offset`` reads and then sets, with the lines.

    Timers are left out, and so are variables that the loop resets or that start from the run's.
    """
    start = _loop_start(code, offset) if "tick" in _names_before(code, offset) else offset
    exempt = {*words.CLOCKS}
    for _, group in groupby(accesses(code), lambda each: each.line):
        line = list(group)
        read = {each.name for each in line if each.how != STORE}
        is_restored = any(each.how == MEMBER and each.name in _RESTORED for each in line)
        if read & exempt or (is_restored and line[0].offset < start):
            exempt.update(each.name for each in line if each.how == STORE)
    body = [each for each in accesses(code) if each.offset >= start]
    exempt.update(each.name for each in body if each.how == STORE and each.follows_constant)
    names = _read_first(body) - exempt
    return {each.name: each.line for each in body if each.how == STORE and each.name in names}


def counts_in_loop(code: CodeType, offset: int) -> bool:
    """Return whether a generator that waits at ``offset`` updates a variable from turn to turn."""
    start = min((to for at, to in _jumps(code) if to <= offset < at), default=offset)
    return bool(_read_first(each for each in accesses(code) if each.offset >= start))


def counter_around(code: CodeType, offset: int) -> str | None:
    """Return the function that counts the items of the ``run.batches`` called at ``offset``."""
    names = _names_before(code, offset)
    line = next((each.line for each in reversed(accesses(code)) if each.offset <= offset), 0)
    has_start = any(each[:3] == (MEMBER, "batch", line) for each in accesses(code))
    if "batches" not in names or has_start:
        return None
    return next((each for each in names[: names.index("batches")] if each in _COUNTERS), None)


def _is_augmented(found: list[Access], name: str, line: int) -> bool:
    """Return whether the line has loaded ``name``. In ``self.n += 1``, ``self`` is loaded once."""
    return any(each[:3] == (LOAD, name, line) for each in found[-32:])


def _read_first(found: Iterable[Access]) -> set[str]:
    first: dict[str, str] = {}
    stored = set()
    for each in found:
        if each.how != MEMBER:
            first.setdefault(each.name, each.how)
        if each.how == STORE:
            stored.add(each.name)
    return {name for name in stored if first[name] == LOAD}


def _builds_on_itself(methods: set[str]) -> bool:
    """Judge an object by the methods that are used. An empty name stands for any other use."""
    if methods & words.OVERWRITES:
        return False
    in_place = (each for each in methods - words.KEEPS if re.fullmatch(r"[a-z]\w*_", each))
    # A list that a function only adds to collects results, as a hook's does.
    return any(in_place) or (not methods.isdisjoint(_ADDS) and bool(methods - {*_ADDS}))


def _names_before(code: CodeType, offset: int) -> list[str]:
    earlier = [each for each in accesses(code) if each.offset <= offset]
    return [each.name for each in earlier if each.line == earlier[-1].line]


def _loop_start(code: CodeType, offset: int) -> int:
    return max((to for at, to in _jumps(code) if to <= offset < at), default=offset)


def _jumps(code: CodeType) -> Iterator[tuple[int, int]]:
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            yield each.offset, each.argval
