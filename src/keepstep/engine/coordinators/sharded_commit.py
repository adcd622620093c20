"""Committing one checkpoint from all ranks, on their writer threads.

Each rank sends rank 0 an offer, which lists the pieces that it holds. Rank 0 answers with orders,
which say who writes each piece. The ranks write and report, and rank 0 writes the manifest. Rank 0
does a fixed amount of work for each rank.

Nothing is written until every rank has its snapshot, and the manifest only once every rank has
reported that its files are durable. So a rank that fails or dies at any point leaves no checkpoint.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from keepstep.distributed.all_or_none import AllOrNone
from keepstep.engine.coordinators.sharded_write import Contribution, Json, is_placed
from keepstep.errors import RankLostError, UnstorableError
from keepstep.format import manifest_json
from keepstep.format.boxes import Box
from keepstep.format.checksums import digest
from keepstep.format.layout import SUFFIX
from keepstep.format.manifest import (
    FileEntry,
    JobEntry,
    Manifest,
    Split,
    Summary,
    TensorEntry,
    rank_manifest_name,
)
from keepstep.format.manifest_json import parse_tensors
from keepstep.rundir import commit
from keepstep.rundir.commit import Written
from keepstep.rundir.dedup import EarlierFiles, FilePlacer
from keepstep.rundir.manager import CheckpointManager
from keepstep.snapshot.snapshot import Snapshot
from keepstep.storage.base import Storage
from keepstep.tiers.nodes.storage import on_this_node


class JointDestination:
    """Writes each snapshot together with the other ranks. Only rank 0 has a ``manager``."""

    def __init__(
        self, storage: Storage, ranks: AllOrNone, manager: CheckpointManager | None
    ) -> None:
        self._storage, self._ranks, self._manager = storage, ranks, manager
        self._placer = FilePlacer(on_this_node(storage))

    def write(self, snapshot: Snapshot) -> Written:
        return _Commit(self._storage, self._ranks, self._manager, snapshot).run(self._placer)

    def check_space(self, size: int) -> None:
        if self._manager is not None:
            self._manager.check_space(size)


@dataclass
class _Commit:
    """One joint write. ``_assign`` and ``_conclude`` run on rank 0 only."""

    storage: Storage
    ranks: AllOrNone
    manager: CheckpointManager | None
    snapshot: Snapshot
    begun: str | None = None
    """On rank 0, the new folder, until its manifest is written."""

    def run(self, placer: FilePlacer) -> Written:
        try:
            orders = self.ranks.gather_and_decide(self._offer, self._assign)
            deliver = partial(self._own.deliver, on_this_node(self.storage), placer, orders)
            return Written(*self.ranks.gather_and_decide(deliver, self._conclude))
        except RankLostError:
            raise  # The lost rank may still be writing, so the next launch tidies the folder.
        except Exception:
            if self.begun is not None:
                commit.abandon(self.storage, self.begun)
            raise

    def _offer(self) -> Json:
        self._own = Contribution(self.snapshot, self.ranks.rank)
        return self._own.offer()

    def _assign(self, offers: list[Json]) -> list[Json]:
        assert self.manager is not None
        summary = with_metrics(self.snapshot.summary, offers)
        is_large = any(each["signatures"] for each in offers)
        self.begun = folder = self.manager.new_folder(summary.step)
        earlier = self.manager.earlier_files(summary) if is_large else {}
        orders = assign(offers, folder, earlier)
        self._offers, self._orders = offers, orders[0]
        commit.mark_pending(self.storage, folder, {"files": files_of(orders)})
        return orders

    def _conclude(self, reports: list[Json]) -> list[Written]:
        assert self.manager is not None and self.begun is not None
        manifest = assemble(self._own, self._offers, self._orders, reports)
        manifest = self.manager.inherit_metrics(manifest)
        commit.publish_manifest(self.storage, self.begun, manifest_json.dump(manifest))
        folder, self.begun = self.begun, None
        self.manager.register(folder, manifest)
        return [Written(manifest.size, sum(each["fresh"] for each in reports))] * len(reports)


def assign(offers: Sequence[Json], folder: str, earlier: EarlierFiles) -> list[Json]:
    """Return each rank's orders. Of equal pieces only one is written, by the least busy rank."""
    holders: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        for piece in offer["pieces"]:
            holders[tuple(piece)].append(rank)
    first = offers[0]["objects"]
    orders: list[Json] = [
        {
            "folder": folder,
            "files": {},
            "write": [],
            "common": [],
            "earlier": {
                key: earlier[key] for key in offer["signatures"].values() if key in earlier
            },
            "objects": [name for name, each in offer["objects"].items() if each != first.get(name)],
        }
        for offer in offers
    ]
    loads = [0] * len(offers)
    for (stem, _, size), ranks in sorted(holders.items(), key=lambda x: (len(x[1]), -x[0][2])):
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += size
        orders[writer]["write"].append(stem)
        for rank in ranks:
            orders[rank]["files"][stem] = f"{stem}.rank-{writer}{SUFFIX}"
            if ranks[0] == 0:
                orders[rank]["common"].append(stem)
    return orders


def files_of(orders: Sequence[Json]) -> list[str]:
    """Return the names of all the files that the ranks are about to write."""
    pieces = (each["files"][stem] for each in orders for stem in each["write"])
    return [*pieces, *map(rank_manifest_name, range(len(orders)))]


def with_metrics(summary: Summary, offers: Sequence[Json]) -> Summary:
    """Return ``summary`` with the metrics given on any rank. The lowest rank wins a tie."""
    metrics = {name: x for offer in reversed(offers) for name, x in offer["metrics"].items()}
    return replace(summary, metrics=metrics)


def assemble(
    first: Contribution, offers: Sequence[Json], orders: Json, reports: Sequence[Json]
) -> Manifest:
    """Build the manifest from the ranks' reports. ``first`` and ``orders`` are those of rank 0."""
    snapshot, share = first.snapshot, first.share
    tensors = first.tensors({s: f for s, f in orders["files"].items() if not is_placed(s)})
    boxes: dict[str, dict[Box, int]] = {group: {} for group in share.groups}
    parted = {name for report in reports for name in report["parted"]}
    unlike: set[str] = set()
    for rank, report in enumerate(reports):
        tensors.update(parse_tensors(report["whole"]))
        for group, box in report["boxes"].items():
            if group in boxes:
                holder = boxes[group].setdefault(Box(*map(tuple, box)), rank)
                # Experts, or the stages of a pipeline, may have one name and shape on two meshes.
                if reports[holder]["box_hashes"][group] != report["box_hashes"][group]:
                    unlike.add(group)
    parted |= first.objects_of(name for group in unlike for name in share.groups[group])
    splits: dict[Split, int] = {}
    for group, names in share.groups.items():
        if sum(box.volume for box in boxes[group]) != Box.whole(share.forms[names[0]][1]).volume:
            raise UnstorableError(
                f"the ranks' shards of {names[0]} do not make up the tensor. Ranks that share a "
                "device mesh must have the same sharded tensors in their state"
            )
        number = splits.setdefault(tuple((r, box) for box, r in boxes[group].items()), len(splits))
        tensors.update((name, TensorEntry(*share.forms[name], (), number)) for name in names)
    differing = sorted({name for report in reports for name in report["differing"]})
    content = digest("".join(offer["weights"] for offer in offers).encode())
    return Manifest(
        summary=with_metrics(snapshot.summary, offers),
        objects=snapshot.objects,
        ranks=snapshot.ranks,
        aliases=snapshot.aliases,
        tensors={name: tensors[name] for name in share.forms},
        files={name: FileEntry(*x) for report in reports for name, x in report["files"].items()},
        not_finite=tuple(dict.fromkeys(n for report in reports for n in report["not_finite"])),
        job=JobEntry(len(reports), tuple(splits), tuple(differing), content, tuple(sorted(parted))),
        contents={name: x for report in reports for name, x in report["contents"].items()},
        unhealthy={name: x for report in reports for name, x in report["unhealthy"].items()},
    )
