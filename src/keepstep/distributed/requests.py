"""Requests from any thread of one rank to another rank, which answers them in the background.

A request and its reply are each a head of fixed size, a JSON text, and optional bytes.
"""

from __future__ import annotations

import errno
import itertools
import json
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from keepstep import errors
from keepstep.errors import KeepstepError

Json = Any
Wait = Callable[[float], None]
"""Waits up to that many seconds for a message. It raises ``OSError`` if the other rank is lost."""
Handler = Callable[[Json, memoryview], Json | memoryview]

_HEAD = struct.Struct("<4q")
"""The sender's rank, the request's tag, and the sizes of the text and of the bytes."""
_REQUESTS = 0
_LAST = -1
"""In place of a tag: no request follows."""
_AT_ONCE = 16
_FOR_EVER = 1e9
_SECONDS_TO_LEAVE = 2.0
_NOTHING = memoryview(b"")


class Channel(Protocol):
    """Messages between two ranks, on a group that nothing else uses. Any thread may call it."""

    rank: int
    timeout: float

    def send(self, rank: int, tag: int, data: memoryview) -> Wait: ...

    def receive(self, rank: int | None, tag: int, into: memoryview) -> Wait:
        """Begin to receive from ``rank``, or with None from any. That never notices a lost rank."""

    def close(self) -> None:
        """Disconnect, so that a rank which waits for this one gets an error."""


class Requests:
    """One rank's end: it asks the ``servers``, and answers with ``handle`` if it is one of them."""

    def __init__(self, channel: Channel, servers: Sequence[int], handle: Handler | None) -> None:
        self.rank, self.timeout = channel.rank, channel.timeout
        self.has_ended = threading.Event()
        """Set once this rank answers no more requests."""
        self._channel, self._servers, self._handle = channel, servers, handle
        self._count = itertools.count()
        self._slots = threading.Semaphore(_AT_ONCE)
        if handle is None:
            self.has_ended.set()
        else:
            threading.Thread(target=self._serve, name="keepstep-node", daemon=True).start()

    def begin(
        self, rank: int, request: Json, data: memoryview = _NOTHING
    ) -> Callable[[memoryview | None, float], Json]:
        """Send a request, and return a function that waits for its reply, or raises its error.

        That function takes the memory for a reply of bytes, whose count it then returns, and the
        time to wait. It must be called, and those of several requests in the order of their ranks.
        """
        tag = 1 + 2 * (next(self._count) % (1 << 29))
        sending = self._send(rank, _REQUESTS, tag, tag, request, data)

        def finish(into: memoryview | None, seconds: float) -> Json:
            for wait in sending:
                wait(seconds)
            head = self._receive(rank, tag + 1, _HEAD.size, seconds)
            _, _, length, size = _HEAD.unpack(head)
            reply = json.loads(bytes(self._receive(rank, tag + 1, length, seconds)))
            if "error" in reply:
                raise parse_error(reply["error"])
            if into is not None and size:
                self._channel.receive(rank, tag + 1, into[:size])(seconds)
            return reply["value"] if into is None else size

        return finish

    def dismiss(self) -> None:
        """End all servers' threads. The first server calls it once no rank has more to ask."""
        for rank in self._servers[1:]:
            self._send_last(rank)
        self.has_ended.wait(_SECONDS_TO_LEAVE)

    def close(self) -> None:
        self._channel.close()

    def _send(
        self, rank: int, head_tag: int, body_tag: int, tag: int, value: Json, data: memoryview
    ) -> list[Wait]:
        text = json.dumps(value).encode()
        head = _HEAD.pack(self.rank, tag, len(text), len(data))
        parts = (head_tag, memoryview(head)), (body_tag, memoryview(text)), (body_tag, data)
        return [self._channel.send(rank, each, part) for each, part in parts if len(part)]

    def _send_last(self, rank: int) -> None:
        with suppress(OSError):
            head = memoryview(_HEAD.pack(self.rank, _LAST, 0, 0))
            self._channel.send(rank, _REQUESTS, head)(_SECONDS_TO_LEAVE)

    def _receive(self, rank: int | None, tag: int, size: int, seconds: float) -> memoryview:
        into = memoryview(bytearray(size))
        if size:
            self._channel.receive(rank, tag, into)(seconds)
        return into

    def _serve(self) -> None:
        try:
            while True:
                head = _HEAD.unpack(self._receive(None, _REQUESTS, _HEAD.size, _FOR_EVER))
                if head[1] == _LAST:
                    break
                self._slots.acquire()
                name = "keepstep-node"
                try:
                    threading.Thread(target=self._answer, args=head, name=name, daemon=True).start()
                except RuntimeError:  # Out of threads, or the interpreter is exiting.
                    self._answer(*head)
            if self.rank == self._servers[1]:  # No rank can send to itself.
                self._send_last(self._servers[0])
        except OSError:
            self._channel.close()
        finally:
            self.has_ended.set()

    def _answer(self, rank: int, tag: int, length: int, size: int) -> None:
        assert self._handle is not None
        try:
            request = json.loads(bytes(self._receive(rank, tag, length, self.timeout)))
            data = self._receive(rank, tag, size, self.timeout)
            reply: Mapping[str, Json]
            try:
                value = self._handle(request, data)
                is_bytes = isinstance(value, memoryview)
                reply, data = {"value": None if is_bytes else value}, _NOTHING
                data = value if is_bytes else data
            except Exception as error:
                reply, data = {"error": describe_error(error, self.rank)}, _NOTHING
            for wait in self._send(rank, tag + 1, tag + 1, tag, reply, data):
                wait(self.timeout)
        except OSError:
            pass  # The rank that asked is lost, which the job's collectives report.
        finally:
            self._slots.release()


def describe_error(error: BaseException, rank: int) -> Json:
    """Return ``error`` as JSON, for ``parse_error`` on another rank."""
    kind = type(error).__name__ if isinstance(error, KeepstepError) else None
    text = str(error) if isinstance(error, KeepstepError | OSError) else repr(error)
    number = getattr(error, "errno", None)
    if kind is None and number is not None:
        text = text.removeprefix(f"[Errno {number}] ")
    return [kind, number, f"on the node of rank {rank}, {text}"]


def parse_error(described: Json) -> Exception:
    kind, number, text = described
    if kind is None:
        return OSError(number or errno.EIO, text)
    error: Exception = getattr(errors, kind, KeepstepError)(text)
    if isinstance(error, OSError):
        error.errno = number
    return error
