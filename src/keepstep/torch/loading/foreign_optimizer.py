"""Checking another program's optimizer or scheduler state, which names no class and no shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from keepstep._log import warn_for_all
from keepstep.format.encode import Node
from keepstep.format.source import Source
from keepstep.format.trees import Form, children, form_of, mapping_of
from keepstep.interop.mismatch import Difference, listed
from keepstep.torch.state import optimizers
from keepstep.torch.state.tensors import read_value

_SLOTS = {
    "Adam": {"exp_avg", "exp_avg_sq"},
    "AdamW": {"exp_avg", "exp_avg_sq"},
    "RAdam": {"exp_avg", "exp_avg_sq"},
    "SparseAdam": {"exp_avg", "exp_avg_sq"},
    "NAdam": {"exp_avg", "exp_avg_sq", "mu_product"},
    "Adamax": {"exp_avg", "exp_inf"},
    "Adadelta": {"square_avg", "acc_delta"},
    "Adagrad": {"sum"},
    "ASGD": {"ax"},
    "RMSprop": {"square_avg"},
    "Rprop": {"prev", "step_size"},
}
"""The keys that each of torch's optimizers needs in the state of a parameter that has any."""
_PER_ELEMENT = {"momentum_buffer", "variance"}.union(*_SLOTS.values()) - {"mu_product"}
_BY_RELEASE = {"verbose", "default_min_lr", "mode_worse", "anneal_func", "scale_fn", "use_beta1"}
"""The keys that a scheduler has or lacks depending on the release of torch."""


def match_optimizer(
    source: Source,
    owner: str,
    saved: Mapping[str, Node],
    optimizer: Optimizer,
    parameters: Mapping[str, torch.Tensor],
) -> tuple[list[list[Any]], list[Difference]]:
    """Do what ``optimizers.match`` does, for a plain state dict.

    A parameter that never had a gradient has no state, and so always fits.
    """
    groups = read_value(source, saved["param_groups"])
    states = {key: mapping_of(n) or {} for key, n in (children(saved["state"]) or {}).items()}
    if cause := other_kind(groups, states.values(), optimizer) or _other_counts(groups, optimizer):
        return [], [Difference(owner, cause)]
    ids = [_in_live_order(*pair) for pair in zip(groups, optimizer.param_groups, strict=True)]
    names, labels, forms = optimizers.first_names(parameters), {}, {}
    for number, (keys, group) in enumerate(zip(ids, optimizer.param_groups, strict=True)):
        for place, (key, parameter) in enumerate(zip(keys, group["params"], strict=True)):
            # A number is a position, so it gets the name of the parameter that is there now.
            named = key if isinstance(key, str) else names.get(id(parameter))
            labels[key] = label = named or f"#{number}.{place}"
            found = {slot: form_of(source.manifest, n) for slot, n in states.get(key, {}).items()}
            forms[label] = _parameter_form(found, optimizer, parameter)
    labelled = [[labels[key] for key in keys] for keys in ids]
    order, differences = optimizers.match(owner, optimizer, labelled, forms, parameters)
    keys_of = {label: key for key, label in labels.items()}
    return [[keys_of.get(label) for label in each] for each in order], differences


def complete_groups(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Return ``saved``, with the options that an older torch lacked taken from the live groups."""
    groups = []
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        groups.append({**live, **group})
        if "capturable" in live and all(parameter.is_cpu for parameter in live["params"]):
            groups[-1]["capturable"] = live["capturable"]  # It is an error on the CPU.
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        _keep_own_decay(saved["param_groups"], groups, optimizer)
    return {**saved, "param_groups": groups}


def _keep_own_decay(
    saved: list[dict[str, Any]], groups: list[dict[str, Any]], optimizer: Optimizer
) -> None:
    """Keep the script's ``weight_decay`` if the state may be Adam's and goes to AdamW, or back.

    The two have the same state, but apply weight decay differently.
    """
    kinds, flag = ("Adam", "AdamW"), "decoupled_weight_decay"
    doubts = []
    for theirs, group, live in zip(saved, groups, optimizer.param_groups, strict=True):
        ours = isinstance(optimizer, torch.optim.AdamW) or bool(live.get(flag))
        decays = theirs.get("weight_decay") or live["weight_decay"]
        if theirs.get(flag, ours) != ours:
            doubts.append(f"{kinds[not ours]}'s state goes into an {kinds[ours]}")
        elif flag not in theirs and decays:
            doubts.append(f"a state that may be Adam's or AdamW's goes into an {kinds[ours]}")
        else:
            continue
        group.update((key, live[key]) for key in ("weight_decay", flag) if key in live)
    if doubts:
        warn_for_all(
            f"{doubts[0]}. The two apply weight decay differently, so the script's "
            "weight_decay is kept"
        )


def other_scheduler(saved: Mapping[str, Node], live: Mapping[str, Any], kind: type) -> str | None:
    """Return why ``saved`` is not a state of the live scheduler, which would load anything."""
    lacking, extra = (
        sorted(key for key in a.keys() - b.keys() - _BY_RELEASE if not key.startswith("_"))
        for a, b in ((live, saved), (saved, live))
    )
    if (lacking and extra) or (_is_torchs(kind) and (lacking or extra)):
        return _not_of(kind, lacking, extra)
    rates = children(saved.get("base_lrs"))
    if rates is not None and "base_lrs" in live and len(rates) != len(live["base_lrs"]):
        return f"{len(rates)} parameter groups in the checkpoint, {len(live['base_lrs'])} here"
    return None


def other_kind(
    groups: list[dict[str, Any]], states: Collection[Mapping[str, Node]], optimizer: Optimizer
) -> str | None:
    kind = type(optimizer)
    theirs = _numeric(groups[0]) - set(optimizers.SET_BY_SCHEDULERS)
    ours = _numeric(getattr(optimizer, "defaults", {}))
    lacking, extra = ours - groups[0].keys(), theirs - optimizer.param_groups[0].keys()
    if lacking and extra:
        return _not_of(kind, sorted(lacking), sorted(extra))
    needed = _SLOTS.get(kind.__name__, set()) if _is_torchs(kind) else set()
    for state in filter(None, states):
        if lacking := needed - state.keys():
            return _not_of(kind, sorted(lacking), [])
    return None


def _other_counts(groups: list[dict[str, Any]], optimizer: Optimizer) -> str | None:
    there, here = ([len(g["params"]) for g in each] for each in (groups, optimizer.param_groups))
    if len(there) != len(here):
        return f"{len(there)} parameter groups in the checkpoint, {len(here)} here"
    if there != here:
        counts = [" + ".join(map(str, each[:8])) for each in (there, here)]
        return f"it trains {counts[0]} parameters in the checkpoint, and {counts[1]} here"
    return None


def _in_live_order(saved: dict[str, Any], live: dict[str, Any]) -> list[Any]:
    """Return a saved group's keys in the live order, by name if the optimizer keeps names."""
    keys = dict(zip(saved.get("param_names", ()), saved["params"], strict=False))
    names = live.get("param_names", ())
    if len(keys) == len(saved["params"]) and keys.keys() == set(names):
        return [keys[name] for name in names]
    return list(saved["params"])


def _parameter_form(
    slots: Mapping[str, Form | None], optimizer: Optimizer, parameter: torch.Tensor
) -> Form | None:
    """Infer the dtype and shape of the parameter that a state belongs to, as far as it shows."""
    here = optimizers.form(parameter)
    forms = {slot: form for slot, form in slots.items() if form is not None}
    if here is None:
        return None
    if "func_evals" in slots and "d" in forms:  # LBFGS keeps one vector for all parameters.
        total = sum(each.numel() for each in optimizers.parameters_of(optimizer))
        return None if forms["d"][1] == (total,) else (here[0], forms["d"][1])
    if "row_var" in forms and "col_var" in forms:
        return here[0], forms["row_var"][1][:-1] + forms["col_var"][1][-1:]
    alike = [form for slot, form in forms.items() if slot in _PER_ELEMENT]
    if not alike:  # Unknown slots: only a shape that they all share tells anything.
        shapes = {shape for _, shape in forms.values() if len(shape) == len(here[1]) > 1}
        return (here[0], shapes.pop()) if len(shapes) == 1 else None
    dtype, shape = next((form for form in alike if form != here), here)
    # Other libraries keep float32 state beside weights of half precision.
    return dtype.split()[-1] if _is_torchs(type(optimizer)) else here[0], shape


def _numeric(options: Mapping[str, Any]) -> set[str]:
    numeric = {key for key, value in options.items() if type(value) in (int, float, tuple, list)}
    return numeric - {"params", "param_names"}


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _not_of(kind: type, lacking: list[str], extra: list[str]) -> str:
    signs = [
        f"{verb} {listed(keys, 3)}" for verb, keys in (("has", extra), ("lacks", lacking)) if keys
    ]
    return (
        f"a {kind.__name__} here, but another kind in the checkpoint, which {' and '.join(signs)}"
    )
