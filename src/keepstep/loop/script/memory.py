"""The script's variables as a trace goes, and which of them a resume would lose."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from keepstep.loop.script.live import is_atom
from keepstep.loop.script.source import Site
from keepstep.loop.script.values import (
    BATCH,
    CONTENT,
    EPOCH,
    NOTHING,
    STATE,
    STEP,
    TIME,
    TRAINED,
    UNKNOWN,
    VARIES,
    Key,
    Label,
    Labels,
    Value,
    either,
    faults,
    label,
    lost,
)

Values = dict[Key, Value]
# How a value can be used.
READ = "read"
NEED = "need"
"""It is read whenever the code around it runs."""
TRAIN = "train"
LEAVE = "leave"
"""It decides whether a loop of training ends."""
SAVE = "save"
"""It decides which file is written, or what is in it."""
RECORD = "record"
"""It is among the results: a metric, a table or a plot."""
ANY_NAME = ("any",)


@dataclass
class Variable:
    """What is known of a variable, attribute, item or object that the block changes."""

    name: str
    site: Site
    is_name: bool = False
    is_saved: bool = False
    matters_unused: bool = False
    """Whether its loss is named even if it is only printed, as that of a best score is."""
    is_exempt: bool = False
    """Whether it is a timer or an iterator, or starts from one of the run's counts."""
    is_reset: bool = False
    """Whether the loop also sets it back, as it does a total that is printed now and then."""
    is_flag: bool = True
    is_constant: bool = True
    starts_as_none: bool = False
    was_saved: bool = False
    """Whether checkpoints hold the object that it had before the loop."""
    sources: set[Hashable] = field(default_factory=set)
    """The names of the saved items that it starts from."""


class Memory:
    """Holds the value of each key, and notes how values that a resume gets wrong are used."""

    def __init__(self) -> None:
        self.values: Values = {}
        self.initial: Values = {}
        """The live values, for keys that the traced code has not set."""
        self.writes: list[Key] = []
        self.variables: dict[Key, Variable] = {}
        self.names: dict[Hashable, str] = {}
        """What the script calls the object at each place."""
        self.uses: dict[Label, dict[str, Site]] = {}
        self.stored: set[Hashable] = set()
        """The names of the saved items and attributes that the block sets."""
        self.before_steps: dict[Key, Value | None] = {}
        """What the keys that steps set would hold if no step ran."""
        self.warm_ups: set[Key] = set()
        """The counts that decide when a timing begins."""
        self._inside: dict[Hashable, set[Key]] = {}

    def get(self, key: Key) -> Value | None:
        return self.values.get(key) or self.initial.get(key)

    def current(self, value: Value) -> Value:
        """Return ``value`` with the changes that have been made to it in place."""
        if value.place is None:
            return value
        key = value.place, CONTENT
        return value.without(lost(key)).tagged(self.values.get(key, NOTHING).labels)

    def whole(self, value: Value, depth: int = 2) -> Labels:
        """Return what a value and all its attributes and items depend on."""
        labels = value.labels | STATE if value.saved == TRAINED else value.labels
        for key in self._inside.get(value.place, ()) if depth and not value.saved else ():
            labels |= self.whole(self.values.get(key, NOTHING), depth - 1)
        return labels

    def write(self, key: Key, value: Value, variable: Variable) -> Variable:
        self.values[key] = value
        self.writes.append(key)
        if not variable.is_name:
            self._inside.setdefault(key[0], set()).add(key)
        return self.variables.setdefault(key, variable)

    def renew(self, place: Hashable) -> None:
        """Note that a new object has been made at ``place``."""
        for key in self._inside.get(place, ()):
            self.values.pop(key, None)
            self.renew(key)
        self.values[place, CONTENT] = NOTHING

    def merge(self, other: Values, counts: tuple[bool, bool], when: str | None = None) -> None:
        """Join the values of an earlier branch, ``other``, with the present ones.

        ``counts`` says for each whether a value stays lost if only that branch has left it so.
        """
        for key in other.keys() | self.values.keys():
            if other.get(key) is self.values.get(key):
                continue
            a, b = other.get(key) or self.initial.get(key), self.get(key)
            if a is None or b is None:
                self.values[key] = a or b or NOTHING
                continue
            own = lost(key)
            if label("unset", key) in (a.labels, b.labels):  # Only the other has a value.
                known = b if a.labels == label("unset", key) else a
                a, b = (known._replace(labels=a.labels), known._replace(labels=b.labels))
            in_a, in_b = bool(a.labels & own), bool(b.labels & own)
            value = either(a, b)
            if in_a != in_b:
                value = value._replace(when=when if in_b else None)
                value = value if counts[in_b] else value.without(own)
            self.values[key] = value

    def resume(self, keys: Iterable[Key], before: Values, is_outermost: bool) -> None:
        """Mark ``keys`` as a resumed launch would find them: as they were ``before`` the loop."""
        for key in keys:
            variable, now = self.variables[key], self.values.get(key, NOTHING)
            start = self._start(key, before)
            if variable.is_saved:
                self.values[key] = now.tagged(label("read", key[1]))._replace(obj=UNKNOWN)
            elif start is None and variable.is_name:
                self.values[key] = Value(label("unset", key), function=now.function)
            else:
                start = start or NOTHING
                self._note_start(key, start)
                labels = now.labels | label("carried" if is_outermost else "lost", key)
                obj = UNKNOWN if is_atom(start.obj) else start.obj
                place, function = start.place or now.place, now.function
                self.values[key] = Value(labels, obj, place, start.saved, function=function)

    def end_steps(self, keys: Iterable[Key], before: Values) -> None:
        """Mark ``keys`` as set by a loop that a later launch may skip."""
        for key in keys:
            if key in self.values and (key in before or not self.variables[key].is_saved):
                now = self.values[key]
                self.before_steps[key] = self._start(key, before)
                labels = faults(now.labels) | (now.labels & TIME) | VARIES | label("stepped", key)
                self.values[key] = Value(labels, UNKNOWN, now.place, now.saved)

    def varies(self, labels: Labels) -> bool:
        return any(each.kind != "read" or self._is_stored(each.of) for each in labels)

    def is_from_state(self, labels: Labels) -> bool:
        """Return whether a value depends on how far the saved objects have been trained."""
        is_read = any(each.kind == "read" and self._is_stored(each.of) for each in labels)
        return is_read or labels >= STATE

    def is_harmless(self, key: Key) -> bool:
        """Return whether the script does the same although a resume sets ``key`` back."""
        variable = self.variables[key]
        is_restored = any(map(self._is_stored, variable.sources))
        is_cache = variable.is_constant and variable.starts_as_none
        only_ends = variable.is_flag and self._uses(key) <= {READ, LEAVE}
        return variable.is_exempt or is_restored or is_cache or only_ends

    def lost_variables(self) -> Iterator[Variable]:
        for key, variable in self.variables.items():
            is_read = READ in self.uses.get(Label("carried", key), ())
            is_kept = is_read and variable.matters_unused and not variable.is_reset
            is_kept &= key not in self.warm_ups
            is_kept |= NEED in self.uses.get(Label("unset", key), ())
            if (is_kept or self._uses(key) - {READ}) and not self.is_harmless(key):
                yield variable

    def _uses(self, key: Key) -> set[str]:
        return {how for each in lost(key) for how in self.uses.get(each, ())} - {NEED}

    def _start(self, key: Key, before: Values) -> Value | None:
        """Return what ``key`` holds before a loop, or None if it may have no value."""
        start = before.get(key) or self.initial.get(key)
        is_unset = start is not None and start.labels == label("unset", key)
        return None if is_unset else start

    def _is_stored(self, name: Hashable) -> bool:
        return name in self.stored or ANY_NAME in self.stored

    def _note_start(self, key: Key, start: Value) -> None:
        if any(each.of == key for each in faults(start.labels)):
            return  # An earlier turn has set it.
        variable = self.variables[key]
        variable.is_exempt |= bool(start.labels & (STEP | BATCH | EPOCH))
        variable.sources.update(each.of for each in start.labels if each.kind == "read")
        variable.starts_as_none |= start.obj is None
        variable.was_saved |= bool(start.saved) and not variable.sources
