"""Hooks into one ``train``: marks its boundaries, and returns a resumed one to the saved one.

A boundary follows a step and any logging, evaluation and saving that were due after it. For an
epoch's last step, it also follows the epoch's end. A training that stops mid-epoch takes its last
checkpoint before that end, so that a later training can continue from the same batch.
"""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

from keepstep.engine.frontend import Progress
from keepstep.errors import KeepstepError
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch.distributed.ddp import with_replicas
from keepstep.torch.stacks import deepspeed
from keepstep.torch.state import small_state
from keepstep.torch.state.objects import encode
from keepstep.torch.state.small_state import TrainFlags
from keepstep.trainers import ddp
from keepstep.trainers.attach import Attachment, Method, Patches, skipped
from keepstep.trainers.session import Session
from keepstep.transformers import gradients, pretrained, private, strategies
from keepstep.transformers.data import Loader
from keepstep.transformers.restore import Restorer
from keepstep.transformers.state import (
    Logs,
    callbacks,
    export_records,
    objects_of,
    plain_model,
    regularisation,
    restore_records,
    restore_state,
    sample_of_base,
    state_of,
)

_CONFIG = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "optim",
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "seed",
    "data_seed",
    "lr_scheduler_kwargs",
    "optim_args",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
)
_INITIALISED = ("model", "optimizer", "scheduler")
_RATE = "learning_rate"
_SKIPPED = "steps_trained_in_current_epoch"
_NOT_A_PATH = "keepstep"
"""A dummy ``resume_from_checkpoint``: the Trainer starts mid-epoch only if that is set."""


class Training(Patches):
    """The ``Adapter`` for Transformers. It wraps the Trainer's methods until it is closed."""

    framework = pretrained.FRAMEWORK
    chooses_config = True
    packages: tuple[str, ...] = ("transformers",)

    def __init__(
        self, trainer: Any, attachment: Attachment, given: object, superseded: object
    ) -> None:
        super().__init__()
        self._trainer = trainer
        self.is_sharded = strategies.is_sharded(trainer)
        self._recipe = pretrained.Recipe()
        self._given, self._superseded = given, superseded
        self._stored: CheckpointReader | None = None
        """The checkpoint being resumed. None once the training is back at its position."""
        self._loader: Loader | None = None
        self._started = self._ended = self._mid_epoch = False
        self._stepped = self._evaluated = False
        self._epoch = self._batches = 0
        self._last_step: tuple[Any, Any] = None, None
        """The last step's gradient norm and learning rate, which the epoch's end may log."""
        self._began = time.time()
        self._before_hooks: dict[str, Any] = {}
        """The state before ``on_train_begin`` and ``on_epoch_begin``, which a resume reruns."""
        self._session = self.enter_context(Session(attachment, self))
        self._hook("make_state", self._make_state)
        self._hook("prepare", self._prepare)
        self._hook("load_optimizer", self._load_optimizer)
        self._hook("epoch", self._run_epoch)
        self._hook("fetch", self._fetch)
        self._hook("after_step", self._after_step)
        self._hook("evaluate", self._evaluate)
        self._hook("evaluation_loop", self._evaluation_loop)
        self._hook("finalize", self._finalize)

    def open(self, batch_size: int) -> int:
        """Open the session, and return the batch size: an earlier launch may have lowered it."""
        arguments, session = self._trainer.args, self._session
        values = ((name, getattr(arguments, name, None)) for name in _CONFIG)
        config = {name: getattr(value, "value", value) for name, value in values}  # Some are enums.
        config |= regularisation(self._trainer.model)
        session.open(
            arguments.world_size, config, self._given, self._superseded, remakes_loaders=False
        )
        if self._stored is not None and arguments.auto_find_batch_size:
            return min(batch_size, int(session.saved["batch_size"]))
        return batch_size

    def check_hooks_ran(self) -> None:
        if not self._started:
            raise _custom_loop_error(self._trainer)

    # The Adapter protocol

    def encode_shared(self) -> EncodedState:
        state = state_of(self._trainer)
        if not self._session.is_gathered:
            state[pretrained.RECIPE] = self._recipe.of(self._trainer)
        encoded, ranks = encode(state, with_shards=self.is_sharded), self._session.ranks
        if ranks.size > 1 and (equal := deepspeed.replicated(state)):
            return with_replicas(encoded, state, equal, ranks.rank, ranks.size)
        return encoded

    def model(self) -> Any:
        return self._trainer.model

    def objects(self) -> dict[str, Any]:
        return objects_of(self._trainer)

    def rank_state(self) -> dict[str, Any]:
        trainer, model = self._trainer, plain_model(self._trainer)
        return {
            "heads": self._before_hooks,
            "should_stop": bool(trainer.control.should_training_stop),
            "at_limit": trainer.state.global_step >= trainer.state.max_steps,
            "batch_size": trainer.state.train_batch_size,
            "last_step": self._last_step,
            "runtime": time.time() - self._began,
            "records": export_records(trainer),
            "switches": self._train_flags.export(),
            "gradients": gradients.export(trainer),
            "base": self._base,
            "replica": ddp.export(model, trainer.model_wrapped, self._session.is_gathered),
            "loader": self._loader.export() if self._loader and self._mid_epoch else None,
        }

    def read(self, stored: CheckpointReader) -> None:
        # The optimizer does not exist yet, so the bytes are read again once it does.
        if not (self._session.ranks.rank or self.is_sharded):
            stored.verify()
        self._stored = stored

    # Setting up

    def _hook(self, role: str, wrapper: Method) -> None:
        self.wrap(self._trainer, private.HOOKS[role], wrapper)

    def _make_state(self, make: Method, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Return the epoch to begin with, and how many of its batches the Trainer must skip."""
        trainer, session = self._trainer, self._session
        self._epoch, skip = make(*args, **kwargs)
        if self._stored is None:
            return self._epoch, skip
        saved, summary = session.saved, self._stored.manifest.summary
        restore_state(trainer, saved["records"])
        self._before_hooks, self._epoch = dict(saved["heads"]), summary.epoch
        self._mid_epoch = summary.mid_epoch
        self._began -= saved["runtime"]
        self._last_step = saved["last_step"]
        stopped = saved["should_stop"] and not saved["at_limit"]
        self._ended = summary.step >= trainer.state.max_steps or (stopped and self._stays_stopped())
        if self._ended and not self._mid_epoch:
            return max(self._epoch, trainer.state.num_train_epochs), 0
        return self._epoch, 0

    def _stays_stopped(self) -> bool:
        attributes = self._session.saved["records"]["callbacks"]
        return not self._session.is_deliberate_resume or any(
            attributes.get(key, {}).get("early_stopping_patience_counter", 0)
            >= getattr(callback, "early_stopping_patience", float("inf"))
            for key, callback in callbacks(self._trainer)
        )

    def _load_optimizer(self, load: Method, *args: Any, **kwargs: Any) -> None:
        self._session.read_settings(state_of(self._trainer))
        load(*args, **kwargs)

    def _prepare(self, prepare: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self._session
        prepared = prepare(*args, **kwargs)
        state, model = state_of(trainer), plain_model(trainer)
        session.read_settings(state)
        session.initialise({name: x for name, x in state.items() if name in _INITIALISED})
        self._train_flags = TrainFlags({"model": model})
        self._base = sample_of_base(trainer)
        session.extras.before_load(state)
        if self._stored is not None:
            self._restorer = Restorer(trainer, session, self._stored)
            with session.extras.first_load():
                self._restorer.load()
            if session.saved["base"] != self._base and not session.is_resharded:
                session.warn_inexact(
                    "the frozen base model is not the one the adapters were trained on"
                )
        handler = trainer.callback_handler
        self.wrap(handler, "on_train_begin", self._begin_training)
        self.wrap(handler, "on_epoch_begin", self._begin_epoch)
        self.wrap(handler, "on_step_end", self._end_step)
        return prepared

    # Returning to the checkpoint's position

    def _begin_training(self, begin: Method, *args: Any) -> Any:
        rng = self._session.rng
        rng.set(self._before_hooks.setdefault("train", rng.get()))
        extras = self._session.extras
        with extras.start_hook("on_train_begin") if self._stored is None else nullcontext():
            control = begin(*args)
        if self._stored is not None:
            extras.reshape()
            with extras.further_load():
                self._restorer.load_late()
        with rng.preserved():
            extras.begin(state_of(self._trainer), is_resume=self._stored is not None)
        if self._stored is not None and self._mid_epoch:
            extras.restore()
        return control

    def _evaluate(self, evaluate: Method, *args: Any, **kwargs: Any) -> Any:
        """Skip ``eval_on_start`` on a resume, as the first launch has run it."""
        return evaluate(*args, **kwargs) if self._stored is None else {}

    def _evaluation_loop(self, loop: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Track an evaluation loader that has persistent workers.

        Other loaders begin each pass from the random state, which a checkpoint holds anyway.
        """
        self._evaluated = True
        if not getattr(dataloader, "persistent_workers", False):
            return loop(dataloader, *args, **kwargs)
        name = f"validation {kwargs.get('metric_key_prefix', '')}"
        with Loader(self._session, name, dataloader).tracked() as tracked:
            return loop(tracked, *args, **kwargs)

    def _begin_epoch(self, begin: Method, *args: Any) -> Any:
        rng, state = self._session.rng, state_of(self._trainer)
        counts = self._trainer.state
        if not self._started and not self._mid_epoch:
            self._begin_steps()
        if self._stored is None:
            marked = small_state.mark(state)
            self._before_hooks["epoch"] = rng.get(), marked, counts.epoch, counts.global_step
        else:
            states, marked, counts.epoch, counts.global_step = self._before_hooks["epoch"]
            small_state.rewind(state, marked)
            rng.set(states)
        self._session.extras.before_hook("epoch")
        return begin(*args)

    def _begin_steps(self) -> None:
        """Finish restoring, if this is a resume, and tell the session that steps come next."""
        trainer, saved, stored = self._trainer, self._session.saved, self._stored
        if stored is not None:
            self._session.extras.finish(self._restorer.reload_if_changed)
            restore_records(trainer, saved["records"])
            self._train_flags.restore(saved["switches"])
            model = plain_model(trainer)
            ddp.restore(model, trainer.model_wrapped, saved["replica"], self._session)
            gradients.restore(trainer, saved.get("gradients", {}), self._session)
            trainer.control.should_training_stop = self._ended
        self._stored, self._started = None, True
        self._logs = Logs(trainer)
        self._session.start_at(self._where(), has_work=not self._ended)

    def _run_epoch(self, run: Method, **options: Any) -> None:
        trainer, session = self._trainer, self._session
        self._epoch, self._batches = options["epoch"], options["steps_in_epoch"]
        loader = Loader(session, "train", options["train_dataloader"])
        self._loader = loader
        with Patches() as epoch:
            if self._stored is not None:
                self._resume_epoch(loader, options)
                epoch.wrap(trainer, private.HOOKS["load_rng"], skipped)
            elif self._epoch == options["epochs_trained"] and options[_SKIPPED]:
                loader.skip(options[_SKIPPED], self._epoch)
            epoch.wrap(*private.batch_skipper(trainer), lambda _, same, count: same)
            options["train_dataloader"] = epoch.enter_context(loader.tracked())
            session.launch.between_steps()
            run(**options)
        if self._ended:
            session.score_last(self._logs.read_new())
        else:
            self._epoch, self._mid_epoch = self._epoch + 1, False
            self._ended = trainer.control.should_training_stop
            self._ended |= self._epoch >= trainer.state.num_train_epochs
            session.launch.between_steps()
            session.score(self._logs.read_new(), self._logs.complete or self._ended)
            session.boundary(self._where(), last=self._ended)

    def _resume_epoch(self, loader: Loader, options: dict[str, Any]) -> None:
        if self._ended:  # Only the epoch's end is left to run.
            options["num_update_steps_per_epoch"], loader.used = 0, 1
        elif self._trainer.args.ignore_data_skip:
            self._session.warn_inexact("with ignore_data_skip=True, the epoch's data starts over")
        else:
            loader.resume(self._session.saved["loader"], self._epoch)
        options["resume_from_checkpoint"] = _NOT_A_PATH
        options[_SKIPPED] = loader.used
        self._begin_steps()

    # Boundaries

    def _fetch(self, fetch: Method, *args: Any, **kwargs: Any) -> Any:
        loader = self._loader
        if loader is None:
            raise _custom_loop_error(self._trainer)
        fetched = fetch(*args, **kwargs)
        loader.used += len(fetched[0])
        return fetched

    def _end_step(self, end: Method, *args: Any) -> Any:
        self.check_hooks_ran()
        self._stepped, self._evaluated = True, False
        return end(*args)

    def _after_step(self, act: Method, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Mark a boundary after the Trainer's logging. This is also called at an epoch's end."""
        trainer, session = self._trainer, self._session
        stepped, self._stepped = self._stepped, False
        logs, saves = trainer.control.should_log, trainer.control.should_save
        due = stepped and session.step(trainer.state.global_step)
        if stepped:
            self._last_step = norm, kwargs.get(_RATE)
        result = act(loss, self._last_step[0], *args, **kwargs | {_RATE: self._last_step[1]})
        if self._evaluated or saves:
            session.launch.between_steps()
        self._logs.awaits_loss &= not logs
        self._logs.awaits_evaluation &= not self._evaluated
        assert self._loader is not None
        was_last = self._loader.has_ended or self._loader.used >= self._batches
        if stepped and not (was_last or trainer.control.should_epoch_stop):
            self._mid_epoch, self._ended = True, trainer.control.should_training_stop
            # A boundary is a collective, so a log entry on one rank alone must not cause one.
            has_metrics = (
                logs or self._evaluated or (session.ranks.size == 1 and self._logs.has_new_entries)
            )
            if has_metrics:
                session.score(self._logs.read_new(), self._logs.complete)
            if has_metrics or due or self._ended:
                session.boundary(self._where(), last=self._ended)
        return result

    def _finalize(self, finalize: Method, trial: Any, samples: int, began: float) -> Any:
        if not self._started:
            self._ended = True
            self._begin_steps()
        # The totals cover the whole run, and so must the time from which speeds are computed.
        return finalize(trial, samples, self._began)

    def _where(self) -> Progress:
        return Progress(self._trainer.state.global_step, self._epoch, self._mid_epoch)


def _custom_loop_error(trainer: Any) -> KeepstepError:
    return KeepstepError(
        f"keepstep does not support {type(trainer).__name__}, which has its own training loop. "
        "Use keepstep.torch.Run inside that loop, and leave attach() out"
    )
