"""Does in one node's directory what the job's ranks ask for."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from keepstep.distributed.requests import describe_error
from keepstep.history.records import LAUNCHES
from keepstep.rundir import catalog, commit
from keepstep.rundir.dedup import FilePlacer
from keepstep.storage.base import Lock, Storage
from keepstep.storage.reads import await_file
from keepstep.tiers.nodes import census
from keepstep.tiers.nodes.share import FileCopy, ShareCopy

Json = Any
_SECONDS_BETWEEN_REPORTS = 0.1


class NodeServer:
    """Answers requests, each of which is the name of an operation and its arguments."""

    def __init__(self, local: Storage, mirror: Storage, rank: int) -> None:
        self.last_used = 0.0
        """The time of the last request, apart from the heartbeat's."""
        self.is_leaving = False
        self._local, self._mirror, self._rank = local, mirror, rank
        self._lock: Lock | None = None
        self._copy: ShareCopy | None = None
        self._placer = FilePlacer(mirror)
        self._operations: dict[str, Callable[..., Json]] = {
            "list": local.list,
            "size": local.size,
            "is_link": local.is_link,
            "free_bytes": local.free_bytes,
            "make_folder": local.make_folder,
            "rename": local.rename,
            "sync_folder": local.sync_folder,
            "remove": local.remove,
            "remove_folder": local.remove_folder,
            "inventory": partial(census.inventory, local),
            "files_of": partial(census.files_of, local),
            "read": self._read,
            "lock": self._take_lock,
            "unlock": self.unlock,
            "discard": self._discard,
            "set_aside": partial(catalog.set_aside, local),
            "check_mirror": self._check_mirror,
            "begin_copy": self._begin_copy,
            "await_copy": self._await_copy,
            "is_leaving": lambda: self.is_leaving,
        }

    def handle(self, request: Json, data: memoryview) -> Json:
        operation, *arguments = request
        if not _is_for_history(request):
            self.last_used = time.monotonic()
        if operation == "publish":
            return self._local.publish(arguments[0], bytes(data))
        return self._operations[operation](*arguments)

    def confirm_lock(self) -> None:
        if self._lock is not None:
            self._lock.confirm()

    def unlock(self) -> None:
        if self._copy is not None:
            self._copy.cancel()
        if self._lock is not None:
            self._lock.release()

    def _take_lock(self) -> None:
        self._local.make_folder("")
        self._lock = self._local.lock()

    def _read(self, name: str, start: int, size: int) -> memoryview:
        data = np.empty(size, np.uint8).data
        with self._local.open(name) as file:
            return data[: file.read_into(start, data)]

    def _discard(self, *folders: str) -> None:
        for folder in folders:
            if not self._local.is_link(folder):  # The files behind a link are someone's archive.
                commit.remove(self._local, folder)
            if folder in self._local.list(""):  # It has files that no manifest vouches for.
                catalog.set_aside(self._local, folder, "incomplete")

    def _check_mirror(self, name: str, where: str) -> None:
        """Raise unless this node sees the file ``name``, which rank 0 sees in its mirror."""
        mirror = self._mirror
        if not await_file(mirror, name, is_patient=mirror.root == where):
            raise OSError(
                errno.ENODEV,
                f"{mirror.root} is not the mirror that rank 0 sees as {where}. All nodes need the "
                "same mirror, on a shared file system or an object store",
            )

    def _begin_copy(self, is_upload: bool, proof: list[str], files: list[Json]) -> None:
        # Without the check, a mirror that is not mounted here would seem damaged.
        check = partial(self._check_mirror, *proof)
        source, target = (self._local, self._mirror)[:: 1 if is_upload else -1]
        placer = self._placer if is_upload else FilePlacer(target)
        self._copy = ShareCopy(source, target, [FileCopy(*each) for each in files], placer, check)

    def _await_copy(self, cancel: bool) -> Json:
        """Return whether the copy has ended, the bytes that it has copied, and its error."""
        if (copy := self._copy) is None:
            return True, 0, None
        if cancel:
            copy.cancel()
        has_ended, error = copy.has_ended.wait(_SECONDS_BETWEEN_REPORTS), None
        with suppress(IndexError):
            error = describe_error(copy.failures[0], self._rank)
        return has_ended, copy.copied, error


def _is_for_history(request: Json) -> bool:
    return len(request) > 1 and isinstance(request[1], str) and request[1].startswith(LAUNCHES)
