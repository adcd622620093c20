"""Going on from another program's checkpoint: what else it can restore, and what it cannot."""

from __future__ import annotations

import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.format.compare import listed
from keepstep.format.decode import MALFORMED, leaf_names
from keepstep.format.encode import Node
from keepstep.format.entries import OPTIMIZER, SCHEDULER, WEIGHTS
from keepstep.format.foreign.held import Held, Progress
from keepstep.format.trees import children, form_of
from keepstep.torch import marks, rng
from keepstep.torch.matching import Match
from keepstep.torch.position import Position, Scope
from keepstep.torch.state import State
from keepstep.torch.tensors import read_value

_EFFECTS: dict[type, str] = {
    Optimizer: (
        "momentum and moment estimates start from zero, so the first steps are badly scaled. "
        "The loss may jump, and quality may drop before it recovers"
    ),
    LRScheduler: "the schedule starts over, so the learning rate is not where it was",
    torch.nn.Module: "the weights stay as they were initialised",
    object: "left as the script made it",
}
_SETTERS: dict[str, Callable[[Any], object]] = {
    "torch": torch.set_rng_state,
    "NumPy": np.random.set_state,
    "Python": random.setstate,
}
_RANDOM = re.compile("rng|random", re.IGNORECASE)


def effects(state: State, absent: Collection[str]) -> list[str]:
    """What it does to training that these objects are not restored."""
    groups = defaultdict(list)
    for name in absent:
        groups[next(kind for kind in _EFFECTS if isinstance(state[name], kind))].append(name)
    return [f"{listed(names)}: {_EFFECTS[kind]}" for kind, names in groups.items()]


def shortfall(held: Held, state: State, found: Match, generators: Collection[str]) -> str:
    """``generators`` are the global ones that were restored."""
    lines = effects(state, found.absent)
    others = [name for name in _SETTERS if name not in generators]
    others += [device[0]] if (device := rng.accelerator()) else []
    if others:
        lines.append(
            f"the random generators ({', '.join(others)}): noise, dropout and shuffling differ "
            "from an unbroken run's, and with a fixed seed they repeat those of the first epochs"
        )
    progress = held.progress
    if progress.mid_epoch:
        lines.append("the data position: the epoch that was under way starts over")
    elif progress.epoch is None:
        lines.append("the epoch and the data position: both start from the beginning")
    else:
        lines.append("the data position: a sampler's own order and state start afresh")
    if progress.epoch is not None and not progress.mid_epoch:
        lines += _counted_from_zero(progress.epoch, progress.step, state, found)
    if unused := _unused(held, found):
        lines.append(f"{listed(unused)}: in the checkpoint, but no object was given it")
    return f"{held.where} could not restore" + "".join(f"\n  {line}" for line in lines)


def restore_generators(held: Held, found: Match) -> list[str]:
    """Set each global generator of which the checkpoint has one state, and return their names."""
    used = {id(entry.tree) for entry in found.entries.values()}
    states = defaultdict(list)
    for name, node in _generator_states(held, held.tree, "", used):
        states[name].append(node)
    restored = []
    for name, nodes in states.items():
        with suppress(*MALFORMED, RuntimeError):  # It is then reported as not restored.
            (node,) = nodes
            _SETTERS[name](read_value(held, node))
            restored.append(name)
    return restored


def start_at(progress: Progress, state: State, generators: rng.Generators) -> Position | None:
    """A place with no loop to be led back to, as between two calls of ``tick``."""
    if progress.epoch is None and progress.step is None:
        return None
    step, now = progress.step or 0, generators.get()
    return Position(
        loop="tick",
        step=step,
        epoch=progress.epoch or 0,
        batch=0,
        epoch_began=step,
        bare=False,
        broke_at=[],
        top=Scope(now, {"groups": marks.group_counts(state)}),
        inner=None,
        rng=now,
    )


def _counted_from_zero(epoch: int, step: int | None, state: State, found: Match) -> list[str]:
    """Most scripts store the loop's variable, which is one less than the epochs completed."""
    schedulers = (name for name in found.entries if isinstance(state[name], LRScheduler))
    ahead = [name for name in schedulers if getattr(state[name], "last_epoch", None) == epoch + 1]
    if not ahead or step == epoch + 1:
        return []
    return [
        f"the epoch: the file says {epoch}, but {ahead[0]} has taken {epoch + 1} steps. If the "
        f"script counted from 0, epoch {epoch} now runs twice: to go on after it, put "
        f"epoch_{epoch + 1} in the file's name"
    ]


def _unused(held: Held, found: Match) -> list[str]:
    """The entries that matter to training, of which nothing was loaded."""
    trees = [entry.tree for entry in found.entries.values()]
    used = {name for tree in trees for name in leaf_names(tree)}
    return [
        name
        for name, entry in held.manifest.objects.items()
        if entry.type in (WEIGHTS, SCHEDULER) or entry.type.endswith(OPTIMIZER)
        if name not in found.origins.values() and used.isdisjoint(leaf_names(entry.tree))
    ]


def _generator_states(
    held: Held, node: Node, path: str, used: Collection[int]
) -> Iterator[tuple[str, Node]]:
    if id(node) in used:
        return
    inside = children(node) or {}
    if not _RANDOM.search(path):
        pass
    elif form_of(held.manifest, node) == ("uint8", tuple(torch.get_rng_state().shape)):
        yield "torch", node
    elif "MT19937" in (inside.get(0), inside.get("bit_generator")):
        yield "NumPy", node
    elif len(inside) == 3 and inside.get(0) == random.Random.VERSION:
        yield "Python", node
    for key, child in inside.items():
        yield from _generator_states(held, child, f"{path}.{key}", used)
