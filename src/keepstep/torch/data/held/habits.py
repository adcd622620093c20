"""How the script iterates a held loader, so that the next launch knows each pass again.

The ``facts`` of a pass are stored with its place:

- ``sites``: the functions that have asked for it, and whether by ``for``.
- ``epoch`` and ``number``: which of that epoch's passes it is, if it was begun outside a step.
- ``in_head``: whether the code before an epoch's first step has begun it.
- ``is_generator`` and ``from_setup``: whether a generator has, and one that the set-up has made.
- ``nested``: whether it belongs to a wrapper that keepstep reads again.
- ``by_loop`` and ``stops``: whether a ``for`` draws from it, or code that handles its end.
- ``spans``: whether it was drawn from later than the step that began it.
- ``laps`` and ``counters``: its generator's earlier passes, and that generator's whole numbers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from keepstep.loop.cursor import Saved
from keepstep.loop.loop import Loop
from keepstep.objects.rng import RngStates
from keepstep.torch.data.held import counts, script
from keepstep.torch.data.held.passes import HeldIterator

_SET_UP = -1
_DRAWS_KEPT = 4
_MOST_AHEAD = 8
"""A first step that draws many more batches than the second has another reason."""


class Habits:
    """Takes note of how passes over one loader begin, and warns of ways that cannot be resumed."""

    def __init__(self, name: str, loop: Loop, warn: Callable[[str], None], saved: Saved | None):
        self.draws = 0
        self.exhausted_at: object = None
        self.remade_in: int | None = None
        """The last epoch whose first code has begun a pass."""
        self.ticked: set[tuple[int, int]] = set()
        """The passes of the current epoch whose loops have marked steps."""
        self._name, self._loop, self._warn = name, loop, warn
        self._count = _SET_UP, 0
        self._moved: dict[tuple[int, int], RngStates] = dict(saved["moved"]) if saved else {}
        """The random states that beginning a pass has left, in the set-up and in this epoch."""
        self._generator = 0, 0
        """The identity of the last generator's frame, and its number of earlier passes."""
        self._laps_skipped = 0
        self._thread = threading.get_ident()
        self._by_step: list[int] | None = None
        """The count of draws at each of the first steps, if a wrapper may be reading ahead."""
        self._is_checked = self._is_count_checked = False
        self._fed: object = None
        """The last step of a ``tick`` loop that has drawn from a pass after the step before it."""

    def save(self) -> Saved:
        own = {"remade_in": self.remade_in, "count": self._count, "ticked": set(self.ticked)}
        return {**own, "moved": self._moved}

    def rewind(self, saved: Saved) -> None:
        self.remade_in, self._count = saved["remade_in"], saved["count"]
        self.ticked, self._laps_skipped = set(saved["ticked"]), 0

    def of_new_pass(self, generators: Iterable[Any], nested: bool, is_old: bool = False) -> Saved:
        """Return the facts of a pass that the calling code begins, or has begun above the block."""
        loop, frame = self._loop, script.caller()
        is_generator = script.is_generator(frame)
        from_setup = is_generator and (is_old or any(each.gi_running for each in generators))
        is_first = loop.at_epoch_start and self.exhausted_at != loop.moment and not is_old
        epoch = loop.epoch if loop.in_epoch else None if loop.has_begun else _SET_UP
        number = self._count[1] if self._count[0] == epoch else 0
        return {
            "sites": [(frame.f_code.co_name, script.is_looping(frame))],
            "epoch": None if loop.in_step or is_old else epoch,
            "number": number,
            "in_head": is_first and not from_setup and (is_generator or not loop.in_step),
            "is_generator": is_generator,
            "from_setup": from_setup,
            "nested": nested,
            "began": loop.moment,
            "spans": is_old,
        }

    def note_pass(self, facts: Saved) -> None:
        if facts["in_head"]:
            self.remade_in = self._loop.epoch
        if (epoch := facts["epoch"]) is not None:
            self._count = epoch, facts["number"] + 1
            self.ticked = {each for each in self.ticked if each[0] == epoch}

    def wants_draws(self, facts: Saved, loader: Any) -> bool:
        has_workers = bool(getattr(loader, "num_workers", 0)) and not facts["nested"]
        return has_workers and facts["epoch"] is not None and facts["number"] < _DRAWS_KEPT

    def draws_of(self, facts: Saved) -> RngStates | None:
        return self._moved.get((facts["epoch"], facts["number"]))

    def note_draws(self, facts: Saved, before: RngStates, after: RngStates) -> None:
        kept = {k: v for k, v in self._moved.items() if k[0] in (_SET_UP, facts["epoch"])}
        moved = {name: state for name, state in after.items() if state != before.get(name)}
        self._moved = kept | {(facts["epoch"], facts["number"]): moved}

    def note_step(self, iterator: HeldIterator, is_nested: bool) -> None:
        """Note the first draw from ``iterator`` in a step."""
        facts, loop = iterator.facts, self._loop
        if iterator.moment is None:
            self._note_first_draw(iterator, is_nested)
        elif not (self._is_count_checked or is_nested):
            self._check_count()
        if iterator.moment == (loop.step - 1, False) and not is_nested:
            self._fed = loop.moment
        if facts["began"] != loop.moment:
            facts["spans"] = True
            if facts["by_loop"] and facts["epoch"] == loop.epoch and not loop.in_step:
                self.ticked.add((facts["epoch"], facts["number"]))
        if self._by_step is not None:
            self._by_step.append(self.draws)
            if len(self._by_step) == 3:
                (first, second, third), self._by_step = self._by_step, None
                if 0 < (second - first) - (third - second) <= _MOST_AHEAD:
                    self._warn_of_reading_ahead()

    def note_end(self) -> None:
        """Warn if the block ends between a draw and the ``tick`` of its step."""
        if self._fed == (self._loop.step, False) and self.exhausted_at != self._fed:
            self._warn(
                f"the loop was left after it had drawn a batch from {self._name}, and before "
                "run.tick(). If the run is given more steps later, it does not get that batch "
                "again: leave the loop right after run.tick(), or loop over run.batches()"
            )

    def is_laps_behind(self, saved: Saved) -> bool:
        """Return whether the calling generator needs an empty pass to count up to the saved one."""
        frame = script.caller()
        now, then = script.counters(frame), saved.get("counters", {})
        is_behind = any(now[name] < then[name] for name in now.keys() & then.keys())
        if is_behind and self._laps_skipped < saved["laps"] and script.is_looping(frame):
            self._laps_skipped += 1
            return True
        self._generator = id(frame), saved.get("laps", 0)
        return False

    def _note_first_draw(self, iterator: HeldIterator, is_nested: bool) -> None:
        frame, facts = script.caller(), iterator.facts
        if "by_loop" not in facts:
            laps = self._generator[1] + 1 if self._generator[0] == id(frame) else 0
            if script.is_generator(frame):
                self._generator = id(frame), laps
                facts.update(laps=laps, counters=script.counters(frame))
            stops = "StopIteration" in frame.f_code.co_names
            facts.update(by_loop=script.is_looping(frame), stops=stops)
        if self._is_checked or is_nested or facts["nested"]:
            return
        self._is_checked, original = True, iterator.original()
        if threading.get_ident() != self._thread:
            self._warn_of_reading_ahead()
        elif script.is_cycled(iterator if original is None else original):
            self._warn(
                f"itertools.cycle keeps the batches of its first pass over {self._name}, and a "
                "resume loses them. Use a generator that does `while True: yield from loader`"
            )
        elif script.is_generator(frame) and not script.only_passes_on(frame.f_code):
            self._by_step = []

    def _check_count(self) -> None:
        """Warn of a count that a resume cannot reach, in a pass that goes on over several steps."""
        self._is_count_checked = True
        if (frame := script.beyond_generators()) is not None and counts.is_counted_through_wrapper(
            frame
        ):
            self._warn(
                f"{frame.f_code.co_filename}:{frame.f_lineno}: this enumerate starts over "
                f"after a resume, while {self._name} continues from its place. Put it directly "
                "around the loader, as in tqdm(enumerate(loader)), or count with run.step"
            )

    def _warn_of_reading_ahead(self) -> None:
        self._warn(
            f"something reads ahead in {self._name}, and a resume loses the batches that it holds. "
            "Put the wrapper in state, as an object with __iter__, and iterate it only inside the "
            "with block; or give it to run.batches()"
        )


def may_continue(
    saved: Saved, new: Saved, habits: Habits, loop: Loop, epoch_restarts: bool
) -> bool:
    """Return whether the script asks for an iterator only because the restart has cost it its own.

    Otherwise the uninterrupted script would have begun a new pass here too.
    """
    if saved["nested"] or new["nested"]:
        return False
    if saved["from_setup"] or new["from_setup"]:
        return bool(new["is_generator"] and new["from_setup"])
    if not new["is_generator"] and script.fills_a_gap(script.caller()):
        return True
    if new["in_head"] and habits.remade_in == loop.epoch - 1:
        return False
    if epoch_restarts and saved["epoch"] == loop.epoch:
        return False
    is_set_up = not (loop.has_begun or loop.in_epoch)  # That of a tick loop is not replayed.
    return bool(saved["spans"] or saved.get("by_loop") or new["is_generator"] or is_set_up)
