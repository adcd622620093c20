"""Every private name of the Trainer that keepstep relies on. ``attach`` raises if one has moved."""

from __future__ import annotations

import sys
from typing import Any

from keepstep.trainers.attach import check_names

_TESTED = "5.27"

HOOKS = {
    "loop": "_inner_training_loop",
    "make_state": "_init_training_state",
    "prepare": "_prepare_for_training",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "epoch": "_run_epoch",
    "load_rng": "_load_rng_state",
    "fetch": "get_batch_samples",
    "after_step": "_maybe_log_save_evaluate",
    "evaluate": "_evaluate",
    "evaluation_loop": "evaluation_loop",
    "finalize": "_finalize_training",
}
"""The Trainer's methods that a training wraps, by role."""

_TOTALS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)
"""The running totals behind the logged and the final loss. They exist once training has begun."""


def check(trainer: Any) -> None:
    name = f"Transformers {sys.modules['transformers'].__version__}"
    check_names(trainer, HOOKS.values(), name, _TESTED)
    owner, method = batch_skipper(trainer)
    check_names(owner, [method], name, _TESTED)


def batch_skipper(trainer: Any) -> tuple[Any, str]:
    """Return the owner and the name of what skips an epoch's first batches.

    In Transformers 5.20 and before, that is a function which the Trainer's module has imported.
    """
    if hasattr(trainer, "get_resumed_dataloader"):
        return trainer, "get_resumed_dataloader"
    return sys.modules["transformers.trainer"], "skip_first_batches"


def totals(trainer: Any) -> dict[str, Any]:
    """Return the running totals. Transformers 5.5 has no first step, and counts from step 0."""
    found = {"_initial_global_step": 0} | vars(trainer)
    return {name: found[name] for name in _TOTALS}
