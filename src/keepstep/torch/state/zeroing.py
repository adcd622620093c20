"""Learning which gradients a script clears before it uses them, and which it carries over.

A gradient that is left at a step's end matters unless it is cleared before its optimizer next
steps. Only a call of ``zero_grad`` shows that by the first step, or when it is cleared in place.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from keepstep.torch.state.optimizers import parameters_of

_MOST_PATTERNS = 32
_listeners: list[Callable[[Any], None]] = []
_originals: dict[type, Any] = {}


@contextmanager
def reporting_zero_grad(listener: Callable[[Any], None]) -> Iterator[None]:
    """Give ``listener`` each module and optimizer whose ``zero_grad`` is called."""
    _listeners.append(listener)
    for kind in (Module, Optimizer):
        if kind not in _originals:
            _originals[kind] = vars(kind)["zero_grad"]
            _set_method(kind, _reporting(_originals[kind]))
    try:
        yield
    finally:
        _listeners.remove(listener)
        for each, original in [] if _listeners else list(_originals.items()):
            if getattr(vars(each)["zero_grad"], "__wrapped__", None) is original:
                _set_method(each, _originals.pop(each))


def _set_method(kind: Any, method: Any) -> None:
    kind.zero_grad = method


def _reporting(original: Callable[..., None]) -> Callable[..., None]:
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            for listener in _listeners:
                listener(self)
        original(self, *args, **kwargs)

    # Without the original's attributes, by which the compiler would call that in its place.
    return functools.update_wrapper(zero_grad, original, updated=())


class Zeroing:
    """What has been seen of how one optimizer's gradients are cleared, by their indices."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.carried: set[int] = set()
        """Those that have lasted from one of the script's steps into an update in a later one."""
        self.zeroed_by: dict[int, weakref.ref[Any]] = {}
        """What ``zero_grad`` was called on, in the script's steps after that of the last update."""
        self._optimizer = optimizer
        self._not_zeroed: set[int] = set()
        self._gradients: dict[int, weakref.ref[torch.Tensor]] = {}
        self._patterns: set[tuple[Any, ...]] = set()
        self._updates = 0

    def note_update(self, has_lasted: bool) -> None:
        """Note a step's first update. ``has_lasted`` if one gradient is the last update's tensor.

        All parameters are looked at only twice, and when the script does something new.
        """
        self._updates += 1
        pattern = has_lasted, len(self._optimizer.param_groups), *self.zeroed_by
        is_new = pattern not in self._patterns and len(self._patterns) < _MOST_PATTERNS
        if is_new or self._updates == 2:
            self._patterns.add(pattern)
            self._look(all_lasted=has_lasted and self._updates > 2)
        self.zeroed_by.clear()

    def needed(self, are_renewed: bool, sees_zero_grad: bool) -> set[int]:
        """Return those to save. ``are_renewed`` if the gradients of the last update are gone."""
        is_in_doubt = are_renewed or (sees_zero_grad and self._updates < 2)
        return self.carried | self._not_zeroed if is_in_doubt else self.carried

    def _look(self, all_lasted: bool) -> None:
        zeroed = {id(p) for owner in self.zeroed_by.values() for p in _parameters(owner())}
        earlier, self._gradients = self._gradients, {}
        for index, parameter in enumerate(parameters_of(self._optimizer)):
            if id(parameter) in zeroed:
                continue
            self._not_zeroed.add(index)
            if (gradient := parameter.grad) is not None:
                self._gradients[index] = weakref.ref(gradient)
                is_same = index in earlier and earlier[index]() is gradient
                is_unknown = index not in earlier and self._updates > 1
                if is_same or all_lasted or is_unknown:
                    self.carried.add(index)


def _parameters(owner: Any) -> Iterable[torch.Tensor]:
    if isinstance(owner, Module):
        return owner.parameters()
    return parameters_of(owner) if owner is not None else ()
