"""Finding the syntax tree and the variables of the script's frames and functions.

Source comes from ``linecache``, which also holds a notebook's cells. Code without source is None
here, and never an error.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.Lambda
Located = ast.stmt | ast.expr
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)


class Source(NamedTuple):
    """One parsed file, or one cell of a notebook."""

    file: str
    lines: tuple[str, ...]
    tree: ast.Module


class Site(NamedTuple):
    """A statement or an expression in the script."""

    source: Source
    node: Located

    def __str__(self) -> str:
        return f"{self.source.file}:{self.node.lineno}"


@dataclass(eq=False)
class Scope:
    """The variables of a module, of one call of a function, or of a comprehension."""

    source: Source
    node: ast.AST
    globals: dict[str, Any]
    parent: Scope | None = None
    names: frozenset[str] = frozenset()
    """Its local variables. A module has none."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """The values that its variables have before the code that is traced."""
    frame: Frame | None = None
    """The frame that is running this very call, if one is."""

    def is_at(self, node: Located) -> bool:
        """Return whether the running frame is inside ``node``."""
        return self.frame is not None and spans(node, self.frame.line)


class Frame(NamedTuple):
    """A copy of what is needed of one running frame."""

    function: Function | ast.Module
    outer: Scope
    """The scope that the function was defined in."""
    line: int
    values: Mapping[str, Any]
    callee: Frame | None
    """The script's next frame, on the way to the run's method."""


class Sources:
    """Reads the script's own code: all that is not installed, and the caller's own package."""

    def __init__(self, caller: FrameType) -> None:
        self._package = _package(caller.f_globals)
        self._read: dict[str, Source | None] = {}

    def is_own(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        package = _package(namespace)
        is_installed = code.co_filename.startswith((*_INSTALLED, "<frozen"))
        return package != "keepstep" and (package == self._package or not is_installed)

    def is_own_module(self, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        is_own = isinstance(file, str) and not file.startswith(_INSTALLED)
        return is_own and _package(vars(module)) != "keepstep"

    def is_missing(self, frame: FrameType) -> bool:
        """Return whether a frame runs the script's own code, and there is no source for that."""
        code, names = frame.f_code, frame.f_globals
        is_plain = code.co_name not in _COMPREHENSIONS and self.is_own(code, names)
        return is_plain and self._find(code, names, {}) is None

    def frame(self, frame: FrameType, callee: Frame | None) -> Frame | None:
        code = frame.f_code
        if code.co_name in _COMPREHENSIONS or not self.is_own(code, frame.f_globals):
            return None
        values = variables_of(frame)
        found = self._find(code, frame.f_globals, values)
        return found and Frame(*found, frame.f_lineno, values, callee)

    def function(self, function: FunctionType) -> tuple[Function, Scope] | None:
        """Return a function's definition, and the scope around that."""
        code, cells = function.__code__, {}
        if not self.is_own(code, function.__globals__):
            return None
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                cells[name] = cell.cell_contents
        found = self._find(code, function.__globals__, cells)
        return (found[0], found[1]) if found and isinstance(found[0], Function) else None

    def _find(
        self, code: CodeType, namespace: dict[str, Any], cells: Mapping[str, Any]
    ) -> tuple[Function | ast.Module, Scope] | None:
        file, line = code.co_filename, code.co_firstlineno
        if file not in self._read:
            linecache.checkcache(file)
            self._read[file] = _parse(file, tuple(linecache.getlines(file, namespace)))
        if (source := self._read[file]) is None:
            return None
        scope = Scope(source, source.tree, namespace)
        if not code.co_flags & inspect.CO_OPTIMIZED:
            return source.tree, scope
        path = [block[at] for block, at in path_to(source.tree.body, line)]
        for node in path:
            if isinstance(node, ast.FunctionDef):
                if node.name == code.co_name and _first_line(node) == line:
                    return node, scope
                scope = Scope(source, node, namespace, scope, local_names(node), cells)
        inside = ast.walk(path[-1]) if path and code.co_name == "<lambda>" else ()
        lambdas = [node for node in inside if isinstance(node, ast.Lambda) and node.lineno == line]
        return (lambdas[0], scope) if len(lambdas) == 1 else None


def decides_a_loop(frame: FrameType) -> bool:
    """Return whether ``frame`` is in a ``while`` test, or in one that guards a loop's ``break``."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = _parse(file, tuple(linecache.getlines(file, frame.f_globals)))
    path = [block[at] for block, at in path_to(source.tree.body, line)] if source else []
    tests = (x for x in path if isinstance(x, ast.While | ast.If) and spans(x.test, line))
    if (last := next(tests, None)) is None:
        return False
    is_in_loop = any(isinstance(each, ast.While | ast.For) for each in path)
    leaves = any(isinstance(x, ast.Break | ast.Return) for x in (*last.body, *last.orelse))
    return isinstance(last, ast.While) or (is_in_loop and leaves)


def spans(node: Located, line: int) -> bool:
    return _first_line(node) <= line <= (node.end_lineno or node.lineno)


def path_to(block: list[ast.stmt], line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    """Yield the statements around ``line``, outermost first, each as its block and its index."""
    for at, node in enumerate(block):
        if spans(node, line):
            yield block, at
            clauses = (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            for owner in (node, *clauses):
                for name in ("body", "orelse", "finalbody"):
                    yield from path_to(getattr(owner, name, []), line)
            return


def parameters(function: Function) -> list[str]:
    given = function.args
    found = (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
    return [each.arg for each in found if each is not None]


@lru_cache(512)
def local_names(function: Function) -> frozenset[str]:
    names, shared = set(parameters(function)), set()
    for node in _own_nodes(function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
    return frozenset(names - shared)


@lru_cache(512)
def is_generator(function: Function) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(function))


def _own_nodes(function: Function) -> Iterator[ast.AST]:
    waiting = list(ast.iter_child_nodes(function))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, _SCOPES):
            waiting += ast.iter_child_nodes(node)


def _first_line(node: Located) -> int:
    decorators = getattr(node, "decorator_list", None)
    return int((decorators[0] if decorators else node).lineno)


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__package__") or namespace.get("__name__")).partition(".")[0]


@lru_cache(32)
def _parse(file: str, lines: tuple[str, ...]) -> Source | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already.
        return Source(file, lines, ast.parse("".join(lines))) if lines else None
    return None


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's variables, and leave no reference to their values behind.

    Before Python 3.13, reading ``f_locals`` makes a snapshot that lives as long as the frame. It
    would keep tensors alive that the script has dropped, so it is emptied unless someone has it.
    """
    code, snapshot = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return snapshot
    values, unshared = dict(snapshot), dict[str, Any]()
    if type(snapshot) is dict and sys.getrefcount(snapshot) == sys.getrefcount(unshared) + 1:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return values
