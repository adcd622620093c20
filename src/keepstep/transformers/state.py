"""Reads and restores a Trainer's state.

That is its model, optimizer and other objects; its records, which are the ``TrainerState``, the
callbacks' attributes and the running totals; and the metrics in its log.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from keepstep.objects.kinds import is_stateful
from keepstep.torch import dtensor
from keepstep.torch.stacks import deepspeed
from keepstep.torch.stacks.expand import expand
from keepstep.torch.stacks.private import zero
from keepstep.torch.stacks.wrappers import bare
from keepstep.torch.state import optimizers
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import content_hash
from keepstep.trainers.attach import by_class
from keepstep.transformers import private

_SAMPLED = 64
_RESTORED = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
"""The fields of ``TrainerState`` to restore. The rest follow from arguments, which may change."""


def plain_model(trainer: Any) -> Any:
    dtensor.reshard([trainer.model])  # After evaluation, FSDP2 leaves whole parameters in it.
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def state_of(trainer: Any) -> dict[str, Any]:
    """Return the objects that a checkpoint holds, as a ``Run`` would be given them."""
    model, optimizer = plain_model(trainer), bare(trainer.optimizer)
    state = {
        "model": _without_base(model, optimizer) if has_adapters(model) else model,
        "optimizer": optimizer,
        "scheduler": bare(trainer.lr_scheduler),
        "scaler": getattr(trainer.accelerator, "scaler", None),
    }
    state |= {name: x for name, x in _of_engine(trainer).items() if state.get(name) is None}
    for index, callback in enumerate(filter(is_stateful, trainer.callback_handler.callbacks)):
        state[f"callback_{index}"] = callback
    return {name: value for name, value in state.items() if is_stateful(value)}


def objects_of(trainer: Any) -> dict[str, Any]:
    """Return the objects in whose attributes the script may keep state."""
    found = {
        "model": (model := plain_model(trainer)),
        "config": getattr(model, "config", None),
        "generation config": getattr(model, "generation_config", None),
        "optimizer": bare(trainer.optimizer),
        "scheduler": bare(trainer.lr_scheduler),
        "trainer": trainer,
        "loss": trainer.compute_loss_func,
        **by_class("callback", trainer.callback_handler.callbacks),
    }
    return {name: x for name, x in found.items() if x is not None and not KINDS.is_code(x)}


def _of_engine(trainer: Any) -> dict[str, Any]:
    """Return what DeepSpeed's engine holds, if there is one. Raise if it cannot be resumed."""
    if not deepspeed.is_engine(engine := trainer.model_wrapped):
        return {}
    deepspeed.check(engine, "the Trainer's model")
    return expand({"model": engine})


def regularisation(model: Any) -> dict[str, Any]:
    """Return the model's settings that a sweep may vary without changing any shape."""
    configs = {"model": getattr(model, "config", None), **getattr(model, "peft_config", {})}
    return {
        f"{owner}.{name}": value
        for owner, config in configs.items()
        for name, value in getattr(config, "__dict__", {}).items()
        if ("drop" in name or name == "lora_alpha") and isinstance(value, int | float)
    }


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def changes_embeddings(model: Any) -> bool:
    """Whether a base model's embeddings differ from its files, by training or by resizing."""
    if any(parameter.requires_grad for parameter in _embeddings(model)):
        return True
    config = getattr(model, "config", None)
    size = getattr(config, "vocab_size", None)
    return _vocabulary_of(getattr(config, "name_or_path", "")) not in (None, size)


def sample_of_base(trainer: Any) -> str | None:
    """Hash a sample of a frozen base model, to tell it from another without reading all of it."""
    model = plain_model(trainer)
    if not has_adapters(model):
        return None
    saved = set(map(id, state_of(trainer)["model"].parameters()))
    frozen = (p for p in model.parameters() if id(p) not in saved and not (is_lazy(p) or p.is_meta))
    held = (
        zero.part_of(p).held if zero.is_partitioned(p) else dtensor.local(p.data) for p in frozen
    )
    plain = (tensor for tensor in held if type(tensor) is torch.Tensor)
    return content_hash([tensor.reshape(-1)[:_SAMPLED].cpu() for tensor in plain])


def _without_base(model: Any, optimizer: Any) -> torch.nn.Module:
    """Return a module that shares, under the same names, all of ``model`` that training can change.

    The base model is loaded from its own files at each launch, and may be many times larger.
    """
    trained = set(map(id, optimizers.parameters_of(optimizer)))
    trained.update(map(id, _embeddings(model)) if changes_embeddings(model) else ())
    buffers = set(map(id, model.buffers()))
    part = torch.nn.Module()
    for key, tensor in model.state_dict(keep_vars=True).items():
        *path, name = key.split(".")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        of_adapter = not model.peft_config.keys().isdisjoint((*path, name))
        changes = is_parameter and (tensor.requires_grad or id(tensor) in trained or of_adapter)
        if not changes and id(tensor) not in buffers:
            continue
        owner = part
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        if is_parameter:
            owner.register_parameter(name, tensor)
        else:
            owner.register_buffer(name, tensor)
    return part


def _embeddings(model: Any) -> list[torch.Tensor]:
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):  # Not every model has them.
            layer = getattr(model, getter)()
            found.append(getattr(layer, "original_module", layer).weight)
    return found


@functools.cache
def _vocabulary_of(name: str) -> int | None:
    """Return the vocabulary size in the files that the model was loaded from, which are local."""
    from transformers import PretrainedConfig

    with suppress(OSError, ValueError):
        if name:
            settings = PretrainedConfig.get_config_dict(name, local_files_only=True)[0]
            return settings.get("vocab_size")
    return None


def export_records(trainer: Any) -> dict[str, Any]:
    state = {name: getattr(trainer.state, name) for name in _RESTORED}
    # As text: a long log would otherwise swell the manifest, and slow each save.
    history = json.dumps(state.pop("log_history"), default=_as_json).encode()
    return {
        "state": state,
        "log_history": history,
        "callbacks": {key: each.state().get("attributes", {}) for key, each in callbacks(trainer)},
        "totals": private.totals(trainer),
    }


def restore_state(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer.state).update(saved["state"], log_history=json.loads(saved["log_history"]))
    if not os.path.isdir(trainer.state.best_model_checkpoint or ""):
        trainer.state.best_model_checkpoint = None


def restore_records(trainer: Any, saved: dict[str, Any]) -> None:
    restore_state(trainer, saved)
    for key, callback in callbacks(trainer):
        for name, value in saved["callbacks"].get(key, {}).items():
            setattr(callback, name, value)
    for name, value in saved["totals"].items():
        on_device = value.to(trainer.args.device) if isinstance(value, torch.Tensor) else value
        setattr(trainer, name, on_device)


def callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    from transformers.trainer_callback import ExportableState

    names: list[str] = []
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            names.append(name := type(callback).__name__)
            yield f"{name} {names.count(name)}", callback


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Logs:
    """Reads new metrics from the Trainer's log, for ``Best`` rules.

    It is created just before the first step, as earlier entries belong to no checkpoint.
    """

    def __init__(self, trainer: Any) -> None:
        self.awaits_evaluation = trainer.args.eval_strategy != "no"
        self.awaits_loss = trainer.args.logging_strategy != "no"
        self._state = trainer.state
        self._read = len(trainer.state.log_history)

    @property
    def complete(self) -> bool:
        """Whether each expected kind of entry, loss and evaluation, has been logged once."""
        return not (self.awaits_evaluation or self.awaits_loss)

    @property
    def has_new_entries(self) -> bool:
        return len(self._state.log_history) > self._read

    def read_new(self) -> dict[str, Any]:
        """Return the metrics that were logged for the current step since the last call."""
        history, step = self._state.log_history, self._state.global_step
        entries, self._read = history[self._read :], len(history)
        current = (entry for entry in entries if entry.get("step") == step)
        return {k: v for entry in current for k, v in entry.items() if k not in ("step", "epoch")}
