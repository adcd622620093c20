"""``keepstep show``."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from keepstep.cli import output
from keepstep.cli.output import JsonOption, PathArgument
from keepstep.engine.catalog import Checkpoint
from keepstep.engine.reader import Stored
from keepstep.engine.recovery import read_newest
from keepstep.format.decode import leaf_names
from keepstep.format.dtypes import byte_count
from keepstep.format.manifest import Manifest, ObjectEntry
from keepstep.storage.local import LocalStorage


def show(
    path: PathArgument,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Describe a checkpoint; of a run, the newest healthy one. Tensor data is not read."""
    stored = read_newest(LocalStorage(path, "PATH"), _with_files_checked)
    manifest = stored.manifest
    checkpoint = Checkpoint.of(manifest, stored.where)
    objects = {name: _describe(manifest, entry) for name, entry in manifest.objects.items()}
    if as_json:
        details = {"config": manifest.summary.config, "not_finite": manifest.not_finite}
        output.say_json({**output.as_json(checkpoint), **details, "objects": objects})
        return
    facts = {
        "path": checkpoint.path,
        "step": checkpoint.step,
        "epochs done": checkpoint.epoch,
        "saved": f"{output.time_text(checkpoint.created)} ({checkpoint.reason})",
        "size": output.size_text(checkpoint.size),
        "metrics": output.metrics_text(checkpoint),
        "config": json.dumps(c, ensure_ascii=False) if (c := manifest.summary.config) else "",
        "not finite": ", ".join(manifest.not_finite[:5]),
    }
    output.say_table((name, fact) for name, fact in facts.items() if fact != "")
    output.say()
    rows = [
        (name, o["type"], len(o["tensors"]), output.size_text(o["size"]))
        for name, o in objects.items()
    ]
    output.say_table([("object", "type", "tensors", "size"), *rows], right=(2, 3))
    if tensors:
        output.say()
        listed = [
            (name, t["dtype"], list(t["shape"]), f"tied to {t['tied_to']}" if t["tied_to"] else "")
            for described in objects.values()
            for name, t in described["tensors"].items()
        ]
        output.say_table([("tensor", "dtype", "shape", ""), *listed])


def _with_files_checked(stored: Stored) -> Stored:
    stored.check_files()
    return stored


def _describe(manifest: Manifest, entry: ObjectEntry) -> dict[str, Any]:
    forms = {name: manifest.tensor(name) for name in leaf_names(entry.tree)}
    own = (form for name, form in forms.items() if name not in manifest.aliases)
    return {
        "kind": entry.kind,
        "type": entry.type,
        "size": sum(byte_count(form.dtype, form.shape) for form in own),
        "tensors": {
            name: {"dtype": form.dtype, "shape": form.shape, "tied_to": manifest.aliases.get(name)}
            for name, form in forms.items()
        },
    }
