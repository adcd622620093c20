"""Copies one node's share of a checkpoint's files to the mirror or from it, on a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepstep.errors import CorruptCheckpointError
from keepstep.rundir.dedup import FilePlacer, LinkCandidates
from keepstep.rundir.ranges import Range, read_ranges
from keepstep.storage.base import Storage
from keepstep.storage.reads import read_pieces
from keepstep.tiers.parallel import in_parallel


class FileCopy(NamedTuple):
    """One file to copy. Its fields are JSON, as rank 0 sends it to a leader."""

    source: str
    target: str
    size: int
    ranges: Sequence[Sequence[Any]]
    """The fields of the ranges that cover the file."""
    earlier: Sequence[Sequence[str]] | None
    """For a file that is large enough to be linked, the fields of its ``LinkCandidates``."""


class ShareCopy:
    """Copies and verifies files in the background. It commits nothing."""

    def __init__(
        self,
        source: Storage,
        target: Storage,
        files: Sequence[FileCopy],
        placer: FilePlacer,
        check: Callable[[], None],
    ) -> None:
        """The thread first calls ``check``, which may raise."""
        self.copied = 0
        self.failures: list[BaseException] = []
        """Once it has an error, the copy stops."""
        self.has_ended = threading.Event()
        self._source, self._target, self._placer = source, target, placer
        arguments = files, check
        threading.Thread(
            target=self._run, args=arguments, name="keepstep-copy", daemon=True
        ).start()

    def cancel(self) -> None:
        self.failures.append(InterruptedError("the copy is no longer wanted"))

    def _run(self, files: Sequence[FileCopy], check: Callable[[], None]) -> None:
        try:
            check()
            in_parallel(self._copy, files, self.failures)
            self._target.sync_folder(files[0].target.rpartition("/")[0])
        except BaseException as error:
            self.failures.append(error)
        finally:
            self.has_ended.set()

    def _copy(self, file: FileCopy) -> None:
        ranges = [Range(*fields) for fields in file.ranges]
        earlier = LinkCandidates(*file.earlier or ())
        if earlier.sources and self._placer.link(file.target, ranges, earlier):
            self.copied += file.size
            return
        self._target.receive(file.target, self._pieces(file), file.size)
        if self._target.has_high_latency:  # Any damage that was sent is still in the original.
            _verify(self._source, file.source, ranges)
        else:
            try:
                _verify(self._target, file.target, ranges)
            except CorruptCheckpointError as error:
                _verify(self._source, file.source, ranges)
                raise OSError(f"the copy differs from the original: {error}") from None
        if file.earlier is not None:
            self._placer.mark_verified(file.target)

    def _pieces(self, file: FileCopy) -> Iterator[memoryview]:
        try:
            for piece in read_pieces(self._source, file.source, file.size):
                if self.failures:
                    raise self.failures[0]
                self.copied += len(piece)
                yield piece
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{self._source.locate(file.source)} is missing") from None


def _verify(storage: Storage, name: str, ranges: list[Range]) -> None:
    read_ranges(lambda file, read: read(storage, file), {name: ranges})
