"""What the engine needs of a place that keeps bytes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

PAGE = 4096


class RangeReader(Protocol):
    def read_into(self, start: int, target: memoryview) -> int:
        """Fill ``target`` from ``start``; return the bytes read. Safe from several threads."""


class Storage(Protocol):
    """A tree of files. Names are relative, with ``/`` between their parts; ``""`` is the root.

    Failures are ``OSError``; what is absent raises ``FileNotFoundError``.
    """

    def locate(self, name: str) -> str:
        """The full name, for people."""

    def list(self, folder: str) -> list[str]:
        """The names directly in ``folder``; none if there is no such folder."""

    def is_link(self, name: str) -> bool:
        """Whether ``name`` only points at something that lies elsewhere."""

    def size(self, name: str) -> int: ...

    def open(self, name: str) -> AbstractContextManager[RangeReader]: ...

    def make_folder(self, folder: str) -> None:
        """Create ``folder`` and its parents, durably."""

    def create(self, name: str, data: memoryview, size: int | None = None) -> None:
        """Write and sync a new file. Its name is durable only after ``sync_folder``.

        With ``size``, ``data`` begins on a page and runs on to a whole number of pages, and
        only its first ``size`` bytes are kept. Such memory can bypass the page cache.
        """

    def publish(self, name: str, data: bytes) -> None:
        """Make ``name`` hold ``data``: all of it or none, and durably."""

    def rename(self, name: str, new_name: str) -> None:
        """Move a file or a folder in one durable step."""

    def sync_folder(self, folder: str) -> None: ...

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    def remove_folder(self, folder: str) -> None:
        """Remove a folder, if it is there and empty."""

    def free_bytes(self) -> int | None: ...


def draft_of(name: str) -> str:
    """Where ``publish`` may leave a partial file behind when it is killed."""
    return f"{name}.keepstep-draft"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def read_whole(storage: Storage, name: str, size: int) -> bytes:
    data = bytearray(size)
    with storage.open(name) as file:
        del data[file.read_into(0, memoryview(data)) :]
    return bytes(data)
