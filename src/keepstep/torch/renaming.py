"""One of keepstep's checkpoints, as it would be had its objects had the script's names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from keepstep.format.decode import members
from keepstep.format.encode import Node
from keepstep.format.source import Source, View
from keepstep.format.trees import FORMS, rename_parameters
from keepstep.torch.matching import Match

_BY_OBJECT = ("gradients", "groups", "schedulers", "switches", "rates")
"""The parts of a run's own state whose keys begin with the name of an object."""
_GENERATOR = "state."


def renamed(source: Source, found: Match, names: Collection[str]) -> Source:
    """``names`` are those of all the live objects, whether or not they have an entry."""
    manifest = source.manifest
    moved = {label: name for name, label in found.origins.items() if label != name}
    moved = {label: name for label, name in moved.items() if found.origins.get(label) != label}
    objects = {
        name: entry._replace(
            tree=rename_parameters(entry.tree, lambda key: _rename(key, moved) or key)
        )
        if moved and FORMS in (members(entry.tree) or ())
        else entry
        for name, entry in found.entries.items()
    }
    # What was saved for an object must not reach a namesake that was given another entry, or none.
    dropped = {name: None for name in names if found.origins.get(name) != name}
    fates = {name: None for name in dropped if name in manifest.objects} | moved
    ranks = tuple(_rename_own(tree, fates) for tree in manifest.ranks) if fates else manifest.ranks
    return View(source, replace(manifest, objects=objects, ranks=ranks))


def _rename(key: str, fates: Mapping[str, str | None]) -> str | None:
    for old in sorted(fates, key=len, reverse=True):
        if key == old or key.startswith(f"{old}."):
            return None if (new := fates[old]) is None else new + key.removeprefix(old)
    return key


def _rename_own(node: Node, fates: Mapping[str, str | None], part: str = "") -> Node:
    if type(node) is list:
        return [_rename_own(item, fates) for item in node]
    if type(node) is not dict or part == "vars":
        return node
    result = {}
    for key, item in node.items():
        new: str | None = key
        if key.startswith(_GENERATOR):
            new = (name := _rename(key.removeprefix(_GENERATOR), fates)) and _GENERATOR + name
        elif part in _BY_OBJECT:
            new = _rename(key, fates)
        if new is not None:
            result[new] = item if part in _BY_OBJECT else _rename_own(item, fates, key)
    return result
