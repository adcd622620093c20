"""The base of the tracer: where a trace stands, reading and setting values, and their uses."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.loop.script import live
from keepstep.loop.script.findings import Count, OuterLoop
from keepstep.loop.script.memory import LEAVE, NEED, READ, RECORD, SAVE, TRAIN, Memory, Variable
from keepstep.loop.script.source import Located, Scope, Site, Sources
from keepstep.loop.script.values import (
    CONTENT,
    FAULTS,
    HELD,
    NONE,
    NOTHING,
    TIME,
    TURN,
    UNKNOWN,
    Key,
    Label,
    Labels,
    RunLoop,
    Value,
    label,
    lost,
)


class Script(NamedTuple):
    """What a trace starts from."""

    run: Any
    vars: dict[Any, Any]
    saved: live.SavedObjects
    sources: Sources
    loader: Any
    """What ``run.batches`` is being given, if that is the method being called."""


@dataclass(eq=False)
class OpenLoop:
    """A loop that the trace is in."""

    scope: Scope
    kind: str | None
    """That of a ``RunLoop``; ``outer`` around loops of steps; None for an ordinary loop."""
    first_write: int
    leaves: Labels = NONE
    """What its ``break`` statements depend on."""


@dataclass
class Results:
    """What the function that is being traced returns and yields."""

    values: list[Value] = field(default_factory=list)
    loop: RunLoop | None = None
    """The run's iterator that it yields from."""


class Tracer(ABC):
    """Follows the script's code without running it, and tracks what each value depends on."""

    def __init__(self, script: Script, scope: Scope) -> None:
        self.script, self.scope = script, scope
        self.memory = Memory()
        self.control = NONE
        """What decides whether the present code runs."""
        self.conditions: list[str | None] = []
        self.still_none: list[str] = []
        """The variables that the present code sets only once, as in ``if first is None``."""
        self.loops: list[OpenLoop] = []
        self.results = Results()
        self.outer: OuterLoop | None = None
        """The loop that stands in for ``run.epochs``, while inside one."""
        self.outer_loops: list[OuterLoop] = []
        self.counts: dict[ast.AST, Count] = {}
        self.feeds: dict[ast.AST, tuple[Site, Any] | None] = {}
        """For each expression that steps draw from, its object if that may lose its place."""
        self.entered: list[RunLoop] = []
        self.guards = 0
        """How many conditions that change from step to step the present code is under."""
        self.catches: list[Site] = []
        """The open ``try`` statements' handlers, around a loop, that let the script go on."""
        self.swallowed: list[tuple[Site, RunLoop | None]] = []
        """Handlers that end a loop in mid-step unnoticed. None stands for a ``tick`` loop."""
        self.is_after_block = self.has_arrived = False
        self.doubts = self.handlers = self.jumps = self.work = 0
        """Open branches that may never run; open ``try`` blocks; jumps passed; nodes traced."""

    @abstractmethod
    def value(self, node: ast.expr) -> Value:
        """Trace an expression."""

    @abstractmethod
    def block(self, statements: list[ast.stmt]) -> bool:
        """Trace statements. Return False if they always jump elsewhere."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, source: ast.expr | None = None) -> None:
        """Trace an assignment of ``value``, which the expression ``source`` has given."""

    @abstractmethod
    def iterate(
        self, node: Located, target: ast.expr, over: Value, body: Callable[[], Any]
    ) -> None:
        """Trace a ``for`` loop."""

    def site(self, node: Located) -> Site:
        return Site(self.scope.source, node)

    def is_in(self, *kinds: str) -> bool:
        return any(loop.kind in kinds for loop in self.loops)

    @contextmanager
    def under(self, labels: Labels) -> Iterator[None]:
        before, self.control = self.control, self.control | labels
        self.guards += bool(labels)
        yield
        self.guards -= bool(labels)
        self.control = before

    def key_of(self, name: str) -> Key:
        scope: Scope | None = self.scope
        while scope is not None and name not in scope.names:
            scope = scope.parent
        key = (scope.node if scope else id(self.scope.globals)), name
        if key not in self.memory.initial:
            builtins = self.scope.globals.get("__builtins__", {})
            builtins = builtins if isinstance(builtins, dict) else vars(builtins)
            for values in (scope.given,) if scope else (builtins, self.scope.globals):
                if name in values:
                    self.memory.initial[key] = self.script.saved.value(values[name])
        return key

    def load(self, key: Key, name: str, node: Located) -> Value:
        value = self.memory.get(key) or NOTHING
        if value.when is not None and value.when in self.conditions:
            value = value.without(lost(key))
        if own := value.labels & lost(key):
            self.note_use(READ, own, node)
            self.note_use(NEED, NONE if self.guards or self.is_after_block else own, node)
        if value.place is not None:
            self.memory.names.setdefault(value.place, name)
        return self.memory.current(value)

    def store(self, key: Key, value: Value, variable: Variable, is_reset: bool = False) -> None:
        """Set ``key``, and note what kind of variable that makes it."""
        kept = value.tagged(self.control - TIME)._replace(when=None)
        known = self.memory.write(key, kept, variable)
        if known.is_reset and not is_reset:
            known.site = variable.site
        if self.loops or value.kind == "copy":
            known.is_exempt |= value.labels >= TIME or value.kind == "iterator"
            known.is_reset |= is_reset or self.control >= TIME
            known.is_flag &= type(value.obj) is bool or value.kind == "flag"
            known.is_constant &= not value.labels and self.control <= lost(key)
            known.matters_unused |= variable.matters_unused

    def change(self, changed: Value, by: Value, node: Located, *, keeps: bool, adds: bool) -> None:
        """Trace a change in place, which ``keeps`` a part of the content, or ``adds`` to it."""
        labels, key = self.memory.whole(by), (changed.place, CONTENT)
        if changed.saved:
            self.use(TRAIN, labels | changed.labels, node)
        if changed.place is None:
            return
        is_array = not isinstance(changed.obj, live.CONTAINERS) and changed.kind != "data"
        is_sum = (adds or bool(labels & lost(key))) and (is_array or live.is_array(changed.obj))
        if keeps or adds:
            labels |= self.memory.values.get(key, NOTHING).labels
        if is_sum:
            self.note_use(READ, labels & lost(key), node)
        name = self.memory.names.get(changed.place) or ast.unparse(node)
        variable = Variable(name, self.site(node), False, bool(changed.saved), is_sum)
        content = Value(labels, kind="copy" * (by.kind == "copy" and not keeps))
        self.store(key, content, variable, is_reset=not (keeps or adds or labels))

    def use(self, how: str, labels: Labels, node: Located) -> None:
        """Note that the code at ``node`` has an effect, which depends on ``labels``."""
        if self.is_after_block and how not in (SAVE, RECORD):
            return
        control, labels = self.control, labels | self.control
        self.note_use(how, labels, node)
        if self.outer is None or how == RECORD:
            return
        is_step = self.is_in("batches", "steps")
        for each in labels:
            if each.kind == ("stale" if is_step else "stepped"):
                self.hazard(each.kind if how == TRAIN else how, node, each.of)
        # Writing one file again and again leaves the right one in the end.
        overwrites = how == SAVE and (labels >= TURN or self.memory.is_from_state(control))
        if not is_step and (how == LEAVE or overwrites) and self.memory.is_from_state(labels):
            self.hazard(how, node)

    def note_use(self, how: str, labels: Labels, node: Located) -> None:
        for each in labels:
            if each.kind in FAULTS:
                self.memory.uses.setdefault(each, {}).setdefault(how, self.site(node))

    def hazard(self, reason: str, node: Located, key: Any = None) -> None:
        """Note why the loop that stands in for ``run.epochs`` cannot be replayed."""
        if self.outer is not None:
            self.outer.hazards.setdefault((reason, key), self.site(node))

    def needs_steps(self, value: Value, node: Located, fails: Callable[[Any, Any], bool]) -> None:
        """Note code that ``fails`` for a key and its value, if a replay skips the steps."""
        if self.outer is None or self.handlers or self.is_in("batches", "steps"):
            return
        if any(each.kind == "stepped" for each in self.control):
            return  # The script checks that there were steps.
        for each in value.labels:
            key: Any = each.of
            if each.kind == "stepped" and fails(key, self.memory.before_steps.get(key)):
                self.hazard("fails", node, key)

    def count(self, node: ast.Call, loop: RunLoop, kind: str) -> Labels:
        """Return the label of a count that starts over on a resume."""
        self.counts.setdefault(node, Count(kind, self.site(node), loop))
        return label("count", node)

    def feed(self, node: ast.expr, over: Value, is_renewed: bool = False) -> Labels:
        """Return the label of the items that steps take from an object that is not saved."""
        is_live = over.obj is not UNKNOWN and isinstance(node, ast.Name | ast.Attribute)
        may_lose = is_live and not (over.loop or is_renewed or over.saved == HELD)
        # Only a loop's first turn shows whether it makes the object before it uses it.
        known = self.feeds.setdefault(node, (self.site(node), over.obj) if may_lose else None)
        return label("count", node) if known else NONE

    def uses_of(self, node: Hashable) -> dict[str, Site]:
        return self.memory.uses.get(Label("count", node), {})
