"""Tracing statements, other than loops."""

from __future__ import annotations

import ast
from abc import abstractmethod
from functools import lru_cache
from itertools import compress

from keepstep.loop.script import live, words
from keepstep.loop.script.iterators import Iterators
from keepstep.loop.script.memory import LEAVE
from keepstep.loop.script.source import Site
from keepstep.loop.script.values import (
    HELD,
    NONE,
    NOTHING,
    PROGRESS,
    STEP,
    TIME,
    TURN,
    UNKNOWN,
    Closure,
    Key,
    Labels,
    Value,
    faults,
)

_NUMBERS = PROGRESS | STEP | TURN
_BETWEEN_STEPS = {"KeyboardInterrupt", "Preempted", "StopIteration", "SystemExit"}


class Statements(Iterators):
    """Traces statements. After a branch, a value is any of those that the branches give it."""

    @abstractmethod
    def loop(self, node: ast.For | ast.While) -> None: ...

    def block(self, statements: list[ast.stmt]) -> bool:
        return all(self._statement(node) for node in statements)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr(value=ast.Call() as call):
                self.call(call, is_statement=True)
            case ast.Expr():
                self.value(node.value)
            case ast.Assign():
                self._assign(node.targets, node.value)
            case ast.AnnAssign(value=ast.expr() as source):
                self._assign([node.target], source)
            case ast.AugAssign():
                self._augment(node)
            case ast.If():
                before = self.still_none
                self.still_none = before if node.orelse else before + _must_be_none(node.test)
                goes_on, self.still_none = self._if(node), before
                return goes_on
            case ast.For() | ast.While():
                self.loop(node)
                if node.orelse:
                    self._branches([node.orelse, []], NONE, is_settled=True)
            case ast.With():
                for each in node.items:
                    value = Value(self.value(each.context_expr).labels)
                    if each.optional_vars is not None:
                        self.assign(each.optional_vars, self._entered(each.context_expr, value))
                # It may swallow an exception.
                swallows = any(_suppresses(each.context_expr) for each in node.items)
                self._caught(node.body, [self.site(node)] * swallows)
                return not isinstance(node.body[-1], ast.Return | ast.Break | ast.Continue)
            case ast.Try():
                self._try(node)
                self._branches([node.orelse, *(x.body for x in node.handlers)], NONE, True)
                return self.block(node.finalbody)
            case ast.Match():
                labels = self.value(node.subject).labels
                self._branches([each.body for each in node.cases], labels, is_settled=True)
            case ast.FunctionDef():
                self.bind(node.name, Value(function=Closure(node, self.scope)), node)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    self.bind(alias.asname or alias.name.partition(".")[0], NOTHING, node)
            case ast.Return() | ast.Break() | ast.Continue():
                self._jump(node)
                return False
            case ast.Raise():
                return False
        return True

    def _try(self, node: ast.Try) -> None:
        """Trace the body, and note the handlers after which a step may stay half done."""
        handlers = [each for each in node.handlers if _swallows(each)]
        sites = [self.site(each.body[0]) for each in handlers]
        self.handlers += bool(node.handlers)
        self._caught(node.body, sites)
        self.handlers -= bool(node.handlers)
        if self.loops and self.loops[-1].kind == "tick" and len(self.loops) == 1:
            ends = (isinstance(each.body[-1], ast.Break) for each in handlers)
            self.swallowed += ((site, None) for site in compress(sites, ends))

    def _caught(self, body: list[ast.stmt], handlers: list[Site]) -> None:
        before, entered = self.catches, len(self.entered)
        self.catches = before if self.loops else before + handlers
        self.block(body)
        self.catches = before
        if not self.loops and any(each.kind == "tick" for each in self.entered[entered:]):
            self.swallowed += ((site, None) for site in handlers)

    def _entered(self, node: ast.expr, value: Value) -> Value:
        """Return what ``with`` binds. A progress bar gives itself."""
        is_bar = isinstance(node, ast.Call) and words.words_in(ast.unparse(node.func)) & words.LOGS
        return self.value(node) if is_bar else value

    def _assign(self, targets: list[ast.expr], source: ast.expr) -> None:
        target = targets[0]
        is_pairwise = isinstance(target, ast.Tuple) and isinstance(source, ast.Tuple)
        value = self.value(source)
        if len(targets) == 1 and not is_pairwise and _gives_again(source, target):
            return
        owners = (x.value for x in targets[-1:] + targets[:1] if isinstance(x, ast.Subscript))
        is_shared = len(targets) > 1 and any(self.value(each).saved for each in owners)
        if is_shared and not live.is_atom(value.obj):
            self.memory.renew(source)
            value = value._replace(saved=HELD, place=source)
        for target in targets:
            self.assign(target, value, source)

    def _augment(self, node: ast.AugAssign) -> None:
        old, change = self.value(node.target), self.value(node.value)
        is_mutable = old.obj is not UNKNOWN and hasattr(type(old.obj), "__iadd__")
        if is_mutable or (old.saved and old.obj is UNKNOWN and isinstance(node.target, ast.Name)):
            self.change(old, change, node, keeps=True, adds=True)
        else:
            self.assign(node.target, self.arithmetic(node.op, old, change, node)._replace(kind=""))

    def _if(self, node: ast.If) -> bool:
        test = self.value(node.test)
        known = live.truth(test.obj)
        if known is not None and not any(
            map(self.scope.is_at, node.orelse if known else node.body)
        ):
            return self.block(node.body if known else node.orelse)
        is_settled = not self.memory.varies(test.labels) or self._is_threshold(node.test)
        written = len(self.memory.writes)
        goes_on = self._branches(
            [node.body, node.orelse], test.labels, is_settled, _text(node.test)
        )
        self._note_warm_up(node, self.memory.writes[written:])
        return goes_on

    def _note_warm_up(self, node: ast.If, written: list[Key]) -> None:
        """Note a count that holds a timing back for the first steps. Each launch needs its own."""
        match node.test:
            case ast.Compare(ast.Name(name), [ast.Gt() | ast.GtE()], [ast.Constant()]) if written:
                if self.memory.values.get(written[-1], NOTHING).labels >= TIME:
                    self.memory.warm_ups.add(self.key_of(name))

    def _is_threshold(self, test: ast.expr) -> bool:
        """Return whether a condition stays true once it is, as ``epoch >= 5`` does."""
        if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Gt | ast.GtE)):
            return False
        if len(test.ops) > 1 or not isinstance(test.left, ast.Name | ast.Attribute):
            return False
        is_fixed = not self.memory.varies(self.value(test.comparators[0]).labels)
        return is_fixed and self.value(test.left).labels <= _NUMBERS

    def _branches(
        self, blocks: list[list[ast.stmt]], test: Labels, is_settled: bool, when: str | None = None
    ) -> bool:
        """Trace alternatives. If ``is_settled``, what one sets is taken to be set at each step."""
        memory, control, jumps = self.memory, self.control, self.jumps
        before, is_doubtful = memory.values, not test & _NUMBERS
        earlier, goes_on, later = None, False, NONE
        self.doubts += is_doubtful
        self.guards += bool(test)
        for block in blocks:
            memory.values, self.control = dict(before), control | test
            self.conditions.append(when if earlier is None else None)
            ends = self.block(block)
            self.conditions.pop()
            if earlier is not None:
                memory.merge(earlier, (goes_on and not is_settled, ends and not is_settled), when)
            earlier, goes_on, later = memory.values, goes_on or ends, later | faults(self.control)
        self.doubts -= is_doubtful
        self.guards -= bool(test)
        self.control = control | later if self.jumps > jumps else control
        return goes_on

    def _jump(self, node: ast.Return | ast.Break | ast.Continue) -> None:
        left = [loop for loop in self.loops if loop.scope is self.scope]
        if isinstance(node, ast.Return):
            value = self.value(node.value) if node.value else Value(obj=None)
            self.results.values.append(value.tagged(self.control))
        else:
            left = left[-1:] * isinstance(node, ast.Break)
        for loop in left:
            loop.leaves |= self.control
        if any(loop.kind for loop in left):
            self.use(LEAVE, NONE, node)
        else:
            self.jumps += 1


def _suppresses(node: ast.expr) -> bool:
    """Return whether a context manager lets the script go on after an error in a step's work."""
    if not (isinstance(node, ast.Call) and _last_name(node.func) == "suppress"):
        return False
    return not set(map(_last_name, node.args)) <= _BETWEEN_STEPS


def _last_name(node: ast.expr | None) -> str:
    return ast.unparse(node).rpartition(".")[2] if node else ""


def _swallows(handler: ast.ExceptHandler) -> bool:
    """Return whether a handler lets the script go on after an error in a step's work."""
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = set(map(_last_name, kinds))
    last = handler.body[-1]
    called = (
        last.value.func if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) else None
    )
    exits = _last_name(called) in words.EXITS
    return not (names <= _BETWEEN_STEPS or isinstance(last, ast.Raise) or exits)


def _gives_again(source: ast.expr, target: ast.expr) -> bool:
    """Return whether an assignment changes no value, as in ``model = model.to(device)``."""
    while isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
        if source.func.attr not in words.KEEPS:
            return False
        source = source.func.value
    is_place = isinstance(source, ast.Name | ast.Attribute)
    return is_place and ast.unparse(source) == ast.unparse(target)


def _must_be_none(test: ast.expr) -> list[str]:
    match test:
        case ast.BoolOp(op=ast.And()):
            return [name for each in test.values for name in _must_be_none(each)]
        case ast.Compare(ast.Name(name), [ast.Is()], [ast.Constant(None)]):
            return [name]
    return []


@lru_cache(1024)
def _text(test: ast.expr) -> str:
    return ast.dump(test)
