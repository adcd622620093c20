"""The tensor files of a snapshot: copied into buffers, or streamed from the live tensors."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from keepstep.errors import ChangedError, FrozenChangedError
from keepstep.format.checksums import (
    BLOCK,
    block_size,
    digest,
)
from keepstep.format.dtypes import Bytes
from keepstep.format.layout import Layout
from keepstep.format.leaves import Leaf
from keepstep.format.manifest import FileEntry
from keepstep.snapshot.buffers import FileBuffer
from keepstep.snapshot.scan import Scanned, joined, scan_all, scan_block
from keepstep.storage.base import Storage

Read = Callable[[Any, int, int], Bytes]
"""Returns the bytes of a framework's tensor between two offsets, perhaps without copying them."""
Hashes = tuple[str, ...]

_PROBES = 4096
SMALLEST = 1 << 20
"""A file below this size is always written, and never linked to an earlier one."""


class Digests(NamedTuple):
    """The hashes of a file's tensors, and which of the tensors are not finite."""

    hashes: Sequence[Hashes]
    """The block hashes of each tensor, in the order of the layout's specs."""
    not_finite: Sequence[str]
    """The trained parameters among the ``unhealthy``."""
    unhealthy: Mapping[str, str]


class TensorFile(ABC):
    """One safetensors file of a snapshot, which can hash itself and write itself to a storage."""

    is_live = False
    """Whether the file reads live tensors, so that training must wait until it is written."""

    def __init__(self, stem: str, layout: Layout) -> None:
        self.stem, self.layout = stem, layout
        self._prefix = stem.partition(".")[0] + "/"

    @property
    def is_large(self) -> bool:
        """Whether the file is worth linking to an equal file of an earlier checkpoint."""
        return self.layout.size >= SMALLEST

    def name_of(self, key: str) -> str:
        """Return the leaf name of ``key``.

        If an object is split over several files, only the part of their stems before the dot is
        used.
        """
        return self._prefix + key

    def entry(self) -> FileEntry:
        return FileEntry(self.layout.size, len(self.layout.header), digest(self.layout.header))

    def signature(self) -> str:
        """Return a string that is equal only for files of equal bytes. It starts with ``probe``."""
        content = json.dumps([digest(self.layout.header), self.digests().hashes])
        return f"{self.probe()}-{digest(content.encode())}"

    def _digests_of(self, scanned: Sequence[Scanned], is_parameter: Sequence[bool]) -> Digests:
        members = zip(self.layout.specs, scanned, is_parameter, strict=True)
        flawed = [(self.name_of(s.key), x.flaw, trained) for s, x, trained in members if x.flaw]
        not_finite = [name for name, _, is_trained in flawed if is_trained]
        unhealthy = {name: flaw for name, flaw, _ in flawed}
        return Digests([each.hashes for each in scanned], not_finite, unhealthy)

    @abstractmethod
    def probe(self) -> str:
        """Return a cheap partial hash, which is equal for two equal files of this class."""

    @abstractmethod
    def digests(self) -> Digests: ...

    @abstractmethod
    def write(self, storage: Storage, name: str) -> None: ...

    @abstractmethod
    def confirm(self) -> None:
        """For a file that is linked: raise unless its digests match the state at the boundary."""


class CopiedFile(TensorFile):
    """A file whose tensors were copied into a buffer, so that training can continue at once."""

    def __init__(self, buffer: FileBuffer, whole: Callable[[str], tuple[int, ...]] | None) -> None:
        """In a job, ``whole`` returns the full shape of a sharded tensor by its name."""
        super().__init__(buffer.stem, buffer.layout)
        self.buffer = buffer
        self._whole = whole
        self._digests: Digests | None = None

    def probe(self) -> str:
        size = self.layout.size
        return digest(self.buffer.memory[: size : (size // _PROBES) | 1].tobytes())

    def digests(self) -> Digests:
        if self._digests is None:
            tensors, layout, buffer = [], self.layout, self.buffer
            for (key, dtype, shape), (start, stop) in zip(layout.specs, layout.spans, strict=True):
                block = block_size(shape, self._whole(self.name_of(key))) if self._whole else BLOCK
                tensors.append((dtype, buffer.memory[start:stop], block))
            # A spare's commit waits for nothing else. Any other file's waits for the disk.
            scanned = scan_all(tensors, in_parallel=buffer.spare is not None)
            self._digests = self._digests_of(scanned, buffer.is_parameter)
        return self._digests

    def write(self, storage: Storage, name: str) -> None:
        if self.buffer.spare is not None:
            with suppress(OSError):  # If its name is gone or links are refused, it is copied.
                return storage.link(self.buffer.spare, name)
        return storage.create(name, self.buffer.padded(), self.layout.size)

    def confirm(self) -> None:
        """Do nothing: a copy cannot change."""


class StreamedFile(TensorFile):
    """A file with no copy: hashed at a boundary, and read block by block when it is written.

    A block that no longer matches its hash raises ``ChangedError``.
    """

    def __init__(
        self, stem: str, layout: Layout, leaves: Sequence[Leaf], read: Read, digests: Digests | None
    ) -> None:
        """Without ``digests``, hash the tensors now."""
        super().__init__(stem, layout)
        self._leaves, self._read = leaves, read
        self._digests = digests or self._take_digests()

    def probe(self) -> str:
        return digest(self.layout.header)

    def digests(self) -> Digests:
        return self._digests

    def write(self, storage: Storage, name: str) -> None:
        storage.receive(name, self._pieces(), self.layout.size)

    def _pieces(self) -> Iterator[memoryview]:
        yield memoryview(self.layout.header)
        for index in sorted(range(len(self._leaves)), key=self.layout.spans.__getitem__):
            for data, expected in self._expected(index):
                own = data.copy()  # So that what is written is what was checked.
                self._check(index, own, expected)
                yield own.data

    def _take_digests(self) -> Digests:
        scanned = [
            joined(scan_block(leaf.spec.dtype, data) for data in self._blocks(index))
            for index, leaf in enumerate(self._leaves)
        ]
        return self._digests_of(scanned, [leaf.is_parameter for leaf in self._leaves])

    def _expected(self, index: int) -> Iterator[tuple[Bytes, str]]:
        return zip(self._blocks(index), self._digests.hashes[index], strict=True)

    def _blocks(self, index: int) -> Iterator[Bytes]:
        leaf, (start, stop) = self._leaves[index], self.layout.spans[index]
        size, source, shape = stop - start, leaf.source, leaf.spec.shape
        block = block_size(shape, leaf.placement.whole if leaf.placement else shape)
        read = _read_array if isinstance(source, np.ndarray) else self._read
        for at in range(0, size, block):
            if tuple(source.shape) != shape or source.nbytes != size:
                raise self._error(self.name_of(leaf.spec.key))
            yield read(source, at, min(size, at + block))

    def _check(self, index: int, data: Bytes, expected: str) -> None:
        if digest(data) != expected:
            raise self._error(self.name_of(self._leaves[index].spec.key))

    @abstractmethod
    def _error(self, name: str) -> ChangedError: ...


class LiveFile(StreamedFile):
    """A file for which there is no memory to copy. Training waits while it is written."""

    is_live = True

    def confirm(self) -> None:
        """Do nothing: the file was hashed at this same boundary."""

    def _error(self, name: str) -> ChangedError:
        return ChangedError(f"{name} has changed since the save, which had no memory to copy it")


class FrozenFile(StreamedFile):
    """A file of tensors declared frozen: hashed once, and checked while training continues."""

    def confirm(self) -> None:
        for index in range(len(self._leaves)):
            for data, expected in self._expected(index):
                self._check(index, data, expected)

    def _error(self, name: str) -> ChangedError:
        return FrozenChangedError(f"{name} is declared frozen, but has changed")


def signatures(files: Mapping[str, TensorFile]) -> dict[str, str]:
    return {name: file.signature() for name, file in files.items() if file.is_large}


def _read_array(array: Any, start: int, stop: int) -> Bytes:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    part: Bytes = flat[start // array.itemsize : stop // array.itemsize].view(np.uint8)
    return part
