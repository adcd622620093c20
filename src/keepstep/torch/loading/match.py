"""Choosing the entry of a checkpoint for each object: by ``names=``, by name, then by structure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.errors import ArgumentError
from keepstep.format.decode import members
from keepstep.format.manifest import ObjectEntry
from keepstep.format.source import Source
from keepstep.interop import roles
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint, root_of
from keepstep.interop.mismatch import listed
from keepstep.interop.prefixes import unwrapped
from keepstep.interop.roles import as_entry, core_name, look_up, networks_in, role_of
from keepstep.torch.loading.restore import make_plans
from keepstep.torch.stacks import averages, modules
from keepstep.torch.stacks.progress import Progress
from keepstep.torch.state.objects import State, kind_of, state_dict_has_effects

Names = Mapping[str, str | None]
"""For names in a state, the entry to load. None leaves the object as it is."""

_WHOLE = "the whole checkpoint"
_SURE = (roles.WEIGHTS, roles.OPTIMIZER, roles.SCHEDULER)
"""If one object and one entry of such a role are left over, they are meant for each other."""
_MIN_SIMILARITY = 0.5
"""The share of equal keys from which a module counts as a changed version of an entry."""
_ROLES = {"module": roles.WEIGHTS, "optimizer": roles.OPTIMIZER, "tensor": roles.TENSOR}


@dataclass(frozen=True)
class Match:
    """The entries that were chosen for the live objects."""

    entries: dict[str, ObjectEntry]
    """The entry of each matched object, by the object's name."""
    origins: dict[str, str]
    """The name in the checkpoint of each matched object's entry."""
    absent: list[str]
    """The objects that need an entry, and have none."""

    def hints(self) -> list[str]:
        pairs = [f"{name} with {label}" for name, label in self.origins.items() if name != label]
        return [f"Compared {listed(pairs)}. To choose otherwise, give names="] if pairs else []


def match(source: Source, state: State, names: Names) -> Match:
    """Choose an entry for each object. Nothing is guessed in keepstep's own checkpoints."""
    matcher = _Matcher(source, state)
    for name, label in names.items():
        matcher.take_as_told(name, label)
    if isinstance(source, ForeignCheckpoint):
        for name, live in state.items():
            matcher.take_converted(name, averages.entries_for(live, source, state))
        matcher.take_by_name()
        matcher.take_by_structure()
    else:
        for name in [name for name in matcher.unmatched if name in source.manifest.objects]:
            matcher.take(name, name)
    return matcher.result()


def match_lone(source: Source, live: object) -> tuple[str, ObjectEntry]:
    """Return the one entry that an object with no name can mean, with its name."""
    name = type(live).__name__
    matcher = _Matcher(source, {name: live}, lone=True)
    # Scoring an entry plans its loading, which would then be done twice.
    if not isinstance(source, ForeignCheckpoint) and len(labels := matcher.free(name)) == 1:
        matcher.take(name, labels[0])
    matcher.take_by_structure()
    found = matcher.result()
    if name in found.entries:
        return found.origins[name], found.entries[name]
    return name, ObjectEntry("value", "dict", root_of(source))


class _Matcher:
    """Pairs live objects with entries step by step. A ``label`` is the name of an entry."""

    def __init__(self, source: Source, state: State, lone: bool = False) -> None:
        self.unmatched = list(state)
        self._source, self._lone = source, lone
        self._objects, self._root = source.manifest.objects, root_of(source)
        self._known = dict(self._objects)
        self._scorers = {
            name: MatchScorer(source, self._known, live) for name, live in state.items()
        }
        self._origins: dict[str, str] = {}
        self._lightning_modules = [
            x for x, e in self._objects.items() if e.type == roles.LIGHTNING_MODULE
        ]
        self._networks = [
            f"{owner}.{network}"
            for owner in self._lightning_modules
            for network in networks_in(self._objects[owner].tree)
            if self._find(f"{owner}.{network}")
        ]
        self._labels = [*self._objects, *self._networks]
        weights = (x for x, e in self._objects.items() if e.type == roles.WEIGHTS)
        self._sides = set(map(core_name, weights)) - {""}
        # A file may be the state of one custom object, and then its entries are only its parts.
        if isinstance(source, ForeignCheckpoint):
            whole = as_entry(self._root)
            if whole.type == roles.OTHER:
                self._known[_WHOLE] = whole
                self._labels.append(_WHOLE)

    def result(self) -> Match:
        origins = {name: self._origins[name] for name in self._scorers if name in self._origins}
        entries = {name: self._known[label] for name, label in origins.items()}
        return Match(entries, origins, self.unmatched)

    def take(self, name: str, label: str) -> None:
        self.unmatched.remove(name)
        self._origins[name] = label

    def take_as_told(self, name: str, label: str | None) -> None:
        if label is None:
            self.unmatched.remove(name)
        elif self._find(label):
            self.take(name, label)
        else:
            raise ArgumentError(
                f"names[{name!r}] is {label!r}, but {self._source.where} has no such entry. "
                f"It holds {listed([*self._objects, *self._networks], 20)}"
            )

    def take_converted(self, name: str, entries: Mapping[str, ObjectEntry]) -> None:
        """Take the one of ``entries`` that is meant. They are in a form that the object loads."""
        labels = [name] if name in entries else [*entries.keys() - self._origins.values()]
        if name in self.unmatched and len(labels) == 1:
            self.take(name, labels[0])
        if (label := self._origins.get(name, "")) in entries:
            self._known[label] = entries[label]

    def take_by_name(self) -> None:
        for name in list(self.unmatched):
            if len(labels := self._called(name)) > 1:
                raise self._ambiguous(name, labels)
            if labels:
                self.take(name, labels[0])
        self._pair_unique(
            lambda name, x: self._is_namesake(name, x) and self._scorers[name].fits(x)
        )
        # A name such as `model` says too little to outrank another entry that fits.
        self._pair_unique(lambda name, x: self._is_namesake(name, x) and bool(core_name(name)))

    def take_by_structure(self) -> None:
        if not self._lone:
            self.unmatched = [name for name in self.unmatched if not self._scorers[name].is_empty]
        self._pair_unique(self._fits)
        for name in self.unmatched:
            if fitting := [label for label in self.free(name) if self._fits(name, label)]:
                raise self._ambiguous(name, fitting)
        # What is left fits nothing. Pair it with its likeliest entry, so the error says why.
        self._pair_unique(self._is_namesake)
        nearest = {name: self._nearest(name) for name in self.unmatched}
        self._pair_unique(lambda name, label: label in nearest[name])
        for name in list(self.unmatched):
            role = self._scorers[name].role
            whole = [x for x in self.free(name) if x in self._objects]
            if self._lone:
                if len(labels := self._nearest(name) or whole) > 1:
                    raise self._ambiguous(name, labels)
            else:
                roles_left = [self._scorers[x].role for x in self.unmatched]
                is_last = role in _SURE and roles_left.count(role) == 1
                labels = [x for x in whole if is_last and self._known[x].type != roles.OTHER]
            if len(labels) == 1:
                self.take(name, labels[0])

    def _called(self, name: str) -> list[str]:
        """Return the entry with exactly this name, or the parts with this name in state dicts."""
        scorer = self._scorers[name]
        weights = (label for label, e in self._objects.items() if role_of(e) == roles.WEIGHTS)
        labels = [name, *(f"{owner}.{name}" for owner in weights)]
        labels = [label for label in labels if self._find(label) and scorer.suits(label)]
        likely = list(filter(scorer.fits, labels)) or [
            label
            for label in labels
            if label in self._objects
            or scorer.kind != "module"
            or scorer.similarity(label) >= _MIN_SIMILARITY
        ]
        return [name] if name in likely else likely

    def _pair_unique(self, is_pair: Callable[[str, str], bool]) -> None:
        """Pair each object and entry that ``is_pair`` accepts for each other and for no other."""
        wanted = {name: [x for x in self.free(name) if is_pair(name, x)] for name in self.unmatched}
        claims = [label for labels in wanted.values() for label in labels]
        for name, labels in wanted.items():
            if len(labels) == 1 and claims.count(labels[0]) == 1:
                self.take(name, labels[0])

    def free(self, name: str) -> list[str]:
        """Return the entries that are not taken yet, and are of the right sort for the object."""
        taken = set(self._origins.values())
        if not taken.isdisjoint(self._lightning_modules):
            taken.update(self._networks)
        elif not taken.isdisjoint(self._networks):
            taken.update(self._lightning_modules)
        free = [x for x in self._labels if x not in taken and self._scorers[name].suits(x)]
        free = [label for label in free if not self._is_other_network(name, label)]
        # Prefer the entries for which the checkpoint records a kind of object.
        return [label for label in free if self._known[label].kind != "value"] or free

    def _is_other_network(self, name: str, label: str) -> bool:
        """Return whether the names show different networks, as ``opt_d`` and ``optimizer_G`` do."""
        pair = {core_name(name), core_name(label)}
        return not self._lone and len(pair) == 2 and (pair == {"g", "d"} or pair <= self._sides)

    def _find(self, label: str) -> bool:
        if label not in self._known and (entry := look_up(self._objects, self._root, label)):
            self._known[label] = entry
        return label in self._known

    def _fits(self, name: str, label: str) -> bool:
        scorer = self._scorers[name]
        return (self._lone or scorer.has_a_structure) and scorer.fits(label)

    def _is_namesake(self, name: str, label: str) -> bool:
        short = label.rpartition(".")[2] if label in self._networks else label
        says_enough = bool(core_name(name)) or self._scorers[name].role is not None
        return not self._lone and says_enough and core_name(name) == core_name(short)

    def _nearest(self, name: str) -> list[str]:
        scorer = self._scorers[name]
        shares = {label: scorer.similarity(label) for label in self.free(name)}
        # A custom object may load anything that it is given, so it is given no near miss.
        best = max([_MIN_SIMILARITY if scorer.role else 1, *shares.values()])
        return [label for label, share in shares.items() if share == best]

    def _ambiguous(self, name: str, labels: list[str]) -> ArgumentError:
        where, first = self._source.where, labels[0]
        if self._lone:
            return ArgumentError(
                f"into could mean any of {listed(labels, 20)} in {where}. "
                f"Say which, as in into={{{first!r}: ...}}"
            )
        if len(labels) > 1:
            problem = f"{name} could mean any of {listed(labels, 20)} in {where}"
        else:
            rivals = [x for x in self.unmatched if first in self.free(x) and self._fits(x, first)]
            problem = f"{first} in {where} fits each of {listed(rivals, 20)}"
        return ArgumentError(
            f"{problem}. Say which, as in names={{{name!r}: {first!r}}}; None leaves an object out"
        )


class MatchScorer:
    """Scores how well entries fit one live object. Entries are given by label in ``entries``."""

    def __init__(self, source: Source, entries: Mapping[str, ObjectEntry], live: Any) -> None:
        self._source, self._entries, self._live = source, entries, live
        self.kind = kind_of(live)
        self.role = roles.SCHEDULER if isinstance(live, LRScheduler) else _ROLES.get(self.kind)
        """None for a random number generator, and for a custom object."""
        if isinstance(live, Optimizer) and "param_groups" in (self._keys or ()):
            self.role = roles.OPTIMIZER  # It wraps one, or has a state_dict of its own.
        self._fits: dict[str, bool] = {}
        self._similarity: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to restore, as in a scaler that is switched off.

        No other program stores pending gradients, so an accumulation starts afresh too.
        """
        return self._keys == set() or isinstance(self._live, Progress)

    @property
    def has_a_structure(self) -> bool:
        """Whether a fit means much. Any number fits a scalar, and any state fits a loader."""
        if self.kind == "tensor":
            return bool(self._live.ndim)
        return self.kind != "generator" and not state_dict_has_effects(self._live)

    def suits(self, label: str) -> bool:
        """Return whether the entry is of the right sort."""
        entry = self._entries[label]
        if entry.kind != "value":
            return entry.kind == self.kind
        if self.role is not None:
            return role_of(entry) == self.role
        return self.kind == "generator" or members(entry.tree) is not None

    def fits(self, label: str) -> bool:
        """Return whether the entry would load without any difference."""
        if label not in self._fits:
            self._fits[label] = self._would_load(label)
        return self._fits[label]

    def similarity(self, label: str) -> float:
        """Return the share of keys that are the same, whatever their shapes."""
        entry = self._entries[label]
        if entry.type in (roles.ADAPTER, roles.CELL):  # Their keys are not spelled as torch's.
            return 0.5
        if label not in self._similarity:
            ours, theirs = self._keys or set(), set(unwrapped(members(entry.tree) or ()).values())
            self._similarity[label] = len(ours & theirs) / max(1, len(ours), len(theirs))
        return self._similarity[label]

    def _would_load(self, label: str) -> bool:
        if self.role == roles.WEIGHTS and not self.similarity(label):
            return False
        entry = self._entries[label]
        plan = make_plans(self._source, {label: self._live}, {label: entry})[label]
        is_doubtful = plan.trial is not None and self.role is None and entry.kind == "value"
        return not (plan.differences or is_doubtful)

    @cached_property
    def _keys(self) -> set[str] | None:
        if self.kind not in ("module", "object") or state_dict_has_effects(self._live):
            return None
        live = self._live
        state = modules.state_dict(live) if self.kind == "module" else live.state_dict()
        return (
            set(unwrapped(list(map(str, state))).values()) if isinstance(state, Mapping) else None
        )
