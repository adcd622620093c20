"""How the tensors of a checkpoint differ from those of an object, by cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from keepstep.errors import MismatchError

Form = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""

_MAX_CAUSES = 12


@dataclass(frozen=True)
class Difference:
    owner: str
    cause: str
    """Differences with one owner and one cause are reported together."""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.owner}: {self.cause}" + (f" ({self.detail})" if self.detail else "")


def compare(
    owner: str, saved: Mapping[str, Form | None], live: Mapping[str, Form | None]
) -> list[Difference]:
    """Compare two sets of entries. An entry whose form is None fits any other."""
    found = [Difference(owner, "only in the checkpoint", key) for key in saved if key not in live]
    for key, here in live.items():
        if key not in saved:
            found.append(Difference(owner, "missing from the checkpoint", key))
        elif (there := saved[key]) is None or here is None or there == here:
            continue
        elif there[1] != here[1]:
            detail = f"{key}: {list(there[1])} in the checkpoint, {list(here[1])} here"
            found.append(Difference(owner, _shape_cause(there[1], here[1]), detail))
        else:
            found.append(Difference(owner, f"{there[0]} in the checkpoint, {here[0]} here", key))
    return found


def mismatch(where: str, found: Sequence[Difference], hints: Iterable[str] = ()) -> MismatchError:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for difference in found:
        groups[difference.owner, difference.cause].append(difference.detail)
    lines = [_summarise(*group, details) for group, details in groups.items()]
    if len(lines) > _MAX_CAUSES:
        lines[_MAX_CAUSES:] = [f"and {len(lines) - _MAX_CAUSES} more causes, in .differences"]
    lines += list(hints)[:_MAX_CAUSES]
    message = f"{where} does not fit; nothing was loaded." + "".join(f"\n  {x}" for x in lines)
    return MismatchError(message, list(map(str, found)))


def _summarise(owner: str, cause: str, details: list[str]) -> str:
    if not details[0]:
        return f"{owner}: {cause}"
    if len(details) == 1:
        return f"{owner}: 1 entry is {cause} ({details[0]})"
    return f"{owner}: {len(details)} entries are {cause} (first {details[0]})"


def _shape_cause(saved: tuple[int, ...], live: tuple[int, ...]) -> str:
    if len(saved) == len(live) and all(saved) and all(live):
        ratios = {a / b for a, b in zip(saved, live, strict=True) if a != b}
        if len(ratios) == 1:
            ratio = ratios.pop()
            factor, word = (ratio, "wider") if ratio > 1 else (1 / ratio, "narrower")
            if (2 * factor).is_integer():
                return f"{factor:g}x {word} in the checkpoint"
    return "of another shape"
