"""The library's one logger."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress

log = logging.getLogger("keepstep")


def notice(message: str) -> None:
    """Log at INFO, or print where logging is not set up and would drop that level."""
    if log.hasHandlers() or log.level > logging.INFO:
        log.info("keepstep: %s", message)
    elif not log.disabled:
        with suppress(OSError, ValueError):  # A signal to the group ends `tee` before it ends us.
            _print(f"keepstep: {message}\n")


def _print(line: str) -> None:
    if sys.__stderr__ is not None and sys.__stderr__ is sys.stderr:
        # Text left in the buffer by a failed write would change the exit code to 120.
        os.write(2, line.encode(sys.__stderr__.encoding, "backslashreplace"))
    else:
        print(line, end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    log.warning("keepstep: %s", message)


class WarnOnce:
    """Warns of each distinct message one time."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
