"""Resuming DistributedDataParallel exactly, and finding the tensors that it keeps replicated.

After its first step, DDP rebuilds its gradient buckets in the order in which the gradients came.
With three ranks or more, an element's position in its bucket decides the order of its sum. No state
dict holds that order, so a resumed wrapper is led through one backward pass of zeros, in the saved
order, before it trains.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from keepstep.format.checksums import digest
from keepstep.format.leaves import Placement
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch.copy.host import bytes_of, plain_mode
from keepstep.torch.distributed import private
from keepstep.torch.stacks.expand import as_the_script_knows
from keepstep.torch.state import optimizers
from keepstep.torch.state.objects import State, addresses_of
from keepstep.torch.state.tensors import is_dense

Buckets = list[list[int]]

_final: WeakKeyDictionary[DistributedDataParallel, Buckets] = WeakKeyDictionary()
"""A cache of ``final_buckets``, as asking a wrapper takes as much memory as its gradients."""
_SAMPLED = 16


class DdpWrappers:
    """Finds, saves and restores the DDP wrappers around any parameter of the state.

    Scripts often put only the inner module into the state, so wrappers are searched for.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._found: dict[str, DistributedDataParallel] = {}
        self._has_looked_late = False

    def equal_parameters(self) -> list[torch.Tensor]:
        """Return the parameters that DDP keeps equal on all ranks."""
        return [
            parameter
            for wrapper in self._found.values()
            if distributed.get_world_size(wrapper.process_group) == distributed.get_world_size()
            if private.averages_each_step(wrapper)
            for parameter in _kept_equal(wrapper)
        ]

    def export(self) -> dict[str, dict[str, Any]]:
        """Return the state of each wrapper. This is a collective on training's own group."""
        if not self._has_looked_late:
            self._has_looked_late = True
            self._look()
        return {
            name: {"syncs": wrapper.require_forward_param_sync, "buckets": final_buckets(wrapper)}
            for name, wrapper in self._found.items()
        }

    def restore(self, saved: Mapping[str, Any], inexact: Callable[[str], None]) -> None:
        """Restore what ``export`` returned. This is a collective too.

        It may be called again, for wrappers that the script makes later.
        """
        if saved.keys() - self._found.keys():
            self._look()
        for name, wrapper in self._found.items():
            if name in saved:
                wrapper.require_forward_param_sync = saved[name]["syncs"]
                restore_buckets(wrapper, saved[name]["buckets"], inexact)

    def _look(self) -> None:
        names = optimizers.first_names(optimizers.parameters_by_name(self._state))
        given = (*self._state.values(), *as_the_script_knows(self._state))
        roots = (each for each in given if isinstance(each, nn.Module))
        found: dict[str, Any] = {}
        # Nothing leads from a module to its wrapper. isinstance would wake lazy proxies.
        # Wrappers in the state take precedence, and gc.freeze() cannot hide them.
        for each in (*gc.get_objects(), *(module for root in roots for module in root.modules())):
            if issubclass(type(each), DistributedDataParallel) and private.is_working(each):
                own = [names[id(p)] for p in each.parameters() if id(p) in names]
                found.update({own[0]: each} if own else {})
        self._found = dict(sorted(found.items()))


def final_buckets(wrapper: DistributedDataParallel) -> Buckets | None:
    """Return the buckets, or None if they may still change or do not matter. A collective."""
    if wrapper not in _final and _order_matters(wrapper) and private.regroup(wrapper):
        _final[wrapper] = _buckets(wrapper)
    return _final.get(wrapper)


def restore_buckets(
    wrapper: DistributedDataParallel, wanted: Buckets | None, inexact: Callable[[str], None]
) -> None:
    """Give a wrapper the buckets that ``final_buckets`` returned in an earlier launch.

    A collective. If the wrapper ends up with other buckets, rank 0 calls ``inexact``.
    """
    if wanted is None or not _order_matters(wrapper):
        return
    if not wrapper.static_graph and not private.regroup(wrapper):
        _replay_backward(wrapper, [index for bucket in wanted for index in bucket])
    if sorted(final_buckets(wrapper) or []) != sorted(wanted) and distributed.get_rank() == 0:
        cause = "static_graph=True" if wrapper.static_graph else "other buckets than before"
        inexact(
            f"with {cause}, DDP adds up the gradients of three or more ranks in another "
            "order, so the last bits can differ"
        )


def _order_matters(wrapper: DistributedDataParallel) -> bool:
    return distributed.get_world_size(wrapper.process_group) > 2


def _tables(wrapper: DistributedDataParallel) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]


def _kept_equal(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the synchronised parameters, except embeddings with ``max_norm``.

    Each rank rescales the few rows that it looks up in those, and a sample would miss that.
    """
    rescaled = {id(table.weight) for table in _tables(wrapper) if table.max_norm is not None}
    return [each for each in private.synchronised(wrapper) if id(each) not in rescaled]


def _buckets(wrapper: DistributedDataParallel) -> Buckets:
    return private.buckets(wrapper, has_sparse=any(table.sparse for table in _tables(wrapper)))


def _replay_backward(wrapper: DistributedDataParallel, order: list[int]) -> None:
    """Run a backward pass of zeros in ``order``, so that DDP rebuilds its buckets in that order."""
    if sorted(order) != sorted(index for bucket in _buckets(wrapper) for index in bucket):
        return
    parameters = list(wrapper.parameters())
    sparse = {id(table.weight) for table in _tables(wrapper) if table.sparse}
    before = [(parameter.grad, parameter.requires_grad) for parameter in parameters]
    private.expect_backward(wrapper)
    with torch.enable_grad():
        for index in order:
            # A GAN's step may end with its discriminator switched off.
            parameter = parameters[index].requires_grad_()
            parameter.grad, zeros = None, torch.zeros_like(parameter)
            parameter.backward(zeros.to_sparse(1) if id(parameter) in sparse else zeros)
    private.regroup(wrapper)
    for parameter, (gradient, is_trained) in zip(parameters, before, strict=True):
        parameter.requires_grad_(is_trained).grad = gradient


def with_replicas(
    encoded: EncodedState, state: State, equal: Iterable[torch.Tensor], rank: int, size: int
) -> EncodedState:
    """Mark the ``equal`` parameters and their optimizer state as replicated, for one rank to copy.

    A script can still make them differ, as local SGD does. A sample of each tensor shows that, and
    then all are compared in full.
    """
    parameters = list(filter(is_dense, equal))
    following = [
        value
        for optimizer in filter(optimizers.is_standard, state.values())
        for parameter in parameters
        for value in optimizer.state.get(parameter, {}).values()
        if is_dense(value) and value.shape == parameter.shape
    ]
    known = {(each.data_ptr(), each.shape) for each in (*parameters, *following) if each.numel()}
    # An empty shard has address 0, as every empty tensor does, and only some ranks have one.
    weights = addresses_of(list(optimizers.parameters_by_name(state).values())) - {0}
    samples: dict[Any, list[torch.Tensor]] = defaultdict(list)
    with plain_mode():
        for leaf in encoded.leaves.by_name.values():
            if leaf.placement is not None or not isinstance(source := leaf.source, torch.Tensor):
                continue
            leaf.is_weight = source.data_ptr() in weights
            if (source.data_ptr(), source.shape) in known:
                leaf.placement = Placement(leaf.spec.shape, (0,) * source.dim(), "", rank, size)
                count = min(_SAMPLED, source.numel())
                sample = source.as_strided((count,), (source.numel() // count,))
                samples[source.device, source.dtype].append(sample)
        hashes = [digest(bytes_of(torch.cat(alike))) for alike in samples.values()]
    return replace(encoded, sample="".join(hashes))
