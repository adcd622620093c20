"""One rank's connection to the leaders of all nodes."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from keepstep.distributed.requests import Channel, Requests
from keepstep.errors import Preempted, is_abrupt
from keepstep.storage.base import Storage
from keepstep.tiers.nodes.server import NodeServer

Json = Any
_NOTHING = memoryview(b"")
_SECONDS_BETWEEN_PINGS = 0.25
_GRACE = 2.0
"""Seconds. A leader that has failed stays this long after rank 0 has last needed it."""


class Leaders:
    """Sends requests to leaders. A leader's requests to itself are plain calls."""

    def __init__(
        self, local: Storage, mirror: Storage, of_rank: Sequence[int], channel: Channel | None
    ) -> None:
        """``of_rank`` has each rank's leader. A single node needs no ``channel``."""
        self.rank = rank = channel.rank if channel else 0
        self.of_rank, self.all, self.own = of_rank, sorted(set(of_rank)), of_rank[rank]
        self.server = server = NodeServer(local, mirror, rank) if rank == self.own else None
        handle = server.handle if server else None
        self._requests = Requests(channel, self.all, handle) if channel else None
        self._is_closed = False

    def ask_all(
        self, *request: Json, among: Iterable[int] | None = None, data: memoryview = _NOTHING
    ) -> dict[int, Json]:
        """Send all leaders the same request. See ``ask_each``."""
        leaders = self.all if among is None else among
        return self.ask_each(dict.fromkeys(leaders, request), data)

    def ask_each(
        self, requests: Mapping[int, Json], data: memoryview = _NOTHING
    ) -> dict[int, Json]:
        """Return each leader's answer. If any has failed, raise once all have answered."""
        answers = self.try_each(requests, data)
        for answer in answers.values():
            if isinstance(answer, Exception):
                raise answer
        return answers

    def try_each(
        self, requests: Mapping[int, Json], data: memoryview = _NOTHING
    ) -> dict[int, Json]:
        """Return each leader's answer, or its error. They all work at the same time."""
        waiting = {
            leader: self._begin(leader, requests[leader], data) for leader in sorted(requests)
        }
        answers = {}
        for leader, finish in waiting.items():
            try:
                answers[leader] = finish(None)
            except Exception as error:
                answers[leader] = error
        return answers

    def read_into(self, leader: int, name: str, start: int, target: memoryview) -> int:
        """Read from a file of another node."""
        return int(self._begin(leader, ["read", name, start, len(target)], _NOTHING)(target))

    def begin_to_leave(self) -> None:
        """Note that this rank waits for no other, so that the others can safely wait for it."""
        if self.server is not None:
            self.server.is_leaving = True

    def close(self, error: BaseException | None) -> None:
        """Disconnect. A leader first waits for rank 0, which may still need its files."""
        try:
            if self._requests is not None and self.server is not None:
                if not self.rank:
                    self._requests.dismiss()
                elif not is_abrupt(error):
                    self._linger(self._requests, self.server, has_failed=_is_failure(error))
        finally:
            self._is_closed = True
            if self.server is not None and self.rank:
                self.server.unlock()
            if self._requests is not None:
                self._requests.close()

    def _linger(self, requests: Requests, server: NodeServer, has_failed: bool) -> None:
        # After an error on this rank alone, rank 0 waits in a collective until this process ends.
        since, patience = time.monotonic(), 2 * _GRACE if has_failed else requests.timeout
        with suppress(OSError):
            while not requests.has_ended.wait(_SECONDS_BETWEEN_PINGS):
                idle = time.monotonic() - max(since, server.last_used)
                if idle > (_GRACE if has_failed else requests.timeout):
                    return
                if requests.begin(0, ["is_leaving"])(None, patience):
                    since = time.monotonic()

    def _begin(
        self, leader: int, request: Json, data: memoryview
    ) -> Callable[[memoryview | None], Json]:
        own, requests = self.server, self._requests
        if own is not None and leader == self.rank:
            return lambda into: own.handle(request, data)
        try:
            if requests is None or self._is_closed:
                raise OSError(errno.ENOTCONN, "this rank has left the run")
            finish = requests.begin(leader, request, data)
        except OSError as error:
            failure = error

            def fail(into: memoryview | None) -> None:
                raise failure

            return fail
        return lambda into: finish(into, requests.timeout)


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Preempted)
