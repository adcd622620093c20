"""Reading the folder that the ``EMAModel`` of diffusers writes, as in a hook of ``save_state``.

The folder holds the averages as a model's weights, and the counters in that model's config. The
object's own state dict has a list, in the order of the model's parameters.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.nn import Module

from keepstep.format.decode import members
from keepstep.format.manifest import ObjectEntry
from keepstep.format.trees import form_of
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint

_AVERAGES, _COUNT = "shadow_params", "optimization_step"


def entries_for(
    live: Any, foreign: ForeignCheckpoint, state: Mapping[str, Any]
) -> dict[str, ObjectEntry]:
    """Return the entries that fit such an object, each in the form of its state dict."""
    if not {_AVERAGES, _COUNT} <= getattr(live, "__dict__", {}).keys():
        return {}
    shapes, own, found = [tuple(x.shape) for x in live.shadow_params], live.state_dict(), {}
    modules = (each for each in state.values() if isinstance(each, Module))
    orders = [[name for name, _ in module.named_parameters()] for module in modules]
    for label, config in _configs(foreign).items():
        weights = members((entry := foreign.manifest.objects[label]).tree) or {}
        for order in orders:
            nodes = [weights[name] for name in order if name in weights]
            forms = (form_of(foreign.manifest, each) for each in nodes)
            if [form and form[1] for form in forms] == shapes:
                counters = {key: config[key] for key in own if key in config}
                found[label] = entry._replace(tree={**counters, _AVERAGES: nodes})
    return found


def _configs(foreign: ForeignCheckpoint) -> dict[str, dict[str, Any]]:
    """Return the config of each entry that is an average's folder."""
    found = {}
    for folder in sorted(set(map(os.path.dirname, foreign.files))):
        if (label := os.path.basename(folder)) in foreign.manifest.objects:
            with suppress(OSError, ValueError), open(os.path.join(folder, "config.json")) as file:
                if isinstance(config := json.load(file), dict) and _COUNT in config:
                    found[label] = config
    return found
