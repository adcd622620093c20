"""Adapting retention and the save interval to Google Drive, as Colab mounts it.

A file that is synced there has reached only the machine's own disk. Drive uploads it later, in any
order, and does not tell when. Deleted files go to the Trash, and still take up quota.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keepstep._log import warn_for_all
from keepstep.engine.settings import Settings
from keepstep.policy.intervals import Conditions, MeasuredPolicy
from keepstep.policy.retention import Retention
from keepstep.storage.base import Storage
from keepstep.storage.local import LocalStorage
from keepstep.system.clock import Clock, seconds_since_boot
from keepstep.system.mounts import mount_of

_SESSION = 12 * 3600.0
"""Seconds in a Colab session. Saves are spaced so that the free space lasts that long."""
_LONGEST_INTERVAL = 3600.0


def adapt_to_drive(storage: Storage, settings: Settings, clock: Clock) -> Settings:
    """Return ``settings``, with safe retention and policy if the run or its mirror is on Drive."""
    places = [
        each
        for each in (storage, settings.mirror)
        if isinstance(each, LocalStorage) and mount_of(each.root).is_drive
    ]
    if not places:
        return settings
    warn_for_all(
        f"{places[0].root} is on Google Drive, which uploads files later and does not tell when. "
        "So checkpoints from this session stay until the next, and a measured policy saves seldom "
        "enough for the free space. Call drive.flush_and_unmount() before you leave, and empty "
        "Drive's Trash. For checkpoints that are durable at once, use gs:// or s3://"
    )
    booted = clock.unix() - seconds_since_boot()
    retention, policy = _UploadedOnly(settings.retention, places, booted), settings.policy
    if isinstance(policy, MeasuredPolicy) and policy.min_interval is None:
        policy = WithinDriveQuota(policy, retention, max_interval=policy.max_interval)
    return replace(settings, retention=retention, policy=policy)


class _UploadedOnly(Retention):
    """Prunes only checkpoints from before this boot, as only those are known to be uploaded."""

    def __init__(self, rules: Retention, places: Sequence[Storage], booted: float) -> None:
        vars(self).update(vars(rules))
        self._places, self._booted = places, booted
        self.min_seconds = 0.0
        """The shortest time between saves at which the free space lasts for the session."""

    def unwanted(self, candidates: Sequence[Any]) -> list[Any]:
        free = self._places[0].free_bytes()
        if candidates and free is not None:
            self.min_seconds = min(_LONGEST_INTERVAL, _SESSION * candidates[-1].size / max(free, 1))
        return super().unwanted([each for each in candidates if not self._may_be_unsent(each)])

    def in_play(
        self, kept: Sequence[Any], saves: int, also: Iterable[Any]
    ) -> tuple[list[Any], Retention]:
        return list(kept), self

    def _may_be_unsent(self, checkpoint: Any) -> bool:
        is_new = checkpoint.created >= self._booted and isinstance(checkpoint.path, Path)
        return is_new and mount_of(str(checkpoint.path)).is_drive


@dataclass(frozen=True, repr=False)
class WithinDriveQuota(MeasuredPolicy):
    """Lengthens the interval of ``policy``, so that the checkpoints fit into Drive's free space."""

    policy: MeasuredPolicy
    retention: _UploadedOnly

    def _wanted(self, conditions: Conditions) -> int:
        fewest = math.ceil(self.retention.min_seconds / conditions.step_time)
        return max(fewest, self.policy.interval(conditions))
