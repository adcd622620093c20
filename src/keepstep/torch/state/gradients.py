"""Saving and restoring gradients that are still to be applied, as in manual accumulation."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.torch import private
from keepstep.torch.copy import cuda, devices
from keepstep.torch.copy.host import plain_mode
from keepstep.torch.dtensor import ShardSpec, is_sharded, local
from keepstep.torch.state.in_place import can_overwrite
from keepstep.torch.state.objects import State, kind_of
from keepstep.torch.state.optimizers import parameters_of
from keepstep.torch.state.zeroing import Zeroing, reporting_zero_grad


class Gradients:
    """Tells pending gradients from those that an optimizer has used, and exports the pending ones.

    Used gradients would add a third to each save. They are stored only where the script does not
    clear them before the next update.
    """

    def __init__(self, state: State) -> None:
        self._optimizers = optimizers_in(state)
        self._ids = set(map(id, self._optimizers.values()))
        self._applied: dict[int, tuple[int, torch.Tensor, weakref.ref[torch.Tensor]]] = {}
        """For each optimizer: the last step it was used in, a parameter, and its gradient then."""
        self._first: dict[int, tuple[int, int]] = {}
        """For each optimizer: the first step it was used in, and that gradient's version then."""
        self._zeroing = {id(each): Zeroing(each) for each in self._optimizers.values()}
        self._sees_zero_grad = False

    def watching(self, current_step: Callable[[], int]) -> AbstractContextManager[None]:
        """Return a context in which the calls of ``zero_grad`` are noted."""
        self._sees_zero_grad = True
        return reporting_zero_grad(lambda owner: self._zeroed(owner, current_step()))

    def _zeroed(self, owner: Any, step: int) -> None:
        """Note that ``zero_grad`` is called on a module or an optimizer, during ``step``."""
        for key, zeroing in self._zeroing.items():
            if key not in self._applied or self._applied[key][0] < step:
                zeroing.zeroed_by[id(owner)] = weakref.ref(owner)

    def begin_loop(self) -> None:
        """Forget the calls of ``zero_grad`` before a loop, which its steps do not repeat."""
        for zeroing in self._zeroing.values():
            zeroing.zeroed_by.clear()

    def carried(self) -> dict[str, list[int]]:
        """Return the gradients that the script is known to carry over, for ``expect``."""
        found = {name: self._zeroing[id(x)].carried for name, x in self._optimizers.items()}
        return {name: sorted(indices) for name, indices in found.items() if indices}

    def expect(self, carried: Mapping[str, Sequence[int]]) -> None:
        for name, optimizer in self._optimizers.items():
            self._zeroing[id(optimizer)].carried.update(carried.get(name, ()))

    def applied(self, optimizer: Optimizer, step: int) -> None:
        """Note that ``optimizer`` has just stepped, during ``step``."""
        if (key := id(optimizer)) not in self._ids:
            return
        parameter = next((p for p in parameters_of(optimizer) if p.grad is not None), None)
        if parameter is None or (gradient := parameter.grad) is None:
            return
        if cuda.holds(gradient) and cuda.is_capturing():  # No hook tells when a graph steps it.
            self._applied.pop(key, None)
            return
        if (last := self._applied.get(key)) is None or last[0] != step:
            self._zeroing[key].note_update(last is not None and last[2]() is gradient)
        self._applied[key] = step, parameter, weakref.ref(gradient)
        if self._first.get(key, (step,))[0] == step:
            self._first[key] = step, private.version(local(gradient))

    def export(self, steps_done: int) -> dict[str, dict[str, Any]]:
        saved: dict[str, dict[str, Any]] = {}
        for name, optimizer in self._optimizers.items():
            found = enumerate(parameters_of(optimizer))
            gradients = {index: p.grad for index, p in found if p.grad is not None}
            pending = gradients
            if self._are_spent(optimizer, steps_done):
                are_renewed = self._applied[id(optimizer)][1].grad is None
                needed = self._zeroing[id(optimizer)].needed(are_renewed, self._sees_zero_grad)
                pending = {
                    i: gradients[i] for i in gradients if i in needed and not _is_zero(gradients[i])
                }
            # Optimizers skip a parameter with no gradient, but not one whose gradient is zero.
            spent = [i for i, g in gradients.items() if not (i in pending or g.is_sparse)]
            saved[name] = {"pending": {i: local(g) for i, g in pending.items()}, "spent": spent}
            if specs := {i: ShardSpec.of(g).codes for i, g in pending.items() if is_sharded(g)}:
                saved[name]["placements"] = specs
        return saved

    def _are_spent(self, optimizer: Optimizer, steps_done: int) -> bool:
        if id(optimizer) not in self._applied:
            return False
        step, parameter, gradient = self._applied[id(optimizer)]
        if step < steps_done - 1 or parameter.grad is None:
            return step >= steps_done - 1
        if parameter.grad is not gradient():
            return False
        # A warm-up before the loop has the number of the first step, which may have added to them.
        first, version = self._first[id(optimizer)]
        if step != first or private.version(local(parameter.grad)) == version:
            return True
        return not any(local(p.grad).any() for p in parameters_of(optimizer) if p.grad is not None)


def _is_zero(gradient: torch.Tensor) -> bool:
    return not (gradient.is_sparse or local(gradient).count_nonzero())


def restore_gradients(state: State, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Restore gradients in place where possible: a captured graph or a flat buffer writes there."""
    for name, optimizer in optimizers_in(state).items():
        if name not in saved:
            continue
        pending, spent = saved[name]["pending"], set(saved[name]["spent"])
        placements = saved[name].get("placements", {})
        with plain_mode():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if index in pending:
                    put_gradient(parameter, pending[index], placements.get(index))
                elif index not in spent:
                    parameter.grad = None
                elif can_overwrite(old := local(parameter.grad), old):
                    old.zero_()
                else:
                    parameter.grad = torch.zeros_like(parameter)


def put_gradient(parameter: torch.Tensor, held: torch.Tensor, codes: Sequence[str] | None) -> None:
    """Set a gradient from ``held``, this rank's shard of it. ``codes`` say how that was sharded."""
    spec = ShardSpec.of(parameter) if is_sharded(parameter) else None
    if spec is not None and codes is not None and codes != spec.codes:
        spec = spec.with_placements(codes, spec.shape)
    old = parameter.grad
    old_spec = ShardSpec.of(old) if is_sharded(old) else None
    if held.shape != (spec.box.shape if spec else parameter.shape):
        parameter.grad = None
    elif can_overwrite(local(old), held) and spec == old_spec:
        local(old).copy_(held)
    elif spec is not None:
        parameter.grad = spec.assemble(held)
    else:
        parameter.grad = devices.moved(held, devices.device_of(parameter))


def optimizers_in(state: State) -> dict[str, Optimizer]:
    """Return the optimizers in ``state``, and those inside its wrappers and trainers."""
    found = {name: value for name, value in state.items() if isinstance(value, Optimizer)}
    for name, holder in state.items():
        for index, member in enumerate(held_by(holder)):
            if isinstance(member, Optimizer) and all(member is not o for o in found.values()):
                found[f"{name}.{index}"] = member
    return found


def held_by(holder: Any) -> Iterator[Any]:
    """Yield the optimizers and schedulers that a custom object has as attributes."""
    if kind_of(holder) in ("object", "optimizer") and not isinstance(holder, LRScheduler):
        for value in getattr(holder, "__dict__", {}).values():
            inside = list(value.values()) if isinstance(value, dict) else value
            members = inside[:64] if isinstance(inside, list | tuple) else [value]
            yield from (m for m in members if isinstance(m, Optimizer | LRScheduler))
