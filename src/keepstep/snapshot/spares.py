"""Staging buffers that are files of a run directory in memory, so that a commit copies nothing.

Each such *spare* has a name in the folder ``SPARES``, and a commit gives it a second one in the
checkpoint. Pruning removes that second name, and so frees the spare for a later snapshot. A spare
that any reader still has open is left to that reader, and replaced.
"""

from __future__ import annotations

import os
import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from keepstep.format.layout import Layout
from keepstep.snapshot.buffers import FileBuffer, StagingBuffers
from keepstep.snapshot.files import SMALLEST
from keepstep.storage.base import Storage, join
from keepstep.system.mapped import MappedFile
from keepstep.system.pages import whole_pages

SPARES = ".keepstep.spares"
_MOST_FREE = 2
"""For each file. The second is in use whenever an upload holds an older checkpoint."""


@dataclass(eq=False)
class _Spare:
    name: str
    file: MappedFile
    buffer: FileBuffer | None = None
    """Kept from save to save, with the front end's views into it."""


class SpareFiles(StagingBuffers):
    """Takes each large file of a snapshot straight into a file of ``storage``."""

    def __init__(self, storage: Storage, copies: int) -> None:
        """Up to ``copies`` spares of each file are made ahead of need."""
        super().__init__()
        self._storage, self._copies = storage, copies
        self._spares: dict[str, list[_Spare]] = defaultdict(list)
        self._layouts: Mapping[str, Layout] = {}
        self._has_adopted = False

    def reserve(self, layouts: Mapping[str, Layout]) -> None:
        self._layouts = {stem: each for stem, each in layouts.items() if each.size >= SMALLEST}
        super().reserve({stem: layouts[stem] for stem in layouts if stem not in self._layouts})
        for stem in self._spares.keys() - self._layouts.keys():
            self._drop(*self._spares.pop(stem))
        if not self._has_adopted:
            self._has_adopted = True
            self._adopt_orphans()

    def needs_prefault(self) -> bool:
        return any(map(self._lacks_spare, self._layouts))

    def prefault(self) -> None:
        super().prefault()
        with suppress(OSError):  # The save tries again, and reports it.
            for stem in filter(self._lacks_spare, self._layouts):
                self._buffer(stem)

    def release(self) -> None:
        super().release()
        self.reserve({})
        self._adopt_orphans()
        with suppress(OSError):
            os.rmdir(self._storage.locate(SPARES))

    def _reserved(self) -> list[FileBuffer]:
        return [*super()._reserved(), *map(self._buffer, self._layouts)]

    def _lacks_spare(self, stem: str) -> bool:
        free = self._free(stem)
        return free[0].buffer is None if free else len(self._spares[stem]) < self._copies

    def _buffer(self, stem: str) -> FileBuffer:
        """Return the buffer of a free spare, in the layout of ``stem``."""
        layout = self._layouts[stem]
        spare = next(iter(self._free(stem)), None) or self._new(stem)
        try:
            memory = spare.file.sized(layout.size)
        except OSError:
            self._spares[stem].remove(spare)
            self._drop(spare)
            raise
        old = spare.buffer
        if old is None or old.layout is not layout or old.memory is not memory:
            old = spare.buffer = FileBuffer(stem, layout, memory, spare=spare.name)
        return old

    def _free(self, stem: str) -> list[_Spare]:
        """Return the spares that may be overwritten, mapped ones first. Drop those of no use."""
        free: list[_Spare] = []
        linked: list[_Spare] = []
        for spare in sorted(self._spares[stem], key=lambda spare: spare.buffer is None):
            if names := spare.file.other_names():
                linked.append(spare)
            elif names == 0 and len(free) < _MOST_FREE and self._is_unread(spare):
                free.append(spare)
            else:
                self._drop(spare)
        self._spares[stem] = [*free, *linked]
        return free

    def _is_unread(self, spare: _Spare) -> bool:
        # Where the kernel cannot tell, only a file that no checkpoint has had is safe.
        is_open = spare.file.is_open_elsewhere()
        return is_open is False or (is_open is None and not _was_filled(spare))

    def _new(self, stem: str) -> _Spare:
        self._storage.make_folder(SPARES)
        name = join(SPARES, secrets.token_hex(8))
        spare = _Spare(name, MappedFile(self._storage.locate(name), is_new=True))
        self._spares[stem].append(spare)
        return spare

    def _adopt_orphans(self) -> None:
        """Take over the spares of killed launches that have a useful size, and remove the rest."""
        for name in (join(SPARES, each) for each in self._storage.list(SPARES)):
            with suppress(OSError):
                spare = _Spare(name, MappedFile(self._storage.locate(name), is_new=False))
                if spare.file.is_open_elsewhere():  # It is another rank's.
                    continue
                length = whole_pages(spare.file.size)
                alike = [s for s, each in self._layouts.items() if whole_pages(each.size) == length]
                if alike and spare.file.is_open_elsewhere() is False:
                    min((self._spares[stem] for stem in alike), key=len).append(spare)
                else:
                    self._drop(spare)

    def _drop(self, *spares: _Spare) -> None:
        for spare in spares:
            with suppress(OSError):
                os.unlink(spare.file.path)


def _was_filled(spare: _Spare) -> bool:
    return spare.buffer is not None and spare.buffer.touched


def remove_spares(storage: Storage) -> None:
    """Free the spares that killed launches have left. No launch may have begun to use them."""
    storage.remove(*(join(SPARES, name) for name in storage.list(SPARES)))
