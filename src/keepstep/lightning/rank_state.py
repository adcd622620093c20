"""Saves and restores the state of one rank that Lightning's own checkpoint leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchmetrics import Metric, MetricCollection

from keepstep.lightning.private import Internals, metric_state
from keepstep.torch import dtensor
from keepstep.torch.state.gradients import Gradients, restore_gradients
from keepstep.torch.state.small_state import TrainFlags
from keepstep.trainers import ddp
from keepstep.trainers.outside import OutsideWeights
from keepstep.trainers.session import Session


def state_of(trainer: Any) -> dict[str, Any]:
    """Return the module, optimizers and schedulers, as a ``Run`` would be given them."""
    dtensor.reshard([trainer.lightning_module])  # After validation, FSDP2 leaves it unsharded.
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        "model": trainer.lightning_module,
        **{f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)},
        **{f"scheduler {n}": each for n, each in enumerate(schedulers)},
    }


class RankState:
    """One rank's train flags, pending gradients, logged values, metrics and DDP state."""

    def __init__(self, internals: Internals, outside: OutsideWeights) -> None:
        self._outside = outside
        self._internals = internals
        self._trainer = internals.trainer
        self._module = internals.trainer.lightning_module
        self._train_flags = TrainFlags({"model": self._module})

    def watch(self, closing: ExitStack, steps_done: Callable[[], int]) -> None:
        self._gradients = gradients = Gradients(state_of(self._trainer))

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
            gradients.applied(optimizer, steps_done())

        closing.callback(register_optimizer_step_post_hook(stepped).remove)
        closing.enter_context(gradients.watching(steps_done))

    def begin_steps(self) -> None:
        """Forget that Lightning has cleared the gradients, as it does only before the loop."""
        self._gradients.begin_loop()

    def export(self, steps_done: int, accumulating: bool, is_gathered: bool) -> dict[str, Any]:
        return {
            "switches": self._train_flags.export(),
            # Gradients that were used more than a step ago count as still to be applied.
            "gradients": self._gradients.export(steps_done + 2 * accumulating),
            "carried": self._gradients.carried(),
            "logs": self._internals.export_logs(),
            "metrics": {name: metric_state(metric) for name, metric in self._metrics()},
            "replica": ddp.export(self._module, self._trainer.model, is_gathered),
        }

    def restore(self, session: Session) -> None:
        saved, device = session.saved["rank"], self._trainer.strategy.root_device
        # Copied, as metrics that shared their totals would each add to them at the first update.
        saved = apply_to_collection(saved, torch.Tensor, lambda x: x.to(device, copy=True))
        self._train_flags.restore(saved["switches"])
        for each in saved["gradients"].values() if session.is_resharded else ():
            if each["pending"]:
                session.warn_inexact("the gradients that were still being accumulated are dropped")
            each["pending"] = {}
        restore_gradients(state_of(self._trainer), saved["gradients"])
        self._gradients.expect(saved.get("carried", {}))
        self._internals.restore_logs(saved["logs"])
        for name, metric in self._metrics():
            for key, value in saved["metrics"].get(name, {}).items():
                setattr(metric, key, value)
        ddp.restore(self._module, self._trainer.model, saved["replica"], session)

    def _metrics(self) -> Iterator[tuple[str, Metric]]:
        roots = {"": self._module, **self._outside.modules}.items()
        for name, module in (each for at, root in roots for each in root.named_modules(prefix=at)):
            if isinstance(module, MetricCollection):
                module.values(copy_state=False)  # Members that share totals are brought up to date.
            elif isinstance(module, Metric):
                yield name, module
