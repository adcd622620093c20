"""Noticing what keeps a resumed run from repeating an unbroken one."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import Any

import mindspore.dataset
import numpy as np
from mindspore import nn

_UNSEEDED = 5489
"""What ``get_seed`` answers until a seed is set. The dataset engine then seeds itself by chance."""
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Witness:
    """Watches one training for what a resume will have to warn of."""

    def __init__(self) -> None:
        self._states: dict[str, object] | None = None

    def start(self) -> None:
        """After the first step: until then, parameters are initialised from these generators."""
        self._states = _global_states()

    def report(self) -> dict[str, Any]:
        before, now = self._states, _global_states()
        return {
            "data_seed": mindspore.dataset.config.get_seed(),
            "drew_from": [name for name in now if before is not None and before[name] != now[name]],
        }


def causes(report: Mapping[str, Any], trained: Any, saved: Any, dataset: Any) -> Iterator[str]:
    """Why a resume is not exact. ``saved`` is the network in the file, ``trained`` all of it."""
    then, now = report["data_seed"], mindspore.dataset.config.get_seed()
    if _UNSEEDED in (then, now):
        yield "mindspore.set_seed was not called, so shuffled data comes in another order"
    elif then != now:
        yield f"the seed was {then} and is now {now}, so shuffled data comes in another order"
    for name in report["drew_from"]:
        yield f"training draws from {name}, whose place in the data cannot be restored"
    for name, cell in trained.cells_and_names():
        if isinstance(cell, _DROPOUTS) and _drops(cell):
            yield f"MindSpore cannot restore the random state of {type(cell).__name__} ({name})"
            break
    for name in sorted(set(_random_transforms(dataset))):
        yield f"MindSpore cannot restore the random state of the transform {name}"
    in_file = {parameter.name for parameter in saved.get_parameters()}
    if left_out := [p.name for p in trained.get_parameters() if p.name not in in_file]:
        yield f"saved_network leaves out {len(left_out)} parameters, such as {left_out[-1]}"


def _drops(cell: Any) -> bool:
    return bool(cell.keep_prob < 1 if cell.p is None else cell.p)


def _random_transforms(node: Any) -> Iterator[str]:
    """``node`` is a dataset, or a transform, which may be made of others."""
    if type(node).__name__.startswith("Random") and not hasattr(node, "children"):
        yield type(node).__name__
    for member in ("children", "operations", "transforms"):
        below = getattr(node, member, None)
        for each in below if isinstance(below, list) else ():
            yield from _random_transforms(each)


def _global_states() -> dict[str, object]:
    return {"numpy.random": _plain(np.random.get_state(legacy=False)), "random": random.getstate()}


def _plain(state: object) -> object:
    """Something that ``==`` can compare. A ``repr`` would cost each save several milliseconds."""
    if isinstance(state, dict):
        return [_plain(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
