"""A DeepSpeed engine: which ones can be resumed, what they hold, and their counters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from keepstep.errors import ArgumentTypeError
from keepstep.torch.stacks import search, wrappers
from keepstep.torch.stacks.private import zero
from keepstep.torch.stacks.progress import Progress

_PARTITIONING = (zero.STAGES_1_AND_2, zero.STAGE_3, zero.BF16)


class EngineProgress(Progress):
    """An engine's counts of steps, and its loss scale."""

    def state_dict(self) -> dict[str, Any]:
        engine = self.owner
        state = {key: getattr(engine, name) for key, name in zero.COUNTERS.items()}
        state["window"] = {"steps": engine.gradient_accumulation_steps()}
        state["overflow"] = bool(getattr(engine.optimizer, "overflow", False))
        if (scaler := self._loss_scaler()) is not None:
            state["loss_scaler"] = {k: getattr(scaler, x) for k, x in zero.OF_LOSS_SCALER.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        engine = self.owner
        for key, name in zero.COUNTERS.items():
            setattr(engine, name, state[key])
        before, now = state["window"]["steps"], engine.gradient_accumulation_steps()
        if before != now:  # Fewer ranks often accumulate more. The next update gets a full window.
            windows, begun = divmod(engine.micro_steps, before)
            engine.micro_steps = windows * now + min(begun, now - 1)
        if zero.is_optimizer(engine.optimizer):
            engine.optimizer.overflow = state["overflow"]
        if (scaler := self._loss_scaler()) is not None and "loss_scaler" in state:
            for key, name in zero.OF_LOSS_SCALER.items():
                setattr(scaler, name, state["loss_scaler"][key])

    def _loss_scaler(self) -> Any:
        scaler = getattr(self.owner.optimizer, "loss_scaler", None)
        return scaler if getattr(scaler, "dynamic", False) else None


def is_engine(value: object) -> bool:
    return isinstance(value, zero.engine_classes())


def partitions(engine: Any) -> bool:
    """Return whether an engine partitions the state of an optimizer."""
    return type(engine.optimizer).__name__ in _PARTITIONING


def held_by(engine: Any) -> list[tuple[str, Any]]:
    """Return what is saved of an engine, by name."""
    has_optimizer = engine.basic_optimizer is not None
    found = {
        "model": engine,
        "optimizer": engine.optimizer if has_optimizer else None,
        "scheduler": engine.lr_scheduler,
        "scaler": zero.autocast_scaler(engine),
        "deepspeed": EngineProgress(engine) if has_optimizer else None,
    }
    return [(name, value) for name, value in found.items() if value is not None]


def check(engine: Any, what: str) -> None:
    """Raise if the engine has state that would not be saved."""
    kinds = {each.__name__ for each in type(engine).__mro__}
    name = type(engine.optimizer).__name__
    is_plain = engine.optimizer is engine.basic_optimizer or name == zero.WITHOUT_OPTIMIZER
    features = {
        "pipeline parallelism": "PipelineEngine" in kinds,
        "the hybrid engine": "DeepSpeedHybridEngine" in kinds,
        **zero.unsupported_features(engine),
        f"a {name}": engine.basic_optimizer is not None and not (is_plain or partitions(engine)),
    }
    if used := [feature for feature, is_used in features.items() if is_used]:
        raise ArgumentTypeError(
            f"{what} is trained by a DeepSpeed engine with {used[0]}, which keepstep does not "
            "support. Use ZeRO stage 1, 2 or 3 without that, or the engine's save_checkpoint"
        )


def leaves_signs(value: object) -> bool:
    """Return whether an object shows that it is part of an engine."""
    if isinstance(value, Module):
        return zero.is_imported() and any(map(zero.is_managed, value.parameters()))
    return any(map(zero.is_optimizer, wrappers.layers(value)))


def around(values: Iterable[Any], may_search: bool = False) -> list[Any]:
    """Return the engines that train any of these modules, or have any of these optimizers."""
    if not (zero.engine_classes() and (may_search or wrappers.seen(is_engine))):
        return []
    values = list(values)
    inner = [each for each in map(wrappers.bare, values) if isinstance(each, Module | Optimizer)]
    ours = _identities(inner)
    known = wrappers.seen(is_engine)
    if may_search and not ours <= _identities(x for each in known for x in _trained_by(each)):
        kinds = zero.engine_classes()
        found = search.in_memory(kinds)
        if not found and any(map(leaves_signs, values)):
            found = search.in_script(kinds, values)
        known = list(dict.fromkeys((*known, *found)))
    engines = [each for each in known if zero.is_working(each)]
    engines = [each for each in engines if not ours.isdisjoint(_identities(_trained_by(each)))]
    return sorted(engines, key=lambda engine: _first_of(engine, inner))


def replicated(state: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the parameters that an engine keeps whole, and equal on all ranks."""
    parameters = (each for engine in around(state.values()) for each in engine.parameters())
    return [each for each in parameters if not zero.is_partitioned(each)]


def _trained_by(engine: Any) -> list[Any]:
    return [engine.module, engine.basic_optimizer, wrappers.bare(engine.optimizer)]


def _identities(values: Iterable[Any]) -> set[int]:
    found: set[int] = set()
    for value in values:
        found.update(map(id, value.parameters() if isinstance(value, Module) else [value]))
    return found


def _first_of(engine: Any, values: list[Any]) -> int:
    """Return the index of the engine's first object, so that engines get the same names again."""
    its = _identities(_trained_by(engine))
    return next(at for at, each in enumerate(values) if not its.isdisjoint(_identities([each])))
