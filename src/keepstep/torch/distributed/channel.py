"""Messages between two ranks, over a gloo group."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from keepstep.distributed.requests import Channel, Wait

_UNUSED_TAG = (1 << 31) - 1
_AT_ONCE = 0.001


class GlooChannel(Channel):
    """A ``Channel`` that owns ``group``. A wait that times out cuts all of its connections."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.timeout = distributed.get_rank(), timeout
        self._size, self._group = distributed.get_world_size(), group

    def send(self, rank: int, tag: int, data: memoryview) -> Wait:
        writable = memoryview(bytearray(data)) if data.readonly else data
        return self._begin(distributed.isend, rank, tag, writable)

    def receive(self, rank: int | None, tag: int, into: memoryview) -> Wait:
        return self._begin(distributed.irecv, rank, tag, into)

    def close(self) -> None:
        # A thread that waits for any rank keeps the sockets open, and only a time-out closes them.
        for rank in set(range(self._size)) - {self.rank}:
            with suppress(OSError):
                self.receive(rank, _UNUSED_TAG, memoryview(bytearray(1)))(_AT_ONCE)
        group, self._group = self._group, None
        if group is not None:
            with suppress(ValueError):  # The script has destroyed all groups already.
                distributed.destroy_process_group(group)

    def _begin(
        self, call: Callable[..., Any], rank: int | None, tag: int, data: memoryview
    ) -> Wait:
        with _reporting_loss(rank):
            if (group := self._group) is None:
                raise ValueError("this rank has left the run")
            work = call(torch.frombuffer(data, dtype=torch.uint8), rank, group=group, tag=tag)

        def wait(seconds: float) -> None:
            with _reporting_loss(rank):
                work.wait(timedelta(seconds=seconds))

        return wait


@contextmanager
def _reporting_loss(rank: int | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise OSError(errno.ENOTCONN, f"the node of rank {rank} does not answer") from error
