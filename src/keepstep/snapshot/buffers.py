"""The reusable buffers that snapshots are copied into, one for each file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keepstep.format.dtypes import Bytes
from keepstep.format.layout import Layout
from keepstep.format.leaves import Leaf
from keepstep.system.pages import PAGE, allocate, whole_pages

_SLACK = 1 << 16
"""Room for a file to grow a little, as ``run.vars`` does, without new memory."""


@dataclass(eq=False)
class FileBuffer:
    """The bytes of one safetensors file, in page-aligned memory."""

    stem: str
    layout: Layout
    memory: Bytes
    is_parameter: Sequence[bool] = ()
    touched: bool = False
    spare: str | None = None
    """The file in the run directory that ``memory`` is mapped from, if it is."""
    views: Any = None
    """A front end's cache of typed views into ``memory``. They are valid as long as this buffer."""
    pending: list[Callable[[], None]] = field(default_factory=list)
    """The work that a ``CopyIn`` has left to do. None of it waits for the training thread."""

    def complete(self) -> None:
        """Finish the pending copies. Work that raises stays pending, so a retry cannot skip it."""
        while self.pending:
            self.pending[-1]()
            self.pending.pop()

    def padded(self) -> memoryview:
        return self.memory[: whole_pages(self.layout.size)].data


CopyIn = Callable[[FileBuffer, Sequence[Leaf]], None]
"""Copies a framework's leaves into a buffer, which already holds the NumPy leaves.

Once it returns the leaves may change, but the buffer may be read only after
``FileBuffer.complete``.
"""


class StagingBuffers:
    """Holds one buffer for each file, and reuses the memory from save to save.

    Do not call its methods while a snapshot in these buffers is being written.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, FileBuffer] = {}

    @property
    def size(self) -> int:
        return sum(len(buffer.memory) for buffer in self._buffers.values())

    def reserve(self, layouts: Mapping[str, Layout]) -> None:
        """Allocate a buffer for each of these files, after freeing those no longer needed."""
        buffers = self._buffers
        for stem in list(buffers):
            if stem not in layouts or not _suits(buffers[stem], layouts[stem]):
                del buffers[stem]
        for stem, layout in layouts.items():
            if (old := buffers.get(stem)) is None:
                buffers[stem] = FileBuffer(stem, layout, allocate(layout.size + _SLACK))
            elif old.layout is not layout:
                buffers[stem] = FileBuffer(stem, layout, old.memory, touched=old.touched)

    def prefault(self) -> None:
        """Touch each new page, so that the first copy does not stall on page faults."""
        for buffer in self._buffers.values():
            if not buffer.touched:
                buffer.memory[: buffer.layout.size : PAGE] = 0
                buffer.touched = True

    def fill(self, leaves: Mapping[str, Sequence[Leaf]], copy_in: CopyIn) -> list[FileBuffer]:
        """Copy the leaves of the files that are reserved."""
        buffers = self._reserved()
        for buffer in buffers:
            members, layout = leaves[buffer.stem], buffer.layout
            buffer.touched = True
            buffer.is_parameter = [leaf.is_parameter for leaf in members]
            buffer.memory[: len(layout.header)] = np.frombuffer(layout.header, np.uint8)
            for leaf, (start, stop) in zip(members, layout.spans, strict=True):
                if isinstance(source := leaf.source, np.ndarray):
                    buffer.memory[start:stop].view(source.dtype).reshape(source.shape)[...] = source
            copy_in(buffer, members)
        return buffers

    def needs_prefault(self) -> bool:
        """Return whether the next snapshot lacks memory that ``prefault`` would get."""
        return False

    def release(self) -> None:
        self._buffers = {}

    def _reserved(self) -> list[FileBuffer]:
        return list(self._buffers.values())


def _suits(buffer: FileBuffer, layout: Layout) -> bool:
    return layout.size <= len(buffer.memory) <= 1.02 * layout.size + 4 * _SLACK
