"""Why two unbroken launches differ, and what to change."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from keepstep.drill.causes import is_plain, set_up, wholes
from keepstep.drill.compare import Difference, Reference
from keepstep.drill.symptoms import title
from keepstep.drill.verdict import Cause
from keepstep.engine.drilled.log import TEXT, Name

_SEEDS = {"python": "random.seed(0)", "numpy": "numpy.random.seed(0)"}
_KERNELS = Cause(
    "kernels",
    None,
    "The same batches and random numbers gave other results. Either a kernel is not "
    "deterministic, or the step reads something that varies, such as the time.",
    "For the drill, call torch.use_deterministic_algorithms(True), set "
    "torch.backends.cudnn.benchmark = False, and on CUDA set CUBLAS_WORKSPACE_CONFIG=:4096:8.",
)
_LOADER = Cause(
    "loader",
    None,
    "The loader gives other batches although the generators agree: its dataset reads files in "
    "the system's order or makes an unseeded generator, or it has in_order=False.",
    "Sort what is listed, and seed what is drawn.",
)
_INPUT = Cause(
    "input",
    None,
    "The script reads something that varies: the time, a file, an unseeded generator.",
    "Seed or remove it, at least for the drill.",
)


def unseeded(reference: Reference, opening: Difference) -> list[Cause]:
    """The generators that differ at the first boundary, and that are surely drawn from."""
    drawn = {(name.kind, name.owner) for name in reference.moving}
    drawn.add(("rng", "torch"))  # Any model is made from it.
    return _seeds([name for name in _generators(opening) if (name.kind, name.owner) in drawn])


def other_causes(reference: Reference, opening: Difference, first: Difference) -> list[Cause]:
    """``opening`` is the first boundary, and ``first`` the one at which training differs."""
    tables = _tables(opening)
    made = [set_up(tables, "at each launch")] if tables else []
    if first.batch or first.place.kind == "start":
        # These may have been drawn from in the set-up, or else only by an import.
        unused = [name.owner for name, use in reference.first.items() if use == "unused"]
        seeds = _seeds([name for name in _generators(opening) if name.owner not in unused])
        return [*made, *seeds] or [_LOADER if first.batch else _INPUT]
    in_tensors = not first.strayed and not any(n.kind in ("rng", "vars") for n in first.saved)
    return [_KERNELS if in_tensors else _INPUT, *made]


def string_hashing(opening: Difference, regardless: Collection[Name]) -> Cause:
    """``regardless`` is what differs even with one hash seed, such as a list of times."""
    made = [name for name in _tables(opening) if name not in regardless]
    return Cause(
        "set order",
        made[0].owner if made else None,
        f"The order of a set, or hash() of a string, goes into "
        f"{wholes(made) if made else 'the training'}. Both differ from process to process, so a "
        "resumed model would meet, say, a vocabulary with other numbers. With PYTHONHASHSEED "
        "fixed, two launches agreed.",
        "Build it from sorted(the_set), and use zlib.crc32 or hashlib in place of hash().",
    )


def _generators(opening: Difference) -> list[Name]:
    """One in state is among the script's variables too, and is named once."""
    saved = [name for name in opening.saved if name.kind in ("rng", "generator")]
    kinds = ["generator"] + ["saved generator"] * all(name.kind == "rng" for name in saved)
    return saved + [name for name in opening.outside if name.kind in kinds]


def _seeds(generators: Sequence[Name]) -> list[Cause]:
    by_fix: dict[str, Cause] = {}
    for name in generators:
        if name.kind == "rng":
            call = _SEEDS.get(name.owner, "torch.manual_seed(0)")
            fix = f"Call {call} at the top of the script, before the data and models are made."
        else:
            fix = f"Give {title(name)} a seed where it is made."
        cause = Cause("seed", name.owner, f"{title(name)} is not seeded.", fix)
        by_fix.setdefault(fix, cause)
    return list(by_fix.values())


def _tables(opening: Difference) -> list[Name]:
    """No number or string: that is as likely to be the time at which the script began."""
    values = {name: opening.outside[name][0] or "" for name in opening.outside if is_plain(name)}
    tables = [name for name, value in values.items() if value[0] == "#" and value[:2] != TEXT]
    return sorted(tables, key=lambda name: len(name.owner))
