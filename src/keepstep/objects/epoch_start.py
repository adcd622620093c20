"""Keeping the small attributes as they were at an epoch's start, for code that runs again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keepstep.objects.attributes import Attributes, Saved
from keepstep.objects.plain import PlainObject


class EpochStart:
    """Lets the code before a batch loop see, on a resume, the attributes that it saw at first.

    Only what training changes is kept, so that a new setting takes effect in that code too.
    """

    def __init__(self, watched: Mapping[str, Attributes], plain: Mapping[str, PlainObject]) -> None:
        self._watched, self._plain = watched, plain
        self._marked: dict[str, Any] = {}
        self._known: dict[str, set[tuple[str, str]]] = {}
        """The attributes that had changed before the epoch began."""
        self._first: dict[str, Saved] | None = None
        """The small containers and arrays that had not changed when the first epoch began."""
        self._settings: dict[str, dict[str, Any]] = {}

    def mark(self) -> dict[str, Any]:
        """Return what ``rewind`` needs. Each ``complete`` in this epoch adds to the result."""
        found = {name: each.small_values(changed=True) for name, each in self._watched.items()}
        self._follow({name: saved for name, saved in found.items() if saved})
        return self._marked

    def rewind(self, marked: dict[str, Any]) -> None:
        for name, saved in marked.items():
            if name in self._watched:
                self._watched[name].put_back(saved)
            elif name in self._plain:
                self._plain[name].set_settings(saved)
        self._follow(marked)

    def complete(self) -> None:
        """Add what has changed for the first time in this epoch. Call it after an export."""
        for name, known in self._known.items():
            watched, copies = self._watched[name], (self._first or {})[name]
            for path, attribute in sorted(watched.changes() - known):
                first = copies.get(path, {}) | watched.first_value(path, attribute)
                if attribute in first:
                    values = self._marked.setdefault(name, {}).setdefault(path, {})
                    values[attribute] = first[attribute]
        for name, before in self._settings.items():
            for path, now in self._plain[name].settings().items():
                if before.get(path, now) is not now:
                    self._marked.setdefault(name, {})[path] = before[path]

    def _follow(self, marked: dict[str, Any]) -> None:
        self._marked = marked
        if self._first is None:
            self._first = {n: x.small_values(changed=False) for n, x in self._watched.items()}
        self._known = {name: each.changes() for name, each in self._watched.items()}
        self._settings = {name: each.settings() for name, each in self._plain.items()}
