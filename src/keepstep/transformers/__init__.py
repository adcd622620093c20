"""keepstep for Transformers: ``attach(trainer, directory)``, and then a plain ``train``."""

from keepstep._extras import require as _require

_require("transformers")

from keepstep.transformers.attachment import attach
from keepstep.transformers.pretrained import export

__all__ = ["attach", "export"]
