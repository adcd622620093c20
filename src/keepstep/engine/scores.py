"""Noticing a ``Best`` rule whose metric never comes, as after a slip in its name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from keepstep._log import warn


class Scores:
    def __init__(self, wanted: Sequence[str]) -> None:
        self.wanted = set(wanted)
        self.seen: set[str] = set()
        self._warned: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        self.seen.update(names)

    def warn_of_missing(self, but: str) -> None:
        """Once for each rule. ``but`` says what there was instead."""
        for name in sorted(self.wanted - self.seen - self._warned):
            self._warned.add(name)
            warn(f"keep has Best({name!r}), but {but}")
