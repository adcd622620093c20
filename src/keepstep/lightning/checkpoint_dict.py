"""Converts Lightning's checkpoint dict to keepstep's format and back.

The dict's hyperparameters may be any objects. A resume does not need them, so one that cannot be
stored, such as a module or a class, is left out and does not stop a save.
"""

from __future__ import annotations

import copy
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from keepstep._log import warn
from keepstep.errors import UnstorableError
from keepstep.format import scalars
from keepstep.format.decode import members
from keepstep.format.encode import Node
from keepstep.format.leaves import Leaves
from keepstep.format.manifest import Manifest, ObjectEntry
from keepstep.format.secrets import MASK, masked
from keepstep.format.trees import by_position
from keepstep.interop.prefixes import align
from keepstep.policy.retention import Best
from keepstep.rundir.lookup import checked_best, read_newest
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.storage import open_storage
from keepstep.storage.atomic_output import atomic_output, local_path
from keepstep.torch import dtensor
from keepstep.torch.copy.host import read_range
from keepstep.torch.loading.shard_specs import ShardSpecs, like_counterparts, like_parameters
from keepstep.torch.state import optimizers
from keepstep.torch.state.objects import kind_of, stepped_by
from keepstep.torch.state.tensors import TorchEncoder, read_value
from keepstep.trainers.late import state_if_built
from keepstep.trainers.session import check_framework

FRAMEWORK = "lightning"
LEFT_OUT = "keepstep_left_out"
_CONFIGS = "keepstep_omegaconf"
"""Lists what was an OmegaConf config: a key of the checkpoint, and a name in it or None for all."""
_TYPE_KEYS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}


def optimizer_name(index: int) -> str:
    return f"optimizer_{index}" if index else "optimizer"


def encode(
    checkpoint: dict[str, Any], module: torch.nn.Module, live: Sequence[Any], with_shards: bool
) -> EncodedState:
    """Encode ``checkpoint``, the dict that Lightning would pickle. ``live`` are its optimizers."""
    names = optimizers.first_names(optimizers.parameters_by_name({"model": module}))
    parts = {"model": ("module", type(module).__name__, checkpoint.pop("state_dict"))}
    states = checkpoint.pop("optimizer_states", ())
    for index, (optimizer, state) in enumerate(zip(live, states, strict=False)):
        if optimizers.is_standard(optimizer) and isinstance(state, dict) and state:
            state = optimizers.export(optimizer, state, names)
        parts[optimizer_name(index)] = kind_of(optimizer), type(optimizer).__name__, state
    parts["trainer"] = "value", "dict", to_plain(checkpoint)
    leaves, objects = Leaves(), {}
    trained = stepped_by(live)
    for name, (kind, class_name, content) in parts.items():
        encoder = TorchEncoder(leaves, leaves.new_file(name))
        encoder.parameters, encoder.takes_shards = trained, with_shards
        objects[name] = ObjectEntry(kind, class_name, encoder.encode(content, (name,)))
    return EncodedState(objects, (), leaves, read=read_range)


@dataclass(frozen=True)
class Contents:
    """A keepstep checkpoint read into memory, from which Lightning's dict can be made."""

    model: Any
    trainer: dict[str, Any]
    optimizers: list[Any]
    """The optimizers' states as they are stored, keyed by parameter name."""
    numbered: list[Any]
    """The same states keyed by position, as Lightning expects."""

    def checkpoint(self) -> dict[str, Any]:
        """Return Lightning's dict: a new one each time, as hooks edit it. Tensors are shared."""
        checkpoint: dict[str, Any] = copy.deepcopy(self.trainer)
        from_plain(checkpoint)
        checkpoint["state_dict"] = copy.copy(self.model)
        checkpoint["optimizer_states"] = _copied(self.numbered)
        return checkpoint


def read(stored: CheckpointReader, like: Any = None) -> Contents:
    """Read a checkpoint whole, or just the shards that the trainer ``like`` has on this rank."""
    check_framework(stored, FRAMEWORK)
    stored.check_files()
    trees = {name: entry.tree for name, entry in stored.manifest.objects.items()}
    model, trainer, named = trees.pop("model"), trees.pop("trainer"), list(trees.values())
    specs = None if like is None else _shard_specs(stored.manifest, named, like)
    parts = [model, trainer, named, list(map(by_position, named))]
    return Contents(*read_value(stored, parts, specs=specs))


def _shard_specs(manifest: Manifest, of_optimizers: list[Node], trainer: Any) -> ShardSpecs:
    module, objects = trainer.lightning_module, manifest.objects
    dtensor.reshard([module])
    parameters = optimizers.parameters_by_name({"model": module})
    callbacks = {"callbacks": {each.state_key: state_if_built(each) for each in trainer.callbacks}}
    weights = _under_saved_keys(objects["model"].tree, module.state_dict())
    specs = like_counterparts(manifest, objects["trainer"].tree, callbacks, parameters.values())
    specs |= like_counterparts(manifest, objects["model"].tree, weights, ())
    for tree, optimizer in zip(of_optimizers, trainer.optimizers, strict=False):
        state, owners = (members(tree) or {}).get("state"), dict[Any, Any]()
        owners.update(enumerate(optimizers.parameters_of(optimizer)))
        owners.update((f"model.{key}", each) for key, each in weights.items())
        specs |= like_parameters(manifest, state, owners | parameters)
    return specs


def _under_saved_keys(tree: Node, live: Mapping[str, Any]) -> dict[str, Any]:
    return {key: live.get(ours) for key, ours in align(members(tree) or {}, live).items()}


def export(
    path: str | os.PathLike[str], output: str | os.PathLike[str], *, best: str | Best | None = None
) -> None:
    """Write a checkpoint as a file for ``load_from_checkpoint``.

    That file is in Lightning's own format, and so is a pickle.

    Args:
        path: A checkpoint, or a run, of which the newest good checkpoint is taken.
        output: The file to write. It must not exist.
        best: A metric, as for ``load``. The run's checkpoint with the best value is written.
    """
    contents = read_newest(open_storage(path, "path"), read, checked_best(best))
    checkpoint = contents.checkpoint()
    with atomic_output(local_path(output, "output")) as (draft,):
        torch.save(checkpoint, draft)
    if left_out := contents.trainer[LEFT_OUT]:
        warn(
            f"the hyperparameters {', '.join(left_out)} are objects, which a checkpoint does not "
            "hold. Give them to load_from_checkpoint as keywords"
        )
    if secrets := with_secrets(checkpoint):
        warn(
            f"the hyperparameters {', '.join(secrets)} held secrets, which are masked. If the "
            "model needs them, give them to load_from_checkpoint as keywords"
        )


def _copied(value: Any) -> Any:
    """Copy nested dicts and lists, but not the tensors in them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def to_plain(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dict with storable hyperparameters only, and with their secrets masked."""
    plain = {key: value for key, value in checkpoint.items() if key not in _TYPE_KEYS.values()}
    plain[LEFT_OUT], plain[_CONFIGS] = [], []
    for key in filter(checkpoint.__contains__, _TYPE_KEYS):
        given, values = plain[key], masked(_plain(plain[key]))
        plain[key] = {name: value for name, value in values.items() if _is_storable(value)}
        plain[LEFT_OUT] += [name for name in values if name not in plain[key]]
        if scalars.is_omegaconf(given):
            plain[_CONFIGS].append((key, None))
        else:
            plain[_CONFIGS] += [(key, n) for n in plain[key] if scalars.is_omegaconf(given[n])]
    return plain


def from_plain(checkpoint: dict[str, Any]) -> None:
    """Undo ``to_plain`` in place, as far as that is possible."""
    del checkpoint[LEFT_OUT]
    configs = checkpoint.pop(_CONFIGS)
    for key in filter(checkpoint.__contains__, _TYPE_KEYS):  # Earlier releases stored secrets.
        checkpoint[key] = masked(checkpoint[key])
    if not configs or find_spec("omegaconf") is None:
        return
    from omegaconf import OmegaConf

    for key, name in configs:
        if name is None:
            checkpoint[key] = OmegaConf.create(checkpoint[key])
            checkpoint[_TYPE_KEYS[key]] = type(checkpoint[key])
        else:
            checkpoint[key][name] = OmegaConf.create(checkpoint[key][name])


def with_secrets(checkpoint: Mapping[str, Any]) -> list[str]:
    """Return the names of the hyperparameters in which something is masked."""
    values = (each for key in _TYPE_KEYS for each in checkpoint.get(key, {}).items())
    return [str(name) for name, value in values if MASK.search(repr(value))]


def _plain(value: Any) -> Any:
    if scalars.is_omegaconf(value):
        return scalars.as_written(value)
    if isinstance(value, Mapping):  # Such as Lightning's AttributeDict.
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Namespace):
        return Namespace(**_plain(vars(value)))
    return list(map(_plain, value)) if type(value) is list else value


def _is_storable(value: Any) -> bool:
    leaves = Leaves()
    try:
        TorchEncoder(leaves, leaves.new_file("")).encode(value, ("",))
    except UnstorableError:
        return False
    return True
