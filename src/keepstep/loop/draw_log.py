"""Drawing from an iterator in a way that can be repeated without the training in between.

A sampler or a stream may use a random number generator that training also uses. Before each draw
that does, the log keeps a note of that generator's state, and a replay sets the state again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from keepstep.objects.rng import RngSet, RngStates

END = object()

NOTES_KEPT = 512
"""This many of the first notes of a pass are kept, and as many of the latest."""
_FINGERPRINTS_KEPT = 32
_MEMBERS = 4
_DEPTH = 2
SAMPLES = 128


class DrawLog:
    """Draws items from an iterator, and logs what is needed to draw the same ones again."""

    def __init__(self, generators: RngSet, saved: dict[str, Any] | None = None) -> None:
        self.draws = 0
        self.logs_draws = True
        """Whether draws are logged. Turn it off if the source is done with shared generators."""
        self._generators = generators
        self._notes: dict[int, RngStates] = dict(saved["notes"]) if saved else {}
        self._latest = deque(sorted(self._notes)[NOTES_KEPT:])
        self._left: RngStates = {}
        """The state in which this source last left each generator."""
        self._fingerprints: deque[int] = deque(maxlen=_FINGERPRINTS_KEPT)
        self._recorded: int = saved["draws"] if saved else 0
        self._recorded_fingerprints: list[int] = saved["prints"] if saved else []
        self.differs = False
        """Whether the replay ended on other items than were recorded."""

    def draw(self, source: Iterator[Any]) -> Any:
        """Return the next item, or ``END``."""
        if self.draws < self._recorded:
            self._generators.set(self._notes.get(self.draws, {}))
            item = next(source, END)
        elif self.logs_draws or not self.draws:
            item = self._record(source)
        else:
            item = next(source, END)
        self._fingerprints.append(0 if item is END else self._fingerprint(item))
        self.draws += 1
        if self.draws == self._recorded or (item is END and self.draws < self._recorded):
            self.differs = self._has_other_items()
        return item

    def stop_replaying(self) -> None:
        self._recorded = min(self._recorded, self.draws)

    def outgrows(self, length: int | None) -> bool:
        """Return whether a pass of ``length`` draws needs more notes than are kept."""
        expected = (len(self._notes) - 1) * max(1.0, (length or 0) / max(1, self.draws))
        return len(self._notes) > 2 and expected >= 2 * NOTES_KEPT - 1

    def export(self) -> dict[str, Any]:
        return {"draws": self.draws, "notes": self._notes, "prints": list(self._fingerprints)}

    def _fingerprint(self, item: Any) -> int:
        return fingerprint(item)

    def _has_other_items(self) -> bool:
        # A replay that joins a pass under way has seen fewer items.
        return list(self._fingerprints) != self._recorded_fingerprints[-len(self._fingerprints) :]

    def _record(self, source: Iterator[Any]) -> Any:
        before = self._generators.get()
        item = next(source, END)
        after = self._generators.get()
        if after == before:
            return item
        used = [name for name in before if after[name] != before[name]]
        # A generator that nothing else has used since the last draw needs no note.
        if note := {name: before[name] for name in used if before[name] != self._left.get(name)}:
            if len(self._notes) >= NOTES_KEPT:
                self._latest.append(self.draws)
            self._notes[self.draws] = note
            if len(self._latest) > NOTES_KEPT:
                del self._notes[self._latest.popleft()]
        self._left.update((name, after[name]) for name in used)
        return item


def fingerprint(batch: Any, of_other: Callable[[Any], bytes] = lambda value: b"") -> int:
    """Return a cheap hash of a bounded part of ``batch``. ``of_other`` samples a tensor."""
    return xxhash.xxh32_intdigest(b"".join(_parts(batch, _DEPTH, of_other)))


def _parts(value: Any, depth: int, of_other: Callable[[Any], bytes]) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            yield sample_of(value.flat)
    elif isinstance(value, str | bytes):
        yield ascii(value[:SAMPLES]).encode()
    elif isinstance(value, int | float | np.number):
        yield str(hash(value) if value == value else 0).encode()
    elif isinstance(value, list | tuple | range):
        if set(map(type, value[:SAMPLES])) == {int}:
            yield str(hash(tuple(value[:SAMPLES]))).encode()
        elif depth:
            for member in value[:_MEMBERS]:
                yield from _parts(member, depth - 1, of_other)
    elif isinstance(value, Mapping) and depth:
        for member in islice(value.values(), _MEMBERS):
            yield from _parts(member, depth - 1, of_other)
    else:
        yield of_other(value)


def sample_of(flat: Any) -> bytes:
    """Return the bytes of roughly ``SAMPLES`` evenly spaced elements of a flat array."""
    return bytes(flat[:: (len(flat) // SAMPLES) | 1].tobytes())
