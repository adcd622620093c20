"""Warning of state that a checkpoint would leave out, or that the next launch could not load."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from keepstep._log import WarnOnce, warn_for_all
from keepstep.errors import ArgumentError
from keepstep.format.decode import members
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch.dtensor import local
from keepstep.torch.stacks import layouts
from keepstep.torch.stacks.expand import has_accelerator
from keepstep.torch.stacks.private.launchers import is_accumulating
from keepstep.torch.state.gradients import Gradients, held_by, optimizers_in
from keepstep.torch.state.objects import State, addresses_in
from keepstep.torch.state.optimizers import parameters_of
from keepstep.torch.state.tensors import is_dense

_CONSEQUENCE = "After a resume it starts afresh, which harms training"


class OptimizerWatch:
    """Hooks every optimizer's step, to count updates and to warn of what ``state`` lacks."""

    def __init__(self, state: State, current_step: Callable[[], int]) -> None:
        self.gradients = Gradients(state)
        self.has_stepped = False
        self.updates = 0
        """The number of steps that the optimizers in the state have taken."""
        self._own = set(map(id, optimizers_in(state).values()))
        self._state = state
        self._current_step = current_step
        self._thread = threading.get_ident()
        self._checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._warn_once = WarnOnce(warn_for_all)
        hook: Any = self._stepped
        if "torch._dynamo" in sys.modules:  # A compiled step must not be specialised on our counts.
            hook = torch.compiler.disable(hook)
        self._handle = register_optimizer_step_post_hook(hook)

    def optimizers(self) -> list[Optimizer]:
        """Return the optimizers in the state, and any other that has stepped."""
        return [*optimizers_in(self._state).values(), *self._checked]

    def close(self) -> None:
        self._handle.remove()

    def _stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.gradients.applied(optimizer, self._current_step())
        self.updates += id(optimizer) in self._own
        if threading.get_ident() != self._thread:  # The optimizer may be another run's.
            return
        self.has_stepped = True
        if self._checked.get(optimizer) != len(optimizer.param_groups):
            self._checked[optimizer] = len(optimizer.param_groups)
            self._check(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        state = self._state
        name = next((name for name, value in state.items() if value is optimizer), None)
        what = f"optimizer {name!r}" if name else f"an optimizer ({type(optimizer).__name__})"
        holders = [v for v in state.values() if any(m is optimizer for m in held_by(v))]
        if any(map(layouts.is_zero_redundancy, holders)):  # That is checked when it steps.
            return
        if name is None and not any(_mentions_groups(h.state_dict(), depth=3) for h in holders):
            self._warn_once(f"{what} is stepping, but is not in state. {_CONSEQUENCE}: add it")
        elif (
            "initial_lr" in optimizer.param_groups[0] and not holders and not _has_scheduler(state)
        ):
            self._warn_once(f"{what} has a scheduler that is not in state. {_CONSEQUENCE}: add it")
        if layouts.is_partitioned(optimizer):  # It is not accepted without its module.
            return
        saved = addresses_in(state)
        lost = [
            parameter
            for parameter in parameters_of(optimizer)
            if is_dense(held := local(parameter)) and parameter.requires_grad and held.numel()
            if held.data_ptr() not in saved
        ]
        if lost:
            self._warn_once(
                f"{what} trains {len(lost)} parameters that no object in state holds (the first "
                f"has shape {list(lost[0].shape)}). {_CONSEQUENCE}: add their module to state"
            )


def _has_scheduler(state: State) -> bool:
    found = (member for value in state.values() for member in (value, *held_by(value)))
    return any(isinstance(member, LRScheduler) for member in found)


def _mentions_groups(value: Any, depth: int) -> bool:
    """Return whether a state dict includes an optimizer's. A hand-written scheduler's does not."""
    if isinstance(value, Mapping):
        if "param_groups" in value:
            return True
        value = list(value.values())
    nested = isinstance(value, list | tuple) and depth > 0
    return nested and any(_mentions_groups(member, depth - 1) for member in value)


class AccumulationWatch:
    """Refuses a save in the middle of an accumulation whose Accelerator the run does not know."""

    def __init__(self, state: State) -> None:
        # What an earlier Accelerator has left behind in this process is none of the run's concern.
        self._is_settled = has_accelerator(state) or bool(is_accumulating())

    def check(self) -> None:
        if not self._is_settled and is_accumulating():
            raise ArgumentError(
                "an Accelerator is accumulating gradients, but is not in state, so a resume would "
                "update at other steps. Make it above the with block, and put it in state"
            )


class StateDrift:
    """Warns of changes to ``state`` inside the block that the next launch could not follow."""

    def __init__(self, given: State, at_entry: EncodedState) -> None:
        """``given`` is the script's own mapping, which the run has taken a copy of."""
        self._given = given
        self._objects = dict(given)
        self._keys = _module_keys(at_entry)
        self._warn_once = WarnOnce(warn_for_all)

    def check(self, encoded: EncodedState) -> None:
        for name, value in self._given.items():
            if value is not self._objects.get(name):
                self._warn_once(
                    f"state[{name!r}] was set after the Run was made, and is not saved. "
                    "Put it there before, and change it in place"
                )
        for name, keys in _module_keys(encoded).items():
            if keys != self._keys[name]:
                self._warn_once(
                    f"state[{name!r}] has gained or lost entries ({min(keys ^ self._keys[name])}). "
                    "To resume from here on, the script must build it that way above the with block"
                )


def _module_keys(encoded: EncodedState) -> dict[str, set[str]]:
    modules = {name: entry for name, entry in encoded.objects.items() if entry.kind == "module"}
    return {name: set(members(entry.tree) or ()) for name, entry in modules.items()}
