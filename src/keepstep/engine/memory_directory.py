"""A run directory in memory: how much it needs, and what it does not survive."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from keepstep._log import warn_for_all
from keepstep._units import size_text
from keepstep.engine.settings import Settings
from keepstep.errors import StorageError
from keepstep.format.dtypes import byte_count
from keepstep.snapshot.snapshot import EncodedState
from keepstep.storage.base import Storage
from keepstep.system.memory import headroom

COPIES = 3
"""With a mirror: the newest checkpoint, an older one that is being uploaded, and the snapshot."""


def warn_if_volatile(storage: Storage, settings: Settings) -> None:
    """Warn of a run that has no checkpoint outside memory."""
    mirror = settings.mirror
    if storage.is_in_memory and (mirror is None or mirror.is_in_memory):
        places = f"{storage.root} is" if mirror is None else f"{storage.root} and its mirror are"
        warn_for_all(
            f"{places} in memory, so a restart of the machine or the container loses every "
            "checkpoint. Give mirror= a folder on a disk or a URL, or move the directory to a disk"
        )


def copies_for(settings: Settings) -> int:
    """Return how many copies of the state a directory in memory holds."""
    if settings.mirror is not None:
        return COPIES
    return settings.retention.most_kept() + 1 + (settings.on_save is not None)


def check_room(storage: Storage, settings: Settings, encoded: EncodedState, ranks: int) -> None:
    """Raise if a directory in memory has no room for the copies of ``ranks`` such states."""
    if not storage.is_in_memory:
        return
    copies = copies_for(settings)
    frozen, size, needed = set(encoded.static_leaves()[0]), 0, 0
    for stem, leaves in encoded.leaves.files.items():
        for key, dtype, shape in (leaf.spec for leaf in leaves):
            size += (each := ranks * byte_count(dtype, shape))
            # Checkpoints share two copies of what is frozen.
            needed += each * (2 if f"{stem.partition('.')[0]}/{key}" in frozen else copies)
    held = _bytes_in(storage)
    limits = {"its file system": storage.free_bytes(), "this job's memory": headroom()}
    for what, free in limits.items():
        if free is not None and needed > held + free:
            problem = (
                f"{storage.root} is in memory, and needs {size_text(needed)} for {copies} copies "
                f"of a state of {size_text(size)}; {what} has room for {size_text(held + free)}. "
                "Make more room (in Docker with --shm-size, in Kubernetes with an emptyDir of "
                "medium Memory), or move the directory to a disk"
            )
            raise StorageError.wrapping(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), problem)


def _bytes_in(storage: Storage) -> int:
    """Return the memory that the run's files take already, with hard links counted once."""
    sizes = {}
    for folder, _, names in os.walk(storage.root):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())
