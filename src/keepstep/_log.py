"""The library's one logger."""

from __future__ import annotations

import logging
import sys

log = logging.getLogger("keepstep")


def notice(message: str) -> None:
    """Log at INFO, or print where logging is not set up and would drop that level."""
    if log.hasHandlers() or log.level > logging.INFO:
        log.info("keepstep: %s", message)
    elif not log.disabled:
        print(f"keepstep: {message}", file=sys.stderr, flush=True)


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
