"""What the name of a checkpoint file tells: its series, and its place in that."""

from __future__ import annotations

import re
from dataclasses import dataclass

from keepstep.format.entries import gist

SUFFIXES = re.compile(r"(\.(pth?|ckpt|tar|bin|safetensors)|\.index\.json)+$", re.IGNORECASE)
SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")

_SCORE = re.compile(r"\d+\.\d+(e-?\d+)?")
_VERSION = re.compile(r"-v(\d+)$")
_EPOCH = re.compile(r"(?i)(?:epoch|(?<![a-z0-9])(?:ep|e(?=\d)))[-_= ]?(\d+)(?![a-z0-9])")
_STEP = re.compile(
    r"(?:(?:global_?)?step|iter(?:ation)?|(?<![a-z])it)s?[-_= ]?(\d+)", re.IGNORECASE
)
_MINDSPORE = re.compile(r"(.*)-(\d+)_(\d+)(?:_breakpoint)?\.ckpt")
_LATEST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![a-zA-Z0-9])\d+(?![a-zA-Z0-9])")
_ATTACHED = re.compile(r"\d+$")


@dataclass(frozen=True)
class Name:
    series: str
    """The name without its numbers: ``netG`` for ``netG_300.pth``."""
    order: tuple[int, ...] = ()
    epoch: int | None = None
    step: int | None = None
    step_in_epoch: int | None = None
    number: int | None = None
    """A number that has no label, and yet seems to count."""
    doubtful: int | None = None
    """One that counts only if other files in its series have other numbers."""
    is_latest: bool = False


def parse_name(name: str) -> Name:
    if found := _MINDSPORE.fullmatch(name):
        epoch, step = int(found[2]), int(found[3])
        return Name(_tidy(found[1]), (epoch, step), epoch, step_in_epoch=step)
    if found := SHARD.fullmatch(name):
        return Name(_tidy(found[1]))
    stem = _SCORE.sub("", SUFFIXES.sub("", name))
    version = int(found[1]) if (found := _VERSION.search(stem)) else 0
    stem = _VERSION.sub("", stem)
    counts = [int(found[1]) if (found := label.search(stem)) else None for label in (_EPOCH, _STEP)]
    if labelled := [count for count in counts if count is not None]:
        series = _tidy(_STEP.sub("", _EPOCH.sub("", stem)))
        return Name(series, (*labelled, version), counts[0], counts[1])
    if _LATEST.search(stem):
        return Name(_tidy(_LATEST.sub("", stem)), (version,), is_latest=True)
    apart = list(_NUMBER.finditer(stem))
    if not (found := apart[-1] if apart else _ATTACHED.search(stem)):
        return Name(_tidy(stem))
    series, number = _tidy(stem[: found.start()] + stem[found.end() :]), int(found[0])
    # Not the 50 of resnet50, the 224 of vit_base_224, or the parts of a date.
    is_generic = len(gist(re.sub("(?i)checkpoint|ckpt|ema", "", series))) <= 1
    counts_on = len(apart) <= 1 and (is_generic or (bool(apart) and series.isalnum()))
    order = (*(int(each[0]) for each in apart[:-1]), number, version)
    if len(apart) > 1:
        series = _tidy(_NUMBER.sub("", stem))
    if number >= 10**6 or not (counts_on or len(apart) == 1):
        return Name(series, order)
    return Name(series, order, number=number) if counts_on else Name(series, order, doubtful=number)


def _tidy(series: str) -> str:
    return re.sub(r"[-_=. ]+", "_", series).strip("_") or "model"
