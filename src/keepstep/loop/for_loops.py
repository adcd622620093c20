"""Telling how a script leaves a ``for`` loop over one of the run's iterators.

A Python generator cannot tell ``break`` from an exception. The bytecode instruction at which the
loop drops its iterator can, so that is read from the calling frames. They are never written to.
"""

from __future__ import annotations

import dis
import inspect
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import lru_cache
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple

_SHORTENING = {"zip", "takewhile", "map", "close"}
_LEAVING = ("POP_TOP", "POP_ITER", "RETURN_")
_RAISING = ("RAISE_VARARGS", "RERAISE")
_CLOSING = ("YIELD_", "RESUME", "RERAISE", "CLEANUP_THROW")
"""The instructions at which a Python generator stands while the loop around it is left."""
_GOING_ROUND = ("JUMP_", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_IDLE = (
    *(*_GOING_ROUND, *_LEAVING, "LOAD_", "STORE_FAST", "STORE_NAME", "UNPACK_", "POP_JUMP_"),
    *("COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL", "BINARY_SUBSCR", "COPY", "SWAP"),
)


class Exit(NamedTuple):
    """How a loop was left."""

    raised: bool = False
    """Whether an exception left the loop."""
    is_cut_off: bool = False
    """Whether that exception skipped part of the loop's body."""
    is_idle: bool = False
    """Whether the loop was left before any code in its body that could have done work."""
    is_last: bool = False
    """Whether no code that could do work follows the exit in the loop's body."""


class _Loop(NamedTuple):
    """What the bytecode of one ``for`` loop shows."""

    code: CodeType
    start: int
    body: tuple[dis.Instruction, ...]
    breaks: bool
    breaks_early: bool
    saves_early: bool
    """Whether the body calls something named ``save``, and may do work after that."""


class CallerLoop:
    """Inspects the script's ``for`` loop over one iterator. Other ways to iterate stay unknown."""

    def __init__(self) -> None:
        self.exit: Exit | None = None
        self._loops: list[_Loop] = []
        self._is_drawing = False

    @property
    def may_break(self) -> bool:
        return any(loop.breaks for loop in self._loops)

    @property
    def may_break_early(self) -> bool:
        """Whether the body has a ``break`` or ``return`` with work after it."""
        return any(loop.breaks_early for loop in self._loops)

    @property
    def may_score(self) -> bool:
        """Whether the body calls something named ``save``."""
        return any(_names(each, "save") for loop in self._loops for each in loop.body)

    @property
    def may_save(self) -> bool:
        """Whether the body calls something named ``save`` with work after it."""
        return any(loop.saves_early for loop in self._loops)

    def enter(self, frame: FrameType | None) -> None:
        """Find the loop, given the ``frame`` that has asked for the iterator or its first item.

        Wrappers such as tqdm's may lie between that frame and the script's loop.
        """
        self.exit, self._loops = None, []
        while frame is not None:
            self._loops += filter(None, [_next_loop(frame.f_code, frame.f_lasti)])
            self._is_drawing = _opname(frame) == "FOR_ITER"
            frame = frame.f_back if is_wrapper(frame) else None

    def enter_from(self, inner: FrameType | None) -> None:
        """Find the loop, given a frame of this package that has just begun to iterate."""
        while inner is not None and inner.f_globals.get("__package__") == __package__:
            inner = inner.f_back
        self.enter(inner)

    def unseen_exit(self) -> Exit | None:
        """Infer the exit of a loop that was left while a wrapper, such as a progress bar, lived on.

        Return None if anything but an exception could have left the loop.
        """
        ends_early = any(not _SHORTENING.isdisjoint(loop.code.co_names) for loop in self._loops)
        return Exit(True, True) if self._is_drawing and not (self.may_break or ends_early) else None

    def leave(self, frame: FrameType | None) -> bool:
        """Set ``exit``. Return True if a Python generator that wraps the items is being closed."""
        is_wrapped = False
        while frame is not None and _is_generator(frame) and _opname(frame).startswith(_CLOSING):
            frame, is_wrapped = frame.f_back, True
        for loop in self._loops:
            if frame is not None and frame.f_code == loop.code:
                self.exit = _exit(loop, frame.f_lasti, _opname(frame))
        return is_wrapped


class Iteration(chain[Any]):
    """Wraps a Python generator, so that each ``for`` loop over it gets its own iterator."""

    _parts: tuple[Generator[Any, None, None], CallerLoop, Callable[[], None]]

    @classmethod
    def of(
        cls, items: Generator[Any, None, None], caller: CallerLoop, on_break: Callable[[], None]
    ) -> Iteration:
        """``on_break`` is called once ``items`` is closed, and never after an exception."""
        iteration = cls(items)
        iteration._parts = items, caller, on_break
        return iteration

    def __iter__(self) -> Any:
        frame = inspect.currentframe()
        self._parts[1].enter(frame and frame.f_back)
        del frame
        held = _LoopIterator(self._parts[0])
        held.parts, held.whole = self._parts, weakref.ref(self)
        return held

    def close(self) -> None:
        self._parts[0].close()


class _LoopIterator(chain[Any]):
    """An iterator that only one ``for`` loop refers to, so it is freed as that loop is left."""

    parts: tuple[Generator[Any, None, None], CallerLoop, Callable[[], None]]
    whole: weakref.ref[Iterator[Any]]

    def __del__(self) -> None:
        items, caller, on_break = self.parts
        if inspect.getgeneratorstate(items) != inspect.GEN_SUSPENDED:
            return
        frame = inspect.currentframe()
        is_wrapped = caller.leave(frame and frame.f_back)
        del frame
        if is_wrapped or self.whole() is None:  # Otherwise the script may draw the rest.
            items.close()
            if caller.exit is not None and not caller.exit.raised:
                on_break()


def loop_variable(frame: FrameType) -> str | None:
    """Return a variable that is set by the ``for`` loop for which ``frame`` is drawing an item."""
    loop = _next_loop(frame.f_code, frame.f_lasti) if _opname(frame) == "FOR_ITER" else None
    body = loop.body if loop else ()
    name = next((each.argval for each in body if each.opname.startswith("STORE_")), None)
    name = name[0] if isinstance(name, tuple) else name
    is_deleted = any(each.opname.startswith("DELETE_") and each.argval == name for each in body)
    return None if is_deleted else name


def passes_items_on(frame: FrameType) -> bool:
    """Return whether a generator yields only in the loop that it draws in, and collects nothing."""
    loop = _next_loop(frame.f_code, frame.f_lasti) if _opname(frame) == "FOR_ITER" else None
    if loop is None or not _is_generator(frame) or any(_names(x, "append") for x in loop.body):
        return False
    later = (x for x in dis.get_instructions(loop.code) if x.offset > loop.body[-1].offset)
    return not any(each.opname.startswith("YIELD_") for each in later)


def is_wrapper(frame: FrameType) -> bool:
    return _is_generator(frame) or frame.f_code.co_name in ("__iter__", "__next__")


def assigns(code: CodeType, name: str) -> bool:
    """Return whether ``code`` assigns to the variable ``name`` anywhere."""
    stores = (each for each in dis.get_instructions(code) if each.opname.startswith("STORE_"))
    return name in code.co_varnames or any(each.argval == name for each in stores)


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _opname(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@lru_cache(256)
def _next_loop(code: CodeType, offset: int) -> _Loop | None:
    """Return the first ``for`` loop at ``offset`` or after it."""
    later = [each for each in dis.get_instructions(code) if each.offset >= offset]
    head = next((each for each in later if each.opname == "FOR_ITER"), None)
    if head is None:
        return None
    start = head.offset
    body = tuple(each for each in later if start < each.offset < head.argval)
    inside = range(start - 4, body[-1].offset + 1)  # FOR_ITER may have two prefixes.
    jumps = (each for each in body if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    exits = [each.offset for each in jumps if each.argval not in inside]
    exits += (each.offset for each in body if each.opname.startswith("RETURN_"))
    # The last break of a body may need no jump: it drops the iterator, and falls through.
    exits += (each.offset for each in body[-1:] if each.opname.startswith(_LEAVING))
    last_work = max((each.offset for each in body if not _is_idle(each)), default=0)
    # A save's own statement ends where its result is dropped.
    save = next((each.offset for each in body if _names(each, "save")), last_work)
    ends = (each.offset for each in body if each.offset > save and each.opname == "POP_TOP")
    saves_early = next(ends, last_work) < last_work
    return _Loop(
        code, start, body, bool(exits), min(exits, default=last_work) < last_work, saves_early
    )


def _names(instruction: dis.Instruction, name: str) -> bool:
    return instruction.opcode in dis.hasname and instruction.argval == name


def _exit(loop: _Loop, offset: int, opname: str) -> Exit | None:
    """Return how ``loop`` was left, or None if its iterator was dropped outside the loop."""
    if offset == loop.start:  # An islice or a zip around it has ended.
        return Exit()
    if not (loop.start < offset <= loop.body[-1].offset or opname in _RAISING):
        return None
    if opname.startswith(_LEAVING):
        work = [each.offset for each in loop.body if not _is_idle(each)]
        return Exit(
            is_idle=all(at > offset for at in work), is_last=all(at < offset for at in work)
        )
    rest = (each.opname for each in loop.body if each.offset > offset)
    is_last = opname == "RAISE_VARARGS" and offset <= loop.body[-1].offset
    return Exit(True, not (is_last and all(name.startswith(_GOING_ROUND) for name in rest)))


def _is_idle(instruction: dis.Instruction) -> bool:
    is_arithmetic = instruction.opname == "BINARY_OP" and not instruction.argrepr.endswith("=")
    return is_arithmetic or instruction.opname.startswith(_IDLE)
