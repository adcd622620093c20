"""The directories of all nodes as one ``Storage``."""

from __future__ import annotations

import builtins
import errno
import os
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from keepstep._log import notice
from keepstep.distributed.requests import Channel
from keepstep.format.manifest import MANIFEST
from keepstep.rundir import catalog
from keepstep.storage.base import Lock, RangeReader, Span, Storage
from keepstep.storage.local import LocalStorage
from keepstep.storage.lock import LOCK
from keepstep.tiers.nodes import census
from keepstep.tiers.nodes.census import Census, Part
from keepstep.tiers.nodes.leaders import Leaders

_EXPLANATION = (
    b"This directory has one node's part of each checkpoint. The mirror has them whole.\n"
)


class NodeStorage:
    """Lists what any node has, and changes names and small files on all of them.

    A new file is written on the calling rank's node, and read from whichever node has it. A node
    that does not answer raises ``OSError``, so its files never seem to be missing.

    Rank 0 calls ``survey``, ``lock`` and ``settle`` as it opens the run. From the first of them on,
    it does not see the folders that are no part of a whole checkpoint.
    """

    can_rename_folders = has_empty_folders = True
    has_high_latency = has_lease = False

    def __init__(
        self,
        local: LocalStorage,
        mirror: Storage,
        leaders: Sequence[int],
        is_in_memory: bool,
        channel: Channel | None = None,
    ) -> None:
        """``leaders`` has each rank's leader. ``local`` is the directory of this rank's node."""
        self.local, self.mirror, self.root = local, mirror, local.root
        self.is_in_memory = is_in_memory
        self.leaders = Leaders(local, mirror, leaders, channel)
        self.has_lost_node = False
        """Whether the launch found checkpoints, and all of them lacked a node's files."""
        self._census = Census(self.leaders.all)
        self._holders: tuple[str | None, dict[str, int]] = None, {}
        """The folder that was last searched for a file, and the node of each file in it."""

    def survey(self) -> None:
        """Find out which checkpoints are whole. This changes nothing."""
        nodes = self.leaders.ask_all("inventory")
        needs = {
            version: self.leaders.ask_all("files_of", version[0], among=[holder])[holder]
            for version, (holder, *_) in census.versions(nodes).items()
        }
        self._census, self._holders = census.take(nodes, needs), (None, {})

    def lock(self) -> Lock:
        """Lock every node's directory, and clear away the parts that are of no more use.

        Those of the newest incomplete checkpoint stay until ``settle``: if the mirror turns out to
        be unusable, they and the missing node may be all that is left.
        """
        lock = _Locks(self.leaders)
        try:
            self.leaders.ask_all("lock")
            self.survey()
            found = self._census
            self.has_lost_node = bool(found.incomplete) and not found.whole
            self._discard({part for part in found.strays if part[1] not in found.incomplete[-1:]})
            if self.has_lost_node:
                notice(f"{found.incomplete[-1]} lacks the files of a node that is lost or replaced")
            if len(self.leaders.all) > 1 and not self._is_marked():
                self.publish(catalog.NODE, _EXPLANATION)
        except BaseException:
            lock.release()
            raise
        return lock

    def settle(self, has_mirror: bool) -> None:
        """Finish opening the run, once it is restored. ``has_mirror`` says that it was reached."""
        try:
            listed = self.mirror.list("") if has_mirror else []
            for name in [name for name in listed if name.startswith(LOCK)][:1]:
                self.leaders.ask_all("check_mirror", name, self.mirror.root)
        except OSError as error:
            if error.errno == errno.ENODEV:  # An outage may pass, and each upload checks again.
                raise
        self._discard(self._census.strays)
        if len(self.leaders.all) == 1:
            self.remove(catalog.NODE)

    def holder_of(self, name: str) -> int:
        """Return the leader of a node that has the file ``name``."""
        folder, _, file = name.rpartition("/")
        own = self.leaders.own
        # All ranks read rank 0's copy of a manifest, so that they agree on whether it is intact.
        prefers_own = catalog.is_named(folder) and not (own and file == MANIFEST)
        if prefers_own and own in self._nodes(name) and self.local.exists(name):
            return own
        searched, holders = self._holders
        if searched != folder or file not in holders:
            listings = self._listings(folder)
            order = [leader for leader in reversed(self._census.order) if leader in listings]
            holders = {each: leader for leader in order for each in listings[leader]}
            self._holders = folder, holders
        if file not in holders:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.locate(name))
        return holders[file]

    def caching_listings(self) -> AbstractContextManager[None]:
        return nullcontext()

    def locate(self, name: str) -> str:
        return self.local.locate(name)

    def list(self, folder: str) -> builtins.list[str]:
        return builtins.list({name for names in self._listings(folder).values() for name in names})

    def is_link(self, name: str) -> bool:
        return any(self.leaders.ask_all("is_link", name).values())

    def size(self, name: str) -> int:
        if (leader := self.holder_of(name)) == self.leaders.own:
            return self.local.size(name)
        return int(self.leaders.ask_all("size", name, among=[leader])[leader])

    def open(self, name: str, spans: Sequence[Span] = ()) -> AbstractContextManager[RangeReader]:
        if (leader := self.holder_of(name)) == self.leaders.own:
            return self.local.open(name, spans)
        return nullcontext(_RemoteFile(self.leaders, leader, name))

    def make_folder(self, folder: str) -> None:
        self._discard({part for part in self._census.strays if part[1] == folder})
        self.leaders.ask_all("make_folder", folder)

    def create(self, name: str, data: memoryview, size: int | None = None) -> None:
        self.local.create(name, data, size)

    def receive(self, name: str, pieces: Iterable[memoryview], size: int) -> None:
        self.local.receive(name, pieces, size)

    def link(self, name: str, new_name: str) -> None:
        self.local.link(name, new_name)

    def identity(self, name: str) -> tuple[Hashable, Hashable]:
        """Only a file on this node has one, as no other can be linked to."""
        return self.local.identity(name)

    def publish(self, name: str, data: bytes, replace: bool = True) -> None:
        self._holders = None, {}
        self.leaders.ask_all("publish", name, data=memoryview(data))

    def rename(self, name: str, new_name: str) -> None:
        """Rename on each node in one step. A crash may leave some nodes with the old name."""
        self._discard({part for part in self._census.strays if part[1] == new_name})
        self._where_present("rename", name, new_name)

    def sync_folder(self, folder: str) -> None:
        self._where_present("sync_folder", folder)

    def remove(self, *names: str) -> None:
        self._holders = None, {}
        self.leaders.ask_all("remove", *names)

    def remove_folder(self, folder: str) -> None:
        self.leaders.ask_all("remove_folder", folder, among=self._nodes(folder))

    def discard_uploads(self, folder: str, names: Collection[str]) -> None:
        """Do nothing: the nodes' directories have no multipart uploads."""

    def free_bytes(self) -> int | None:
        """Return the room for a checkpoint that is spread evenly over the nodes."""
        with suppress(OSError):
            free = self.leaders.ask_all("free_bytes").values()
            return None if None in free else min(free) * len(free)
        return None

    def _is_marked(self) -> bool:
        return all(catalog.NODE in names for names in self._listings("").values())

    def _nodes(self, name: str) -> builtins.list[int]:
        """Return the leaders of the nodes on which ``name`` counts."""
        folder, strays = name.partition("/")[0], self._census.strays
        return [leader for leader in self.leaders.all if (leader, folder) not in strays]

    def _listings(self, folder: str) -> dict[int, builtins.list[str]]:
        listings = self.leaders.ask_all("list", folder, among=self._nodes(folder))
        strays = () if folder else self._census.strays
        return {k: [n for n in names if (k, n) not in strays] for k, names in listings.items()}

    def _where_present(self, operation: str, name: str, *more: str) -> None:
        """Apply an operation on the nodes that have ``name``, and raise if none has."""
        self._holders = None, {}
        requests = dict.fromkeys(self._nodes(name), (operation, name, *more))
        answers: Collection[Any] = self.leaders.try_each(requests).values()
        for error in filter(None, answers):
            if not isinstance(error, FileNotFoundError) or None not in answers:
                raise error

    def _discard(self, parts: Collection[Part]) -> None:
        requests: dict[int, builtins.list[str]] = {}
        for leader, folder in parts:
            if (leader, folder) in self._census.undone:
                self.leaders.ask_all("set_aside", folder, catalog.UNDONE, among=[leader])
            else:
                requests.setdefault(leader, ["discard"]).append(folder)
        self.leaders.ask_each(requests)
        self._census.strays = self._census.strays.difference(parts)


def on_this_node(storage: Storage) -> Storage:
    """Return the part of a run directory that this rank writes its files in."""
    return storage.local if isinstance(storage, NodeStorage) else storage


class _RemoteFile(NamedTuple):
    leaders: Leaders
    leader: int
    name: str

    def read_into(self, start: int, target: memoryview) -> int:
        return self.leaders.read_into(self.leader, self.name, start, target)


class _Locks(NamedTuple):
    leaders: Leaders

    def confirm(self) -> None:
        """Confirm this node's lock. Each other node confirms its own before a change."""
        if self.leaders.server is not None:
            self.leaders.server.confirm_lock()

    def release(self) -> None:
        self.leaders.try_each(dict.fromkeys(self.leaders.all, ("unlock",)))
