"""Saves and restores what can differ between ranks in a DDP module: buffers and buckets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from keepstep.torch.distributed import ddp
from keepstep.trainers.session import Session

_SYNCS = "require_forward_param_sync"
"""Whether DDP copies rank 0's buffers before the next forward pass. Evaluation clears it."""
_UNKNOWN = [[-1]]
"""For a checkpoint that lists no buckets. No wrapper has these, so the resume warns."""


def export(module: torch.nn.Module, wrapped: Any, is_gathered: bool) -> dict[str, Any]:
    """Return this rank's DDP state. All ranks must call it.

    ``wrapped`` is ``module`` as the framework calls it. Only a rank whose state ``is_gathered``
    needs its buffers here, as any other writes its own state dict.
    """
    syncs, wrapper = bool(getattr(wrapped, _SYNCS, True)), _ddp_in(wrapped)
    own = {"syncs": syncs, "buckets": None if wrapper is None else ddp.final_buckets(wrapper)}
    if not is_gathered or (syncs and getattr(wrapped, "broadcast_buffers", False)):
        return {**own, "buffers": {}}
    stored = module.state_dict().keys()
    return {**own, "buffers": {k: v for k, v in module.named_buffers() if k in stored}}


def restore(
    module: torch.nn.Module, wrapped: Any, saved: Mapping[str, Any], session: Session
) -> None:
    """Load what ``export`` returned. All ranks must call it."""
    if (wrapper := _ddp_in(wrapped)) is not None:
        # With find_unused_parameters the buckets never change.
        unknown = None if wrapper.find_unused_parameters else _UNKNOWN
        ddp.restore_buckets(wrapper, saved.get("buckets", unknown), session.warn_inexact)
    if hasattr(wrapped, _SYNCS):
        setattr(wrapped, _SYNCS, saved["syncs"])
    for name, buffer in module.named_buffers():
        if name in saved["buffers"] and saved["buffers"][name].shape == buffer.shape:
            buffer.detach().copy_(saved["buffers"][name])


def _ddp_in(wrapped: Any) -> DistributedDataParallel | None:
    """Find the DDP wrapper, which may be inside that of ``torch.compile``."""
    modules = wrapped.modules() if isinstance(wrapped, torch.nn.Module) else ()
    return next((each for each in modules if isinstance(each, DistributedDataParallel)), None)
