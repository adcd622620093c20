"""Signs of life while a resumed loader reads up to its place."""

from __future__ import annotations

from collections.abc import Callable

from keepstep._log import notice

_FIRST_WORD, _NEXT_WORD = 2.0, 30.0


class Progress:
    def __init__(self, total: int, now: Callable[[], float], check: Callable[[], None]) -> None:
        """``check`` raises if the job is to stop."""
        self._total = total
        self._now = now
        self._check = check
        self._done = 0
        self._speak_at = now() + _FIRST_WORD

    def advance(self) -> None:
        self._done += 1
        self._check()
        if self._now() >= self._speak_at:
            self._speak_at = self._now() + _NEXT_WORD
            notice(
                f"reading the loader again up to its place: batch {self._done:,} of "
                f"{self._total:,}. One with state_dict and load_state_dict would skip this"
            )
