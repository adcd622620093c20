"""One ``fit``: where its boundaries lie, and how a resumed one gets back to its own.

A boundary follows a batch and the validation that was due after it. That of an epoch's last batch
follows the epoch's end hooks too. A fit that stops inside an epoch takes its last checkpoint
before those hooks, so that a later one with a higher limit goes on as if it had never stopped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keepstep.engine.launch import Where
from keepstep.engine.reader import Stored
from keepstep.engine.snapshot import Encoded
from keepstep.lightning import contents
from keepstep.lightning.per_rank import PerRank
from keepstep.lightning.private import Internals, iterating_over
from keepstep.lightning.requeue import requeueing
from keepstep.lightning.restoring import Restoring
from keepstep.torch import marks
from keepstep.torch.loaders.feed import length_of
from keepstep.torch.loaders.hooks import swapped
from keepstep.trainers.attachment import Attachment, as_own
from keepstep.trainers.loaders import Tracked
from keepstep.trainers.patching import Patches, skipped
from keepstep.trainers.session import Session

Method = Callable[..., Any]


class Fit(Patches):
    framework = contents.FRAMEWORK

    def __init__(self, internals: Internals, attachment: Attachment) -> None:
        super().__init__()
        self._internals = internals
        self._trainer = internals.trainer
        self._has_checkpoints = as_own(attachment.storage.root) is not None
        self._restoring: Restoring | None = None
        """Until the fit is back where the checkpoint was taken."""
        self._mid_epoch = False
        self._started = False
        self._ended = False
        self._validated = False
        self._has_validated = False
        self._metrics_before: dict[str, Any] = {}
        self._heads: dict[str, Any] = {}
        """How things stood before each piece of code that a resume runs again."""
        self.enter_context(requeueing(internals.cluster))
        self._session = self.enter_context(Session(attachment, self))
        self._loaders: list[Tracked] = []
        self._validating = Patches()
        self._following = self.enter_context(Patches())
        self._hook("load_modules", self._load_modules)
        self._hook("load_training", self._load_training)
        self._hook("signals", skipped)  # Its handlers save, and run collectives, inside a step.
        self._hook("stage", self._stage)

    # For the session

    def shared(self) -> Encoded:
        trainer = self._trainer
        return contents.encode(self._internals.dump(), trainer.lightning_module, trainer.optimizers)

    def own(self) -> dict[str, Any]:
        internals, ahead = self._internals, self._internals.batches_ahead
        automatic = self._trainer.lightning_module.automatic_optimization
        accumulating = automatic and self._mid_epoch and internals.accumulating
        return {
            "heads": self._heads,
            "should_stop": bool(self._trainer.should_stop),
            "loaders": [each.export(each.draws - ahead) for each in self._loaders],
            "fetching": internals.export_fetching() if self._mid_epoch else None,
            "rank": self._per_rank.export(self._steps_done(), accumulating),
        }

    def read(self, stored: Stored) -> None:
        self._restoring = Restoring(self._internals, stored, self._session.config)

    # Setting up

    def _hook(self, role: str, wrapper: Method) -> None:
        self.wrap(*self._internals.hook(role), wrapper)

    def _load_modules(self, load: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer, session = self._trainer, self._session
        if self._has_checkpoints and self._internals.chose_by_itself(path):
            path = None
        self._per_rank = PerRank(self._internals)
        config = getattr(trainer.lightning_module, "hparams", None) or None
        remakes = bool(trainer.reload_dataloaders_every_n_epochs)
        session.open(trainer.world_size, config, path or None, remakes)
        if self._restoring is None or session.stored is None:
            load(path, *args, **kwargs)
            return
        self._heads = dict(session.saved["heads"])
        self._mid_epoch = session.stored.manifest.summary.mid_epoch
        self._restoring.load_modules()

    def _load_training(self, load: Method) -> None:
        if self._restoring is None or self._started:
            load()
        else:
            self._restoring.load_training(load)
            self._internals.forget_restart()

    def _stage(self, run: Method) -> Any:
        """Only now: a learning rate finder has run the same loops before, and undone its steps."""
        self._per_rank.watch(self, self._steps_done)
        self._hook("make_loaders", self._make_loaders)
        self._hook("loaders_made", self._follow_loaders)
        self._hook("train_start", self._train_start)
        self._hook("epoch_start", self._epoch_start)
        self._hook("batch_end", self._batch_end)
        self._hook("validate", self._validate)
        self._hook("reset_validation", self._reset_validation)
        self._hook("epoch_end", self._epoch_end)
        if self._restoring is not None:
            self._hook("sanity_check", skipped)
            self._hook("run", self._run_resumed)
            self._hook("reset_epoch", self._reset_epoch)
        return run()

    def _make_loaders(self, make: Method) -> None:
        session, before = self._session, self._internals.combined_loader
        made = self._trainer.current_epoch, session.rng.get()
        make()
        if self._internals.combined_loader is not before and self._restoring is None:
            self._heads["loaders"] = made
        if self._restoring is None:
            self._heads["epoch"] = session.rng.get(), marks.mark(self._per_rank.state(), {})
        elif self._started:
            rng, marked = self._heads["epoch"]
            marks.rewind(self._per_rank.state(), {}, marked, set())
            session.rng.set(rng)

    def _follow_loaders(self, load_states: Method) -> None:
        load_states()
        combined, track = self._internals.combined_loader, self._session.track
        # Lightning reads a batch ahead unless every loader tells its length.
        ahead = int(None in map(length_of, combined.flattened))
        self._loaders = [track(f"train {n}", x, ahead) for n, x in enumerate(combined.flattened)]
        for stand_in in self._loaders:
            stand_in.dormant = self._restoring is not None
        self._following.close()
        self._following.enter_context(iterating_over(combined, self._loaders))

    def _reset_validation(self, reset: Method) -> None:
        """Other loaders begin each pass from the generators that a checkpoint holds anyway."""
        combined = self._internals.validation_loader
        stand_ins = list(combined.flattened)
        for index, loader in enumerate(stand_ins):
            if getattr(loader, "persistent_workers", False):
                stand_ins[index] = self._session.track(f"validation {index}", loader)
                self._validating.callback(stand_ins[index].close)
        with iterating_over(combined, stand_ins):
            reset()

    # Going back to the checkpoint's place

    def _run_resumed(self, run: Method) -> None:
        loop = self._trainer.fit_loop
        epoch, rng = self._heads["loaders"]
        self._session.rng.set(rng)
        with swapped(loop.epoch_progress.current, processed=epoch, completed=epoch):
            loop.setup_data()
        self._trainer.should_stop = self._session.saved["should_stop"] and (
            not self._session.goes_on or any(map(_has_stopped_early, self._trainer.callbacks))
        )
        if not _is_done(self._trainer):
            with Patches() as first_call:  # It would make loaders that are due only later.
                first_call.wrap(loop, "setup_data", lambda make: first_call.close())
                run()
        elif self._internals.combined_loader is not None:
            self._ended = True
            self._internals.run_what_is_left(self._mid_epoch)

    def _train_start(self, start: Method) -> None:
        self._session.rng.set(self._heads.setdefault("train", self._session.rng.get()))
        start()
        self._started = True
        if self._restoring is None or not self._mid_epoch:
            self._arrive()

    def _epoch_start(self, start: Method) -> None:
        if self._restoring is not None:
            progress = self._trainer.fit_loop.epoch_progress
            for counts in (progress.total, progress.current):
                counts.ready, counts.started = counts.ready - 1, counts.started - 1
        start()
        self._session.launch.between_steps()

    def _reset_epoch(self, reset: Method) -> None:
        if self._restoring is None:
            reset()
        else:
            self._arrive()

    def _arrive(self) -> None:
        session, saved = self._session, self._session.saved
        if self._restoring is not None:
            self._restoring.put_back()
            self._restoring = None
            self._per_rank.restore(saved["rank"])
            self._resume_loaders(saved)
        self._metrics_before = self._internals.metrics
        session.start_at(self._where())

    def _resume_loaders(self, saved: dict[str, Any]) -> None:
        loaders, places = self._loaders, saved["loaders"]
        if len(places) != len(loaders):
            self._session.inexact(f"there were {len(places)} loaders, and are {len(loaders)} now")
            places = [None] * len(loaders)
        for loader, place in zip(loaders, places, strict=True):
            loader.resume(None if self._ended else place)
            if not self._mid_epoch and self._trainer.reload_dataloaders_every_n_epochs:
                loader.feeds.claim(loader.loader)
        if self._mid_epoch:
            moved = len(places) == 1 and places[0] and not self._ended
            moved_by = loaders[0].draws - places[0]["place"]["taken"] if moved else 0
            for loader in loaders:
                loader.dormant = self._ended
            self._internals.resume_fetching(saved["fetching"], moved_by)

    # Boundaries

    def _validate(self, validate: Method) -> Any:
        self._validated = self._has_validated = not self._trainer.sanity_checking
        with self._validating:
            return validate()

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
        for loader in self._loaders:
            loader.close()
        if self._ended:
            return
        session.step(self._steps_done())
        session.launch.between_steps()
        session.score(self._new_metrics(), self._has_validated or not trainer.enable_validation)
        self._mid_epoch, self._metrics_before = False, self._internals.metrics
        self._ended = _is_done(trainer)
        session.boundary(self._where(), last=self._ended)

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps a metric until it is logged again; an old one is of other weights."""
        before = self._metrics_before
        return {k: v for k, v in self._internals.metrics.items() if v is not before.get(k)}

    def _steps_done(self) -> int:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return int(trainer.global_step)
        return int(trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def _where(self) -> Where:
        return self._steps_done(), self._trainer.current_epoch, self._mid_epoch


def _has_stopped_early(callback: Any) -> bool:
    return bool(getattr(getattr(callback, "stopping_reason", None), "value", 0))


def _is_done(trainer: Any) -> bool:
    """As ``fit_loop.done``, which also logs why."""
    limits = (trainer.max_steps, trainer.global_step), (trainer.max_epochs, trainer.current_epoch)
    floors = (trainer.min_steps, trainer.global_step), (trainer.min_epochs, trainer.current_epoch)
    if any(limit != -1 and count >= limit for limit, count in limits):
        return True
    return bool(trainer.should_stop) and all(count >= (floor or 0) for floor, count in floors)
