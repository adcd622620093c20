"""What a trace has found, and the messages that say which line to change, and how."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from keepstep.loop.script.memory import LEAVE, SAVE, TRAIN, Memory, Variable
from keepstep.loop.script.source import Site
from keepstep.loop.script.unread import Updated
from keepstep.loop.script.values import Key, RunLoop

_COUNTERS = ("range", "trange", "count")
_USES = {
    TRAIN: "training depends on it",
    LEAVE: "it decides when the loop ends",
    SAVE: "it decides which files are written",
}
_HAZARDS = {
    "starts": "its first epoch would move, and keepstep tells the passes apart by their order",
    "fails": "{site} would fail, as no step has set {name}",
    "stepped": "{site} would use {name}, which no step has set",
    "stale": "{site} would train with {name} as computed from a later state",
    "overruns": "{site} would step the scheduler past its end",
    LEAVE: "{site} would end the loop at another epoch",
    SAVE: "{site} would write the earlier epochs' files again, from later weights",
}


class Finding(NamedTuple):
    """A line that makes a resume differ."""

    site: Site
    message: str
    is_fatal: bool
    """Whether a new run is refused for it."""


class Count(NamedTuple):
    """A call that counts the items of a loop, and starts over on a resume."""

    kind: str
    site: Site
    loop: RunLoop

    def finding(self, uses: dict[str, Site]) -> Finding | None:
        how = next((each for each in _USES if each in uses), None)
        call, loop = self.site.node, self.loop
        if how is None or not loop.is_certain or not isinstance(call, ast.Call):
            return None
        where = f" ({uses[how]})" * (uses[how].node.lineno != call.lineno)
        message = (
            f"{self.site}: {self.kind}() around run.{loop.kind}() starts over on a resume, and "
            f"{_USES[how]}{where}. {self._cure(call)}"
        )
        return Finding(self.site, message, is_fatal=loop.kind == "batches")

    def _cure(self, call: ast.Call) -> str:
        loop, name, args = self.loop, ast.unparse(call.func), [*map(ast.unparse, call.args)]
        keywords = {each.arg: ast.unparse(each.value) for each in call.keywords}
        done = f"{loop.run}." + {"batches": "batch", "epochs": "epoch"}.get(loop.kind, "step")
        is_here = any(each is loop.site.node for each in ast.walk(call))
        after = "" if is_here else f"\nHere `{loop.run}` is the run, as at {loop.site}"
        if self.kind == "range":
            start, rest = (args[0], args[1:]) if args[1:] or "count" in name else ("0", args)
            new = f"{name}({', '.join([_plus(done, start), *rest])})"
            after = "\nIf a turn of this loop is not one step, loop over run.epochs() instead"
        elif self.kind == "enumerate":
            start = keywords.get("start", args[1] if args[1:] else "0")
            new = f"{name}({keywords.get('iterable') or args[0]}, start={_plus(done, start)})"
        elif self.kind == "islice" and len(args) == 2:
            is_simple = isinstance(call.args[1], ast.Name | ast.Attribute | ast.Constant)
            new = f"{name}({args[0]}, {args[1] if is_simple else f'({args[1]})'} - {done})"
        elif loop.kind != "batches":
            return f"Index the values by {done} instead"
        else:
            own = loop.site.node
            assert isinstance(own, ast.Call)
            loader, *options = map(ast.unparse, (*own.args, *own.keywords))
            if not is_here:
                inside = f"{loop.run}.batches({name}({loader}, ...))"
                return f"Move it inside the call at {loop.site}, as in `{inside}`"
            inner = ast.unparse(call).replace(ast.unparse(own), loader)
            new = f"{loop.run}.batches({', '.join([inner, *options])})"
        return _replace(self.site, call, new) + after


@dataclass
class OuterLoop:
    """A loop that stands in for ``run.epochs``. A resume runs its earlier turns on no batches."""

    site: Site
    steps: RunLoop
    starts_later: bool = False
    """Whether the script itself skips the epochs that are done."""
    hazards: dict[tuple[str, Key | None], Site] = field(default_factory=dict)

    def finding(self, memory: Memory) -> Finding | None:
        for (reason, key), site in self.hazards.items() if self.steps.is_certain else ():
            variable = key and memory.variables[key]
            # What the replayed code does to saved objects is undone.
            is_undone = variable and variable.is_saved and reason == "stepped"
            if is_undone or (key and reason != "fails" and memory.is_harmless(key)):
                continue
            name = f"`{variable.name}`" if variable else ""
            message = (
                f"{self.site}: this loop stands in for run.epochs(), so a resume runs the earlier "
                f"epochs again, on no batches. Then {_HAZARDS[reason].format(site=site, name=name)}"
                f". {self._cure()}"
            )
            return Finding(self.site, message, is_fatal=True)
        return None

    def _cure(self) -> str:
        node, epochs = self.site.node, f"{self.steps.run}.epochs"
        if isinstance(node, ast.While):
            is_endless = isinstance(node.test, ast.Constant)
            test = f"\n        if not ({ast.unparse(node.test)}): break" * (not is_endless)
            return _swap(f"while {ast.unparse(node.test)}:", f"for _ in {epochs}():{test}")
        assert isinstance(node, ast.For)
        counter, target = counter_in(node), ast.unparse(node.target)
        if counter is None or len(counter.args) > 2:
            over = ast.unparse(node.iter)
            new = f"for index in {epochs}(len({over})):\n        {target} = {over}[index]"
            return _swap(f"for {target} in {over}:", new)
        name, args = ast.unparse(counter.func), [*map(ast.unparse, counter.args)]
        if name.endswith("count"):
            start, stop = (args or ["0"])[0], ""
        else:
            start, stop = ["0", *args][-2:]
        if self.starts_later:
            start = "0"
        if stop and start != "0":
            is_shifted = stop.endswith(f" + {start}")
            stop = stop.removesuffix(f" + {start}") if is_shifted else f"{stop} - {_atom(start)}"
        new = f"tqdm({epochs}({stop}))" if name.endswith("trange") else f"{epochs}({stop})"
        return _replace(self.site, counter, new) + f"\n        {target} += {start}" * (start != "0")


def swallowed_error(handler: Site, loop: RunLoop | None) -> Finding:
    """Return the finding for a handler that ends a loop in a way that passes for ``break``."""
    cure = "Loop over run.steps() or run.batches() in place of calling run.tick()"
    if loop is not None:
        cure = f"Wrap the iterator from {loop.site} in the for statement itself, not in a variable"
    message = (
        f"{handler}: if this handler catches an error in mid-step, keepstep cannot tell that from "
        f"the loop's end, and saves a step that is half done. {cure}, or raise the error again"
    )
    return Finding(handler, message, is_fatal=False)


def unread_count(counter: str, frame: FrameType) -> str:
    """Return the warning for a count in code without source, whose use cannot be followed."""
    return (
        f"{frame.f_code.co_filename}:{frame.f_lineno}: {counter}() around run.batches() starts "
        "over on a resume. Unless it is only printed, count from run.batch, as in "
        "`enumerate(run.batches(loader), start=run.batch)`"
    )


def counter_in(loop: ast.AST) -> ast.Call | None:
    """Return the call of ``range`` or ``count`` that a ``for`` statement goes over."""
    calls = (x for x in ast.walk(loop.iter)) if isinstance(loop, ast.For) else ()
    for each in calls:
        if isinstance(each, ast.Call) and ast.unparse(each.func).split(".")[-1] in _COUNTERS:
            return each
    return None


def describe_variables(variables: Sequence[Variable | Updated]) -> str:
    """Return the warning for variables that carry a value, and that checkpoints do not hold."""
    named = ", ".join(f"`{each.name}` ({each.site})" for each in variables)
    first = variables[0].name.rpartition(".")[2]
    first = first if first.isidentifier() else "name"
    rebound = ", ".join(
        f"`{each.name}`" for each in variables if isinstance(each, Variable) and each.was_saved
    )
    is_one = len(variables) == 1
    return (
        f"{named} {'carries a value' if is_one else 'carry values'} from one step or epoch to the "
        f"next, and {'is' if is_one else 'are'} not saved, so a resume starts "
        f"{'it' if is_one else 'them'} over. Keep a value in run.vars, as in "
        f"run.vars[{first!r}], and count steps with run.step. Put an object in state, and change "
        "it in place"
        + f". Assigning to {rebound} leaves the old object in state: use copy_() or [:] = instead"
        * bool(rebound)
    )


def _plus(count: str, start: str) -> str:
    return count if start == "0" else f"{count} + {start}"


def _atom(text: str) -> str:
    return f"({text})" if " " in text else text


def _replace(site: Site, old: ast.expr, new: str) -> str:
    """Return the advice to write ``new`` for ``old``, with the whole line if it fits on one."""
    if old.lineno != old.end_lineno:
        return _swap(ast.unparse(old), new)
    line = site.source.lines[old.lineno - 1].encode()  # Columns count bytes.
    changed = line[: old.col_offset] + new.encode() + line[old.end_col_offset :]
    return _swap(line.decode().strip(), changed.decode().strip())


def _swap(old: str, new: str) -> str:
    return f"Replace\n    {old}\nwith\n    {new}"
