"""keepstep makes training survive interruption. This module imports no framework."""

from keepstep.engine.catalog import checkpoints
from keepstep.errors import CorruptCheckpointError, KeepstepError, MismatchError, Preempted
from keepstep.policy.conditions import Conditions
from keepstep.policy.intervals import Adaptive, Every, Optimal, Overhead
from keepstep.policy.retention import Best, Last, Milestones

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
