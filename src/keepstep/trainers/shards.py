"""Reading a checkpoint on the ranks of a sharded job, and telling how a model is sharded."""

from __future__ import annotations

from typing import Any

import torch

from keepstep.format.decode import leaf_names
from keepstep.rundir.reader import CheckpointReader
from keepstep.torch import dtensor
from keepstep.torch.dtensor import ShardSpec
from keepstep.torch.stacks import deepspeed


def mesh_of(model: torch.nn.Module) -> str | None:
    """Describe the device meshes of a model's parameters. Return None if none is sharded."""
    dtensor.reshard([model])
    meshes = (ShardSpec.of(each).mesh for each in model.parameters() if dtensor.is_sharded(each))
    found = {f"{mesh.mesh_dim_names or ''} {list(mesh.shape)}".strip() for mesh in set(meshes)}
    return ", ".join(sorted(found)) or None


def layout_of(model: torch.nn.Module) -> str | None:
    """Describe all that decides which shards a rank holds. ZeRO has no mesh, but has a stage."""
    for engine in deepspeed.around([model]):
        return f"ZeRO stage {int(engine.zero_optimization_stage())} [{engine.world_size}]"
    return mesh_of(model)


def verify_share(stored: CheckpointReader, rank: int, size: int) -> None:
    """Check this rank's share of the bytes. Together, the ranks check all that they will read."""
    manifest = stored.manifest
    trees = [*(entry.tree for entry in manifest.objects.values()), *manifest.ranks]
    names = sorted(set(map(manifest.stored_name, leaf_names(trees))))
    # Any other tensor of a job's checkpoint may be this rank's own.
    common = [n for n in names if manifest.job is None or manifest.tensors[n].split is not None]
    stored.verify({*names}.difference(common).union(common[rank::size]))


def local_parts(value: Any) -> Any:
    """Return nested data with this rank's shard in place of each DTensor."""
    if isinstance(value, dict):
        return {key: local_parts(member) for key, member in value.items()}
    return list(map(local_parts, value)) if type(value) in (list, tuple) else dtensor.local(value)
