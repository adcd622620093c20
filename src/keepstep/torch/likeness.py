"""How well an entry of a checkpoint would do for an object."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.format import entries as roles
from keepstep.format.decode import members
from keepstep.format.entries import role_of
from keepstep.format.manifest import ObjectEntry
from keepstep.format.source import Source
from keepstep.format.wrappers import unwrapped
from keepstep.torch.restore import make_plans
from keepstep.torch.state import is_touchy, kind_of

_ROLES = {"module": roles.WEIGHTS, "optimizer": roles.OPTIMIZER, "tensor": roles.TENSOR}


class Judge:
    """Speaks for one live object. Entries are given by their labels in ``entries``."""

    def __init__(self, source: Source, entries: Mapping[str, ObjectEntry], live: Any) -> None:
        self._source, self._entries, self._live = source, entries, live
        self.kind = kind_of(live)
        self.role = roles.SCHEDULER if isinstance(live, LRScheduler) else _ROLES.get(self.kind)
        """None for a generator, and for a custom object."""
        if isinstance(live, Optimizer) and "param_groups" in (self._keys or ()):
            self.role = roles.OPTIMIZER  # It wraps one, or has a state_dict of its own.
        self._fits: dict[str, bool] = {}
        self._likeness: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to restore, as in a scaler that is switched off."""
        return self._keys == set()

    @property
    def has_a_structure(self) -> bool:
        """Whether to fit says much. Any number fits a scalar, and any state a loader."""
        if self.kind == "tensor":
            return bool(self._live.ndim)
        return self.kind != "generator" and not is_touchy(self._live)

    def suits(self, label: str) -> bool:
        """Whether the entry is of the right sort."""
        entry = self._entries[label]
        if entry.kind != "value":
            return entry.kind == self.kind
        if self.role is not None:
            return role_of(entry) == self.role
        return self.kind == "generator" or members(entry.tree) is not None

    def fits(self, label: str) -> bool:
        if label not in self._fits:
            self._fits[label] = self._would_load(label)
        return self._fits[label]

    def likeness(self, label: str) -> float:
        """The share of keys that are the same, whatever their shapes."""
        entry = self._entries[label]
        if entry.type in (roles.ADAPTER, roles.CELL):  # Their keys are not spelled as torch's.
            return 0.5
        if label not in self._likeness:
            ours, theirs = self._keys or set(), set(unwrapped(members(entry.tree) or ()).values())
            self._likeness[label] = len(ours & theirs) / max(1, len(ours), len(theirs))
        return self._likeness[label]

    def _would_load(self, label: str) -> bool:
        if self.role == roles.WEIGHTS and not self.likeness(label):
            return False
        entry = self._entries[label]
        plan = make_plans(self._source, {label: self._live}, {label: entry})[label]
        is_doubtful = plan.trial is not None and self.role is None and entry.kind == "value"
        return not (plan.differences or is_doubtful)

    @cached_property
    def _keys(self) -> set[str] | None:
        if self.kind not in ("module", "object") or is_touchy(self._live):
            return None
        state = self._live.state_dict()
        return (
            set(unwrapped(list(map(str, state))).values()) if isinstance(state, Mapping) else None
        )
