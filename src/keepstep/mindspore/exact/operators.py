"""Continues the random numbers of a network's operators, which MindSpore starts over at a launch.

On the CPU, ``dropout`` takes the place of the dropout operators while ``train_or_resume`` runs. Any
other random operator gets a new seed on a resume, so that it does not repeat the first steps.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import mindspore
from mindspore import nn, ops

from keepstep.mindspore import private
from keepstep.mindspore.exact.channels import ChannelFunctions
from keepstep.mindspore.exact.dropout import Dropout, Masks

_BY_CHANNEL = ("Dropout2D", "Dropout3D")
_DROPOUT_CELLS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
"""These discard their operator's mask."""


@dataclass
class _Counts:
    """How far one network's masks have come. They go on from one training to the next."""

    masks: dict[str, Masks] = field(default_factory=dict)
    steps: Counter[str] = field(default_factory=Counter)
    """By the form of the batch, as each form has a graph of its own."""
    batch: str = ""
    total: int = 0
    salt: int = 0
    """Is added to the seeds, after a resume from a checkpoint that has no counts."""

    def graph_runs(self) -> int:
        return self.steps[self.batch]


_counts: WeakKeyDictionary[Any, _Counts] = WeakKeyDictionary()


class Operators:
    """Counts the random numbers that one network's operators draw, and resumes after them."""

    def __init__(self, network: Any, resumable: bool) -> None:
        """Unless the training is ``resumable``, the network is left as it is."""
        self._network = network
        self._counts = counts = _counts.setdefault(network, _Counts())
        self._forms: dict[tuple[Any, ...], str] = {}
        self._seeds_at_start = private.operator_seeds()
        self._seeds_in_graph = False
        on_cpu = mindspore.get_context("device_target") == "CPU"
        is_whole = "auto_parallel" not in mindspore.get_auto_parallel_context("parallel_mode")
        self._takes_over = resumable and on_cpu and is_whole
        self._functions = ChannelFunctions(lambda: counts.total)
        found = _random_operators(network) if self._takes_over else {}
        self._dropouts = {path: at for path, at in found.items() if _is_dropout(at[2])}
        for path, (_, _, operator) in self._dropouts.items():
            axes = 2 if operator.name in _BY_CHANNEL else None
            if path not in counts.masks or counts.masks[path].keep_prob != operator.keep_prob:
                counts.masks[path] = Masks(operator.keep_prob, self._seeds(path), axes)
            counts.masks[path].graph_runs = counts.graph_runs if _is_graph_mode() else None

    def install(self, undo: ExitStack) -> None:
        """Take the dropout operators' places, until ``undo`` is closed."""
        for path, (cell, name, operator) in self._dropouts.items():
            undo.callback(vars(cell).__setitem__, name, operator)
            vars(cell)[name] = Dropout(self._counts.masks[path], type(cell) not in _DROPOUT_CELLS)
        if self._takes_over:
            undo.enter_context(self._functions.installed())
        cells = (cell for _, cell in self._network.cells_and_names())
        if self._dropouts or (self._takes_over and any(type(x) is nn.Dropout1d for x in cells)):
            private.compile_again(self._network)
            undo.callback(private.compile_again, self._network)

    def begin_step(self, batch: Any) -> None:
        self._functions.begin_step()
        if self._dropouts:
            key = tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in batch or ())
            if key not in self._forms:
                self._forms[key] = " ".join(f"{dtype}{shape}" for shape, dtype in key)
            self._counts.batch = self._forms[key]

    def end_step(self) -> None:
        if (self._dropouts or self._functions.are_used) and _is_graph_mode():
            mindspore.runtime.synchronize()  # The graph reads the count as it runs.
            self._counts.steps[self._counts.batch] += 1
        self._counts.total += 1

    def export(self) -> dict[str, Any]:
        counts, seeds = self._counts, private.operator_seeds()
        has_taken = _is_graph_mode() and seeds != self._seeds_at_start
        return {
            "steps": dict(counts.steps),
            "calls": {path: dict(counts.masks[path].calls) for path in self._dropouts},
            "salt": counts.salt,
            "total": counts.total,
            "seeds": seeds,
            "in_graph": self._seeds_in_graph or has_taken,
        }

    def restore(self, saved: Mapping[str, Any], step: int) -> Iterator[str]:
        """Continue after ``step`` steps, and yield the operators for which that is not exact."""
        counts, calls = self._counts, saved.get("calls", {})
        uncounted = [path for path in self._dropouts if path not in calls]
        counts.salt = step if uncounted else saved.get("salt", 0)
        counts.steps, counts.total = Counter(saved.get("steps", {})), saved.get("total", step)
        for path in self._dropouts:
            counts.masks[path].calls = Counter(calls.get(path, {}))
            counts.masks[path].seed(self._seeds(path))
        yield from (f"Dropout ({path}), which this file has no count of" for path in uncounted[:1])
        found = _random_operators(self._network)
        others = {path: at for path, at in found.items() if path not in self._dropouts}
        for at in others.values():
            _reseed(*at, step)
        if others:
            private.compile_again(self._network)
        yield from [f"{at[2].name} ({path})" for path, at in others.items()][:1]
        cells = () if self._takes_over else self._network.cells_and_names()
        yield from [f"Dropout1d ({n})" for n, x in cells if isinstance(x, nn.Dropout1d)][:1]
        # A function such as ops.dropout takes the next seed at each call, or as it is compiled.
        private.set_operator_seeds(saved.get("seeds", {}))
        self._seeds_at_start = private.operator_seeds()
        self._seeds_in_graph = bool(saved.get("in_graph"))
        if self._seeds_in_graph:
            yield "a function in the graph, such as ops.dropout. That of nn.Dropout is restored"

    def _seeds(self, path: str) -> tuple[int, int]:
        operator, salt = self._dropouts[path][2], self._counts.salt
        if operator.name in _BY_CHANNEL:  # It has no seeds.
            return mindspore.get_seed() or 0, zlib.crc32(path.encode()) + salt
        return operator.Seed0, operator.Seed1 + salt


def _random_operators(network: Any) -> dict[str, tuple[Any, str, Any]]:
    """Return those that would repeat their numbers, by path, with their cells and attributes."""
    return {
        f"{path}.{name}".lstrip("."): (cell, name, value)
        for path, cell in network.cells_and_names()
        for name, value in vars(cell).items()
        if isinstance(value, ops.Primitive)
        and (_is_dropout(value) or value.attrs.get("seed") or value.attrs.get("seed2"))
    }


def _is_dropout(operator: Any) -> bool:
    is_seeded = isinstance(operator, ops.Dropout) and bool(operator.Seed0 or operator.Seed1)
    return (is_seeded or operator.name in _BY_CHANNEL) and 0 < operator.keep_prob < 1


def _reseed(cell: Any, name: str, operator: Any, step: int) -> None:
    def moved(seed: int) -> int:
        return zlib.crc32(f"{seed} {step}".encode()) >> 1

    if isinstance(operator, ops.Dropout):
        setattr(cell, name, ops.Dropout(operator.keep_prob, operator.Seed0, moved(operator.Seed1)))
    else:
        attribute = next((each for each in ("seed2", "seed") if each in operator.attrs), "Seed0")
        operator.add_prim_attr(attribute, moved(operator.attrs.get(attribute, 0)))


def _is_graph_mode() -> bool:
    return bool(mindspore.get_context("mode") == mindspore.GRAPH_MODE)
