"""The recipe in each of a Trainer's checkpoints, from which ``export`` needs no model.

It has the model's JSON files, its tied weights or its adapters, and the tokenizer's files.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sized
from pathlib import Path
from typing import Any

from keepstep._log import warn_for_all
from keepstep.policy.retention import Best
from keepstep.torch.pretrained import recipe_of, without_secrets
from keepstep.torch.stacks import modules
from keepstep.transformers.state import changes_embeddings, has_adapters, plain_model

FRAMEWORK = "transformers"
RECIPE = "pretrained"
"""The name of the checkpoint's object that says which files to export."""
_OF_TOKENIZERS = ("special_tokens_map", "chat_template", "padding_side", "model_max_length")


class Recipe:
    """Describes a Trainer's model and tokenizer as they are at each save."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._made_from = ""

    def of(self, trainer: Any) -> dict[str, Any]:
        model = plain_model(trainer)
        recipe = _with_adapters(model) if has_adapters(model) else recipe_of(model)
        if best := best_rule(trainer.args):
            recipe["best"] = best.metric, best.mode
        if hasattr(processor := trainer.processing_class, "save_pretrained"):
            recipe["files"] = self._files_of(processor)
        return recipe

    def _files_of(self, processor: Any) -> dict[str, bytes]:
        """Return what ``save_pretrained`` writes. That is slow, so it runs only after a change."""
        tokenizer = getattr(processor, "tokenizer", processor)
        size = len(tokenizer) if isinstance(tokenizer, Sized) else None
        now = repr([id(processor), size, *(getattr(tokenizer, x, None) for x in _OF_TOKENIZERS)])
        if now != self._made_from:
            self._made_from, self._files = now, {}
            try:
                with tempfile.TemporaryDirectory(prefix="keepstep-") as folder:
                    processor.save_pretrained(folder)
                    paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
                    self._files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths}
            except Exception as error:  # A resume does not need them, so the save goes on.
                warn_for_all(f"exports will lack the tokenizer: save_pretrained raised {error!r}")
        return self._files


def best_rule(arguments: Any) -> Best | None:
    """Return the rule that keeps the checkpoint which ``load_best_model_at_end`` loads."""
    if not arguments.load_best_model_at_end:
        return None
    metric = "eval_" + (arguments.metric_for_best_model or "loss").removeprefix("eval_")
    return Best(metric, "max" if arguments.greater_is_better else "min")


def _with_adapters(model: Any) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    prefix = "" if type(model).__module__.startswith("peft.") else "base_model.model."
    texts, files, too = {}, {}, changes_embeddings(model)
    for adapter, config in model.peft_config.items():
        folder = "" if adapter == "default" else f"{adapter}/"
        before = dict(vars(config))
        try:
            # These are the model's own tensors under other names, and so take no more space.
            state = get_peft_model_state_dict(
                model, modules.state_dict(model), adapter, save_embedding_layers=too
            )
            settings = config.to_dict() | {"inference_mode": True}
        finally:  # For AdaLoRA, PEFT has rewritten the config to match those names.
            vars(config).update(before)
        named = {prefix + key: tensor for key, tensor in state.items()}
        files[f"{folder}adapter_model.safetensors"] = named
        texts[f"{folder}adapter_config.json"] = json.dumps(settings, indent=2, default=_as_json)
    return {"texts": without_secrets(texts), "adapters": files}


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else sorted(value)
