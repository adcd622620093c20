"""``keepstep diff``: compares two checkpoints of any known format."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from keepstep.cli import common, progress
from keepstep.cli.common import JsonOption
from keepstep.cli.opening import AnyCheckpoint, TrustedOption, read_any
from keepstep.errors import CorruptCheckpointError, KeepstepError
from keepstep.format.config import Changes
from keepstep.format.manifest import json_metrics
from keepstep.format.source import Source
from keepstep.interop.diff import CheckpointDiff, Pair, diff_checkpoints, relative
from keepstep.interop.foreign.checkpoint import progress_of
from keepstep.interop.mismatch import listed, summarise
from keepstep.rundir.catalog import RELISTINGS
from keepstep.rundir.reader import CheckpointReader

_MAX_VALUES = 6
_GENERATORS = "random generators"


def diff(
    a: AnyCheckpoint,
    b: AnyCheckpoint,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every difference.")] = False,
    trusted: TrustedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare two checkpoints: their structure, their config, and how far their values differ."""
    with progress.shown("comparing"):
        sources, found = _compared(a, b, trusted)
    configs = [source.manifest.summary.config for source in sources]
    changes, position = Changes(*configs).lines, _position(*sources)
    is_alike = not (changes or position or found.only_a or found.only_b)
    differing = [pair.a for pair in found.pairs if not pair.is_same]
    is_same = is_alike and not differing
    if as_json:
        common.say_json(
            {
                "a": sources[0].where,
                "b": sources[1].where,
                "identical": is_same,
                "position": position,
                "config": changes,
                "only_in_a": found.only_a,
                "only_in_b": found.only_b,
                "objects": {pair.a: _as_json(pair) for pair in found.pairs},
            }
        )
        return
    common.say_table([("A", sources[0].where), ("B", sources[1].where)])
    structure = [difference for pair in found.pairs for difference in pair.structure]
    sides = (("A", found.only_a), ("B", found.only_b))
    _say_lines(
        *(f"{name} is {x} in A and {y} in B" for name, (x, y) in position.items()),
        *changes,
        *(f"only in {side}: {listed(names, 20)}" for side, names in sides if names),
        *(map(str, structure) if tensors else summarise(structure, *configs)),
    )
    _say_values(found.pairs, tensors)
    if is_alike and differing == [_GENERATORS]:  # As when a script does not seed them all.
        _say_lines(f"different only in the {_GENERATORS}; all objects are equal")
    else:
        _say_lines("identical" if is_same else "different")


def _compared(a: str, b: str, trusted: bool) -> tuple[list[Source], CheckpointDiff]:
    for _ in range(RELISTINGS):
        # Each is verified separately first, so that damage is blamed on the right one.
        sources = [read_any(path, trusted, _verified) for path in (a, b)]
        try:
            return sources, diff_checkpoints(*sources)
        except CorruptCheckpointError:
            readers = [source for source in sources if isinstance(source, CheckpointReader)]
            if all(reader.is_current() for reader in readers):
                raise
    raise KeepstepError(f"{a} or {b} is replaced faster than it can be read")


def _verified(source: Source) -> Source:
    source.verify()
    return source


def _position(a: Source, b: Source) -> dict[str, tuple[int, int]]:
    """Return the epoch and the step of both checkpoints, where those are known and differ."""
    ours, theirs = progress_of(a), progress_of(b)
    both = {"epoch": (ours.epoch, theirs.epoch), "step": (ours.step, theirs.step)}
    return {k: (x, y) for k, (x, y) in both.items() if x is not None and y is not None and x != y}


def _as_json(pair: Pair) -> dict[str, Any]:
    def distance(largest: float, share: float) -> dict[str, Any]:
        return json_metrics({"max_difference": largest, "relative_difference": share})

    largest = pair.tensors[pair.worst].largest if pair.worst is not None else 0.0
    return {
        "name_in_b": pair.b,
        "identical": pair.is_same,
        "structure": list(map(str, pair.structure)),
        "compared": pair.compared,
        **distance(largest, pair.relative),
        "tensors": {
            name: distance(each.largest, relative(each.squared, each.squared_norm))
            for name, each in pair.tensors.items()
        },
        "values": pair.values,
    }


def _say_values(pairs: list[Pair], in_full: bool) -> None:
    rows: list[tuple[object, ...]] = []
    for pair in (pair for pair in pairs if pair.compared):
        name = pair.a if pair.a == pair.b else f"{pair.a} = {pair.b}"
        counts, worst = f"{len(pair.tensors)} of {pair.compared}", pair.worst
        if worst is None:
            rows.append((name, counts, "", "", ""))
            continue
        rows.append(
            (name, counts, f"{pair.tensors[worst].largest:.3g}", f"{pair.relative:.3g}", worst)
        )
        for key, each in pair.tensors.items() if in_full else ():
            share = relative(each.squared, each.squared_norm)
            rows.append(("", "", f"{each.largest:.3g}", f"{share:.3g}", key))
    if rows:
        common.say()
        heading = ("object", "tensors that differ", "largest", "relative", "where")
        common.say_table([heading, *rows], right=(1, 2, 3))
    lines = []
    for pair in pairs:
        values = [
            f"{pair.a}: {key} is {x} in A and {y} in B" for key, (x, y) in pair.values.items()
        ]
        if not in_full and pair.a == _GENERATORS and values:
            values = [f"{pair.a} differ: {listed({k.partition('.')[0]: 0 for k in pair.values})}"]
        if not in_full and len(values) > _MAX_VALUES:
            values[_MAX_VALUES:] = [f"{pair.a}: and {len(values) - _MAX_VALUES} more values"]
        lines += values
    _say_lines(*lines)


def _say_lines(*lines: str) -> None:
    if lines:
        common.say("\n".join(["", *lines]))
