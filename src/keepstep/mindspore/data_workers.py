"""A dataset's worker processes, and the signal that a whole job is sent.

They die of it, whatever handler they inherit. Then the step in hand may get no data, and MindSpore
may hang as it exits. So they are taken out of the job's process group. They still end with the
trainer: MindSpore sees to that itself.
"""

from __future__ import annotations

import inspect
import os
import traceback
from contextlib import suppress
from types import FrameType

_owners: set[int] = set()


def shelter(owner: object) -> None:
    """For the workers that are started from now on, until ``release(owner)``."""
    _owners.add(id(owner))


def release(owner: object) -> None:
    _owners.discard(id(owner))


def raised(error: BaseException | None) -> bool:
    """Whether ``error`` came of fetching a batch, and so between two steps."""
    frames = list(traceback.walk_tb(error.__traceback__)) if isinstance(error, RuntimeError) else []
    return bool(frames) and _module(frames[-1][0]).startswith("mindspore.dataset.")


def _after_fork_in_child() -> None:
    if _owners and _forker().startswith("mindspore.dataset."):  # Not the script's own children.
        with suppress(OSError):
            os.setpgid(0, 0)
    _owners.clear()


def _forker() -> str:
    frame = inspect.currentframe()
    while frame is not None and _module(frame).startswith((__name__, "multiprocessing")):
        frame = frame.f_back
    return "" if frame is None else _module(frame)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


os.register_at_fork(after_in_child=_after_fork_in_child)
