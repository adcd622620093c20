"""Tracing the run's methods, and the iterators that count or wrap its items."""

from __future__ import annotations

import ast

from keepstep.loop.cursor import length_of
from keepstep.loop.script import live, words
from keepstep.loop.script.calls import Call, Calls
from keepstep.loop.script.memory import LEAVE, RECORD, TRAIN
from keepstep.loop.script.values import (
    BATCH,
    EPOCH,
    INDEX,
    NONE,
    NOTHING,
    PROGRESS,
    STEP,
    UNKNOWN,
    VARIES,
    Labels,
    RunLoop,
    Value,
    labels_of,
    together,
)

_LOOPS = ("epochs", "batches", "steps", "tick")
_PASSES_ON = ("tqdm", "track", "iter", "cycle", "chain", "islice")
_USES_UP = ("sum", "len", "max", "min", "any", "all", "deque", "print", *words.COLLECTS)


class Iterators(Calls):
    """Follows the run's iterators through wrappers, and labels the counts that start over."""

    def call_iterator(self, call: Call) -> Value | None:
        node, name, callee, owner, args, keywords = call
        if owner.obj is self.script.run:
            return self._of_the_run(call)
        if isinstance(callee.obj, type) and callee.obj.__module__ in ("builtins", "itertools"):
            name = callee.obj.__name__
        labels, first = labels_of(call.given), args[0] if args else keywords.get("iterable")
        if name in ("range", "trange") or (name == "count" and isinstance(callee.obj, type)):
            stop = Value(obj=args[0].obj if len(args) == 1 else UNKNOWN)
            kind = "count" if name == "count" else "range"
            return Value(labels, kind=kind, item=Value(labels | INDEX), parts=(stop,))
        if first is None or any(isinstance(each, ast.Starred) for each in node.args):
            return None
        if name == "next":
            self.use(TRAIN, labels, node)
            if (item := self._follow_next(call, first)) is not None:
                return item.tagged(VARIES)
            return self.item_of(first).without(INDEX).tagged(VARIES | self._drawn(node, first))
        if name == "enumerate":
            start = labels_of([*args[1:], keywords.get("start", NOTHING)])
            index = Value(start | self._starts_over(call, first.loop, "enumerate", start))
            item = together([index.tagged(NONE if first.loop else INDEX), self.item_of(first)])
            return Value(labels, kind="iterator", item=item, loop=first.loop)
        if name in ("zip", "zip_longest"):
            return self._zip(call)
        if name == "islice" and first.loop is not None:
            self._limit(call, first.loop, "islice", args[1:])
        wrapped = next((each for each in call.given if each.loop), None)
        if name in words.COLLECTS and not (wrapped or keywords):
            item = self.item_of(first)
            return Value(self.memory.whole(first), saved=item.saved, kind="data", item=item)
        if name in _PASSES_ON or (wrapped and name not in _USES_UP):
            inner = wrapped or first
            kind = inner.kind if name in ("tqdm", "track") else ""
            item = self.item_of(inner)
            return Value(inner.labels, UNKNOWN, None, 0, kind or "iterator", None, item, inner.loop)
        return None

    def _follow_next(self, call: Call, source: Value) -> Value | None:
        """Trace the script's own ``__next__``, which may keep a count or a batch."""
        if source.saved or source.loop:
            return None
        method = Value(obj=live.attribute(source.obj, "__next__"))
        return self._follow(Call(call.node, "__next__", method, source, [], {}))

    def _drawn(self, node: ast.Call, source: Value) -> Labels:
        """Return the label of what ``next`` gives in a loop, from an iterator made before that."""
        if not (self.loops and node.args) or self.is_after_block:
            return NONE
        loop = next((each for each in self.loops if each.kind != "epochs"), self.loops[0])
        name = getattr(node.args[0], "id", None) or getattr(node.args[0], "attr", None)
        is_renewed = any(key[1] == name for key in self.memory.writes[loop.first_write :])
        return self.feed(node.args[0], source, is_renewed)

    def _of_the_run(self, call: Call) -> Value:
        node, name, labels = call.node, call.name, labels_of(call.given)
        if name == "save":
            self.note_use(RECORD, NONE.union(*map(self.memory.whole, call.given)), node)
        if name not in _LOOPS or not isinstance(node.func, ast.Attribute):
            return NOTHING
        frame = self.scope.frame
        is_running = frame is not None and frame.callee is None and self.scope.is_at(node)
        self.has_arrived |= is_running
        run = ast.unparse(node.func.value)
        loop = RunLoop(name, self.site(node), run, is_running or not self.doubts)
        if name == "tick":
            self.entered.append(loop)
            return NOTHING
        self.use(TRAIN, labels, node)
        if name == "batches" and call.given and (loader := call.given[0].obj) is not UNKNOWN:
            loop.length = length_of(loader) if loader is self.script.loader else None
            self.script.saved.add([loader])
        item = Value(labels | (VARIES if name == "batches" else PROGRESS))
        return Value(kind="iterator", item=item, loop=loop)

    def _zip(self, call: Call) -> Value:
        loop = next((each.loop for each in call.args if each.loop), None)
        items = []
        for node, each in zip(call.node.args, call.args, strict=True):
            item, kind = self.item_of(each), each.kind
            name = getattr(getattr(node, "func", None), "id", None)
            if isinstance(node, ast.Call) and name in ("cycle", "iter") and node.args:
                kind = self.value(node.args[0]).kind
            is_saved = live.is_array(each.obj) is False and each.saved
            if loop and not each.loop and kind in ("range", "count", "data") and not is_saved:
                item = item.tagged(self._starts_over(call, loop, "zip", each.labels))
                if kind == "range":
                    self._limit(call, loop, "zip", [(each.parts or [each])[0].tagged(each.labels)])
            items.append(item)
        return Value(labels_of(call.args), kind="iterator", item=together(items), loop=loop)

    def _limit(self, call: Call, loop: RunLoop, kind: str, limits: list[Value]) -> None:
        """Note a limit on a pass. One on epochs or steps is a limit for each launch, and fine."""
        stop = limits[0].obj if len(limits) == 1 else UNKNOWN
        is_loose = stop is None or (type(stop) is int and stop >= (loop.length or stop + 1))
        if loop.kind == "batches" and not is_loose:
            self.note_use(LEAVE, self._starts_over(call, loop, kind, labels_of(limits)), call.node)

    def _starts_over(self, call: Call, loop: RunLoop | None, kind: str, start: Labels) -> Labels:
        """Return the label of a count around ``loop``, unless its start is restored."""
        if loop is None or is_restored(start, EPOCH if loop.kind == "epochs" else BATCH):
            return NONE
        return self.count(call.node, loop, kind)


def is_restored(labels: Labels, count: Labels) -> bool:
    """Return whether a value comes from ``count``, from ``run.step`` or from a saved item."""
    return any(each in count | STEP or each.kind == "read" for each in labels)
