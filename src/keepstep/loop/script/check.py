"""``ScriptCheck``: tracing the calling script once for each loop, and saying what it has found."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from keepstep._log import log, warn_for_all
from keepstep.errors import KeepstepError
from keepstep.loop.script import bytecode
from keepstep.loop.script.feeds import Feed
from keepstep.loop.script.findings import Finding, describe_variables, swallowed_error, unread_count
from keepstep.loop.script.live import SavedObjects
from keepstep.loop.script.loops import Loops
from keepstep.loop.script.memory import TRAIN, Variable
from keepstep.loop.script.source import Frame, Scope, Sources, local_names, path_to
from keepstep.loop.script.tracer import Script
from keepstep.loop.script.unread import UnreadVariables, Updated
from keepstep.loop.script.values import UNKNOWN

_ON_ANOTHER_RANK = "another rank has found a line in the script that would make a resume differ"


class ScriptCheck:
    """Names the counts, loops and variables of the script that a resume would get wrong.

    It only reads: no code of the script is run, and no variable is changed or kept alive. Code that
    cannot be read or followed gives no error, and only the warnings that its bytecode allows.
    """

    def __init__(
        self, variables: dict[Any, Any], saved_objects: Callable[[], SavedObjects]
    ) -> None:
        self._vars, self._saved_objects = variables, saved_objects
        self._entry: dict[tuple[int, CodeType], int] = {}
        self._seen: set[tuple[CodeType, int]] = set()
        self._findings: dict[str, Finding] = {}
        self._variables: list[Variable] = []
        self._feeds: dict[str, Feed] = {}
        self._said: set[str] = set()
        self._unread: UnreadVariables | None = None
        self._judged: set[str] = set()
        """The names of the variables that a trace has seen being set."""
        self._judged_objects: set[str] = set()
        """Those of the objects that it has seen being changed in place."""

    def enter(self, frame: FrameType | None) -> None:
        """Note where each running frame is as the run is entered. Loops around that don't count."""
        self._entry = {(id(each), each.f_code): each.f_lineno for each in _stack(frame)}

    def trace(self, run: object, caller: FrameType, loader: Any = UNKNOWN) -> None:
        """Trace the block, unless ``caller`` has called the run from the same place before."""
        if (place := (caller.f_code, caller.f_lasti)) in self._seen:
            return
        self._seen.add(place)
        try:
            saved, sources = self._saved_objects(), Sources(caller)
            saved.add([loader] * (loader is not UNKNOWN))
            tracer = self._trace(Script(run, self._vars, saved, sources, loader), caller)
            if tracer is not None:
                self._collect(tracer)
            self._unread = self._unread or UnreadVariables(caller, saved)
            if sources.is_missing(caller):
                self._unread.watch_loop(caller, saved)
                if counter := bytecode.counter_around(*place):
                    warn_for_all(unread_count(counter, caller))
        except Exception:
            log.debug("keepstep: the calling code could not be followed", exc_info=True)

    def refuse(self, on_any_rank: Callable[[bool], bool]) -> None:
        """Raise on all ranks if any has found a line for which a new run is refused."""
        lines = [each.message for each in self._findings.values() if each.is_fatal]
        if on_any_rank(bool(lines)):
            lines += [f"Also, {describe_variables(self._variables)}"] if self._variables else []
            raise KeepstepError("\n".join(lines) or _ON_ANOTHER_RANK)

    def warn_of_lines(self) -> None:
        for place, finding in self._findings.items():
            if place not in self._said:
                self._said.add(place)
                warn_for_all(finding.message)

    def warn(self) -> None:
        """Give the warnings that are still due, with all new variables in one."""
        self.warn_of_lines()
        for site, feed in self._feeds.items():
            if site not in self._said and feed.is_lost(self._saved_objects):
                self._said.add(site)
                warn_for_all(feed.describe())
        variables: list[Variable | Updated] = [*self._variables]
        if self._unread is not None:
            variables += self._unread.changed(self._judged, self._judged_objects)
        self._variables = []
        if variables:
            self._said.update(each.name for each in variables)
            warn_for_all(describe_variables(variables))

    def _trace(self, script: Script, caller: FrameType) -> Loops | None:
        """Trace from the outermost frame in the block that is seen to lead to ``caller``."""
        frames: list[tuple[Frame, int | None]] = []
        for each in _stack(caller):
            entry = self._entry.get((id(each), each.f_code))
            if frame := script.sources.frame(each, frames[-1][0] if frames else None):
                frames.append((frame, entry))
            if entry is not None:
                break
        for frame, entry in reversed(frames):
            if (tracer := _trace_frame(script, frame, entry)).has_arrived:
                return tracer
        return None

    def _collect(self, tracer: Loops) -> None:
        found = [count.finding(tracer.uses_of(node)) for node, count in tracer.counts.items()]
        found += (loop.finding(tracer.memory) for loop in tracer.outer_loops)
        found += (swallowed_error(*each) for each in tracer.swallowed)
        for site, value in filter(None, tracer.feeds.values()):
            if TRAIN in tracer.uses_of(site.node):
                name = ast.unparse(site.node)
                self._feeds[str(site)] = Feed(name, site, value, tracer.script.saved)
        variables = tracer.memory.variables.values()
        self._judged.update(each.name for each in variables)
        self._judged_objects.update(each.name for each in variables if not each.is_name)
        # A later trace knows more of the live objects, so it replaces what has not been said yet.
        self._findings = {str(each.site): each for each in found if each is not None}
        named = {each.name: each for each in tracer.memory.lost_variables()}
        self._variables = [each for name, each in named.items() if name not in self._said]


def _trace_frame(script: Script, frame: Frame, entry: int | None) -> Loops:
    """Trace a frame's code from line ``entry``, where it entered the run, or else all of it."""
    node, scope = frame.function, frame.outer
    names = frozenset() if isinstance(node, ast.Module) else local_names(node)
    tracer = Loops(
        script, Scope(scope.source, node, scope.globals, scope, names, frame.values, frame)
    )
    if isinstance(node, ast.Lambda):
        tracer.value(node.body)
    elif entry is None:
        tracer.block(node.body)
    else:
        path = list(path_to(node.body, entry))
        statement = path[-1][0][path[-1][1]] if path else None
        if isinstance(statement, ast.With):
            tracer.block(statement.body)
            tracer.is_after_block = True
        for block, at in reversed(path):
            tracer.block(block[at + 1 :])
    return tracer


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
