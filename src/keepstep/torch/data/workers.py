"""The code that runs in a loader's workers, and reports their state with each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from keepstep.objects.kinds import is_stateful
from keepstep.objects.rng import RngStates
from keepstep.torch import private
from keepstep.torch.data.search import find_generators, restores_itself
from keepstep.torch.data.streams import Stream, is_library_stream
from keepstep.torch.data.worker_state import WorkerAttributes
from keepstep.torch.rng import CpuRngSet, seed_globals

_ATTRIBUTES = "attributes"


@dataclass
class Report:
    """A worker's state, sent beside a batch.

    It is no tuple or dict, as ``pin_memory`` rebuilds those.
    """

    worker: int
    rng: RngStates = field(default_factory=dict)
    """The random states that have changed since this worker's last report.

    Under the key ``attributes`` are those of its dataset, if any of them has changed.
    """
    has_batch: bool = True
    ended: bool = False
    dataset: Any = None
    lost: tuple[str, ...] = ()
    """The attributes that the worker changes, and that are too large to send."""


BatchAndReport = tuple[Any, Report]


class Reporter:
    """Tracks one worker's random number generators and attributes, and makes its reports."""

    def __init__(self, worker: int, dataset: Any, collate: Any, has_run: bool = False) -> None:
        """``has_run`` says that the worker has made batches without reports."""
        self._worker = worker
        found = find_generators({"dataset": dataset, "collate_fn": collate})
        self.generators = CpuRngSet(found)
        # A stream's attributes may hold its place, which its own state is trusted with.
        is_own = isinstance(dataset, IterableDataset) and is_stateful(dataset)
        self._attributes = WorkerAttributes(None if is_own else dataset, collate, found.values())
        self._first = self.generators.get()
        self._reported = {} if has_run else self._first

    def restore(self, states: RngStates) -> None:
        """Go to the state that earlier reports add up to."""
        if _ATTRIBUTES in states:
            self._attributes.restore(states[_ATTRIBUTES])
        self.generators.set({name: x for name, x in states.items() if name != _ATTRIBUTES})

    def report(self, *, in_full: bool = False, **fields: Any) -> Report:
        before, self._reported = self._reported, self.generators.get()
        moved = {
            name: state
            for name, state in self._reported.items()
            if state != before.get(name) or (in_full and state != self._first[name])
        }
        if (changes := self._attributes.news()) is not None:
            moved[_ATTRIBUTES] = changes
        return Report(self._worker, moved, lost=tuple(self._attributes.lost), **fields)


class Task(NamedTuple):
    """An order to a worker to make the batch of ``indices``, with ``seed`` if one is given."""

    indices: Any
    seed: tuple[int, ...] | None = None
    restore: RngStates | None = None
    """If given, the task makes no batch: it sets these random states, and uses up a turn."""


class _Work:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._init = loader.worker_init_fn
        self._reporter: Reporter | None = None

    def start(self, worker: int, has_run: bool = False) -> None:
        if self._init is not None:
            self._init(worker)
        self._reporter = Reporter(worker, self.dataset, self._collate, has_run)


def is_proxy_work(dataset: Any) -> bool:
    return type(dataset) in (MapWork, StreamWork)


def start_worker(worker: int) -> None:
    """Set up a worker of a ``ProxyLoader``. This is its ``worker_init_fn``."""
    info = get_worker_info()
    assert info is not None
    work: Any = info.dataset
    private.show_dataset_to_worker(info, work.dataset)
    work.start(worker)


def unchanged(result: Any) -> Any:
    return result


class MapWork(_Work, Dataset[BatchAndReport]):
    """A proxy loader's dataset, which makes a whole batch of a map-style dataset for each task."""

    def __getitem__(self, task: Task) -> BatchAndReport:
        reporter = self._reporter
        if task.restore is not None:
            assert reporter is not None
            reporter.restore(task.restore)
            return None, reporter.report(has_batch=False)
        if task.seed is None:
            batch = self._fetch(task.indices)
            return batch, reporter.report() if reporter else Report(0)
        # Outside a worker, the global random number generators are training's own.
        with nullcontext() if reporter else CpuRngSet().preserved():
            seed_globals(*task.seed)
            return self._fetch(task.indices), Report(0)

    def _fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self._collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(indices))
        return self._collate([dataset[index] for index in indices])


class WorkerStart(NamedTuple):
    """How one worker is to begin its first pass over a stream."""

    rng: RngStates
    dataset: Any = None
    mid_pass: bool = False
    ended: bool = False
    waits: bool = False
    """Whether the worker skips the first round, having had its turn before the checkpoint."""
    was_left: bool = False
    """Whether a ``break`` has left the dataset's state in the middle of the last pass."""


class StreamWork(_Work, IterableDataset[BatchAndReport]):
    """A proxy loader's dataset, which batches an iterable dataset as a DataLoader would."""

    def __init__(self, loader: DataLoader[Any], starts: Mapping[int, WorkerStart]) -> None:
        super().__init__(loader)
        self._size = loader.batch_size if self._batched else 1
        self._drop_last = loader.drop_last
        self._starts = dict(starts)
        self._source = Stream(self.dataset) if is_library_stream(self.dataset) else self.dataset

    def place(self) -> Any:
        """Return the dataset's state, or None if it has none that leads back to its place."""
        return self._source.state_dict() if restores_itself(self._source) else None

    def __iter__(self) -> Iterator[BatchAndReport]:
        info = get_worker_info()
        start = self._starts.pop(info.id if info else 0, None) or WorkerStart({})
        # The library's streams keep nothing from one pass to the next.
        is_loaded = start.dataset is not None and (start.mid_pass or self._source is self.dataset)
        if is_loaded:
            self._source.load_state_dict(start.dataset)
        self._set_generators(start.rng)
        items = iter(()) if start.ended else iter(self._source)
        if start.mid_pass:
            self._set_generators(start.rng)
        elif is_loaded and not start.was_left:
            items = again_if_empty(items, lambda: iter(self.dataset))
        return self._results(items, start.waits)

    def _set_generators(self, states: RngStates) -> None:
        if self._reporter is not None:
            self._reporter.restore(states)

    def _results(self, items: Iterator[Any], waits: bool) -> Iterator[BatchAndReport]:
        if waits:
            yield None, Report(-1, has_batch=False)
        ended = False
        while not ended:
            samples = list(islice(items, self._size))
            ended = len(samples) != self._size
            if samples and not (ended and self._drop_last):
                batch = self._collate(samples if self._batched else samples[0])
                yield batch, self._report(ended, has_batch=True)
            else:
                yield None, self._report(ended, has_batch=False)

    def _report(self, ended: bool, has_batch: bool) -> Report:
        if self._reporter is None:
            return Report(0, has_batch=has_batch, ended=ended)
        # The queue pickles it later, from another thread, when the dataset has moved on.
        state = deepcopy(self.place())
        return self._reporter.report(in_full=ended, has_batch=has_batch, ended=ended, dataset=state)


def again_if_empty(items: Iterator[Any], again: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Yield ``items``, or if there are none, those of ``again()``.

    A state from the end of a pass may load as "nothing left", which must not cost an epoch.
    """
    first = list(islice(items, 1))
    yield from chain(first, items) if first else again()


class ReportingHooks:
    """The ``worker_init_fn`` and ``collate_fn`` that make a stateful loader's workers report."""

    def __init__(self, loader: DataLoader[Any], states: Mapping[int, RngStates]) -> None:
        self._init = loader.worker_init_fn
        self._collate = loader.collate_fn
        self._states = states

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        info = get_worker_info()
        self._reporter = Reporter(worker, info and info.dataset, self._collate)
        self._reporter.restore(self._states.get(worker, {}))

    def collate(self, samples: Any) -> BatchAndReport:
        return self._collate(samples), self._reporter.report()
