"""Takes snapshots, and decides which files fit in memory and which must be streamed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keepstep._log import notice
from keepstep._units import size_text
from keepstep.format.checksums import BLOCK
from keepstep.format.layout import Layout, lay_out
from keepstep.format.leaves import Leaf
from keepstep.format.manifest import Summary
from keepstep.snapshot.buffers import CopyIn, StagingBuffers
from keepstep.snapshot.files import CopiedFile, Digests, FrozenFile, LiveFile, TensorFile
from keepstep.snapshot.snapshot import EncodedState, Snapshot
from keepstep.snapshot.spares import SpareFiles
from keepstep.snapshot.unchanged import UnchangedTensors
from keepstep.system.memory import headroom, ranks_on_machine

_SHARE_OF_HEADROOM = 0.5


class _Plan(NamedTuple):
    leaves: Mapping[str, Sequence[Leaf]]
    layouts: Mapping[str, Layout]
    frozen: Mapping[str, FrozenFile]


class Staging:
    """Takes a launch's snapshots, reusing buffers, layouts and hashes from one save to the next.

    Do not call its methods while one of its snapshots is being written.
    """

    def __init__(
        self, copy_in: CopyIn, limit: int | None = None, spares: SpareFiles | None = None
    ) -> None:
        """``limit`` is in bytes. By default it follows from the memory that is available.

        With ``spares``, snapshots go straight into the run directory, and need no other memory.
        """
        self.buffers = StagingBuffers()
        self._spares = spares
        self._copy_in, self._limit = copy_in, limit
        self._unchanged: UnchangedTensors | None = None
        self._layouts: dict[str, Layout] = {}
        self._digests: dict[str, tuple[Layout, Digests]] = {}
        """The layout and digests of each frozen file."""
        self._has_streamed = False

    def prepare(self, encoded: EncodedState) -> int:
        """Allocate the buffers, hash the frozen tensors, and return the total size of the files."""
        return sum(layout.size for layout in self._plan(encoded).layouts.values())

    def take(self, summary: Summary, encoded: EncodedState) -> Snapshot:
        plan, share = self._plan(encoded), encoded.share
        whole = (lambda name: share.forms[name][1]) if share else None
        try:
            filled = {each.stem: each for each in self.buffers.fill(plan.leaves, self._copy_in)}
        except OSError:
            if self.buffers is not self._spares:
                raise
            filled = {}  # The directory is full. The write reports that, and is tried again.
        files: list[TensorFile] = []
        for stem, layout in plan.layouts.items():
            if stem in filled:
                files.append(CopiedFile(filled[stem], whole))
            elif stem in plan.frozen:
                files.append(plan.frozen[stem])
            else:
                assert encoded.read is not None
                files.append(LiveFile(stem, layout, plan.leaves[stem], encoded.read, None))
        return Snapshot.of(summary, encoded, files)

    def learn(self, snapshot: Snapshot) -> None:
        """Note which tensors are unchanged in ``snapshot``, the latest one, after it is written."""
        if self._unchanged is not None:
            self._unchanged.learn(snapshot.summary.step, snapshot.files)

    def unfreeze(self) -> None:
        """Forget what was declared frozen."""
        if self._unchanged is not None:
            self._unchanged.unfreeze()

    def release(self) -> None:
        for buffers in filter(None, {self.buffers, self._spares}):
            buffers.release()
        self._digests, self._unchanged = {}, None

    def _plan(self, encoded: EncodedState) -> _Plan:
        leaves: Mapping[str, Sequence[Leaf]] = {s: m for s, m in encoded.leaves.files.items() if m}
        frozen: set[str] = set()
        if encoded.read is not None:
            self._unchanged = self._unchanged or UnchangedTensors(*encoded.static_leaves())
            leaves, frozen = self._unchanged.regroup(leaves)
        self._layouts = layouts = {stem: self._layout(stem, leaves[stem]) for stem in leaves}
        files = {stem: self._frozen_file(stem, leaves[stem], encoded) for stem in frozen}
        self._digests = {stem: (file.layout, file.digests()) for stem, file in files.items()}
        sizes = {stem: layout.size for stem, layout in layouts.items() if stem not in frozen}
        if self._spares is not None and encoded.read is not None and encoded.native is None:
            self.buffers = self._spares
        is_limited = encoded.read is not None and self.buffers is not self._spares
        copied = self._within_limit(sizes) if is_limited else list(sizes)
        try:
            self.buffers.reserve({stem: layouts[stem] for stem in copied})
        except (OSError, MemoryError):  # As under ulimit -v, or with overcommit turned off.
            if encoded.read is None or not copied:
                raise
            self.buffers.release()
            self._limit, copied = 0, self._choose(sizes, 0)
            self.buffers.reserve({stem: layouts[stem] for stem in copied})
        return _Plan(leaves, layouts, files)

    def _layout(self, stem: str, members: Sequence[Leaf]) -> Layout:
        specs, old = tuple([leaf.spec for leaf in members]), self._layouts.get(stem)
        return old if old is not None and old.specs == specs else lay_out(specs)

    def _frozen_file(self, stem: str, members: Sequence[Leaf], encoded: EncodedState) -> FrozenFile:
        assert encoded.read is not None
        old, layout = self._digests.get(stem), self._layouts[stem]
        digests = old[1] if old is not None and old[0] is layout else None
        return FrozenFile(stem, layout, members, encoded.read, digests)

    def _within_limit(self, sizes: Mapping[str, int]) -> list[str]:
        needed, limit = sum(sizes.values()), self._limit
        if limit is None:
            held = self.buffers.size
            if needed <= max(held, BLOCK) or (free := headroom()) is None:
                return list(sizes)
            limit = int(_SHARE_OF_HEADROOM * (held + free / ranks_on_machine()))
            limit = max(limit, held)
        return list(sizes) if needed <= limit else self._choose(sizes, limit)

    def _choose(self, sizes: Mapping[str, int], limit: int) -> list[str]:
        """Choose the largest files that fit in ``limit``, leaving two blocks to stream the rest."""
        chosen, left = [], limit - 2 * BLOCK
        for stem in sorted(sizes, key=lambda stem: -sizes[stem]):
            if sizes[stem] <= left:
                chosen.append(stem)
                left -= sizes[stem]
        if not self._has_streamed:
            self._has_streamed = True
            needed, rest = sum(sizes.values()), sum(sizes[s] for s in sizes.keys() - chosen)
            notice(
                f"the state takes {size_text(needed)}, and there is {size_text(limit)} to copy "
                f"it into (staging_limit). Each save waits until {size_text(rest)} is written"
            )
        return chosen
