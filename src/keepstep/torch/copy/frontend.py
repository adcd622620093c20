"""Copying torch tensors into the staging buffers, for every front end that trains with torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import not_

import torch

from keepstep.engine.frontend import Frontend
from keepstep.format.leaves import Leaf
from keepstep.snapshot.buffers import FileBuffer
from keepstep.torch.copy import cuda
from keepstep.torch.copy.devices import wait_for_device
from keepstep.torch.copy.from_gpu import DeviceScratch, downloading
from keepstep.torch.copy.host import SMALL, Spans, plain_mode
from keepstep.torch.copy.idle_cores import copy_on_host


class TorchFrontend(Frontend):
    """Implements the half of ``Frontend`` that is the same for ``Run`` and for the trainers."""

    def copy(self, buffer: FileBuffer, leaves: Sequence[Leaf]) -> None:
        copy_in(buffer, leaves)

    def synchronize(self) -> bool:
        return wait_for_device()


def copy_in(
    buffer: FileBuffer, leaves: Sequence[Leaf], scratch: DeviceScratch | None = None
) -> None:
    """Copy tensors into a staging buffer. A device's are read in the order of its current stream.

    With ``scratch``, GPU tensors are cloned on their device, and fetched in the background.
    """
    buffer.pending.clear()  # What a failed save left undone would overwrite this one's bytes.
    with plain_mode():
        if buffer.views is None:
            buffer.views = {}
        targets, sources, on_gpu = [], [], []
        for index in _copy_small(buffer, leaves):
            source = (leaf := leaves[index]).source
            if not isinstance(source, torch.Tensor) or 0 in leaf.spec.shape:
                continue
            target = buffer.views.get(index)
            if target is None:
                start, stop = buffer.layout.spans[index]
                flat = torch.from_numpy(buffer.memory[start:stop])
                target = buffer.views[index] = flat.view(source.dtype).view(source.shape)
            if cuda.holds(source):
                on_gpu.append((target, source.detach()))
            elif source.is_cpu:
                targets.append(target)
                sources.append(source)
            else:  # MPS refuses to copy to an address that is not a multiple of 4.
                target.copy_(source.cpu() if target.data_ptr() % 4 else source)
        with downloading(buffer, on_gpu, scratch):
            copy_on_host(targets, sources)


def _copy_small(buffer: FileBuffer, leaves: Sequence[Leaf]) -> Iterable[int]:
    """Copy the small CPU tensors as bytes, and return the indices of the remaining leaves."""
    sizes = [stop - start for start, stop in buffer.layout.spans]
    chosen = [leaf.address and size < SMALL for leaf, size in zip(leaves, sizes, strict=True)]
    if (spans := Spans.as_encoded(list(compress(leaves, chosen)), compress(sizes, chosen))) is None:
        return range(len(leaves))
    into, places = buffer.memory.data, compress(buffer.layout.spans, chosen)
    for (start, stop), view in zip(places, spans.views(), strict=True):
        into[start:stop] = view
    return compress(count(), map(not_, chosen))
