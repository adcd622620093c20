"""Has each node copy its own share of a checkpoint, so that no file passes through rank 0."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from keepstep.distributed.requests import parse_error
from keepstep.errors import CorruptCheckpointError
from keepstep.format.manifest import MANIFEST, Manifest
from keepstep.rundir import commit
from keepstep.rundir.dedup import LinkCandidates
from keepstep.rundir.reader import CheckpointReader
from keepstep.storage.base import join
from keepstep.tiers.nodes.leaders import Leaders
from keepstep.tiers.nodes.share import FileCopy
from keepstep.tiers.nodes.storage import NodeStorage

_WRITER = re.compile(r"rank-([0-9]+)\.[a-z]+$")


def copy_by_shares(
    nodes: NodeStorage,
    reader: CheckpointReader,
    folder: str,
    earlier: Mapping[str, LinkCandidates],
    progress: Callable[[int], None],
) -> None:
    """Copy and verify a checkpoint's files into the pending ``folder`` of the other tier.

    ``earlier`` has what each file may link to. Unless a node is lost, all have stopped on return.
    """
    manifest, is_upload = reader.manifest, reader.storage is nodes
    ranges = {name: [each[:5] for each in ranges] for name, ranges in reader.file_ranges()}
    receivers = _receivers(manifest, nodes.leaders)
    shares: dict[int, list[FileCopy]] = {}
    for name, (size, header_size, hashed) in manifest.files.items():
        storage, source = reader.location(name)
        source = source if storage is reader.storage else join(reader.folder, name)
        covering = ranges.get(name, [(0, header_size, (hashed,), header_size, "its header")])
        links = earlier.get(name, LinkCandidates()) if name in manifest.contents else None
        try:
            leader = nodes.holder_of(source) if is_upload else receivers[name]
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{reader.where}/{name} is missing") from None
        copy = FileCopy(source, join(folder, name), size, covering, links)
        shares.setdefault(leader, []).append(copy)
    seen = join(folder, commit.PENDING) if is_upload else join(reader.folder, MANIFEST)
    proof = seen, nodes.mirror.root
    running = dict.fromkeys(shares, 0)
    try:
        nodes.leaders.ask_each({k: ("begin_copy", is_upload, proof, f) for k, f in shares.items()})
        while running:
            _follow(nodes.leaders, running, progress)
    finally:
        while running:
            answers = nodes.leaders.try_each(dict.fromkeys(running, ("await_copy", True)))
            running = {k: 0 for k, a in answers.items() if not (isinstance(a, Exception) or a[0])}


def _follow(leaders: Leaders, running: dict[int, int], progress: Callable[[int], None]) -> None:
    """Wait a moment, and update ``running``, which has the bytes that each node has copied."""
    answers: dict[int, Any] = leaders.ask_all("await_copy", False, among=running)
    for leader, (has_ended, copied, error) in answers.items():
        if error is not None:
            raise parse_error(error)
        progress(copied - running[leader])
        running[leader] = copied
        if has_ended:
            del running[leader]


def _receivers(manifest: Manifest, leaders: Leaders) -> dict[str, int]:
    """Choose a node for each file: that of the rank most likely to read it, or the emptiest."""
    loads, receivers = dict.fromkeys(leaders.all, 0), {}
    for name, entry in sorted(manifest.files.items(), key=lambda item: -item[1].size):
        if manifest.job is not None and (writer := _WRITER.search(name)):
            size = len(leaders.of_rank)
            leader = leaders.of_rank[int(writer[1]) * size // manifest.job.size % size]
        else:
            leader = min(loads, key=loads.__getitem__)
        receivers[name] = leader
        loads[leader] += entry.size
    return receivers
