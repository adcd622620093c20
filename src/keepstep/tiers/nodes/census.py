"""Works out which checkpoints are whole across the nodes, from what each node has.

Two folders of one name are parts of one checkpoint only if their manifests are equal. So a node
that has missed some launches never adds its files to a later checkpoint of the same step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from keepstep.errors import CorruptCheckpointError, KeepstepError
from keepstep.format.checksums import digest
from keepstep.format.manifest import MANIFEST, Summary
from keepstep.format.manifest_json import parse_summary
from keepstep.rundir import catalog, rollback
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.reader import manifest_text, read_manifest
from keepstep.rundir.rollback import Rollback
from keepstep.storage.base import Storage, join

Json = Any
Part = tuple[int, str]
"""A node's leader, and a folder there."""


def inventory(storage: Storage) -> Json:
    """Describe one node's directory."""
    tip, folders = RunTip.of(storage), {}
    for folder in catalog.folders(storage):
        folders[folder] = found = dict[str, Json](files=storage.list(folder), manifest=None)
        try:
            if catalog.was_committed(storage, folder):
                text = manifest_text(storage, folder)
                summary = parse_summary(text, storage.locate(join(folder, MANIFEST)))
                found["manifest"] = [summary.launch, summary.created, digest(text)]
        except CorruptCheckpointError:
            found["is_damaged"] = True
    record = tip.record
    return {
        "where": storage.root,
        "run": tip.lineage.run,
        "freshness": [tip.launch, record.heard if record else 0, bool(record and record.exited)],
        "rollbacks": rollback.read_rollbacks(storage),
        "folders": folders,
    }


def files_of(storage: Storage, folder: str) -> list[str]:
    """Return the files that a checkpoint needs. Empty, if its reader will report it as damaged."""
    try:
        return list(read_manifest(storage, folder).files)
    except CorruptCheckpointError:
        return []


@dataclass
class Census:
    """What the nodes have together."""

    order: list[int]
    """The leaders, by how recent the history on their nodes is."""
    strays: set[Part] = field(default_factory=set)
    """The folders that are no part of a whole checkpoint."""
    undone: set[Part] = field(default_factory=set)
    """The strays that a rollback has undone. They are set aside, and not deleted."""
    whole: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    """The checkpoints that were committed, and lack the files of a node. Oldest first."""


def versions(nodes: Mapping[int, Json]) -> dict[tuple[str, int, float, str], list[int]]:
    """Return the nodes that have each manifest: by folder, launch, time and hash."""
    holders = defaultdict(list)
    for leader, node in nodes.items():
        for folder, found in node["folders"].items():
            if found["manifest"] is not None:
                launch, created, hashed = found["manifest"]
                holders[folder, launch, created, hashed].append(leader)
    return holders


def take(
    nodes: Mapping[int, Json], needs: Mapping[tuple[str, int, float, str], list[str]]
) -> Census:
    """Judge the ``inventory`` of each node. ``needs`` has the files of each of the ``versions``."""
    census = Census(sorted(nodes, key=lambda leader: nodes[leader]["freshness"], reverse=True))
    _check_one_run(nodes, census.order)
    undone = sorted({Rollback(*each) for node in nodes.values() for each in node["rollbacks"]})
    members: dict[str, list[int]] = {}
    lacking = set()
    for version, leaders in sorted(versions(nodes).items()):  # The later launch wins a name.
        folder, launch, created, _ = version
        summary = Summary(step=catalog.position(folder)[0], created=created, launch=launch)
        present = {file for each in leaders for file in nodes[each]["folders"][folder]["files"]}
        if rollback.is_undone(summary, undone):
            census.undone.update((each, folder) for each in leaders)
        elif present.issuperset(needs[version]):
            members[folder] = leaders
        else:
            lacking.add(folder)
    parts = {(k, f): found for k, node in nodes.items() for f, found in node["folders"].items()}
    # The resume tries these, and sets them aside as it does any damaged checkpoint.
    damaged = {f for (_, f), found in parts.items() if "is_damaged" in found} - members.keys()
    census.strays = {(k, f) for k, f in parts if f not in damaged and k not in members.get(f, ())}
    census.strays |= census.undone
    census.whole = sorted(members, key=catalog.point)
    census.incomplete = sorted(lacking - members.keys() - damaged, key=catalog.point)
    return census


def _check_one_run(nodes: Mapping[int, Json], order: list[int]) -> None:
    used = [leader for leader in order if nodes[leader]["run"]]
    for leader in used[1:]:
        if nodes[leader]["run"] != nodes[used[0]]["run"]:
            raise KeepstepError(
                f"{nodes[leader]['where']} on the node of rank {leader} belongs to another run "
                f"than {nodes[used[0]]['where']} on that of rank {used[0]}, so neither was "
                "changed. Remove the one that is not this run's, or give a new directory"
            )
