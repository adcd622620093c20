"""``AdaptiveCheckpointConfig``, and its translation into keepstep's policies and rules."""

from __future__ import annotations

import difflib
import inspect
from datetime import timedelta
from typing import Any

from mindspore.train import CheckpointConfig

from keepstep._arguments import argument_error, require_int, require_positive
from keepstep._log import warn
from keepstep.errors import ArgumentError, ArgumentTypeError
from keepstep.policy.intervals import Every, FirstOrderAdaptive, Optimal, Overhead, Policy
from keepstep.policy.retention import Last, Rule, Spaced

_PERCENTAGE = "a percentage of wall time above 0 and at most 100 (3 means 3%)"
_RATE = "the failures per step, above 0 and at most 1"
_OWN = ("target_overhead_percentage", "failure_rate", "learn_failure_rate")
_FROM_KWARGS = ("incremental", "enable_redundance")
"""``CheckpointConfig`` reads these, though its signature does not show them."""
_COUNTS = {
    "save_checkpoint_steps": "steps",
    "save_checkpoint_seconds": "seconds",
    "keep_checkpoint_max": "files",
    "keep_checkpoint_per_n_minutes": "minutes",
}
_OVERRULED_BY = {
    "save_checkpoint_seconds": "save_checkpoint_steps",
    "keep_checkpoint_per_n_minutes": "keep_checkpoint_max",
}


class AdaptiveCheckpointConfig(CheckpointConfig):
    """A ``CheckpointConfig`` whose interval follows the measured cost of a save.

    Args:
        target_overhead_percentage: Save as often as this share of wall time pays for.
        failure_rate: Save at the interval that wastes least, for this many failures per step.
        learn_failure_rate: Use the percentage until a launch has failed, and from then on the
            failure rate of the launches so far.
        **kwargs: The options of ``CheckpointConfig``. In an adaptive mode,
            ``save_checkpoint_steps`` or ``save_checkpoint_seconds`` is the first interval.
    """

    def __init__(
        self,
        target_overhead_percentage: float | None = None,
        failure_rate: float | None = None,
        *,
        learn_failure_rate: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_mode(target_overhead_percentage, failure_rate, learn_failure_rate)
        options = _checked(kwargs)
        super().__init__(**options)
        self._percentage = target_overhead_percentage
        self._rate = failure_rate
        self._learns = learn_failure_rate
        for option, stronger in _OVERRULED_BY.items():
            if options.get(option) and getattr(self, stronger):
                warn(
                    f"{option} has no effect while {stronger} is {getattr(self, stronger)}, "
                    f"as in CheckpointConfig. To use it, give {stronger}=0"
                )

    @property
    def target_overhead_percentage(self) -> float | None:
        return self._percentage

    @property
    def failure_rate(self) -> float | None:
        return self._rate

    @property
    def learn_failure_rate(self) -> bool:
        return self._learns

    @property
    def is_adaptive(self) -> bool:
        return self.adaptive_mode is not None

    @property
    def adaptive_mode(self) -> str | None:
        """``"percentage"``, ``"failure_rate"``, ``"hybrid"``, or None for a fixed interval."""
        if self._percentage is not None:
            return "hybrid" if self._learns else "percentage"
        return None if self._rate is None else "failure_rate"


def fixed_policy(config: AdaptiveCheckpointConfig) -> Policy | None:
    """Return the fixed interval that a plain ``CheckpointConfig`` with these options would use."""
    if steps := config.save_checkpoint_steps:
        # min_interval makes it count from the last save, and not to the next multiple of steps.
        return Every(steps=steps, min_interval=steps)
    seconds = config.save_checkpoint_seconds
    return Every(timedelta(seconds=seconds)) if seconds else None


def adaptive_policy(config: AdaptiveCheckpointConfig) -> Policy | None:
    if config.failure_rate is not None:
        return Optimal(failure_rate=config.failure_rate, exact=False)
    if (percent := config.target_overhead_percentage) is None:
        return None
    return FirstOrderAdaptive(percent, None) if config.learn_failure_rate else Overhead(percent)


def keep_rule(config: AdaptiveCheckpointConfig) -> Rule:
    if config.keep_checkpoint_max:
        return Last(config.keep_checkpoint_max)
    return Spaced(60 * config.keep_checkpoint_per_n_minutes)


def _check_mode(percentage: object, rate: object, learns: object) -> None:
    if percentage is not None and rate is not None:
        raise ArgumentError(
            "give target_overhead_percentage or failure_rate, not both. To begin with the "
            "percentage and switch to a measured rate, give learn_failure_rate=True with it"
        )
    if percentage is not None:
        require_positive("target_overhead_percentage", percentage, _PERCENTAGE, most=100)
    if rate is not None:
        require_positive("failure_rate", rate, _RATE, most=1)
    if not isinstance(learns, bool):
        raise argument_error("learn_failure_rate", "True or False", learns, of_type=True)
    if learns and percentage is None:
        raise ArgumentError(
            "learn_failure_rate=True needs a target_overhead_percentage, to use until the "
            "first failure"
        )


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options, as ``CheckpointConfig`` ignores unknown names and accepts any format."""
    if "save_checkpoint_step" in options:
        if "save_checkpoint_steps" in options:
            raise ArgumentTypeError(
                "save_checkpoint_step is another spelling of save_checkpoint_steps: give one"
            )
        options["save_checkpoint_steps"] = options.pop("save_checkpoint_step")
    declared = inspect.signature(CheckpointConfig).parameters.values()
    known = [*(p.name for p in declared if p.kind is not p.VAR_KEYWORD), *_FROM_KWARGS, *_OWN]
    for name, value in options.items():
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise ArgumentTypeError(
                f"AdaptiveCheckpointConfig has no option {name!r}. Did you mean {nearest!r}?"
            )
        if name in _COUNTS and value is not None:
            options[name] = require_int(name, value, _COUNTS[name], least=0)
    if options.get("format", "ckpt") not in ("ckpt", "safetensors"):
        raise argument_error("format", '"ckpt" or "safetensors"', options["format"])
    return options
