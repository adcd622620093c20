"""Finding the random number generators and samplers inside a loader."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from keepstep.loop.script import bytecode, live
from keepstep.objects.kinds import is_stateful
from keepstep.torch.rng import is_generator

_DEPTH = 6
_MEMBERS = 32
"""A longer container is data, not structure."""
_VISITS = 4096
_OPAQUE = (str, bytes, int, float, type, ModuleType, torch.Tensor, np.ndarray, type(None))
attributes = live.own_attributes


def find_generators(roots: Mapping[str, Any], known: Collection[Any] = ()) -> dict[str, Any]:
    """Return the random number generators under ``roots`` by path, but for global and ``known``."""
    seen = {id(torch.default_generator), *map(id, known)}
    found = {}
    queue = deque((path, value, 0) for path, value in roots.items())
    for _ in range(_VISITS):
        if not queue:
            break
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_generator(value):
            found[path] = value
        elif depth < _DEPTH:
            queue.extend(
                (f"{path}.{name}", member, depth + 1)
                for name, member in _members(value)
                if not isinstance(member, _OPAQUE)
            )
    return found


def parts_of(loader: Any) -> dict[str, Any]:
    """Return the objects that decide what a loader yields, by name."""
    if not isinstance(loader, DataLoader):
        return {"loader": loader}
    names = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
    return {name: part for name in names if (part := getattr(loader, name, None)) is not None}


def restores_itself(value: Any) -> bool:
    """Return whether ``value`` has a ``state_dict`` that reliably leads back to the same items.

    A stream of the ``datasets`` library does not: its state leaves out the shuffle buffer, and once
    loaded is applied again to each later pass. ``streams.Stream`` stands in for it.
    """
    modules = {kind.__module__ for kind in type(value).__mro__}
    return is_stateful(value) and "datasets.iterable_dataset" not in modules


def is_loader(value: Any) -> bool:
    """Return whether ``value`` is a DataLoader, and does not merely pass for one."""
    return issubclass(type(value), DataLoader)


def is_one_shot(value: Any) -> bool:
    """Return whether ``value`` is an iterator, and none whose ``__iter__`` begins a new pass."""
    if not issubclass(type(value), Iterator):  # isinstance raises for a dead proxy.
        return False
    kind = type(value)
    method = inspect.unwrap(kind.__iter__)  # That of a held loader is wrapped.
    if not inspect.isfunction(method) or inspect.isgeneratorfunction(method):
        return True
    uses = (x for x in bytecode.accesses(method.__code__) if x.name.startswith("self."))
    return not any(
        each.how == bytecode.STORE or inspect.isfunction(getattr(kind, name, None))
        for each in uses
        if (name := each.name.removeprefix("self.")) != "__next__"
    )


def is_progress_bar(value: Any) -> bool:
    return str(type(value).__module__).startswith("tqdm")


def inner_loaders(value: Any) -> dict[str, Any]:
    """Return the DataLoaders that an iterable wraps, by path."""
    return {} if is_loader(value) or not attributes(value) else dict(_loaders_in(value, "", 3))


def _loaders_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, member in _members(value):
        kind = type(member)
        if is_loader(member):
            yield f"{path}.{name}", member
        elif depth > 1 and hasattr(kind, "__iter__") and not issubclass(kind, _OPAQUE):
            yield from _loaders_in(member, f"{path}.{name}", depth - 1)


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        if len(value) <= _MEMBERS:
            yield from ((key, item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, list | tuple):
        if len(value) <= _MEMBERS:
            yield from enumerate(value)
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif is_loader(value):
        yield from parts_of(value).items()
    elif not isinstance(value, FunctionType):
        yield from islice(attributes(value).items(), 8 * _MEMBERS)
