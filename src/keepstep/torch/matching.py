"""Which entry of a checkpoint is for which object: as told, by name, and then by structure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from keepstep.errors import ArgumentError
from keepstep.format import entries as roles
from keepstep.format.compare import listed
from keepstep.format.decode import members
from keepstep.format.entries import gist, look_up, networks_in, role_of
from keepstep.format.foreign.held import Held, root_of
from keepstep.format.manifest import ObjectEntry
from keepstep.format.source import Source
from keepstep.format.wrappers import unwrapped
from keepstep.torch.restore import make_plans
from keepstep.torch.state import State, is_touchy, kind_of

Names = Mapping[str, str | None]
"""For names in a state, the entry to load; None to leave the object as it is."""

_ROLES = {"module": roles.WEIGHTS, "optimizer": roles.OPTIMIZER, "tensor": roles.TENSOR}
_SURE = (roles.WEIGHTS, roles.OPTIMIZER, roles.SCHEDULER)
"""The last object and the last entry of one of these roles are surely meant for each other."""


@dataclass(frozen=True)
class Match:
    entries: dict[str, ObjectEntry]
    """By the names of the objects."""
    origins: dict[str, str]
    """For each of those, its name in the checkpoint."""
    absent: list[str]
    """The objects that want an entry, and have none."""

    def hints(self) -> list[str]:
        pairs = [f"{name} with {label}" for name, label in self.origins.items() if name != label]
        return [f"Compared {listed(pairs)}. To choose otherwise, give names="] if pairs else []


def match(source: Source, state: State, names: Names) -> Match:
    """keepstep's own checkpoints have the script's names, so nothing is guessed for those."""
    matcher = _Matcher(source, state)
    for name, label in names.items():
        matcher.take_as_told(name, label)
    if isinstance(source, Held):
        matcher.take_by_name()
        matcher.take_by_structure(lone=False)
    else:
        for name in [name for name in matcher.open if name in source.manifest.objects]:
            matcher.take(name, name)
    return matcher.result()


def match_lone(source: Source, live: object) -> tuple[str, ObjectEntry]:
    """The one entry that an object with no name can mean."""
    name = type(live).__name__
    matcher = _Matcher(source, {name: live})
    matcher.take_by_structure(lone=True)
    found = matcher.result()
    if name in found.entries:
        return found.origins[name], found.entries[name]
    return name, ObjectEntry("value", "dict", matcher.root)


class _Matcher:
    def __init__(self, source: Source, state: State) -> None:
        self._source, self._state = source, state
        self._objects = objects = source.manifest.objects
        self.root = root_of(source)
        self.open = list(state)
        self._known = dict(objects)
        self._origins: dict[str, str] = {}
        self._verdicts: dict[tuple[str, str], bool] = {}
        self._parts = [
            label
            for owner, entry in objects.items()
            if entry.type == roles.LIGHTNING_MODULE
            for network in networks_in(entry.tree)
            if self._find(label := f"{owner}.{network}")
        ]

    def result(self) -> Match:
        origins = {name: self._origins[name] for name in self._state if name in self._origins}
        return Match(
            {name: self._known[label] for name, label in origins.items()}, origins, self.open
        )

    def take(self, name: str, label: str) -> None:
        self.open.remove(name)
        self._origins[name] = label

    def take_as_told(self, name: str, label: str | None) -> None:
        if label is None:
            self.open.remove(name)
        elif self._find(label):
            self.take(name, label)
        else:
            raise ArgumentError(
                f"names[{name!r}] is {label!r}, but {self._source.where} has no such entry. "
                f"It holds {listed([*self._objects, *self._parts], 20)}"
            )

    def take_by_name(self) -> None:
        for name in list(self.open):
            weights = [label for label, e in self._objects.items() if role_of(e) == roles.WEIGHTS]
            named = [name] if self._find(name) and self._suits(name, name) else []
            parts = [f"{owner}.{name}" for owner in weights if self._find(f"{owner}.{name}")]
            parts = [label for label in parts if self._suits(name, label)]
            fitting = [label for label in (*named, *parts) if self._fits(name, label)]
            if name in fitting or (name in self._objects and named and not fitting):
                self.take(name, name)
            elif fitting:
                self.take(name, self._only(name, fitting))
            elif named and kind_of(self._state[name]) != "module":
                self.take(name, name)
            elif parts and not named and all(self._likeness(name, label) >= 0.5 for label in parts):
                self.take(name, self._only(name, parts))
        self._settle(lambda name, label: self._is_namesake(name, label) and self._fits(name, label))
        self._settle(lambda name, label: bool(gist(name)) and self._is_namesake(name, label))

    def take_by_structure(self, lone: bool) -> None:
        self._settle(lambda name, label: self._is_telling(name, lone) and self._fits(name, label))
        for name in self.open:
            if self._is_telling(name, lone):
                fitting = [label for label in self._free(name) if self._fits(name, label)]
                if fitting:
                    raise self._ambiguous(name, fitting, lone)
        # What is left fits nothing. It is paired with its nearest entry, to be told why.
        self._settle(self._is_namesake)
        self._settle(self._is_nearest)
        for name in list(self.open):
            free, live = self._free(name), self._state[name]
            can_tell = not lone and kind_of(live) in ("module", "object") and not is_touchy(live)
            if can_tell and not live.state_dict():
                self.open.remove(name)  # It has nothing to restore.
                continue
            near = [label for label in free if self._is_nearest(name, label)]
            whole = [label for label in free if label not in self._parts]
            if lone and len(near or whole) > 1:
                raise self._ambiguous(name, near or whole, lone)
            rivals = [other for other in self.open if self._role(other) == self._role(name)]
            if len(whole) == 1 == len(rivals) and (lone or self._role(name) in _SURE):
                self.take(name, whole[0])

    @property
    def _is_foreign(self) -> bool:
        return isinstance(self._source, Held)

    def _settle(self, is_pair: Callable[[str, str], bool]) -> None:
        """Pair each object and entry that have only one another."""
        wanted = {name: [x for x in self._free(name) if is_pair(name, x)] for name in self.open}
        claims = [label for labels in wanted.values() for label in labels]
        for name, labels in wanted.items():
            if len(labels) == 1 and claims.count(labels[0]) == 1:
                self.take(name, labels[0])

    def _free(self, name: str) -> list[str]:
        taken = set(self._origins.values())
        parts = (
            [] if any(self._known[x].type == roles.LIGHTNING_MODULE for x in taken) else self._parts
        )
        free = [x for x in (*self._objects, *parts) if x not in taken and self._suits(name, x)]
        if any(label in taken for label in self._parts):
            free = [label for label in free if self._known[label].type != roles.LIGHTNING_MODULE]
        # A checkpoint that knows what its objects were is believed.
        return [label for label in free if self._known[label].kind != "value"] or free

    def _find(self, label: str) -> bool:
        if label not in self._known and (entry := look_up(self._objects, self.root, label)):
            self._known[label] = entry
        return label in self._known

    def _role(self, name: str) -> str | None:
        live = self._state[name]
        return roles.SCHEDULER if isinstance(live, LRScheduler) else _ROLES.get(kind_of(live))

    def _suits(self, name: str, label: str) -> bool:
        entry, kind = self._known[label], kind_of(self._state[name])
        if entry.kind != "value":
            return entry.kind == kind
        if role := self._role(name):
            return role_of(entry) == role
        return kind == "generator" or members(entry.tree) is not None

    def _is_namesake(self, name: str, label: str) -> bool:
        short = label.rpartition(".")[2] if label in self._parts else label
        has_role = self._role(name) is not None
        return self._is_foreign and gist(name) == gist(short) and (has_role or bool(gist(name)))

    def _is_telling(self, name: str, lone: bool) -> bool:
        """Whether to fit says much. Any number fits a scalar, and any state a loader."""
        live = self._state[name]
        if kind_of(live) == "tensor":
            return lone or live.ndim > 0
        return lone or not (kind_of(live) == "generator" or is_touchy(live))

    def _fits(self, name: str, label: str) -> bool:
        if (name, label) not in self._verdicts:
            entry, fits = self._known[label], False
            if self._role(name) != roles.WEIGHTS or self._likeness(name, label) > 0:
                plan = make_plans(self._source, {name: self._state[name]}, {name: entry})[name]
                is_doubtful = plan.trial is not None and self._role(name) is None
                fits = not plan.differences and not (is_doubtful and entry.kind == "value")
            self._verdicts[name, label] = fits
        return self._verdicts[name, label]

    def _is_nearest(self, name: str, label: str) -> bool:
        best = max(self._likeness(name, other) for other in self._free(name))
        return best >= 0.5 and self._likeness(name, label) == best

    def _likeness(self, name: str, label: str) -> float:
        """The share of keys that are the same, whatever their shapes."""
        live, entry = self._state[name], self._known[label]
        if entry.type in (roles.ADAPTER, roles.CELL):  # Their keys are not spelled as torch's.
            return 0.5
        if kind_of(live) not in ("module", "object") or is_touchy(live):
            return 0
        current = live.state_dict()
        if not isinstance(current, Mapping):
            return 0
        ours = set(unwrapped(list(map(str, current))).values())
        theirs = set(unwrapped(members(entry.tree) or ()).values())
        return len(ours & theirs) / max(1, len(ours), len(theirs))

    def _only(self, name: str, labels: list[str]) -> str:
        if len(labels) > 1:
            raise self._ambiguous(name, labels, lone=False)
        return labels[0]

    def _ambiguous(self, name: str, labels: list[str], lone: bool) -> ArgumentError:
        where, first = self._source.where, labels[0]
        if lone:
            return ArgumentError(
                f"into could mean any of {listed(labels, 20)} in {where}. "
                f"Say which, as in into={{{first!r}: ...}}"
            )
        if len(labels) > 1:
            problem = f"{name} could mean any of {listed(labels, 20)} in {where}"
        else:
            rivals = [x for x in self.open if first in self._free(x) and self._fits(x, first)]
            problem = f"{first} in {where} fits each of {listed(rivals, 20)}"
        return ArgumentError(
            f"{problem}. Say which, as in names={{{name!r}: {first!r}}}; None leaves an object out"
        )
