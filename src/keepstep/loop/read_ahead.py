"""Noticing a wrapper around ``run.batches`` that draws a batch before the last one is trained on.

A step counts as done when the next batch is drawn. So with such a wrapper, a checkpoint would count
batches that are still waiting in it, and a resume would skip them.
"""

from __future__ import annotations

import threading
from inspect import CO_GENERATOR, CO_OPTIMIZED
from types import CodeType, FrameType

from keepstep.loop.for_loops import is_wrapper, loop_variable, passes_items_on
from keepstep.loop.script.source import variables_of

_STARTERS = ("__init__", "__iter__", "reset")
"""The methods in which a prefetcher loads its first batch."""
_GROUPING = {"pairwise", "batched"}
_MOST_DRAWS = 16


class ReadAheadCheck:
    """Watches the first pass that the script starts from each place."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._seen: set[tuple[tuple[CodeType, int], ...]] = set()

    def begin(self, inner: FrameType | None) -> PassWatch | None:
        """Return a watch, given a frame of this package from which a first batch is drawn."""
        stack = _outside(inner)
        if (place := tuple((each.f_code, each.f_lasti) for each in stack[:4])) in self._seen:
            return None
        self._seen.add(place)
        return PassWatch(stack, threading.get_ident() != self._thread) if stack else None


class PassWatch:
    """Compares how a pass's first batch was drawn with how the next ones are."""

    def __init__(self, stack: list[FrameType], is_other_thread: bool) -> None:
        self.is_in_other_thread = is_other_thread and not _feeds_a_body(stack)
        self._variable = _variable(stack)
        starter = next(filter(_is_starter, stack[:3]), None)
        self._starter_code = starter.f_code if starter else None
        self._site = _site(starter.f_back if starter else _consumer(stack))
        self._draws = 0

    @property
    def is_undecided(self) -> bool:
        """Whether a prefetcher may still be loading its first batches."""
        return self._starter_code is not None and self._draws < _MOST_DRAWS

    def finding(self, inner: FrameType | None) -> str | None:
        """Return the message, if this draw after a step with no work shows such a wrapper."""
        stack = _outside(inner)
        self._draws += 1
        codes = [each.f_code for each in stack]
        was_preloaded = self._starter_code is not None and self._starter_code not in codes
        is_withheld = self._variable is not None and self._variable == _variable(stack)
        if not (self.is_in_other_thread or was_preloaded or is_withheld):
            return None
        return (
            f"{self._site}: a wrapper around run.batches() draws the next batch before the loop "
            "has trained on the last, so a resume would skip batches. Move the wrapper inside the "
            "call, as in `run.batches(wrapper(loader))`, and loop over that with for. For groups "
            "of batches, write `run.batches(loader, accumulate=n)`"
        )


def _outside(frame: FrameType | None) -> list[FrameType]:
    """Return the frames that have called into this package, innermost first."""
    stack: list[FrameType] = []
    while frame is not None:
        if stack or frame.f_globals.get("__package__") != __package__:
            stack.append(frame)
        frame = frame.f_back
    return stack


def _consumer(stack: list[FrameType]) -> FrameType:
    return next((each for each in stack if not is_wrapper(each)), stack[-1])


def _feeds_a_body(stack: list[FrameType]) -> bool:
    """Return whether a thread trains on the batches itself, and puts them in no queue."""
    return {"put", "put_nowait", "submit"}.isdisjoint(_consumer(stack).f_code.co_names)


def _is_starter(frame: FrameType) -> bool:
    """Return whether ``frame`` sets a wrapper up, and is not that of a generator."""
    return frame.f_code.co_name in _STARTERS and not frame.f_code.co_flags & CO_GENERATOR


def _variable(stack: list[FrameType]) -> tuple[str, int | None] | None:
    """Return the loop variable's name and its value's id, if a wrapper may hold items back."""
    consumer = _consumer(stack)
    wrappers = (x for x in stack[: stack.index(consumer)] if not _is_progress_bar(x))
    may_hold = not all(map(passes_items_on, wrappers)) or _GROUPING & {*consumer.f_code.co_names}
    if not may_hold or (name := loop_variable(consumer)) is None:
        return None
    values = variables_of(consumer)
    if name not in values:
        return (name, None) if name in _local_names(consumer) else None
    value = values[name]
    return None if value is None or isinstance(value, int | str) else (name, id(value))


def _local_names(frame: FrameType) -> tuple[str, ...]:
    code = frame.f_code
    return (*code.co_varnames, *code.co_cellvars) if code.co_flags & CO_OPTIMIZED else code.co_names


def _is_progress_bar(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("tqdm", "rich"))


def _site(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the script"
