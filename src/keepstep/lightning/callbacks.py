"""Saves and restores what Lightning's built-in callbacks need beyond their ``state_dict``."""

from __future__ import annotations

from typing import Any

import torch

from keepstep.lightning.private import Internals, has_stopped_early
from keepstep.objects.plain import without_objects
from keepstep.torch.state.kinds import KINDS
from keepstep.trainers.attach import Patches, skipped


class BuiltinCallbacks:
    """Special cases for Lightning's finders, weight averaging, early stopping and pruning."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._of_kind = internals.callbacks

    def finders(self) -> list[Any]:
        return self._of_kind("BatchSizeFinder") + self._of_kind("LearningRateFinder")

    def export(self) -> list[int | None]:
        return [finder.optimal_batch_size for finder in self._of_kind("BatchSizeFinder")]

    def export_lottery(self) -> list[torch.Tensor | None]:
        """Return the weights that ModelPruning resets to. A reset may leave the two sharing one."""
        pairs = self._internals.lottery_tickets()
        return [None if a.data_ptr() == b.data_ptr() else a.detach() for a, b in pairs]

    def restore_lottery(self, saved: list[torch.Tensor | None]) -> None:
        for (original, live), value in zip(self._internals.lottery_tickets(), saved, strict=False):
            if value is None or value.shape == original.shape:
                original.data = live.data if value is None else value.to(original.device)

    def storable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Drop the functions and objects that state dicts hold. They stay in place on a resume."""
        trainer = self._internals.trainer
        callbacks, schedulers = checkpoint.get("callbacks", {}), checkpoint.get("lr_schedulers", [])
        places = [(callbacks, each.state_key, each) for each in trainer.callbacks]
        places += [(checkpoint, type(trainer.datamodule).__qualname__, trainer.datamodule)]
        for states, key, holder in places:
            if key in states:
                states[key] = without_objects(states[key], holder, KINDS)
        for index, config in enumerate(trainer.lr_scheduler_configs[: len(schedulers)]):
            schedulers[index] = without_objects(schedulers[index], config.scheduler, KINDS)
        for averaging in self._of_kind("StochasticWeightAveraging"):  # In older torch.
            state = callbacks.get(averaging.state_key, {})
            (state.get("scheduler_state") or {}).pop("anneal_func", None)
        return checkpoint

    def resume(self, patches: Patches, saved: list[int | None]) -> None:
        """Skip the finders, which ran in the first launch, and restore the batch size."""
        for finder in self.finders():
            patches.wrap(finder, "on_fit_start", skipped)
        for finder, size in zip(self._of_kind("BatchSizeFinder"), saved, strict=False):
            self._internals.set_batch_size(finder, size)
        for averaging in self._of_kind("StochasticWeightAveraging"):
            self._internals.prepare_swa_end(averaging)

    def have_stopped_early(self) -> bool:
        return any(map(has_stopped_early, self._of_kind("EarlyStopping")))
