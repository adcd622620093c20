"""Every private name of torch that this package relies on. A test fails if one of them moves."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

_STATE_METHODS = (
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("load_state_dict", "set_extra_state"),
)
_LISTING = ("named_parameters", "_named_members")
LoaderIterator = dataloader._BaseDataLoaderIter
_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
dataset_of: Callable[[Any], Any] = attrgetter("_dataset")
"""The dataset of one of torch's iterators."""
_spared: weakref.WeakSet[Any] = weakref.WeakSet()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """Return a test of whether tensors have the types, devices, shapes, strides and flags of these.

    It is the test that ``torch.compile`` makes of its inputs. Return None if this torch has none.
    """
    return _guard(tensors) if _guards_are_sound() else None


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    made = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = made.check
    return check


@cache
def _guards_are_sound() -> bool:
    """Try torch's guards before use, as one that missed a change would corrupt a checkpoint."""
    try:
        with torch.inference_mode(False):
            x = torch.zeros(2, 2, dtype=torch.complex64, device="cpu")
            others = x.t(), x[:1], x.conj(), x._neg_view(), x.view(torch.int64), x.to("meta")
            trained = x.detach().requires_grad_(), torch.nn.Parameter(x, requires_grad=False)
            check = _guard([x])
            return check(x.detach()) and not any(map(check, (*others, *trained)))
    except (AttributeError, TypeError, RuntimeError):
        return False


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Return whether a subclass makes its batches in another way than ``DataLoader``."""
    return any(
        name in vars(base)
        for base in type(loader).__mro__[: type(loader).__mro__.index(DataLoader)]
        for name in ("__iter__", "_get_iterator", "_index_sampler")
    )


def plain_twin(loader: DataLoader[Any]) -> DataLoader[Any] | None:
    """Return a DataLoader that iterates as ``super().__iter__()`` does in a subclass, or None."""
    kind, names = type(loader), ("_get_iterator", "_index_sampler")
    if any(getattr(kind, name) is not getattr(DataLoader, name) for name in names):
        return None
    twin: DataLoader[Any] = object.__new__(DataLoader)
    vars(twin).update(vars(loader))
    return twin


def has_running_workers(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and getattr(loader, "_iterator", None) is not None


def remove_proxy_iterator(loader: Any) -> None:
    """Remove a ``ProxyIterator`` that an earlier run left in ``loader``."""
    if isinstance(getattr(loader, "_iterator", None), ProxyIterator):
        loader._iterator = None


class ProxyIterator:
    """Takes the place of a DataLoader's persistent iterator, which ``iter(loader)`` resets."""

    def install_in(self, loader: Any) -> None:
        loader._iterator = self

    def _reset(self, loader: DataLoader[Any]) -> None:
        self.restart()

    def restart(self) -> None:
        raise NotImplementedError


def is_loader_iterator(value: object) -> bool:
    return type(value) in _ITERATORS


def running_iterator(loader: Any) -> Any:
    """Return torch's or torchdata's iterator with a loader's persistent workers, or None."""
    iterator = getattr(loader, "_iterator", None)
    return iterator if isinstance(iterator, LoaderIterator) else None


def set_running_iterator(loader: Any, iterator: Any) -> None:
    loader._iterator = iterator


def spare_queues(iterator: Any) -> None:
    """Keep the cycle collector from closing an iterator's queues before it has ended its workers.

    It would then wait five seconds for each.
    """
    if getattr(iterator, "_index_queues", None) and iterator not in _spared:
        _spared.add(iterator)
        queues = iterator._index_queues, iterator._worker_result_queue, iterator._workers
        weakref.finalize(iterator, len, queues).atexit = False


def is_redirected(iterator: Any) -> bool:
    return "_next_data" in iterator.__dict__


def is_held_by_script(iterator: Callable[[], Any], has_loader: bool) -> bool:
    """Return whether a weakly referenced iterator has any holder but its persistent loader."""
    is_persistent = getattr(iterator(), "_persistent_workers", None)
    expected = 1 + bool(is_persistent and has_loader)
    return is_persistent is not None and sys.getrefcount(iterator()) > expected


class RunningPass(Iterator[Any]):
    """The pass of one of torch's iterators, which it does not keep alive."""

    def __init__(self, iterator: Any) -> None:
        self._iterator: Callable[[], Any] = weakref.ref(iterator)
        spare_queues(iterator)
        self.dataset = iterator._dataset
        self.yielded: int = iterator._num_yielded
        self.ordered: int = getattr(iterator, "_send_idx", self.yielded)
        """The number of batches that have been yielded, or asked of the workers."""

    def __next__(self) -> Any:
        if (iterator := self._iterator()) is None:
            raise StopIteration
        return type(iterator)._next_data(iterator)

    @property
    def has_ended(self) -> bool:
        iterator = self._iterator()
        if not iterator._num_workers:
            fetcher = iterator._dataset_fetcher
            stream = getattr(fetcher, "dataset_iter", None)
            return getattr(fetcher, "ended", False) or getattr(stream, "gi_frame", 0) is None
        return bool(iterator._shutdown or iterator._rcvd_idx >= iterator._send_idx)

    @property
    def has_lost_a_worker(self) -> bool:
        return not all(worker.is_alive() for worker in self._iterator()._workers)

    def is_over(self, loader: Any) -> bool:
        """Return whether this is a pass over ``loader``."""
        if self.dataset is not loader.dataset:
            return False
        return self._iterator()._index_sampler is loader._index_sampler

    def uses(self, part: Any) -> bool:
        """Return whether ``part`` is the pass's dataset or one of its samplers."""
        sampler = self._iterator()._index_sampler
        return any(part is x for x in (self.dataset, sampler, getattr(sampler, "sampler", None)))

    def filter_indices(self, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        """Pass the indices that have not been drawn yet through ``wrap``."""
        iterator = self._iterator()
        iterator._sampler_iter = wrap(iterator._sampler_iter)

    def restart(self, indices: Iterator[Any]) -> None:
        """Begin another pass on the persistent workers, over ``indices``."""
        iterator = self._iterator()
        sampler, iterator._index_sampler = iterator._index_sampler, indices
        try:
            iterator._reset(iterator)  # Of the loader it reads one field, which both have.
        finally:
            iterator._index_sampler = sampler

    def redirect(self, draw: Callable[[], Any]) -> None:
        """Have ``next`` on torch's iterator return what ``draw`` does."""
        self._iterator()._next_data = draw

    def stop_unless_persistent(self) -> None:
        iterator = self._iterator()
        if iterator._num_workers and not iterator._persistent_workers:
            iterator._shutdown_workers()


def fetch_in_worker(kind: type, answer: Callable[[Any, Any, Any, bool], Any]) -> None:
    """Have this worker call ``answer(index, dataset, collate_fn, is_batched)`` for a ``kind``."""
    fetchers: Any = _MapDatasetFetcher
    original = fetchers.fetch

    def fetch(fetcher: Any, index: Any) -> Any:
        if isinstance(index, kind):
            return answer(index, fetcher.dataset, fetcher.collate_fn, fetcher.auto_collation)
        return original(fetcher, index)

    fetchers.fetch = fetch


def show_dataset_to_worker(info: Any, dataset: Any) -> None:
    """Have ``get_worker_info().dataset`` be the user's dataset, and not the wrapper around it."""
    object.__setattr__(info, "dataset", dataset)


def named_modules(root: torch.nn.Module, prefix: str = "") -> list[tuple[str, torch.nn.Module]]:
    """Return what ``Module.named_modules`` does, duplicates included, in a third of the time."""
    if _overrides(root, "named_modules"):
        return list(root.named_modules(prefix=prefix, remove_duplicate=False))
    found: list[tuple[str, torch.nn.Module]] = []
    _visit(prefix, root, found)
    return found


def _visit(path: str, module: Any, found: list[tuple[str, torch.nn.Module]]) -> None:
    """Add a subtree to ``found``. As a closure, it would keep the modules alive in a cycle."""
    found.append((path, module))
    for name, child in module._modules.items():
        if child is not None:
            below = f"{path}.{name}" if path else name
            if _overrides(child, "named_modules"):
                found.extend(child.named_modules(None, below, False))  # By position, as torch does.
            else:
                _visit(below, child, found)


def _overrides(module: torch.nn.Module, method: str) -> bool:
    found = getattr(type(module), method, None)
    return found is not getattr(torch.nn.Module, method) or method in module.__dict__


def named_parameters(root: torch.nn.Module, prefix: str) -> dict[str, torch.nn.Parameter]:
    """Return what ``Module.named_parameters`` does, duplicates included, in a third of the time."""
    if any(_overrides(root, name) for name in _LISTING):
        return dict(root.named_parameters(prefix, remove_duplicate=False))
    return {
        f"{path}.{name}" if path else name: parameter
        for path, module in named_modules(root, prefix)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def resizes_on_load(module: torch.nn.Module) -> bool:
    """Return whether a module has its own loading code, as observers with growing buffers do."""
    loader = type(module)._load_from_state_dict
    return bool(module._load_state_dict_pre_hooks) or not loader.__module__.startswith("torch.nn.")


def only_copies_on_load(root: torch.nn.Module) -> bool:
    """Return whether loading a full state dict only copies it into the module's own tensors."""
    modules = [module for _, module in named_modules(root)]
    kinds: set[Any] = set(map(type, modules))
    # The second differs only over what an old state dict lacks.
    loaders = (torch.nn.Module._load_from_state_dict, _NormBase._load_from_state_dict)
    return all(
        kind._load_from_state_dict in loaders
        and all(getattr(kind, name) is getattr(torch.nn.Module, name) for name in _STATE_METHODS)
        for kind in kinds
    ) and not any(
        each._load_state_dict_pre_hooks
        or each._load_state_dict_post_hooks
        or each._state_dict_hooks
        or "_load_from_state_dict" in vars(each)
        or not vars(each).keys().isdisjoint(_STATE_METHODS)
        for each in modules
    )


def has_unsaved_buffers(module: torch.nn.Module) -> bool:
    return bool(module._non_persistent_buffers_set)


def unsaved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Return a module's own buffers that are not persistent, those that are None included."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def computed_weights(module: torch.nn.Module) -> list[str]:
    """Return the attributes that pruning, weight norm or spectral norm set at each forward pass."""
    sources = (name.rpartition("_") for name in module._parameters)
    return [name for name, _, suffix in sources if suffix in ("orig", "v")]


def outdated_keys(module: torch.nn.Module) -> list[str]:
    """Return patterns for keys that a Transformers model's published files have, and it has not."""
    declared = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) for m in module.modules())
    return [pattern for patterns in declared for pattern in patterns or ()]


version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""How often a tensor has been written in place, other than through ``.data``."""


def chained(scheduler: Any) -> Sequence[Any]:
    """Return the schedulers inside a ``SequentialLR`` or a ``ChainedScheduler``."""
    return getattr(scheduler, "_schedulers", ())


def mark_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it steps before its optimizer ever has."""
    optimizer._opt_called = True


def version(tensor: torch.Tensor) -> int:
    """Return ``version_of(tensor)``, or 0 for an inference tensor, which has no version."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_known_zero(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is all zeros without any memory, as the gradient of ``sgn`` is."""
    return bool(tensor._is_zerotensor())


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values. The public methods refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def quantized(values: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    """Build a quantized tensor from its integers. Quantizing again could round differently."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, axis)


def local_part(tensor: Any) -> torch.Tensor:
    """Return a DTensor's local shard. ``to_local`` goes through autograd, and is far slower."""
    held: torch.Tensor = tensor._local_tensor
    return held


def with_local_part(tensor: Any, held: torch.Tensor) -> torch.Tensor:
    """Return a DTensor that is sharded as ``tensor`` is, around ``held`` on whichever device."""
    made: torch.Tensor = type(tensor)(held.detach(), tensor._spec, requires_grad=False)
    return made


def local_box(
    shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the origin and the shape of this rank's shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    size, origin = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return tuple(map(int, origin)), tuple(map(int, size))
