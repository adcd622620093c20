"""The gradients of an accumulation that an epoch's end has cut short.

The Trainer adds them to its next update. A callback that stops the epoch leaves some, and in
Transformers 5.5 so does a stream that runs out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keepstep.torch.stacks import held_gradients, layouts
from keepstep.torch.state.gradients import Gradients, restore_gradients
from keepstep.trainers.session import Session
from keepstep.transformers.state import state_of


def export(trainer: Any) -> dict[str, Any]:
    """Return this rank's gradients, or nothing if the last batch was followed by an update."""
    if trainer.accelerator.sync_gradients:
        return {}
    state = state_of(trainer)
    # The gradients of DeepSpeed's master weights are only buffers.
    plain = {name: x for name, x in state.items() if layouts.engine_of(x) is None}
    return {"own": Gradients(plain).export(0), "held": held_gradients.export(state)}


def restore(trainer: Any, saved: Mapping[str, Any], session: Session) -> None:
    if saved and session.is_resharded:
        session.warn_inexact("the gradients that were still being accumulated are dropped")
    elif saved:
        restore_gradients(state := state_of(trainer), saved["own"])
        held_gradients.restore(state, saved["held"])
