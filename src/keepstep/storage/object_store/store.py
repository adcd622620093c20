"""Storage under a prefix of an object store."""

from __future__ import annotations

import bisect
import builtins
import errno
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from keepstep._log import WarnOnce, warn
from keepstep.storage.base import Span, join
from keepstep.storage.object_store.clients import (
    Client,
    RequestKind,
    client_for,
    iterate_off_thread,
)
from keepstep.storage.object_store.lease import Lease
from keepstep.storage.object_store.retries import RangeError
from keepstep.storage.urls import Address

T = TypeVar("T")

PART = 16 << 20
"""The part size of a multipart upload. A file up to this size is sent in one request."""
_SENT_AT_ONCE = 256 << 10
"""Even a slow link sends this many bytes almost at once."""
_MOST_PARTS = 9_000
_PARTS_AT_ONCE = 8
_WIDEST_GAP = 1 << 20
"""The largest gap between ranges that are fetched together. It costs about as much as a request."""
_LARGEST_COPY = 5 * 10**9
"""S3's limit for a copy in one request, which is the only kind of copy that obstore has."""
_MOST_FAILED_COPIES = 3
"""Copying stops after this many failures in a row, as each wastes its retries or a time-out."""
_MOST_ORIGINS = 1 << 14


class ObjectStorage:
    """A ``Storage`` on S3, Google Cloud Storage or Azure.

    An object appears complete and durable, or not at all. Folders are only prefixes of names.
    """

    can_rename_folders = has_empty_folders = False
    has_high_latency = has_lease = True
    is_in_memory = False

    def __init__(self, address: Address) -> None:
        self.root = str(address)
        self._address = address
        self._connected: Client | None = None
        self._lease: Lease | None = None
        self._listings: dict[str, builtins.list[str]] | None = None
        self._warn_once = WarnOnce()
        self._origins: dict[str, tuple[str, str]] = {}
        """For each object: the original that it is a copy of, and the first ETag that it had."""
        self._mutex = threading.Lock()
        self._failed_copies = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStorage, (self._address,)

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def lock(self) -> Lease:
        self._lease = Lease(self)
        return self._lease

    def list(self, folder: str) -> builtins.list[str]:
        listings = {} if self._listings is None else self._listings
        if folder not in listings:
            key = self._key(folder)
            found = self._request(folder, lambda store: store.list_with_delimiter(key or None))
            keys = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
            # Web consoles create a folder as an empty object with the folder's name.
            listings[folder] = [each.rpartition("/")[2] for each in set(keys) - {key}]
        return [*listings[folder]]

    @contextmanager
    def caching_listings(self) -> Iterator[None]:
        self._listings = {}
        try:
            yield
        finally:
            self._listings = None

    def is_link(self, name: str) -> bool:
        return False

    def size(self, name: str) -> int:
        return self._head(name)[0]

    @contextmanager
    def open(self, name: str, spans: Sequence[Span] = ()) -> Iterator[_OpenObject]:
        yield _OpenObject(self, name, spans)

    def get(self, name: str) -> bytes:
        return bytes(self._request(name, lambda store: store.get(self._key(name)).bytes()))

    def get_range(self, name: str, start: int, size: int) -> memoryview:
        key = self._key(name)
        with suppress(RangeError):
            return memoryview(
                self._request(name, lambda store: store.get_range(key, start=start, length=size))
            )
        return memoryview(b"")

    def put(
        self, name: str, data: bytes | memoryview, replace: bool = True, check_lease: bool = False
    ) -> None:
        """Write an object in one request. With ``check_lease``, confirm the lease first."""

        def send(store: Any) -> None:
            mode = "overwrite" if replace else "create"
            store.put(self._key(name), data, mode=mode, use_multipart=False)

        self._forget(name)
        try:
            kind = RequestKind.PROMPT if len(data) <= _SENT_AT_ONCE else RequestKind.SLOW
            self._request(name, send, kind, check_lease)
        except NotImplementedError:  # The user has turned conditional writes off.
            if replace:
                raise
            self.put(name, data, check_lease=check_lease)
        except FileExistsError:
            if self.get(name) != bytes(data):  # If equal, an earlier attempt wrote it.
                raise

    def make_folder(self, folder: str) -> None:
        """Do nothing: an object store has no folders."""

    def create(self, name: str, data: memoryview, size: int | None = None) -> None:
        data = data[:size]
        if len(data) <= PART:
            self.put(name, data, replace=False)
        else:
            pieces = (data[at : at + PART] for at in range(0, len(data), PART))
            self.receive(name, pieces, len(data))

    def receive(self, name: str, pieces: Iterable[memoryview], size: int) -> None:
        if size <= PART:
            self.put(name, b"".join(pieces), replace=False)
            return

        has_begun = is_drawn = False

        def confirmed() -> Iterator[memoryview]:
            nonlocal has_begun, is_drawn
            has_begun = True
            yield from pieces
            # A multipart upload cannot be create-only, so confirm the lease as late as possible.
            self._confirm()
            is_drawn = True

        def send(store: Any) -> None:  # From an iterator, obstore sends without copying.
            part = PART * -(-size // (PART * _MOST_PARTS))
            source = iterate_off_thread(confirmed())
            store.put(self._key(name), source, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

        self._forget(name)
        try:
            where = self.locate(name)
            self._client.request(
                where, send, RequestKind.MULTIPART, may_retry=lambda: not has_begun
            )
        except OSError as error:
            # If only the last answer was lost, the object is whole, and a retry finds no upload.
            with suppress(OSError):
                if is_drawn and error.errno == errno.EIO and self.size(name) == size:
                    return
            raise

    def link(self, name: str, new_name: str) -> None:
        """Copy an object within the store."""
        # Azure may keep copying after it answers, and obstore can neither await nor stop that.
        is_off = self._address.scheme == "az" or self._failed_copies >= _MOST_FAILED_COPIES
        if is_off or (size := self.size(name)) > _LARGEST_COPY:
            raise OSError(errno.ENOTSUP, "It cannot be copied within the store", self.locate(name))
        origin = self._origins.get(name, (name,))[0]
        keys = self._key(name), self._key(new_name)
        self._forget(new_name)
        try:
            # A copy cannot be made create-only.
            self._request(
                new_name, lambda store: store.copy(*keys), RequestKind.SLOW, check_lease=True
            )
            copied, tag = self._head(new_name)  # S3 may answer 200, and then fail.
            if copied != size:
                raise OSError(errno.EIO, "the copy has the wrong size", self.locate(new_name))
        except OSError as error:
            self.remove(new_name)  # Raises in an outage, which is then not counted as a failure.
            self._count_failed_copy(error)
            raise
        self._failed_copies = 0
        self._note(new_name, origin, tag)

    def identity(self, name: str) -> tuple[str, bool]:
        """Return an object's original, and whether its ETag has changed since it was first seen.

        A store does not record copies, so only those made through this instance are known.
        """
        tag = self._head(name)[1]
        origin, first_tag = self._note(name, name, tag)
        return origin, tag != first_tag

    def publish(self, name: str, data: bytes, replace: bool = True) -> None:
        self.put(name, data, replace, check_lease=True)

    def rename(self, name: str, new_name: str) -> None:
        self.publish(new_name, self.get(name))
        self.remove(name)

    def sync_folder(self, folder: str) -> None:
        """Do nothing: an object is durable as soon as it appears."""

    def remove(self, *names: str) -> None:
        if not names:
            return
        self._forget(*names)
        keys = [self._key(name) for name in names]
        try:
            self._request(names[0], lambda store: store.delete(keys), check_lease=True)
        except FileNotFoundError:  # Some stores stop at the first that is absent.
            for name in names if len(names) > 1 else ():
                self.remove(name)

    def remove_folder(self, folder: str) -> None:
        """Delete an empty folder, which a folder-based store such as SeaweedFS still lists."""
        self._forget(folder)
        if not self.list(folder):
            with suppress(OSError):
                self._request(folder, lambda store: store.delete(self._key(folder)))

    def discard_uploads(self, folder: str, names: Collection[str]) -> None:
        if (account := self._client.account) is None:
            return
        prefix = join(self._key(folder), "")
        which = self._address.bucket, prefix, {prefix + name for name in names}
        try:
            self._request(folder, lambda _: account.abort_uploads(*which), check_lease=True)
        except OSError as error:
            self.list(folder)  # Raises in an outage, so that the clean-up is retried later.
            self._warn_once(
                f"parts of unfinished uploads may be left in {self.root}, as {error}. Allow "
                "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload, or give the bucket "
                "a lifecycle rule that aborts them"
            )

    def free_bytes(self) -> int | None:
        return None

    @property
    def _client(self) -> Client:
        if self._connected is None:
            self._connected = client_for(self._address.scheme, self._address.bucket)
        return self._connected

    def _request(
        self,
        name: str,
        send: Callable[[Any], T],
        kind: RequestKind = RequestKind.PROMPT,
        check_lease: bool = False,
    ) -> T:
        """Send a request. With ``check_lease``, confirm the lease before each attempt.

        Another job may take the lease over during an outage.
        """
        check = self._confirm if check_lease else lambda: None
        return self._client.request(self.locate(name), send, kind, check)

    def _key(self, name: str) -> str:
        return join(self._address.prefix, name).removesuffix("/")

    def _head(self, name: str) -> tuple[int, str]:
        found = self._request(name, lambda store: store.head(self._key(name)))
        return int(found["size"]), found["e_tag"]

    def _note(self, name: str, origin: str, tag: str) -> tuple[str, str]:
        """Record an object's origin, unless it has one already.

        The oldest records are dropped, since most ranks never remove a file.
        """
        with self._mutex:
            if len(self._origins) > _MOST_ORIGINS:
                del self._origins[next(iter(self._origins))]
            return self._origins.setdefault(name, (origin, tag))

    def _count_failed_copy(self, error: OSError) -> None:
        with self._mutex:
            self._failed_copies += 1
            if self._failed_copies == _MOST_FAILED_COPIES:
                warn(
                    f"copies within {self.root} keep failing: {error}. From now on this launch "
                    "uploads unchanged files too"
                )

    def _confirm(self) -> None:
        if self._lease is not None:
            self._lease.confirm()

    def _forget(self, *names: str) -> None:
        listings = self._listings or {}
        for name in names:
            with self._mutex:
                self._origins.pop(name, None)
            parts = name.split("/")
            for depth in range(len(parts) + 1):
                listings.pop("/".join(parts[:depth]), None)


class _OpenObject:
    """Fetches neighbouring ranges in one request, as a checkpoint has many small tensors."""

    def __init__(self, storage: ObjectStorage, name: str, spans: Sequence[Span]) -> None:
        self._storage, self._name = storage, name
        self._runs: list[tuple[int, int]] = []
        for start, size in sorted(spans):
            if self._runs and start - self._runs[-1][1] <= _WIDEST_GAP:
                first, stop = self._runs.pop()
                self._runs.append((first, max(stop, start + size)))
            else:
                self._runs.append((start, start + size))
        self._fetched = (0, 0), memoryview(b"")

    def read_into(self, start: int, target: memoryview) -> int:
        if not target:
            return 0
        stop = start + len(target)
        run, data = self._fetched
        if not (run[0] <= start and stop <= run[1]):
            at = bisect.bisect_right(self._runs, start, key=lambda run: run[0])
            run = self._runs[at - 1] if at and stop <= self._runs[at - 1][1] else (start, stop)
            data = self._storage.get_range(self._name, run[0], run[1] - run[0])
            self._fetched = run, data
        found = data[start - run[0] : stop - run[0]]
        # Unlike a memoryview, NumPy copies without the GIL.
        np.frombuffer(target, np.uint8)[: len(found)] = np.frombuffer(found, np.uint8)
        return len(found)
