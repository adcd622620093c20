"""Storage in a folder of a POSIX file system."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from os import path as paths

from keepstep._arguments import argument_error
from keepstep.storage.base import Span, draft_of
from keepstep.storage.lock import FolderLock
from keepstep.system import files, mounts, pages

_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStorage:
    """A ``Storage`` on a mounted file system, made durable by ``fsync`` and atomic by renames."""

    can_rename_folders = has_empty_folders = True
    has_high_latency = has_lease = False

    def __init__(self, root: str | os.PathLike[str], argument: str = "directory") -> None:
        if not isinstance(root, str | os.PathLike):
            raise argument_error(argument, "a path, as a string or a Path", root, of_type=True)
        text = os.fsdecode(root)
        if not text or "\0" in text or re.match(r"[a-zA-Z][\w+]+://", text):
            raise argument_error(argument, "a path on a mounted file system", root)
        # Resolved once, so that neither chdir nor a repointed link moves a live run.
        self.root = paths.realpath(paths.expanduser(text))
        self._lock: FolderLock | None = None

    def __reduce__(self) -> tuple[type[LocalStorage], tuple[str]]:
        return LocalStorage, (self.root,)

    @cached_property
    def is_in_memory(self) -> bool:
        return mounts.is_in_memory(self.root)

    def locate(self, name: str) -> str:
        return paths.join(self.root, name) if name else self.root

    def lock(self) -> FolderLock:
        """Lock the folder. Calls that could undo another job's work then confirm the lock first."""
        self._lock = FolderLock(self.root)
        return self._lock

    def caching_listings(self) -> AbstractContextManager[None]:
        return nullcontext()

    def list(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.locate(folder))
        except _ABSENT:
            return []

    def is_link(self, name: str) -> bool:
        return paths.islink(self.locate(name))

    def exists(self, name: str) -> bool:
        """Return whether ``name`` exists. Unlike ``os.path.lexists``, raise if the check fails."""
        try:
            os.stat(self.locate(name))
        except _ABSENT:
            return self.is_link(name)
        return True

    def identity(self, name: str) -> tuple[tuple[int, int], int]:
        """Return the file's device and inode, and its modification time."""
        status = os.stat(self.locate(name))
        return (status.st_dev, status.st_ino), status.st_mtime_ns

    def link(self, name: str, new_name: str) -> None:
        """Create a hard link, which is durable after ``sync_folder``."""
        os.link(self.locate(name), self.locate(new_name))
        try:
            self.sync_file(new_name)  # The link count is stored in the inode.
        except OSError:
            self.remove(new_name)
            raise

    def modified(self, name: str) -> int:
        """Return the modification time, in nanoseconds."""
        return max(0, os.stat(self.locate(name)).st_mtime_ns)

    def size(self, name: str) -> int:
        where = self.locate(name)
        with suppress(NotADirectoryError):
            status = os.stat(where)
            if stat.S_ISREG(status.st_mode):  # Opening a pipe would block for ever.
                return status.st_size
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", where)

    def open(self, name: str, spans: Sequence[Span] = ()) -> AbstractContextManager[files.OpenFile]:
        return files.open_to_read(self.locate(name))

    def make_folder(self, folder: str) -> None:
        self._confirm()
        _make_folder(self.locate(folder))

    def create(self, name: str, data: memoryview, size: int | None = None) -> None:
        is_large = size is not None and size >= files.DIRECT_FROM
        files.create(self.locate(name), [data[:size]], is_large)

    def receive(self, name: str, pieces: Iterable[memoryview], size: int) -> None:
        is_large = size >= files.DIRECT_FROM
        blocks = pages.repack_into_pages(pieces) if is_large else pieces
        files.create(self.locate(name), blocks, is_large)

    def publish(self, name: str, data: bytes, replace: bool = True) -> None:
        draft = draft_of(name)
        self.remove(draft)
        try:
            self.create(draft, memoryview(data))
            self.rename(draft, name)
        except OSError:
            with suppress(OSError):
                self.remove(draft)
            raise

    def rename(self, name: str, new_name: str) -> None:
        old, new = self.locate(name), self.locate(new_name)
        self._confirm()
        try:
            os.rename(old, new)
        except OSError as error:
            # EMFILE is how gcsfuse refuses to rename a folder.
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EMFILE):
                raise
            cause = (
                f"This file system cannot rename ({error.strerror}). If it is a mounted bucket, "
                "give that as a URL: s3://, gs:// or az://"
            )
            raise OSError(error.errno, cause, old) from None
        for folder in dict.fromkeys(map(paths.dirname, (new, old))):
            files.sync_folder(folder)

    def sync_file(self, name: str) -> None:
        """Sync a file that other code has written."""
        files.sync_file(self.locate(name))

    def sync_folder(self, folder: str) -> None:
        files.sync_folder(self.locate(folder))

    def remove(self, *names: str) -> None:
        self._confirm()
        for name in names:
            with suppress(*_ABSENT):
                os.unlink(self.locate(name))

    def remove_folder(self, folder: str) -> None:
        self._confirm()
        try:
            os.rmdir(self.locate(folder))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def discard_uploads(self, folder: str, names: Collection[str]) -> None:
        """Do nothing: a disk has no multipart uploads."""

    def free_bytes(self) -> int | None:
        return files.free_bytes(self.root)

    def _confirm(self) -> None:
        if self._lock is not None:
            self._lock.confirm()


def _make_folder(where: str) -> None:
    if paths.isdir(where):
        return
    parent = paths.dirname(where)
    _make_folder(parent)
    try:
        os.mkdir(where)
    except FileExistsError:
        if not paths.isdir(where):
            raise NotADirectoryError(errno.ENOTDIR, "It is a file, not a folder", where) from None
    files.sync_folder(parent)
