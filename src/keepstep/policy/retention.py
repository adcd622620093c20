"""The retention rules, which decide which checkpoints to keep."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from keepstep._arguments import argument_error, require_int, usage
from keepstep.errors import ArgumentError


class Candidate(Protocol):
    """The facts about a checkpoint that a rule may use."""

    @property
    def step(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def mid_epoch(self) -> bool: ...
    @property
    def metrics(self) -> Mapping[str, float]: ...
    @property
    def diverged(self) -> bool: ...
    @property
    def created(self) -> float: ...
    @property
    def series(self) -> int: ...
    @property
    def reason(self) -> str: ...
    @property
    def launch(self) -> int: ...
    @property
    def rules(self) -> Mapping[str, int] | None: ...
    @property
    def unhealthy(self) -> Mapping[str, str] | None: ...


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True)
class Last:
    """Keep the newest ``n`` checkpoints."""

    n: int

    def __post_init__(self) -> None:
        require_int("Last(n=)", self.n, "checkpoints")

    def _select(self, candidates: Sequence[C]) -> Sequence[C]:
        return candidates[-self.n :]


@dataclass(frozen=True)
class Best:
    """Keep the checkpoints with the best value of a metric.

    NaN never wins, and a tie goes to the earlier checkpoint.

    Args:
        metric: The name of a metric that is given to ``run.save``, or that a trainer logs.
        mode: ``"min"`` if lower is better, and ``"max"`` if higher is.
        n: How many checkpoints to keep.
    """

    metric: str
    mode: str = "min"
    n: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            accepted = "the name of a metric given to run.save(metrics=...)"
            raise argument_error("Best(metric=)", accepted, self.metric, of_type=self.metric != "")
        if self.mode not in ("min", "max"):
            raise argument_error("Best(mode=)", '"min" or "max"', self.mode)
        require_int("Best(n=)", self.n, "checkpoints")

    def _select(self, candidates: Sequence[C]) -> Sequence[C]:
        sign = 1 if self.mode == "min" else -1
        scored = [c for c in candidates if not math.isnan(c.metrics.get(self.metric, math.nan))]
        distinct = {(c.step, c.metrics[self.metric]): c for c in scored}.values()
        return sorted(distinct, key=lambda c: (c.diverged, sign * c.metrics[self.metric]))[: self.n]


@usage("Milestones(steps=10_000) or Milestones(epochs=50)")
@dataclass(frozen=True, kw_only=True)
class Milestones:
    """Save at regular points, and keep those checkpoints for good. Give one of the arguments.

    Args:
        steps: Keep a checkpoint at each multiple of this many steps.
        epochs: Keep a checkpoint after each multiple of this many epochs.
    """

    steps: int | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ArgumentError(
                "Milestones takes either steps or epochs: Milestones(steps=10_000) or "
                "Milestones(epochs=50). For both, list two rules"
            )
        unit = "steps" if self.epochs is None else "epochs"
        require_int(f"Milestones({unit}=)", getattr(self, unit), unit)

    def _select(self, candidates: Sequence[C]) -> Sequence[C]:
        if self.steps is not None:
            return [c for c in candidates if c.step and c.step % self.steps == 0]
        every = self.epochs or 1
        return [c for c in candidates if c.epoch and not c.mid_epoch and c.epoch % every == 0]


@dataclass(frozen=True)
class Spaced:
    """Keep the first checkpoint, and each that came ``seconds`` after the last one kept."""

    seconds: float

    def _select(self, candidates: Sequence[C]) -> Sequence[C]:
        kept: list[C] = []
        for candidate in candidates:
            if not kept or candidate.created - kept[-1].created >= self.seconds:
                kept.append(candidate)
        return kept


Rule = Last | Best | Milestones | Spaced

_LASTING: dict[str, Any] = {"best": Best, "milestones": Milestones, "spaced": Spaced}
"""The rules that later launches must still honour, by the names that they are stored under."""
_LAST_FINITE_KEPT = 4
_NEWEST_IN_PLAY = 4


class Retention:
    """All of a run's retention rules. A checkpoint stays if any rule wants it."""

    def __init__(self, keep: Rule | Sequence[Rule]) -> None:
        rules = tuple(keep) if isinstance(keep, list | tuple) else (keep,)
        self._rules = [rule for rule in rules if isinstance(rule, Rule)]
        if not rules or len(self._rules) != len(rules):
            accepted = "Last(n), Best(metric), Milestones(...) or a non-empty list of them"
            raise argument_error("keep", accepted, keep, of_type=bool(rules))
        milestones = [rule for rule in self._rules if isinstance(rule, Milestones)]
        self._steps = [int(rule.steps) for rule in milestones if rule.steps]
        self._epochs = [int(rule.epochs) for rule in milestones if rule.epochs]
        self.metrics = [rule.metric for rule in self._rules if isinstance(rule, Best)]

    def stored(self, launch: int) -> dict[str, int]:
        """Encode the rules that later launches must honour for checkpoints up to ``launch``."""
        return {
            json.dumps([name, vars(rule)], default=int): launch
            for rule in self._rules
            for name, kind in _LASTING.items()
            if isinstance(rule, kind)
        }

    def with_rule(self, rule: Rule) -> Retention:
        return Retention([*self._rules, rule])

    def next_milestone(self, step: int) -> float:
        """The first milestone step after ``step``."""
        return min(((step // n + 1) * n for n in self._steps), default=math.inf)

    def is_milestone_epoch(self, epochs_done: int) -> bool:
        return any(epochs_done % n == 0 for n in self._epochs)

    def lasting(self, candidates: Sequence[C]) -> list[C]:
        """Return the candidates that are kept for a reason other than ``Last``."""
        return self._wanted(candidates, [r for r in self._rules if not isinstance(r, Last)])

    def earned(self, candidates: Sequence[C]) -> list[C]:
        """Return the candidates that a ``Best`` or a ``Milestones`` of this launch keeps."""
        rules = (rule for rule in self._rules if isinstance(rule, Best | Milestones))
        return [c for rule in rules for c in _kept_by(rule, candidates)]

    def most_kept(self) -> int:
        """Return how many checkpoints ``Last`` and ``Best`` keep together, at most."""
        best = sum(rule.n for rule in self._rules if isinstance(rule, Best))
        return max(1, self._last()) + best

    def in_play(
        self, kept: Sequence[C], saves: int, also: Iterable[C]
    ) -> tuple[list[C], Retention]:
        """Return the few of ``kept`` that the next ``saves`` bear on, and rules for those alone.

        The others are sure to stay that long, so a save need not look at thousands of them. The
        result includes ``also``.
        """
        rules = [*self._rules, *rules_of(kept)]
        if any(isinstance(rule, Spaced) for rule in rules):  # Each choice depends on the last.
            return list(kept), self
        window = _kept_by(Last(self._last()), kept) if self._last() else ()
        few = [
            *also,
            *kept[-_NEWEST_IN_PLAY:],
            *window[:saves],
            *self.permanent(kept)[-2:],
            *(c for c in kept if c.rules is None),
            *self._judged(kept),
        ]
        ids = set(map(id, few))
        last = Last(max(1, self._last() - sum(id(c) not in ids for c in window)))
        others = [rule for rule in self._rules if not isinstance(rule, Last)]
        return [c for c in kept if id(c) in ids], Retention([last, *others])

    def _judged(self, kept: Sequence[C]) -> list[C]:
        """Return the checkpoints that stay for their metrics or their health."""
        found = [*[c for c in kept if not c.diverged][-1:], *_last_finite(kept)]
        for rule, until in (*rules_of(kept).items(), *((r, math.inf) for r in self._rules)):
            if isinstance(rule, Best):
                found += rule._select([c for c in kept if c.launch <= until])
        return found

    def _last(self) -> int:
        return max((rule.n for rule in self._rules if isinstance(rule, Last)), default=0)

    def permanent(self, candidates: Sequence[C]) -> list[C]:
        """Return the candidates that no later checkpoint will displace."""
        rules = (rule for rule in self._rules if isinstance(rule, Milestones | Spaced))
        return [c for rule in rules for c in _kept_by(rule, candidates)]

    def unwanted(self, candidates: Sequence[C]) -> list[C]:
        """Return the candidates that may be removed. ``candidates`` are oldest first.

        The newest, the newest healthy one, and whatever an earlier launch's rule keeps always stay.
        Of several checkpoints at one step only the latest counts, unless another has a better
        metric.
        """
        wanted = {id(c) for c in self._wanted(candidates, self._rules)}
        return [c for c in candidates if id(c) not in wanted]

    def _wanted(self, candidates: Sequence[C], rules: Sequence[Rule]) -> list[C]:
        healthy = [c for c in candidates if not c.diverged]
        kept = [
            *candidates[-1:],
            *healthy[-1:],
            *_last_finite(candidates),
            *_kept_without_rules(candidates),
        ]
        for rule in rules:
            kept += _kept_by(rule, candidates)
        for rule, until in rules_of(candidates).items():
            if not any(_includes(current, rule) for current in rules):
                kept += _kept_by(rule, [c for c in candidates if c.launch <= until])
        wanted = {id(c) for c in kept}
        return [c for c in candidates if id(c) in wanted]


class NewestOnly(Retention):
    """Keeps only the newest checkpoint, in a directory in memory whose mirror keeps the others."""

    def __init__(self) -> None:
        super().__init__(Last(1))

    def unwanted(self, candidates: Sequence[C]) -> list[C]:
        return list(candidates[:-1])

    def in_play(
        self, kept: Sequence[C], saves: int, also: Iterable[C]
    ) -> tuple[list[C], Retention]:
        return list(kept), self


def merged(stored: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Merge several sets of stored rules, keeping for each rule the last launch that had it."""
    pairs = {pair for rules in stored for pair in rules.items()}
    return dict(sorted(pairs))


def rules_of(candidates: Iterable[Candidate]) -> dict[Rule, int]:
    """Return each rule that a run has had, with its last launch. Unknown rules are skipped."""
    found = {}
    for text, until in merged(c.rules or {} for c in candidates).items():
        with suppress(ValueError, TypeError, KeyError):
            name, arguments = json.loads(text)
            found[_LASTING[name](**arguments)] = until
    return found


def _kept_by(rule: Rule, candidates: Sequence[C]) -> Sequence[C]:
    if isinstance(rule, Best):
        return rule._select(candidates)
    return rule._select(list({(c.series, c.step): c for c in candidates}.values()))


def _includes(rule: Rule, earlier: Rule) -> bool:
    """Return whether ``rule`` is the same as ``earlier``, or a ``Best`` that only keeps more."""
    if isinstance(rule, Best) and isinstance(earlier, Best):
        return (rule.metric, rule.mode) == (earlier.metric, earlier.mode) and rule.n >= earlier.n
    return rule == earlier


def _kept_without_rules(candidates: Sequence[C]) -> list[C]:
    """Of the checkpoints stored without their rules, return all that a rule may have kept.

    A milestone's ``reason`` is never "interval", unless its rule was added in a later launch.
    """
    old = [c for c in candidates if c.rules is None]
    ruled_from = max((c.launch for c in old if c.reason == "milestone"), default=0)
    return [c for c in old if c.metrics or c.reason != "interval" or c.launch < ruled_from]


def _last_finite(candidates: Sequence[C]) -> list[C]:
    """For each tensor that is not finite now, return the last checkpoint from before that began.

    A mask that has always held infinity has no such checkpoint. If more tensors go bad with each
    save, the earliest of these checkpoints and the latest few are enough.
    """
    lasting, found = dict(candidates[-1].unhealthy or {}) if candidates else {}, []
    for candidate in reversed(candidates[:-1]):
        if not lasting:
            break
        then = candidate.unhealthy or {}  # A checkpoint that was not checked may be healthy.
        still = {name: flaw for name, flaw in lasting.items() if then.get(name) == flaw}
        found += [candidate] * (len(still) < len(lasting) and not candidate.diverged)
        lasting = still
    return [*found[: _LAST_FINITE_KEPT - 1], *found[-1:]]
