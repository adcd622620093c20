"""The objects in the user's ``state``: telling their kinds, checking them, and encoding them."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from keepstep._arguments import argument_error
from keepstep._gc import collector_paused
from keepstep.errors import ArgumentTypeError
from keepstep.format.encode import refuse, value_hash
from keepstep.format.leaves import Leaves
from keepstep.format.manifest import ObjectEntry
from keepstep.objects.capture import Origins
from keepstep.objects.kinds import is_stateful
from keepstep.objects.plain import PlainObject, own_state, separate_parts
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch import dtensor, rng
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.host import bytes_of, read_range
from keepstep.torch.stacks import deepspeed, layouts, modules, optimizer_state
from keepstep.torch.stacks.expand import expand, is_launcher
from keepstep.torch.state import encode_cache, optimizers
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.tensors import TorchEncoder, is_dense

State = Mapping[str, Any]

_SHARED_FILE = "tensors"
_CONTAINERS = (dict, list, tuple)


def kind_of(value: object) -> str:
    """Return the kind that checkpoints record for an object. ``value`` is plain data."""
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.Tensor | np.ndarray):
        return "tensor"
    if rng.is_generator(value):
        return "generator"
    if optimizers.is_standard(value) or layouts.is_zero_redundancy(value):
        return "optimizer"
    return "object" if is_stateful(value) or is_launcher(value) else "value"


def type_of(value: Any) -> str:
    value = value.optim if layouts.is_zero_redundancy(value) else value
    value = value.value if isinstance(value, PlainObject) else value
    return rng.algorithm(value) if rng.is_generator(value) else type(value).__name__


def state_dict_has_effects(value: object) -> bool:
    """Return whether ``state_dict()`` may have side effects: torchdata's starts workers, for one.

    It also draws a seed, so such an object is asked only for a save.
    """
    return isinstance(value, DataLoader)


def check_names(state: object, argument: str) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        accepted = "a mapping of names to objects, such as dict(model=model, optimizer=optimizer)"
        raise argument_error(argument, accepted, state, of_type=True)
    for name in state:
        if not isinstance(name, str):
            raise argument_error(f"each name in {argument}", "a string", name, of_type=True)
    return dict(state)


def check_restorable(state: object, argument: str) -> dict[str, Any]:
    checked = check_names(state, argument)
    for name, value in checked.items():
        if kind_of(value) == "value" and (reason := _why_not_restorable(value)):
            raise ArgumentTypeError(f"{argument}[{name!r}] {reason}")
    return expand(_with_plain_objects(checked, argument), argument)


def _why_not_restorable(value: Any) -> str | None:
    is_optimizers = isinstance(value, dict) and {"state", "param_groups"} <= value.keys()
    if is_optimizers or (isinstance(value, OrderedDict) and hasattr(value, "_metadata")):
        return "is a state_dict(), which does not follow its object. Give the object itself"
    is_container = isinstance(value, dict | list | set | deque)
    is_object = not KINDS.is_code(value) and KINDS.attributes(value) is not None
    if is_container or is_object or (isinstance(value, tuple) and _has_parts(value)):
        return None
    return (
        f"is of type {type(value).__name__}, which cannot be restored in place. Accepted are "
        "objects with state_dict and load_state_dict, tensors, random number generators, and "
        "containers and ordinary objects that hold such things. Plain values belong in run.vars"
    )


def _has_parts(value: tuple[Any, ...]) -> bool:
    return bool(value) and not any(map(KINDS.is_atom, value))


def _with_plain_objects(state: State, argument: str) -> dict[str, Any]:
    """Wrap each plain object, and give the modules and optimizers in it names of their own."""
    plain = {name: value for name, value in state.items() if kind_of(value) == "value"}
    named = dict(state)
    for name, value in plain.items():
        for path, part in separate_parts(value, KINDS):
            if not any(part is each for each in named.values()):
                named[name + path] = part
    wrapped = dict(named)
    for name, value in plain.items():
        origins = Origins(KINDS, {other: x for other, x in named.items() if x is not value})
        wrapped[name] = PlainObject(value, f"{argument}[{name!r}]", origins)
    return wrapped


def generators_in(state: State) -> dict[str, Any]:
    return {f"state.{name}": value for name, value in state.items() if rng.is_generator(value)}


def reshard(state: State) -> None:
    """Free the parameters that FSDP has left gathered."""
    dtensor.reshard(state.values())
    modules.reshard(state.values())


@collector_paused()
def encode(
    state: State, *, with_shards: bool = False, stepping: Iterable[object] | None = None
) -> EncodedState:
    """Encode ``state``. ``stepping`` are the optimizers that train it; by default, those in it."""
    reshard(state)
    leaves, objects = Leaves(), {}
    parameters = optimizers.parameters_by_name(state)
    names = optimizers.first_names(parameters)
    addresses = stepped_by(state.values() if stepping is None else stepping, parameters.values())
    addresses |= addresses_of([each for each in deepspeed.replicated(state) if each.requires_grad])
    shared, devices = None, Devices(state.values)
    for name, value in state.items():
        kind = kind_of(value)
        if kind in ("module", "optimizer", "object") or isinstance(value, _CONTAINERS):
            encoder = TorchEncoder(leaves, leaves.new_file(name))
        else:  # A file each would make a plain state_dict() hundreds of files.
            shared = shared or leaves.new_file(_SHARED_FILE)
            encoder = TorchEncoder(leaves, shared, shared=True)
        encoder.parameters, encoder.takes_shards = addresses, with_shards
        encoder.kept, encoder.devices = encode_cache.kept_for(value), devices
        layout = layouts.layout_of(value)
        is_partitioned = layout is not None or modules.is_partitioned(value)
        if is_partitioned and not with_shards and torch.distributed.get_world_size() > 1:
            raise refuse((name,), "partitioned among the ranks", "Put it in a Run's state")
        if layout is not None:
            named = {x: key for key, x in reversed(optimizers.identities_by_name(state).items())}
            content = optimizer_state.state_dict(f"state[{name!r}]", value, layout, named)
        elif is_partitioned:
            content = modules.state_dict(value)
        elif kind == "optimizer":
            content = optimizers.export(value, value.state_dict(), names)
        elif kind == "generator":
            content = rng.get_state(value)
        elif kind == "object":
            content = own_state(value, KINDS)
        else:
            content = value.state_dict() if kind == "module" else value
        objects[name] = ObjectEntry(kind, type_of(value), encoder.encode(content, (name,)))
    return EncodedState(objects, (), leaves, read=read_range)


def stepped_by(candidates: Iterable[object], parameters: Iterable[Any] = ()) -> set[int]:
    """Return the addresses of the parameters that the optimizers among ``candidates`` really step.

    With no optimizer, the script is taken to update the ``parameters`` that have a gradient.
    """
    found = {id(each): each for each in candidates if isinstance(each, torch.optim.Optimizer)}
    stepped = [] if found else [p for p in parameters if p.is_leaf and p.grad is not None]
    for optimizer in found.values():
        held = list(optimizers.parameters_of(optimizer))
        with_state = {id(key) for key, kept in getattr(optimizer, "state", {}).items() if kept}
        if with_state:  # An optimizer has state for each parameter that has had a gradient.
            stepped += (p for p in held if id(p) in with_state or p.grad is not None)
        else:
            stepped += (p for p in held if p.requires_grad)
    return addresses_of(stepped)


def peek(state: State) -> EncodedState:
    """Encode the objects whose ``state_dict`` has no side effects."""
    calm = {name: value for name, value in state.items() if not state_dict_has_effects(value)}
    return encode(calm, with_shards=True)


def addresses_in(state: State) -> set[int]:
    """Return the address of each tensor in ``state``."""
    return addresses_of([leaf.source for leaf in peek(state).leaves.by_name.values()])


def addresses_of(values: Sequence[Any]) -> set[int]:
    """Return the address of each dense tensor in ``values``, or of this rank's shard of it."""
    if set(map(type, values)) <= encode_cache.ORDINARY:
        with suppress(RuntimeError):  # One is sparse.
            return set(map(torch.Tensor.data_ptr, values))
    return {each.data_ptr() for each in map(dtensor.local, values) if is_dense(each)}


def content_hash(value: Any) -> str:
    """Return a hash that is equal for values that would be stored alike."""
    return value_hash(value, TorchEncoder, bytes_of)
