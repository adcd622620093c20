"""Renaming a checkpoint's keys to match the live objects, as wrappers such as DDP add prefixes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from keepstep.format.decode import MALFORMED, members
from keepstep.format.encode import Node
from keepstep.format.manifest import ObjectEntry
from keepstep.format.trees import FORMS, rekey, rename_parameters, with_members
from keepstep.interop.prefixes import align, align_modules
from keepstep.interop.roles import ADAPTER, CELL
from keepstep.torch import private
from keepstep.torch.stacks import modules
from keepstep.torch.state.objects import State

_FROM_MINDSPORE = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class PrefixMap:
    """Holds ``entries`` with wrapper prefixes added or removed to suit the modules in ``state``."""

    def __init__(self, entries: Mapping[str, ObjectEntry], state: State) -> None:
        self.entries = dict(entries)
        self.saved_as: dict[str, str] = {}
        """For modules and parameters in ``state`` that were saved under another name, that name."""
        self._live_as: dict[str, str] = {}
        for name, module in state.items():
            if isinstance(module, torch.nn.Module) and name in entries:
                self._rename_keys(name, entries[name], module)
        for name, entry in entries.items() if self._live_as else ():
            if FORMS in (members(entry.tree) or ()):
                tree = rename_parameters(entry.tree, lambda key: self._live_as.get(key, key))
                self.entries[name] = entry._replace(tree=tree)

    def _rename_keys(self, name: str, entry: ObjectEntry, module: torch.nn.Module) -> None:
        saved, live = members(entry.tree), modules.state_dict(module)
        if saved is None:
            return
        keys = _counterparts(entry.type, saved, live, module)
        renamed = {f"{name}.{old}": f"{name}.{new}" for old, new in keys.items() if old != new}
        tree = rekey(entry.tree, keys.__getitem__) if renamed else dict(entry.tree)
        self._live_as.update(renamed)
        self.saved_as.update((new, old) for old, new in renamed.items())
        # Every module has a version here, even one with no tensor.
        if "$" in tree and (versions := members(tree.get("metadata"))):
            paths = [path for path, _ in private.named_modules(module)]
            found = align_modules(versions, paths)
            if any(new != old for new, old in found.items()):
                tree["metadata"] = {new: versions[old] for new, old in found.items()}
                self.saved_as.update((_join(name, a), _join(name, b)) for a, b in found.items())
        self.entries[name] = entry._replace(tree=tree)


def with_live_keys(entries: Mapping[str, ObjectEntry], state: State) -> Mapping[str, ObjectEntry]:
    """Return ``entries`` with the keys that the modules in ``state`` use."""
    try:
        return PrefixMap(entries, state).entries
    except MALFORMED:  # Planning will say which entry it is.
        return entries


def with_live_keys_inside(tree: Node, live: Any) -> Node:
    """Rename the keys of a custom object's tree, which may hold a state dict at any depth."""
    if not isinstance(live, Mapping) or (saved := members(tree)) is None:
        return tree
    keys = align(saved, [key for key in live if isinstance(key, str)])
    inside = {new: with_live_keys_inside(saved[old], live.get(new)) for old, new in keys.items()}
    return with_members(tree, inside)


def is_of_adapter(key: str, module: torch.nn.Module) -> bool:
    return _adapter_of(module) in key.split(".")


def _counterparts(
    kind: str, saved: Collection[str], live: Collection[str], module: torch.nn.Module
) -> dict[str, str]:
    """Map each ``saved`` key to its ``live`` key."""
    if kind == ADAPTER:  # PEFT leaves the adapter's name out of the keys that it saves.
        left_out = (_adapter_of(module), "modules_to_save")
        short = {".".join(p for p in key.split(".") if p not in left_out): key for key in live}
        return {old: short.get(new, old) for old, new in align(saved, short).items()}
    if kind == CELL and set(saved) != set(live):
        parts = {key: key.rpartition(".") for key in saved}
        known = {key: a + b + _FROM_MINDSPORE.get(c, c) for key, (a, b, c) in parts.items()}
        known = {old: old if old in live or new in saved else new for old, new in known.items()}
        found = align(list(known.values()), live)
        return {old: found[new] for old, new in known.items()}
    return align(saved, live)


def _adapter_of(module: torch.nn.Module) -> str:
    name = getattr(module, "active_adapter", None)
    return name if isinstance(name, str) else "default"


def _join(name: str, path: str) -> str:
    return f"{name}.{path}" if path else name
