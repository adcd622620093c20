"""Picking out of a framework's logs the metrics that ``Best`` rules choose by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from keepstep._log import warn
from keepstep.engine.settings import checked_metrics
from keepstep.errors import ArgumentError


class Scores:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(names)
        self._unseen = set(names)
        self._logged: set[str] = set()

    def wanted(self, metrics: Mapping[str, Any], complete: bool) -> dict[str, float]:
        """The numbers among ``metrics``, if a rule wants one of them.

        Once the logs are ``complete``, a rule whose metric was never among them is warned of.
        """
        if not self._names:
            return {}
        self._logged.update(metrics)
        self._unseen.difference_update(metrics)
        while complete and self._unseen:
            logged = ", ".join(sorted(self._logged)) or "nothing"
            warn(f"keep has Best({self._unseen.pop()!r}), but so far the run has logged {logged}")
        numbers: dict[str, float] = {}
        for name, value in metrics.items() if self._names & metrics.keys() else ():
            with suppress(ArgumentError):
                numbers |= checked_metrics({name: value})
        return numbers
