"""One loader that keepstep holds, and whose place is saved however the script iterates it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from keepstep.loop.cursor import Saved
from keepstep.loop.loop import Loop
from keepstep.objects.rng import RngStates
from keepstep.torch import private
from keepstep.torch.data.cursor import LoaderContext
from keepstep.torch.data.held import counts, script
from keepstep.torch.data.held.habits import Habits, may_continue
from keepstep.torch.data.held.passes import HeldIterator, Lane
from keepstep.torch.data.observer import LoaderObserver
from keepstep.torch.data.parts import Snapshot
from keepstep.torch.data.search import find_generators, is_one_shot, parts_of
from keepstep.torch.rng import CpuRngSet, TorchRngSet


@dataclass
class Holding:
    """What all the held loaders of a run share."""

    context: LoaderContext
    observer: LoaderObserver
    loop: Loop
    rewind: Callable[[Saved], None]
    """Sets other held loaders to saved states, by name."""
    keep_vars: Callable[[], Callable[[], None]]
    """Returns a function that undoes later changes to ``run.vars``."""
    ticks: Saved | None
    """The pass that the checkpoint's ``tick`` loop runs over. Empty if there is no such pass."""
    generators: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    """The Python generators that the set-up has made."""
    after_set_up: Snapshot = field(default_factory=dict)
    """The parts of the loaders as the replayed set-up has left them."""
    turns: Iterator[int] = field(default_factory=itertools.count)
    drawn_at: object = None
    """When the script itself last drew from a held loader."""


class HeldLoader:
    """Gives the script iterators of one loader, saves their places, and resumes them.

    A saved pass is resumed at its first draw, through the iterator that replayed code has made, or
    else through the one that the script asks for next.
    """

    def __init__(self, name: str, loader: Any, holding: Holding, checkpoint: Saved | None) -> None:
        self.name = name
        self.loader = weakref.ref(loader)
        self.habits = Habits(
            name, holding.loop, holding.context.warn, checkpoint and checkpoint["habits"]
        )
        self._holding, self._loop, self._context = holding, holding.loop, holding.context
        self._rng = TorchRngSet(self._context.registered, self._context.devices)
        self._is_persistent = bool(getattr(loader, "persistent_workers", False))
        self._lanes = [self._lane(None)]
        self._after_laps: Callable[[], None] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether it is this loader's own cursor that iterates it now."""
        drawing = self._context.drawing
        return bool(drawing) and drawing[-1].loader() is self.loader()

    def iterators(self) -> list[HeldIterator]:
        return [each for lane in self._lanes if (each := lane.iterator) is not None]

    def save(self, lasting: bool = False) -> Saved:
        return {"lanes": [lane.save(lasting) for lane in self._lanes], "habits": self.habits.save()}

    def rewind(self, saved: Saved) -> None:
        """Go to a saved state, and point the script's iterators at the passes in it."""
        iterators = self.iterators()
        for iterator in iterators:
            iterator.end()
        for lane in self._lanes:
            lane.release()
        self._lanes = [self._lane(each) for each in saved["lanes"]]
        self.habits.rewind(saved["habits"])
        for is_strict in (True, False):
            for lane in self._lanes:
                sites = lane.pending["facts"]["sites"] if lane.pending else None
                for iterator in iterators if sites and lane.iterator is None else ():
                    is_alike = not is_strict or iterator.facts["sites"][0] in (sites or ())
                    if iterator.lane is None and is_alike:
                        lane.give_to(iterator)
                        break

    def close(self) -> None:
        """Let go of the lanes. An iterator that the script still has keeps its own."""
        self._lanes = []

    def free_lane(self) -> tuple[int, Lane]:
        """Return a lane for a new pass. Persistent workers have only one, as in torch."""
        free = (lane for lane in self._lanes if self._is_persistent or lane.is_free)
        if (lane := next(free, None)) is None:
            self._lanes.append(lane := self._lane(None))
        self._drop_pending(lane)
        if not self._is_persistent and (earlier := lane.iterator) is not None:
            earlier.end()
        lane.close()
        return self._lanes.index(lane), lane

    def lane_to_resume(self, number: int) -> tuple[int, Lane]:
        """Return the lane in which ``run.batches`` continues its pass."""
        if number >= len(self._lanes):
            return self.free_lane()
        self._lanes[number].pending = None
        return number, self._lanes[number]

    def iterate(self) -> HeldIterator:
        """Do what ``iter(loader)`` does."""
        self._note_wrapper()
        facts = self.habits.of_new_pass(self._holding.generators, self._is_in_wrapper())
        same = self._lanes[0].iterator if self._is_persistent else None
        iterator = HeldIterator(self._draw, self.loader()) if same is None else same
        iterator.moment = None
        iterator.counted = 0 if counts.is_counted(script.caller()) else None
        if (lane := self._saved_pass_for(facts)) is not None:
            lane.give_to(iterator)
            iterator.facts["sites"] = [*facts["sites"], *iterator.facts["sites"]][:4]
            self._reset_parts(facts)
            return iterator
        self.habits.note_pass(facts)
        iterator.facts = facts
        if self._is_ticked(facts, "ended"):
            iterator.end()
            return iterator
        lane = self.free_lane()[1]
        lane.give_to(iterator)
        before = self._rng.get() if self.habits.wants_draws(facts, self.loader()) else None
        after = self.habits.draws_of(facts) if self._loop.replaying else None
        if before is not None and after is not None:  # Its workers would load batches in vain.
            iterator.begin = partial(self._begin_late, lane, before)
            self._rng.set(after)
        else:
            iterator.source = lane.open(self.loader(), 1, None, 0, 0)
            if before is not None:
                self.habits.note_draws(facts, before, self._rng.get())
        if self._is_ticked(facts, "iter"):
            self._loop.arrive_at_ticks()
        return iterator

    def join(self, original: Any) -> None:
        """Take over one of torch's iterators, which the script has made above the block."""
        self._note_wrapper()
        waiting = [lane for lane in self._lanes if lane.pending and lane.iterator is None]
        place = waiting[0].pending["place"] if waiting and waiting[0].pending else None
        if self._loop.replaying and (not waiting or (place and place.get("joined"))):
            for watcher in self._context.parts.of(self.loader()).values():
                watcher.is_used = True
            return  # It can only go forward, so it waits for its last position.
        running = private.RunningPass(original)
        iterator = self._lanes[0].iterator if self._is_persistent else None
        if iterator is None:
            iterator = HeldIterator(self._draw, self.loader())
            iterator.facts = self.habits.of_new_pass(self._holding.generators, False, is_old=True)
            if waiting:
                waiting[0].give_to(iterator)
            elif self._is_persistent and self._lanes[0].carried():
                iterator.end()  # A later pass has taken its workers.
            else:
                (lane := self.free_lane()[1]).give_to(iterator)
                iterator.source = lane.open(self.loader(), 1, None, 0, 0, running=running)
        iterator.original = weakref.ref(original)
        running.redirect(lambda: next(running if self.is_busy else iterator))

    def _draw(self, iterator: HeldIterator) -> Any:
        if self._context.drawing:
            self._note_wrapper()
        else:
            self._holding.drawn_at = self._loop.moment
        if iterator.moment != self._loop.moment:
            self._note_step(iterator)
        self.habits.draws += 1
        if iterator.source is None:
            source = iterator.begin() if iterator.begin else self._resume(iterator)
            if iterator.counted is not None and iterator.lane is not None:
                iterator.count_up_to(iterator.lane.taken)
            iterator.source, iterator.begin = source, None
        if iterator.counted is not None:
            iterator.counted += 1
        try:
            return next(iterator.source)
        except StopIteration:
            self.habits.exhausted_at = self._loop.moment
            if iterator.lane is not None and not iterator.lane.is_loops:
                iterator.lane.close()
            raise
        except Exception:
            if iterator.lane is not None:
                iterator.lane.count_failure()
            raise

    def _note_step(self, iterator: HeldIterator) -> None:
        """Note the first draw of a step."""
        if self._is_ticked(iterator.facts, "next"):
            self._loop.arrive_at_ticks()
        self.habits.note_step(iterator, is_nested=bool(self._context.drawing))
        iterator.moment, iterator.turn = self._loop.moment, next(self._holding.turns)

    def _is_ticked(self, facts: Saved, when: str) -> bool:
        """Return whether a replay has come to a pass of the checkpoint's ``tick`` loops."""
        ticks = self._holding.ticks
        if not (ticks and self._loop.replaying and self._loop.in_epoch):
            return False
        return facts["epoch"] == self._loop.epoch and (self.name, facts["number"]) in ticks[when]

    def _is_in_wrapper(self) -> bool:
        drawing = self._context.drawing
        return bool(drawing) and not is_one_shot(drawing[-1].loader())

    def _note_wrapper(self) -> None:
        """Give each cursor that is drawing through this loader the state to read again from."""
        for cursor in self._context.drawing:
            if cursor.reads_again and self.name not in cursor.inner:
                cursor.parts.include(self.loader())
                cursor.inner[self.name] = self.save(lasting=True)

    def _saved_pass_for(self, facts: Saved) -> Lane | None:
        """Return the lane of the saved pass that a new iterator stands for, if there is one."""
        for lane in self._lanes:
            if lane.pending is None or lane.iterator is not None:
                continue
            saved = lane.pending["facts"]
            if self._after_laps is not None:
                return lane
            if facts["sites"][0] not in saved["sites"]:
                continue
            if may_continue(saved, facts, self.habits, self._loop, self._holding.ticks == {}):
                return lane
            if facts["from_setup"] or not saved["from_setup"]:
                self._drop_pending(lane)
        return None

    def _drop_pending(self, lane: Lane) -> None:
        place = lane.pending["place"] if lane.pending else None
        if place is not None and self._is_persistent:  # What they had read ahead has moved them.
            self._resume_at(lane, place, None)
            lane.close()
        lane.pending = None

    def _reset_parts(self, facts: Saved) -> None:
        """Undo what the code before the script's loop, which has run again, has set in the data."""
        if self._loop.replaying or self._context.drawing:
            return
        if facts["is_generator"] or facts["sites"][0][1]:
            names = script.caller().f_code.co_names
            for watcher in self._context.parts.of(self.loader()).values():
                watcher.reset(lambda name: any(name.strip("_") in each for each in names))

    def _begin_late(self, lane: Lane, before: RngStates) -> Iterator[Any]:
        with self._rng.preserved():
            self._rng.set(before)
            return lane.open(self.loader(), 1, None, 0, 0)

    def _resume(self, iterator: HeldIterator) -> Iterator[Any]:
        lane = iterator.lane
        if lane is None or lane.pending is None:
            return iter(())
        saved, original = lane.pending, iterator.original()
        if self.habits.is_laps_behind(saved["facts"]):
            self._after_laps = self._after_laps or self._keep_all()
            iterator.end()
            return iter(())
        if self._after_laps is not None:
            undo, self._after_laps = self._after_laps, None
            undo()
        lane.pending, place = None, saved["place"]
        running = None if original is None else private.RunningPass(original)
        if running is not None and not (place and place.get("joined")):
            running.stop_unless_persistent()
            running = None
        return iter(()) if place is None else self._resume_at(lane, place, running)

    def _resume_at(
        self, lane: Lane, place: Saved, running: private.RunningPass | None
    ) -> Iterator[Any]:
        loader = self.loader()
        if running is not None and running.ordered != place["joined"][0]:
            # The replayed set-up has taken it further, and its samplers with it.
            own = self._context.parts.of(loader).keys() & self._holding.after_set_up.keys()
            parts = {key: self._holding.after_set_up[key] for key in own}
            place = {**place, "parts": parts, "belongings": {}}
        # A generator that is shared may have moved on since the restore.
        found = find_generators(parts_of(loader)).items()
        shared = {path: each for path, each in found if self._context.parts.has_restored(each)}
        with self._rng.preserved(), CpuRngSet(shared).preserved():
            if not place["exhausted"]:
                self._holding.rewind(place.get("inner", {}))
            return lane.resume(loader, 1, None, place, 0, running=running)

    def _keep_all(self) -> Callable[[], None]:
        """Return a function that undoes what a generator does between its empty passes."""
        rng, undo_vars = self._rng.get(), self._holding.keep_vars()
        watchers = self._context.parts.of(self.loader()).values()
        snapshots = [(watcher, watcher.snapshot()) for watcher in watchers]

        def undo() -> None:
            for watcher, snapshot in snapshots:
                watcher.go_to(snapshot)
            undo_vars()
            self._rng.set(rng)

        return undo

    def _lane(self, saved: Saved | None) -> Lane:
        return Lane(self._context, self._holding.observer, saved)
