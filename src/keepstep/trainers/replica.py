"""What one rank's copy of a module under DDP may not share with the first rank's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from keepstep.trainers.session import Session

_SYNCS = "require_forward_param_sync"
"""DDP copies the first rank's buffers before a forward pass, unless the last one was no step's."""


def export(module: torch.nn.Module, wrapped: Any, rank: int) -> dict[str, Any]:
    """``wrapped`` is ``module`` as the framework calls it."""
    syncs = bool(getattr(wrapped, _SYNCS, True))
    if not rank or (syncs and getattr(wrapped, "broadcast_buffers", False)):
        return {"syncs": syncs, "buffers": {}}
    stored = module.state_dict().keys()
    return {"syncs": syncs, "buffers": {k: v for k, v in module.named_buffers() if k in stored}}


def restore(
    module: torch.nn.Module, wrapped: Any, saved: Mapping[str, Any], session: Session
) -> None:
    # A sum of two has only one order. With find_unused_parameters the buckets never change.
    regroups = not getattr(wrapped, "find_unused_parameters", True)
    if regroups and session.ranks.size > 2 and not session.ranks.rank:
        session.inexact(
            "DDP adds up the gradients of three or more ranks in another order in its first "
            "step, so the last bits can differ"
        )
    if hasattr(wrapped, _SYNCS):
        setattr(wrapped, _SYNCS, saved["syncs"])
    for name, buffer in module.named_buffers():
        if name in saved["buffers"] and saved["buffers"][name].shape == buffer.shape:
            buffer.detach().copy_(saved["buffers"][name])
