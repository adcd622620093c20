"""The Trainer's bookkeeping: its state, its callbacks' attributes and its running totals."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from keepstep.transformers import private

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
"""The rest of a TrainerState follows from the arguments, which may rightly have changed."""


def export(trainer: Any) -> dict[str, Any]:
    state = {name: getattr(trainer.state, name) for name in _RESTORED}
    # As text: a long log would otherwise swell the manifest, and slow each save.
    history = json.dumps(state.pop("log_history"), default=_as_json).encode()
    return {
        "state": state,
        "log_history": history,
        "callbacks": {key: each.state().get("attributes", {}) for key, each in callbacks(trainer)},
        "totals": {name: getattr(trainer, name) for name in private.TOTALS},
    }


def restore_state(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer.state).update(saved["state"], log_history=json.loads(saved["log_history"]))
    if not os.path.isdir(trainer.state.best_model_checkpoint or ""):
        trainer.state.best_model_checkpoint = None


def restore(trainer: Any, saved: dict[str, Any]) -> None:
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
