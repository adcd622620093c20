"""A lock that allows one writer in a folder, even if several machines mount it.

Each job creates a lock file with a unique name, and holds the lock for as long as a listing shows
that file. The lock cannot rely on ``flock``, which may hold on one node only (GPFS, Lustre with
``localflock``, FUSE), or outlive a node that has died (NFS).

A job removes another job's lock file only if that job seems dead. On the same machine, ``flock``
shows this at once. Across machines, a live job touches its file every few seconds. That judgement
can be wrong, so the holder checks for its own file before each change to the folder.
"""

from __future__ import annotations

import errno
import os
import random
import re
import secrets
import socket
import threading
import time
import zlib
from contextlib import suppress
from datetime import datetime

from keepstep._log import notice
from keepstep.errors import KeepstepError
from keepstep.system.files import try_lock
from keepstep.system.mounts import mount_of
from keepstep.system.processes import in_forked_children, machine_id

LOCK = ".keepstep.lock"

_NAME = re.compile(rf"{re.escape(LOCK)}(\.[0-9a-f]+\.[0-9a-f]+)?")
_RENEWAL = 2.0
_SILENCE = 10.0
"""Seconds to wait for a job on another machine to touch its file, before it is presumed dead."""
_SILENCE_IF_LOCKED = 30.0
"""The same if the job's ``flock`` still holds, as the job is then more likely slow than dead."""
_STALE = 60.0
"""A file older than this is presumed dead without waiting. The margin allows for clock skew."""
_TRIES = 20

_held: set[FolderLock] = set()


class FolderLock:
    """Locks a folder on creation, or raises if a live job holds it.

    Any thread may call its methods. After ``release`` they do nothing.
    """

    def __init__(self, folder: str) -> None:
        mount = mount_of(folder)
        if mount.is_mountpoint:
            raise KeepstepError(
                f"{folder} is on Mountpoint for Amazon S3, which lacks the renames that commit a "
                "checkpoint. Give the same place as a URL: s3://BUCKET/FOLDER"
            )
        self._folder, self._is_local = folder, mount.is_local
        # Two FUSE mounts of one place share no locks, even on one machine.
        self._scope = f"{zlib.crc32((machine_id() + mount.device * mount.is_fuse).encode()):08x}"
        self._name = f"{LOCK}.{self._scope}.{secrets.token_hex(8)}"
        self._path = os.path.join(folder, self._name)
        self._found = os.stat(folder)
        self._descriptor: int | None = None
        self._lost: str | None = None
        """Why this job may never write to the folder again."""
        self._guard, self._released = threading.Lock(), threading.Event()
        self._renewer: threading.Thread | None = None
        _held.add(self)
        try:
            self._take()
        except BaseException:
            self.release()
            raise
        if not mount.is_drive:  # Google Drive rate-limits changes, and shows them to others late.
            renewer = threading.Thread(target=self._renew, name="keepstep-lock", daemon=True)
            with suppress(RuntimeError):  # Out of threads, or the interpreter is exiting.
                renewer.start()
                self._renewer = renewer

    def confirm(self) -> None:
        """Raise if another job has, or may have had, the lock.

        Raise ``OSError`` if the folder is gone.
        """
        with self._guard:
            if self._released.is_set():
                return
            if self._lost is None:
                self._lost = self._why_lost()
            if self._lost is not None:
                raise KeepstepError(
                    f"{self._folder} {self._lost}, so this job writes nothing more there. "
                    "Give each job a directory of its own"
                )

    def check_folder(self) -> None:
        """Raise if the locked folder is gone, as after an unmount that exposes another folder.

        A remounted file system may have new inode numbers, but it still has the lock file.
        """
        if self._released.is_set() or os.path.exists(self._path):
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self._found, os.stat(self._folder)):
                return
        cause = "The folder was moved or deleted, or its file system is no longer mounted"
        raise OSError(errno.ENODEV, cause, self._folder)

    def release(self) -> None:
        self._released.set()
        if self in _held:
            if self._renewer is not None:
                self._renewer.join()
            with self._guard:
                self._withdraw()
            _held.discard(self)

    def _why_lost(self) -> str | None:
        """Return why the lock is lost, or None if this job still holds it."""
        now = time.time()
        # A listing takes time in the number of checkpoints that are kept.
        names = [self._name] if self._is_local and os.path.exists(self._path) else self._names()
        if self._name in names:
            self._seen = now
            return None
        if names:
            return f"is now in use by {_holder(os.path.join(self._folder, names[0]))}"
        self.check_folder()
        if now - self._seen >= _SILENCE:
            return "lost its lock file while this job was stalled: another may have taken it over"
        self._take()  # The file was deleted, too recently for another job to have come and gone.
        return None

    def _take(self) -> None:
        """Take the lock. If two jobs try at once, at least one sees the other and backs off."""
        for attempt in range(_TRIES):
            self._withdraw()
            time.sleep(random.SystemRandom().uniform(0, 0.02 * attempt))
            for name in self._names():
                self._remove_if_dead(name)
            self._seen = time.time()
            if self._claim() and self._names() == [self._name]:
                return
        self._withdraw()
        raise KeepstepError(
            f"{self._folder} cannot be locked: its listing does not follow the changes to its "
            "files. Mount it without a cache of listings, or give another directory"
        )

    def _claim(self) -> bool:
        """Create and ``flock`` the lock file. Return False if another job got to it first.

        That job found the file before it was locked, and so removes it.
        """
        created = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        # The text is only for messages, so a full disk is fine. A bucket gets the file on close.
        with suppress(OSError), open(created, "w", encoding="utf-8") as file:
            file.write(describe_self())
        try:
            self._descriptor = os.open(self._path, os.O_RDWR)
        except FileNotFoundError:
            self.check_folder()
            return False
        return try_lock(self._descriptor) is not False

    def _remove_if_dead(self, name: str) -> None:
        path = os.path.join(self._folder, name)
        with suppress(FileNotFoundError), open(path, "rb") as file:
            is_free = try_lock(file.fileno(), shared=True)
            is_same_machine = name == LOCK or name.startswith(f"{LOCK}.{self._scope}.")
            if is_same_machine and is_free is not None:
                is_alive = not is_free
            else:
                is_alive = self._is_renewed(name, is_locked=is_free is False)
            if is_alive:
                raise KeepstepError(
                    f"{self._folder} is in use by {_holder(path)}. Wait for that job to end, or "
                    "give this one a directory of its own"
                )
            os.unlink(path)

    def _is_renewed(self, name: str, is_locked: bool) -> bool:
        path = os.path.join(self._folder, name)
        first = _touched(path)
        if not is_locked and time.time() - first > _STALE:
            return False
        patience = _SILENCE_IF_LOCKED if is_locked else _SILENCE
        notice(
            f"{self._folder} was locked by {_holder(path)}. Waiting up to {patience:g} s to see "
            "whether that job still runs"
        )
        until = time.monotonic() + patience
        while time.monotonic() < until and name in self._names():
            if _touched(path) != first:
                return True
            time.sleep(_RENEWAL / 4)
        return False

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL):
            with suppress(OSError, KeepstepError):  # The next change to the folder reports it.
                self.confirm()
                os.utime(self._path)

    def _names(self) -> list[str]:
        """List the lock files. NFS and gcsfuse cache single names, but not a listing."""
        try:
            names = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name for name in names if name.startswith(LOCK) and _NAME.fullmatch(name)]

    def _withdraw(self) -> None:
        self._close()
        with suppress(OSError):
            os.unlink(self._path)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def describe_self() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    since = datetime.now().astimezone().isoformat(" ", "seconds")
    text = f"process {os.getpid()} on {socket.gethostname()}, since {since}"
    return text + (f" (SLURM job {job})" if job else "")


def _touched(path: str) -> float:
    with open(path, "rb") as file:  # Opening the file makes NFS ask the server.
        return os.fstat(file.fileno()).st_mtime


def _holder(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        if text := file.readline(256).strip():
            return text
    return "another job"


def _release_in_child() -> None:
    """Drop the locks in a forked child. An orphaned loader worker would keep the ``flock``."""
    while _held:
        lock = _held.pop()
        lock._close()
        lock._guard, lock._released = threading.Lock(), threading.Event()
        lock._lost = "is in use by the process that this one was forked from"


in_forked_children(_release_in_child)
