"""What ``from_pretrained`` needs of a Transformers model beside its weights.

Nothing here imports Transformers: a model is known by its ``config``.
"""

from __future__ import annotations

import copy
import json
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from keepstep.format.secrets import masked
from keepstep.torch.stacks.private import fsdp
from keepstep.torch.state.kinds import unwrapped
from keepstep.torch.state.objects import State

RECIPE = "pretrained"
"""The key under which a checkpoint has it."""
_texts: WeakKeyDictionary[Any, tuple[str, dict[str, str]]] = WeakKeyDictionary()
"""For each model, its settings and its JSON files. Making those takes several milliseconds."""


def recipes_in(state: State) -> dict[str, dict[str, Any]]:
    """Return the recipe of each Transformers model in ``state``, by name."""
    recipes: dict[str, dict[str, Any]] = {}
    for name, value in state.items():
        if isinstance(model := unwrapped(value), fsdp.wrapper_classes()):
            model = model.module
        if isinstance(model, torch.nn.Module) and not getattr(model, "peft_config", None):
            with suppress(TypeError, ValueError):  # A config that is not JSON must not fail a save.
                recipes |= {name: recipe_of(model)} if _has_config(model) else {}
    return recipes


def recipe_of(model: Any) -> dict[str, Any]:
    """Return the model's JSON files by name, as they are now, and its tied weights."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    settings = repr([getattr(model, "dtype", None), *map(_settings_of, configs)])
    if _texts.get(model, ("",))[0] != settings:
        _texts[model] = settings, without_secrets(_json_files(model))
    return {"texts": _texts[model][1], "tied": getattr(model, "all_tied_weights_keys", {})}


def without_secrets(files: dict[str, str]) -> dict[str, str]:
    documents = {name: json.loads(text) for name, text in files.items()}
    clean = {name: masked(document) for name, document in documents.items()}
    return {
        n: files[n] if clean[n] is documents[n] else json.dumps(clean[n], indent=2) for n in files
    }


def _has_config(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "to_json_string")


def _settings_of(config: Any) -> Any:
    if not hasattr(config, "to_json_string"):
        return config
    return {name: _settings_of(value) for name, value in vars(config).items()}


def _json_files(model: Any) -> dict[str, str]:
    found = {}
    if _has_config(model):
        config = copy.deepcopy(model.config)
        # fully_shard gives the model a subclass of its own.
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = getattr(model, "dtype", None)
        found["config.json"] = config.to_json_string()
    if hasattr(getattr(model, "generation_config", None), "to_json_string"):
        found["generation_config.json"] = model.generation_config.to_json_string()
    return found
