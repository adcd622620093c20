"""Tracing loops: each loop of training is traced again as a resumed launch would enter it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from keepstep.loop.script import live
from keepstep.loop.script.findings import OuterLoop, counter_in
from keepstep.loop.script.iterators import is_restored
from keepstep.loop.script.memory import LEAVE, Values
from keepstep.loop.script.source import Located
from keepstep.loop.script.statements import Statements
from keepstep.loop.script.tracer import OpenLoop
from keepstep.loop.script.values import (
    BATCH,
    EPOCH,
    INDEX,
    NONE,
    NOTHING,
    STEP,
    TURN,
    UNKNOWN,
    Key,
    Label,
    Labels,
    RunLoop,
    Value,
    faults,
    label,
)

_MOST_TURNS = 3


class Loops(Statements):
    """The whole tracer.

    A first turn shows what a loop sets, and whether it holds steps. If so, the next turns start
    with those variables marked as lost, and show where their values go.
    """

    def loop(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.For):
            over = self.value(node.iter)
            is_held = over.loop and over.loop.is_wrapped and isinstance(node.iter, ast.Name)
            if is_held and any(isinstance(each, ast.Break) for each in ast.walk(node)):
                self.swallowed += ((site, over.loop) for site in self.catches)
            return self.iterate(node, node.target, over, lambda: self.block(node.body))

        def turn(_: Labels) -> None:
            test = self.value(node.test).labels
            self.loops[-1].leaves |= test
            if self.loops[-1].kind:
                self.use(LEAVE, test, node)
            else:
                self.control |= faults(test)
            self.block(node.body)

        self._trace(node, NOTHING, turn)

    def iterate(
        self, node: Located, target: ast.expr, over: Value, body: Callable[[], Any]
    ) -> None:
        def turn(labels: Labels) -> None:
            item = self.item_of(over)
            self.control |= NONE if self.loops[-1].kind else faults(over.labels)
            self.assign(target, item.without(INDEX).tagged(labels) if labels else item)
            body()

        self._trace(node, over, turn)

    def _trace(self, node: Located, over: Value, turn: Callable[[Labels], None]) -> None:
        memory, control, jumps = self.memory, self.control, self.jumps
        loop = OpenLoop(self.scope, over.loop.kind if over.loop else None, len(memory.writes))
        if over.loop is not None:
            self._begin(over.loop)
        before, entered, found = dict(memory.values), len(self.entered), len(self.outer_loops)
        is_outermost, outer, labels = not self.loops, self.outer, NONE
        self.loops.append(loop)
        turn(NONE)
        inside = {each.kind: each for each in self.entered[entered:]}
        steps = inside.get("batches") or inside.get("steps")
        if loop.kind is None and "tick" in inside:
            loop.kind, labels = "tick", self._restarts(node, over, inside["tick"], is_outermost)
        elif loop.kind is None and steps and "epochs" not in inside and not self.is_in("epochs"):
            loop.kind, labels = "outer", TURN
            if outer is None and isinstance(node, ast.For | ast.While):
                self.outer = OuterLoop(self.site(node), steps)
                self.outer_loops[found:] = [self.outer]
                if over.labels >= STEP or memory.is_from_state(over.labels):
                    self.outer.starts_later = True
                    self.hazard("starts", node)
        written: dict[Key, None] = {}
        known = None
        for _ in range(_MOST_TURNS if loop.kind else 0):
            written = dict.fromkeys(memory.writes[loop.first_write :])
            if known == (known := (len(written), len(memory.uses))):
                break
            keys = self._replay(written) if loop.kind == "outer" else written
            memory.resume(keys, before, is_outermost)
            self.control = control
            turn(labels)
        self.loops.pop()
        self.control, self.jumps, self.outer = control, jumps, outer
        if loop.kind in ("batches", "steps", "epochs"):
            memory.end_steps(written, before)

    def _begin(self, loop: RunLoop) -> None:
        """Mark what a launch that resumes in ``loop`` gets wrong in the code before it."""
        self.entered.append(loop)
        memory = self.memory
        first = next((each.first_write for each in self.loops if each.kind == "outer"), None)
        replayed = set(memory.writes[first:]) if first is not None else ()
        values: Values = memory.values
        for key, value in values.items():
            if key not in memory.variables or memory.variables[key].is_saved or value.saved:
                continue
            if Label("stepped", key) in value.labels or value.kind == "copy":
                values[key] = value.tagged(label("lost", key))
            elif key in replayed:
                is_count = value.labels >= STEP and not value.labels >= BATCH
                if is_count or memory.is_from_state(value.labels):
                    values[key] = value.tagged(label("stale", key))

    def _replay(self, written: dict[Key, None]) -> list[Key]:
        """Return the keys that replaying the earlier turns of an outer loop does not make again."""
        memory, lost = self.memory, []
        for key in written:
            value = memory.values.get(key, NOTHING)
            is_stepped = any(each.kind == "stepped" for each in value.labels)
            is_saved = memory.variables[key].is_saved
            if is_stepped or (not is_saved and memory.is_from_state(value.labels)):
                lost.append(key)
            elif key in memory.values:
                obj = UNKNOWN if live.is_atom(value.obj) else value.obj
                memory.values[key] = value.tagged(TURN)._replace(obj=obj)
        return lost

    def _restarts(self, node: Located, over: Value, tick: RunLoop, is_outermost: bool) -> Labels:
        """Return the label of the items of a loop around ``run.tick``, if that starts over."""
        counter = counter_in(node)
        if counter is None and isinstance(node, ast.For) and not self.is_in("epochs"):
            return self.feed(node.iter, over)
        if counter is None or over.kind not in ("range", "count"):
            return NONE
        if is_restored(over.labels, EPOCH):
            return NONE
        labels = self.count(counter, tick, "range")
        if is_outermost and over.kind == "range" and not is_restored(self.loops[-1].leaves, NONE):
            self.note_use(LEAVE, labels, node)
        return labels
