"""Turning a state with a library's objects into one of torch's own, each under a stable name.

An object that a library holds, and that the script has not named, gets the name that the library's
own checkpoints give it: ``model``, ``optimizer``, ``scheduler``, ``model_1`` and so on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from keepstep.errors import ArgumentTypeError
from keepstep.torch.stacks import deepspeed, layouts, modules, search, wrappers
from keepstep.torch.stacks.imported import classes
from keepstep.torch.stacks.private import launchers
from keepstep.torch.stacks.progress import AcceleratorProgress, Progress

State = Mapping[str, Any]

_OF_ACCELERATE = ("FSDP", "MEGATRON_LM", "XLA")
_OF_FABRIC = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy")
"""The strategies that need a GPU or a TPU to start, and whose resume has not been checked there."""


def is_launcher(value: object) -> bool:
    """Return whether ``value`` is an Accelerator or a Fabric."""
    return isinstance(value, (*_accelerators(), *launchers.fabric_classes("fabric", "Fabric")))


def expand(state: State, argument: str = "state") -> dict[str, Any]:
    """Return ``state`` without the libraries' wrappers, and with all that their objects hold."""
    expanded, held = {}, []
    for name, value in state.items():
        _find_engines(value, f"{argument}[{name!r}]")
    for name, value in state.items():
        if isinstance(value, _accelerators()):
            _check_accelerator(value, f"{argument}[{name!r}]")
            expanded[name] = AcceleratorProgress(value)
            held += [(name, *each) for each in _prepared(value)]
        elif is_launcher(value):
            _check_strategy(value.strategy, f"{argument}[{name!r}]")
            held += [(name, *each) for each in _scaler(value.strategy)]
        else:
            expanded[name] = _unwrapped(value, f"{argument}[{name!r}]")
            held += [(name, *each) for each in _of_engine(value)]
    held += [(owner, *each) for owner, _, value in held for each in _of_engine(value)]
    for owner, name, value in held:
        _add(expanded, owner, name, _unwrapped(value, f"the {name} of {argument}[{owner!r}]"))
    for name, value in expanded.items():
        layouts.check(value, f"{argument}[{name!r}]")
    return expanded


def left_out(state: State) -> dict[str, Any]:
    """Return what an expanded ``state`` needs of the libraries' objects that are not in it."""
    whole = dict(state)
    ours = {id(each) for value in state.values() for each in _members(value)}

    def is_ours(wrapper: Any) -> bool:
        return id(wrappers.bare(wrapper)) in ours

    for wrapper in wrappers.seen(lambda each: _is_fabrics(each) and is_ours(each)):
        for name, scaler in _scaler(launchers.strategy_of(wrapper)):
            _add(whole, "fabric", name, scaler)
    if launchers.is_accumulating() is not None and not has_accelerator(state):
        near = search.in_script(_accelerators(), state.values())

        def is_related(accelerator: Any) -> bool:
            return any(is_ours(value) for _, value in _prepared(accelerator))

        related = list(filter(is_related, near))
        related = related or list(filter(is_related, search.in_memory(_accelerators())))
        for accelerator in related or near:
            found = expand({"accelerator": accelerator})
            # One that has prepared nothing in the state may have prepared what is not to be saved.
            for name in found if related else found.keys() & {"accelerator", "scaler"}:
                _add(whole, "accelerator", name, found[name])
    for engine in deepspeed.around(list(whole.values()), may_search=True):
        for name, value in expand({"model": engine}).items():
            # The script may have given all that it trains of the module.
            if name != "model" or not _holds_all_trained(whole, value):
                _add(whole, "deepspeed", name, value)
    return {name: whole[name] for name in sorted(whole.keys() - state.keys())}


def has_accelerator(state: State) -> bool:
    return any(isinstance(value, AcceleratorProgress) for value in state.values())


def as_the_script_knows(state: State) -> list[Any]:
    """Return the libraries' objects and wrappers whose state is in the expanded ``state``."""
    ours = set(map(id, state.values()))
    owners = [value.owner for value in state.values() if isinstance(value, Progress)]
    return [*owners, *wrappers.seen(lambda wrapper: id(wrappers.bare(wrapper)) in ours)]


def _add(state: dict[str, Any], owner: str, name: str, value: Any) -> None:
    """Add ``value`` unless ``state`` has it. If ``name`` is taken, the owner's name goes before."""
    if all(_identity(each) != _identity(value) for each in state.values()):
        while name in state:
            name = f"{owner}.{name}"
        state[name] = value


def _identity(value: Any) -> tuple[bool, int]:
    return (True, id(value.owner)) if isinstance(value, Progress) else (False, id(value))


def _unwrapped(value: Any, what: str) -> Any:
    *outer, inner = wrappers.layers(value)
    for wrapper in outer:
        if _is_fabrics(wrapper):
            _check_strategy(launchers.strategy_of(wrapper), what)
        wrappers.remember(wrapper)
    if isinstance(inner, Module):
        modules.adopt(inner, what)
    return inner


def _find_engines(value: Any, what: str) -> None:
    """Check the engines that ``value`` is or has, or is a part of, and take note of them."""
    values = [x for _, x in _prepared(value)] if isinstance(value, _accelerators()) else [value]
    engines = [x for each in values for x in wrappers.layers(each) if deepspeed.is_engine(x)]
    if not engines and any(map(deepspeed.leaves_signs, values)):
        engines = deepspeed.around(values, may_search=True)
    for engine in engines:
        deepspeed.check(engine, what)
        wrappers.remember(engine)


def _of_engine(value: Any) -> list[tuple[str, Any]]:
    engines = filter(deepspeed.is_engine, wrappers.layers(value))
    return [each for engine in engines for each in deepspeed.held_by(engine)]


def _holds_all_trained(state: State, module: Module) -> bool:
    given = (each for each in state.values() if isinstance(each, Module))
    held = {id(parameter) for each in given for parameter in each.parameters()}
    return all(id(each) in held for each in module.parameters() if each.requires_grad)


def _members(value: Any) -> list[Any]:
    return list(value.modules()) if isinstance(value, Module) else [value]


def _accelerators() -> tuple[type[Any], ...]:
    return classes("Accelerator", "accelerate.accelerator")


def _prepared(accelerator: Any) -> Iterator[tuple[str, Any]]:
    for stem, values in launchers.prepared_by(accelerator).items():
        for number, value in enumerate(values):
            yield f"{stem}_{number}" if number or stem == "custom_checkpoint" else stem, value


def _is_fabrics(value: object) -> bool:
    return launchers.is_fabric_module(value) or launchers.is_fabric_optimizer(value)


def _scaler(strategy: Any) -> list[tuple[str, Any]]:
    scaler = getattr(strategy.precision, "scaler", None)
    return [] if scaler is None else [("scaler", scaler)]


def _check_accelerator(accelerator: Any, what: str) -> None:
    kind = accelerator.distributed_type.name
    if kind in _OF_ACCELERATE and not getattr(accelerator, "is_fsdp2", False):
        raise ArgumentTypeError(
            f"{what} trains with Accelerate's {kind} plugin, which keepstep does not support. "
            "Use DDP, DeepSpeed, or FSDP with fsdp_version=2"
        )


def _check_strategy(strategy: Any, what: str) -> None:
    if names := [each.__name__ for each in type(strategy).__mro__ if each.__name__ in _OF_FABRIC]:
        raise ArgumentTypeError(
            f"{what} trains with Fabric's {names[0]}, which keepstep does not support. "
            "Use DDPStrategy or ModelParallelStrategy"
        )
