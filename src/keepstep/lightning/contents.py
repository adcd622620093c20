"""Lightning's checkpoint dict in keepstep's format, and back."""

from __future__ import annotations

import copy
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keepstep._log import warn
from keepstep.engine.reader import Stored
from keepstep.engine.recovery import read_newest
from keepstep.engine.snapshot import Encoded
from keepstep.errors import UnstorableError
from keepstep.format.leaves import Leaves
from keepstep.format.manifest import ObjectEntry
from keepstep.storage.local import LocalStorage
from keepstep.torch import optimizers
from keepstep.torch.state import kind_of
from keepstep.torch.tensors import TorchEncoder, is_dense, read_value
from keepstep.trainers.outputs import drafted
from keepstep.trainers.session import check_framework

FRAMEWORK = "lightning"

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CLASSES = ("hparams_type", "datamodule_hparams_type")
_LEFT_OUT = "keepstep_left_out"


def optimizer_name(index: int) -> str:
    return f"optimizer_{index}" if index else "optimizer"


def encode(checkpoint: dict[str, Any], module: torch.nn.Module, live: Sequence[Any]) -> Encoded:
    """``checkpoint`` is what Lightning would have pickled, and ``live`` are its optimizers."""
    names = optimizers.first_names(optimizers.parameters_by_name({"model": module}))
    parts = {"model": ("module", type(module).__name__, checkpoint.pop("state_dict"))}
    states = checkpoint.pop("optimizer_states", ())
    for index, (optimizer, state) in enumerate(zip(live, states, strict=False)):
        if optimizers.is_standard(optimizer) and isinstance(state, dict) and state:
            state = optimizers.export(optimizer, state, names)
        parts[optimizer_name(index)] = kind_of(optimizer), type(optimizer).__name__, state
    parts["trainer"] = "value", "dict", _with_plain_hyperparameters(checkpoint)
    leaves, objects = Leaves(), {}
    trained = {p.data_ptr() for p in module.parameters() if p.requires_grad and is_dense(p)}
    for name, (kind, class_name, content) in parts.items():
        encoder = TorchEncoder(leaves, leaves.new_file(name))
        encoder.parameters = trained
        objects[name] = ObjectEntry(kind, class_name, encoder.encode(content, (name,)))
    return Encoded(objects, (), leaves)


@dataclass(frozen=True)
class Contents:
    values: dict[str, Any]

    @property
    def optimizers(self) -> list[Any]:
        return [self.values[optimizer_name(index)] for index in range(len(self.values) - 2)]

    def checkpoint(self) -> dict[str, Any]:
        """A new dict each time, as hooks edit the one they are given. Weights are not copied."""
        checkpoint: dict[str, Any] = copy.deepcopy(self.values["trainer"])
        checkpoint.pop(_LEFT_OUT, None)
        checkpoint["state_dict"] = copy.copy(self.values["model"])
        checkpoint["optimizer_states"] = list(map(_by_index, self.optimizers))
        return checkpoint


def read(stored: Stored) -> Contents:
    check_framework(stored, FRAMEWORK)
    stored.check_files()
    objects = stored.manifest.objects
    return Contents(read_value(stored, {name: entry.tree for name, entry in objects.items()}))


def export(path: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Write a checkpoint, or a run's newest good one, as a file for ``load_from_checkpoint``.

    That file is Lightning's own format, and so a pickle. ``output`` must not exist.
    """
    contents = read_newest(LocalStorage(path, "path"), read)
    with drafted(output) as draft:
        torch.save(contents.checkpoint(), draft)
    if left_out := contents.values["trainer"].get(_LEFT_OUT):
        warn(
            f"the hyperparameters {', '.join(left_out)} are objects, which a checkpoint does not "
            "hold. Give them to load_from_checkpoint as keywords"
        )


def _by_index(state: Any) -> Any:
    if not isinstance(state, dict) or optimizers.FORMS not in state:
        return state
    names = (name for group in state["param_groups"] for name in group["params"])
    index = {name: number for number, name in enumerate(names)}
    return {
        **{key: value for key, value in state.items() if key != optimizers.FORMS},
        "state": {index.get(key, key): copy.copy(value) for key, value in state["state"].items()},
        "param_groups": [
            {**group, "params": [index[name] for name in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _with_plain_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A resume does not need them, so one that is a module or a class must not stop a save."""
    plain = {key: value for key, value in checkpoint.items() if key not in _CLASSES}
    for key in _HYPERPARAMETERS:
        if key in plain:
            values = {name: _plain(value) for name, value in plain[key].items()}
            plain[key] = {name: value for name, value in values.items() if _is_storable(value)}
            plain.setdefault(_LEFT_OUT, []).extend(sorted(values.keys() - plain[key].keys()))
    return plain


def _plain(value: Any) -> Any:
    """OmegaConf's containers and Lightning's AttributeDict become dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Namespace):
        return Namespace(**_plain(vars(value)))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple | range):
        return list(map(_plain, value))
    return value


def _is_storable(value: Any) -> bool:
    leaves = Leaves()
    try:
        TorchEncoder(leaves, leaves.new_file("")).encode(value, ("",))
    except UnstorableError:
        return False
    return True
