"""Every private name of Lightning that keepstep relies on. ``attach`` raises if one has moved."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from types import ModuleType
from typing import Any

from keepstep.torch.data.loader_hooks import swapped
from keepstep.trainers.attach import Method, Patches, check_names

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TESTED = "2.6"

HOOKS = {
    "join_ranks": "strategy.setup_environment",
    "load_modules": "_checkpoint_connector._restore_modules_and_callbacks",
    "set_up": "strategy.setup",
    "load_training": "_checkpoint_connector.restore_training_state",
    "signals": "_signal_connector.register_signal_handlers",
    "stage": "_run_stage",
    "sanity_check": "_run_sanity_check",
    "run": "fit_loop.run",
    "make_train": "fit_loop.setup_data",
    "make_validation": "fit_loop.epoch_loop.val_loop.setup_data",
    "train_made": "fit_loop._load_combined_loader_states",
    "train_start": "fit_loop.on_run_start",
    "epoch_start": "fit_loop.on_advance_start",
    "epoch_end": "fit_loop.on_advance_end",
    "reset_epoch": "fit_loop.epoch_loop.reset",
    "batch_end": "fit_loop.epoch_loop.on_advance_end",
    "reset_validation": "fit_loop.epoch_loop.val_loop.reset",
    "validate": "fit_loop.epoch_loop.val_loop.run",
}
"""The trainer's methods that a fit wraps, by role."""

_LOGGER_STATE = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_current_fx",
    "_first_loop_iter",
)
_NAMES = (
    *HOOKS.values(),
    *(f"_logger_connector.{name}" for name in _LOGGER_STATE),
    "_run",
    "_accelerator_connector.cluster_environment",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._ckpt_path",
    "_checkpoint_connector.dump_checkpoint",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_loop._restarting",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._num_ready_batches_reached",
)
_STATE_DICT_METHODS = (
    *("lightning_module_state_dict", "load_model_state_dict"),
    *("optimizer_state", "load_optimizer_state_dict"),
)
_RESULT_STATE = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def package_of(trainer: object) -> ModuleType | None:
    """Return ``lightning.pytorch`` or ``pytorch_lightning``, whichever ``trainer`` is from.

    The two packages have classes of the same names, which are not interchangeable.
    """
    for kind in type(trainer).__mro__:
        for name in _PACKAGES:
            if kind.__module__ == f"{name}.trainer.trainer":
                return importlib.import_module(name)
    return None


class Internals:
    """The only way from keepstep to the private attributes of a Lightning trainer."""

    def __init__(self, trainer: Any) -> None:
        package = package_of(trainer)
        assert package is not None
        check_names(trainer, _NAMES, f"Lightning {package.__version__}", _TESTED)
        self.trainer = trainer
        self.package = package
        self._connector = trainer._checkpoint_connector
        self._loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop

    def route_runs(self, runner: Callable[..., Any]) -> None:
        self.trainer._run = runner

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.trainer)._run(self.trainer, *args, **kwargs)

    def hook(self, role: str) -> tuple[Any, str]:
        """Return the owner and the name of a method in ``HOOKS``."""
        *path, name = HOOKS[role].split(".")
        return reduce(getattr, path, self.trainer), name

    def callbacks(self, name: str) -> list[Any]:
        """Return the trainer's callbacks that are of Lightning's class ``name``."""
        kind = getattr(self.package.callbacks, name)
        return [each for each in self.trainer.callbacks if isinstance(each, kind)]

    @property
    def cluster(self) -> Any:
        return self.trainer._accelerator_connector.cluster_environment

    @property
    def is_tuning(self) -> bool:
        return any(getattr(callback, "_early_exit", False) for callback in self.trainer.callbacks)

    def chose_by_itself(self, path: object) -> bool:
        """Whether ``path`` is a file that Lightning resumes from without being asked to."""
        own = [each.ckpt_path for each in self.callbacks("OnExceptionCheckpoint")]
        return path in (*own, self._connector._hpc_resume_path)

    def is_last(self, path: object) -> bool:
        """Whether ``path`` is what ``ckpt_path="last"`` finds."""
        folder, name = os.path.split(str(path))
        return any(
            name.startswith(each.CHECKPOINT_NAME_LAST)
            and os.path.realpath(folder) == str(each.dirpath)
            for each in self.callbacks("ModelCheckpoint")
        )

    # Checkpoints

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, self.package.strategies.ModelParallelStrategy)

    @contextmanager
    def plain_state_dicts(self) -> Iterator[None]:
        """Have a sharded strategy save and load state dicts as one device does.

        By itself it would gather them or copy them to the CPU, and load them only from its files.
        """
        strategy, base = self.trainer.strategy, self.package.strategies.Strategy

        def with_optimizers(load_schedulers: Method) -> None:
            self._connector.restore_optimizers()
            load_schedulers()

        with Patches() as patches:
            if self.is_sharded:
                for name in _STATE_DICT_METHODS:
                    patches.replace(strategy, name, partial(getattr(base, name), strategy))
                patches.wrap(self._connector, "restore_lr_schedulers", with_optimizers)
            yield

    def dump(self) -> dict[str, Any]:
        with self.plain_state_dicts():
            return dict(self._connector.dump_checkpoint(False))

    def step_in(self, path: Any, weights_only: bool | None) -> int:
        """Return the step of a checkpoint that Lightning has written."""
        load = self.trainer.strategy.checkpoint_io.load_checkpoint
        if "weights_only" in inspect.signature(load).parameters:  # Since Lightning 2.6.
            load = partial(load, weights_only=weights_only)
        file = os.path.join(path, "meta.pt") if os.path.isdir(path) else path
        return int(load(file)["global_step"])

    def load_modules(
        self, checkpoint: dict[str, Any], where: str, attempt: Callable[[Callable[[], None]], None]
    ) -> None:
        """Load the module, through ``attempt``, and then the DataModule and the callbacks."""
        connector = self._connector
        migration = importlib.import_module(f"{self.package.__name__}.utilities.migration")
        connector._loaded_checkpoint = migration.migrate_checkpoint(checkpoint)[0]
        connector._ckpt_path = where
        attempt(connector.restore_model)
        connector.restore_datamodule()
        connector.restore_callbacks()

    def load_optimizers(self) -> None:
        """Load the optimizers and schedulers after ``load_modules``, and drop the checkpoint."""
        self._connector.restore_optimizers_and_schedulers()
        self._connector._loaded_checkpoint = {}

    # The loops

    @property
    def accumulating(self) -> bool:
        return bool(self._epoch_loop._should_accumulate())

    @property
    def at_last_batch(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    def forget_restart(self) -> None:
        """Clear Lightning's restart flags, which skip or repeat validation and schedulers."""
        self._loop.on_iteration_done()
        for loop in vars(self._epoch_loop).values():
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()
        self._epoch_loop.on_iteration_done()

    def uncount_epoch_start(self) -> None:
        progress = self._loop.epoch_progress
        for counts in (progress.total, progress.current):
            counts.ready, counts.started = counts.ready - 1, counts.started - 1

    def run_remaining_hooks(self, mid_epoch: bool) -> None:
        """Run the hooks of a fit that has no step left, which Lightning would not start at all."""
        loop = self._loop
        loop.reset()
        loop.on_run_start()
        if mid_epoch:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        loop.on_run_end()

    # Loaders

    def combined_loader(self, stage: str) -> Any:
        return (self._loop if stage == "train" else self._epoch_loop.val_loop)._combined_loader

    def make_loaders(self, stage: str) -> None:
        if stage == "train":
            self._loop.setup_data()
            return
        self.trainer.validating = True
        self._epoch_loop.val_loop.setup_data()
        self.trainer.training = True

    @property
    def validation_made_at(self) -> float:
        """The epoch from which the next reload of the validation loaders is counted."""
        return float(self._epoch_loop.val_loop._last_val_dl_reload_epoch)

    @validation_made_at.setter
    def validation_made_at(self, epoch: float) -> None:
        self._epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    @property
    def batches_ahead(self) -> int:
        return len(getattr(self._loop._data_fetcher, "batches", ()))

    def export_fetching(self) -> dict[str, Any]:
        iterator = self._loop._combined_loader._iterator
        cycle = {k: v for k, v in vars(iterator).items() if k in ("_idx", "_consumed")}
        return {"fetched": self._loop._data_fetcher.fetched, "cycle": cycle}

    def resume_fetching(self, saved: dict[str, Any], moved_by: int, patches: Patches) -> None:
        """Resume the epoch's pass. A new batch size has shifted its count by ``moved_by``."""
        progress, fetcher = self._epoch_loop.batch_progress.current, self._loop._data_fetcher
        progress.increment_by(moved_by)
        iter(fetcher)
        vars(self._loop._combined_loader._iterator).update(saved["cycle"])
        fetcher.fetched = saved["fetched"] + moved_by - progress.ready  # The loop adds it again.
        once = patches.enter_context(Patches())

        def go_on(start: Method, *args: Any) -> None:
            once.close()
            with swapped(self._epoch_loop, _restarting=True):  # Or it would begin another pass.
                start(*args)

        once.wrap(self._epoch_loop, "on_run_start", go_on)

    # Lightning's own callbacks

    def set_batch_size(self, finder: Any, size: int | None) -> None:
        parsing = self.package.utilities.parsing
        parsing.lightning_setattr(self.trainer.lightning_module, finder._batch_arg_name, size)
        finder.optimal_batch_size = size

    def prepare_swa_end(self, averaging: Any) -> None:
        """Set what SWA's last hook reads. Its last epoch sets that, but a resume may not run it."""
        averaging._accumulate_grad_batches = self.trainer.accumulate_grad_batches

    def lottery_tickets(self) -> Iterator[tuple[Any, Any]]:
        """Yield each parameter that ModelPruning resets, after the copy that it is reset to."""
        for callback in self.callbacks("ModelPruning"):
            for layer in (callback._original_layers or {}).values():
                for index, name in layer["names"]:
                    live = callback._parameters_to_prune[index][0]
                    parameter = getattr(live, f"{name}_orig", getattr(live, name))
                    yield getattr(layer["data"], name), parameter

    # What self.log has gathered

    @property
    def metrics(self) -> dict[str, Any]:
        """The logged metrics. Unlike ``callback_metrics``, this runs no collective."""
        return dict(self.trainer._logger_connector._callback_metrics)

    def export_logs(self) -> dict[str, Any]:
        results = {}
        for key, result in self._epoch_loop._results.items():
            meta, sync = dict(vars(result.meta)), result.meta.sync
            if sync.group is not None or result.has_reset:
                continue
            state = {k: v for k, v in vars(result).items() if k in _RESULT_STATE}
            if not result.is_tensor:  # A torchmetrics object, which the module holds.
                del state["value"]
            del meta["_sync"]
            meta["reduce_fx"] = result.meta.reduce_fx.__name__
            results[key] = meta, (sync.should, sync.rank_zero_only), state
        connector = vars(self.trainer._logger_connector)
        return {"results": results, "connector": {k: connector[k] for k in _LOGGER_STATE}}

    def restore_logs(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        name = f"{self.package.__name__}.trainer.connectors.logger_connector.result"
        module = importlib.import_module(name)
        vars(trainer._logger_connector).update(saved["connector"])
        for key, (fields, (should, rank_zero_only), state) in saved["results"].items():
            meta = module._Metadata(**fields)
            should = should and trainer._accelerator_connector.is_distributed
            meta.sync = module._Sync(trainer.strategy.reduce, should, rank_zero_only)
            result = module._ResultMetric(meta, is_tensor="value" in state)
            vars(result).update(state)
            if not result.is_tensor:
                result.value = dict(trainer.lightning_module.named_modules()).get(
                    meta.metric_attribute
                )
            if result.value is not None:
                self._epoch_loop._results[key] = result


@contextmanager
def iterating_over(combined: Any, proxies: list[Any]) -> Iterator[None]:
    """Make a CombinedLoader iterate ``proxies``, while users and callbacks see the real loaders."""
    kind = type(combined)

    def iterate(combined: Any) -> Any:
        with swapped(combined, _flattened=proxies):
            return kind.__iter__(combined)

    with swapped(combined, __class__=type(kind.__name__, (kind,), {"__iter__": iterate})):
        yield


def has_stopped_early(callback: Any) -> bool:
    """Whether an EarlyStopping has ended the fit. Lightning 2.5.0 does not record its reason."""
    if hasattr(callback, "stopping_reason"):
        return bool(callback.stopping_reason.value)
    return bool(callback.stopped_epoch or callback.wait_count >= max(1, callback.patience))


def metric_state(metric: Any) -> dict[str, Any]:
    """Return the running totals of a torchmetrics object, which its ``state_dict`` leaves out."""
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
