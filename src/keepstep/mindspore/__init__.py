"""keepstep for MindSpore's ``Model``. It needs no torch."""

from importlib.util import find_spec as _find_spec

if _find_spec("mindspore") is None:
    raise ModuleNotFoundError(
        'keepstep.mindspore needs MindSpore: install it, or the "mindspore" extra', name="mindspore"
    )

from keepstep.mindspore.callback import AdaptiveModelCheckpoint
from keepstep.mindspore.config import AdaptiveCheckpointConfig
from keepstep.mindspore.resume import train_or_resume

__all__ = ["AdaptiveCheckpointConfig", "AdaptiveModelCheckpoint", "train_or_resume"]
