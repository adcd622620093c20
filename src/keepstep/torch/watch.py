"""Watching optimizers step, to find what a checkpoint would otherwise leave out."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from keepstep._log import WarnOnce
from keepstep.torch.state import State, addresses_in, kind_of
from keepstep.torch.tensors import is_dense

_CONSEQUENCE = "After a resume it starts afresh, and training goes on worse"


class OptimizerWatch:
    def __init__(self, state: State, current_step: Callable[[], int]) -> None:
        self._state = state
        self._current_step = current_step
        self._thread = threading.get_ident()
        self._last_stepped: dict[int, int] = {}
        self._checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._warn_once = WarnOnce()
        self._own = {name: value for name, value in state.items() if isinstance(value, Optimizer)}
        self._own_ids = set(map(id, self._own.values()))
        hook: Any = self._stepped
        if "torch._dynamo" in sys.modules:  # A compiled step must not be specialised on our counts.
            hook = torch.compiler.disable(hook)
        self._handle = register_optimizer_step_post_hook(hook)

    def close(self) -> None:
        self._handle.remove()

    def pending_gradients(self) -> dict[str, dict[int, torch.Tensor]]:
        """The gradients of optimizers that the last step did not apply, as in accumulation."""
        return {
            name: {i: p.grad for i, p in enumerate(_parameters(optimizer)) if p.grad is not None}
            for name, optimizer in self._own.items()
            if self._last_stepped.get(id(optimizer), -2) < self._current_step() - 1
        }

    def _stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) in self._own_ids:
            self._last_stepped[id(optimizer)] = self._current_step()
        elif threading.get_ident() != self._thread:
            return
        if self._checked.get(optimizer) != len(optimizer.param_groups):
            self._checked[optimizer] = len(optimizer.param_groups)
            self._check(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        name = next((name for name, own in self._own.items() if own is optimizer), None)
        what = f"optimizer {name!r}" if name else f"an optimizer ({type(optimizer).__name__})"
        if name is None and not any(_wraps(value, optimizer) for value in self._state.values()):
            self._warn_once(f"{what} is stepping, but is not in state. {_CONSEQUENCE}: add it")
        saved = addresses_in(self._state)
        lost = [
            parameter
            for parameter in _parameters(optimizer)
            if is_dense(parameter) and parameter.requires_grad and parameter.numel()
            if parameter.data_ptr() not in saved
        ]
        if lost:
            self._warn_once(
                f"{what} trains {len(lost)} parameters that no object in state holds (the first "
                f"has shape {list(lost[0].shape)}). {_CONSEQUENCE}: add their module to state"
            )


def restore_gradients(state: State, saved: Mapping[str, Mapping[int, torch.Tensor]]) -> None:
    for name, gradients in saved.items():
        if isinstance(optimizer := state.get(name), Optimizer):
            for index, parameter in enumerate(_parameters(optimizer)):
                gradient = gradients.get(index)
                fits = gradient is not None and gradient.shape == parameter.shape
                parameter.grad = gradients[index].to(parameter.device) if fits else None


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _wraps(holder: Any, optimizer: Optimizer) -> bool:
    """Whether ``holder`` is a wrapper or a trainer around ``optimizer``, and so may save it."""
    if kind_of(holder) not in ("object", "optimizer") or isinstance(holder, LRScheduler):
        return False
    for value in getattr(holder, "__dict__", {}).values():
        inside = value.values() if isinstance(value, dict) else value
        members = inside if isinstance(value, dict | list | tuple) else [value]
        if any(member is optimizer for member in members):
            return _mentions_groups(holder.state_dict(), depth=3)
    return False


def _mentions_groups(value: Any, depth: int) -> bool:
    """A hand-written scheduler holds its optimizer too, but does not save it."""
    if isinstance(value, Mapping):
        if "param_groups" in value:
            return True
        value = list(value.values())
    nested = isinstance(value, list | tuple) and depth > 0
    return nested and any(_mentions_groups(member, depth - 1) for member in value)
