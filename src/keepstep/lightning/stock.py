"""What Lightning's own callbacks need of a resume, beyond their ``state_dict``."""

from __future__ import annotations

from typing import Any

from keepstep._log import warn
from keepstep.lightning.private import Internals
from keepstep.trainers.patching import Patches, skipped


class StockCallbacks:
    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        if self._of_kind("ModelPruning") and internals.trainer.is_global_zero:
            warn(
                "ModelPruning keeps its masks out of checkpoints, or cannot load them: after a "
                "resume, pruned weights can grow back, or the checkpoint does not fit"
            )

    def export(self) -> list[int | None]:
        return [finder.optimal_batch_size for finder in self._of_kind("BatchSizeFinder")]

    def storable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """In older releases of torch, SWALR's state has a function that its constructor sets."""
        for averaging in self._of_kind("StochasticWeightAveraging"):
            state = checkpoint.get("callbacks", {}).get(averaging.state_key, {})
            (state.get("scheduler_state") or {}).pop("anneal_func", None)
            for scheduler in checkpoint.get("lr_schedulers", ()):
                scheduler.pop("anneal_func", None)
        return checkpoint

    def resume(self, patches: Patches, saved: list[int | None]) -> None:
        """The finders have had their turn."""
        for finder in self._of_kind("BatchSizeFinder") + self._of_kind("LearningRateFinder"):
            patches.wrap(finder, "on_fit_start", skipped)
        for finder, size in zip(self._of_kind("BatchSizeFinder"), saved, strict=False):
            self._internals.set_batch_size(finder, size)
        for averaging in self._of_kind("StochasticWeightAveraging"):
            self._internals.ready_to_end(averaging)

    def have_stopped_early(self) -> bool:
        return any(each.stopping_reason.value for each in self._of_kind("EarlyStopping"))

    def _of_kind(self, name: str) -> list[Any]:
        kind = getattr(self._internals.package.callbacks, name)
        return [each for each in self._internals.trainer.callbacks if isinstance(each, kind)]
