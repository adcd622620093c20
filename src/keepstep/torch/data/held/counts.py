"""Keeping the count of an ``enumerate`` around a held loader, when its pass is resumed."""

from __future__ import annotations

import ast
import gc
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from keepstep.loop.script.source import Sources, spans

_PRINTING = ("print", "log", "info", "debug", "write", "set_description", "set_postfix")
_calls: WeakKeyDictionary[CodeType, dict[int, tuple[ast.Call, bool] | None]] = WeakKeyDictionary()


def is_counted(frame: FrameType) -> bool:
    """Return whether the frame is calling ``enumerate`` with a start that is always the same."""
    return _enumerate_at(frame) is not None


def is_counted_through_wrapper(frame: FrameType) -> bool:
    """Return whether the frame loops over ``enumerate(wrapper(...))``, and uses the count."""
    found = _enumerate_at(frame)
    return found is not None and found[1]


def count_on(iterator: Iterator[Any], count: int) -> None:
    """Draw ``count`` items through each ``enumerate`` that is directly around ``iterator``.

    This may be done in the middle of its own draw, as it reads its count only after that.
    """
    for each in gc.get_referrers(iterator):
        if type(each) is enumerate:
            for _ in range(count):
                next(each)


def _enumerate_at(frame: FrameType) -> tuple[ast.Call, bool] | None:
    code, line = frame.f_code, frame.f_lineno
    if "enumerate" not in code.co_names:
        return None
    known = _calls.setdefault(code, {})
    if line not in known:
        found = Sources(frame).frame(frame, None)
        known[line] = _find(found.function, line) if found else None
    return known[line]


def _find(function: ast.AST, line: int) -> tuple[ast.Call, bool] | None:
    """Return the call at ``line``, and whether it counts a wrapper's items for more than a log."""
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    call = next((x for x in calls if spans(x, line) and _name(x) == "enumerate" and x.args), None)
    if call is None:
        return None
    starts = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    if not all(isinstance(start, ast.Constant) for start in starts):
        return None
    loops = (node for node in ast.walk(function) if isinstance(node, ast.For))
    loop = next((each for each in loops if each.iter is call), None)
    if loop is None or not isinstance(loop.target, ast.Tuple):
        return call, False
    count = getattr(loop.target.elts[0], "id", None)
    return call, any(_uses(statement, count) for statement in loop.body)


def _uses(node: ast.AST, name: str | None) -> bool:
    if _only_prints(node):
        return False
    if isinstance(node, ast.Name):
        return node.id == name
    return any(_uses(child, name) for child in ast.iter_child_nodes(node))


def _only_prints(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(_only_prints, [*node.body, *node.orelse]))
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and _name(call) in _PRINTING


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))
