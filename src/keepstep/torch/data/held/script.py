"""Reading the frames of the script that iterates a loader. Nothing here writes to them."""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import site
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from keepstep.torch.data.parts import is_torch_part
from keepstep.torch.data.search import attributes

_NOT_THE_SCRIPT = ("keepstep.", "torch.utils.data.", "tqdm.", "contextlib")
_LOOPING = {"GET_ITER", "FOR_ITER", "GET_YIELD_FROM_ITER", "SEND", "YIELD_FROM"}
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_UNSHARED = 3
"""The references to a frame's copy of its variables, unless the script has kept ``locals()``."""
_FRAMES = 3
_DEPTH = 3
_MEMBERS = 32
_VISITS = 4096
_ATOMS = {int, float, bool, str, bytes, type(None)}


def frames() -> Iterator[FrameType]:
    """Yield the script's frames, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_NOT_THE_SCRIPT):
            yield frame
        frame = frame.f_back


def caller() -> FrameType:
    return next(frames(), None) or sys._getframe()


def beyond_generators() -> FrameType | None:
    """Return the frame that draws through Python generators, such as tqdm's, if there are any."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("keepstep."):
        frame = frame.f_back
    nearest = frame
    while frame is not None and is_generator(frame):
        frame = frame.f_back
    return None if frame is nearest else frame


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def is_looping(frame: FrameType) -> bool:
    """Return whether the frame is at a ``for`` or a ``yield from``, and not at a call."""
    code = frame.f_code.co_code
    at = frame.f_lasti
    while at > 0 and dis.opname[code[at]] == "CACHE":
        at -= 2
    return dis.opname[code[at]] in _LOOPING


def fills_a_gap(frame: FrameType) -> bool:
    """Return whether the frame makes an iterator because it has none, as in ``if it is None``."""
    before = (each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti)
    jumps = (each for each in deque(before, 12) if "JUMP" in each.opname or each.opname == "IS_OP")
    is_guarded = any("NONE" in each.opname or each.opname == "IS_OP" for each in jumps)
    return is_guarded or isinstance(sys.exc_info()[1], NameError | TypeError | AttributeError)


def is_in_tick_loop() -> bool:
    """Return whether the calling code is inside a loop, in a function that calls ``tick``."""
    nearest = itertools.islice(frames(), _FRAMES + 1)
    if (frame := next((f for f in nearest if "tick" in f.f_code.co_names), None)) is None:
        return False
    code = list(dis.get_instructions(frame.f_code))
    ticks = [each.offset for each in code if each.argval == "tick"]
    loops = ((each.argval, each.offset) for each in code if each.opcode in _JUMPS)
    return any(
        start <= frame.f_lasti <= end and any(start <= tick <= end for tick in ticks)
        for start, end in loops
    )


def ticks_again() -> bool:
    """Return whether the code that calls ``tick`` has another such call further down."""
    frame = caller()
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return any(each.argval == "tick" for each in later)


def only_passes_on(code: CodeType) -> bool:
    """Return whether code is a generator that yields each batch before it draws the next."""
    if not code.co_flags & inspect.CO_GENERATOR or "next" in code.co_names:
        return False
    yields = (each.opname in ("YIELD_VALUE", "YIELD_FROM") for each in dis.get_instructions(code))
    return sum(yields) == 1


def counters(frame: FrameType) -> dict[str, int]:
    """Return the whole numbers in a generator's variables, such as its count of epochs."""
    found = _locals(frame).items() if is_generator(frame) else ()
    return {name: value for name, value in found if type(value) is int and abs(value) < 2**63}


def is_cycled(iterator: Any) -> bool:
    """Return whether ``itertools.cycle`` holds ``iterator``. Asking the collector is slow."""
    nearest = list(itertools.islice(frames(), _FRAMES))
    is_named = any("cycle" in frame.f_code.co_names for frame in nearest)
    return is_named and any(type(each) is itertools.cycle for each in gc.get_referrers(iterator))


def variables() -> dict[str, Any]:
    """Return what the nearest frames' variables hold, down to a small depth, by its expression."""
    queue: deque[tuple[str, Any, int]] = deque()
    nearest = list(itertools.islice(frames(), _FRAMES))
    for scope in [*map(_locals, nearest), *(each.f_globals for each in nearest[:1])]:
        queue.extend((str(name), value, 0) for name, value in list(scope.items()))
    found: dict[str, Any] = {}
    seen = set()
    while queue and len(found) < _VISITS:
        name, value, depth = queue.popleft()
        if type(value) in _ATOMS or id(value) in seen or name.startswith("__"):
            continue
        seen.add(id(value))
        while name in found:  # An outer frame has another object under the same name.
            name += "'"
        found[name] = value
        if depth < _DEPTH:
            queue.extend((name + path, member, depth + 1) for path, member in _members(value))
    return found


def is_scripts(kind: type) -> bool:
    """Return whether a class is the script's own, and not a library's."""
    return _is_scripts_module(sys.modules.get(kind.__module__), kind.__module__)


def _locals(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's variables, without keeping alive what the script later drops.

    Before Python 3.13, reading them leaves a second copy with the frame, which is emptied here.
    """
    code, left = frame.f_code, frame.f_locals
    found = dict(left)
    is_copy = type(left) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(left) <= _UNSHARED and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left.pop(name, None)
    return found


def _is_scripts_module(module: Any, name: str) -> bool:
    package = str(name).partition(".")[0]
    if package == "keepstep" or (package in sys.stdlib_module_names and package != "__main__"):
        return False
    return not str(attributes(module).get("__file__")).startswith(_LIBRARIES)


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if len(value) > _MEMBERS:
            return []
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return [(f"[{key!r}]", member) for key, member in items if type(key) in _ATOMS]
    found = list(itertools.islice(attributes(value).items(), 8 * _MEMBERS))
    if kind is ModuleType and _is_scripts_module(value, value.__name__):
        return [(f".{name}", member) for name, member in found if type(member) is FunctionType]
    if is_torch_part(value) or not (kind in (Namespace, SimpleNamespace) or is_scripts(kind)):
        return []
    return [(f".{name}", member) for name, member in found]
