"""Tracing calls: into the script's own functions, and by name for those of libraries."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Hashable, Iterable
from functools import partial, reduce
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from keepstep.loop.cursor import length_of
from keepstep.loop.script import live, words
from keepstep.loop.script.expressions import Expressions
from keepstep.loop.script.memory import ANY_NAME, LEAVE, RECORD, SAVE, TRAIN
from keepstep.loop.script.source import (
    Frame,
    Located,
    Scope,
    is_generator,
    local_names,
    parameters,
)
from keepstep.loop.script.tracer import OpenLoop, Results
from keepstep.loop.script.values import (
    CONTENT,
    NONE,
    NOTHING,
    STATE,
    TIME,
    TRAINED,
    UNKNOWN,
    VARIES,
    Closure,
    Labels,
    Value,
    either,
    faults,
    labels_of,
)

_DEEPEST, _MOST_WORK = 6, 40_000
"""Beyond this many nested calls, or nodes in all, only running functions are followed."""


class Call(NamedTuple):
    """A call whose parts have been traced."""

    node: ast.Call
    name: str
    callee: Value
    owner: Value
    """The object whose method it is, or ``NOTHING``."""
    args: list[Value]
    keywords: dict[str | None, Value]

    @property
    def given(self) -> list[Value]:
        return [*self.args, *self.keywords.values()]


class Calls(Expressions):
    """Traces calls, and tells those that train from those that only compute or log."""

    _stack: tuple[Closure, ...] = ()

    @abstractmethod
    def call_iterator(self, call: Call) -> Value | None:
        """Return the result of a call that makes or wraps an iterator, or None for another."""

    def call(self, node: ast.Call, is_statement: bool = False) -> Value:
        func, owner = node.func, NOTHING
        if isinstance(func, ast.Attribute):
            owner = self.value(func.value)
            name, callee = func.attr, self.attribute(owner, func)
        else:
            name, callee = getattr(func, "id", ""), self.value(func)
        args = [self.value(each) for each in node.args]
        keywords = {each.arg: self.value(each.value) for each in node.keywords}
        call = Call(node, name, callee, owner, args, keywords)
        if owner.obj is not self.script.run and (result := self._follow(call)) is not None:
            return result
        if (made := self.call_iterator(call)) and made.loop and owner.obj is not self.script.run:
            made.loop.is_wrapped |= name not in ("tqdm", "track")
        return made or self._method(call) or self._other(call, is_statement)

    def get_property(self, getter: Any, owner: Value, node: Located) -> Value:
        closure, _ = self._resolve(Value(obj=getter), NOTHING)
        if closure is None or not self._may_enter(closure):
            return Value(self.memory.whole(owner) - STATE, saved=owner.saved)
        return self._enter(closure, [owner], {}, None)

    def _follow(self, call: Call) -> Value | None:
        """Trace the script's function that is called. Return None if there is none to read."""
        closure, first = self._resolve(call.callee, call.owner)
        frame = (
            self.scope.frame.callee if self.scope.frame and self.scope.is_at(call.node) else None
        )
        if frame is not None and not isinstance(frame.function, ast.Module):
            if closure is None and getattr(frame.function, "name", None) == call.name:
                closure = Closure(frame.function, frame.outer)
                first = [call.owner] * (parameters(frame.function)[:1] == ["self"])
            if closure is not None and closure.node is not frame.function:
                frame = None
        if closure is None or not (frame or self._may_enter(closure)):
            return None
        is_spread = any(isinstance(each, ast.Starred) for each in call.node.args)
        keywords = dict(call.keywords)
        if is_spread:
            keywords[None] = Value(labels_of(call.given))
        return self._enter(closure, first + ([] if is_spread else call.args), keywords, frame)

    def _resolve(self, callee: Value, owner: Value) -> tuple[Closure | None, list[Value]]:
        """Return the function behind ``callee``, and the arguments that are bound to it."""
        obj, first, value = callee.obj, [], self.script.saved.value
        if callee.function is not None or obj is UNKNOWN or isinstance(obj, type):
            return callee.function, []
        if isinstance(obj, partial):
            first, obj = [*map(value, obj.args)], obj.func
        if not isinstance(obj, FunctionType | MethodType):
            obj, owner = live.attribute(obj, "__call__"), callee
        if isinstance(obj, MethodType):
            first.insert(0, owner if owner.obj is obj.__self__ else value(obj.__self__))
            obj = obj.__func__
        for _ in range(_DEEPEST):
            obj = live.own_attributes(obj).get("__wrapped__", obj)
        found = self.script.sources.function(obj) if isinstance(obj, FunctionType) else None
        return found and Closure(*found), first

    def _may_enter(self, closure: Closure) -> bool:
        is_open = any(each.node is closure.node for each in self._stack)
        return not is_open and len(self._stack) < _DEEPEST and self.work < _MOST_WORK

    def _enter(
        self,
        closure: Closure,
        args: list[Value],
        keywords: dict[str | None, Value],
        frame: Frame | None,
    ) -> Value:
        node, outer = closure
        before = self.scope, self.results, self.control, self.jumps, self._stack
        self.scope, self._stack = outer, (*self._stack, closure)
        given = self._arguments(node.args, args, keywords)
        names = local_names(node)
        self.scope = Scope(outer.source, node, outer.globals, outer, names, frame=frame)
        self.results = results = Results()
        for name in names:
            self.memory.values.pop((node, name), None)
        for name in parameters(node):
            self.bind(name, given.get(name, given[None]), node)
        is_lazy = is_generator(node)
        self.loops += [OpenLoop(outer, None, 0)] * is_lazy  # It is no outermost loop by itself.
        if isinstance(node, ast.Lambda):
            results.values.append(self.value(node.body))
        else:
            self.block(node.body)
        del self.loops[len(self.loops) - is_lazy :]
        self.scope, self.results, self.control, self.jumps, self._stack = before
        result = reduce(either, results.values) if results.values else NOTHING
        if is_lazy and results.loop:
            results.loop.is_wrapped = True
        if is_lazy:
            return Value(labels_of(args), kind="iterator", item=result, loop=results.loop)
        return result

    def _arguments(
        self, takes: ast.arguments, args: list[Value], keywords: dict[str | None, Value]
    ) -> dict[str | None, Value]:
        """Return each parameter's value, and under None that of all the others."""
        names = [each.arg for each in (*takes.posonlyargs, *takes.args)]
        named = [each.arg for each in takes.kwonlyargs]
        given: dict[str | None, Value] = {**dict(zip(names, args, strict=False)), **keywords}
        rest = [*args[len(names) :], *(x for n, x in keywords.items() if n not in names + named)]
        defaults = [*zip(reversed(names), reversed(takes.defaults), strict=False)]
        for name, default in (*defaults, *zip(named, takes.kw_defaults, strict=True)):
            if name not in given and default is not None and None not in keywords:
                given[name] = self.value(default)
        return {**given, None: Value(labels_of(rest))}

    def _method(self, call: Call) -> Value | None:
        """Trace a method that gives or changes its object's parts. Return None for another."""
        node, name, _, owner, args, _ = call
        if owner is NOTHING or isinstance(owner.obj, ModuleType | type):
            return None
        if name in ("get", "setdefault", "pop") and args and type(args[0].obj) is str:
            found = self.subscript(owner, args[0], node).tagged(labels_of(args))
            if name == "pop" and owner.saved:
                self.use(TRAIN, found.labels, node)
            return found._replace(obj=UNKNOWN) if live.is_atom(found.obj) else found
        if name in words.VIEWS:
            saved = owner.saved or self.item_of(owner).saved
            item = self.item_of(Value(owner.labels))._replace(place=owner.place, saved=saved)
            return Value(
                self.memory.whole(owner) - STATE | owner.labels,
                UNKNOWN,
                owner.place,
                saved,
                "copy" * (owner.kind == "copy"),
                item=item,
            )
        if name in words.KEEPS and (not owner.saved or name not in ("train", "eval")):
            return owner.tagged(labels_of(call.given))
        is_in_place = name.endswith("_") and not name.endswith("__")
        keeps = name not in words.OVERWRITES
        is_change = is_in_place or not keeps or name in words.CHANGES or live.is_rng(owner.obj)
        if not is_change or self._is_watched_elsewhere(call):
            return None
        if owner.obj is self.script.vars:
            self.memory.stored.update(self._names_in(call))
        elif name in words.TRAINS or name == "put":
            self.use(TRAIN, self._labels(call), node)
        is_copy = not keeps and any(each.saved == TRAINED for each in args)
        by = Value(self._whole(call.given), kind="copy" * is_copy)
        by = by.tagged(self._draws(call) | (VARIES if keeps and not by.labels else NONE))
        self.change(owner, by, node, keeps=keeps, adds=is_in_place and keeps)
        has_end = owner.saved and live.attribute(owner.obj, "total_steps") is not UNKNOWN
        if has_end and name == "step" and not self.is_in("batches", "steps"):
            self.hazard("overruns", node)
        result = self.memory.current(owner).tagged(by.labels)
        return result if is_in_place else Value(self.memory.whole(result))

    def _is_watched_elsewhere(self, call: Call) -> bool:
        """Return whether an unsaved object is a logger, or has a warning of its own."""
        obj = call.owner.obj
        if call.owner.saved or isinstance(obj, live.CONTAINERS) or live.is_array(obj):
            return False
        own = live.own_attributes(obj)
        has_warning = "param_groups" in own or "optimizer" in own
        is_logger = call.owner.kind != "data" and bool(self._words(call) & words.LOGS)
        return has_warning or is_logger or own.get("_enabled") is False

    def _other(self, call: Call, is_statement: bool) -> Value:
        node, name, callee, owner, args, _ = call
        labels, said, own = self._labels(call), self._words(call), words.words_in(name)
        if name in words.CLOCKS or getattr(_function(callee), "__name__", "") in words.CLOCKS:
            return Value(labels | TIME)
        if name in words.FORMS:
            return Value(faults(labels) | (labels_of(args) - STATE), self._length(call))
        if name in words.NEEDS_ITEMS and len(args) == 1:
            self.needs_steps(args[0], node, lambda key, _: key == (args[0].place, CONTENT))
        for each in call.given:
            if live.is_rng(each.obj) and not isinstance(callee.obj, type):
                self.change(each, Value(VARIES), node, keeps=True, adds=False)
        openers = (words.words_in(getattr(each.node, "name", "")) for each in self._stack)
        is_log = any(each & words.LOGS for each in (said, *openers))
        is_unread = callee.obj is UNKNOWN and owner.obj is UNKNOWN
        if isinstance(callee.obj, FunctionType):
            is_unread = self.script.sources.is_own(callee.obj.__code__, callee.obj.__globals__)
        if name in words.EXITS:
            self.use(LEAVE, NONE, node)
        elif own & (words.SAVES | words.RECORDS):
            self.use(RECORD if is_log or own & words.RECORDS else SAVE, labels, node)
        elif name == "backward" or self._draws(call) or (owner is NOTHING and callee.saved):
            self.use(TRAIN, labels, node)
        elif not (is_log or said & words.METERS):
            is_given_state = any(each.saved for each in (owner, *call.given))
            is_model = name in words.TRAINS or callee.saved == TRAINED > owner.saved
            may_change = is_statement or name.endswith("_") or (is_unread and owner is NOTHING)
            if is_model or (is_statement and is_unread) or (is_given_state and may_change):
                self.use(TRAIN, labels, node)
        if isinstance(callee.obj, type) and callee.obj.__module__ != "builtins":
            labels = labels - STATE | labels_of(call.given)
        is_copy = name in words.COPIES and any(x.saved == TRAINED for x in (owner, *args))
        kind = "nonzero" if name == "max" and args[1:] else "copy" * is_copy
        varies = VARIES if is_unread and owner is NOTHING else self._draws(call)
        return Value(labels | varies, kind=kind)

    def _draws(self, call: Call) -> Labels:
        """Return ``VARIES`` if the call draws random numbers or seeds them."""
        is_random = words.words_in(call.name) & words.RANDOM or "random" in self._words(call)
        return VARIES if is_random and not isinstance(call.callee.obj, type) else NONE

    def _length(self, call: Call) -> Any:
        """Return the result of ``len`` for the loader that the run is being given."""
        loader = self.script.loader
        is_loader = call.name == "len" and [x.obj is loader for x in call.args] == [True]
        return length_of(loader) or UNKNOWN if is_loader and loader is not UNKNOWN else UNKNOWN

    def _labels(self, call: Call) -> Labels:
        return self._whole([call.callee, call.owner, *call.given])

    def _whole(self, values: Iterable[Value]) -> Labels:
        return NONE.union(*map(self.memory.whole, values))

    def _words(self, call: Call) -> frozenset[str]:
        """Return the words in the callee's dotted name, and in its object's class."""
        node, names = call.node.func, [type(call.owner.obj).__name__]
        while isinstance(node, ast.Attribute):
            names, node = [*names, node.attr], node.value
        return words.words_in(".".join([*names, getattr(node, "id", "")]))

    def _names_in(self, call: Call) -> list[Hashable]:
        return [*call.keywords] if not call.args and None not in call.keywords else [ANY_NAME]


def _function(callee: Value) -> Any:
    return callee.obj if isinstance(callee.obj, FunctionType | type(len)) else None
