"""The loops of a run: counting steps and epochs, and offering the boundaries between them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from keepstep._log import WarnOnce, warn_for_all
from keepstep.engine.frontend import Progress
from keepstep.engine.launch import Launch
from keepstep.errors import KeepstepError
from keepstep.loop.cursor import CursorRegistry
from keepstep.loop.for_loops import CallerLoop, Exit
from keepstep.loop.position import End, Position, Scope
from keepstep.loop.read_ahead import PassWatch, ReadAheadCheck
from keepstep.loop.replay import Replay
from keepstep.loop.steps import StepActivity, StepStart
from keepstep.objects.rng import RngSet
from keepstep.policy.intervals import is_by_epoch

_NO_EPOCHS = (
    "Every(epochs=) counts the epochs of run.epochs(), and these steps are in none, so it saves "
    "none of them. Loop over run.epochs(), or give Every(steps=)"
)
_BATCH_LOST = (
    "this loop was left before the step's work, and its loader's position is too large to keep at "
    "each step. If the run resumes from here, it skips that batch: break after the work instead"
)
_PAST_LOOPS = ("after", "end")


class Loop:
    """Implements ``run.epochs``, ``run.batches``, ``run.steps`` and ``run.tick`` over a ``Launch``.

    It tracks the script's ``Position``, also when a loop is left by ``break`` or by an exception.
    After a resume, ``replay`` decides which loops run until the script is back at that position.
    """

    def __init__(
        self,
        launch: Launch,
        rng: RngSet,
        cursors: CursorRegistry,
        mark: Callable[[bool], dict[str, Any]],
        replay: Replay | None,
        activity: StepActivity,
        start: StepStart,
        on_first_loop: Callable[[], None],
    ) -> None:
        self.is_cut_off = False
        """Whether an exception has left a step half done, and no whole one has followed."""
        self.has_steps_left = False
        """Whether a loop has offered a step that no earlier launch declined with a ``break``."""
        self._activity = activity
        self._steps_caller, self._epochs_caller = CallerLoop(), CallerLoop()
        self._start = start
        self._read_ahead = ReadAheadCheck()
        self._earlier_place: dict[str, Any] | None = None
        """Replaces the loader's position in a save, where its last batch is still unused."""
        self._failure: KeepstepError | None = None
        """The error of a save at a ``break``, where nothing can be raised. It is raised later."""
        self._launch = launch
        self._rng = rng
        self._cursors = cursors
        self._mark = mark
        self._on_first_loop: Callable[[], None] | None = on_first_loop
        self._replay = replay
        self._warn_once = WarnOnce(warn_for_all)
        at = replay.target if replay else None
        self.step, self.epoch, self.batch = (at.step, at.epoch, at.batch) if at else (0, 0, 0)
        self._epoch_began, self._bare = (at.epoch_began, at.bare) if at else (0, False)
        self._top = at.top.copy(done=0) if at else Scope(rng.get(), mark(False))
        self._broke_at = at.broke_at if at else []
        self._inner: Scope | None = None
        """The scope of the current epoch, if there is one. ``_top`` is that of the block."""
        self._kind = "tick"
        self._open_epochs: object = None
        self._open_steps: object = None
        self.break_position: Position | None = None
        """The position from which a later launch continues the loop that ``break`` last ended."""
        self._before_break: tuple[int, int] | None = None
        self._last_pass_broken = False
        self._is_seeking = False
        """Whether a loader is finding its place, or has failed to."""
        self._arrived: Position | None = None
        """The checkpoint's position, if the checkpoint was taken in the loop just entered."""
        self._first_step = self._last_loop_end = self.step
        launch.start_at(self.step)

    @property
    def replaying(self) -> bool:
        return self._replay is not None and not self._replay.over

    @property
    def in_epoch(self) -> bool:
        return self._inner is not None

    @property
    def in_step(self) -> bool:
        """Whether the script is inside ``run.batches`` or ``run.steps``."""
        return self._open_steps is not None

    @property
    def at_epoch_start(self) -> bool:
        """Whether the script is in an epoch, and has completed no step of it."""
        return self._inner is not None and self.shown_step == self._epoch_began

    @property
    def moment(self) -> tuple[int, bool]:
        """A value that is the same throughout a step, or the code between two loops of steps."""
        return self.step, self._open_steps is not None

    @property
    def has_begun(self) -> bool:
        """Whether the script is past its set-up."""
        return self._kind != "tick" or self.has_stepped

    @property
    def shown_step(self) -> int:
        """The value of ``run.step``. During a replay, it is what the script saw the first time."""
        return self._replay.step if self._replay and self.replaying else self.step

    @property
    def awaits_last_pass(self) -> bool:
        """Whether the run died after a pass outside any epoch, and the replay is not there yet."""
        if self._replay is None or self._replay.over or self._replay.target.loop != "after":
            return False
        top = self._replay.target.top
        return top.ends[top.done - 1].kind == "batches" and self._launch.past.left_at != self.step

    @property
    def current_step(self) -> int:
        """The step that work done now belongs to. Work after a loop belongs to its last step."""
        stepping = self._open_steps is not None or self._kind == "tick"
        return self.step - (not stepping and not (self._bare and self._kind == "epochs"))

    @property
    def resumed_past_last_step(self) -> bool:
        """Whether the resumed loop of steps had no step left, and none has been taken since."""
        if self._replay is None or self.has_stepped or self._open_steps is not None:
            return False
        was_in_loop = self._replay.target.loop in ("batches", "steps")
        return self._replay.arrived and was_in_loop and not self._is_seeking

    @property
    def resumed_after_loop(self) -> bool:
        """Whether the checkpoint is from the end of a loop, and no step has been taken since."""
        return bool(self._replay and self._replay.target.loop == "after" and not self.has_stepped)

    @property
    def resumed_in_first_epoch(self) -> bool:
        return bool(self._replay and self._replay.target.inner and not self._replay.target.epoch)

    @property
    def breaks_again_at_once(self) -> bool:
        """Whether this launch continued after a ``break``, and its first step broke out again."""
        continues = self._replay is not None and self._replay.after_break
        return continues and self.ended_by_break and self.step == self._first_step + 1

    @property
    def has_stepped(self) -> bool:
        """Whether this launch has completed a step."""
        return self.step > self._first_step

    @property
    def is_after_loop(self) -> bool:
        """Whether the script is past an outermost loop, and in no other."""
        return self._kind == "after" and not self.is_cut_off

    def where(self) -> Progress:
        return Progress(self.step, self.epoch, self.step > self._epoch_began)

    def epochs(self, count: int, caller: CallerLoop) -> Generator[int, None, None]:
        self._break_epochs()
        self._check_count("epochs", count, self.epoch)
        if not self._enter("epochs", self.epoch < count):
            return
        token = self._open_epochs = object()
        self._epochs_caller = caller
        self._launch.between_steps()
        while self.epoch < count:
            resumed = self._replay.enter_epoch() if self._replay and self.replaying else None
            self._inner = resumed or Scope(self._rng.get(), self._mark(True))
            self._last_pass_broken = False
            try:
                yield self.epoch
            except GeneratorExit:
                if self._open_epochs is token:
                    self._break_epochs()
                raise
            if self._open_epochs is not token:
                raise _abandoned("epochs")
            caller.exit = None
            self._end_epoch()
        self._open_epochs = None
        self._end_loop("epochs", broken=False)
        self._after_loop()

    def steps(self, count: int, caller: CallerLoop) -> Generator[int, None, None]:
        self._break_steps()
        self._check_count("steps", count, self.step)
        if self._enter("steps", self.step < count):
            self._begin()
            yield from self._count(range(self.step, count), lambda: self.step >= count, caller)

    def batches(
        self, loader: Iterable[Any], accumulate: int, seed: int | None, caller: CallerLoop
    ) -> Generator[Any, None, None]:
        self._break_steps()
        if not self._enter("batches", has_work=True):
            # Otherwise the epoch's next loader, if it has had no pass, would get this one's state.
            target = self._replay and self._replay.target
            is_between = target and (target.place is None or target.loop == "tick")
            if self.in_epoch and is_between:
                self._cursors.pass_over(loader, seed)
            return
        self._begin()
        at, slot = self._arrived, self._inner.done if self._inner else 0
        if at is None or at.place is None:
            source = self._cursors.open(loader, accumulate, seed, self.step, slot)
        else:
            self._is_seeking = True
            source = self._cursors.resume(loader, accumulate, seed, at.place, slot)
            self._is_seeking = False
            self._rng.set(at.rng)
            self._launch.between_steps()
        items = source if accumulate == 1 else iter(lambda: list(islice(source, accumulate)), [])
        yield from self._count(items, self._cursors.gave_last_batch, caller)

    def tick(self) -> None:
        if self._open_steps is not None:
            raise KeepstepError(
                f"run.tick() was called inside run.{self._kind}(), which counts the steps itself"
            )
        if self._replay is not None and not self._replay.over:
            self._replay.give_up()
        self._kind, self.break_position, self._before_break = "tick", None, None
        self.step, self.is_cut_off = self.step + 1, False
        if self._launch.step(self.step):
            if not self.in_epoch and is_by_epoch(self._launch.policy):
                self._warn_once(_NO_EPOCHS)
            if self.in_epoch and self._cursors.ticked_last_batch():
                self._launch.boundary(self.where(), is_last_step=True, in_epoch=True)
            else:
                self._launch.boundary(self.where())

    def arrive_at_ticks(self) -> None:
        """End the replay at the ``tick`` loop that the checkpoint was taken in."""
        assert self._replay is not None
        self._replay.arrive_at_ticks()
        self._launch.drop_request()
        self._launch.between_steps()

    def after_break(self) -> None:
        """Offer a boundary, as a loop has just been left early without an exception."""
        if self.breaks_again_at_once and self._launch.follows_a_finish:
            return  # This may be another experiment, which is refused as the block ends.
        try:
            self._after_loop(may_stop=False)
        except KeepstepError as error:
            self._failure = error

    def save_at_top(self) -> bool:
        """Take the requested checkpoint as of this step's start, if the step has done no work."""
        if self._open_steps is None or self.is_cut_off or self._activity.has_worked():
            return False
        if self._cursors.has_drawn() or not self._start.can_rewind():
            return False
        self._earlier_place = self._start.place
        try:
            with self._start.rewound():
                self._launch.save_requested(self.where())
        finally:
            self._earlier_place = None
        return True

    def leave(self) -> bool:
        """End the block normally. Return True if that leaves the state just as it was restored."""
        self._break_epochs()
        self._raise_failure()
        if self._replay is not None and self.replaying:
            return self._replay.leave(self._launch.past.left_at)
        if self._kind != "tick":
            self._kind = "end"
        return False

    def abandon(self) -> None:
        """End the block after an exception: what looked like a ``break`` completed nothing."""
        self._open_epochs = self._open_steps = None
        self._last_loop_end = sys.maxsize
        if self._before_break is not None:
            self.step, self.epoch = self._before_break

    def export(self) -> dict[str, Any]:
        """Return the loop's part of the rank state. ``break_position`` is under ``unbroken``."""
        position = self._position()
        if self._kind == "batches":
            position = replace(position, place=self._earlier_place or self._cursors.place())
        if self._kind == "tick" and self.in_epoch:
            position = replace(position, place=self._cursors.tick_place())
        if self._kind == "after":  # The code after the loop runs again.
            position = replace(position, rng=self._top.ends[self._top.done - 1].rng)
        break_position = self.break_position if self._kind in _PAST_LOOPS else None
        if break_position and break_position.loop == "batches" and break_position.place is None:
            # Only once, as exporting the loaders drains their workers.
            place = self._cursors.place(left=True)
            self.break_position = break_position = replace(break_position, place=place)
        return {
            "position": position.export(),
            "unbroken": break_position and break_position.export(),
            "activity": self._activity.export(),
            "loaders": self._cursors.export(in_own_loop=self._kind in ("steps", "tick")),
        }

    @property
    def ended_by_break(self) -> bool:
        return self.break_position is not None

    def _check_count(self, unit: str, count: int, done: int) -> None:
        if 0 < count <= done and not (self.replaying and self._launch.resumed):
            self._warn_once(
                f"run.{unit}({count}) has nothing to do: it counts {unit} in the whole run, "
                "those of earlier loops and of init_from included"
            )

    def _enter(self, kind: str, has_work: bool) -> bool:
        """Enter a loop. Return False if it had ended before the restart, and must not run."""
        self._raise_failure()
        on_first_loop, self._on_first_loop = self._on_first_loop, None
        if on_first_loop is not None and not self.has_stepped:
            on_first_loop()
        scope = self._inner or self._top
        self._arrived = None
        if self._replay is not None and self.replaying:
            self._launch.drop_request()  # The launch that first ran this code has saved for it.
            runs = self._replay.enter_loop(kind, scope.done, self.in_epoch, has_work)
            self._launch.stop_if_asked(self.step)
            if not runs:
                scope.done += 1
                if self.resumed_after_loop and not self.replaying:
                    self._kind = "after"
                return False
            self._arrived = self._replay.target if self._replay.arrived else None
        self._kind, self.break_position, self._before_break = kind, None, None
        is_new = self._replay is not None and self._replay.target.loop in _PAST_LOOPS
        self.has_steps_left |= is_new and has_work and kind != "batches"
        return True

    def _begin(self) -> None:
        self._launch.between_steps()
        if self._arrived is None:
            self.batch = 0
            if not self.in_epoch and is_by_epoch(self._launch.policy):
                self._warn_once(_NO_EPOCHS)
            if not self.is_cut_off:
                self._launch.boundary(self.where(), is_last_step=False, entering=True)

    def _count(
        self, items: Iterable[Any], was_last: Callable[[], bool | None], caller: CallerLoop
    ) -> Iterator[Any]:
        """Yield ``items``, and count a step each time the script comes back for another."""
        token = self._open_steps = object()
        launch, activity, self._steps_caller = self._launch, self._activity, caller
        caller.enter_from(inspect.currentframe())
        may_save = caller.may_save and launch.is_alone
        looks_back = may_save or caller.may_break_early
        place = self._cursors.place if self._kind == "batches" else lambda: None
        activity.begin_loop(may_ask=looks_back)
        launch.expect_scores(caller.may_score)
        self._start.forget()
        if looks_back:
            self._start.keep(place, may_save)
        watch = self._read_ahead.begin(inspect.currentframe()) if self._kind == "batches" else None
        try:
            for item in items:
                yield item
                if watch is not None and not self._check_wrapper(watch):
                    watch = None
                if self._open_steps is not token:
                    raise _abandoned("batches() or run.steps")
                self.step += 1
                self.batch += 1
                self.is_cut_off, caller.exit = False, None
                activity.end_step()
                if launch.step(self.step):
                    launch.boundary(
                        self.where(),
                        is_last_step=self._is_last_step(was_last()),
                        in_epoch=self.in_epoch,
                    )
                if looks_back:
                    self._start.keep(place, may_save)
        except BaseException as error:
            if self._open_steps is token:
                if launch.signalled and self._cursors.lost_a_worker(error):
                    launch.boundary(self.where())
                self._break_steps(in_step=isinstance(error, GeneratorExit))
            raise
        self._close_steps(broken=False)
        self._after_loop()

    def _check_wrapper(self, watch: PassWatch) -> bool:
        """Refuse a new run if a wrapper reads ahead of its steps. Return whether to check again."""
        if self._activity.has_worked(is_idle=True) and not watch.is_in_other_thread:
            return False
        if (message := watch.finding(inspect.currentframe())) is None:
            return watch.is_undecided
        is_new = self._launch.resumed is None and self._launch.saved_step is None
        if is_new and not watch.is_in_other_thread:  # There, an error may leave the script waiting.
            raise KeepstepError(message)
        self._warn_once(message)
        return False

    def _after_loop(self, may_stop: bool = True) -> None:
        """Offer a save at the end of an outermost loop, as the code after it may fail."""
        if self._inner is not None or self._open_steps is not None or self._launch.is_forked:
            return
        if self.step > self._last_loop_end and not (self.is_cut_off or self._launch.has_stopped):
            self._kind, self._last_loop_end = "after", self.step
            self._launch.boundary(self.where(), loop_ended=True, may_stop=may_stop)

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _is_last_step(self, was_last: bool | None) -> bool | None:
        """Return whether this step was the loop's last, or None if a ``break`` may end the loop."""
        may_break = bool(self._broke_at) and self._broke_at[-1] >= 0
        return None if may_break and not was_last else was_last

    def _close_steps(self, broken: bool) -> None:
        self._open_steps, self._last_pass_broken = None, broken
        self._launch.expect_scores(False)
        if self._replay is not None and self._arrived is not None:
            self._replay.check_length(self.batch)
        self._broke_at = [*self._broke_at[-1:], self.batch if broken else -1]
        if self.in_epoch and self.batch and self._launch.saved_step == self.step:
            self._launch.outdate()
        self._cursors.close()
        self._end_loop(self._kind, broken)

    def _break_steps(self, in_step: bool = True) -> None:
        """End the open loop of steps early.

        The current step counts if it has done work, and no exception has cut it off.
        """
        if self._open_steps is None:
            return
        self._before_break = self.step, self.epoch
        how = self._steps_caller.exit or self._steps_caller.unseen_exit()
        how = how or Exit(is_cut_off=self._activity.lacks_updates())
        self.is_cut_off |= in_step and how.is_cut_off
        has_worked = (how.is_last and not how.is_idle) or self._activity.has_worked(how.is_idle)
        counts = in_step and has_worked and not how.is_cut_off
        if counts:
            self.is_cut_off = False
            self.step += 1
            self.batch += 1
            self._launch.step(self.step)
        self.break_position = self._position()
        if not counts and self._start.rng is not None:
            self.break_position = replace(
                self.break_position, rng=self._start.rng, place=self._start.place
            )
        elif not (counts or how.raised) and self._kind == "batches" and self._start.is_too_slow:
            self._warn_once(_BATCH_LOST)
        self._close_steps(broken=True)

    def _break_epochs(self) -> None:
        """End the open loop of epochs early, and count the current epoch if it is complete."""
        self._break_steps()
        if self._open_epochs is None:
            return
        inner, self._open_epochs = self._inner, None
        self._before_break = self._before_break or (self.step, self.epoch)
        if inner is not None and not self._last_pass_broken and not self.replaying:
            # A break after the batch loop completes the epoch. One before that loop does not.
            has_steps = bool(inner.done or self.step > self._epoch_began)
            how = self._epochs_caller.exit or Exit()
            completed = has_steps or (self._bare and not (how.is_cut_off or how.is_idle))
            self.is_cut_off |= how.is_cut_off and not has_steps and (self._bare or not self.epoch)
            if completed:
                self._count_epoch(inner)
            self._inner, self._kind = None, "epochs"
            position = self._position()
            self.break_position = position if completed else replace(position, rng=inner.start)
        self._inner = None
        self._end_loop("epochs", broken=True)

    def _end_epoch(self) -> None:
        self._break_steps()
        if self._replay is not None and self.replaying:
            self._replay.give_up()
        assert self._inner is not None
        self._count_epoch(self._inner)
        self._inner, self._kind = None, "epochs"
        self.break_position = self._before_break = None
        self.is_cut_off = False  # The script has chosen to train on.
        self._launch.between_steps()
        self._launch.boundary(self.where(), epoch_ended=True)

    def _count_epoch(self, inner: Scope) -> None:
        """Count an epoch. One that has marked no step counts as a step too."""
        self._bare = not inner.done and self.step == self._epoch_began
        if self._bare:
            self.step += 1
            self._launch.step(self.step)
        self.epoch += 1
        self.batch, self._epoch_began = 0, self.step

    def _end_loop(self, kind: str, broken: bool) -> None:
        (self._inner or self._top).end_loop(End(kind, broken, self._rng.get(), self.step))
        self._kind = kind

    def _position(self) -> Position:
        return Position(
            loop=self._kind,
            step=self.step,
            epoch=self.epoch,
            batch=self.batch,
            epoch_began=self._epoch_began,
            bare=self._bare,
            broke_at=self._broke_at,
            top=self._top.copy(),
            inner=self._inner and self._inner.copy(),
            rng=self._rng.get(),
        )


def _abandoned(loop: str) -> KeepstepError:
    return KeepstepError(
        f"this run.{loop}() loop ended when another began, or when the run was left. Loops nest "
        "only inside run.epochs(); for two loaders at once, write run.batches(zip(a, b))"
    )
