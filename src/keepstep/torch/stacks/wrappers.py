"""Taking a library's wrappers off a module, an optimizer or a scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from keepstep.torch.stacks.imported import classes
from keepstep.torch.stacks.private import launchers, zero

_seen: WeakSet[Any] = WeakSet()


def remember(wrapper: Any) -> None:
    """Keep ``wrapper`` for ``seen``, as nothing leads back to it from the object inside."""
    _seen.add(wrapper)


def seen(is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Return the wanted wrappers that have been in a state, and are still alive."""
    return list(filter(is_wanted, _seen))


def layers(value: Any) -> list[Any]:
    """Return the wrappers around an object from the outside in, and then that object."""
    found = [value]
    while (inner := _inside(found)) is not None:
        found.append(inner)
    return found


def bare(value: Any) -> Any:
    return layers(value)[-1]


def _inside(outer: list[Any]) -> Any:
    if (value := outer[-1]) is None:
        return None
    if launchers.is_fabric_module(value):
        return launchers.forward_module(value)
    if isinstance(value, zero.engine_classes()):
        return value.module
    is_accelerated = isinstance(value, classes("AcceleratedOptimizer", "accelerate.optimizer"))
    if is_accelerated or launchers.is_fabric_optimizer(value) or zero.is_optimizer(value):
        return value.optimizer
    if isinstance(value, classes("AcceleratedScheduler", "accelerate.scheduler")):
        return value.scheduler
    # DeepSpeed steps a copy of an Adagrad, and not the script's own.
    for engine in seen(lambda each: isinstance(each, zero.engine_classes())):
        if value is engine.basic_optimizer and zero.is_optimizer(engine.optimizer):
            return None if value is engine.optimizer.optimizer else engine.optimizer
    # A wrapper that the script itself has made is its own choice, and shows in the keys.
    if isinstance(value, Module) and (len(outer) > 1 or launchers.is_prepared(value)):
        if isinstance(value, DistributedDataParallel):
            return value.module
        if isinstance(value, classes("OptimizedModule", "torch._dynamo.eval_frame")):
            return launchers.compiled_module(value)
    return None
