"""The background thread that fills the mirror. Training never waits for it, except at the end."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from keepstep._log import WarnOnce, notice, warn
from keepstep._units import duration_text
from keepstep.errors import CorruptCheckpointError, KeepstepError
from keepstep.policy.retention import Retention
from keepstep.rundir.catalog import Checkpoint
from keepstep.system.clock import Clock
from keepstep.tiers.base import Pace
from keepstep.tiers.mirror import index
from keepstep.tiers.mirror.index import MirrorIndex, age, checkpoint_id

FIRST_RETRY = 2.0
_LONGEST_PAUSE = 30.0
"""The longest time between two attempts, and between two uploads of the launch's record."""
_TRIES_AT_THE_END = 2
_LAG_IN_SAVES = 3
_LAG_IN_SECONDS = 600.0
_ASSUMED_BYTES_PER_SECOND = 100e6
_SHORTEST_WAIT = 0.05
_LAST_OF_A_LOOP = ("end", "preemption", "deadline")


class _Cancelled(Exception):
    """The upload under way is no longer wanted."""


class Uploader:
    """Uploads checkpoints to the mirror on a thread, and retries after failures.

    A checkpoint is sent if it is a period newer than the mirror's, or has been the newest for a
    whole period. One that ends a launch or a loop, or that a rule other than ``Last`` keeps, is
    sent at once.
    """

    def __init__(self, index: MirrorIndex, retention: Retention, clock: Clock) -> None:
        self.problem: BaseException | None = None
        """Why the last attempt failed, or None if it succeeded."""
        self._index, self._retention, self._clock = index, retention, clock
        self._changed = threading.Condition()
        self._offered: dict[str, Checkpoint] = {}
        self._damaged: dict[Hashable, CorruptCheckpointError] = {}
        self._uploading: str | None = None
        self._sent = self._size = 0
        self._is_cancelled = self._ended = self._is_due = False
        self._older_is_next = self._is_draining = False
        self._tries = self._failures = 0
        self._busy = False
        self._seconds: float | None = None
        self._furthest = 0
        self._unsent: list[Checkpoint] = []
        """The first and the last few of the checkpoints that are newer than all of the mirror's."""
        self._next_warning = clock.now()
        self._warn_once = WarnOnce()
        self._thread: threading.Thread | None = None
        self._pace: Pace | None = None
        self._launch, self._started = 0, clock.unix()

    def start(self, launch: int, pace: Pace, after: Callable[[], None]) -> None:
        """Start the thread. It first calls ``after``, which waits until the index is free."""
        self._launch, self._pace, self._is_due = launch, pace, True
        self._was_unreachable = self.problem is not None
        self._thread = threading.Thread(
            target=self._run, args=(after,), name="keepstep-mirror", daemon=True
        )
        self._thread.start()

    @contextmanager
    def paused(self, checkpoints: Mapping[str, Checkpoint]) -> Iterator[list[str]]:
        """Yield the folders that are being uploaded or will be. None begins inside the block."""
        with self._changed:
            pending = self._pending(self._intact(checkpoints))
            yield [*pending, *filter(None, [self._uploading])]

    def await_upload(self) -> bool:
        """Wait a moment for an upload to end. Return False if none is due, or uploads fail."""
        with self._changed:
            if self._ended or self.problem or not (self._uploading or self._due()):
                return False
            self._changed.wait(0.1)
            return True

    def offer(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Take note of the run's current checkpoints, by folder, and wake the thread."""
        with self._changed:
            self._offered = self._intact(checkpoints)
            newest = max(self._offered.values(), key=age, default=None)
            if newest and not (
                self._unsent and checkpoint_id(self._unsent[-1]) == checkpoint_id(newest)
            ):
                self._unsent = [*self._unsent[:1], *self._unsent[1:][-_LAG_IN_SAVES:], newest]
            self._furthest = max(self._furthest, newest.step if newest else 0)
            self._catch_up()
            self._warn_of_lag()
            self._changed.notify_all()

    def drain(self, time_left: Callable[[], float]) -> str | None:
        """Wait until no upload is pending. Return None, or the reason why that did not happen."""
        with self._changed:
            self._is_draining = True
            if self._pending()[:1] != [self._uploading] and 2 * self._sent < self._size:
                self._is_cancelled = self._uploading is not None
            # An attempt that is under way may have started before the last offer.
            enough = self._tries + self._busy + 1
            failures = self._failures
            while self._tries < enough or self._busy or self._pending() or self.problem:
                if self._ended or self._failures - failures >= _TRIES_AT_THE_END:
                    return str(self.problem) if self._pending() else None
                if time_left() <= 0:
                    return "there was no time left to wait for it" if self._pending() else None
                self._is_due = self._is_due or not self._busy
                self._changed.notify_all()
                self._changed.wait(0.1)
            newest = [each for each in self._unsent[-1:] if checkpoint_id(each) in self._damaged]
            return str(self._damaged[checkpoint_id(newest[0])]) if newest else None

    def stop(self, patience: float) -> None:
        """Stop the thread, which unlocks the mirror as it ends. Wait up to ``patience`` seconds.

        A request in flight may delay its end.
        """
        with self._changed:
            self._ended = self._is_cancelled = True
            self._changed.notify_all()
        if self._thread is not None:
            self._thread.join(patience)

    def is_up_to_date(self) -> bool:
        """Return whether the mirror is reachable, and no upload is pending."""
        with self._changed:
            return self.problem is None and not self._pending()

    def seconds_for(self, size: int = 0) -> float:
        """Return the expected duration of one upload."""
        size = size or self._size
        return size / _ASSUMED_BYTES_PER_SECOND if self._seconds is None else self._seconds

    def stats(self) -> dict[str, float]:
        step = index.newest_step(self._index.held.values())
        known = {"mirror_lag": self._lag(), "mirror_step": step, "upload_time": self._seconds}
        return {name: value for name, value in known.items() if value is not None}

    def _lag(self) -> float:
        """The age of the first checkpoint that is newer than all of the mirror's."""
        return max((0.0, *(self._clock.unix() - each.created for each in self._unsent[:1])))

    def _catch_up(self) -> None:
        newest = max(map(age, self._index.held.values()), default=(-1,))
        self._unsent = [each for each in self._unsent if age(each) > newest]

    def _warn_of_lag(self) -> None:
        size = self._unsent[-1].size if self._unsent else 0
        overdue = self._lag() - 2 * (self._period() + self.seconds_for(size))
        is_late = overdue > (1.0 if len(self._unsent) > _LAG_IN_SAVES else _LAG_IN_SECONDS)
        if is_late and len(self._unsent) > 1 and self._clock.now() >= self._next_warning:
            self._next_warning = self._clock.now() + _LAG_IN_SECONDS
            step = index.newest_step(self._index.held.values())
            has = "no checkpoint is known to be there" if step is None else f"it has step {step}"
            warn(
                f"the mirror {self._index.storage.root} lags by {duration_text(self._lag())}: "
                f"{has}, and step {self._unsent[-1].step} is saved. Uploads skip to the newest"
            )

    def _intact(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, Checkpoint]:
        return {f: c for f, c in checkpoints.items() if checkpoint_id(c) not in self._damaged}

    def _pending(self, offered: Mapping[str, Checkpoint] | None = None) -> list[str]:
        offered = self._offered if offered is None else offered
        return index.pending_uploads(self._retention, offered, self._index.held.values())

    def _due(self) -> list[str]:
        """Return the pending uploads, less a newest checkpoint that can wait for its turn."""
        pending = self._pending()
        if not pending or self._is_draining or self._seconds_to_turn() <= 0:
            return pending
        lacking = (self._offered[folder] for folder in pending)
        both = sorted([*self._index.held.values(), *lacking], key=age)
        newest, earned = both[-1], self._retention.earned(both)
        if newest.reason in _LAST_OF_A_LOOP or any(each is newest for each in earned):
            return pending
        return [folder for folder in pending if self._offered[folder] is not newest]

    def _period(self) -> float:
        return self._pace.period() if self._pace else 0.0

    def _seconds_to_turn(self) -> float:
        """Return how long the newest checkpoint has yet to wait.

        One that came early waits for a successor, as that protects more work at the same cost.
        """
        mirrored = max(self._index.held.values(), key=age, default=None)
        if mirrored is None or not self._offered:
            return 0.0
        saved = self._saved_at(max(self._offered.values(), key=age))
        if saved >= self._saved_at(mirrored) + self._period():
            return 0.0
        return saved + self._period() - self._clock.unix()

    def _saved_at(self, checkpoint: Checkpoint) -> float:
        """An earlier launch may have run on a machine whose clock is ahead of this one's."""
        if checkpoint.launch == self._launch:
            return checkpoint.created
        return min(checkpoint.created, self._started)

    def _run(self, after: Callable[[], None]) -> None:
        try:
            after()
            pause = FIRST_RETRY
            while self._await_turn(pause):
                was_failing = self.problem is not None
                self._try()
                is_fresh = was_failing != (self.problem is not None)
                pause = FIRST_RETRY if is_fresh else min(_LONGEST_PAUSE, 2 * pause)
        finally:
            self._index.release()

    def _await_turn(self, pause: float) -> bool:
        with self._changed:
            until = time.monotonic() + pause
            while not (self._is_due or self._ended) and (left := until - time.monotonic()) > 0:
                if self.problem is None and self._pending():  # After a failure the pause is kept.
                    if self._due():
                        break
                    left = min(left, max(_SHORTEST_WAIT, self._seconds_to_turn()))
                self._changed.wait(left)
            self._is_due, self._busy = False, not self._ended
            return self._busy

    def _try(self) -> None:
        problem = None
        try:
            self._index.prepare()
            self._upload_next()
        except _Cancelled:
            self._index.mark_dirty()
        except BaseException as error:  # Even a panic in obstore must not stop training.
            self._index.mark_dirty()
            problem = error
        with self._changed:
            self._report(problem)
            self._tries += 1
            self._busy = False
            self._is_due &= problem is None
            self._changed.notify_all()

    def _upload_next(self) -> None:
        index = self._index
        index.send_history(self._launch)  # First, so that no checkpoint lacks its launch record.
        with self._changed:
            self._catch_up()
            if self._ended or not (pending := self._due()):
                return
            # Alternate newest and oldest, or on a slow link a milestone would never be sent.
            folder = pending[-1 if self._older_is_next and not self._is_draining else 0]
            self._older_is_next = folder == pending[0] and len(pending) > 1
            self._uploading, checkpoint = folder, self._offered[folder]
            self._sent, self._size, self._is_cancelled = 0, checkpoint.size, False
        assert self._pace is not None
        began, seconds = self._clock.now(), None
        self._pace.began()
        try:
            index.upload(folder, self._launch, self._progress)
            self._seconds = seconds = self._clock.now() - began
        except CorruptCheckpointError as error:
            self._skip_damaged(folder, checkpoint, error)
        finally:
            self._pace.ended(seconds)
            with self._changed:
                self._uploading = None
                self._catch_up()
        index.send_history(self._launch)
        index.prune()

    def _progress(self, size: int) -> None:
        if self._is_cancelled:
            raise _Cancelled
        self._sent += size

    def _skip_damaged(
        self, folder: str, checkpoint: Checkpoint, error: CorruptCheckpointError
    ) -> None:
        with self._changed:
            self._offered.pop(folder, None)
        if self._index.is_in_primary(folder):  # Otherwise a rollback has just set it aside.
            self._damaged[checkpoint_id(checkpoint)] = error
            warn(f"{error}, so that checkpoint is not sent to the mirror")

    def _report(self, problem: BaseException | None) -> None:
        where = self._index.storage.root
        if isinstance(problem, KeepstepError) and not isinstance(problem, OSError):
            self._ended = True  # Another job has the mirror, and no retry changes that.
            warn(f"{problem}. Training continues without the mirror")
        elif problem is not None and self.problem is None:
            warn(f"could not write to the mirror {where}: {problem}. It will be tried again")
        elif problem is None and self.problem is not None:
            notice(f"the mirror {where} is reachable again")
        if problem is None and (ahead := self._ahead()):
            self._warn_once(
                f"the mirror {where} has step {ahead}, which is further on than this launch. The "
                "next launch resumes from there, unless this one passes it"
            )
        self._failures += problem is not None
        self.problem = problem

    def _ahead(self) -> int | None:
        """Return a later step in the mirror that was unreachable at this launch's resume."""
        held = [each for each in self._index.held.values() if not each.diverged]
        theirs = index.newest_step(held) or 0
        return theirs if self._was_unreachable and theirs > self._furthest else None
