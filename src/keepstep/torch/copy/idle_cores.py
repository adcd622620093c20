"""Copying tensors on the host with the cores that a stall leaves idle.

torch copies with as many threads as it trains with. One thread gets about half of the memory's
bandwidth, and one is what torchrun and many scripts give it.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from keepstep.system.memory import ranks_on_machine
from keepstep.system.processes import usable_cores
from keepstep.torch import private
from keepstep.torch.copy.host import plain_mode

_MOST_THREADS = 4
_PIECE = 16 << 20
"""The least work that is worth a thread."""

Pairs = tuple[list[torch.Tensor], list[torch.Tensor]]


def copy_on_host(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    count = 1
    if torch.get_num_threads() == 1:
        size = sum(target.nbytes for target in targets)
        count = min(_MOST_THREADS, usable_cores() // ranks_on_machine(), size // _PIECE)
    if count < 2:
        return private.copy_all(targets, sources)
    shares: list[Pairs] = [([], []) for _ in range(count)]
    done = 0
    for target, source in _pieces(targets, sources):
        share = shares[min(count - 1, (done + target.nbytes // 2) * count // size)]
        share[0].append(target)
        share[1].append(source)
        done += target.nbytes
    with ThreadPoolExecutor(count - 1, "keepstep-copy") as pool:
        helpers = []
        for share in shares[1:]:
            try:
                helpers.append(pool.submit(_copy, share))
            except RuntimeError:  # Out of threads, or the interpreter is exiting.
                _copy(share)
        _copy(shares[0])
        for helper in helpers:
            helper.result()


def _pieces(
    targets: list[torch.Tensor], sources: list[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for target, source in zip(targets, sources, strict=True):
        if (count := target.nbytes // _PIECE) < 2:
            yield target, source
        else:
            yield from zip(target.chunk(count), source.chunk(count), strict=True)


def _copy(share: Pairs) -> None:
    with plain_mode():  # Each thread has its own mode.
        private.copy_all(*share)
