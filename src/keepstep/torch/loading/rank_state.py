"""Reading and validating the rank state of a checkpoint, so that a damaged one fails early.

The rank state is all that a run saves beside its objects: the position, ``run.vars``, the loaders'
state and so on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from keepstep.errors import CorruptCheckpointError
from keepstep.format.decode import MALFORMED, members
from keepstep.format.source import Source
from keepstep.loop.position import Position
from keepstep.torch.copy.devices import Devices
from keepstep.torch.rng import CpuRngSet
from keepstep.torch.state.objects import State, generators_in
from keepstep.torch.state.tensors import read_value


def read_rank_state(stored: Source, devices: Devices) -> dict[str, Any]:
    """Return the rank state, but for ``vars`` and the gradients, which are read at each reset."""
    ranks = stored.manifest.ranks
    if not ranks or "framework" in (members(ranks[0]) or ()):  # A trainer's position is of no use.
        return {}
    with _as_damage(stored):
        tree = dict(ranks[0])
        _expect(dict, tree.pop("held_gradients", {}))
        of_loaders = {key: tree.pop(key) for key in ("loaders", "position", "unbroken")}
        saved = dict(read_value(stored, tree))
        saved |= read_value(stored, of_loaders, to_device=devices)
        _expect(dict, *saved.pop("attributes", {}).values())
        _expect(dict, saved.pop("vars"), saved["switches"], saved["environment"])
        _expect(dict, saved.get("rates", {}), *saved.get("settings", {}).values())
        shows, updates = saved.get("activity", (None, None))
        _expect(int, shows or 0, updates or 0)
        loaders = saved["loaders"]
        _expect(dict, loaders["observed"]["persistent"], loaders["observed"].get("seen", {}))
        _expect(dict, loaders.get("parts", {}), saved.get("carried", {}))
        _expect(list, loaders["carried"], *saved.get("carried", {}).values())
        _expect(set, saved["var_names"])
        for gradients in saved.pop("gradients").values():
            _expect(int, *gradients["spent"])
            _expect(torch.Tensor, *gradients["pending"].values())
        for position in _positions(saved):
            _expect(int, *position.top.marked["groups"].values())
    return saved


def check_generators(stored: Source, saved: Mapping[str, Any], state: State) -> None:
    """Try each random state that a replay will set. Those in ``state`` are known to fit."""
    generators = CpuRngSet(generators_in(state))
    with _as_damage(stored), generators.preserved():
        for position in _positions(saved) if saved else ():
            for states in position.generator_states():
                generators.set(states)


def _positions(saved: Mapping[str, Any]) -> list[Position]:
    others = [saved["unbroken"]] if saved["unbroken"] else []
    return list(map(Position.parse, [saved["position"], *others]))


def _expect(kind: type, *values: object) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")


@contextmanager
def _as_damage(stored: Source) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, RuntimeError) as error:
        message = f"{stored.where} holds a position that is not valid ({error!r})"
        raise CorruptCheckpointError(message) from error
