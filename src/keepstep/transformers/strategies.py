"""Which ways of spreading a Trainer over ranks are served, and which of them shard the state."""

from __future__ import annotations

from typing import Any

from keepstep.errors import KeepstepError
from keepstep.trainers.shards import mesh_of

_SERVED = ("NO", "FSDP", "DEEPSPEED")
_KINDS = {
    "pp_size": "pipeline parallelism",
    "ep_size": "expert parallelism",
    "cp_size": "context parallelism",
    "sp_size": "sequence parallelism",
}


def is_sharded(trainer: Any) -> bool:
    """Whether each rank holds a share of the state. A plugin shards it only in ``train``."""
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or mesh_of(trainer.model))


def check(trainer: Any) -> None:
    """Raise if keepstep cannot resume this trainer exactly."""
    if (found := _unsupported(trainer)) is not None:
        raise KeepstepError(
            f"keepstep does not support {found[0]} under the Trainer: {found[1]}. "
            "Use one device, DDP, FSDP2, ZeRO or tensor parallelism, or leave attach() out"
        )


def _unsupported(trainer: Any) -> tuple[str, str] | None:
    """Return the name of a strategy in use that is not served, and the cause."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind == "FSDP" and not accelerator.is_fsdp2:
        return "FSDP1", "it flattens the parameters, which version 2 in fsdp_config does not"
    if trainer.is_fsdp_xla_enabled or not (kind in _SERVED or kind.startswith("MULTI_")):
        return str(kind), "it holds state that no state dict shows"
    of_model = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    for config in (of_model, getattr(accelerator, "parallelism_config", None)):
        for size, name in _KINDS.items():
            if (getattr(config, size, None) or 1) > 1:
                return name, "no test has shown that it resumes exactly"
    return None
