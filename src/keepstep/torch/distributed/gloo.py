"""keepstep's own process groups. They use gloo whatever training uses, and touch no device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from keepstep.distributed.collective import Collective
from keepstep.distributed.requests import Channel
from keepstep.distributed.watchdog import (
    ENTRY,
    MEETING,
    Wait,
    Watchdog,
    ranks_text,
    report,
    warning_delay,
)
from keepstep.errors import KeepstepError, RankLostError
from keepstep.torch.copy.host import bytes_in
from keepstep.torch.distributed.channel import GlooChannel
from keepstep.torch.distributed.private import store_for_next_group


def world_size() -> int:
    is_job = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_job else 1


def _new_group(timeout: float) -> tuple[Any, Watchdog]:
    """Return a gloo group of all ranks, and a running watchdog for it. The caller closes both."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    store = store_for_next_group()
    try:
        _await_all(store, rank, size, timeout)
        group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise KeepstepError(
            f"the ranks could not connect over gloo ({_first_line(error)}). Every rank must "
            "enter the Run; on a host with several networks, set GLOO_SOCKET_IFNAME"
        ) from error
    watchdog = Watchdog(store, rank, size, timeout)
    watchdog.start()
    return group, watchdog


def _await_all(store: Any, rank: int, size: int, timeout: float) -> None:
    """Wait until all ranks have come to make the group, and report those that are late.

    A watchdog cannot do this: making a group blocks, and a store handles one thread at a time.
    """
    keys = [f"{ENTRY.name}/{each}" for each in range(size)]

    def absent_after(seconds: float) -> list[int]:
        with suppress(RuntimeError):
            store.wait(keys, timedelta(seconds=seconds))
            return []
        return [each for each, key in enumerate(keys) if not store.check([key])]

    store.set(keys[rank], "1")
    patience = warning_delay(timeout)
    if absent := absent_after(patience):
        if absent[:rank] == list(range(rank)):  # The lowest waiting rank reports for all.
            report(rank, patience, absent, ENTRY, timeout)
        if absent := absent_after(timeout - patience):
            raise RankLostError(
                f"{ranks_text(absent)} did not enter the run within {timeout:g} s. {ENTRY.cause}"
            )


class GlooCollective(Collective):
    """A ``Collective`` on a new gloo group. All ranks must make it at the same point."""

    def __init__(self, timeout: float, wait: Wait) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._wait = wait
        self._timeout = timeout
        self._failure: RankLostError | None = None
        # gloo's threads release a call's tensors a moment after it returns. Were they the last to
        # hold them, they would need the GIL, which torch 2.6 keeps while a group's threads end.
        self._recent: deque[Any] = deque(maxlen=8)
        self._group, self.watchdog = _new_group(timeout)

    def all_gather(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        self._call(distributed.all_gather, everyone, own, wait=MEETING)
        return [tuple(part.tolist()) for part in everyone]

    def gather_objects(self, value: Any) -> list[Any]:
        """Return the values of all ranks on rank 0. They may hold tensors."""
        values = None if self.rank else [None] * self.size
        self._call(distributed.gather_object, _on_cpu(value) if self.rank else None, values, 0)
        self._recent.pop()  # They may be large, and gloo never held them.
        return [value, *values[1:]] if values else []

    def max(self, numbers: Sequence[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._call(distributed.all_reduce, tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def gather(self, text: str) -> list[str]:
        (size,) = self.max([len(text)])
        received = None if self.rank else [_padded("", size) for _ in range(self.size)]
        self._call(distributed.gather, _padded(text, size), received, 0)
        return list(map(_text, received or ()))

    def scatter(self, texts: Sequence[str]) -> str:
        (size,) = self.max([max(map(len, texts), default=0)])
        own, sent = _padded("", size), [_padded(text, size) for text in texts]
        self._call(distributed.scatter, own, sent or None, 0)
        return _text(own)

    def open_channel(self) -> Channel:
        group, watchdog = _new_group(self._timeout)
        watchdog.close()
        return GlooChannel(group, self._timeout)

    def close(self) -> None:
        self.watchdog.close()
        group, self._group = self._group, None
        self._failure = self._failure or RankLostError("this rank has left the run")
        if group is not None:
            with suppress(ValueError):  # The script has destroyed all groups already.
                distributed.destroy_process_group(group)

    def _call(
        self, collective: Callable[..., Any], *arguments: Any, wait: Wait | None = None
    ) -> None:
        if self._failure is None:
            self._recent.append(arguments)
            try:
                with self.watchdog.waiting(wait or self._wait):
                    collective(*arguments, group=self._group)
                return
            except (RuntimeError, ValueError) as error:
                # Only the text is kept: a traceback would keep the group, and its sockets, open.
                self._failure = self._explained(_first_line(error))
        raise RankLostError(str(self._failure))

    def _explained(self, cause: str) -> RankLostError:
        if not distributed.is_initialized():
            return RankLostError(
                "the process groups were destroyed inside the Run's block: "
                "call destroy_process_group() after it"
            )
        if "timed out" in cause.lower():
            return RankLostError.after(self._timeout)
        return RankLostError(f"another rank has died, or cannot be reached ({cause})")


def _padded(text: str, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode("ascii").ljust(size)), dtype=torch.uint8)


def _text(tensor: torch.Tensor) -> str:
    return bytes_in(tensor).tobytes().decode("ascii")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". This is typically")[0][:300]


def _on_cpu(value: Any) -> Any:
    """Move tensors to the CPU, or rank 0 would open the sender's device to receive them."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value
