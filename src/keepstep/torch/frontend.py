"""The front end behind ``Run``: saving and restoring torch's objects, random states and loaders."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from keepstep._gc import collector_paused
from keepstep._log import warn, warn_for_all
from keepstep.engine.launch import Launch
from keepstep.format.config import Changes
from keepstep.format.encode import Encoder, Node
from keepstep.format.leaves import Leaf, Leaves
from keepstep.format.source import Source
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint, ForeignProgress
from keepstep.interop.mismatch import Difference, listed, mismatch
from keepstep.loop.cursor import CursorContext, CursorRegistry
from keepstep.loop.loop import Loop
from keepstep.loop.position import Position
from keepstep.loop.state import LoopState
from keepstep.loop.steps import StepActivity, StepStart
from keepstep.loop.vars import scalars_in
from keepstep.objects.plain import PlainObject
from keepstep.snapshot.buffers import FileBuffer
from keepstep.snapshot.snapshot import EncodedState
from keepstep.system.clock import Clock
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.from_gpu import DeviceScratch
from keepstep.torch.copy.frontend import TorchFrontend, copy_in
from keepstep.torch.data.cursor import LoaderContext
from keepstep.torch.data.held.cursors import RunCursors
from keepstep.torch.distributed import rank
from keepstep.torch.distributed.rank import RankContext
from keepstep.torch.hyperparameters.merge import Hyperparameters
from keepstep.torch.hyperparameters.unrecorded import Unrecorded
from keepstep.torch.loading import init_from
from keepstep.torch.loading.changes import changed
from keepstep.torch.loading.init_from import InitSource, renamed
from keepstep.torch.loading.match import Names, match
from keepstep.torch.loading.prefixes import PrefixMap
from keepstep.torch.loading.rank_state import check_generators, read_rank_state
from keepstep.torch.loading.restore import restore
from keepstep.torch.pretrained import RECIPE, recipes_in
from keepstep.torch.rng import TorchRngSet
from keepstep.torch.stacks import held_gradients, layouts
from keepstep.torch.stacks.expand import as_the_script_knows, left_out
from keepstep.torch.state import small_state
from keepstep.torch.state.activity import TorchActivity, TorchStepStart
from keepstep.torch.state.attributes import StateAttributes
from keepstep.torch.state.checks import AccumulationWatch, OptimizerWatch, StateDrift
from keepstep.torch.state.environment import environment, environment_changes
from keepstep.torch.state.frozen import check_held, static_leaves
from keepstep.torch.state.gradients import optimizers_in, restore_gradients
from keepstep.torch.state.in_place import refill
from keepstep.torch.state.loose_gradients import LooseGradients
from keepstep.torch.state.objects import (
    State,
    addresses_in,
    content_hash,
    encode,
    generators_in,
    peek,
)
from keepstep.torch.state.small_state import TrainFlags
from keepstep.torch.state.tensors import TorchEncoder, read_value

_OTHER_OBJECTS_HINT = (
    "To resume with other objects in state, give a new directory and this one as init_from="
)
_NAMES_HINT = "To say which entry is for which object, give names="


class Options(NamedTuple):
    """The arguments of ``Run`` that concern torch's objects, checked."""

    given: State
    """The script's own mapping, which it may keep changing."""
    loaders: State
    """The loaders in it, by their path."""
    frozen: Any
    hide_copy: bool
    init_from: InitSource | None
    names: Names


class TorchState(TorchFrontend, LoopState):
    """The ``LoopState`` for torch.

    Beside the objects, it saves their hyperparameters, pending gradients, train flags, DDP's
    buckets and the DataLoaders' state.
    """

    name = "torch"

    def __init__(
        self,
        state: dict[str, Any],
        variables: dict[Any, Any],
        config: Mapping[str, Any] | None,
        ranks: RankContext,
        options: Options,
    ) -> None:
        super().__init__(variables, config)
        self.coordinator = ranks.coordinator
        self._state, self._ranks, self._options = state, ranks, options
        ranks.run_on_all(self._check_state)
        self._accumulation = AccumulationWatch(state)
        self._loose_gradients = LooseGradients(state)
        self.train_flags = TrainFlags(state)
        whole = {name: each for name, each in state.items() if not layouts.is_partitioned(each)}
        self._attributes = StateAttributes(whole, partial(addresses_in, state))
        self._restored_names: Collection[str] = ()
        self.progress = ForeignProgress()
        """The epoch and step of the checkpoint, if another program wrote it."""
        self._scratch = DeviceScratch() if options.hide_copy else None
        self._saved_as: dict[str, str] = {}
        self._groups: dict[str, int] = {}
        self._at_entry = dict(variables), self.mark(is_epoch=False)
        self._is_resized = False
        self._warnings: list[str] = []
        """Warnings to give once all ranks have restored the same checkpoint."""

    def read_settings(self, directory: str, closing: ExitStack) -> None:
        """Note the hyperparameters as the script gives them, before a restore replaces them."""
        self._hyperparameters = Hyperparameters(directory)
        self._hyperparameters.read(self._state)
        closing.callback(self._hyperparameters.close)

    def start(self, launch: Launch, clock: Clock, closing: ExitStack) -> Loop:
        if launch.resumed is None and (source := self._options.init_from) is not None:
            self._ranks.read_on_all(source, self._restore_init_from)
        for line in self._warnings:  # All ranks have now restored the same checkpoint.
            warn_for_all(line)
        self._ranks.wrappers.restore(self.saved.get("ddp", {}), self.warn_inexact)
        self._restore_attributes()
        self._watch = OptimizerWatch(self._state, lambda: self.loop.current_step)
        closing.callback(self._watch.close)
        self._devices = Devices(self._state.values, self.stored)
        self.rng = TorchRngSet(generators_in(self._state), self._devices)
        loop = super().start(launch, clock, closing)
        closing.enter_context(self._loaders.watching(loop, self._keep_vars, self._ticks))
        return loop

    def export(self) -> dict[str, Any]:
        if self._scratch:
            self._scratch.clear()
        of_rank = self._ranks.export()  # First, as it is a collective.
        self._accumulation.check()
        recipes = recipes_in(self._state) if self._ranks.rank == 0 else {}
        return super().export() | {
            "switches": self.train_flags.export(),
            "attributes": self._attributes.export(),
            **self._export_gradients(),
            "environment": environment(self._devices),
            "settings": self._hyperparameters.given,
            **({RECIPE: recipes} if recipes else {}),
            **of_rank,
        }

    def encode_objects(self) -> EncodedState:
        encoded = encode(self._state, with_shards=True, stepping=self._watch.optimizers())
        encoded = self._ranks.mark_replicas(encoded)
        self._drift.check(encoded)
        resting = partial(static_leaves, self._options.frozen, self._state, encoded.leaves)
        return replace(encoded, static_leaves=resting)

    def copy(self, buffer: FileBuffer, leaves: Sequence[Leaf]) -> None:
        # Before an optimizer has stepped, a GPU has yet to see its peak of memory.
        copy_in(buffer, leaves, self._scratch if self._watch.has_stepped else None)

    def restore(self, checkpoint: Source) -> None:
        """Restore the run's own checkpoint, which must hold just the objects in the state."""
        stored = self._ranks.view(checkpoint)
        saved, state = stored.manifest.objects, self._state
        dropped = [name for name in saved if name not in state]
        known = [Difference(name, "in the checkpoint, but not in state") for name in dropped]
        overlaps = len(dropped) < len(saved) and saved.keys() != state.keys()
        absent = [name for name in self._left_out if name not in saved]
        only = [name for name in state if name not in absent] if absent else None
        self._restore(stored, only, known, [_OTHER_OBJECTS_HINT] if overlaps else [])
        if absent:
            self._note_absent(stored, absent)

    def _restore_init_from(self, source: Source) -> None:
        """Restore the objects that ``init_from`` has, from another run or another program."""
        source = self._ranks.view(source)
        found = match(source, self._state, self._options.names)
        if found.absent and not found.entries:
            cause = f"not in the checkpoint, which holds {listed(source.manifest.objects)}"
            raise mismatch(
                source.where, [Difference(name, cause) for name in found.absent], [_NAMES_HINT]
            )
        foreign = source if isinstance(source, ForeignCheckpoint) else None
        self._restore(
            renamed(source, found, self._state), found.entries, (), found.hints(), foreign
        )
        if foreign is not None:
            self.progress = foreign.progress
            generators = init_from.restore_generators(foreign, found)
            unrestored = init_from.describe_unrestored(foreign, self._state, found, generators)
            self._note_inexact(unrestored)
        elif found.absent:
            self._note_absent(source, found.absent)

    def _note_absent(self, source: Source, names: Collection[str]) -> None:
        lines = ["", *init_from.effects(self._state, names)]
        self._note_inexact(f"{source.where} does not hold {listed(names)}" + "\n  ".join(lines))

    @collector_paused()
    def _restore(
        self,
        stored: Source,
        only: Collection[str] | None,
        known: Sequence[Difference],
        hints: Sequence[str],
        foreign: ForeignCheckpoint | None = None,
    ) -> None:
        """Restore the objects, or those in ``only``, and then the rank state if there is one."""
        state, config = self._state, self._config
        if self.stored is not None:  # Another rank found the last checkpoint damaged.
            self.vars.clear()
            self.vars.update(self._at_entry[0])
            small_state.rewind(state, self._at_entry[1])
        self._warnings = []
        self.changes = changes = Changes(
            stored.manifest.summary.config, config, shared=foreign is not None
        )
        stored.check_files()
        saved = read_rank_state(stored, Devices(state.values, stored))
        at_start = saved["position"]["top"]["marked"].get("groups", {}) if saved else {}
        growing = [
            name for name, n in small_state.group_counts(state).items() if at_start.get(name) == n
        ]
        hints = [*changes.lines, *hints]
        restore(stored, state, only=only, growing=growing, known=known, hints=hints, config=config)
        check_generators(stored, saved, state)
        self._restored_names = state if only is None else only
        self.stored, self.saved, self._groups = stored, saved, small_state.group_counts(state)
        recorded = saved.get("settings") or Unrecorded(saved.get("rates", {}), is_foreign=not saved)
        self._hyperparameters.merge(recorded, changes, stored.manifest.summary, only)
        self._warnings += filter(None, [self._hyperparameters.report(changes)])
        if not saved:
            return
        before, now = stored.manifest.world_size, self._ranks.size
        self._is_resized = before != now
        if saved["switches"]:  # Nothing else is looked up by its former name.
            self._saved_as = PrefixMap(stored.manifest.objects, state).saved_as
        self._reset_rank_state(stored)
        causes = environment_changes(saved["environment"], environment(Devices(state.values)))
        if self._is_resized:
            is_new = self._ranks.rank >= before
            rank.adapt_to_world_size(saved, before, now, self._ranks.own_seeds if is_new else None)
            pending = any(each["pending"] for each in _read_gradients(stored).values())
            pending = pending or "held_gradients" in stored.manifest.ranks[0]
            causes = [
                rank.describe_resize(
                    stored.manifest, before, now, has_vars=bool(self.vars), pending=pending
                )
            ]
        for cause in causes:
            self._note_inexact(cause)

    def load_objects(self, checkpoint: Source) -> None:
        self._restore_again(changed(checkpoint, self._state))

    def has_changed(self, checkpoint: Source) -> bool:
        return bool(changed(checkpoint, self._state))

    def is_unchanged(self, since: Source | None = None) -> bool:
        return super().is_unchanged(since and self._ranks.view(since))

    def same_weights(self) -> Callable[[], bool]:
        return self._torch_activity.same_weights()

    def refuse_other_experiment(self, place: str) -> None:
        self._ranks.run_on_all(partial(self._hyperparameters.refuse_other_experiment, self.changes))

    def warn_of_unmarked_steps(self) -> None:
        if self._watch.has_stepped:
            warn(
                "an optimizer has stepped, but no step was marked, so only the end is saved. "
                "Loop over run.epochs(), run.batches() or run.steps(), or call run.tick()"
            )

    def mark(self, is_epoch: bool) -> dict[str, Any]:
        if not is_epoch:
            return {"groups": small_state.group_counts(self._state)}
        loaders = {"loaders": self._loaders.mark()}
        return super().mark(is_epoch) | small_state.mark(self._state) | loaders

    def rewind(self, marked: Mapping[str, Any]) -> None:
        super().rewind(marked)
        small_state.rewind(self._state, marked)
        if "loaders" in marked:
            self._loaders.rewind(marked["loaders"])

    def reset_all(self) -> None:
        assert self.stored is not None
        self._ranks.wrappers.restore(self.saved.get("ddp", {}), self.warn_inexact)
        self.load_objects(self.stored)
        self._reset_rank_state(self.stored)
        self._restore_attributes()
        self._loaders.reset()

    def reset_param_groups(self) -> None:
        counts = small_state.group_counts(self._state)
        self._restore_again([name for name in counts if counts[name] < self._groups[name]])

    def encoder(self, leaves: Leaves, stem: str) -> Encoder:
        encoder = TorchEncoder(leaves, stem, shared=True)
        encoder.devices = self._devices
        return encoder

    def read(self, checkpoint: Source, tree: Node) -> Any:
        return read_value(checkpoint, tree, to_device=Devices(self._state.values, checkpoint))

    def hash(self, value: Any) -> str:
        return content_hash(value)

    def refill_vars(self, saved: dict[Any, Any]) -> None:
        refill(self.vars, saved, addresses_in(self._state) if self.vars else ())

    def begin_training(self) -> None:
        self._attributes.begin()
        self._loaders.begin_training()

    def saved_objects(self) -> Iterable[Any]:
        wrappers = as_the_script_knows(self._state)
        return [*self._objects().values(), *wrappers, *self._loaders.saved_objects()]

    def _objects(self) -> dict[str, Any]:
        return {n: x.value if isinstance(x, PlainObject) else x for n, x in self._state.items()}

    def _keep_vars(self) -> Callable[[], None]:
        return partial(self.vars.update, scalars_in(self.vars))

    def _restore_attributes(self) -> None:
        if self.stored is None or not self.saved:
            return
        saved = self.read(self.stored, self.stored.manifest.ranks[0].get("attributes", {}))
        self._attributes.restore({n: x for n, x in saved.items() if n in self._restored_names})
        if saved:
            self._hyperparameters.apply()

    def _export_gradients(self) -> dict[str, Any]:
        own = self._watch.gradients.export(self.loop.step)
        for name, optimizer in optimizers_in(self._state).items():
            if layouts.engine_of(optimizer) is not None:  # Those of its master weights are buffers.
                del own[name]
        others = {
            "held_gradients": held_gradients.export(self._state),
            "loose_gradients": self._loose_gradients.export(),
        }
        return {"gradients": own} | {key: each for key, each in others.items() if each}

    def _check_state(self) -> None:
        self._left_out = left_out(self._state)
        self._state.update(self._left_out)
        encoded = peek(self._state)  # This raises for what cannot be stored.
        self._drift = StateDrift(self._options.given, encoded)
        check_held(self._options.frozen, encoded.leaves)

    def _position(self, after_break: bool) -> Position | None:
        position = super()._position(after_break)
        self._ticks: dict[str, Any] | None = None
        if position is not None and position.loop == "tick" and position.inner is not None:
            self._ticks = position.place or {}
        return position or init_from.start_at(self.progress, self._state, self.rng)

    def _cursors(self, context: CursorContext) -> CursorRegistry:
        full = LoaderContext(
            **vars(context), registered=generators_in(self._state), devices=self._devices
        )
        self._loaders = RunCursors(
            full, self.saved.get("loaders"), self._options.loaders, self._objects()
        )
        return self._loaders

    def _step_watchers(self) -> tuple[StepActivity, StepStart]:
        # Where a checkpoint does not tell whether steps leave signs, they may not.
        known = self.saved.get("activity", (False if self.saved else None, None))
        self._torch_activity = TorchActivity(self._state, self._watch, known)
        return self._torch_activity, TorchStepStart(self._state, self.vars, self.rng)

    def _note_inexact(self, reason: str) -> None:
        """Keep a warning until all ranks have restored this checkpoint."""
        self._warnings.append(f"this resume is not exact: {reason}")

    def _restore_again(self, names: list[str]) -> None:
        if names and self.stored is not None:
            restore(self.stored, self._state, only=names, growing=names)
            self._hyperparameters.apply()

    def _reset_rank_state(self, stored: Source) -> None:
        """Reset ``vars``, the train flags and the gradients to the checkpoint's."""
        self.reset_vars()
        self.train_flags.restore(self.saved["switches"], self._saved_as)
        gradients = _read_gradients(stored)
        for each in gradients.values() if self._is_resized else ():
            each["pending"] = {}
        others = {} if self._is_resized else stored.manifest.ranks[0]
        self._loose_gradients.restore(read_value(stored, others.get("loose_gradients", {})))
        restore_gradients(self._state, gradients)
        held_gradients.restore(self._state, read_value(stored, others.get("held_gradients", {})))


def _read_gradients(stored: Source) -> Any:
    """Return a new copy of the saved gradients. It is on the CPU, as each follows its parameter."""
    return read_value(stored, stored.manifest.ranks[0]["gradients"])
