"""A second DataLoader that does the work of the user's, and draws the same random numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader

from keepstep.interop.mismatch import listed
from keepstep.loop.cursor import Saved, length_of
from keepstep.objects.rng import RngStates
from keepstep.torch import private
from keepstep.torch.data.cursor import LoaderContext, LoaderCursor
from keepstep.torch.data.worker_state import MOST_BYTES, MOST_VALUES
from keepstep.torch.data.workers import Report, start_worker, unchanged
from keepstep.torch.rng import freeze, thaw

_COPIED = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class ProxyLoader(DataLoader[Any]):
    """A DataLoader with the worker settings of ``loader``, whose dataset ``work`` makes batches."""

    def __init__(self, loader: DataLoader[Any], work: Any, tasks: Any = None) -> None:
        super().__init__(
            work,
            batch_size=None,
            sampler=tasks,
            collate_fn=unchanged,
            worker_init_fn=start_worker,
            **{name: getattr(loader, name) for name in _COPIED},
        )


class ProxyCursor(LoaderCursor):
    """A cursor that gets its batches from a ``ProxyLoader``, with a report beside each.

    From the reports it keeps each worker's random states as of its last batch that was consumed.
    """

    follows_workers = True

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(loader, context, carried)
        self._proxy: ProxyLoader | None = None
        self._workers: dict[int, RngStates] = {}
        self._seed_source: Any = None
        """The random state that the workers' base seed was drawn from."""

    def replaced(self, loader: Any) -> None:
        super().replaced(loader)
        self._proxy = None

    def close(self) -> None:
        super().close()
        if self._proxy is not None and not self._proxy.persistent_workers:
            self._proxy = None

    def _adopt(self, loader: DataLoader[Any], proxy: ProxyLoader) -> ProxyLoader:
        self._proxy = proxy
        if loader.persistent_workers:
            # A script that also iterates the loader itself must get the same workers.
            _DirectIterator(lambda: self._direct_pass(proxy), length_of(loader)).install_in(loader)
        return proxy

    def _note_seed_source(self, proxy: ProxyLoader) -> None:
        self._seed_source = freeze(proxy.generator or torch.default_generator)

    def _start_with_old_seed(self, proxy: ProxyLoader) -> Iterator[Any]:
        """Start the workers with the base seed that they had before the restart."""
        own, proxy.generator = proxy.generator, torch.Generator()
        if self._seed_source is not None:
            thaw(proxy.generator, self._seed_source)
        try:
            with self._as_workers_saw():
                return iter(proxy)
        finally:
            proxy.generator = own

    def _unpacked(self, results: Iterator[Any]) -> Iterator[Any]:
        """Return the batches. It is no generator, which one failed batch would end."""
        return map(itemgetter(0), filter(self._is_batch, results))

    def _is_batch(self, result: Any) -> bool:
        self._take(result[1])
        return bool(result[1].has_batch)

    def _take(self, report: Report) -> None:
        if report.lost:
            self._context.warn(
                f"the workers of this {self.name} change {listed(report.lost)}, which is too large "
                f"to save from there (over {MOST_BYTES >> 10} KiB or {MOST_VALUES:,} values), so a "
                "resume starts it over. Unless it is only a cache, keep it in an IterableDataset "
                "with state_dict and load_state_dict, or use num_workers=0"
            )
        if report.rng:
            self._workers[report.worker] = {**self._workers.get(report.worker, {}), **report.rng}

    def _direct_pass(self, proxy: ProxyLoader) -> Iterator[Any]:
        """Return a pass for a script that iterates the loader itself, outside ``run.batches``."""
        raise NotImplementedError


class _DirectIterator(private.ProxyIterator, Iterator[Any]):
    """What ``iter(loader)`` returns while a proxy loader owns the loader's persistent workers."""

    def __init__(self, begin: Callable[[], Iterator[Any]], length: int | None) -> None:
        self._begin = begin
        self._length = length
        self._batches: Iterator[Any] = iter(())

    def restart(self) -> None:
        self._batches = self._begin()

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no len()")
        return self._length
