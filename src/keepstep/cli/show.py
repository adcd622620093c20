"""``keepstep show``: describes one checkpoint of any known format."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any

import typer

from keepstep._units import size_text, time_text
from keepstep.cli import common
from keepstep.cli.common import JsonOption
from keepstep.cli.ls import metrics_text, summary_json
from keepstep.cli.opening import AnyCheckpoint, BestOption, TrustedOption, read_any
from keepstep.format.decode import leaf_names
from keepstep.format.dtypes import byte_count
from keepstep.format.source import Source
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.rundir.catalog import Checkpoint


def show(
    path: AnyCheckpoint,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    best: BestOption = None,
    trusted: TrustedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Describe a checkpoint in any known format. Given a folder, take its newest healthy one."""
    source = read_any(path, trusted, _with_files_checked, best)
    manifest = source.manifest
    objects = {name: _describe(source, name) for name in manifest.objects}
    data, facts = (
        _foreign_facts(source) if isinstance(source, ForeignCheckpoint) else _keepstep_facts(source)
    )
    if as_json:
        details = {"config": manifest.summary.config, "not_finite": manifest.not_finite}
        common.say_json({**data, **details, "objects": objects})
        return
    facts |= {
        "config": json.dumps(c, ensure_ascii=False) if (c := manifest.summary.config) else "",
        "not finite": ", ".join(manifest.not_finite[:5]),
    }
    common.say_table((name, fact) for name, fact in facts.items() if fact != "")
    common.say()
    rows = [
        (name, o["type"], len(o["tensors"]), size_text(o["size"])) for name, o in objects.items()
    ]
    common.say_table([("object", "type", "tensors", "size"), *rows], right=(2, 3))
    if tensors:
        common.say()
        listed = [
            (name, t["dtype"], list(t["shape"]), f"tied to {t['tied_to']}" if t["tied_to"] else "")
            for described in objects.values()
            for name, t in described["tensors"].items()
        ]
        common.say_table([("tensor", "dtype", "shape", ""), *listed])


def _with_files_checked(source: Source) -> Source:
    source.check_files()
    return source


def _keepstep_facts(source: Source) -> tuple[dict[str, Any], dict[str, object]]:
    """Return the facts of a keepstep checkpoint: for ``--json``, and for the table."""
    checkpoint = Checkpoint.of(source.manifest, source.where)
    ranks = source.manifest.world_size
    return {**summary_json(checkpoint), "format": "keepstep", "world_size": ranks}, {
        "path": checkpoint.path,
        "step": checkpoint.step,
        "epochs done": checkpoint.epoch,
        "saved": f"{time_text(checkpoint.created)} ({checkpoint.reason})",
        "size": size_text(checkpoint.size),
        "ranks": ranks if ranks > 1 else "",
        "metrics": metrics_text(checkpoint),
    }


def _foreign_facts(held: ForeignCheckpoint) -> tuple[dict[str, Any], dict[str, object]]:
    progress, size = held.progress, sum(map(os.path.getsize, held.files))
    created = max(map(os.path.getmtime, held.files))
    data = {"path": held.where, "format": held.layout, "files": held.files, **vars(progress)}
    return {**data, "created": created, "size": size, "metrics": {}}, {
        "path": held.where,
        "format": held.layout,
        "step": "" if progress.step is None else progress.step,
        "epochs done": "not known" if progress.epoch is None else progress.epoch,
        "saved": time_text(created),
        "size": size_text(size),
    }


def _describe(source: Source, owner: str) -> dict[str, Any]:
    manifest, entry = source.manifest, source.manifest.objects[owner]
    forms = {name: manifest.tensor(name) for name in leaf_names(entry.tree)}
    own = (form for name, form in forms.items() if name not in manifest.aliases)

    def shown(name: str | None) -> str | None:
        """Name a tensor of another program's checkpoint by its path in the file."""
        return name.partition("/")[2] if name and isinstance(source, ForeignCheckpoint) else name

    return {
        "kind": entry.kind,
        "type": entry.type,
        "size": sum(byte_count(form.dtype, form.shape) for form in own),
        "tensors": {
            shown(name): {
                "dtype": form.dtype,
                "shape": form.shape,
                "tied_to": shown(manifest.aliases.get(name)),
            }
            for name, form in forms.items()
        },
    }
