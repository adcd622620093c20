"""Watching the values that code updates where the trace does not get to it.

That is a hook, a module's ``forward``, a library's callback, or a loop without source. Its bytecode
shows that it may update a value, and a comparison at each save shows that it has.
"""

from __future__ import annotations

import inspect
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from keepstep.loop.script import bytecode, live, words
from keepstep.loop.script.source import Sources, variables_of

_MOST_VALUES, _MOST_OF_A_MODULE, _SAMPLES = 20_000, 16, 64
_PLAIN_ARRAYS = ("Tensor", "ndarray")
"""Any other kind may be sharded, so that reading it would need the other ranks."""
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""A normalisation layer does not read these in the mode in which it changes them."""


class Updated(NamedTuple):
    """A variable or an attribute whose next value depends on its last."""

    name: str
    site: str
    read: Callable[[], Any]
    owner: str | None = None
    """For an attribute, the variable that has its module."""

    def sign(self) -> str | None:
        """Return a text that changes with a number, an array or a list. None for other values."""
        value = self.read()
        if isinstance(value, int | float) and not isinstance(value, bool):
            return repr(value)
        if type(value) in (list, deque):
            return f"{len(value)} {[id(value[at]) for at in (0, -1) if value]}"
        if type(value).__name__ in _PLAIN_ARRAYS:
            with suppress(RuntimeError, TypeError, ValueError):  # It has no data, or is sparse.
                return repr(value.reshape(-1)[:: math.prod(value.shape) // _SAMPLES + 1].tolist())
        return None


class UnreadVariables:
    """Names the values that have changed since the first loop was entered."""

    def __init__(self, caller: FrameType, saved: live.SavedObjects) -> None:
        self._watched: dict[str, tuple[Updated, str]] = {}
        sources, variables = Sources(caller), {**caller.f_globals, **variables_of(caller)}
        for function in _functions(variables.values(), sources):
            self._watch(_shared_by(function, saved))
        inside = live.own_attributes(variables.get("self")).items()
        for name, value in (*variables.items(), *((f"self.{n}", x) for n, x in inside)):
            if _is_module(value):
                self._watch(islice(_of_module(name, value, saved, sources), _MOST_OF_A_MODULE))

    def watch_loop(self, caller: FrameType, saved: live.SavedObjects) -> None:
        """Watch the variables of a frame that has no source."""
        code, is_self_saved = caller.f_code, saved.value(variables_of(caller).get("self")).saved
        for name, line in bytecode.carried_by_loop(code, caller.f_lasti).items():
            read = partial(_of_running, code, name)
            if _may_count(read(), saved) and not (is_self_saved and name.startswith("self.")):
                self._watch([Updated(name, f"{code.co_filename}:{line}", read)])

    def changed(self, names: set[str], objects: set[str]) -> list[Updated]:
        """Return each such value once, except the ``names`` and ``objects`` that a trace judges."""
        found = []
        for key, (variable, before) in list(self._watched.items()):
            if variable.name in names or variable.owner in objects:
                del self._watched[key]
            elif variable.sign() not in (before, None):
                found.append(self._watched.pop(key)[0])
        return found

    def _watch(self, variables: Iterable[Updated]) -> None:
        for each in variables:
            if (sign := each.sign()) is not None:  # None is how a cache starts.
                self._watched.setdefault(each.name, (each, sign))


def _functions(roots: Iterable[Any], sources: Sources) -> Iterator[FunctionType]:
    """Yield the script's own functions and methods that ``roots`` lead to."""
    waiting, seen = list(roots), set()
    for value in islice(waiting, _MOST_VALUES):
        if not issubclass(type(value), FunctionType | ModuleType | type) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if _is_own(value, sources):
                yield value
                if id(value.__globals__) not in seen:
                    seen.add(id(value.__globals__))
                    waiting += value.__globals__.values()
        elif isinstance(value, type):
            waiting += _own_methods(value, sources)
        elif sources.is_own_module(value):
            waiting += vars(value).values()


def _own_methods(kind: type, sources: Sources) -> list[FunctionType]:
    found = [inspect.unwrap(x) for x in vars(kind).values() if type(x) is FunctionType]
    return [each for each in found if type(each) is FunctionType and _is_own(each, sources)]


def _is_own(function: FunctionType, sources: Sources) -> bool:
    return sources.is_own(function.__code__, function.__globals__)


def _shared_by(function: FunctionType, saved: live.SavedObjects) -> Iterator[Updated]:
    """Yield the globals and the closure's variables that a function updates."""
    code, names = function.__code__, function.__globals__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    used = {name: _in_cell(cell) for name, cell in cells.items()}
    used |= {name: names[name] for name in names.keys() & code.co_names}
    # Few functions use a value that can be watched, and reading bytecode is slow.
    if candidates := {name for name, value in used.items() if _may_count(value, saved)}:
        for name in sorted(candidates & bytecode.updated_by(code)):
            read = partial(_in_cell, cells[name]) if name in cells else partial(names.get, name)
            yield Updated(name, _site(code), read)


def _may_count(value: Any, saved: live.SavedObjects) -> bool:
    is_data = type(value) in (list, deque) or type(value).__name__ in _PLAIN_ARRAYS
    return issubclass(type(value), int | float) or (is_data and not saved.value(value).saved)


def _of_module(
    name: str, root: Any, saved: live.SavedObjects, sources: Sources
) -> Iterator[Updated]:
    """Yield what a module that is not saved may update: a loss's running centre, say, or a queue.

    Those are its persistent buffers, and the attributes that the script's own methods update.
    """
    waiting, of_class = [(name, root)], dict[type, dict[str, str]]()
    for path, module in islice(waiting, _MOST_VALUES):
        kind, own = type(module), live.own_attributes(module)
        is_meter = any(words.words_in(each.__name__) & words.METERS for each in kind.__mro__)
        if is_meter or saved.value(module).saved:
            continue
        waiting += ((f"{path}.{n}", x) for n, x in own["_modules"].items() if _is_module(x))
        if kind not in of_class:
            of_class[kind] = _updated_attributes(kind, sources)
        left_out = {*own.get("_non_persistent_buffers_set", ()), *_STATISTICS}
        buffers = own["_buffers"].keys() - left_out
        sites = dict.fromkeys(sorted(buffers), f"in a {kind.__name__}") | of_class[kind]
        for attribute, site in sites.items():
            read = partial(_of_object, weakref.ref(module), attribute)
            if _may_count(read(), saved):
                yield Updated(f"{path}.{attribute}", site, read, name)


def _updated_attributes(kind: type, sources: Sources) -> dict[str, str]:
    methods = (each for base in kind.__mro__ for each in _own_methods(base, sources))
    return {
        name.removeprefix("self."): _site(method.__code__)
        for method in methods
        for name in sorted(bytecode.updated_by(method.__code__))
        if name.startswith("self.") and method.__name__ != "__init__"
    }


def _is_module(value: Any) -> bool:
    own = live.own_attributes(value)
    return all(isinstance(own.get(name), dict) for name in ("_buffers", "_modules"))


def _site(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"


def _in_cell(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty.
        return cell.cell_contents


def _of_object(reference: weakref.ref[Any], name: str) -> Any:
    return live.attribute(reference(), name)


def _of_running(code: CodeType, name: str) -> Any:
    """Return a variable of the frame that runs ``code``. Holding a frame would keep all alive."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    variables = variables_of(frame)
    if name.startswith("self."):
        return live.attribute(variables.get("self"), name.removeprefix("self."))
    return variables.get(name, frame.f_globals.get(name))
