"""Finding the objects that a script has changed since they were restored, by their contents."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from keepstep._gc import collector_paused
from keepstep.format.boxes import Box
from keepstep.format.checksums import BLOCK, block_digests, block_size, small_digest
from keepstep.format.decode import leaf_names
from keepstep.format.encode import Node, are_identical
from keepstep.format.leaves import Leaves
from keepstep.format.source import Source, digests
from keepstep.system.processes import usable_cores
from keepstep.torch.copy.host import SMALL, Spans, bytes_in, bytes_of, is_flat
from keepstep.torch.loading.prefixes import with_live_keys
from keepstep.torch.state.objects import State, peek
from keepstep.torch.state.reading import can_read

_WORTH_A_THREAD = 1 << 20
_MAX_THREADS = 8


@collector_paused()
def changed(stored: Source, state: State) -> list[str]:
    """Return the names of the objects that differ from those in ``stored``."""
    saved, live = stored.manifest.objects, peek(state)
    with_our_keys = cache(lambda: with_live_keys(saved, state))

    def same(name: str) -> bool:
        tree = live.objects[name].tree
        if are_identical(tree, saved[name].tree):
            ours = theirs = list(leaf_names(tree))
        else:
            ours, theirs = [], []
            outlines = _outline(tree, ours), _outline(with_our_keys()[name].tree, theirs)
            if json.dumps(outlines[0]) != json.dumps(outlines[1]):
                return False
        return _same_bytes(live.leaves, ours, stored, theirs)

    return [name for name in live.objects if name in saved and not same(name)]


def _same_bytes(leaves: Leaves, ours: list[str], stored: Source, theirs: list[str]) -> bool:
    small, large, blocks = [], [], []
    of_small: list[str] = []
    of_large = []
    for our_name, name in zip(ours, theirs, strict=True):
        leaf = leaves.by_name[leaves.aliases.get(our_name, our_name)]
        entry, (_, dtype, shape), at = stored.manifest.tensor(name), leaf.spec, leaf.placement
        whole, source = at.whole if at else shape, leaf.source
        if dtype != entry.dtype or whole != entry.shape:
            return False
        if 0 in shape:
            continue
        if len(entry.chunks) == 1 and entry.chunks[0].shape == shape == whole:
            hashes = entry.chunks[0].hashes
        elif can_read(stored, name, box := Box(at.origin, shape) if at else Box.whole(shape)):
            hashes = digests(stored, name, box)
        else:
            return False
        if leaf.address and source.nbytes < SMALL:
            small.append(leaf)
            of_small += hashes
        elif source.nbytes >= _WORTH_A_THREAD and is_flat(source):
            large.append(bytes_in(source))
            blocks.append(block_size(shape, whole))
            of_large.append(hashes)
        # What has to be copied first is hashed at once, so that only one such copy is alive.
        elif block_digests(bytes_of(source), block_size(shape, whole)) != hashes:
            return False
    spans = Spans.as_encoded(small, (leaf.source.nbytes for leaf in small))
    if spans is None or list(map(small_digest, spans.views())) != of_small:
        return False
    if sum(map(len, large)) <= BLOCK:
        return list(map(block_digests, large, blocks)) == of_large
    with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores()), "keepstep-hash") as pool:
        return list(pool.map(block_digests, large, blocks)) == of_large


def _outline(node: Node, leaves: list[str]) -> Node:
    """Return a sorted tree without what a wrapper changes, and add its leaves to ``leaves``."""
    if type(node) is list:
        return [_outline(item, leaves) for item in node]
    if type(node) is not dict:
        return node
    ignored = ("leaf", "metadata", "placements", "device_number") if "$" in node else ()
    if ignored and "leaf" in node:
        leaves.append(node["leaf"])
    if ignored and type(node.get("device")) is str:  # Older checkpoints have an index.
        node = {**node, "device": node["device"].partition(":")[0]}
    return {key: _outline(node[key], leaves) for key in sorted(node) if key not in ignored}
