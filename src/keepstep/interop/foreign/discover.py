"""Groups the files in a folder into sets that each make one checkpoint, and orders the sets.

A *series* is a file name without its numbers, such as ``netG``. A set has one file of each series.
"""

from __future__ import annotations

import glob
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

from keepstep.errors import CorruptCheckpointError, NoCheckpointError, UnsupportedCheckpointError
from keepstep.format.checksums import is_sealed
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import MANIFEST
from keepstep.interop.foreign.detect import recognise
from keepstep.interop.foreign.filenames import SHARD, SUFFIXES, Name, parse_name, subject, without
from keepstep.interop.foreign.safetensors import is_part_of_a_checkpoint
from keepstep.rundir.commit import PENDING

TRAINER_STATE = "trainer_state"
SCALES = ("", "steps", "latest", "final", "unnumbered")
"""How names mark the newest set, most reliable first. ``""`` is by epoch or a bare number."""

_OWN_FOLDER = re.compile(r"step-[0-9]{9,19}(\.[0-9]+)?")
_NUMBERED_FOLDER = re.compile(
    r"(checkpoint|ckpt|epoch|(global_)?step|iter)[-_=]?\d+", re.IGNORECASE
)
_VERSION_FOLDER = re.compile(r"version_(\d+)")
_NEVER = re.compile(r"^\.|^training_args\.bin$|(\.(tmp|temp|part|partial|crdownload|bak)|~)$")
_BEST = re.compile("best", re.IGNORECASE)
_PART = re.compile("opt|sched|ema", re.IGNORECASE)
_FINAL = re.compile("final", re.IGNORECASE)
_PRETRAINED = {
    "model": [
        f"{stem}{suffix}{index}"
        for stem, suffix in (
            ("model", SUFFIX),
            ("pytorch_model", ".bin"),
            ("diffusion_pytorch_model", SUFFIX),
            ("diffusion_pytorch_model", ".bin"),
        )
        for index in ("", ".index.json")
    ],
    "adapter": [f"adapter_model{SUFFIX}", "adapter_model.bin"],
    "optimizer": ["optimizer.pt", "optimizer.bin"],
    "scheduler": ["scheduler.pt", "scheduler.bin"],
    "scaler": ["scaler.pt"],
    "rng_state": ["rng_state.pth"],
    TRAINER_STATE: ["trainer_state.json"],
    "config": ["config.json"],
}
"""The file names that Transformers uses. From each list, the first that exists is taken."""
_OF_ACCELERATE = re.compile(
    r"(?:pytorch_)?(model(?:_\d+)?)\.(?:safetensors|bin)|((?:optimizer|scheduler)(?:_\d+)?)\.bin"
    r"|(scaler)\.pt|(custom_checkpoint_\d+)\.pkl"
)
_RANDOM_STATES = re.compile(r"random_states_\d+\.pkl")
_ENGINE_SHARDS = re.compile(r"pytorch_model(_fsdp)?(_\d+)?")


@dataclass(frozen=True)
class FileSet:
    """The files that together make one checkpoint, such as a generator's and a discriminator's."""

    where: str
    files: dict[str, str]
    """For each series, the path of its file."""
    name: Name
    lacks: tuple[str, ...] = ()
    """The series that older sets usually have, and this one has not."""
    scale: str = ""
    """One of ``SCALES``. Names tell which of two sets is newer only if both have the same scale."""


def is_own(folder: str) -> bool:
    """Whether a folder is keepstep's: a run, a checkpoint, or what is left of one."""
    names = os.listdir(folder)
    if any(map(_OWN_FOLDER.fullmatch, names)):
        return True
    documents = (os.path.join(folder, name) for name in (MANIFEST, PENDING))
    for document in filter(os.path.isfile, documents):
        with suppress(FileNotFoundError), open(document, "rb") as file:
            if is_sealed(file.read(64)):
                return True
    paths = (os.path.join(folder, name) for name in names if name.endswith(SUFFIX))
    return any(map(is_part_of_a_checkpoint, filter(os.path.isfile, paths)))


def checkpoint_folder(path: str) -> str:
    """Return the folder in which Lightning saves, if ``path`` is a folder above that; or ``path``.

    Of several versions, that is the last one that has checkpoints.
    """
    if not os.path.isdir(path) or is_own(path):
        return path
    versions = filter(None, map(_VERSION_FOLDER.fullmatch, os.listdir(path)))
    newest_first = [found[0] for found in sorted(versions, key=lambda found: -int(found[1]))]
    for name in ("checkpoints", *newest_first, "lightning_logs"):
        if os.path.isdir(inner := os.path.join(path, name)):
            inner = inner if name == "checkpoints" else checkpoint_folder(inner)
            if is_own(inner) or sets_in(inner):
                return path if sets_in(path) else inner
    return path


def one_file(path: str) -> FileSet:
    def has_prefix(prefix: str) -> bool:
        start = glob.escape(os.path.join(os.path.dirname(path), prefix))
        return bool(glob.glob(f"{start}-*_*.ckpt") or glob.glob(f"{start}-graph.meta"))

    name = parse_name(os.path.basename(path), has_prefix)
    if name.is_latest and os.path.islink(path):
        name = parse_name(os.path.basename(os.path.realpath(path)))
    return FileSet(path, {name.series: path}, name)


def sets_in(folder: str) -> list[FileSet]:
    """Return the sets in ``folder``, newest first. Those with no number precede the others."""
    numbered = [
        _whole_folder(path)
        for name in filter(_NUMBERED_FOLDER.fullmatch, _names_in(folder))
        if os.path.isdir(path := os.path.join(folder, name)) and not is_own(path)
    ]
    if not numbered and not _pretrained(folder):
        numbered = _sets_of_files(folder)
    numbered.sort(key=lambda each: (each.name.is_latest, each.name.order), reverse=True)
    found = [_beside(each, numbered[at + 1 :], numbered) for at, each in enumerate(numbered)]
    return found or [each for each in [_whole_folder(folder)] if each.files]


def _sets_of_files(folder: str) -> list[FileSet]:
    singles = [one_file(path) for path in _checkpoint_files(folder)]
    orders = _orders_of_a_series([each.name for each in singles if each.name.order])
    series = {each.name.series for each in singles if each.name.order in orders}
    groups: dict[tuple[str, tuple[int, ...]], list[FileSet]] = defaultdict(list)
    for single in singles:
        name, bare = single.name, without(_FINAL, single.name.series)
        if name.is_latest or name.order in orders:
            groups["latest" if name.is_latest else "", name.order].append(single)
        # Many scripts number a copy now and then, and keep the newest under a name with no number.
        elif orders and not name.order and (bare != name.series or bare in series):
            renamed = FileSet(single.where, {bare: single.where}, Name(bare, is_latest=True))
            groups["unnumbered" if bare == name.series else "final", ()].append(renamed)
    return [_joined(folder, group, scale) for (scale, _), group in groups.items()]


def _orders_of_a_series(names: list[Name]) -> set[tuple[int, ...]]:
    """Return the numbers that count checkpoints. A pretrained resnet50.pth is not the fiftieth."""
    times = Counter(name.series for name in names)
    repeated = [name for name in names if times[name.series] > 1 and not name.is_latest]
    sure = [*filter(_counts, names), *(name for name in repeated if name.doubtful is not None)]
    return {name.order for name in sure or repeated}


def _counts(name: Name) -> bool:
    return (name.epoch, name.step, name.number) != (None, None, None)


def _without_best(files: dict[str, str]) -> dict[str, str]:
    """Drop a best model from a set: it is a copy of some checkpoint, and not part of this one."""
    others = [series for series in files if not _BEST.search(series)]
    has_whole = any(not (subject(series) or _PART.search(series)) for series in others)
    return {
        series: path
        for series, path in files.items()
        if series in others or not (has_whole or without(_BEST, series) in others)
    }


def _beside(found: FileSet, older: list[FileSet], everything: list[FileSet]) -> FileSet:
    """Add what other sets show about ``found``: the files it lacks, and if its number counts."""
    series = found.files.keys()
    akin = [each.files for each in older if each.files.keys() >= series]
    # A file that is saved only now and then, such as a best model, is not required.
    counts = Counter(other for files in akin for other in files if not _BEST.search(other))
    lacks = sorted(x for x, count in counts.items() if x not in series and 2 * count >= len(akin))
    name = found.name
    alike = [each.name for each in everything if each.files.keys() == series]
    if name.doubtful is not None and len(alike) > 1 and not all(n.may_be_size for n in alike):
        name = replace(name, number=name.doubtful)
    return replace(found, name=name, lacks=tuple(lacks))


def _joined(folder: str, group: list[FileSet], scale: str) -> FileSet:
    files = _without_best({s: path for single in group for s, path in single.files.items()})
    name = next(filter(_counts, (single.name for single in group)), group[0].name)
    if name.epoch is None and name.step is not None:
        scale = "steps"
    names = ",".join(map(os.path.basename, files.values()))
    where = os.path.join(folder, names if len(files) == 1 else f"{{{names}}}")
    return FileSet(where, files, name, scale=scale)


def _whole_folder(folder: str) -> FileSet:
    base = os.path.basename(folder)
    name = parse_name(base) if _NUMBERED_FOLDER.fullmatch(base) else Name("model")
    if files := _pretrained(folder):
        # The Trainer numbers its folders by step. Accelerate's own names count the saves.
        counts_saves = base.startswith("checkpoint_") and is_of_accelerate(folder)
        step = name.step if name.number is None or counts_saves else name.number
        return FileSet(folder, files, Name("model", name.order, name.epoch, step))
    for path in _checkpoint_files(folder):
        shard = SHARD.fullmatch(os.path.basename(path))
        series = shard[1] if shard else SUFFIXES.sub("", os.path.basename(path))
        if series not in files or path.endswith(".index.json"):
            files[series] = path
    return FileSet(folder, _without_best(files), name)


def is_of_accelerate(folder: str) -> bool:
    """Return whether ``Accelerator.save_state`` has written a folder."""
    return os.path.isdir(folder) and any(map(_RANDOM_STATES.fullmatch, os.listdir(folder)))


def _saved_state(folder: str) -> dict[str, str]:
    """Return the files of ``save_state``. Its hooks may put each model in a folder of its own."""
    files, names = {}, _names_in(folder)
    for name in names:
        path = os.path.join(folder, name)
        if found := _OF_ACCELERATE.fullmatch(name):
            files[next(filter(None, found.groups()))] = path
        elif os.path.isdir(path) and _ENGINE_SHARDS.fullmatch(name):
            raise UnsupportedCheckpointError(
                f"{path} holds the shards of DeepSpeed or FSDP, which keepstep does not read. "
                "Call accelerator.load_state above the with block for the first launch"
            )
        elif os.path.isdir(path) and "model" in (inner := _pretrained(path)):
            files[name] = inner["model"]
    # Each rank has random states of its own, and one rank's must not be given to all.
    if len(states := list(filter(_RANDOM_STATES.fullmatch, names))) == 1:
        files["random_states"] = os.path.join(folder, states[0])
    return files


def _pretrained(folder: str) -> dict[str, str]:
    if is_of_accelerate(folder):
        return _saved_state(folder)
    present = set(os.listdir(folder))
    files = {
        series: os.path.join(folder, found[0])
        for series, names in _PRETRAINED.items()
        if (found := [name for name in names if name in present])
    }
    return files if "model" in files or "adapter" in files else {}


def _names_in(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not _NEVER.search(name))


def _checkpoint_files(folder: str) -> list[str]:
    paths = filter(os.path.isfile, (os.path.join(folder, name) for name in _names_in(folder)))
    return list(filter(_is_checkpoint, paths))


def _is_checkpoint(path: str) -> bool:
    """Return whether a file is a checkpoint. Its suffix is enough, so that damage gets reported."""
    found = SUFFIXES.search(path)
    if found and found[0].lower() not in (".bin", ".tar"):  # Data sets have these, too.
        return True
    try:
        recognise(path)
    except NoCheckpointError:
        return False
    except (CorruptCheckpointError, OSError):
        return found is not None
    return True
