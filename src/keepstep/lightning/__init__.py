"""keepstep for Lightning: ``attach(trainer, directory)``, and then a plain ``fit``."""

from keepstep.lightning.attachment import attach
from keepstep.lightning.contents import export

__all__ = ["attach", "export"]
