"""Saving the objects in ``state`` whole: also what their ``state_dict`` leaves out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from keepstep._log import warn_for_all
from keepstep.objects.attributes import Attributes, LostAttributes, Saved
from keepstep.objects.capture import Origins
from keepstep.objects.epoch_start import EpochStart
from keepstep.objects.plain import PlainObject, own_state
from keepstep.torch.state.kinds import KINDS, unwrapped
from keepstep.torch.state.objects import (
    State,
    addresses_in,
    addresses_of,
    kind_of,
    state_dict_has_effects,
)


class StateAttributes:
    """Watches the attributes of each module and custom object in a state.

    What has changed is stored in the rank's own state, so state dicts stay as their objects give
    them. An attribute that cannot be stored is named in one warning, and never fails a save.
    """

    def __init__(self, state: State, saved_addresses: Callable[[], set[int]] | None = None) -> None:
        """``saved_addresses`` finds the tensors that are saved; by default, those of ``state``."""
        self._state = state
        self._find_addresses = saved_addresses or partial(addresses_in, state)
        self._addresses: set[int] | None = None
        self._lost = LostAttributes(warn_for_all)
        elsewhere = {n: x.value if isinstance(x, PlainObject) else x for n, x in state.items()}
        self._watched = {
            name: Attributes(
                f"state[{name!r}]",
                unwrapped(value),
                Origins(KINDS, elsewhere),
                self._is_saved,
                _keys_of(value),
            )
            for name, value in state.items()
            if _has_attributes(value)
        }
        plain = {name: x for name, x in state.items() if isinstance(x, PlainObject)}
        self.epoch_start = EpochStart(self._watched, plain)

    def begin(self) -> None:
        """Count what the script has set so far as its own settings, and not as training's."""
        self._addresses = None
        for each in self._watched.values():
            each.begin()
        for value in self._state.values():
            if isinstance(value, PlainObject):
                value.note_origins()

    def export(self) -> dict[str, Saved]:
        self._addresses = None
        saved = {name: each.export() for name, each in self._watched.items()}
        self._warn_of_lost()
        self.epoch_start.complete()
        return {name: values for name, values in saved.items() if values}

    def restore(self, saved: Mapping[str, Saved]) -> None:
        self._addresses = None
        for name, each in self._watched.items():
            each.restore(saved.get(name, {}))
        self._warn_of_lost()

    def _is_saved(self, array: Any) -> bool:
        if not isinstance(array, torch.Tensor):
            return False
        if self._addresses is None:
            self._addresses = self._find_addresses()
        return isinstance(array, torch.nn.Parameter) or bool(
            addresses_of([array]) & self._addresses
        )

    def _warn_of_lost(self) -> None:
        self._lost.report(each.lost for each in self._watched.values())


def _has_attributes(value: Any) -> bool:
    if isinstance(value, PlainObject) or state_dict_has_effects(value):
        return False
    if kind_of(value) == "optimizer":
        return not type(value).__module__.startswith("torch.optim.")
    return kind_of(value) in ("module", "object")


def _keys_of(value: Any) -> set[str]:
    """Return the attributes that an object's ``state_dict`` has under their own names."""
    if isinstance(value, torch.nn.Module):
        return set()
    state = own_state(value, KINDS)
    return {key for key in state if isinstance(key, str)} if isinstance(state, dict) else set()
