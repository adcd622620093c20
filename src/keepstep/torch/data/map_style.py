"""Resuming a DataLoader over a map-style dataset by skipping indices, not loading samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torch.utils.data.distributed import DistributedSampler

from keepstep.loop.cursor import Saved
from keepstep.loop.draw_log import END, DrawLog
from keepstep.torch import private
from keepstep.torch.copy import devices
from keepstep.torch.data.cursor import LoaderContext
from keepstep.torch.data.fingerprint import TorchDrawLog
from keepstep.torch.data.partition import rank_share, sampler_of
from keepstep.torch.data.proxy_loader import ProxyCursor, ProxyLoader
from keepstep.torch.data.running import EpochLog, RunningWorkers, for_running_workers
from keepstep.torch.data.workers import MapWork, Report, Task
from keepstep.torch.rng import CpuRngSet, seed_globals


class _Tasks:
    """The proxy loader's sampler. torch calls ``iter`` on it as often as it would on the user's."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Task]] = lambda: iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.make()


class _Pass(Iterator[Task]):
    """The tasks of one pass: first the ``idle`` ones, then the batches from number ``first``."""

    def __init__(
        self,
        sampler: Any,
        log: DrawLog,
        seed: tuple[int, int] | None,
        first: int,
        idle: list[Task],
    ) -> None:
        self.stopped = False
        self._source = iter(sampler) if seed is None else _seeded(sampler, seed)
        self._log = log
        self._seed = seed
        self._first = first
        self._idle = idle[::-1]
        self._number = 0

    def skip(self) -> None:
        while self._number < self._first and not self.stopped:
            self._draw()

    def __next__(self) -> Task:
        if self._idle:
            return self._idle.pop()
        self.skip()
        indices = END if self.stopped else self._draw()
        if indices is END:
            raise StopIteration
        return Task(indices, self._seed and (*self._seed, self._number))

    def _draw(self) -> Any:
        indices = self._log.draw(self._source)
        self.stopped = indices is END
        self._number += 1
        return indices


class MapStyleCursor(ProxyCursor):
    """Runs the user's sampler itself, and has a proxy loader make each batch as one task."""

    kind = "IndexedFeed"

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(loader, context, carried)
        self._tasks = _Tasks()
        self._sampler: Any = None
        self._pass: _Pass | None = None
        self._unfinished: Iterator[Any] | None = None
        """The last pass on persistent workers, which finish their queues after a ``break``."""
        self._taken_over: RunningWorkers | None = None
        self._epochs = EpochLog(None)

    def release(self) -> None:
        super().release()
        if self._taken_over is not None:
            private.set_running_iterator(self.loader(), self._taken_over.iterator)

    def _own(self, source: Iterator[Any]) -> Iterator[Any]:
        return source

    def _join(self, loader: Any, running: private.RunningPass, own: Saved | None) -> Iterator[Any]:
        states, count = own["workers"] if own else {}, loader.num_workers
        skip, idle = max(0, self.taken - running.ordered), []
        if skip and count:
            turns = ((running.ordered + turn) % count for turn in range(count))
            idle = [Task(None, restore=states.get(worker, {})) for worker in turns]
            idle += [Task(None, restore={})] * (skip % count)
        self._log.draws, self._log.logs_draws = running.ordered, not _is_stock(loader)
        self._epochs = EpochLog(own and own.get("epochs"))

        def tasks(indices: Iterator[Any]) -> Iterator[Any]:
            indices = self._epochs.logged(indices, loader.sampler, running.ordered)
            self._pass = made = _Pass(indices, self._log, None, skip, idle)
            return for_running_workers(made) if count else map(attrgetter("indices"), made)

        if loader.persistent_workers:
            self._proxy_of(loader)
        running.filter_indices(tasks)
        # The batches that were asked for already come without a report.
        early = itertools.islice(running, running.ordered - running.yielded if count else None)
        results = itertools.chain(zip(early, itertools.repeat(Report(0))), running)
        for _ in itertools.islice(results, max(0, self.taken - skip - running.yielded) + len(idle)):
            pass
        assert self._pass is not None
        self._pass.skip()
        self._workers = dict(states)
        self._unfinished = results if loader.persistent_workers else None
        return self._unpacked(results) if count else running

    def _begin(self, loader: Any) -> Iterator[Any]:
        return self._unpacked(self._start_pass(loader, 0, []))

    def _skip(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        states, count = own["workers"] if own else {}, loader.num_workers
        if count and not loader.in_order:
            self._context.warn_inexact(
                "with in_order=False, batches come in the order they are ready"
            )
        # Idle tasks: one to set each worker's random states, and more to keep their turn order.
        idle = [Task(None, restore=states.get(worker, {})) for worker in range(count)]
        idle += [Task(None, restore={})] * (self.taken % count if count else 0)
        results = self._start_pass(loader, self.taken, idle if loader.in_order else [])
        self._workers = dict(states)
        for _ in itertools.islice(results, len(idle) if loader.in_order else 0):
            pass
        if self._pass is not None:
            self._pass.skip()
        return self._unpacked(results)

    def _resume_exhausted(self, own: Saved) -> None:
        loader = self.loader()
        if loader.persistent_workers:
            self._carried = {**self._carried, **own}
            self._warm_up(loader)

    def _warm_up(self, loader: Any) -> None:
        proxy = self._proxy_of(loader)
        self._workers = dict(self._carried.get("workers", {}))
        self._seed_source = self._carried.get("seed_source")
        idle = [Task(None, restore=self._workers.get(w, {})) for w in range(loader.num_workers)]
        self._tasks.make = lambda: iter(idle)
        for _ in self._start_with_old_seed(proxy):
            pass

    def _now(self) -> Any:
        return self.sampler_state.now(with_dataset=True)

    def _own_place(self, loader: Any) -> Saved:
        return {"workers": dict(self._workers), "epochs": self.running and self._epochs.export()}

    def _own_carry(self, is_open: bool) -> Saved:
        if self._proxy is None or not self._proxy.persistent_workers:
            return {}
        if not is_open:
            self._drain()
        return {"workers": dict(self._workers), "seed_source": self._seed_source}

    def _direct_pass(self, proxy: ProxyLoader) -> Iterator[Any]:
        self._drain()
        new_pass = partial(_Pass, self._sampler, TorchDrawLog(CpuRngSet()), None, 0, [])
        return self._unpacked(self._iterate(proxy, new_pass))

    def _proxy_of(self, loader: DataLoader[Any]) -> ProxyLoader:
        if self._proxy is not None:
            return self._proxy
        self._workers, self._tasks, self._seed_source = {}, _Tasks(), None
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        proxy = ProxyLoader(loader, MapWork(loader), self._tasks)
        running = private.running_iterator(loader) if self.seed is None else None
        self._taken_over = None if running is None else RunningWorkers(running, proxy, self._tasks)
        return self._adopt(loader, proxy)

    def _start_pass(self, loader: DataLoader[Any], skip: int, idle: list[Task]) -> Iterator[Any]:
        self._drain()
        self.reused = self._proxy is not None
        proxy = self._proxy_of(loader)
        self.reused |= self._taken_over is not None
        # A seed replaces only the CPU's random states.
        is_seeded = self.seed is not None and devices.accelerator() is None
        self._log.logs_draws = not (is_seeded or _is_stock(loader))
        if self.seed is not None:
            proxy.generator = torch.Generator().manual_seed(self.seed[0] % 2**63)
        sampler: Any = self._sampler
        if self.partition is not None:
            sampler = rank_share(self.partition, loader)
            self.length = len(sampler)
        return self._iterate(proxy, partial(_Pass, sampler, self._log, self.seed, skip, idle))

    def _iterate(self, proxy: ProxyLoader, new_pass: Callable[[], _Pass]) -> Iterator[Any]:
        def make() -> _Pass:
            self._pass = new_pass()
            if self._seed_source is None:  # torch draws the base seed right after this call.
                self._note_seed_source(proxy)
            return self._pass

        self._tasks.make = make
        try:
            results = iter(proxy)
        finally:
            self._tasks.make = lambda: iter(())  # No cycle: workers end when their loader does.
        self._unfinished = results if proxy.persistent_workers else None
        return results

    def _drain(self) -> None:
        """Collect the unused prefetched batches, as they advanced the random states."""
        results, self._unfinished = self._unfinished, None
        if results is None or self._proxy is None or self._pass is None:
            return
        self._pass.stopped = True
        for _ in range((self._proxy.prefetch_factor or 0) * self._proxy.num_workers):
            with suppress(Exception):  # The script never asked for these, nor for their errors.
                self._take(next(results)[1])


def _seeded(sampler: Any, seed: tuple[int, ...]) -> Iterator[Any]:
    """Yield the sampler's indices, drawn from random numbers that training never sees."""
    generators, source = CpuRngSet(), None
    for number in itertools.count():
        with generators.preserved():
            seed_globals(*seed, "sampler", number)
            source = iter(sampler) if source is None else source
            batch = next(source, END)
        if batch is END:
            return
        yield batch


def _is_stock(loader: DataLoader[Any]) -> bool:
    """Return whether the samplers are torch's own, which draw from shared generators only once."""
    if loader.batch_sampler is not None and type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler = sampler_of(loader)
    if type(sampler) is RandomSampler:
        return sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)
