"""Calling the user's ``on_save`` function with new checkpoints, on a thread of its own."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from keepstep._log import log, warn
from keepstep.policy.retention import Retention
from keepstep.rundir.catalog import Checkpoint

OnSave = Callable[[Checkpoint], object]
_Order = tuple[float, ...]


class SaveCallback:
    """A ``Consumer`` that makes one call at a time, in the order of the saves.

    It skips to the newest checkpoint, but owes a call to each one that ``Best`` or ``Milestones``
    keeps. A call that a killed launch still owed, or owed to its final checkpoint, is made up for.
    """

    def __init__(self, call: OnSave, retention: Retention) -> None:
        self._call, self._retention = call, retention
        self._changed = threading.Condition()
        self._offered: Mapping[str, Checkpoint] = {}
        self._calling: str | None = None
        self._launch = 0
        self._done: _Order = (math.inf,)
        self._ended = False

    @property
    def done(self) -> tuple[int, int]:
        """The launch and the step of the last checkpoint that needs no more calls."""
        return int(self._done[0]), int(self._done[1])

    def resume(self, launch: int, done: tuple[int, ...] | None) -> None:
        """Continue from ``done`` of the previous launch, which is None if that had no function."""
        self._launch = launch
        self._done = (launch, 0, -math.inf) if done is None else (*done, math.inf)

    def start(self, note_progress: Callable[[], None]) -> None:
        """Start the thread. It calls ``note_progress`` after each call that was owed."""
        self._note_progress = note_progress
        threading.Thread(target=self._run, name="keepstep-on-save", daemon=True).start()

    @contextmanager
    def pinning(self, checkpoints: Mapping[str, Checkpoint]) -> Iterator[list[str]]:
        with self._changed:
            yield [*self._waiting(checkpoints), *filter(None, [self._calling])]

    def offer(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        with self._changed:
            self._offered = dict(checkpoints)
            self._changed.notify_all()

    def flush(self, time_left: Callable[[], float]) -> None:
        """Wait until all calls have returned, or warn once ``time_left`` has run out."""
        with self._changed:
            while self._calling is not None or self._waiting(self._offered):
                if time_left() <= 0:
                    warn("on_save has not returned, and there is no time left to wait for it")
                    return
                self._changed.wait(0.1)

    def close(self) -> None:
        """Make no more calls. One that is under way goes on for as long as the process does."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _waiting(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, bool]:
        """Return the folders that are to get a call, in order, each with whether it is owed."""
        ordered = sorted(checkpoints.items(), key=lambda item: _order(item[1]))
        earned = set(map(id, self._retention.earned([each for _, each in ordered])))
        waiting = {}
        for folder, each in ordered:
            is_newest = folder == ordered[-1][0]
            is_owed = id(each) in earned or (is_newest and each.reason == "end")
            is_wanted = is_owed or (is_newest and each.launch == self._launch)
            if is_wanted and _order(each) > self._done:
                waiting[folder] = is_owed
        return waiting

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._waiting(self._offered))
                if self._ended:
                    return
                self._calling, is_owed = next(iter(self._waiting(self._offered).items()))
                checkpoint = self._offered[self._calling]
            try:
                self._call(checkpoint)
            except BaseException as error:  # Even sys.exit() ends only this call.
                log.debug("keepstep: on_save has raised", exc_info=True)
                warn(f"on_save failed for step {checkpoint.step}: {error!r}. Training continues")
            with self._changed:
                self._calling, self._done = None, _order(checkpoint)
                if is_owed and not self._ended:
                    self._note_progress()
                self._changed.notify_all()


def _order(checkpoint: Checkpoint) -> _Order:
    """A checkpoint that is written again for its metrics comes after the one without them."""
    return checkpoint.launch, checkpoint.step, checkpoint.created, len(checkpoint.metrics)
