"""Works out the objects, the training progress and the config in another program's checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from keepstep._arguments import is_bare_number
from keepstep.errors import CorruptCheckpointError
from keepstep.format.config import plain_config
from keepstep.format.decode import members
from keepstep.format.encode import Node
from keepstep.format.manifest import ObjectEntry
from keepstep.format.trees import children, form_of, is_tensor, mapping_of, plain_value
from keepstep.interop import roles
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint, ForeignProgress
from keepstep.interop.foreign.detect import MINDSPORE
from keepstep.interop.foreign.discover import TRAINER_STATE, is_of_accelerate
from keepstep.interop.foreign.filenames import Name
from keepstep.interop.roles import OTHER, as_entry, discover

_EPOCHS = ("epoch", "epoch_num", "current_epoch", "cur_epoch", "last_epoch", "start_epoch")
_STEPS = ("global_step", "step", "step_num", "iteration", "iter", "iter_num")
_CONFIGS = ("config", "args", "hyper_parameters", "hparams", "cfg", "opt", "opts", "options")
_MOST_EPOCHS = 4999
"""An unlabelled number in a file name counts steps, and not epochs, if it is larger than this."""
_BOOKKEEPING = ("meta", "metadata", "state", "progress", TRAINER_STATE)
_MINDSPORE_OPTIMIZER = re.compile(
    r"(moments?[12]?|accum|vhat|adam_[mv]|lamb_[mv]|mean_square|mean_grad|stat|linear|exp_avg\w*)\."
    r"|(global_step|(\w+_)?learning_rate\w*|momentum|beta[12]_power|step|scale_sense|loss_scale)$"
)


def describe(foreign: ForeignCheckpoint, name: Name, config_file: dict[str, Any] | None) -> None:
    """Give ``foreign`` its entries, its progress and its config."""
    top = members(foreign.tree) or {}
    objects = discover(foreign.tree, name.series)
    values = {label.rpartition(".")[2]: entry.tree for label, entry in objects.items()} | top
    for holder in _BOOKKEEPING:
        values = (mapping_of(values.get(holder)) or {}) | values
    epoch, step = _first_number(foreign, values, _EPOCHS), _first_number(foreign, values, _STEPS)
    progress = _with_name(epoch, step, name)
    if foreign.layout == MINDSPORE:
        objects = _mindspore_entries(foreign, top, name.series) or objects
    elif "pytorch-lightning_version" in top and "state_dict" in objects:
        foreign.layout, progress = "Lightning", _lightning_progress(foreign, top, progress)
        objects["state_dict"] = as_entry(top["state_dict"], roles.LIGHTNING_MODULE)
    elif TRAINER_STATE in top and len(foreign.files) > 1:
        foreign.layout = "Trainer"
        if step is None:
            raise CorruptCheckpointError(
                f"the trainer_state.json of {foreign.where} has no global_step"
            )
    elif is_of_accelerate(foreign.where):
        foreign.layout = "Accelerate"
    weights = [label for label, entry in objects.items() if entry.type == roles.WEIGHTS]
    if len(weights) == 1 and any("adapter_model." in file for file in foreign.files):
        objects[weights[0]] = as_entry(objects[weights[0]].tree, roles.ADAPTER)
    configs = [key for key in _CONFIGS if _is_config(values.get(key))][:1]
    counts = [
        key for key in (*_EPOCHS, *_STEPS) if _first_number(foreign, values, [key]) is not None
    ]
    objects = {
        label: entry._replace(type=OTHER) if _are_scores(foreign, entry) else entry
        for label, entry in objects.items()
        if label not in (*configs, *counts)
    }
    config = _config(foreign, values[configs[0]]) if configs else plain_config(config_file)
    foreign.describe(objects, progress, config)


def _are_scores(foreign: ForeignCheckpoint, entry: ObjectEntry) -> bool:
    """Return whether an entry that looks like weights is only a dict of scalars, such as losses."""
    forms = (form_of(foreign.manifest, node) for node in (members(entry.tree) or {}).values())
    is_plain = entry.type == roles.WEIGHTS and "metadata" not in entry.tree
    return is_plain and all(form and not form[1] for form in forms)


def _first_number(
    foreign: ForeignCheckpoint, values: dict[str, Node], keys: Iterable[str]
) -> float | None:
    for node in (values[key] for key in keys if key in values):
        form = form_of(foreign.manifest, node)
        if children(node) is None and (form is None or math.prod(form[1]) == 1):
            value = plain_value(foreign, node)
            value = value.item() if isinstance(value, np.ndarray | np.generic) else value
            if isinstance(value, str) and is_bare_number(value):
                value = float(value)
            if type(value) in (int, float) and 0 <= value < 2**53:
                return float(value)
    return None


def _with_name(epoch: float | None, step: float | None, name: Name) -> ForeignProgress:
    steps = name.step if step is None else int(step)
    named = name.number if name.epoch is None and name.number != steps else name.epoch
    if name.number is not None and name.number > _MOST_EPOCHS and epoch is None:
        named, steps = None, name.number if steps is None else steps
    # A script that counts from 0 often adds the 1 only in the name.
    if epoch is None or (named == epoch + 1 and name.step_in_epoch is None):
        epoch = named
    if epoch is None:
        return ForeignProgress(None, steps)
    done = math.floor(epoch + 1e-9)
    # MindSpore names the epoch that is under way, and the step within it.
    if name.step_in_epoch is not None and steps and done and steps > done * name.step_in_epoch:
        return ForeignProgress(done - 1, steps, mid_epoch=True)
    return ForeignProgress(done, steps, mid_epoch=epoch - done > 1e-9)


def _lightning_progress(
    foreign: ForeignCheckpoint, top: dict[str, Node], stated: ForeignProgress
) -> ForeignProgress:
    """Read Lightning's loop state. Its ``epoch`` is the one under way, even at the epoch's end."""
    try:
        loop = top["loops"]["fit_loop"]
        epochs = plain_value(foreign, loop["epoch_progress"]["current"])
        at_end = loop["epoch_loop.batch_progress"]["is_last_batch"] is True
        done = int(epochs["ready"] if at_end else epochs["processed"])
        return ForeignProgress(done, stated.step, mid_epoch=epochs["ready"] > done)
    except (LookupError, TypeError):  # Releases without loops stored the count of epochs done.
        return stated


def _mindspore_entries(
    foreign: ForeignCheckpoint, top: dict[str, Node], name: str
) -> dict[str, ObjectEntry]:
    """Split MindSpore's flat list into the network, its optimizer, and the appended values."""
    weights, optimizer, others = {}, {}, {}
    for key, node in top.items():
        form, found = form_of(foreign.manifest, node), _MINDSPORE_OPTIMIZER.match(key)
        # A layer may be called `linear`, too: an optimizer's slot is followed by a weight's name.
        if found and (found[2] or key[found.end() :] in top):
            optimizer[key] = node
        elif form is not None and (form[1] or "." in key):
            weights[key] = node
        else:
            others[key] = as_entry(node)
    if not weights:
        return {}
    # No torch optimizer can use the slots. As a list, they are never mistaken for weights.
    slots = [{key: node} for key, node in optimizer.items()]
    rest = {"optimizer": ObjectEntry("value", "MindSpore optimizer", slots)} if slots else {}
    return {**others, **rest, name: as_entry(weights, roles.CELL)}


def _is_config(node: Node) -> bool:
    return as_entry(node).type == OTHER and bool(mapping_of(node))


def _config(foreign: ForeignCheckpoint, node: Node) -> dict[str, Any] | None:
    small = {key: item for key, item in (mapping_of(node) or {}).items() if not is_tensor(item)}
    return plain_config({key: plain_value(foreign, item) for key, item in small.items()})
