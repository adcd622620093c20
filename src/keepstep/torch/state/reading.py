"""Reading a box of a stored tensor into a live one, however either is laid out."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from keepstep.format.boxes import Box, are_comparable
from keepstep.format.source import Source
from keepstep.torch.copy import to_gpu
from keepstep.torch.copy.host import is_flat


def can_read(stored: Source, name: str, box: Box) -> bool:
    """Return whether ``box`` can be read without the rest of its tensor."""
    manifest = stored.manifest
    entry = manifest.tensor(name)
    if entry.split is None or manifest.job is None:
        return True
    # The shards are all runs or the cells of one grid, so one stands for all.
    shards = [shard for _, shard in manifest.job.splits[entry.split][:1]]
    return are_comparable([box, *shards], entry.shape)


def fill(stored: Source, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
    """Read each box into its tensor. Those that need a buffer are read one at a time."""
    direct = []
    for name, box, tensor in wanted:
        entry = stored.manifest.tensor(name)
        dtype, is_readable = getattr(torch, entry.dtype), can_read(stored, name, box)
        if is_readable and tensor.dtype == dtype and (is_flat(tensor) or to_gpu.can_fill(tensor)):
            direct.append((name, box, tensor))
        elif box.volume:
            outer = box if is_readable else Box.whole(entry.shape)
            data = torch.empty(outer.shape, dtype=dtype, device="cpu")
            to_gpu.fill(stored, [(name, outer, data)])
            if not is_readable:
                data = data if len(box.shape) == data.dim() else data.view(-1)
                data = data[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]
            tensor.copy_(data)
    to_gpu.fill(stored, direct)
