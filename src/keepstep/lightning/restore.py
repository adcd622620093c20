"""Loads a checkpoint through Lightning's own hooks, after checking that it fits the model."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from keepstep.errors import KeepstepError, MismatchError, UnstorableError
from keepstep.format.config import Changes
from keepstep.format.trees import Form
from keepstep.interop.mismatch import Config, Difference, compare, mismatch
from keepstep.interop.prefixes import align
from keepstep.lightning import checkpoint_dict
from keepstep.lightning.private import Internals
from keepstep.objects.plain import without_objects
from keepstep.rundir.reader import CheckpointReader
from keepstep.torch import private
from keepstep.torch.state import optimizers
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import content_hash
from keepstep.trainers import pruning
from keepstep.trainers.attach import Method, Patches, skipped
from keepstep.trainers.late import state_if_built
from keepstep.trainers.shards import local_parts

_HINT = "To start another training from its weights, load them and give a new directory"


class Restorer:
    """Loads one checkpoint into a trainer, in the stages in which Lightning loads its own.

    What a start hook builds cannot be loaded then, and is loaded after that hook.
    """

    def __init__(self, internals: Internals, stored: CheckpointReader, config: Config) -> None:
        self._config = config
        self._internals = internals
        self._trainer = internals.trainer
        self._stored = stored
        if not internals.is_sharded:
            self._contents = checkpoint_dict.read(stored)
        self._as_loaded: list[str] = []
        self.late: Collection[str] = ()
        """The objects that are known not to fit until the start hooks have run."""
        self._is_partial = self._is_final = False

    def load_modules(self) -> None:
        trainer = self._trainer
        if self._internals.is_sharded:  # Only the objects that are built by now tell which shards.
            self._contents = checkpoint_dict.read(self._stored, like=trainer)
        with self._internals.plain_state_dicts(), Patches() as patches:
            patches.wrap(trainer.strategy, "load_model_state_dict", self._load_model)
            for holder in self._holders():
                patches.wrap(holder, "load_state_dict", partial(self._load_holder, holder))
            for callback in trainer.callbacks:
                patches.wrap(callback, "on_load_checkpoint", self._attempt)
            checkpoint, where = self._contents.checkpoint(), self._stored.where
            self._internals.load_modules(checkpoint, where, self._attempt)
        self._as_loaded = [self._hash_modules()]

    def load_training(self, load: Callable[[], None]) -> None:
        is_late = any(name.startswith("optimizer") for name in self.late)
        self._is_partial |= is_late
        with self._internals.plain_state_dicts(), Patches() as patches:
            loader = skipped if is_late else self._load_optimizers
            patches.wrap(self._trainer.strategy, "load_optimizer_state_dict", loader)
            for each in (config.scheduler for config in self._trainer.lr_scheduler_configs):
                patches.wrap(each, "load_state_dict", partial(self._load_holder, each))
            load()
        self._as_loaded.append(self._hash_optimizers())

    def load_late(self) -> None:
        """Load what the start hooks have built by now."""
        if self._is_partial:
            self._reload()

    def reload_if_changed(self) -> bool:
        """Load everything again if a part is missing, or if a hook has changed what was loaded."""
        self._is_final = True
        if is_due := self._is_partial or self._as_loaded != [
            self._hash_modules(),
            self._hash_optimizers(),
        ]:
            self._reload()
        return is_due

    def _reload(self) -> None:
        self._is_partial = False
        self.load_modules()
        self.load_training(self._internals.load_optimizers)

    def _attempt(self, load: Method, *args: Any) -> None:
        """Call a loading hook. Until the last load, it may fail for lack of what is built late."""
        try:
            load(*args)
        except Exception as error:
            if self._is_final or isinstance(error, KeepstepError):
                raise
            self._is_partial = True

    def _load_holder(self, holder: Any, load: Method, state: Any) -> None:
        """Load a state dict, with the live objects in it that were left out of the checkpoint."""
        with suppress(Exception):  # It may not be built yet.
            whole = holder.state_dict()
            left_out = whole.keys() - without_objects(whole, holder, KINDS).keys()
            state = {**{key: whole[key] for key in left_out}, **state} if left_out else state
        self._attempt(load, state)

    def _holders(self) -> list[Any]:
        trainer = self._trainer
        return [each for each in (trainer.datamodule, *trainer.callbacks) if each is not None]

    def _mismatch(self, found: list[Difference]) -> MismatchError:
        old, new = self._stored.manifest.summary.config, self._config
        return mismatch(self._stored.where, found, [*Changes(old, new).lines, _HINT], old, new)

    def _hash_modules(self) -> str:
        return _hash([self._trainer.lightning_module, *self._holders()])

    def _hash_optimizers(self) -> str:
        trainer = self._trainer
        holders = [config.scheduler for config in trainer.lr_scheduler_configs]
        holders += filter(optimizers.is_standard, trainer.optimizers)
        return _hash(holders)

    def _load_model(self, load: Any, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Check and load the weights, which ``on_load_checkpoint`` may have adapted by now."""
        module, state = self._trainer.lightning_module, checkpoint["state_dict"]
        own, state = module.state_dict(), copy.copy(state)
        for key, _, _ in pruning.pruned_in(module):
            if state.pop(key, None) is not None:  # The mask and the parameter are stored apart.
                state.update((key + suffix, own[key + suffix]) for suffix in pruning.SUFFIXES)
        live = _shapes(own)
        if (keys := align(state, live)) != {key: key for key in state}:
            state = {keys[key]: value for key, value in state.items()}
        saved = _shapes(state)
        if "model" in self.late:
            self._is_partial = True
            fitting = {k: v for k, v in state.items() if k in live and live[k] in (None, saved[k])}
            load({**checkpoint, "state_dict": fitting}, strict=False)
            return
        if type(module).load_state_dict is not torch.nn.Module.load_state_dict:
            saved = live = {}
        for prefix, owner in module.named_modules():
            if private.resizes_on_load(owner):
                for key in [key for key in (*saved, *live) if key.startswith(prefix)]:
                    saved.pop(key, None), live.pop(key, None)
        if not strict:
            saved = {key: form for key, form in saved.items() if key in live}
            live = {key: live[key] for key in saved}
        if found := compare("model", saved, live):
            raise self._mismatch(found)
        load({**checkpoint, "state_dict": state}, strict=strict)

    def _load_optimizers(self, load: Any, checkpoint: Mapping[str, Any]) -> None:
        states, live = checkpoint["optimizer_states"], self._trainer.optimizers
        named = self._contents.optimizers
        if len(states) != len(named):  # A hook has replaced them, so Lightning loads them.
            load(checkpoint)
            return
        found, orders = [], {}
        if len(named) != len(live):
            counts = f"{len(named)} in the checkpoint, {len(live)} here"
            found.append(Difference("optimizers", counts))
        parameters = optimizers.parameters_by_name({"model": self._trainer.lightning_module})
        for index, (optimizer, state) in enumerate(zip(live, named, strict=False)):
            name = checkpoint_dict.optimizer_name(index)
            there, here = self._stored.manifest.objects[name].type, type(optimizer).__name__
            if there != here:
                found.append(Difference(name, f"a {there} in the checkpoint, a {here} here"))
            elif optimizers.is_standard(optimizer) and optimizers.FORMS in state:
                groups = [group["params"] for group in state["param_groups"]]
                forms = state[optimizers.FORMS]
                orders[index], differences = optimizers.match(
                    name, optimizer, groups, forms, parameters, may_grow=True
                )
                found += differences
        if found:
            raise self._mismatch(found)
        if len(orders) < len(live):
            load(checkpoint)
            return
        for index, order in orders.items():
            optimizers.load(live[index], _by_name(states[index], named[index]), order, parameters)


def _hash(holders: Iterable[Any]) -> str:
    """Hash the objects' states. A state that cannot be stored as it is equals no other."""
    try:
        return content_hash([local_parts(state_if_built(each)) for each in holders])
    except UnstorableError:
        return uuid.uuid4().hex


def _shapes(state: Mapping[str, Any]) -> dict[str, Form | None]:
    """Return the shapes without dtypes, as Lightning casts the module only after loading it."""
    return {
        key: ("", tuple(value.shape))
        if isinstance(value, torch.Tensor) and not is_lazy(value)
        else None
        for key, value in state.items()
    }


def _by_name(state: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``state`` as the hooks have left it, but keyed by parameter name like ``named``."""
    names = dict(enumerate(name for group in named["param_groups"] for name in group["params"]))
    return {**state, "state": {names.get(key, key): part for key, part in state["state"].items()}}
