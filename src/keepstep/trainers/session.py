"""The front end for one ``fit`` or ``train`` call on one rank.

It holds the launch, the random number generators and the loaders. An ``Adapter`` supplies the rest.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from keepstep._log import WarnOnce, as_rank, notice, warn, warn_for_all
from keepstep.distributed.all_or_none import AllOrNone
from keepstep.distributed.watchdog import CHECKPOINT
from keepstep.engine.coordinators.base import Coordinator
from keepstep.engine.coordinators.rank_zero import RankZero, follow_rank_zero
from keepstep.engine.coordinators.sharded_voting import VotingSharded
from keepstep.engine.frontend import Progress
from keepstep.engine.metrics import MetricTracker, checked_metrics
from keepstep.engine.start import start_launch
from keepstep.errors import ArgumentError, KeepstepError
from keepstep.format.config import Changes, plain_config
from keepstep.format.encode import Node
from keepstep.format.manifest import RUN_STEM
from keepstep.format.source import Source
from keepstep.loop.cursor import SkipProgress
from keepstep.rundir.lookup import read_newest
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.tiers.nodes.storage import NodeStorage
from keepstep.torch import private
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.frontend import TorchFrontend
from keepstep.torch.data.cursor import LoaderContext
from keepstep.torch.data.registry import LoaderRegistry
from keepstep.torch.distributed.gloo import GlooCollective
from keepstep.torch.hyperparameters.merge import Hyperparameters
from keepstep.torch.hyperparameters.unrecorded import Unrecorded
from keepstep.torch.loading.shard_specs import like_counterparts
from keepstep.torch.rng import TorchRngSet
from keepstep.torch.state.environment import environment, environment_changes
from keepstep.torch.state.frozen import static_leaves
from keepstep.torch.state.objects import State
from keepstep.torch.state.tensors import TorchEncoder, read_value
from keepstep.trainers import shards
from keepstep.trainers.attach import Attachment, canonical_name, open_if_keepstep
from keepstep.trainers.extras import ExtraState
from keepstep.trainers.init_from import writer_of
from keepstep.trainers.late import built
from keepstep.trainers.loader import TrackedLoader

_RANK_TIMEOUT = 1800.0
_MESH = "the device mesh"
_finished_here: set[tuple[int, str]] = set()


class Adapter(Protocol):
    """What a ``Session`` needs from the code that is specific to one trainer framework."""

    framework: str
    chooses_config: bool
    """Whether the adapter chooses which settings to record, so that they may vary by release."""
    packages: tuple[str, ...]
    """The packages whose attributes are the framework's bookkeeping, and are not watched."""
    is_sharded: bool
    """Whether each rank holds only a share of the state, and so must write that itself."""

    def encode_shared(self) -> EncodedState:
        """Encode the state that ranks share. All are asked, as hooks may run collectives."""

    def model(self) -> Any: ...

    def objects(self) -> State:
        """Return the ``model``, and each optimizer, scheduler and callback, by a lasting name."""

    def rank_state(self) -> dict[str, Any]:
        """Return the state that is particular to this rank."""

    def read(self, stored: CheckpointReader) -> None:
        """Read and check every byte, and raise on damage. Do not change any object yet."""


@dataclass(frozen=True)
class _LoopState:
    """The loop's state for the loader observer. No part of a framework's loop is replayed."""

    has_begun: bool
    epoch: int = 0
    replaying: bool = False
    in_epoch: bool = True


class Session(ExitStack, TorchFrontend):
    """The front end of a trainer that owns its loop.

    Enter it, ``open`` it, and ``start_at`` a step; then call ``step`` and ``boundary``.
    """

    def __init__(self, attachment: Attachment, adapter: Adapter) -> None:
        super().__init__()
        self.name = adapter.framework
        self.rng = TorchRngSet(on=Devices(lambda: [adapter.model()]))
        self._loaders: dict[str, TrackedLoader] = {}
        self.stored: CheckpointReader | None = None
        self.saved: dict[str, Any] = {}
        """What ``Adapter.rank_state`` returned for this rank at the checkpoint."""
        self.changes = Changes(None, None)
        """How the config differs from the checkpoint's."""
        self.is_deliberate_resume = False
        """Whether the checkpoint was asked for by name, or ended a process that exited cleanly."""
        self._attachment = attachment
        self._adapter = adapter
        self._rank_state: dict[str, Any] = {}
        self._loads_given = False
        self._hyperparameters = Hyperparameters(attachment.storage.root)
        self.callback(self._hyperparameters.close)
        self._step = 0
        self._warn_once = WarnOnce()
        self._scores = MetricTracker(attachment.settings.retention.metrics)

    def open(
        self,
        world_size: int,
        config: object,
        given: object,
        superseded: object,
        remakes_loaders: bool,
    ) -> None:
        """Start the launch, and choose and read the checkpoint.

        ``given`` is the checkpoint that the user named. If an earlier launch has already gone back
        to it, it comes as ``superseded`` instead, and is only warned about.
        """
        self._collective = self._connect() if world_size > 1 else None
        self.ranks = AllOrNone(self._collective)
        self.enter_context(as_rank(self.ranks.rank))
        self.is_gathered = bool(self.ranks.rank) and not self._adapter.is_sharded
        """Whether this rank writes nothing, and sends its own state to rank 0."""
        configs = plain_config(config), self._attachment.settings.config
        self.config = {k: v for each in configs for k, v in (each or {}).items()} or None
        self._start_launch(given)
        self.ranks.run(partial(self._check_choice, given, superseded))
        if superseded is not None and canonical_name(superseded) != self._attachment.storage.root:
            warn_for_all(
                f"an earlier launch has gone back to {canonical_name(superseded)}, so this one "
                "continues from the run's newest checkpoint. To go back once more, use "
                "keepstep rollback, or attach a new directory"
            )
        if self.stored is not None:
            self._read_rank_state(self.stored)
        adapter = self._adapter
        self.extras = ExtraState(
            adapter.objects, adapter.packages, self._read_extra, self.warn_inexact
        )
        context = LoaderContext(
            self.warn_inexact, self._progress, self.launch.watch_batches, {}, self.rng.devices
        )
        self._registry = LoaderRegistry(context, self._rank_state.get("census"))
        self.enter_context(self._registry.watching(_LoopState(remakes_loaders)))
        self.callback(self._release_loaders)
        for name, saved in self._rank_state.get("feeds", {}).items():
            self._loaders[name] = TrackedLoader(self._registry.beside(saved), self.rng)

    def read_settings(self, state: State) -> None:
        """Record the hyperparameters of ``state``, before any checkpoint is loaded into it."""
        self._hyperparameters.read(built(state))

    def initialise(self, state: State) -> None:
        """Load ``init_from`` into ``state``, if the launch has nothing else to start from."""
        source = self._attachment.init_from
        if source is not None and self.stored is None and not self._loads_given:
            lost: list[str] = []
            self.ranks.run(lambda: lost.append(source.load(built(state))))
            warn_for_all(f"this resume is not exact: {lost[0]}")

    @property
    def is_resharded(self) -> bool:
        """Whether this rank holds other shards than the rank whose state it has been given."""
        then, now = self._rank_state["environment"], self._environment()
        return bool(then.get(_MESH, "none") != now[_MESH])

    def track(self, name: str, loader: Any, reads_ahead: int = 0) -> TrackedLoader:
        """Return the proxy for ``loader``. ``name`` must identify the loader in each launch."""
        if name not in self._loaders:
            self._loaders[name] = TrackedLoader(self._registry.beside(None), self.rng)
        self._loaders[name].track(loader, reads_ahead)
        return self._loaders[name]

    def start_at(self, at: Progress, has_work: bool) -> None:
        """Finish the resume once all else is restored. The first step, if any, comes next."""
        self._step = step = at.step
        if self._loads_given and has_work:
            self.launch.roll_back_to(step)
        if self.stored is not None:
            recorded = self._rank_state.get("settings") or Unrecorded({})
            self._hyperparameters.merge(recorded, self.changes, self.stored.manifest.summary)
            if not (has_work or self._loads_given):  # A config may differ by rank: rank 0 decides.
                self.ranks.broadcast(self._refuse_other_experiment)
            self.rng.set(self._rank_state["rng"])
            if not self.ranks.rank:
                self._announce(self.stored, at, has_work)
        self.launch.start_at(step)
        self.launch.between_steps()

    def step(self, step: int) -> bool:
        """Note that ``step`` steps are done. True if ``boundary`` should be called soon."""
        if step == self._step:
            return False
        self._step = step
        return self.launch.step(step)

    def score(self, metrics: Mapping[str, Any], complete: bool) -> None:
        """Offer ``metrics`` of the current weights to the ``Best`` rules.

        ``complete`` says that the run will log no other metrics, so a missing one is warned about.
        """
        if numbers := self._wanted(metrics, complete):
            self.launch.request(numbers)

    def score_last(self, metrics: Mapping[str, Any]) -> None:
        """Add metrics that were logged after the last boundary to its checkpoint."""
        numbers = self._wanted(metrics, complete=False)
        if self._adapter.is_sharded:  # All ranks write the checkpoint again, or none does.
            numbers = self.ranks.broadcast(lambda: numbers)
        if numbers:
            self.launch.rescore(numbers)

    def _wanted(self, metrics: Mapping[str, Any], complete: bool) -> dict[str, float]:
        scores = self._scores
        if self.ranks.rank or not scores.wanted:
            return {}
        scores.note(metrics)
        if complete:
            logged = ", ".join(sorted(scores.seen)) or "nothing"
            scores.warn_of_missing(f"so far the run has logged {logged}")
        numbers: dict[str, float] = {}
        for name, value in metrics.items() if scores.wanted & metrics.keys() else ():
            with suppress(ArgumentError):  # Frameworks log other things than numbers too.
                numbers |= checked_metrics({name: value})
        return numbers

    def boundary(self, at: Progress, *, last: bool = False) -> None:
        if last:
            self.launch.finish(at, save=True)
            _finished_here.add((os.getpid(), self._attachment.storage.root))
        else:
            self.launch.boundary(at, epoch_ended=not at.mid_epoch)

    def warn_inexact(self, reason: str) -> None:
        self._warn_once(f"this resume is not exact: {reason}")

    def restore(self, checkpoint: CheckpointReader) -> None:
        if not self._loads_given:
            self._read(checkpoint)

    def _refuse_other_experiment(self) -> None:
        if self.launch.follows_a_finish:
            self._hyperparameters.refuse_other_experiment(self.changes)

    def _start_launch(self, given: object) -> None:
        attachment = self._attachment
        settings = replace(attachment.settings, config=self.config)
        self._loads_given = self.ranks.broadcast(lambda: given is not None)
        if self._loads_given:
            resume = "never" if settings.resume == "never" else "auto"
            settings = replace(settings, resume=resume, went_back=canonical_name(given))
            follow_rank_zero(self.ranks, partial(self._read_given, given), self._read)
        coordinator = self._coordinator()
        self.launch = start_launch(
            attachment.storage, settings, attachment.clock, self, coordinator
        )
        self.push(self._close_launch)
        attachment.handle.follow(self.launch.stats)
        self.is_deliberate_resume = self._loads_given or self.launch.follows_a_clean_exit

    def _check_choice(self, given: object, superseded: object) -> None:
        """Raise if this rank was misled by its node's directory, which it read before the launch.

        By the next launch, that checkpoint is either in the mirror or gone.
        """
        is_stale = superseded is not None and self.stored is None and not self._loads_given
        is_wrong = is_stale or (given is not None) != self._loads_given
        if is_wrong and isinstance(self.launch.storage, NodeStorage):
            raise KeepstepError(
                "the nodes disagree on whether to start from the checkpoint that the trainer was "
                "given, as some have a checkpoint of this run that is not yet in the mirror. "
                "Give all ranks the same arguments, and start the job again"
            )

    def _connect(self) -> GlooCollective:
        collective = GlooCollective(_RANK_TIMEOUT, CHECKPOINT)
        self.callback(collective.close)
        return collective

    def _coordinator(self) -> Coordinator | None:
        if self._collective is None:
            return None
        if self._adapter.is_sharded:
            return VotingSharded(self._collective, self._connect(), _RANK_TIMEOUT)
        return RankZero(self._collective)

    def _read_given(self, given: object) -> CheckpointReader | None:
        if (own := open_if_keepstep(given)) is not None:
            read_newest(own, self._read)
        return self.stored

    def _read(self, stored: CheckpointReader) -> None:
        check_framework(stored, self._adapter.framework)
        rank, size = self.ranks.rank, self.ranks.size
        if self._adapter.is_sharded:
            stored = stored.for_rank(rank, size)
            shards.verify_share(stored, rank, size)
        elif stored.manifest.job is not None:
            stored = stored.for_rank(rank, 1)
        self._adapter.read(stored)
        self.stored = self.rng.devices.stored = stored

    def _read_rank_state(self, stored: CheckpointReader) -> None:
        parts, rank = stored.manifest.ranks, self.ranks.rank
        part = {key: tree for key, tree in parts[rank % len(parts)].items() if key != "extras"}
        of_loaders = {key: part.pop(key) for key in ("census", "feeds") if key in part}
        self._rank_state = read_value(stored, part)
        self._rank_state |= read_value(stored, of_loaders, to_device=self.rng.devices)
        self.saved = self._rank_state["trainer"]
        if rank >= stored.manifest.world_size:  # Two ranks must not draw the same numbers.
            self._rank_state["rng"] = {}
        self.changes = Changes(
            stored.manifest.summary.config, self.config, shared=self._adapter.chooses_config
        )

    def _read_extra(self, key: str, *, of_rank_zero: bool = False, like: Any = None) -> Any:
        """Read anew at each call, as training changes the result in place. It may be empty."""
        if self.stored is None:
            return {}
        parts = self.stored.manifest.ranks
        tree = parts[0 if of_rank_zero else self.ranks.rank % len(parts)].get("extras", {})
        node = tree.get(key, {})
        specs = None if like is None else like_counterparts(self.stored.manifest, node, like, ())
        return read_value(self.stored, node, to_device=self.rng.devices, specs=specs)

    def _announce(self, stored: CheckpointReader, at: Progress, has_work: bool) -> None:
        place = f"in epoch {at.epoch}" if at.mid_epoch else f"before epoch {at.epoch}"
        place = place if has_work else "where the run had finished"
        notice(f"resumed at step {at.step} ({place}) from {stored.where}")
        if not has_work and (os.getpid(), stored.storage.locate("")) in _finished_here:
            warn(
                f"this process has already finished the training in {stored.storage.locate('')}, "
                "so its result is loaded and nothing is trained. For another training, such as "
                "the next fold, attach another directory"
            )
        if report := self._hyperparameters.report(self.changes):
            warn(report)
        for change in environment_changes(self._rank_state["environment"], self._environment()):
            self.warn_inexact(change)

    def _environment(self) -> dict[str, Any]:
        mesh = shards.layout_of(self._adapter.model()) if self._adapter.is_sharded else None
        of_job = {"the number of ranks": self.ranks.size, _MESH: mesh or "none"}
        return environment(self.rng.devices) | of_job

    def _progress(self, total: int) -> SkipProgress:
        step = self.stored.manifest.summary.step if self.stored else 0
        return SkipProgress(
            total, self._attachment.clock.now, lambda: self.launch.stop_if_asked(step)
        )

    def encode(self) -> EncodedState:
        part = {
            "framework": self._adapter.framework,
            "rng": self.rng.get(),
            "trainer": self._adapter.rank_state(),
            "census": self._registry.export(in_own_loop=False),
            "feeds": {name: each.registry.export(False) for name, each in self._loaders.items()},
            "environment": self._environment(),
            "settings": self._hyperparameters.given,
        }
        with self.rng.preserved():  # Hooks that run only for a save must not change the RNGs.
            encoded = self._adapter.encode_shared()
        part["extras"] = self.extras.export(encoded, self.is_gathered)
        trees = self._encode_ranks(part, encoded)
        state = {"model": self._adapter.model()}
        resting = partial(static_leaves, self._attachment.frozen, state, encoded.leaves)
        return replace(encoded, ranks=trees, static_leaves=resting)

    def _encode_ranks(self, own: dict[str, Any], encoded: EncodedState) -> tuple[Node, ...]:
        encoder = TorchEncoder(encoded.leaves, encoded.leaves.new_file(RUN_STEM), shared=True)
        encoder.devices, encoder.takes_shards = self.rng.devices, self._adapter.is_sharded
        if self._adapter.is_sharded:  # The shards of a tensor must have one name on all ranks.
            return (encoder.encode(own, ("rank",)),)
        parts = self._collective.gather_objects(own) if self._collective else [own]
        return tuple(encoder.encode(part, (f"rank {rank}",)) for rank, part in enumerate(parts))

    def _release_loaders(self) -> None:
        while self._loaders:
            tracked = self._loaders.popitem()[1]
            private.remove_proxy_iterator(tracked.loader)
            tracked.close()

    def _close_launch(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.launch.close(self._step, error)


def check_framework(stored: Source, framework: str) -> None:
    if (writer := writer_of(stored)) != framework:
        by = f"keepstep.{writer}" if writer else "Run, or by another part of keepstep"
        raise KeepstepError(
            f"{stored.where} was written by {by}, and not by keepstep.{framework}. "
            "To start from its weights, give it as init_from=, with a new directory"
        )
