"""What is known of a value in the script without running it, and what it depends on."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from keepstep.loop.script.source import Function, Scope, Site

UNKNOWN: Any = object()
Key = tuple[Hashable, Hashable]
"""Where a value is kept: a scope and a name, or an object's ``place`` and an attribute or item."""
CONTENT = ("content",)
"""Stands for all of an object in a ``Key``, when it is changed in place."""


class Label(NamedTuple):
    """One thing that a value depends on. Those about a variable have its ``Key`` in ``of``.

    The kinds that a resume gets wrong are:

    - ``count``: a count that starts over.
    - ``lost``: a variable as an earlier step has left it.
    - ``carried``: the same, from an earlier turn of the outermost loop.
    - ``unset``: the same, for a variable that has no value before the loop.
    - ``stepped``: a variable that a finished loop of steps has set.
    - ``stale``: a variable that replayed code has computed from a later state.

    ``read`` has the name of an item or attribute that checkpoints hold.
    """

    kind: str
    of: Hashable = None


Labels = frozenset[Label]


def label(kind: str, of: Hashable = None) -> Labels:
    return frozenset([Label(kind, of)])


NONE: Labels = frozenset()
TIME = label("time")
VARIES = label("varies")
"""Differs from step to step, as a batch or a random number does."""
STATE = label("state")
"""Computed from objects that training changes."""
STEP, BATCH, EPOCH = label("run.step"), label("run.batch"), label("run.epoch")
"""Counts that the run has restored."""
PROGRESS = label("progress")
"""The number of the current epoch or step."""
INDEX = label("index")
"""The variable of an ordinary loop."""
TURN = label("turn")
"""Differs between the turns of a loop that stands in for ``run.epochs``."""
FAULTS = ("count", "lost", "carried", "unset", "stepped", "stale")
HELD, TRAINED = 1, 2
"""For ``Value.saved``: checkpoints hold it; and it is or has tensors that training changes."""


@dataclass(eq=False)
class RunLoop:
    """One call of ``run.epochs``, ``run.batches``, ``run.steps`` or ``run.tick``."""

    kind: str
    site: Site
    run: str
    """What the script calls the run there."""
    is_certain: bool
    """Whether this launch is known to get there."""
    length: int | None = None
    is_wrapped: bool = False
    """Whether it is drawn from through an iterator that is no progress bar."""


class Closure(NamedTuple):
    """A function of the script, and the scope that it was defined in."""

    node: Function
    scope: Scope


class Value(NamedTuple):
    """Stands for a value of the script. Never compare two, as ``obj`` may be a tensor."""

    labels: Labels = NONE
    obj: Any = UNKNOWN
    place: Hashable = None
    """Identifies the object that changes if this value is changed in place."""
    saved: int = 0
    kind: str = ""
    """If known: range, count, data, iterator, flag, nonzero, or a copy of trained tensors."""
    parts: tuple[Value, ...] | None = None
    item: Value | None = None
    """What iterating over it gives."""
    loop: RunLoop | None = None
    """The run's iterator that it is, or wraps."""
    function: Closure | None = None
    when: str | None = None
    """A condition under which this step has set it."""

    def tagged(self, labels: Labels) -> Value:
        if not labels:
            return self
        parts = self.parts and tuple(part.tagged(labels) for part in self.parts)
        item = self.item and self.item.tagged(labels)
        return self._replace(labels=self.labels | labels, parts=parts, item=item)

    def without(self, labels: Labels) -> Value:
        if self.labels.isdisjoint(labels):
            return self
        parts = self.parts and tuple(part.without(labels) for part in self.parts)
        item = self.item and self.item.without(labels)
        return self._replace(labels=self.labels - labels, parts=parts, item=item)


NOTHING = Value()


def labels_of(values: Iterable[Value]) -> Labels:
    return NONE.union(*(value.labels for value in values))


def faults(labels: Labels) -> Labels:
    return frozenset(each for each in labels if each.kind in FAULTS)


def lost(key: Key) -> Labels:
    """Return the labels which say that ``key`` has its value from before a checkpoint."""
    return frozenset([Label("lost", key), Label("carried", key), Label("unset", key)])


def together(values: Iterable[Value]) -> Value:
    """Return the tuple of ``values``."""
    parts = tuple(values)
    return Value(labels_of(parts), kind="data", parts=parts)


def either(a: Value, b: Value) -> Value:
    """Return a value that may be ``a`` or ``b``."""
    parts = None
    if a.parts and b.parts and len(a.parts) == len(b.parts):
        parts = tuple(map(either, a.parts, b.parts))
    return Value(
        a.labels | b.labels,
        a.obj if a.obj is b.obj else UNKNOWN,
        a.place or b.place,
        max(a.saved, b.saved),
        a.kind or b.kind,
        parts,
        either(a.item, b.item) if a.item and b.item else a.item or b.item,
        a.loop or b.loop,
        a.function or b.function,
    )


def is_literal(node: ast.expr | None) -> bool:
    """Return whether an expression is a constant start, as ``0``, ``[]`` or ``zeros(3)`` are."""
    if isinstance(node, ast.Tuple | ast.List):
        return all(map(is_literal, node.elts))
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_number = name in ("tensor", "float") and all(map(is_literal, node.args))
        return is_number or "zeros" in name
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Dict) and not node.keys)
