"""The shuffle buffer of the ``datasets`` library, with a state that leads back to its contents.

The buffer works in rounds: it fills up, is permuted, and gives out half of its samples. A sample's
chance to stay halves with each round, so all that are in it were read in the last few, some 12 for
1,000 samples. The state is the start of the oldest of those rounds, and a resume repeats them with
gaps in place of older samples. No sample is ever stored or copied.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from keepstep.torch.data import private

_DERIVING = ("shift_rngs", "shuffle_data_sources", "shard_data_sources", "reshard_data_sources")
_GAP = -1


class _Round(NamedTuple):
    """The start of one round."""

    source: Any
    rng: Any
    kept: int
    given: int


class _Rows(NamedTuple):
    """How to handle the samples in a buffer, which come one by one or in tables."""

    size: Callable[[Any], int]
    take: Callable[[list[Any], Any], list[Any]]
    """Given pieces and the numbers of rows in them, returns pieces with only those rows."""


def _take_tables(pieces: list[Any], rows: Any) -> list[Any]:
    table = sys.modules["pyarrow"].concat_tables([table for _, table in pieces])
    return [(pieces[-1][0], table.take(rows))]


_SAMPLES = _Rows(lambda piece: 1, lambda pieces, rows: [pieces[row] for row in rows.tolist()])
_TABLES = _Rows(lambda piece: len(piece[1]), _take_tables)


class _Shuffle(private.Stage):
    buffer_size: int
    generator: np.random.Generator

    def first_place(self) -> dict[str, Any]:
        return {"source": None, "rng": None, "kept": 0, "given": 0}

    def __iter__(self) -> Iterator[Any]:
        return self._shuffled(_SAMPLES)

    def tables(self) -> Iterator[Any]:
        return self._shuffled(_TABLES)

    def _shuffled(self, rows: _Rows) -> Iterator[Any]:
        place, rng, source = self.place, copy.deepcopy(self.generator), self.ex_iterable
        if place["source"] is not None:
            source.load_state_dict(place["source"])
            rng.bit_generator.state = place["rng"]
        incoming = iter(source) if rows is _SAMPLES else source.iter_arrow()
        read_in = np.full(place["kept"], _GAP)  # For each slot, the round that has filled it.
        pieces: list[Any] = []
        rounds: dict[int, _Round] = {}
        number, given, skip, is_full = 0, 0, place["given"], True
        while is_full:
            size, is_full = len(read_in), False
            rounds[number] = _Round(source.state_dict(), rng.bit_generator.state, size, given)
            for piece in incoming:
                pieces.append(piece)
                size += rows.size(piece)
                if is_full := size >= self.buffer_size:
                    break
            if not (size and pieces):
                return
            read_in = np.concatenate([read_in, np.full(size - len(read_in), number)])
            row_of, order = np.cumsum(read_in != _GAP) - 1, rng.permutation(size)
            going, staying = np.split(order, [size - self.buffer_size // 2 * is_full])
            done = min(len(going), max(0, skip - given))
            given += done
            if done < len(going):
                oldest = int(read_in.min())
                rounds = {key: each for key, each in rounds.items() if key >= oldest}
                start = rounds[oldest]
                for piece in rows.take(pieces, row_of[going[done:]]):
                    given += rows.size(piece)
                    place.update(
                        source=start.source,
                        rng=start.rng,
                        kept=start.kept,
                        given=given - start.given,
                    )
                    yield piece
            pieces = rows.take(pieces, row_of[staying[read_in[staying] != _GAP]])
            read_in, number = read_in[staying], number + 1


@cache
def resumable_shuffle() -> type:
    """Return a subclass of the library's stage. The stages that are derived from one keep it."""
    original = private.stream_class(private.SHUFFLE)

    def deriving(name: str) -> Callable[..., Any]:
        def method(stage: Any, *args: Any, **kwargs: Any) -> Any:
            made = getattr(original, name)(stage, *args, **kwargs)
            made.__class__ = type(stage)
            return made

        return method

    methods = {name: deriving(name) for name in _DERIVING if hasattr(original, name)}
    return type(private.SHUFFLE, (_Shuffle, original), methods)


@cache
def shuffles_alike() -> bool:
    """Return whether the installed version of the library shuffles in the order that this does."""

    def tables(**_: Any) -> Iterator[Any]:
        for first in range(0, 60, 3):
            yield first, sys.modules["pyarrow"].table({"x": [first, first + 1, first + 2]})

    def orders(kind: type) -> list[Any]:
        source = private.stream_class("ArrowExamplesIterable")
        one, other = (kind(source(tables, {}), 7, np.random.default_rng(0)) for _ in range(2))
        return [[row for _, row in one], [table.to_pylist() for _, table in other.iter_arrow()]]

    try:
        return orders(resumable_shuffle()) == orders(private.stream_class(private.SHUFFLE))
    except Exception:  # Whatever another version raises, its streams are read again instead.
        return False
