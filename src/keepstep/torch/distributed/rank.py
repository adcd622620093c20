"""This process as one rank of a job, and resuming at a different world size.

After a change of world size, each rank takes the rank state of its rank modulo the old size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from keepstep._log import as_rank
from keepstep.distributed.all_or_none import AllOrNone, raiser
from keepstep.distributed.watchdog import CHECKPOINT, POLL
from keepstep.engine.coordinators.base import Coordinator, Solo
from keepstep.engine.coordinators.sharded import Sharded
from keepstep.errors import KeepstepError
from keepstep.format.manifest import Manifest
from keepstep.format.source import Source
from keepstep.interop.mismatch import listed
from keepstep.objects.rng import RngStates
from keepstep.rundir.reader import CheckpointReader
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch.copy.devices import Devices
from keepstep.torch.distributed import gloo
from keepstep.torch.distributed.ddp import DdpWrappers, with_replicas
from keepstep.torch.distributed.gloo import GlooCollective
from keepstep.torch.loading.init_from import InitSource
from keepstep.torch.rng import TorchRngSet
from keepstep.torch.stacks import deepspeed, optimizer_state
from keepstep.torch.state.objects import State, content_hash, generators_in


class RankContext:
    """Gives ``Run`` its coordinator and its collectives. A single process is a job of one rank."""

    def __init__(self, state: State, timeout: float, closing: ExitStack) -> None:
        self.coordinator: Coordinator = Solo()
        self._ranks = AllOrNone(None)
        if gloo.world_size() > 1:
            control = closing.enter_context(contextlib.closing(GlooCollective(timeout, POLL)))
            data = closing.enter_context(contextlib.closing(GlooCollective(timeout, CHECKPOINT)))
            self.coordinator, self._ranks = Sharded(control, data, timeout), AllOrNone(data)
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self.own_seeds: RngStates = {}
        """The random states that the script has seeded differently here than on rank 0."""
        self.wrappers = DdpWrappers(state)
        self._state = state
        if self.size > 1:
            closing.enter_context(as_rank(self.rank))
            states = TorchRngSet(generators_in(state), Devices(state.values)).get()
            hashes = {name: content_hash(each) for name, each in states.items()}
            first = self._ranks.broadcast(lambda: hashes)
            self.own_seeds = {n: each for n, each in states.items() if hashes[n] != first.get(n)}

    def run_on_all(self, work: Callable[[], Any]) -> None:
        """Run ``work``, and raise on all ranks if it raises on any. No save may be under way."""
        self._ranks.run(work)

    def read_on_all(self, origin: InitSource, use: Callable[[Source], None]) -> None:
        """Have all ranks ``use`` one checkpoint of ``origin``. On damage, all fall back."""
        is_shared = False

        def on_all(source: Source) -> None:
            nonlocal is_shared
            is_shared = True
            self._ranks.gather_and_decide(lambda: source.manifest.summary.created, _all_alike)
            self._ranks.run(lambda: use(source))

        try:
            origin.read(on_all)
        except Exception as error:
            if not is_shared:  # The others may have found it, and wait for this rank.
                self._ranks.run(raiser(error))
            raise

    def view(self, source: Source) -> Source:
        """Return ``source`` as this rank reads it."""
        if isinstance(source, CheckpointReader):
            return source.for_rank(self.rank, self.size)
        return source

    def export(self) -> dict[str, Any]:
        """Return what a job adds to the rank state. This is a collective."""
        if self.size == 1:
            return {}
        optimizer_state.share_outlines(self._state.values())
        return {"ddp": self.wrappers.export()}

    def mark_replicas(self, encoded: EncodedState) -> EncodedState:
        """Mark the tensors that DDP keeps equal, so that only one rank copies each."""
        if self.size == 1:
            return encoded
        equal = [*self.wrappers.equal_parameters(), *deepspeed.replicated(self._state)]
        return with_replicas(encoded, self._state, equal, self.rank, self.size)


def _all_alike(times: list[float]) -> list[float]:
    if len(set(times)) > 1:
        raise KeepstepError("init_from is not the same checkpoint on all ranks: use one path")
    return times


def adapt_to_world_size(
    saved: dict[str, Any], before: int, now: int, own_seeds: RngStates | None
) -> None:
    """Change a ``saved`` rank state for a new world size. A new rank keeps its ``own_seeds``."""
    saved.pop("ddp", None)
    places = []
    for position in filter(None, (saved["position"], saved["unbroken"])):
        scopes = list(filter(None, (position["top"], position["inner"])))
        ends = (end[2] for scope in scopes for end in scope["ends"].values())
        for states in (position["rng"], *(scope["start"] for scope in scopes), *ends):
            states.update(own_seeds or {})
        for scope in scopes:
            scope["marked"].pop("loaders", None)
        if position["loop"] != "tick":
            places.append(position["place"])
    loaders = saved["loaders"]
    lanes = [lane for held in loaders.get("held", {}).values() for lane in held["lanes"]]
    places += (lane["pass"]["place"] for lane in lanes if lane["pass"])
    for place in filter(None, places):
        place["resized"] = place.get("resized", (before,))[0], now
        place["own_seeds"], place["parts"], place["joined"] = own_seeds, {}, False
    _keep_settings(loaders.get("parts", {}))
    for loader in (each for owner in (loaders, *lanes) for each in owner["carried"]):
        _keep_settings(loader.get("parts", {}))
        loader["start"], loader["seen"] = {}, _settings_in(loader.get("seen") or {})
        # A sampler's other attributes, and its state, describe the share that one rank had.
        held = loader["belongings"]["values"].items()
        kept = {key: value for key, value in held if key[0] == "generator" or key[2] == "epoch"}
        loader["belongings"]["values"], loader["own"], loader["varies"] = kept, {}, True


def _keep_settings(parts: dict[str, Any]) -> None:
    """Keep only the numbers and flags of loaders' parts. The rest may be one rank's share."""
    for entry in parts.values():
        entry["values"], entry["resized"] = _settings_in({"": entry["values"]})[""], True
        for path in entry["by_rank"]:
            values = entry["values"].get(path, {}).items()
            entry["values"][path] = {name: value for name, value in values if name == "epoch"}


def _settings_in(snapshot: dict[str, Any]) -> dict[str, Any]:
    def settings(values: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in values.items() if isinstance(x, int | float | str | None)}

    return {part: {at: settings(x) for at, x in each.items()} for part, each in snapshot.items()}


def describe_resize(
    manifest: Manifest, before: int, now: int, *, has_vars: bool, pending: bool
) -> str:
    """Return the warning that says what a change of world size could not keep."""
    apart = ["run.vars"] * has_vars
    if manifest.job is not None and manifest.job.differing:
        apart.append(f"what differed by rank in {listed(manifest.job.differing)}")
    lost = ["the batches and random numbers that each rank would have had"]
    if apart and now < before:
        lost.append(f"{' and '.join(apart)} on {_ranks(now, before)}")
    if pending:
        lost.append("gradients that were still being accumulated")
    copies = f"; {' and '.join(apart)} are copied to {_ranks(before, now)}"
    weights = "Weights and optimizer state are exact"
    if manifest.job is not None and manifest.job.parted:
        weights = (
            f"The weights in {listed(manifest.job.parted)} differed by rank, and a rank may now "
            f"have another's. If they are different layers or experts, go back to {before} ranks"
        )
    return (
        f"the world size was {before} and is now {now}. {weights}. "
        f"Not kept: {'; '.join(lost)}{copies if apart and now > before else ''}"
    )


def _ranks(first: int, stop: int) -> str:
    return f"rank {first}" if stop == first + 1 else f"ranks {first} to {stop - 1}"
