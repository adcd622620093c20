"""Choosing which of the objects in ``state``, and in the script's variables, are loaders."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import Dataset

from keepstep.errors import ArgumentTypeError
from keepstep.objects.capture import Origins, walk
from keepstep.objects.kinds import is_stateful
from keepstep.objects.plain import separate_parts
from keepstep.torch import private
from keepstep.torch.data.held import script
from keepstep.torch.data.parts import is_torch_part
from keepstep.torch.data.search import inner_loaders, is_loader, is_one_shot, is_progress_bar
from keepstep.torch.data.wrappers import wrapper_class
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import check_names, kind_of


def split_state(state: object, argument: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return ``state`` without the loaders that have no ``state_dict``, and those by their path.

    A plain object that only contains loaders stays, and its loaders are held too.
    """
    objects, loaders = {}, {}
    for name, value in check_names(state, argument).items():
        path = f"{argument}[{name!r}]"
        if private.is_loader_iterator(value):
            raise ArgumentTypeError(
                f"{path} is an iterator of a DataLoader. Give the DataLoader itself: its "
                "iterators then continue from their place"
            )
        if _can_hold(value) and (is_torch_part(value) or not any(separate_parts(value, KINDS))):
            loaders[path] = value
            continue
        objects[name] = value
        inside = walk(Origins(KINDS, {}), value, path) if kind_of(value) == "value" else ()
        loaders.update((at, each) for at, each in inside if _can_hold(each))
    return objects, loaders


def is_wrapper(value: Any) -> bool:
    """Return whether ``value`` is an iterable that gets its batches from DataLoaders in it."""
    kind = type(value)
    if not inspect.isfunction(getattr(kind, "__iter__", None)) or is_one_shot(value):
        return False
    if issubclass(kind, Mapping | Dataset | torch.nn.Module) or not hasattr(kind, "__weakref__"):
        return False
    return bool(inner_loaders(value)) and not is_stateful(value)


def wrappers_around(loaders: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables that wrap one of ``loaders`` and may read ahead in it."""
    held = set(map(id, loaders.values()))
    return {
        name: value
        for name, value in variables.items()
        if id(value) not in held and _can_hold(value)
        if any(id(inner) in held for inner in inner_loaders(value).values())
        if not script.only_passes_on(inspect.unwrap(type(value).__iter__).__code__)
    }


def may_be_data(value: Any) -> bool:
    """Return whether a variable may be a loader, a dataset or a sampler."""
    kind = type(value)
    if is_torch_part(value) or _can_hold(value):
        return True
    if issubclass(kind, Mapping | torch.nn.Module | type) or is_one_shot(value):
        return False
    return script.is_scripts(kind) and (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"))


def _can_hold(value: Any) -> bool:
    if wrapper_class(value) is not None:
        return True
    if is_loader(value):
        return not is_stateful(value)
    return is_wrapper(value) and not is_progress_bar(value)
