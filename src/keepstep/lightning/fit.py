"""Hooks into one ``fit``: marks its boundaries, and returns a resumed fit to the saved one.

A boundary follows a batch and any validation that was due after it. For an epoch's last batch, it
also follows the epoch's end hooks. A fit that stops mid-epoch takes its last checkpoint before
those hooks, so that a later fit with a higher limit continues as if it had never stopped.
"""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from keepstep.engine.frontend import Progress
from keepstep.format.decode import leaf_names, members
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.lightning import checkpoint_dict
from keepstep.lightning.callbacks import BuiltinCallbacks
from keepstep.lightning.data import FitLoaders
from keepstep.lightning.private import Internals
from keepstep.lightning.rank_state import RankState, state_of
from keepstep.lightning.requeue import requeueing
from keepstep.lightning.restore import Restorer
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch.state import small_state
from keepstep.trainers.attach import Attachment, Method, Patches, by_class, skipped
from keepstep.trainers.entries import Entries
from keepstep.trainers.session import Session


class Fit(Patches):
    """The ``Adapter`` for Lightning. It wraps the trainer's methods until it is closed."""

    framework = checkpoint_dict.FRAMEWORK
    chooses_config = False
    packages: tuple[str, ...] = (
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "torchmetrics",
    )

    def __init__(
        self, internals: Internals, attachment: Attachment, given: object, weights_only: bool | None
    ) -> None:
        """``given`` is the checkpoint that Lightning is about to resume from, if any."""
        super().__init__()
        self._internals = internals
        self._trainer = internals.trainer
        self.is_sharded = internals.is_sharded
        self._given, self._superseded = _starting_point(internals, attachment, given, weights_only)
        self._restorer: Restorer | None = None
        """Set from reading a checkpoint until the fit is back at its position."""
        self._mid_epoch = self._ended = self._validated = self._has_validated = False
        self._metrics_before: dict[str, Any] = {}
        self._before_hooks: dict[str, Any] = {}
        """The state before the start hooks of the fit and the epoch, which a resume reruns."""
        self.enter_context(requeueing(internals.cluster, attachment.settings.end_time))
        self._session = self.enter_context(Session(attachment, self))
        self._fit_start = self.enter_context(ExitStack())
        self._hook("join_ranks", self._open)
        self._hook("load_modules", self._load_modules)
        self._hook("set_up", self._set_up)
        self._hook("signals", skipped)  # Its handlers save, and run collectives, inside a step.
        self._hook("stage", self._stage)

    # The Adapter protocol

    def encode_shared(self) -> EncodedState:
        module = state_of(self._trainer)["model"]
        checkpoint = self._builtin.storable(self._internals.dump())
        return checkpoint_dict.encode(checkpoint, module, self._trainer.optimizers, self.is_sharded)

    def model(self) -> Any:
        return self._trainer.lightning_module

    def objects(self) -> dict[str, Any]:
        trainer = self._trainer
        data = {} if trainer.datamodule is None else {"datamodule": trainer.datamodule}
        of_hparams = {"model": trainer.lightning_module, **data}.items()
        data |= {f"{name}'s hparams": Entries(each) for name, each in of_hparams}
        return {**state_of(trainer), **data, **by_class("callback", trainer.callbacks)}

    def rank_state(self) -> dict[str, Any]:
        automatic = self._trainer.lightning_module.automatic_optimization
        accumulating = automatic and self._mid_epoch and self._internals.accumulating
        return {
            "heads": self._before_hooks,
            "should_stop": bool(self._trainer.should_stop),
            "stock": self._builtin.export(),
            "lottery": self._builtin.export_lottery(),
            "feeding": self._loaders.export(self._mid_epoch),
            "rank": self._per_rank.export(
                self._steps_done(), accumulating, self._session.is_gathered
            ),
        }

    def read(self, stored: CheckpointReader) -> None:
        restorer = Restorer(self._internals, stored, self._session.config)
        if not (self._session.ranks.rank or self.is_sharded):  # The rank state is read only later.
            stored.verify(leaf_names(list(stored.manifest.ranks)))
        self._restorer = restorer
        self._mid_epoch = stored.manifest.summary.mid_epoch

    # Setting up

    def _hook(self, role: str, wrapper: Method) -> None:
        self.wrap(*self._internals.hook(role), wrapper)

    def _open(self, join_ranks: Method) -> None:
        join_ranks()
        trainer, session = self._trainer, self._session
        config = getattr(trainer.lightning_module, "hparams", None) or None
        remakes = bool(trainer.reload_dataloaders_every_n_epochs)
        session.open(trainer.world_size, config, self._given, self._superseded, remakes)
        self._loaders = self.enter_context(FitLoaders(self._internals, session))
        self._builtin = BuiltinCallbacks(self._internals)
        if self._restorer is not None:
            self._before_hooks = dict(session.saved["heads"])
            self._builtin.resume(self, session.saved["stock"])

    def _set_up(self, set_up: Method, *args: Any) -> None:
        set_up(*args)
        trainer = self._trainer
        self._session.read_settings(state_of(trainer))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        kinds = {"optimizer": trainer.optimizers, "scheduler": schedulers}
        parts = {f"{k}_{n}" if n else k: x for k, of in kinds.items() for n, x in enumerate(of)}
        self._session.initialise({"model": trainer.lightning_module, **parts})
        if self._restorer is None and not self._builtin.finders():  # Those train in that hook.
            self._fit_start.enter_context(self._session.extras.start_hook("on_fit_start"))

    def _load_modules(self, load: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """Load the module. A sharded strategy does so after ``_set_up``, and any other before."""
        self._fit_start.close()
        self._per_rank = RankState(self._internals, self._session.extras.weights)
        callbacks = {each.state_key: each for each in self._trainer.callbacks}
        self._session.read_settings(callbacks)
        self._hook("load_training", self._load_training)
        extras = self._session.extras
        extras.before_load({"model": self.model()})
        if self._restorer is None:
            load(self._given, *args, **kwargs)
        else:
            self._restorer.late = extras.late
            with extras.first_load():
                self._restorer.load_modules()

    def _load_training(self, load: Method) -> None:
        self._fit_start.close()
        if self._restorer is None:
            state = state_of(self._trainer).items()
            self._session.extras.before_load({n: x for n, x in state if n.startswith("optimizer")})
            load()
        else:
            self._restorer.load_training(load)
            self._internals.forget_restart()

    def _stage(self, run: Method) -> Any:
        """Hook into the loops. This is done late, as a learning rate finder runs them before."""
        self._per_rank.watch(self, self._steps_done)
        self._hook("train_start", self._train_start)
        self._hook("epoch_start", self._epoch_start)
        self._hook("batch_end", self._batch_end)
        self._hook("validate", self._validate)
        self._hook("epoch_end", self._epoch_end)
        self._hook("sanity_check", self._sanity_check if self._restorer is None else skipped)
        if self._restorer is not None:
            self._hook("run", self._run_resumed)
            self._hook("reset_epoch", self._reset_epoch)
        return run()

    def _sanity_check(self, check: Method) -> None:
        with self._session.extras.as_training():
            check()

    # Returning to the checkpoint's position

    def _run_resumed(self, run: Method) -> None:
        trainer, session = self._trainer, self._session
        self._loaders.recreate()
        stays_stopped = not session.is_deliberate_resume or self._builtin.have_stopped_early()
        trainer.should_stop = trainer.should_stop or (
            session.saved["should_stop"] and stays_stopped
        )
        self._ended = _is_done(trainer)
        if self._ended:
            self._internals.run_remaining_hooks(self._mid_epoch)
            return
        if self._mid_epoch and not trainer.current_epoch:
            self._loaders.start_workers()
        run()

    def _train_start(self, start: Method) -> None:
        self._session.rng.set(self._before_hooks.setdefault("train", self._session.rng.get()))
        extras = self._session.extras
        with extras.start_hook("on_train_start") if self._restorer is None else nullcontext():
            start()
        if self._restorer is not None:
            extras.reshape()
            self._restorer.late = ()
            with extras.further_load():
                self._restorer.load_late()
        with self._session.rng.preserved():
            extras.begin(state_of(self._trainer), is_resume=self._restorer is not None)
        if self._restorer is None or not self._mid_epoch:
            self._begin_steps()
        else:
            extras.restore()

    def _epoch_start(self, start: Method) -> None:
        rng, state = self._session.rng, state_of(self._trainer)

        def make_and_mark(make_loaders: Method) -> None:
            make_loaders()
            self._before_hooks["epoch"] = rng.get(), small_state.mark(state)
            self._session.extras.before_hook("epoch")

        with Patches() as patches:
            if self._restorer is None:
                patches.wrap(*self._internals.hook("make_train"), make_and_mark)
            else:
                self._internals.uncount_epoch_start()
                small_state.rewind(state, self._before_hooks["epoch"][1])
                self._session.extras.before_hook("epoch")
                rng.set(self._before_hooks["epoch"][0])
            start()
        self._session.launch.between_steps()

    def _reset_epoch(self, reset: Method) -> None:
        if self._restorer is None:
            reset()
        else:
            self._begin_steps()

    def _begin_steps(self) -> None:
        """Finish restoring, if this is a resume, and tell the session that steps come next."""
        if self._restorer is not None:
            self._session.extras.finish(self._restorer.reload_if_changed)
            self._restorer = None
            self._builtin.restore_lottery(self._session.saved.get("lottery", []))
            self._per_rank.restore(self._session)
            self._loaders.resume(self._mid_epoch, has_work=not self._ended)
        self._per_rank.begin_steps()
        self._metrics_before = self._internals.metrics
        self._session.start_at(self._where(), has_work=not self._ended)

    # Boundaries

    def _validate(self, validate: Method) -> Any:
        self._validated = self._has_validated = not self._trainer.sanity_checking
        result = validate()
        self._loaders.end_validation()
        return result

    def _batch_end(self, end: Method, *args: Any) -> None:
        session, self._validated = self._session, False
        due = session.step(self._steps_done())
        end(*args)
        if self._validated:
            session.launch.between_steps()
        if self._internals.at_last_batch:
            return
        self._mid_epoch, self._ended = True, self._trainer.fit_loop.epoch_loop.done
        if self._validated:
            session.score(self._new_metrics(), complete=False)
        self._metrics_before = self._internals.metrics
        if due or self._validated or self._ended:
            session.boundary(self._where(), last=self._ended)

    def _epoch_end(self, end: Method) -> None:
        trainer, session = self._trainer, self._session
        end()
        self._loaders.end_epoch()
        if self._ended:
            session.score_last(self._new_metrics())
            return
        session.step(self._steps_done())
        session.launch.between_steps()
        self._ended = _is_done(trainer)
        complete = self._has_validated or self._ended or not trainer.enable_validation
        session.score(self._new_metrics(), complete)
        self._mid_epoch, self._metrics_before = False, self._internals.metrics
        session.boundary(self._where(), last=self._ended)

    def _new_metrics(self) -> dict[str, Any]:
        """Return the metrics logged since the last batch. Older ones describe other weights."""
        before = self._metrics_before
        return {k: v for k, v in self._internals.metrics.items() if v is not before.get(k)}

    def _steps_done(self) -> int:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return int(trainer.global_step)
        return int(trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def _where(self) -> Progress:
        return Progress(self._steps_done(), self._trainer.current_epoch, self._mid_epoch)


def _starting_point(
    internals: Internals, attachment: Attachment, given: object, weights_only: bool | None
) -> tuple[object, object]:
    """Return ``given`` and ``superseded`` for ``Session.open``. Both are None by default."""

    saved_step = partial(internals.step_in, given, weights_only)
    if not given:
        source = attachment.pending_init()
        return source and source.resumable(checkpoint_dict.FRAMEWORK, _is_lightnings), None
    if internals.chose_by_itself(given):
        return None if attachment.takes_precedence(given, lambda: 0) else given, None
    if internals.is_last(given):
        return None if attachment.takes_precedence(given, saved_step) else given, None
    return (None, given) if attachment.takes_precedence(given) else (given, None)


def _is_lightnings(checkpoint: ForeignCheckpoint) -> bool:
    return {"loops", "optimizer_states"} <= (members(checkpoint.tree) or {}).keys()


def _is_done(trainer: Any) -> bool:
    """Return ``fit_loop.done``, without the message that Lightning logs for it."""
    limits = (trainer.max_steps, trainer.global_step), (trainer.max_epochs, trainer.current_epoch)
    floors = (trainer.min_steps, trainer.global_step), (trainer.min_epochs, trainer.current_epoch)
    if any(limit != -1 and count >= limit for limit, count in limits):
        return True
    return bool(trainer.should_stop) and all(count >= (floor or 0) for floor, count in floors)
