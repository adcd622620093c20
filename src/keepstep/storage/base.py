"""The interface between the engine and a place that stores files."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

Span = tuple[int, int]
"""The start and the size of a range of bytes."""


class RangeReader(Protocol):
    """An open file that is read by offset."""

    def read_into(self, start: int, target: memoryview) -> int:
        """Fill ``target`` from offset ``start``, and return the bytes read. Thread-safe."""


@runtime_checkable
class CachedReader(Protocol):
    """A ``RangeReader`` whose reads go through the page cache, unless it is told otherwise."""

    def bypass_cache(self, start: int, size: int) -> None:
        """Hint that one thread is about to read this range, and that nobody will read it again."""


class Lock(Protocol):
    """The right to be the only writer of a storage."""

    def confirm(self) -> None:
        """Raise ``KeepstepError`` if another job has taken the lock."""

    def release(self) -> None: ...


class Storage(Protocol):
    """A tree of files, on a disk or in an object store.

    Names are relative, with ``/`` between their parts; ``""`` is the root. Failures raise
    ``OSError``, and a missing file raises ``FileNotFoundError``.
    """

    root: str
    """A full path or a URL."""
    can_rename_folders: bool
    """Whether ``rename`` moves a folder, or a file of any size, in one step."""
    has_empty_folders: bool
    """Whether a folder exists without files in it. Only then can a missing one be noticed."""
    has_high_latency: bool
    """Whether each call is a network request, so that calls should be few or run in parallel."""
    has_lease: bool
    """Whether ``lock`` takes the lock from its current holder, where a disk would refuse."""

    @property
    def is_in_memory(self) -> bool:
        """Whether its files are in the machine's memory, and so survive only the process."""

    def lock(self) -> Lock:
        """Become the only writer. The job's other ranks may ``create`` files without the lock."""

    def caching_listings(self) -> AbstractContextManager[None]:
        """Allow listings to be cached inside the block, until this object changes their folder."""

    def locate(self, name: str) -> str:
        """Return the full path or URL of ``name``."""

    def list(self, folder: str) -> list[str]:
        """Return the names directly in ``folder``. A missing folder has none."""

    def is_link(self, name: str) -> bool:
        """Return whether ``name`` is a symbolic link."""

    def size(self, name: str) -> int: ...

    def open(self, name: str, spans: Sequence[Span] = ()) -> AbstractContextManager[RangeReader]:
        """Open a file. ``spans`` are the coming reads, in order, so that requests can be merged."""

    def make_folder(self, folder: str) -> None:
        """Create ``folder`` and its parents, durably. Raise if the locked root has disappeared."""

    def create(self, name: str, data: memoryview, size: int | None = None) -> None:
        """Write and sync a new file. Its name is durable only after ``sync_folder``.

        With ``size``, only the first ``size`` bytes are written, and ``data`` must be page-aligned,
        which allows direct I/O.
        """

    def receive(self, name: str, pieces: Iterable[memoryview], size: int) -> None:
        """As ``create``, from pieces that add up to ``size`` and do not share a buffer."""

    def link(self, name: str, new_name: str) -> None:
        """Create ``new_name`` with the bytes of ``name``, without sending them. May be refused."""

    def identity(self, name: str) -> tuple[Hashable, Hashable]:
        """Return an ID that linked files share, and a version that changes with each write."""

    def publish(self, name: str, data: bytes, replace: bool = True) -> None:
        """Write ``data`` to ``name`` atomically and durably.

        Without ``replace``, an object store refuses a name that another writer has taken.
        """

    def rename(self, name: str, new_name: str) -> None:
        """Move a file or a folder in one durable step.

        An object store can move only a small file, and a crash may leave it under both names.
        """

    def sync_folder(self, folder: str) -> None: ...

    def remove(self, *names: str) -> None:
        """Remove files, ignoring any that are missing."""

    def remove_folder(self, folder: str) -> None:
        """Remove a folder, if it is there and empty."""

    def discard_uploads(self, folder: str, names: Collection[str]) -> None:
        """Abort the unlisted multipart uploads that an interrupted ``create`` of ``names`` left."""

    def free_bytes(self) -> int | None: ...


def draft_of(name: str) -> str:
    """Return the temporary name that ``publish`` writes first, and a kill may leave behind."""
    return f"{name}.keepstep-draft"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
