"""Measuring what uploads to a mirror cost training, and choosing the time between them."""

from __future__ import annotations

from collections import deque

from keepstep.engine.estimators import SaveMeter, StepMeter
from keepstep.history.records import Past
from keepstep.history.timeline import Timings
from keepstep.policy import formulas
from keepstep.system.clock import Clock

_UNMEASURED_COST = 0.25
"""The share of an upload's time that it is taken to cost, until steps have shown that."""


class UploadMeter:
    """The ``Pace`` of a tier. The uploader's thread calls ``began``, ``ended`` and ``period``."""

    def __init__(self, clock: Clock, timings: Timings, past: Past) -> None:
        self.is_beside_steps = False
        """Whether an upload has run during the current step."""
        self.count = 0
        self._now, self._losses = clock.now, past.losses
        self._since = clock.now() - past.loss_uptime
        self._cost = SaveMeter(timings.upload_cost, window=16)
        self._seconds = SaveMeter(timings.upload_time)
        self.cost, self.seconds = timings.upload_cost, timings.upload_time
        self._is_uploading = False
        self._steps: deque[float] = deque(maxlen=1 << 16)
        self._ended: list[float | None] = []
        """The time of each upload that has ended during ``_steps``. None if one has failed."""
        self._write_cost = 0.0

    def began(self) -> None:
        self._is_uploading = self.is_beside_steps = True

    def ended(self, seconds: float | None) -> None:
        if seconds is not None:
            self.count += 1
            self._seconds.add(seconds)
            self._seconds.follow_shift()
            self.seconds = self._seconds.value()
        self._ended.append(seconds)
        self._is_uploading = False

    def period(self) -> float:
        if (seconds := self.seconds) is None:
            return 0.0
        uptime = self._now() - self._since
        return formulas.upload_period(self._assumed_cost(), seconds, self._losses, uptime)

    def loss_mtbf(self) -> float:
        return formulas.loss_mtbf(self._assumed_cost(), self._losses, self._now() - self._since)

    def overlapped_write(self, cost: float) -> None:
        """Note that a save's write ran beside the upload, and usually costs the steps this much."""
        self._write_cost += cost

    def step(self, seconds: float, quiet: StepMeter, stride: int) -> float:
        """Note a step that an upload overlapped. Once that has ended, return the time it cost."""
        self._steps.append(seconds)
        if not self._ended:
            return 0.0
        ended, self._ended, steps = self._ended, [], list(self._steps)
        self._steps.clear()
        self.is_beside_steps = False
        if self._is_uploading or self._ended:  # The next one may have begun meanwhile.
            self.is_beside_steps = True
        write_cost, self._write_cost = self._write_cost, 0.0
        if None in ended or quiet.value() is None:
            return 0.0
        # Signed, so that noise cancels. An upload cannot take more from training than it lasts.
        lasted = sum(filter(None, ended))
        excess = max(-lasted, min(lasted, stride * quiet.excess(steps)))
        self._cost.add((excess - write_cost) / len(ended))
        self.cost = max(0.0, self._cost.value() or 0.0)
        return excess

    def _assumed_cost(self) -> float:
        return _UNMEASURED_COST * (self.seconds or 0.0) if self.cost is None else self.cost
