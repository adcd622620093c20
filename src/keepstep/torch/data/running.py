"""Taking over workers that the script has started before keepstep saw their loader.

They stay as they are, with their copy of the dataset and their random states. The first task that
reaches one makes it answer tasks as the worker of a ``ProxyLoader`` does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from keepstep.loop.cursor import Saved
from keepstep.loop.draw_log import END
from keepstep.torch import private
from keepstep.torch.data.workers import MapWork, Task


def for_running_workers(tasks: Iterable[Task]) -> Iterator[Any]:
    """Return ``tasks`` in the form that a plain DataLoader's workers can be sent."""
    return map(_Envelope, tasks)


class RunningWorkers(private.ProxyIterator, Iterator[Any]):
    """The iterator of a ``ProxyLoader`` that runs on the user's loader's persistent workers."""

    def __init__(self, iterator: Any, proxy: Any, tasks: Iterable[Task]) -> None:
        self.iterator = iterator
        self._pass = private.RunningPass(iterator)
        self._tasks = tasks
        self.install_in(proxy)

    def restart(self) -> None:
        self._pass.restart(for_running_workers(self._tasks))

    def __next__(self) -> Any:
        return next(self._pass)


class EpochLog:
    """The ``epoch`` that a sampler had at each draw, in a pass that lasts for many epochs."""

    def __init__(self, saved: Saved | None) -> None:
        self._changes: dict[int, int] = dict(saved["changes"]) if saved else {}
        self._draws: int = saved["draws"] if saved else 0

    def export(self) -> Saved:
        return {"changes": dict(self._changes), "draws": self._draws}

    def logged(self, indices: Iterator[Any], sampler: Any, first: int) -> Iterator[Any]:
        """Return ``indices``. Each draw that was made before is made at the epoch that it had."""
        if type(getattr(sampler, "epoch", None)) is not int:
            return indices
        return self._logged(indices, sampler, first)

    def _logged(self, indices: Iterator[Any], sampler: Any, first: int) -> Iterator[Any]:
        last = None
        for number in itertools.count(first):
            now = sampler.epoch
            if number >= self._draws:
                self._draws = number + 1
                self._changes.update({} if now == last else {number: now})
            sampler.epoch = last = self._changes.get(number, now if last is None else last)
            item = next(indices, END)
            if sampler.epoch == last:  # Otherwise it counts its epochs by itself.
                sampler.epoch = now
            if item is END:
                return
            yield item


class _Envelope:
    def __init__(self, task: Task) -> None:
        self._task = task

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._task,)


def _receive(task: Task) -> Task:
    _answer_tasks()
    return task


@functools.cache
def _answer_tasks() -> None:
    """Make this process, which is a worker, answer each ``Task`` with a batch and a report."""
    works: list[MapWork] = []

    def answer(task: Task, dataset: Any, collate: Any, is_batched: bool) -> Any:
        if not works:
            info, batches = get_worker_info(), () if is_batched else None
            assert info is not None
            loader: Any = SimpleNamespace(
                dataset=dataset, collate_fn=collate, batch_sampler=batches, worker_init_fn=None
            )
            works.append(MapWork(loader))
            works[0].start(info.id, has_run=True)
        return works[0][task]

    private.fetch_in_worker(Task, answer)
