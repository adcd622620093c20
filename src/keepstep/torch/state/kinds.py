"""torch's types among a script's plain objects and attributes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from keepstep.errors import UnstorableError
from keepstep.format.checksums import digest
from keepstep.objects.kinds import MAX_BYTES, SAMPLES, Kinds, is_stateful
from keepstep.torch import private, rng
from keepstep.torch.copy.host import bytes_of, evenly_sampled, is_freed, is_packed, plain_mode
from keepstep.torch.dtensor import is_sharded
from keepstep.torch.stacks import layouts, modules
from keepstep.torch.stacks.expand import is_launcher
from keepstep.torch.stacks.progress import Progress
from keepstep.torch.state.in_place import can_overwrite
from keepstep.torch.state.optimizers import parameters_of
from keepstep.torch.state.tensors import is_dense

_ATOMS = (torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format)
_OF_MODULES = {
    *vars(Module()),
    *("_compiled_call_impl", "_flat_weights", "_flat_weight_refs"),
    *("_initialize_hook", "_load_hook"),
}
"""torch's own attributes. One that a later release renames is merely saved, or named."""
_BUFFER = "_buffers."
"""Comes before the name of a buffer that is not persistent. It is stored in checkpoints."""
_OF_OPTIMIZERS = {"param_groups", "defaults", "step"}
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_CHECKSUMS_KEPT = 1024


class TorchKinds(Kinds):
    """Adds tensors, torch's generators, and the parts of a module that are not torch's own."""

    ignored_flags = ("training",)

    def __init__(self) -> None:
        self._checksums: dict[Hashable, str] = {}

    def is_atom(self, value: Any) -> bool:
        return super().is_atom(value) or isinstance(value, _ATOMS)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) or super().is_array(value)

    def is_rng(self, value: Any) -> bool:
        return isinstance(value, torch.Generator) or super().is_rng(value)

    def is_code(self, value: Any) -> bool:
        is_loader = isinstance(value, DataLoader) and not is_stateful(value)
        return is_loader or private.is_loader_iterator(value) or super().is_code(value)

    def is_separate(self, value: Any) -> bool:
        return super().is_separate(value) or is_launcher(value)

    def is_part_of_training(self, value: Any) -> bool:
        return isinstance(value, Dataset | Sampler) or super().is_part_of_training(value)

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, torch.jit.ScriptModule):  # Its attributes are not Python's.
            return {}
        if isinstance(value, Progress) or layouts.is_partitioned(value):
            return {}
        is_module, is_optimizer = isinstance(value, Module), isinstance(value, Optimizer)
        found = vars(value) if is_module else super().watched_attributes(value)
        own = _OF_MODULES if is_module else _OF_OPTIMIZERS if is_optimizer else ()
        hidden = "_" if _is_torchs(value.__class__) else "__"
        found = {n: x for n, x in found.items() if n not in own and not n.startswith(hidden)}
        if isinstance(value, LRScheduler):  # An optimizer that is not in state is warned of.
            found.pop("optimizer", None)
        if is_optimizer:
            states = map(value.state.get, parameters_of(value))
            found["state"] = {number: state for number, state in enumerate(states) if state}
        if is_module:
            for name in (*private.computed_weights(value), *modules.libraries_attributes(value)):
                found.pop(name, None)
            found |= {_BUFFER + name: x for name, x in private.unsaved_buffers(value).items()}
        return found

    def has_only_attributes(self, value: Any) -> bool:
        if isinstance(value, Module):
            # Comparing a view whose memory FSDP1 has freed would crash the process.
            return not (private.has_unsaved_buffers(value) or modules.has_views(value))
        return super().has_only_attributes(value)

    def children(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, Module) or isinstance(value, torch.jit.ScriptModule):
            return {}
        return {name: unwrapped(child) for name, child in value.named_children()}

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if name.startswith(_BUFFER):
            owner.register_buffer(name.removeprefix(_BUFFER), value, persistent=False)
        elif isinstance(owner, Optimizer) and name == "state" and "state" in vars(owner):
            parameters = list(parameters_of(owner))
            owner.state.clear()
            owner.state.update((parameters[number], state) for number, state in value.items())
        else:
            super().set_attribute(owner, name, value)

    def detached(self, array: Any) -> Any:
        if not isinstance(array, torch.Tensor):
            return array
        if is_sharded(array) or array.is_meta or array.is_nested:
            raise UnstorableError(" has a sharded, nested or meta tensor, which cannot be stored")
        return array if array.is_leaf else array.detach()

    def form(self, array: Any) -> Hashable:
        if not isinstance(array, torch.Tensor):
            return super().form(array)
        is_plain = is_dense(array) and not (array.requires_grad and array.is_leaf)
        return (array.dtype, array.shape, array.device) if is_plain else None

    def stack(self, arrays: Sequence[Any]) -> Any:
        if not isinstance(arrays[0], torch.Tensor):
            return super().stack(arrays)
        with plain_mode():
            return torch.stack(list(arrays))

    def unstack(self, array: Any) -> list[Any]:
        if not isinstance(array, torch.Tensor):
            return super().unstack(array)
        return [each.clone() for each in array.unbind()]

    def overwrite(self, live: Any, new: Any) -> bool:
        if not isinstance(live, torch.Tensor):
            return super().overwrite(live, new)
        if fits := can_overwrite(live, new):
            with plain_mode():
                live.copy_(new)
        return fits

    def checksum(self, array: Any) -> Hashable:
        """Hash all of a tensor only if its address, its version or a sample of it has changed."""
        if not isinstance(array, torch.Tensor):
            return super().checksum(array)
        if not (is_dense(array) and is_packed(array) and array.numel()) or is_freed(array):
            return id(array), private.version(array)
        sample = evenly_sampled(array, SAMPLES)
        signature = array.dtype, array.shape, digest(bytes_of(sample))
        if array.numel() <= SAMPLES or array.nbytes > MAX_BYTES:
            return signature
        key = signature, array.data_ptr(), private.version(array)
        if key not in self._checksums:
            if len(self._checksums) > _CHECKSUMS_KEPT:
                self._checksums.clear()
            self._checksums[key] = digest(bytes_of(array.detach()))
        return signature, self._checksums[key]

    def rng_state(self, generator: Any) -> tuple[str, Any]:
        if isinstance(generator, torch.Generator):
            return f"torch {generator.device.type}", rng.freeze(generator)
        return super().rng_state(generator)

    def new_rng(self, algorithm: str) -> Any:
        library, _, device = algorithm.partition(" ")
        return torch.Generator(device) if library == "torch" else super().new_rng(algorithm)

    def set_rng_state(self, generator: Any, state: Any) -> None:
        rng.thaw(generator, state)


KINDS = TorchKinds()


@cache
def _is_torchs(kind: type) -> bool:
    return all(
        each.__module__.startswith(("torch.", "builtins", "typing")) for each in kind.__mro__
    )


def unwrapped(value: Any) -> Any:
    """Return the module inside DDP and ``torch.compile``, so that paths do not depend on those."""
    while isinstance(value, Module) and type(value).__name__ in _WRAPPERS:
        value = getattr(value, _WRAPPERS[type(value).__name__])
    return value
