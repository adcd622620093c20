"""The folder that ``from_pretrained`` opens, made from a checkpoint alone."""

from __future__ import annotations

import copy
import json
import os
from typing import Any

from safetensors.torch import save_file

from keepstep.engine.reader import Stored
from keepstep.engine.recovery import read_newest
from keepstep.storage.local import LocalStorage
from keepstep.torch.tensors import identity, is_dense, read_value
from keepstep.trainers.outputs import drafted
from keepstep.trainers.session import check_framework
from keepstep.transformers.objects import has_adapters

FRAMEWORK = "transformers"
RECIPE = "pretrained"
"""The object of a checkpoint that says which files to make of its weights."""


def recipe(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Texts by file name; and for each file of weights, its keys with their names in ``saved``."""
    if has_adapters(model):
        return _adapter_recipe(model, saved)
    texts = {}
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = getattr(model, "dtype", None)
        texts["config.json"] = config.to_json_string()
    if getattr(model, "generation_config", None) is not None:
        texts["generation_config.json"] = model.generation_config.to_json_string()
    tied = [
        key
        for key, source in getattr(model, "all_tied_weights_keys", {}).items()
        if key in saved and source in saved and _memory(saved[key]) == _memory(saved[source])
    ]
    return {"texts": texts, "weights": {"model.safetensors": {"without": tied}}}


def export(path: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Write a checkpoint, or a run's newest good one, as a folder for ``from_pretrained``.

    It holds safetensors and JSON: the model, or with PEFT its adapters. ``output`` must not exist.
    """
    weights, files = read_newest(LocalStorage(path, "path"), _read)
    with drafted(output) as draft:
        for name, text in files["texts"].items():
            _inside(draft, name).write_text(text, encoding="utf-8")
        for name, keys in files["weights"].items():
            names = keys.get("names") or {k: k for k in weights if k not in keys["without"]}
            tensors, seen = {}, set()
            for key, stored_key in names.items():
                tensor = weights[stored_key].contiguous()
                tensors[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
                seen.add(tensor.data_ptr())
            save_file(tensors, _inside(draft, name), metadata={"format": "pt"})


def _read(stored: Stored) -> tuple[dict[str, Any], dict[str, Any]]:
    check_framework(stored, FRAMEWORK)
    stored.check_files()
    objects = stored.manifest.objects
    weights, files = read_value(stored, [objects["model"].tree, objects[RECIPE].tree])
    return weights, json.loads(files)


def _inside(folder: Any, name: str) -> Any:
    """Names come from a file, and must not lead out of the folder."""
    path = folder.joinpath(*(part for part in name.split("/") if part.strip(".")))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _adapter_recipe(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    stored_keys = {_memory(tensor): key for key, tensor in saved.items()}
    texts, weights = {}, {}
    for adapter, config in model.peft_config.items():
        folder = "" if adapter == "default" else f"{adapter}/"
        state = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
        prefix = "" if type(model).__module__.startswith("peft.") else "base_model.model."
        names = {prefix + key: stored_keys.get(_memory(tensor)) for key, tensor in state.items()}
        weights[f"{folder}adapter_model.safetensors"] = {"names": names}
        settings = {**config.to_dict(), "inference_mode": True}
        texts[f"{folder}adapter_config.json"] = json.dumps(settings, indent=2, default=sorted)
    return {"texts": texts, "weights": weights}


def _memory(tensor: Any) -> object:
    return (is_dense(tensor) and identity(tensor)) or id(tensor)
