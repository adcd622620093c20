"""keepstep for Transformers: call ``attach(trainer, directory)``, and then ``train`` as usual.

``export`` writes a checkpoint as a folder for ``from_pretrained``.
"""

from keepstep._extras import require as _require

_require("transformers")

from keepstep.transformers.attachment import attach
from keepstep.transformers.folder import export

__all__ = ["attach", "export"]
