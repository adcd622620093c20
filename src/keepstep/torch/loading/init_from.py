"""Starting from a checkpoint that the script has named: another run's, or another program's.

``InitSource`` opens the checkpoint, and ``renamed`` gives its entries the script's names. The other
functions restore what another program's checkpoint has beside its objects, and report what it
lacks.
"""

from __future__ import annotations

import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep._arguments import argument_error
from keepstep.errors import ArgumentError
from keepstep.format.decode import MALFORMED, leaf_names, members
from keepstep.format.encode import Node
from keepstep.format.source import Source, View
from keepstep.format.trees import FORMS, children, form_of, rename_parameters
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint, ForeignProgress
from keepstep.interop.mismatch import listed
from keepstep.interop.open_any import full_name, read_source
from keepstep.interop.roles import OPTIMIZER, SCHEDULER, WEIGHTS
from keepstep.loop.position import Position, Scope
from keepstep.objects.rng import RngSet
from keepstep.rundir.lookup import checked_best
from keepstep.torch.copy.devices import accelerator
from keepstep.torch.loading.match import Match, Names
from keepstep.torch.loading.pth import unpickle
from keepstep.torch.state import small_state
from keepstep.torch.state.objects import State
from keepstep.torch.state.tensors import read_value

T = TypeVar("T")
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
_BY_OBJECT = (
    *("gradients", "held_gradients", "loose_gradients"),
    *("groups", "schedulers", "switches", "rates"),
)
"""The parts of the rank state whose keys begin with the name of an object."""
_GENERATOR = "state."


class InitSource:
    """A path to a checkpoint in any format.

    The arguments are checked at once, the path in ``read``.
    """

    def __init__(
        self, path: str | os.PathLike[str], argument: str, trusted: bool, best: object = None
    ) -> None:
        self._path = full_name(path, argument)
        if not isinstance(trusted, bool):
            raise argument_error("trusted", "True or False", trusted, of_type=True)
        self._trusted, self._best = trusted, checked_best(best)

    def read(self, use: Callable[[Source], T]) -> T:
        """Apply ``use`` to the checkpoint, or to a folder's newest good one, or its best."""
        return read_source(self._path, partial(unpickle, trusted=self._trusted), use, self._best)


def check_entry_names(names: object, objects: Collection[str], argument: str) -> Names:
    """Return the argument ``names``, or raise if it does not map the ``objects`` to entries."""
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(isinstance(x, str | None) for x in names.values()):
        accepted = f"a mapping from names in {argument} to entries, such as {{'G': 'netG'}}"
        raise argument_error("names", accepted, names, of_type=True)
    for name in names:
        if name not in objects:
            raise ArgumentError(
                f"names has {name!r}, which is not in {argument} ({listed(objects)}). "
                "Its keys are your objects, and its values the checkpoint's entries"
            )
    return dict(names)


def effects(state: State, absent: Collection[str]) -> list[str]:
    """Return lines that say how training suffers if the ``absent`` objects are not restored."""
    groups = defaultdict(list)
    for name in absent:
        groups[next(kind for kind in _EFFECTS if isinstance(state[name], kind))].append(name)
    return [f"{listed(names)}: {_EFFECTS[kind]}" for kind, names in groups.items()]


def describe_unrestored(
    foreign: ForeignCheckpoint, state: State, found: Match, generators: Collection[str]
) -> str:
    """Return the warning that lists what another program's checkpoint could not restore.

    ``generators`` names the global random number generators that were restored.
    """
    lines = effects(state, found.absent)
    others = [name for name in _SETTERS if name not in generators]
    others += [device[0]] if (device := accelerator()) else []
    if others:
        lines.append(
            f"the random number generators ({', '.join(others)}): noise, dropout and shuffling "
            "differ from an uninterrupted run's, and with a fixed seed they repeat those of the "
            "first epochs"
        )
    progress = foreign.progress
    if progress.mid_epoch:
        lines.append("the data position: the epoch that was under way starts over")
    elif progress.epoch is None:
        lines.append("the epoch and the data position: both start from the beginning")
    else:
        lines.append("the data position: a sampler's own order and state start afresh")
    if progress.epoch is not None and not progress.mid_epoch:
        lines += _counted_from_zero(progress.epoch, progress.step, state, found)
    if unused := _unused(foreign, found):
        lines.append(f"{listed(unused)}: in the checkpoint, but no object was given it")
    return f"{foreign.where} could not restore" + "".join(f"\n  {line}" for line in lines)


def restore_generators(foreign: ForeignCheckpoint, found: Match) -> list[str]:
    """Restore each global random state that the checkpoint has exactly once. Return their names."""
    used = {id(entry.tree) for entry in found.entries.values()}
    states = defaultdict(list)
    for name, node in _generator_states(foreign, foreign.tree, "", used):
        states[name].append(node)
    restored = []
    for name, nodes in states.items():
        with suppress(*MALFORMED, RuntimeError):  # It is then reported as not restored.
            (node,) = nodes
            _SETTERS[name](read_value(foreign, node))
            restored.append(name)
    return restored


def start_at(progress: ForeignProgress, state: State, generators: RngSet) -> Position | None:
    """Return a position at ``progress`` that needs no replay, as between two calls of ``tick``."""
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
        top=Scope(now, {"groups": small_state.group_counts(state)}),
        inner=None,
        rng=now,
    )


def _counted_from_zero(epoch: int, step: int | None, state: State, found: Match) -> list[str]:
    """Return a line of warning if the stored epoch looks one less than the epochs completed.

    Most scripts store the loop's variable, which counts from 0.
    """
    schedulers = (name for name in found.entries if isinstance(state[name], LRScheduler))
    ahead = [name for name in schedulers if getattr(state[name], "last_epoch", None) == epoch + 1]
    if not ahead or step == epoch + 1:
        return []
    return [
        f"the epoch: the file says {epoch}, but {ahead[0]} has taken {epoch + 1} steps. If the "
        f"script counted from 0, epoch {epoch} now runs twice: to resume after it, put "
        f"epoch_{epoch + 1} in the file's name"
    ]


def _unused(foreign: ForeignCheckpoint, found: Match) -> list[str]:
    """Return the entries that matter to training, of which nothing was loaded."""
    trees = [entry.tree for entry in found.entries.values()]
    used = {name for tree in trees for name in leaf_names(tree)}
    return [
        name
        for name, entry in foreign.manifest.objects.items()
        if entry.type in (WEIGHTS, SCHEDULER) or entry.type.endswith(OPTIMIZER)
        if name not in found.origins.values() and used.isdisjoint(leaf_names(entry.tree))
    ]


def _generator_states(
    foreign: ForeignCheckpoint, node: Node, path: str, used: Collection[int]
) -> Iterator[tuple[str, Node]]:
    if id(node) in used:
        return
    inside = children(node) or {}
    if not _RANDOM.search(path):
        pass
    elif form_of(foreign.manifest, node) == ("uint8", tuple(torch.get_rng_state().shape)):
        yield "torch", node
    elif "MT19937" in (inside.get(0), inside.get("bit_generator")):
        yield "NumPy", node
    elif len(inside) == 3 and inside.get(0) == random.Random.VERSION:
        yield "Python", node
    for key, child in inside.items():
        yield from _generator_states(foreign, child, f"{path}.{key}", used)


def renamed(source: Source, found: Match, names: Collection[str]) -> Source:
    """Return a view of ``source`` in which each matched entry has its live object's name.

    ``names`` are those of all the live objects, whether or not they have an entry.
    """
    manifest = source.manifest
    moved = {label: name for name, label in found.origins.items() if label != name}
    moved = {label: name for label, name in moved.items() if found.origins.get(label) != label}
    objects = dict(found.entries)
    for name, entry in found.entries.items():
        if moved and FORMS in (members(entry.tree) or ()):
            tree = rename_parameters(entry.tree, lambda key: _rename(key, moved) or key)
            objects[name] = entry._replace(tree=tree)
    # An entry's rank state must not reach an object of that name that got another entry, or none.
    dropped = {name: None for name in names if found.origins.get(name) != name}
    new_names = {name: None for name in dropped if name in manifest.objects} | moved
    ranks = manifest.ranks
    if new_names:
        ranks = tuple(_rename_in_rank_state(tree, new_names) for tree in ranks)
    return View(source, replace(manifest, objects=objects, ranks=ranks))


def _rename(key: str, new_names: Mapping[str, str | None]) -> str | None:
    for old in sorted(new_names, key=len, reverse=True):
        if key == old or key.startswith(f"{old}."):
            return None if (new := new_names[old]) is None else new + key.removeprefix(old)
    return key


def _rename_in_rank_state(node: Node, new_names: Mapping[str, str | None], part: str = "") -> Node:
    if type(node) is list:
        return [_rename_in_rank_state(item, new_names) for item in node]
    if type(node) is not dict or part == "vars":
        return node
    result = {}
    for key, item in node.items():
        new: str | None = key
        if key.startswith(_GENERATOR):
            new = (name := _rename(key.removeprefix(_GENERATOR), new_names)) and _GENERATOR + name
        elif part in _BY_OBJECT:
            new = _rename(key, new_names)
        if new is not None:
            result[new] = (
                item if part in _BY_OBJECT else _rename_in_rank_state(item, new_names, key)
            )
    return result
