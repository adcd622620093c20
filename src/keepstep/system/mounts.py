"""Finds which file system a path is on. Outside Linux, every file system counts as ordinary."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    """A file system as ``/proc/self/mountinfo`` describes it. The fields are empty if unknown."""

    device: str = ""
    kind: str = ""
    source: str = ""

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse"

    @property
    def is_local(self) -> bool:
        """A file system that no other machine changes, so that no cached name is out of date."""
        return self.kind in ("ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs", "ramfs")

    @property
    def is_drive(self) -> bool:
        """Google Drive, as Colab mounts it."""
        return self.kind == "fuse.drive"

    @property
    def is_mountpoint(self) -> bool:
        """Mountpoint for Amazon S3."""
        return self.source == "mountpoint-s3"


def mount_of(path: str) -> Mount:
    """Return the file system that holds ``path``, which need not exist yet."""
    with suppress(OSError, StopIteration):
        number = next(filter(os.path.exists, (Path(path), *Path(path).parents))).stat().st_dev
        device = f"{os.major(number)}:{os.minor(number)}"
        for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n"):
            if line.split(" ")[2:3] == [device]:
                return Mount(device, *line.partition(" - ")[2].split(" ")[:2])
    return Mount()


def is_in_memory(path: str) -> bool:
    """Return whether the files under ``path`` are kept in memory, as in ``/dev/shm``."""
    return mount_of(path).kind in ("tmpfs", "ramfs")
