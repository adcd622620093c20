"""What comparing and loading need of a checkpoint, whichever program wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from keepstep.format.dtypes import Bytes, byte_count
from keepstep.format.hashing import block_digests
from keepstep.format.manifest import Manifest


class Source(Protocol):
    @property
    def where(self) -> str: ...

    @property
    def manifest(self) -> Manifest: ...

    def check_files(self) -> None:
        """Make the checks that are cheap."""

    def read(self, targets: Iterable[tuple[str, Bytes]]) -> None:
        """Fill each target with the tensor of that name."""

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check the tensors called ``names`` without keeping them."""


class View:
    """The tensors of a source, under another manifest."""

    def __init__(self, source: Source, manifest: Manifest) -> None:
        self.where, self.manifest = source.where, manifest
        self._source = source

    def check_files(self) -> None:
        self._source.check_files()

    def read(self, targets: Iterable[tuple[str, Bytes]]) -> None:
        self._source.read(targets)

    def verify(self, names: Iterable[str] | None = None) -> None:
        self._source.verify(names)


def read_bytes(source: Source, name: str) -> Bytes:
    entry = source.manifest.tensor(name)
    data = np.empty(byte_count(entry.dtype, entry.shape), np.uint8)
    source.read([(name, data)])
    return data


def digests(source: Source, name: str) -> tuple[str, ...]:
    """The hashes of a tensor's blocks. It is read only if the manifest does not list them."""
    chunks = source.manifest.tensor(name).chunks
    return chunks[0].hashes if len(chunks) == 1 else block_digests(read_bytes(source, name))
