"""Reading new metrics from the Trainer's log, for ``Best`` rules."""

from __future__ import annotations

from typing import Any


class Logs:
    """Made as the first step is about to begin. What was logged before is of no checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self.awaits_evaluation = trainer.args.eval_strategy != "no"
        self.awaits_loss = trainer.args.logging_strategy != "no"
        self._state = trainer.state
        self._read = len(trainer.state.log_history)

    @property
    def complete(self) -> bool:
        """Whether each kind of entry that there will be has been logged once."""
        return not (self.awaits_evaluation or self.awaits_loss)

    @property
    def has_news(self) -> bool:
        return len(self._state.log_history) > self._read

    def news(self) -> dict[str, Any]:
        """What has been logged since the last call, for the weights as they are now."""
        history, step = self._state.log_history, self._state.global_step
        entries, self._read = history[self._read :], len(history)
        current = (entry for entry in entries if entry.get("step") == step)
        return {k: v for entry in current for k, v in entry.items() if k not in ("step", "epoch")}
