"""Cursors for data that has no indices: streams, loaders with a ``state_dict``, and iterators."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from keepstep.loop.cursor import Saved, length_of
from keepstep.loop.draw_log import END
from keepstep.objects.kinds import is_stateful
from keepstep.objects.rng import RngStates
from keepstep.torch.data import private
from keepstep.torch.data.cursor import LoaderContext, LoaderCursor
from keepstep.torch.data.loader_hooks import shielded, swapped
from keepstep.torch.data.parts import Snapshot
from keepstep.torch.data.proxy_loader import ProxyCursor, ProxyLoader
from keepstep.torch.data.search import restores_itself
from keepstep.torch.data.streams import Stream, is_library_stream
from keepstep.torch.data.workers import Report, ReportingHooks, StreamWork, WorkerStart
from keepstep.torch.private import RunningPass


class StreamCursor(ProxyCursor):
    """Resumes a DataLoader over an iterable dataset with a ``state_dict`` or persistent workers.

    Each worker reports its dataset's state with each batch. A dataset without one is read again.
    """

    kind = "StreamedFeed"

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(loader, context, carried)
        self._datasets: dict[int, Any] = {}
        self._ended: set[int] = set()
        self._under_way: set[int] = set()
        """The workers whose last report was not from the end of a pass."""
        self._last_turn = -1
        self._turns: set[int] = set()
        """The workers that have had a turn in this pass."""
        self._at_start: Saved = {}
        self._warm = False
        self._cut_short = False
        """Whether the checkpoint's persistent workers were further on than they had reported."""
        self._work: StreamWork | None = None
        self._unfinished: Any = None
        """The last pass on persistent workers, which finish their queues after a ``break``."""

    def _warm_up(self, loader: Any) -> None:
        self._warm = True  # Workers are told how to begin when they are started.
        self._take_over(self._carried)

    def _begin(self, loader: Any) -> Iterator[Any]:
        starts = self._between_passes(loader) if self._warm else {}
        return self._drawn(self._start_pass(loader, starts))

    def _skip(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        if own is None or not _has_places(loader.dataset, own):
            self._take_over(own["at_start"] if own else {})
            starts = self._between_passes(loader) if self._warm else {}
            return self._read_again(self._start_pass(loader, starts))
        starts = {
            worker: WorkerStart(
                own["workers"].get(worker, {}),
                own["datasets"].get(worker),
                mid_pass=worker in own["turns"],
                ended=worker in own["ended"],
                waits=loader.num_workers > 0 and worker <= own["last_turn"],
                was_left=worker in own.get("under_way", ()),
            )
            for worker in range(max(1, loader.num_workers))
        }
        self._take_over(own)
        source = self._start_pass(loader, starts)
        self._ended, self._last_turn = set(own["ended"]), own["last_turn"]
        self._turns, self._at_start = set(own["turns"]), own["at_start"]
        if not is_library_stream(loader.dataset):
            return source
        self._log.draws = self.taken  # It may yet turn out that the stream must be read again.
        return self._drawn(source)

    def _resume_exhausted(self, own: Saved) -> None:
        self._take_over(own)
        self._warm = self.loader().persistent_workers

    def _take(self, report: Report) -> None:
        super()._take(report)
        if report.worker < 0:
            return
        self._last_turn = report.worker
        self._turns.add(report.worker)
        if report.dataset is not None:
            self._datasets[report.worker] = report.dataset
        self._under_way.add(report.worker)
        if report.ended:
            self._ended.add(report.worker)
            self._under_way.remove(report.worker)

    def _own_place(self, loader: Any) -> Saved:
        datasets = dict(self._datasets)
        is_here = not loader.num_workers and self._turns
        if is_here and self._work is not None and (place := self._work.place()) is not None:
            datasets[0] = place
        return {
            "workers": dict(self._workers),
            "datasets": datasets,
            "ended": self._ended,
            "under_way": set(self._under_way),
            "turns": self._turns,
            "last_turn": self._last_turn,
            "at_start": self._at_start,
        }

    def _own_carry(self, is_open: bool) -> Saved:
        if not is_open:
            self._drain()
        return {
            "workers": dict(self._workers),
            "datasets": dict(self._datasets),
            "seed_source": self._seed_source,
            "cut_short": self._cut_short,
            "under_way": set(self._under_way),
        }

    def _direct_pass(self, proxy: ProxyLoader) -> Iterator[Any]:
        self._drain()
        return self._batches(iter(proxy))

    def _take_over(self, saved: Saved) -> None:
        self._workers = dict(saved.get("workers", {}))
        self._datasets = dict(saved.get("datasets", {}))
        self._cut_short = saved.get("cut_short", False)
        self._under_way = set(saved.get("under_way", ()))
        self._seed_source = self._carried.get("seed_source")

    def _between_passes(self, loader: Any) -> dict[int, WorkerStart]:
        if self._cut_short and (self._workers or self._datasets):
            self._context.warn_inexact(
                "a pass over an iterable dataset was left early, and its persistent workers had "
                "read ahead by an unknown amount"
            )
        return {
            worker: WorkerStart(
                self._workers.get(worker, {}),
                self._datasets.get(worker),
                was_left=worker in self._under_way,
            )
            for worker in range(loader.num_workers)
        }

    def _start_pass(self, loader: Any, starts: dict[int, WorkerStart]) -> Iterator[Any]:
        self._drain()
        warm, self._warm = self._warm, False
        self.reused = warm or self._proxy is not None
        if not self.reused and not starts:
            self._workers, self._datasets = {}, {}
        self._at_start = self._own_carry(is_open=True)
        self._ended, self._turns, self._last_turn = set(), set(), -1
        if self._proxy is not None:
            return self._batches(iter(self._proxy))
        self._work = StreamWork(loader, starts)
        proxy = self._adopt(loader, ProxyLoader(loader, self._work))
        if warm:
            return self._batches(self._start_with_old_seed(proxy))
        self._note_seed_source(proxy)
        return self._batches(iter(proxy))

    def _batches(self, results: Iterator[Any]) -> Iterator[Any]:
        is_persistent = self._proxy is not None and self._proxy.persistent_workers
        self._unfinished, self._cut_short = results if is_persistent else None, False
        return self._unpacked(results)

    def _drain(self) -> None:
        """Collect the batches that the workers have been asked for, as those have moved them on."""
        results, self._unfinished = self._unfinished, None
        if results is None:
            return
        running = RunningPass(results)
        running.filter_indices(lambda indices: iter(()))
        while not running.has_ended:
            with suppress(Exception):  # The script never asked for these, nor for their errors.
                self._take(next(results)[1])
            if running.has_lost_a_worker:
                break


def _has_places(dataset: Any, own: Saved) -> bool:
    """Return whether the saved states lead each worker back to its place in ``dataset``."""
    if is_library_stream(dataset):
        return all(own["datasets"].get(worker) for worker in own["turns"])
    return restores_itself(dataset)


class BareStreamCursor(LoaderCursor):
    """Resumes a stream of the ``datasets`` library that is in no DataLoader."""

    _stream: Stream | None = None

    def _begin(self, loader: Any) -> Iterator[Any]:
        self._stream = Stream(loader)
        return self._drawn(iter(self._stream))

    def _skip(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        self._stream = Stream(loader)
        if not (own and own.get("stream")):
            return self._read_again(iter(self._stream))
        self._stream.load_state_dict(own["stream"])
        self._log.draws = self.taken
        return self._drawn(iter(self._stream))

    def _own_place(self, loader: Any) -> Saved:
        return {"stream": self._stream.state_dict() if self._stream else ""}


class StatefulCursor(LoaderCursor):
    """Resumes a loader through its own ``state_dict`` and ``load_state_dict``."""

    kind = "StatefulFeed"
    reads_again = False

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(loader, context, carried)
        self._workers: dict[int, RngStates] = {}
        if carried is not None and private.is_torchdata(loader):
            # If it is in ``state`` too, the end of the last pass was loaded into it; a pass
            # that began from there would draw one seed more than an uninterrupted run.
            loader.next_iter_state = None

    def _begin(self, loader: Any) -> Iterator[Any]:
        return self._iterate(loader, {})

    def _skip(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        if own is None:  # The loader has changed, so its saved state may not fit.
            return self._read_again(self._iterate(loader, {}))
        if getattr(loader, "persistent_workers", False):
            self._warn_of_workers()
        loader.load_state_dict(copy.deepcopy(own["state"]))
        source = self._iterate(loader, own["workers"])
        if self.taken != length_of(loader):
            return source
        return self._after_last_batch(loader, source, own["state"])

    def _own_place(self, loader: Any) -> Saved:
        return {"state": loader.state_dict(), "workers": dict(self._workers)}

    def _after_last_batch(self, loader: Any, source: Iterator[Any], state: Any) -> Iterator[Any]:
        """Return an empty pass. Some loaders roll over with their last batch, which is undone."""
        with self._generators.preserved():
            rolled_over = next(source, END) is not END
        if rolled_over:
            loader.load_state_dict(copy.deepcopy(state))
        return iter(())

    def _iterate(self, loader: Iterable[Any], states: dict[int, RngStates]) -> Iterator[Any]:
        self._workers = dict(states)
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return iter(loader)
        # A stream with no state of its own is read again, which itself replays the random draws.
        read_again = isinstance(loader.dataset, IterableDataset) and not is_stateful(loader.dataset)
        if loader.persistent_workers or read_again or not private.is_torchdata(loader):
            with shielded(loader):
                return iter(loader)
        reporting = ReportingHooks(loader, states)
        hooks = swapped(loader, collate_fn=reporting.collate, worker_init_fn=reporting.start)
        with hooks, shielded(loader):
            return self._unpacked(iter(loader))

    def _unpacked(self, results: Iterator[Any]) -> Iterator[Any]:
        for batch, report in results:
            self._workers[report.worker] = {**self._workers.get(report.worker, {}), **report.rng}
            yield batch


class IteratorCursor(LoaderCursor):
    """Resumes an iterator that is given as a loader. Passes that end by ``break`` may share one."""

    kind = "OneShotFeed"

    def __init__(self, loader: Any, context: LoaderContext, carried: Saved | None) -> None:
        super().__init__(loader, context, carried)
        self._shared: bool | None = self._carried.get("shared")
        """Whether passes share one iterator. None until a second pass shows it."""
        self._before = 0
        """The number of items that earlier passes took from the iterator."""
        self._total = 0
        self._is_held = bool(self._carried.get("held"))
        """Whether it draws from a held loader, whose place is then the iterator's too."""
        self._variable = context.iterators.get(id(loader))
        """The variable that has held it since the script's set-up, if one has."""

    def replaced(self, loader: Any) -> None:
        super().replaced(loader)
        self._shared, self._total = False, 0

    def close(self) -> None:
        super().close()
        self._total = self._before + self.taken
        self._is_held |= bool(self.inner)

    def _begin(self, loader: Any) -> Iterator[Any]:
        if self._total:
            self._shared = True
        elif self._carried.get("unsure") and self._carried.get("variable"):
            self._shared = self._variable == self._carried["variable"]
        elif self._carried.get("unsure") and not self._is_held:
            self._context.warn_inexact(
                "if this is the iterator that the last pass was left in, it starts over now. "
                "Give run.batches() one iterator for the whole run, or a new one for each pass"
            )
        self._catch_up(loader, self._carried.get("before", 0))
        return super()._begin(loader)

    def _skip(self, loader: Any, own: Saved | None) -> Iterator[Any]:
        self._catch_up(loader, own["before"] if own else 0)
        return super()._skip(loader, own)

    def _catch_up(self, loader: Any, before: int) -> None:
        self._before = self._total
        if not self._shared or self._total:
            return
        self._before, progress = before, self._context.progress(before)
        as_built: Snapshot = {part: {} for part in self.parts.start}
        with self._generators.preserved(), self.parts.as_of(as_built):
            for _ in range(0 if self._is_held else before):
                if next(loader, END) is END:
                    break
                progress.advance()

    def _own_place(self, loader: Any) -> Saved:
        return {"before": self._before}

    def _own_carry(self, is_open: bool) -> Saved:
        alive = self.loader() is not None
        unsure = self._shared is None and alive and not (is_open or self.exhausted)
        return {
            "shared": self._shared,
            "before": self._total,
            "unsure": unsure,
            "held": self._is_held,
            "variable": self._variable,
        }
