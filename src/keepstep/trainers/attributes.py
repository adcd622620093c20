"""Saving what training changes in the attributes of a trainer's model, callbacks and schedulers."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from keepstep._log import warn
from keepstep.objects.attributes import Attributes, LostAttributes, Saved
from keepstep.objects.capture import SEQUENCES, Origins, items_of
from keepstep.torch import private
from keepstep.torch.state.kinds import unwrapped
from keepstep.torch.state.objects import State, addresses_of
from keepstep.trainers.kinds import TrainerKinds
from keepstep.trainers.late import state_if_built

PlainValues = dict[str, dict[str, Any]]
"""Numbers, strings and small containers of them, by the names of the object and the attribute."""

_SMALL = 256
_CURE = "Unless it is only a cache or a handle, put it in the object's state_dict"
_SAVE_HOOKS = ("state_dict", "on_save_checkpoint")


class _NotingOrigins(Origins):
    """Also lists the ordinary objects that were found in attributes, by path."""

    def __init__(self, kinds: TrainerKinds, elsewhere: Mapping[str, Any]) -> None:
        super().__init__(kinds, elsewhere)
        self.found: dict[str, Any] = {}

    def note(self, value: Any, path: str) -> None:
        super().note(value, path)
        is_data = isinstance(value, (dict, *SEQUENCES, Module)) or self.kinds.is_array(value)
        if not (is_data or self.kinds.is_code(value) or self.name_elsewhere(value)):
            self.found[path] = value


class TrainerAttributes:
    """Watches the attributes of a trainer's objects, from the moment that it is made.

    An attribute that cannot be stored is named in one warning, and never fails a save.
    """

    def __init__(
        self, objects: State, kinds: TrainerKinds, ignored: Mapping[str, Collection[str]]
    ) -> None:
        """``objects`` has the ``model``. ``ignored`` has names of attributes for each object."""
        self._model, self._kinds = unwrapped(objects["model"]), kinds
        modules = {f"model.{name}": module for name, module in self._model.named_modules()}
        kinds.of_model = set(map(id, modules.values()))
        self.roots = watched_in(objects, kinds)
        self._lost = LostAttributes(warn, _CURE)
        self._addresses: set[int] | None = None
        self._origins = {name: _NotingOrigins(kinds, {**modules, **objects}) for name in self.roots}
        self._watched = {
            name: Attributes(
                name,
                root,
                self._origins[name],
                self._is_saved,
                {*ignored.get(name, ()), *_keys_of(root)},
            )
            for name, root in self.roots.items()
        }

    def owners(self) -> Iterator[tuple[str, Any]]:
        """Yield each object that is watched or lies in one that is, by path."""
        for name, root in self.roots.items():
            yield from (
                root.named_modules(prefix=name) if isinstance(root, Module) else [(name, root)]
            )
            yield from ((name + path, each) for path, each in self._origins[name].found.items())

    def in_model(self) -> set[int]:
        """Return the addresses of the tensors that are saved with the model."""
        modules = [module for _, module in private.named_modules(self._model)]
        unsaved = {id(x) for each in modules for x in private.unsaved_buffers(each).values()}
        buffers = (buffer for buffer in self._model.buffers() if id(buffer) not in unsaved)
        return addresses_of([*self._model.parameters(), *buffers])

    def begin(self, saved_elsewhere: set[int]) -> None:
        """Count what has been set so far as the script's own settings, and not as training's.

        Attributes that hold tensors at the addresses ``saved_elsewhere`` are not watched.
        """
        self._addresses = saved_elsewhere | self.in_model()
        for each in self._watched.values():
            each.begin()

    def export(self) -> dict[str, Saved]:
        self._addresses = None
        saved = {name: each.export() for name, each in self._watched.items()}
        return {name: values for name, values in saved.items() if values}

    def restore(self, saved: Mapping[str, Saved]) -> None:
        self.export()  # What cannot be stored, such as a file that a hook has opened, then stays.
        for name, each in self._watched.items():
            each.restore(saved.get(name, {}))

    def warn_of_lost(self, saved_whole: Collection[str]) -> None:
        """Name the attributes that have changed, and are neither saved nor in ``saved_whole``."""
        lost = {
            path: reason
            for name, each in self._watched.items()
            for path, reason in each.lost.items()
            if path not in saved_whole
            if path.rpartition(".")[2] not in self._kinds.handles
            if not _is_saved_by_hook(self.roots[name], path.removeprefix(f"{name}."))
        }
        self._lost.report([lost])

    def _is_saved(self, array: Any) -> bool:
        if not isinstance(array, torch.Tensor):
            return False
        if self._addresses is None:
            self._addresses = self.in_model()
        return bool((addresses_of([array]) - {0}) & self._addresses)


def watched_in(objects: State, kinds: TrainerKinds) -> dict[str, Any]:
    """Return the objects in which the script may have attributes of its own."""
    return {
        name: unwrapped(value)
        for name, value in objects.items()
        if name == "model" or not kinds.is_frameworks(value)
        if not (isinstance(value, Optimizer) and type(value).__module__.startswith("torch."))
    }


def plain_values(objects: State, kinds: TrainerKinds) -> PlainValues:
    """Return a copy of the small, plain attributes that the objects have themselves."""

    def is_plain(value: Any, depth: int) -> bool:
        if kinds.is_atom(value):
            return True
        is_small = depth > 0 and type(value) in (dict, *SEQUENCES) and len(value) <= _SMALL
        keys = value if type(value) is dict and is_small else ()
        members = (member for _, member in items_of(value)) if is_small else ()
        return is_small and all(is_plain(each, depth - 1) for each in (*keys, *members))

    return {
        name: {
            attribute: copy.deepcopy(value)
            for attribute, value in kinds.watched_attributes(root).items()
            if attribute in getattr(root, "__dict__", ()) and is_plain(value, depth=2)
        }
        for name, root in watched_in(objects, kinds).items()
    }


def _keys_of(value: Any) -> set[str]:
    """Return the attributes that a scheduler's or an optimizer's state has under their names."""
    if not (isinstance(value, Optimizer) or isinstance(getattr(value, "optimizer", 0), Optimizer)):
        return set()
    state = state_if_built(value)
    return {key for key in state if isinstance(key, str)} if isinstance(state, dict) else set()


def _is_saved_by_hook(owner: Any, path: str) -> bool:
    """Return whether the code of the object's own saving methods names the attribute."""
    attribute = path.replace("[", ".").partition(".")[0]
    methods = (getattr(type(owner), name, None) for name in _SAVE_HOOKS)
    return any(attribute in getattr(getattr(x, "__code__", 0), "co_names", ()) for x in methods)
