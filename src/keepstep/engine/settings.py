"""A run's arguments, checked before anything touches the disk."""

from __future__ import annotations

import inspect
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keepstep._arguments import argument_error, require_int
from keepstep.engine.on_save import OnSave
from keepstep.format.config import plain_config
from keepstep.policy.intervals import Policy, check_policy
from keepstep.policy.retention import Retention
from keepstep.rundir.restore import Resume
from keepstep.storage import open_storage
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock
from keepstep.system.deadline import end_time

RESUME = "KEEPSTEP_RESUME"
"""The environment variable that replaces ``resume`` where the script leaves that at ``"auto"``."""
_RESUMES = ("auto", "must", "never")


@dataclass(frozen=True)
class Settings:
    """The arguments that all front ends have in common. ``checked`` makes them from a user's."""

    policy: Policy | None
    retention: Retention
    config: Mapping[str, Any] | None
    resume: Resume
    end_time: float | None
    max_failed_saves: int
    first_policy: Policy | None = None
    """Decides in place of ``policy`` until the cost of a save is known."""
    blocking: bool = False
    """Whether training waits for each write, which is then part of the cost."""
    mirror: Storage | None = None
    staging_limit: int | None = None
    """In bytes. None derives the limit from the available memory."""
    went_back: str = ""
    """Under a trainer, the argument that has named a checkpoint to start from."""
    on_save: OnSave | None = None

    @classmethod
    def checked(
        cls,
        clock: Clock,
        *,
        every: Any,
        keep: Any,
        config: Any,
        resume: Any,
        deadline: Any,
        max_failed_saves: Any,
        mirror: Any = None,
        staging_limit: Any = "auto",
        on_save: Any = None,
    ) -> Settings:
        check_policy(every)
        if on_save is not None and (not callable(on_save) or inspect.iscoroutinefunction(on_save)):
            accepted = "a function, not async, that takes a Checkpoint; or None"
            raise argument_error("on_save", accepted, on_save, of_type=True)
        return cls(
            every,
            Retention(keep),
            plain_config(config),
            _resume(resume),
            end_time(deadline, clock.unix()),
            require_int("max_failed_saves", max_failed_saves, "saves"),
            mirror=None if mirror is None else open_storage(mirror, "mirror"),
            staging_limit=_staging_limit(staging_limit),
            on_save=on_save,
        )


def _staging_limit(limit: object) -> int | None:
    if isinstance(limit, str):
        if limit == "auto":
            return None
        if size := re.fullmatch(r"\s*([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i?))?b?\s*", limit.lower()):
            power = " kmgt".index(size[2] or " ")
            return int(float(size[1]) * (1024 if size[3] else 1000) ** power)
    elif isinstance(limit, numbers.Real) and not isinstance(limit, bool) and float(limit) >= 0:
        return int(min(float(limit), 2**63))
    accepted = '"auto", a number of bytes, or a size such as "2GB" or "512MiB"'
    raise argument_error(
        "staging_limit", accepted, limit, of_type=not isinstance(limit, str | numbers.Real)
    )


def _resume(resume: object) -> Resume:
    text = os.environ.get(RESUME, "").strip()
    if text and isinstance(resume, str) and resume == "auto":
        if text.lower() not in _RESUMES and not text.isdecimal():
            raise argument_error(RESUME, "auto, must, never or a step number", text)
        return int(text) if text.isdecimal() else text.lower()
    if isinstance(resume, str) and resume in _RESUMES:
        return resume
    if isinstance(resume, numbers.Integral) and not isinstance(resume, bool) and int(resume) >= 0:
        return int(resume)
    accepted = '"auto", "must", "never" or a step number (for a path, use init_from=)'
    raise argument_error("resume", accepted, resume, of_type=not isinstance(resume, str))
