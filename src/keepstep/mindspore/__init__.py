"""keepstep for MindSpore's ``Model``. It needs no torch."""

from keepstep._extras import require as _require

_require("mindspore")

from keepstep.mindspore.callback import AdaptiveModelCheckpoint
from keepstep.mindspore.config import AdaptiveCheckpointConfig
from keepstep.mindspore.resume import train_or_resume

__all__ = ["AdaptiveCheckpointConfig", "AdaptiveModelCheckpoint", "train_or_resume"]
