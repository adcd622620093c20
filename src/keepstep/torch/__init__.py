"""keepstep for PyTorch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'keepstep.torch needs PyTorch: run pip install torch, or pip install ".[torch]" in a clone',
        name="torch",
    ) from None

from keepstep.torch.files import load, save
from keepstep.torch.run import Run

__all__ = ["Run", "load", "save"]
