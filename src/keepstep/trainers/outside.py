"""Saving the weights that lie outside a trainer's model.

These are modules in attributes, such as a callback's average of the model; copies of the model's
weights that a start hook has made; and parameters that only an optimizer knows of.
Tensors that a callback's state dict has too are tied to those, and take no more space.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from keepstep.format.checksums import digest
from keepstep.objects.capture import items_of
from keepstep.torch import private
from keepstep.torch.copy.host import bytes_of, evenly_sampled, is_freed, is_packed
from keepstep.torch.dtensor import ShardSpec, is_sharded, local, reshard
from keepstep.torch.stacks import layouts
from keepstep.torch.stacks.private import zero
from keepstep.torch.state.objects import State, addresses_of
from keepstep.torch.state.optimizers import parameters_of
from keepstep.torch.state.tensors import is_dense
from keepstep.trainers.kinds import TrainerKinds

Tensors = dict[str, torch.Tensor]

_MOST_MEMBERS = 4096
"""A larger container is data, and no copy of a model."""
_SAMPLED = 32
_STATISTICS = 1 << 16
"""In bytes. A larger buffer is taken for a copy of weights, which the ranks have alike."""


@dataclass
class _Group:
    """The tensors in one attribute. They are looked up at each use, as it may be rebound."""

    owner: Any
    name: str
    saved_elsewhere: set[str]
    is_watched: bool
    """Whether it is saved here once it has changed, as no attribute could hold it."""
    signature: Hashable = None

    def tensors(self) -> Tensors:
        found: Tensors = {}
        for path, part in parts_of(getattr(self.owner, self.name, None)):
            if isinstance(part, Module):
                reshard([part])
                found.update(part.named_parameters(path))
                found.update(part.named_buffers(path))
            else:
                found[path] = part
        own = ((key, x) for key, x in found.items() if key not in self.saved_elsewhere)
        return {key: tensor for key, tensor in own if _is_storable(tensor)}


class OutsideWeights:
    """Finds the modules and the copies of weights in attributes, and saves them at any size.

    A module is saved once it has changed, so a frozen teacher is not. A copy that a start hook has
    made is always saved, since on a resume that hook copies the restored weights.
    """

    def __init__(self, kinds: TrainerKinds) -> None:
        self.saved: set[str] = set()
        """The paths of the attributes that are saved."""
        self.modules: dict[str, Module] = {}
        self._kinds = kinds
        self._groups: dict[str, _Group] = {}
        self._earlier: dict[str, _Group] = {}
        self._weights: dict[Any, list[torch.Tensor]] = {}
        """The model's parameters, by shape."""

    def find(self, owners: Iterable[tuple[str, Any]], model: Module, elsewhere: set[int]) -> None:
        """Look at the attributes: before the start hooks, and again after them.

        The tensors at the addresses ``elsewhere`` are saved already.
        """
        weights: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for parameter in (each for each in model.parameters() if is_dense(local(each))):
            shape = zero.part_of(parameter).shape if zero.is_partitioned(parameter) else None
            weights[parameter.shape if shape is None else shape].append(parameter)
        self._earlier, self._groups, self.modules = self._groups, {}, {}
        self._weights, seen = weights, set[int]()
        for at, owner in owners:
            found = {} if isinstance(owner, Optimizer) else self._kinds.watched_attributes(owner)
            for name, value in found.items():
                parts = [x for x in parts_of(value) if id(x[1]) not in self._kinds.of_model]
                if not parts or id(value) in seen:
                    continue
                seen.add(id(value))
                modules = {f"{at}.{name}{path}": x for path, x in parts if isinstance(x, Module)}
                self.modules |= modules
                group = _Group(
                    owner, name, set(), bool(modules) or any(is_sharded(x) for _, x in parts)
                )
                # An empty shard has no address, so the ranks could not agree on it.
                plain = (each for each in group.tensors().items() if not is_sharded(each[1]))
                group.saved_elsewhere = {key for key, x in plain if x.data_ptr() in elsewhere}
                own = group.tensors().values()
                if any(group.is_watched or tensor.shape in weights for tensor in own):
                    group.signature = _signature(own)
                    self._groups[f"{at}.{name}"] = group

    def keep_new_copies(self, is_derived: Callable[[torch.Tensor], bool]) -> None:
        """Save what has been copied or computed from the weights between the last two looks."""
        for path, group in self._groups.items():
            is_new = path not in self._earlier or self._earlier[path].signature != group.signature
            if is_new and any(is_derived(x) or self._is_copy(x) for x in group.tensors().values()):
                self.saved.add(path)

    def addresses(self) -> set[int]:
        groups = (self._groups[path] for path in self.saved & self._groups.keys())
        return addresses_of([tensor for group in groups for tensor in group.tensors().values()])

    def live(self) -> dict[str, Tensors]:
        return {path: group.tensors() for path, group in self._groups.items()}

    def export(self) -> dict[str, Tensors]:
        saved = {}
        for path, group in self._groups.items():
            tensors = group.tensors() if group.is_watched or path in self.saved else {}
            if tensors and (path in self.saved or _signature(tensors.values()) != group.signature):
                self.saved.add(path)
                saved[path] = {key: tensor.detach() for key, tensor in tensors.items()}
        return saved

    def statistics(self, saved: Mapping[str, Tensors]) -> dict[str, Tensors]:
        """Return the small buffers among ``saved``, which differ by rank as a batch norm's do."""
        found = {}
        for path, tensors in saved.items():
            live = self._groups[path].tensors()
            found[path] = {
                key: tensor
                for key, tensor in tensors.items()
                if not isinstance(live[key], torch.nn.Parameter) and tensor.nbytes <= _STATISTICS
            }
        return found

    def restore(self, saved: Mapping[str, Tensors], warn_inexact: Callable[[str], None]) -> None:
        self.saved.update(saved)
        for path in sorted(saved.keys() & self._groups.keys()):
            live = self._groups[path].tensors()
            if any(key not in live or live[key].shape != x.shape for key, x in saved[path].items()):
                warn_inexact(f"the weights in {path} do not fit the checkpoint's, and start over")
                continue
            for key, tensor in saved[path].items():
                _overwrite(live[key], tensor)

    def _is_copy(self, tensor: torch.Tensor) -> bool:
        """Compare a few rounded elements, as the copy may have a lower precision."""
        if is_sharded(tensor):  # The ranks must agree, and each sees other elements.
            return tensor.shape in self._weights

        def rounded(each: torch.Tensor) -> list[float]:
            return _sample(each).bfloat16().tolist() if each.is_floating_point() else []

        alike = [each for each in self._weights.get(tensor.shape, ()) if not is_sharded(each)]
        own = rounded(tensor) if alike else []
        return len(set(own)) > 1 and any(rounded(weight) == own for weight in alike)


def export_parameters(objects: State, with_optimizer_state: bool) -> dict[str, dict[int, Any]]:
    """Return the parameters that the optimizers train outside the model, by their positions.

    The Trainer does not clear their gradients, and DDP does not keep them equal among ranks.
    """
    return {
        name: {
            index: {
                "value": parameter.detach(),
                "gradient": parameter.grad,
                "state": optimizer.state.get(parameter, {}) if with_optimizer_state else {},
            }
            for index, parameter in found.items()
        }
        for name, optimizer, found in _outside_parameters(objects)
    }


def restore_parameters(objects: State, saved: Mapping[str, Mapping[int, Any]]) -> None:
    for name, optimizer, found in _outside_parameters(objects) if saved else ():
        for index, each in saved.get(name, {}).items():
            if index not in found or (parameter := found[index]).shape != each["value"].shape:
                continue  # The load of the optimizer reports that.
            _overwrite(parameter, each["value"])
            gradient = each["gradient"]
            parameter.grad = None if gradient is None else gradient.to(parameter)
            for key, value in each["state"].items():
                live = optimizer.state[parameter].get(key, parameter)
                is_tensor = isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor)
                optimizer.state[parameter][key] = value.to(live.device) if is_tensor else value


def _outside_parameters(objects: State) -> Iterator[tuple[str, Optimizer, dict[int, Any]]]:
    inside = set(map(id, private.named_parameters(objects["model"], "").values()))
    for name, optimizer in objects.items():
        # A partitioned optimizer steps flat copies of the model's own parameters.
        is_plain = isinstance(optimizer, Optimizer) and not layouts.is_partitioned(optimizer)
        held = enumerate(parameters_of(optimizer)) if is_plain else ()
        if found := {index: p for index, p in held if id(p) not in inside and is_dense(p)}:
            yield name, optimizer, found


def _is_storable(tensor: torch.Tensor) -> bool:
    if is_sharded(tensor) and ShardSpec.of(tensor).why_unsupported(local(tensor)):
        return False
    return is_dense(local(tensor))


def _overwrite(live: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(live.is_inference()):  # Validation makes such tensors.
        live.detach().copy_(saved)


def parts_of(value: Any, path: str = "", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield the modules and tensors in a value."""
    if isinstance(value, Module | torch.Tensor):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_MEMBERS:
        for key, member in items_of(value):
            yield from parts_of(member, f"{path}[{key!r}]", depth - 1)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.numel() and is_packed(tensor)) or is_freed(tensor):
        return tensor.new_empty(0)
    return evenly_sampled(tensor, _SAMPLED)


def _signature(tensors: Iterable[torch.Tensor]) -> Hashable:
    """Return a value that changes with the tensors. A write through ``.data`` shows in samples."""
    versions, samples = [], defaultdict(list)
    for whole in tensors:
        versions.append(private.version(whole))
        tensor = local(whole)
        samples[tensor.device, tensor.dtype].append(_sample(tensor))
    return *versions, *(digest(bytes_of(torch.cat(each))) for each in samples.values())
