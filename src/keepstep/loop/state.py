"""``LoopState``: the front end of a run that owns its loop, for any framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from keepstep._log import WarnOnce, notice, warn_for_all
from keepstep.engine.coordinators.base import Coordinator, Solo, Vote
from keepstep.engine.frontend import Frontend, Progress
from keepstep.engine.launch import Launch
from keepstep.format.config import Changes, in_brief, other_experiment
from keepstep.format.decode import Decoder
from keepstep.format.encode import VARS, Encoder, Node, value_hash
from keepstep.format.leaves import Leaves
from keepstep.format.manifest import RUN_STEM
from keepstep.format.source import Source, read_bytes
from keepstep.loop.cursor import CursorContext, CursorRegistry, SkipProgress
from keepstep.loop.loop import Loop
from keepstep.loop.messages import describe_position
from keepstep.loop.position import Position
from keepstep.loop.replay import Replay
from keepstep.loop.script.check import ScriptCheck
from keepstep.loop.script.live import SavedObjects
from keepstep.loop.steps import StepActivity, StepStart
from keepstep.loop.vars import refill, scalars_in
from keepstep.objects.rng import RngSet
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.system.clock import Clock


class LoopState(Frontend, ABC):
    """Saves and restores a framework's objects, ``run.vars`` and the loop's position together.

    A new front end implements the five abstract methods, and replaces ``rng`` if its framework has
    random number generators. Tensors that are not NumPy's also need ``copy``, ``encoder``,
    ``read``, ``hash`` and ``refill_vars``.
    """

    _attributes: Any = None
    """Watches the objects' attributes, if the front end does. It has an ``epoch_start``."""

    def __init__(self, variables: dict[Any, Any], config: Mapping[str, Any] | None) -> None:
        self.coordinator: Coordinator = Solo()
        self.rng = RngSet()
        self.vars = variables
        self.var_names: set[Any] = set()
        """Every name that ``vars`` is known to have had."""
        self.stored: Source | None = None
        """The checkpoint that was restored."""
        self.saved: dict[str, Any] = {}
        """What ``export`` returned for that checkpoint; empty if no run has made it."""
        self.changes = Changes(None, None)
        """How the config differs from that checkpoint's."""
        self.script = ScriptCheck(
            variables, lambda: SavedObjects([variables, *self.saved_objects()], self.rng)
        )
        self._config = config
        self._warn_once = WarnOnce()

    @abstractmethod
    def encode_objects(self) -> EncodedState:
        """Encode the script's objects alone, as ``Frontend.encode`` describes."""

    @abstractmethod
    def load_objects(self, checkpoint: Source) -> None:
        """Make the objects equal to a checkpoint's. Change none unless all can be read."""

    @abstractmethod
    def has_changed(self, checkpoint: Source) -> bool:
        """Return whether any object differs from a checkpoint's."""

    @abstractmethod
    def same_weights(self) -> Callable[[], bool]:
        """Return a test of whether the weights have had no update since this call."""

    @abstractmethod
    def saved_objects(self) -> Iterable[Any]:
        """Return the objects that a checkpoint holds, as the script knows them."""

    def start(self, launch: Launch, clock: Clock, closing: ExitStack) -> Loop:
        """Make the loop, set to replay to the restored position. ``closing`` runs at the exit."""
        # After a break, a killed launch must end as it would have. A new one continues the loop.
        is_new = launch.resumed is None or launch.follows_a_clean_exit
        position = self._position(after_break=is_new)
        continues = is_new and bool(self.saved.get("unbroken"))
        self.var_names.update(self.saved.get("var_names", ()))

        def progress(total: int) -> SkipProgress:
            return SkipProgress(total, clock.now, lambda: launch.stop_if_asked(self.loop.step))

        cursors = self._cursors(CursorContext(self.warn_inexact, progress, launch.watch_batches))
        self._activity, start = self._step_watchers()
        self._activity.expect_gradients(self.saved.get("carried", {}))
        replay = Replay(position, self.rng, self, continues) if position else None
        self.loop = Loop(
            launch, self.rng, cursors, self.mark, replay, self._activity, start, self.begin_training
        )
        closing.enter_context(self._activity.watching(lambda: self.loop.current_step))
        if position is not None and position.loop == "after" and self.saved["unbroken"]:
            self.loop.break_position = Position.parse(self.saved["unbroken"])
        self.has_resumed = self.stored is not None and bool(position or launch.resumed)
        if self.stored is not None and self.has_resumed:
            where = describe_position(
                position, self.loop.epoch, after_break=continues, had_finished=launch.had_finished
            )
            notice(f"resumed at step {self.loop.step}{where} from {self.stored.where}")
        elif self.stored is not None:
            notice(f"starting from the state in {self.stored.where}")
        return self.loop

    def encode(self) -> EncodedState:
        own, encoded = self.export(), self.encode_objects()
        encoder = self.encoder(encoded.leaves, encoded.leaves.new_file(RUN_STEM))
        tree = {name: encoder.encode(part, (name,)) for name, part in own.items()}
        tree["vars"] = encoder.encode(self.vars, (VARS,))
        return replace(encoded, ranks=(tree,))

    def export(self) -> dict[str, Any]:
        """Return the rank state to store in a checkpoint, except for ``vars``."""
        self.script.warn()
        self.var_names.update(self.vars)
        learned = {"var_names": self.var_names, "carried": self._activity.carried_gradients()}
        if not self.loop.replaying:
            return {**self.loop.export(), **learned}
        # No step was taken, so the position is still the restored one.
        own = {name: self.saved[name] for name in ("position", "unbroken", "loaders")}
        if own["position"]["loop"] == "after":  # The code after the loop has changed the state.
            own["position"] = {**own["position"], "loop": "end"}
        return {**own, "activity": self._activity.export(), **learned}

    def restore(self, checkpoint: CheckpointReader) -> None:
        saved = self.read(checkpoint, checkpoint.manifest.ranks[0])
        self.load_objects(checkpoint)
        self.stored, self.saved = checkpoint, saved
        self.reset_vars()
        self.changes = Changes(checkpoint.manifest.summary.config, self._config)
        if self.changes.lines:
            warn_for_all(f"the config has changed: {in_brief(self.changes.lines)}")

    def refuse_other_experiment(self, place: str) -> None:
        """Raise if the settings differ from those of the finished run in ``place``."""
        if self.changes.is_other_experiment:
            raise other_experiment(place, self.changes.lines)

    def on_any_rank(self, is_so: bool) -> bool:
        """Return whether something is so on any rank. All must ask, before their first step."""
        at = Progress(self.loop.step, -1, False)
        agreed = self.coordinator.vote(at, Vote(stop=is_so, lease=1), after_step=False)
        return agreed is not None and agreed.stop

    def begin_training(self) -> None:
        """Take note that the script's set-up is over, and its first loop begins."""

    def warn_of_unmarked_steps(self) -> None:
        """Warn if the script has trained, although it has marked no step."""

    def is_unchanged(self, since: Source | None = None) -> bool:
        """Return whether the state equals a checkpoint: by default, the one that was restored."""
        stored = since or self.stored
        assert stored is not None
        same_vars = self.hash(self.vars) == self.hash(self._saved_vars(stored))
        return same_vars and not self.has_changed(stored)

    def mark(self, is_epoch: bool) -> dict[str, Any]:
        """Return the small state at the start of an epoch or the block, for ``rewind``."""
        if not is_epoch:
            return {}
        attributes = self._attributes.epoch_start.mark() if self._attributes else {}
        return {"vars": scalars_in(self.vars), "var_names": set(self.vars), "objects": attributes}

    def rewind(self, marked: Mapping[str, Any]) -> None:
        """Set the small state to what ``mark`` returned, for code that is about to run again."""
        known = self.saved["var_names"]  # Any other name is from a newer script, and stays.
        for name in known - marked.get("var_names", known):
            self.vars.pop(name, None)
        self.vars.update(marked.get("vars", {}))
        if self._attributes and "objects" in marked:
            self._attributes.epoch_start.rewind(marked["objects"])

    def reset_all(self) -> None:
        """Undo what the script has done to the objects and to ``vars`` since the restore."""
        assert self.stored is not None
        self.load_objects(self.stored)
        self.reset_vars()

    def reset_param_groups(self) -> None:
        """Restore only the parameter groups that ``rewind`` took from the optimizers."""

    def reset_vars(self) -> None:
        assert self.stored is not None
        saved = self._saved_vars(self.stored)
        # A name that the checkpoint's script never had belongs to a newer script, and stays.
        known = {*saved, *self.saved["var_names"]}
        saved.update((name, value) for name, value in self.vars.items() if name not in known)
        self.refill_vars(saved)

    def warn_inexact(self, reason: str) -> None:
        self._warn_once(f"this resume is not exact: {reason}")

    def encoder(self, leaves: Leaves, stem: str) -> Encoder:
        """Return the encoder for ``vars`` and the rest of the rank state."""
        return Encoder(leaves, stem, shared=True)

    def read(self, checkpoint: Source, tree: Node) -> Any:
        """Build a new copy of a stored value."""
        return Decoder(partial(read_bytes, checkpoint), checkpoint.where).decode(tree)

    def hash(self, value: Any) -> str:
        """Return a hash that is equal for values that would be stored alike."""
        return value_hash(value)

    def refill_vars(self, saved: dict[Any, Any]) -> None:
        """Make ``vars`` equal to ``saved``, in place."""
        refill(self.vars, saved)

    def _position(self, after_break: bool) -> Position | None:
        """Return the position to resume at. ``after_break`` continues past a ``break``."""
        if not self.saved:
            return None
        return Position.parse((after_break and self.saved["unbroken"]) or self.saved["position"])

    def _cursors(self, context: CursorContext) -> CursorRegistry:
        return CursorRegistry(context, self.rng)

    def _step_watchers(self) -> tuple[StepActivity, StepStart]:
        return StepActivity(), StepStart(self.rng)

    def _saved_vars(self, checkpoint: Source) -> dict[Any, Any]:
        return dict(self.read(checkpoint, checkpoint.manifest.ranks[0]["vars"]))
