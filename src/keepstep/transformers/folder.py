"""Exports a checkpoint as a folder for ``from_pretrained``, one tensor at a time."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from keepstep._arguments import argument_error
from keepstep.errors import ArgumentError
from keepstep.format.decode import members
from keepstep.format.dtypes import byte_count
from keepstep.format.encode import Node
from keepstep.format.manifest import ObjectEntry
from keepstep.format.trees import plain_value
from keepstep.interop.export import weights, write_safetensors
from keepstep.interop.mismatch import listed
from keepstep.policy.retention import Best
from keepstep.rundir.lookup import checked_best, read_newest
from keepstep.rundir.reader import CheckpointReader
from keepstep.storage import open_storage
from keepstep.storage.atomic_output import atomic_output, local_path
from keepstep.torch.pretrained import without_secrets
from keepstep.trainers.init_from import writer_of
from keepstep.transformers.pretrained import FRAMEWORK, RECIPE


def export(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    best: str | Best | None = None,
    max_shard_size: int | str = "5GB",
    name: str | None = None,
    config: Any = None,
) -> None:
    """Write a checkpoint, or a run's newest good one, as a folder for ``from_pretrained``.

    It holds the model, or with PEFT its adapters, and the Trainer's tokenizer. One process can
    export the checkpoint of any job, and holds one tensor at a time.

    Args:
        path: A checkpoint or a run: a Trainer's, or a ``Run``'s with such a model in its state.
        output: The folder to write. It must not exist.
        best: A metric. The run's checkpoint with the best value is written. That is also the
            default for a run that was trained with ``load_best_model_at_end``.
        max_shard_size: A larger model is written as several files with an index.
        name: The model's name in a ``Run``'s state, if that has several.
        config: A model's ``config``, to write in place of the checkpoint's.
    """
    storage, target = open_storage(path, "path"), local_path(output, "output")
    if config is not None and not hasattr(config, "to_json_string"):
        raise argument_error("config", "a Transformers model's config", config, of_type=True)
    try:
        _split({"a": 1, "b": 1}, max_shard_size)
    except (TypeError, ValueError):
        accepted = 'a number of bytes, or a size such as "5GB"'
        raise argument_error("max_shard_size", accepted, max_shard_size) from None
    best = checked_best(best) or read_newest(storage, _trainers_best)
    read_newest(storage, partial(_write, target, max_shard_size, name, config), best)


def _trainers_best(stored: CheckpointReader) -> Best | None:
    """Return the rule that a run with ``load_best_model_at_end`` was trained with.

    Return None if the user named one checkpoint, or if the run has not evaluated yet.
    """
    if writer_of(stored) != FRAMEWORK or not stored.folder:
        return None
    node = (members(stored.manifest.objects[RECIPE].tree) or {}).get("best")
    # Earlier evaluations are not in this checkpoint's metrics, but are in the Trainer's state.
    state = members(stored.manifest.ranks[0]["trainer"]["records"]["state"]) or {}
    has_best = node is not None and state.get("best_metric") is not None
    return Best(*plain_value(stored, node)) if has_best else None


def _write(
    target: Path, limit: int | str, name: str | None, config: Any, stored: CheckpointReader
) -> None:
    stored.check_files()
    name, recipe = _model_in(stored, name)
    texts = plain_value(stored, recipe.get("texts", {}))
    if config is not None:
        texts["config.json"] = config.to_json_string()
    texts = without_secrets(texts)  # Earlier releases stored them.
    if not recipe and config is None:
        raise ArgumentError(
            f"{stored.where} does not hold the config of {name}. Give config=model.config"
        )
    if "adapters" in recipe:
        files = {
            file: weights(stored, {file: ObjectEntry("module", "", tree)})
            for file, tree in recipe["adapters"].items()
        }
    else:
        files, index = _in_shards(stored, _untied(stored, name, recipe), limit)
        texts |= {"model.safetensors.index.json": index} if len(files) > 1 else {}
    with atomic_output(target) as (draft,):
        for file, node in recipe.get("files", {}).items():
            _path_inside(draft, file).write_bytes(plain_value(stored, node))
        for file, text in texts.items():
            _path_inside(draft, file).write_text(text, encoding="utf-8")
        for file, leaves in files.items():
            with _path_inside(draft, file).open("xb") as stream:
                write_safetensors(stored, leaves, stream)


def _model_in(stored: CheckpointReader, name: str | None) -> tuple[str, dict[str, Node]]:
    """Return the name of the model to export, and its recipe, which may be empty."""
    objects, ranks = stored.manifest.objects, stored.manifest.ranks
    if writer_of(stored) == FRAMEWORK:
        recipes = {"model": objects[RECIPE].tree}
    else:
        recipes = (members(ranks[0]) or {}).get(RECIPE, {}) if ranks else {}
    modules = [each for each, entry in objects.items() if entry.kind == "module"]
    found = [name] if name is not None else list(recipes) or modules
    if len(found) != 1 or found[0] not in modules:
        raise ArgumentError(
            f"it is not clear which model of {stored.where} to export: it holds "
            f"{listed(modules) if modules else 'none'}. Say which, with name="
        )
    return found[0], members(recipes.get(found[0], {})) or {}


def _untied(stored: CheckpointReader, name: str, recipe: Mapping[str, Node]) -> dict[str, str]:
    """Return each weight's leaf by key, without those that ``from_pretrained`` ties again."""
    leaves = weights(stored, {name: stored.manifest.objects[name]})
    where = {key: stored.manifest.stored_name(leaf) for key, leaf in leaves.items()}
    tied = plain_value(stored, recipe.get("tied", {}))
    return {key: leaf for key, leaf in leaves.items() if where[key] != where.get(tied.get(key))}


def _in_shards(
    stored: CheckpointReader, leaves: Mapping[str, str], limit: int | str
) -> tuple[dict[str, dict[str, str]], str]:
    """Return the leaves of each file, and the text of their index."""
    sizes = {key: byte_count(*stored.manifest.tensor(leaf)[:2]) for key, leaf in leaves.items()}
    split = _split(sizes, limit)
    files = {
        file: {key: leaves[key] for key in keys} for file, keys in split.filename_to_tensors.items()
    }
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    return files, json.dumps(index, indent=2)


def _split(sizes: dict[str, int], limit: int | str) -> Any:
    from huggingface_hub import split_state_dict_into_shards_factory

    return split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )


def _path_inside(folder: Path, name: str) -> Path:
    """Return the path of ``name`` in ``folder``. The name is from a file, and must not escape."""
    path = folder.joinpath(*(part for part in name.split("/") if part.strip(".")))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
