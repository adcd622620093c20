"""Tracks the loaders of a fit, and on a resume recreates them and restores their positions."""

from __future__ import annotations

from typing import Any

from keepstep.lightning.private import Internals, iterating_over
from keepstep.loop.cursor import Saved, length_of
from keepstep.objects.kinds import is_stateful
from keepstep.torch.data.loader_hooks import swapped
from keepstep.trainers.attach import Method, Patches
from keepstep.trainers.loader import TrackedLoader
from keepstep.trainers.session import Session


class FitLoaders(Patches):
    """Hooks into Lightning's creation of loaders, and iterates them through proxies.

    It must exist before ``setup``, where ``estimated_stepping_batches`` may already create them.
    """

    def __init__(self, internals: Internals, session: Session) -> None:
        super().__init__()
        self._internals = internals
        self._session = session
        self._saved: Saved | None = session.saved.get("feeding")
        """The checkpoint's loader state. None once the fit is back at that position."""
        self._made: Saved = dict(self._saved["made"]) if self._saved else {}
        """For each stage, the epoch and the random state that its loaders were created with."""
        self._loaders: list[TrackedLoader] = []
        self._tracking = self.enter_context(Patches())
        self._validating = self.enter_context(Patches())
        self.wrap(*internals.hook("make_train"), lambda make: self._make("train", make))
        self.wrap(*internals.hook("make_validation"), lambda make: self._make("validation", make))
        self.wrap(*internals.hook("train_made"), self._track_train)
        self.wrap(*internals.hook("reset_validation"), self._track_validation)

    def export(self, mid_epoch: bool) -> Saved:
        ahead = self._internals.batches_ahead
        return {
            "made": self._made,
            "validation_due": self._internals.validation_made_at,
            "places": [each.export(each.draws - ahead) for each in self._loaders],
            "fetching": self._internals.export_fetching() if mid_epoch else None,
        }

    def recreate(self) -> None:
        """Recreate the loaders that existed at the checkpoint."""
        assert self._saved is not None
        for stage in self._made:
            self._internals.make_loaders(stage)
        self._internals.validation_made_at = self._saved["validation_due"]

    def start_workers(self) -> None:
        """Resume the loaders that have workers, before any hook runs.

        Lightning begins the first epoch's pass that early, so its workers see no hook's changes.
        """
        assert self._saved is not None
        for loader, place in zip(self._loaders, self._places(), strict=True):
            has_workers = getattr(loader.loader, "num_workers", 0) > 0
            if place is not None and has_workers and not self._may_be_loaded(loader):
                loader.resume(place)

    def resume(self, mid_epoch: bool, has_work: bool) -> None:
        assert self._saved is not None
        places, moved_by = self._places(), 0
        for loader, place in zip(self._loaders, places, strict=True):
            if has_work and loader.dormant:
                if self._may_be_loaded(loader):
                    _drop_loaded_state(loader.loader)
                loader.resume(place)
            if not mid_epoch and self._internals.trainer.reload_dataloaders_every_n_epochs:
                loader.registry.claim(loader.loader)
        if has_work and len(places) == 1 and places[0] is not None:
            moved_by = self._loaders[0].draws - places[0]["place"]["taken"]
        if mid_epoch:
            self._internals.resume_fetching(self._saved["fetching"], moved_by, self)
        self._saved = None

    def end_validation(self) -> None:
        self._validating.close()

    def end_epoch(self) -> None:
        for loader in self._loaders:
            loader.close()

    def _may_be_loaded(self, loader: TrackedLoader) -> bool:
        """Whether the DataModule's ``load_state_dict`` may give the loader a place of its own."""
        data = self._internals.trainer.datamodule
        inherited = self._internals.package.LightningDataModule.load_state_dict
        has_state = data is not None and type(data).load_state_dict is not inherited
        return has_state and is_stateful(loader.loader)

    def _places(self) -> list[Saved | None]:
        places = self._saved["places"] if self._saved else []
        if len(places) == len(self._loaders):
            return list(places)
        self._session.warn_inexact(
            f"there were {len(places)} loaders, and are {len(self._loaders)} now"
        )
        return [None] * len(self._loaders)

    def _make(self, stage: str, make: Method) -> None:
        """Record the state in which loaders are created, or on a resume, recreate them in it.

        Lightning calls this whenever it needs the loaders, and ``make`` creates them only if due.
        """
        rng, before = self._session.rng, self._internals.combined_loader(stage)
        trainer, extras = self._internals.trainer, self._session.extras
        if self._saved is None or stage not in self._made:
            may_make = before is None or trainer.reload_dataloaders_every_n_epochs
            made, values = (trainer.current_epoch, rng.get()), may_make and extras.plain_values()
            make()
            if self._internals.combined_loader(stage) is not before:
                self._made[stage], extras.marks[f"{stage} loaders"] = made, values or {}
        elif before is None:  # A reload that is due must wait until the RNGs are restored.
            epoch, states = self._made[stage]
            if epoch:
                owner = "model" if trainer.datamodule is None else "datamodule"
                extras.restore_early(owner)
                extras.restore_early(f"{owner}'s hparams")
            extras.before_hook(f"{stage} loaders")
            counts = trainer.fit_loop.epoch_progress.current
            with rng.preserved(), swapped(counts, processed=epoch, completed=epoch):
                rng.set(states)
                make()

    def _track_train(self, load_states: Method) -> None:
        load_states()
        combined, track = self._internals.combined_loader("train"), self._session.track
        # Lightning reads a batch ahead unless every loader tells its length.
        ahead = int(None in map(length_of, combined.flattened))
        self._loaders = [track(f"train {n}", x, ahead) for n, x in enumerate(combined.flattened)]
        for proxy in self._loaders:
            proxy.dormant = self._saved is not None
        self._tracking.close()
        self._tracking.enter_context(iterating_over(combined, self._loaders))

    def _track_validation(self, reset: Method) -> None:
        """Track the validation loaders that have persistent workers.

        The others begin each pass from the random state, which a checkpoint holds anyway.
        """
        combined = self._internals.combined_loader("validation")
        proxies = list(combined.flattened)
        for index, loader in enumerate(proxies):
            if getattr(loader, "persistent_workers", False):
                proxies[index] = self._session.track(f"validation {index}", loader)
                self._validating.callback(proxies[index].close)
        with iterating_over(combined, proxies):
            reset()


def _drop_loaded_state(loader: Any) -> None:
    """Make torchdata's loader forget a loaded place: at an epoch's end, that has no batch left."""
    if hasattr(loader, "next_iter_state"):
        loader.load_state_dict({})
        loader.next_iter_state = None
