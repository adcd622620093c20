"""The parts of ``attach`` that the trainer adapters share.

These are its checked arguments, the choice between the run's checkpoint and one given to the
trainer, and the wrapping of a trainer's methods for the length of one training.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

from keepstep._arguments import argument_error
from keepstep.engine.settings import Settings
from keepstep.errors import KeepstepError, storage_errors
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import RUN_STEM
from keepstep.format.secrets import masked
from keepstep.rundir import lineage
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.restore import committed_folders
from keepstep.storage import open_storage
from keepstep.storage.base import Storage
from keepstep.storage.urls import is_url
from keepstep.system.clock import Clock
from keepstep.trainers.init_from import InitFrom

Method = Callable[..., Any]


class Attached:
    """What ``attach`` returns."""

    def __init__(self) -> None:
        self._measure: Callable[[], dict[str, float]] = dict

    @property
    def stats(self) -> dict[str, float]:
        """What the current or the last training has measured, as ``Run.stats``."""
        return self._measure()

    def follow(self, measure: Callable[[], dict[str, float]]) -> None:
        self._measure = measure

    def __reduce__(self) -> tuple[Any, ...]:
        return Attached, ()  # A launch stays in its process.


@dataclass(frozen=True)
class Attachment:
    """The arguments of ``attach``, checked before anything touches the disk.

    It can be pickled, because a trainer that spawns its ranks is pickled with it.
    """

    clock: ClassVar[Clock] = Clock()
    storage: Storage
    settings: Settings
    frozen: bool
    """Whether the parameters that need no gradient are declared never to change."""
    init_from: InitFrom | None
    handle: Attached = field(default_factory=Attached)

    @classmethod
    def checked(
        cls, directory: Any, frozen: Any, init_from: Any, names: Any, trusted: Any, **settings: Any
    ) -> Attachment:
        if not isinstance(frozen, bool):
            raise argument_error("frozen", "True or False", frozen, of_type=True)
        storage = open_storage(directory)
        source = None if init_from is None else InitFrom(init_from, names, trusted)
        return cls(storage, Settings.checked(cls.clock, **settings), frozen, source)

    def pending_init(self) -> InitFrom | None:
        """Return ``init_from``, if the run is to start from it."""
        may_start = self.init_from is not None and self.settings.resume in ("auto", "never")
        return self.init_from if may_start and not any(x.summary for x in self._tips()) else None

    def takes_precedence(self, given: object, newest_step: Callable[[], int] | None = None) -> bool:
        """Whether to resume from the run's own checkpoint, although the trainer was ``given`` one.

        That is so if an earlier launch has already gone back to ``given``. If the user asked for
        the newest checkpoint, ``newest_step`` returns the step of the framework's newest, and the
        later step wins.
        """
        tiers = self._tips()
        steps = [tier.summary.step for tier in tiers if tier.summary is not None]
        if not steps:
            return False
        if newest_step is not None:
            return max(steps) >= newest_step()
        return lineage.went_back(*tiers) == canonical_name(given)

    def _tips(self) -> list[RunTip]:
        with storage_errors(f"could not read {self.storage.root}"):
            tiers = [RunTip.of(self.storage)]
        with suppress(OSError):  # The launch reports an unreachable mirror, and decides what to do.
            tiers += map(RunTip.of, filter(None, [self.settings.mirror]))
        return tiers


def canonical_name(given: object) -> str:
    """Return a checkpoint's path in a form that is equal in each launch that names it."""
    name = os.fsdecode(given) if isinstance(given, str | os.PathLike) else repr(given)
    return str(masked(name if "://" in name else os.path.realpath(os.path.expanduser(name))))


def open_if_keepstep(path: object) -> Storage | None:
    """Open the path that the framework is to resume from, if it is a keepstep checkpoint or run."""
    if not isinstance(path, str | os.PathLike) or not (os.path.isdir(path) or is_url(path)):
        return None
    if is_url(path) and str(path).endswith(".ckpt"):  # Lightning reads that by its own means.
        return None
    storage = open_storage(path)
    with storage_errors(f"could not read {storage.root}"):
        looks_so = committed_folders(storage) or RUN_STEM + SUFFIX in storage.list("")
    return storage if looks_so else None


class Patches(ExitStack):
    """Wraps methods of single objects, and restores them on exit. Classes are never changed."""

    def wrap(self, owner: Any, name: str, wrapper: Method) -> None:
        """Send calls of a method to ``wrapper``, with the original method as first argument."""
        self.replace(owner, name, partial(wrapper, getattr(owner, name)))

    def replace(self, owner: Any, name: str, method: Method) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(vars(owner).pop, name, None)
        setattr(owner, name, method)


def skipped(original: Method, *args: Any, **kwargs: Any) -> None:
    """A wrapper that does nothing in place of ``original``."""


def by_class(role: str, objects: Iterable[Any]) -> dict[str, Any]:
    """Name objects by their classes, so that adding one leaves the others their names."""
    named, counts = {}, Counter[str]()
    for each in objects:
        counts[name := f"{role} {type(each).__name__}"] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = each
    return named


def check_names(root: Any, paths: Iterable[str], framework: str, tested: str) -> None:
    """Raise unless ``root`` has each of the dotted ``paths``."""
    for path in paths:
        try:
            attrgetter(path)(root)
        except AttributeError:
            raise KeepstepError(
                f"keepstep does not support {framework}: its trainer has no {path}. "
                f"Install version {tested}, or upgrade keepstep"
            ) from None
