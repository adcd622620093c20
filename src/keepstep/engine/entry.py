"""Where every adapter begins its launch."""

from __future__ import annotations

from collections.abc import Callable

from keepstep.cluster.agreement import Agreement
from keepstep.engine.arena import CopyIn
from keepstep.engine.clock import Clock
from keepstep.engine.launch import Launch
from keepstep.engine.reader import Stored
from keepstep.engine.settings import Settings
from keepstep.engine.snapshot import Encoded
from keepstep.storage.local import LocalStorage


def begin(
    storage: LocalStorage,
    settings: Settings,
    clock: Clock,
    encode: Callable[[], Encoded],
    copy_in: CopyIn,
    restore: Callable[[Stored], None],
    agreement: Agreement | None = None,
) -> Launch:
    return Launch(storage, settings, clock, encode, copy_in, restore, agreement)
