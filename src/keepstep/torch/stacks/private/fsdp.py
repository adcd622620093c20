"""The private names of torch's FSDP. A *handle* manages one flat parameter of FSDP1."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from keepstep.torch.stacks.imported import classes
from keepstep.torch.stacks.parts import Span

WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""The parts of a module's path that FSDP1 leaves out of its state dicts."""
FLAT = "_flat_param"


class Flattened(NamedTuple):
    """A parameter inside a flat one."""

    places: list[tuple[torch.nn.Module, str]]
    """Each module that has it, with its name there."""
    span: Span
    original: torch.nn.Parameter | None
    """With ``use_orig_params``, the parameter that is a view of this rank's part."""

    @property
    def identity(self) -> tuple[int, str]:
        return id(self.places[0][0]), self.places[0][1]


def wrapper_classes() -> tuple[type[Any], ...]:
    return classes("FullyShardedDataParallel", "torch.distributed.fsdp")


def handle_of(wrapper: Any) -> Any:
    """Return a wrapper's handle, or None if the wrappers inside it have all the parameters."""
    return wrapper._handle


def is_flattened(parameter: torch.Tensor) -> bool:
    return "_fsdp_flattened" in vars(parameter)


def is_flat(parameter: torch.Tensor) -> bool:
    return "_param_infos" in vars(parameter)


def flattened(handle: Any) -> Iterator[Flattened]:
    flat, offset, offsets = handle.flat_param, 0, []
    for length, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        offsets += [] if is_padding else [offset]
        offset += length
    places = {(id(x.module), x.param_name): [(x.module, x.param_name)] for x in flat._param_infos}
    for tied in flat._shared_param_infos:
        places[id(tied.prim_module), tied.prim_param_name].append((tied.module, tied.param_name))
    size, rank = flat._sharded_size.numel(), handle.rank if handle.uses_sharded_strategy else 0
    for number, each in enumerate(places.values()):
        span = Span.within(flat._shapes[number], offsets[number], size, rank)
        yield Flattened(each, span, flat._params[number] if flat._params else None)


def shard_of(handle: Any) -> torch.Tensor:
    """Return this rank's part of a flat parameter, even while the whole is gathered."""
    shard: torch.Tensor = getattr(handle.flat_param, "_local_shard", handle.flat_param)
    return shard


def why_unsupported(handle: Any) -> str | None:
    flat = handle.flat_param
    if any(each is not None for each in flat._param_extensions):
        return "has tensor-parallel parameters"
    forms = zip(flat._shapes, getattr(flat, "_strides", ()), strict=False)
    if not all(torch.empty_strided(*form, device="meta").is_contiguous() for form in forms):
        return "has parameters that are not contiguous, such as those in channels_last"
    return None


def reshard(handle: Any) -> None:
    """Free the gathered parameter, which a forward pass with no backward leaves behind."""
    is_gathered = handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param)
    if is_gathered and handle._training_state.name == "IDLE":
        with torch.no_grad():
            handle.reshard(True)
            handle.post_reshard()
        handle._prefetched = False


def unreduced_gradient(handle: Any) -> torch.Tensor | None:
    """Return the whole flat gradient that ``no_sync`` has left, if there is one."""
    gradient: torch.Tensor | None = handle.flat_param.grad
    is_whole = gradient is not None and gradient.shape != handle.flat_param._sharded_size
    return gradient if is_whole else None


def set_unreduced_gradient(handle: Any, gradient: torch.Tensor | None) -> None:
    flat = handle.flat_param
    flat.grad = None
    if gradient is not None:  # Only through data does a parameter take another shape or type.
        flat.grad = torch.empty_like(flat)
        flat.grad.data = gradient.to(handle.device)
    if flat._params:
        handle._use_unsharded_grad_views()


def fsdp2_parameters(module: Any) -> list[Any]:
    """Return FSDP2's records of the parameters that ``fully_shard(module)`` has taken."""
    if not isinstance(module, classes("FSDPModule", "torch.distributed.fsdp")):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each for group in groups if group is not None for each in group.fsdp_params]


def fsdp2_gradient(record: Any) -> torch.Tensor | None:
    """Return the whole gradient that ``set_requires_gradient_sync(False)`` has left."""
    gradient: torch.Tensor | None = record.unsharded_accumulated_grad
    if gradient is None and hasattr(record, "_unsharded_param"):
        gradient = record._unsharded_param.grad
    return gradient


def set_fsdp2_gradient(record: Any, gradient: torch.Tensor | None) -> None:
    if hasattr(record, "_unsharded_param"):
        record._unsharded_param.grad = None
    record.unsharded_accumulated_grad = None if gradient is None else gradient.to(record.device)


def own_state(module: Any, prefix: str) -> dict[str, Any]:
    """Return a module's own entries of a state dict, without the hooks that gather parameters."""
    entries: dict[str, Any] = {}
    module._save_to_state_dict(entries, prefix, True)
    return entries
