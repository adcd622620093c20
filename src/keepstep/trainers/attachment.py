"""The arguments of ``attach``, checked before anything touches the disk."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from keepstep.engine import catalog
from keepstep.engine.clock import Clock
from keepstep.engine.recovery import committed_folders
from keepstep.engine.settings import Settings
from keepstep.format.layout import SUFFIX
from keepstep.storage.local import LocalStorage


@dataclass(frozen=True)
class Attachment:
    """It can be pickled, as a trainer that spawns its ranks is."""

    clock: ClassVar[Clock] = Clock()
    storage: LocalStorage
    settings: Settings

    @classmethod
    def checked(cls, directory: Any, **settings: Any) -> Attachment:
        return cls(LocalStorage(directory), Settings.checked(cls.clock, config=None, **settings))


def as_own(path: object) -> LocalStorage | None:
    """What the user gave the framework to resume from, if it is a keepstep checkpoint or run."""
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(path):
        return None
    storage = LocalStorage(path)
    looks_so = committed_folders(storage) or catalog.OWN_STEM + SUFFIX in storage.list("")
    return storage if looks_so else None
