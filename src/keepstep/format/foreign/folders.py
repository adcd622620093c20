"""The sets of files in a folder that each make one checkpoint."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

from keepstep.errors import CorruptCheckpointError, NoCheckpointError
from keepstep.format.foreign.names import SHARD, SUFFIXES, Name, parse_name
from keepstep.format.foreign.recognise import recognise
from keepstep.format.foreign.safetensors_files import is_part_of_a_checkpoint
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import MANIFEST
from keepstep.format.sealed import is_sealed

TRAINER_STATE = "trainer_state"

_OWN_FOLDER = re.compile(r"step-[0-9]{9,19}(\.[0-9]+)?")
_NUMBERED_FOLDER = re.compile(
    r"(checkpoint|ckpt|epoch|(global_)?step|iter)[-_=]?\d+", re.IGNORECASE
)
_NEVER = re.compile(r"^\.|^training_args\.bin$|(\.(tmp|temp|part|partial|crdownload|bak)|~)$")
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
"""What Transformers calls its files. Of each list, the first that is there is taken."""


@dataclass(frozen=True)
class FileSet:
    where: str
    files: dict[str, str]
    """For each series, the path of its file."""
    name: Name
    lacks: tuple[str, ...] = ()
    """The series that older sets usually have, and this one has not."""


def is_own(folder: str) -> bool:
    """Whether a folder is keepstep's: a run, a checkpoint, or what is left of one."""
    names = os.listdir(folder)
    if any(map(_OWN_FOLDER.fullmatch, names)):
        return True
    documents = (os.path.join(folder, name) for name in (MANIFEST, "pending.json"))
    for document in filter(os.path.isfile, documents):
        with suppress(FileNotFoundError), open(document, "rb") as file:
            if is_sealed(file.read(64)):
                return True
    paths = (os.path.join(folder, name) for name in names if name.endswith(SUFFIX))
    return any(map(is_part_of_a_checkpoint, filter(os.path.isfile, paths)))


def one_file(path: str) -> FileSet:
    name = parse_name(os.path.basename(path))
    if name.is_latest and os.path.islink(path):
        name = parse_name(os.path.basename(os.path.realpath(path)))
    return FileSet(path, {name.series: path}, name)


def sets_in(folder: str) -> list[FileSet]:
    """Newest first. One that is called the latest comes before those with a number."""
    names = sorted(name for name in os.listdir(folder) if not _NEVER.search(name))
    numbered = [
        _whole_folder(path)
        for name in filter(_NUMBERED_FOLDER.fullmatch, names)
        if os.path.isdir(path := os.path.join(folder, name)) and not is_own(path)
    ]
    if not numbered and not _pretrained(folder):
        groups: dict[tuple[bool, tuple[int, ...]], list[FileSet]] = defaultdict(list)
        for single in map(one_file, _checkpoint_files(folder)):
            if single.name.order:
                groups[single.name.is_latest, single.name.order].append(single)
        numbered = [_joined(folder, group) for group in groups.values()]
    numbered.sort(key=lambda each: (each.name.is_latest, each.name.order), reverse=True)
    found = [_beside(each, numbered[at + 1 :], numbered) for at, each in enumerate(numbered)]
    return found or [each for each in [_whole_folder(folder)] if each.files]


def _beside(found: FileSet, older: list[FileSet], everything: list[FileSet]) -> FileSet:
    """A set, with what the others tell about it."""
    series = found.files.keys()
    akin = [each.files for each in older if each.files.keys() >= series]
    # What is saved only now and then, as a best model is, does not make a set whole.
    counts = Counter(other for files in akin for other in files if "best" not in other.lower())
    lacks = sorted(x for x, count in counts.items() if x not in series and 2 * count >= len(akin))
    name = found.name
    if name.doubtful is not None and sum(each.files.keys() == series for each in everything) > 1:
        name = replace(name, number=name.doubtful)
    return replace(found, name=name, lacks=tuple(lacks))


def _joined(folder: str, group: list[FileSet]) -> FileSet:
    if len(group) == 1:
        return group[0]
    files = {series: path for single in group for series, path in single.files.items()}
    where = os.path.join(folder, f"{{{','.join(map(os.path.basename, files.values()))}}}")
    return FileSet(where, files, group[0].name)


def _whole_folder(folder: str) -> FileSet:
    base = os.path.basename(folder)
    name = parse_name(base) if _NUMBERED_FOLDER.fullmatch(base) else Name("model")
    if files := _pretrained(folder):
        # The Trainer numbers its folders by step.
        step = name.step if name.number is None else name.number
        return FileSet(folder, files, Name("model", name.order, name.epoch, step))
    for path in _checkpoint_files(folder):
        shard = SHARD.fullmatch(os.path.basename(path))
        series = shard[1] if shard else SUFFIXES.sub("", os.path.basename(path))
        if series not in files or path.endswith(".index.json"):
            files[series] = path
    return FileSet(folder, files, name)


def _pretrained(folder: str) -> dict[str, str]:
    present = set(os.listdir(folder))
    files = {
        series: os.path.join(folder, found[0])
        for series, names in _PRETRAINED.items()
        if (found := [name for name in names if name in present])
    }
    return files if "model" in files or "adapter" in files else {}


def _checkpoint_files(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not _NEVER.search(name))
    paths = filter(os.path.isfile, (os.path.join(folder, name) for name in names))
    return list(filter(_is_checkpoint, paths))


def _is_checkpoint(path: str) -> bool:
    """A file that is named as one counts whatever it holds, so that its damage is reported."""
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
