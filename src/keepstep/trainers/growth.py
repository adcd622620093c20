"""Saving the submodules, parameters and buffers that a model gains after the start hooks.

A model that is built anew lacks them. A checkpoint describes each, and a resume makes it from that
description, without calling its class. The model's state dict then gives it its values.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch.nn import Module, Parameter, ParameterDict, ParameterList

from keepstep.errors import UnstorableError
from keepstep.objects.attributes import MAX_VALUES
from keepstep.objects.capture import Origins, capture
from keepstep.objects.revive import revive
from keepstep.torch.state.objects import State
from keepstep.torch.state.tensors import is_dense
from keepstep.trainers.kinds import TrainerKinds

_REGISTERS = ("_modules", "_parameters", "_buffers", "_size", "_keys")
"""Where a module, a ParameterList and a ParameterDict list their parts."""


class Growth:
    """Tells how a model differs from what the start hooks have left, and makes it so again."""

    def __init__(self, model: Module, objects: State, kinds: TrainerKinds) -> None:
        self._model, self._kinds = model, kinds
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._classes = [type(each) for each in self.modules.values()]
        self.keys = set(model.state_dict())
        """The keys of the state dict that a resume builds by itself."""
        self._known = {**_functions(), **objects}
        self._known |= {f"model.{path}": each for path, each in self.modules.items()}
        self._known |= {f"model.{key}": x for key, x in _tensors_of(model, "") if key in self.keys}
        self._restored: dict[str, Any] = {}
        self._undo: list[tuple[Module, str, dict[str, Any]]] = []

    def paths(self) -> list[str]:
        """Return the paths of the model's present parts that a resume would not build."""
        return list(self._parts(set(self._model.state_dict())))

    def export(self, keys: Collection[str]) -> dict[str, Any]:
        """Describe the new parts, given the state dict's ``keys``. Raise if that is not enough."""
        parts = self._parts(keys)
        if not parts:
            return {}
        inside = tuple(f"{path}." for path in parts)
        lost = [key for key in self.keys.difference(keys) if not key.startswith(inside)]
        if lost or self._classes != [type(each) for each in self.modules.values()]:
            raise UnstorableError("a layer's own parameters were replaced, as parametrizations do")
        known, tensors = dict(self._known), {}
        seen = set(map(id, known.values()))
        for key, tensor in (each for at, x in parts.items() for each in _tensors_of(x, at)):
            if key in keys and id(tensor) not in seen:
                if not is_dense(tensor):
                    raise UnstorableError(f"{key} is not an ordinary tensor")
                seen.add(id(tensor))
                known[f"new {key}"] = tensor
                trained = tensor.requires_grad if isinstance(tensor, Parameter) else None
                tensors[key] = {"shape": tensor.shape, "dtype": tensor.dtype, "trained": trained}
        described = capture(Origins(self._kinds, known), parts, "model", MAX_VALUES)
        return {"tensors": tensors, "parts": described}

    def restore(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Add the parts that the model lacks. One that a hook has built stays, and is updated."""
        if not saved:
            return
        new = {f"new {key}": _blank(device, **form) for key, form in saved["tensors"].items()}
        origins = Origins(self._kinds, self._known | new)
        for path, part in revive(origins, None, saved["parts"], "model").items():
            live = self._part_at(path)
            if _outline(live) != _outline(part):
                self._put(path, live := part)
            elif isinstance(part, Module):
                for old, own in zip(live.modules(), part.modules(), strict=True):
                    old.training = own.training
                    for name, value in self._kinds.watched_attributes(own).items():
                        self._kinds.set_attribute(old, name, value)
            self._restored[path] = live

    def rewind(self, paths: Collection[str]) -> None:
        """Keep only the restored parts at ``paths``: a hook that runs again adds the others."""
        while self._undo:
            owner, name, before = self._undo.pop()
            vars(owner).pop(name, None)
            vars(owner).update(before)
        self._restored = {path: x for path, x in self._restored.items() if path in paths}
        for path, part in self._restored.items():
            if self._part_at(path) is not part:
                self._put(path, part)

    def _parts(self, keys: Collection[str]) -> dict[str, Any]:
        """Return the outermost parts that are new, with None for a submodule that is gone."""
        now = dict(self._model.named_modules(remove_duplicate=False))
        other = [path for path in now | self.modules if now.get(path) is not self.modules.get(path)]
        paths = dict.fromkeys([*other, *(key for key in keys if key not in self.keys)])
        paths.update(dict.fromkeys(self._restored))
        outermost = (x for x in paths if not any(owner in paths for owner in _owners(x)))
        return {path: self._part_at(path) for path in outermost}

    def _part_at(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        part = getattr(self._model.get_submodule(owner), name, None)
        return part if isinstance(part, Module | torch.Tensor) else None

    def _put(self, path: str, part: Any) -> None:
        at, _, name = path.rpartition(".")
        owner = self._model.get_submodule(at)
        before = {key: copy.copy(vars(owner)[key]) for key in _REGISTERS if key in vars(owner)}
        self._undo.append(
            (owner, name, before | {k: v for k, v in vars(owner).items() if k == name})
        )
        vars(owner).pop(name, None)
        if part is None:
            delattr(owner, name)
        elif isinstance(owner, ParameterList):
            owner.append(part)
        elif isinstance(owner, ParameterDict):
            owner[name] = part
        elif isinstance(part, Module | Parameter):
            setattr(owner, name, part)
        else:
            owner.register_buffer(name, part)


@cache
def _functions() -> dict[str, Any]:
    """Return the activation functions and the like that a layer may hold, by name."""
    functional = {f"torch.nn.functional.{n}": x for n, x in vars(torch.nn.functional).items()}
    found = functional | {f"torch.{n}": getattr(torch, n) for n in ("relu", "sigmoid", "tanh")}
    return {name: x for name, x in found.items() if callable(x) and "._" not in name}


def _owners(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _tensors_of(part: Any, path: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(part, Module):
        return [*part.named_parameters(path), *part.named_buffers(path)]
    return [] if part is None else [(path, part)]


def _outline(part: Any) -> Any:
    classes = [type(x) for x in part.modules()] if isinstance(part, Module) else type(part)
    return classes, [(key, tensor.shape) for key, tensor in _tensors_of(part, "")]


def _blank(
    device: torch.device, shape: torch.Size, dtype: torch.dtype, trained: bool | None
) -> torch.Tensor:
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    return tensor if trained is None else Parameter(tensor, trained)
