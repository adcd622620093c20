"""keepstep: checkpointing that lets model training survive interruption.

This module exports the save policies, the retention rules and the errors. It imports no framework.
"""

from typing import TYPE_CHECKING

from keepstep.errors import CorruptCheckpointError, KeepstepError, MismatchError, Preempted
from keepstep.policy.intervals import Adaptive, Conditions, Every, Optimal, Overhead
from keepstep.policy.retention import Best, Last, Milestones

__version__ = "0.2.0"

__all__ = [
    "Adaptive",
    "Best",
    "Conditions",
    "CorruptCheckpointError",
    "Every",
    "KeepstepError",
    "Last",
    "Milestones",
    "MismatchError",
    "Optimal",
    "Overhead",
    "Preempted",
    "checkpoints",
]

if TYPE_CHECKING:
    from keepstep.rundir.catalog import checkpoints
else:
    # The engine imports NumPy, which would slow ``keepstep --help`` down. This hook is hidden
    # from type checkers, as they would otherwise accept any name.
    def __getattr__(name):
        if name != "checkpoints":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from keepstep.rundir.catalog import checkpoints

        return checkpoints

    def __dir__():
        return sorted({*globals(), *__all__})
