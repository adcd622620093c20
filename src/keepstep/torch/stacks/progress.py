"""The state that a library keeps beside the module, the optimizer and the scheduler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from keepstep.torch.stacks.private import launchers


class Progress(ABC):
    """Stands in a state for the library's ``owner``, and saves its counters."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class AcceleratorProgress(Progress):
    """An Accelerator's place in the accumulation of gradients."""

    def state_dict(self) -> dict[str, Any]:
        optimizers = launchers.prepared_by(self.owner)["optimizer"]
        return {
            "step": self.owner.step,
            "gradient_accumulation_steps": self.owner.gradient_accumulation_steps,
            "sync_gradients": self.owner.sync_gradients,
            "skipped": [number for number, x in enumerate(optimizers) if x.step_was_skipped],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.owner.step, self.owner.sync_gradients = state["step"], state["sync_gradients"]
        window = state["gradient_accumulation_steps"]
        if window != self.owner.gradient_accumulation_steps:
            self.owner.gradient_accumulation_steps = window
            if state["sync_gradients"] and state["step"] % window:  # A full window is to follow.
                self.owner.step = 0
        for number, optimizer in enumerate(launchers.prepared_by(self.owner)["optimizer"]):
            launchers.set_skipped(optimizer, number in state["skipped"])
