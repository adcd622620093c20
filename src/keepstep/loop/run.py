"""``BaseRun``: the loops, saves and lifetime of a run, for any framework."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

from keepstep._arguments import argument_error, require_int
from keepstep.engine.metrics import MetricTracker, checked_metrics
from keepstep.engine.settings import Settings
from keepstep.engine.start import start_launch
from keepstep.errors import ArgumentError, KeepstepError
from keepstep.loop.for_loops import CallerLoop, Iteration
from keepstep.loop.loop import Loop
from keepstep.loop.messages import explain_error_after_loop, warn_of_cut_off_step
from keepstep.loop.script.source import decides_a_loop
from keepstep.loop.state import LoopState
from keepstep.rundir.reader import CheckpointReader
from keepstep.storage import open_storage
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock

T = TypeVar("T")
R = TypeVar("R", bound="BaseRun")


class BaseRun(ABC):
    """A context manager whose loops resume exactly. A framework's ``Run`` supplies the state."""

    _clock = Clock()

    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._storage, self._settings = storage, settings
        self._scores = MetricTracker(settings.retention.metrics)
        self._vars: dict[Any, Any] = {}
        self._stage = "new"
        self._has_quit = self._has_steps = self._has_ticked = False
        self._pass_made_at: int | None = None
        """The step at which ``batches`` was last called for a pass that starts at its beginning."""
        self._resumed_from: int | None = None

    @abstractmethod
    def _open_state(self, closing: ExitStack) -> LoopState:
        """Make the front end, before anything is restored. ``closing`` runs as the block ends."""

    def _check_loader(self, loader: object, seed: object) -> None:
        if seed is not None:
            raise ArgumentError("run.batches(seed=) needs a torch DataLoader")

    @property
    def step(self) -> int:
        """The number of steps completed in the whole run."""
        if self._stage == "new":
            return 0
        if (
            self._stage == "open"
            and self._loop.awaits_last_pass
            and decides_a_loop(sys._getframe(1))
        ):
            # The loop goes round as it did before that pass, so that the replay gets to its end.
            return self._loop.step - self._loop.batch
        return self._loop.shown_step if self._stage == "open" else self._loop.step

    @property
    def epoch(self) -> int:
        """The number of epochs completed. Only ``run.epochs`` counts epochs."""
        return 0 if self._stage == "new" else self._loop.epoch

    @property
    def batch(self) -> int:
        """The number of steps completed in the current ``run.batches`` loop.

        Unlike a count from ``enumerate``, it survives a resume. Give it to ``enumerate`` as
        ``start``.
        """
        if self._stage == "new" or self._loop.step == self._pass_made_at:
            return (
                0  # ``enumerate(run.batches(...), start=run.batch)`` asks before the loop begins.
            )
        return self._loop.batch

    @property
    def resumed_from(self) -> int | None:
        """The step that this launch resumed from, or None if it started afresh.

        It is 0 after ``init_from`` has read a file that records only its epoch.
        """
        return self._resumed_from

    @property
    def vars(self) -> dict[Any, Any]:
        """A dict that is saved and restored, for values such as running totals and best scores."""
        return self._vars

    @vars.setter
    def vars(self, values: Mapping[Any, Any]) -> None:
        values = dict(values)
        self._vars.clear()
        self._vars.update(values)

    @property
    def stats(self) -> dict[str, float]:
        """The measurements so far, as a flat dict: the interval, the costs and where time went.

        Times are in seconds, and ``interval`` is in steps. It reads no file, so a script can log it
        at every step.
        """
        return {} if self._stage == "new" else self._launch.stats()

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """Yield the numbers of the epochs that are still to do, counting from 0.

        An epoch that marks no step counts as one step.

        Args:
            n: The number of epochs in the whole run. Without it the loop never ends by itself.
        """
        loop = self._entered("epochs")
        n = sys.maxsize if n is None else n
        count = require_int("run.epochs(n)", n, "epochs", least=0)
        self._state.script.trace(self, sys._getframe(1))
        return self._iteration(partial(loop.epochs, count))

    @overload
    def batches(  # type: ignore[overload-overlap]
        self, loader: Iterable[T], accumulate: Literal[1] = 1, *, seed: int | None = None
    ) -> Iterator[T]: ...
    @overload
    def batches(
        self, loader: Iterable[T], accumulate: int, *, seed: int | None = None
    ) -> Iterator[list[T]]: ...
    def batches(
        self, loader: Iterable[Any], accumulate: int = 1, *, seed: int | None = None
    ) -> Iterator[Any]:
        """Yield the batches of this epoch that are still to do. Each yield is one step.

        Args:
            loader: A DataLoader, or any other iterable.
            accumulate: Above 1, lists of this many batches are yielded, and the last list of an
                epoch may be shorter.
            seed: If given, each batch of a map-style DataLoader is made with random numbers that
                depend only on this seed and the batch's position. The batches then differ from
                those of the plain loader, but are the same for any number of workers.
        """
        loop = self._entered("batches")
        accumulate = require_int("run.batches(accumulate=)", accumulate, "batches")
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            accepted = "a DataLoader or any iterable"
            raise argument_error("run.batches(loader)", accepted, loader, of_type=True)
        self._check_loader(loader, seed)
        seed = None if seed is None else int(seed)
        self._state.script.trace(self, sys._getframe(1), loader)
        self._report_lines()
        self._pass_made_at = None if loop.replaying else loop.step
        return self._iteration(partial(loop.batches, loader, accumulate, seed))

    def steps(self, n: int) -> Iterator[int]:
        """Yield the numbers of the steps that are still to do, counting from 0.

        Args:
            n: The number of steps in the whole run, including those of earlier loops.
        """
        loop = self._entered("steps")
        count = require_int("run.steps(n)", n, "steps", least=0)
        self._state.script.trace(self, sys._getframe(1))
        self._report_lines()
        return self._iteration(partial(loop.steps, count))

    def tick(self) -> None:
        """Mark the end of a step, in a loop that uses neither ``batches`` nor ``steps``."""
        if self._stage != "open":
            raise _outside("tick")
        if not self._has_ticked:
            self._has_ticked = True
            self._state.script.trace(self, sys._getframe(1))
        self._loop.tick()

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Ask for a checkpoint at the end of the current step or epoch.

        Args:
            metrics: Numbers by name, which ``Best`` chooses by. They describe the weights as they
                are now, so give them after the step's last update. If they are given before a
                step's work, the checkpoint is taken at once, as of that step's start.
        """
        loop = self._entered("save")
        checked = checked_metrics(metrics)
        is_judged = checked and not loop.replaying
        self._launch.request(checked, self._state.same_weights() if is_judged else None)
        if checked:
            self._scores.note(checked)
            self._scores.warn_of_missing(f"run.save() was given only {sorted(checked)}")
            loop.save_at_top()

    def wait(self) -> None:
        """Return when every checkpoint that was taken or asked for is durable in ``directory``.

        It raises if a save fails, or if a requested checkpoint cannot be taken because a step or an
        epoch is half done. In that case, call it at the top of the next one.
        """
        if self._stage != "open":
            return
        self._launch.wait()
        if self._launch.requested and not self._loop.replaying:
            self._save_now()
            self._launch.wait()

    def __enter__(self: R) -> R:
        if self._stage != "new":
            raise KeepstepError("a Run is entered once: make a new one")
        with ExitStack() as closing:
            self._state = state = self._open_state(closing)
            state.script.enter(sys._getframe(1))
            self._launch = start_launch(
                self._storage, self._settings, self._clock, state, state.coordinator
            )
            closing.push(self._close_launch)
            self._loop = state.start(self._launch, self._clock, closing)
            self._resumed_from = self._loop.step if state.has_resumed else None
            closing.push(self._finish)
            self._closing = closing.pop_all()
        self._stage = "open"
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stage = "left"
        self._closing.__exit__(kind, error, traceback)

    def _entered(self, member: str) -> Loop:
        if self._stage != "open":
            raise _outside(member)
        self._state.var_names.update(self._vars)
        return self._loop

    def _report_lines(self) -> None:
        """Refuse a new run whose script would not resume exactly. Warn one that has trained."""
        is_first, self._has_steps = not self._has_steps, True
        if is_first and self._launch.resumed is None and not self._loop.has_stepped:
            self._state.script.refuse(self._state.on_any_rank)
        self._state.script.warn_of_lines()

    def _iteration(self, items: Callable[[CallerLoop], Generator[T, None, None]]) -> Iterator[T]:
        caller = CallerLoop()
        return Iteration.of(items(caller), caller, self._loop.after_break)

    def _save_now(self) -> None:
        """Take the requested save if the state is still as at a boundary. Otherwise raise."""
        launch, loop = self._launch, self._loop
        if loop.save_at_top():
            return
        newest = launch.newest
        if loop.is_after_loop and launch.is_alone and newest and newest.step == loop.step:
            stored = CheckpointReader(open_storage(newest.path), "")
            if self._state.is_unchanged(stored):
                return launch.save_requested(loop.where())
        raise KeepstepError(
            "run.wait() cannot wait for the checkpoint that run.save() has asked for, as that is "
            "taken only once this step or epoch has ended. Call run.wait() at the top of the next "
            "one, after run.tick(), or use the checkpoint after the with block"
        )

    def _finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """End the block: take the final save, unless there is an error or nothing new to save."""
        launch, loop = self._launch, self._loop
        # A script may well end with sys.exit(0), once it is past its loops.
        quits = isinstance(error, SystemExit) and not error.code and not launch.is_forked
        self._has_quit = quits and (loop.is_after_loop or (loop.replaying and not loop.in_epoch))
        if error is not None and not self._has_quit:
            explain_error_after_loop(error, loop, launch)
            loop.abandon()
            return
        was_after_loop, as_restored = loop.is_after_loop, loop.leave()
        is_idle = not (loop.has_stepped or loop.has_steps_left)
        if launch.follows_a_finish and (is_idle or loop.breaks_again_at_once):
            launch.wait()  # The ranks can communicate only while no save is under way.
            self._state.refuse_other_experiment(self._storage.root)
        self._warn_of_omissions()
        if loop.replaying and not as_restored:
            as_restored = self._state.is_unchanged()
        is_saved = as_restored and launch.resumed is not None
        if was_after_loop and not launch.requested:
            is_saved = self._is_as_at_loop_end()
        is_untrained = loop.ended_by_break and not loop.step
        has_news = launch.requested or not (is_saved or is_untrained)
        launch.finish(loop.where(), save=has_news and not loop.is_cut_off)

    def _is_as_at_loop_end(self) -> bool:
        """Return whether the checkpoint from the end of the last loop can be the final one."""
        if self._loop.resumed_after_loop:
            return self._launch.resumed is not None and self._state.is_unchanged()
        stored = self._launch.saved_at_loop_end(self._loop.step)
        return stored is not None and self._state.is_unchanged(stored)

    def _warn_of_omissions(self) -> None:
        launch, loop = self._launch, self._loop
        if loop.is_cut_off and not launch.has_stopped:
            warn_of_cut_off_step(loop, launch.saved_step)
        elif not loop.step:
            self._state.warn_of_unmarked_steps()
        if launch.resumed is None and launch.holds_lock and loop.has_stepped:
            self._scores.warn_of_missing("run.save() was never given metrics")

    def _close_launch(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = getattr(self, "_loop", None)
        has_quit = self._has_quit and isinstance(error, SystemExit) and not error.code
        self._launch.close(loop.step if loop else 0, None if has_quit else error)


def _outside(member: str) -> KeepstepError:
    return KeepstepError(f"run.{member}() works only inside the block: `with Run(...) as run:`")
