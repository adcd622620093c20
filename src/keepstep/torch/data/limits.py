"""Recognising the loaders that no resume can repeat, so that the first launch names them."""

from __future__ import annotations

import dis
import inspect
from typing import Any

from keepstep.interop.mismatch import listed
from keepstep.loop import draw_log
from keepstep.objects.kinds import MAX_BYTES
from keepstep.torch import private
from keepstep.torch.data.search import attributes, is_loader, parts_of

_REMEMBERING = {"pop", "append", "remove", "shuffle", "add", "insert", "popleft"}


def keeps_workers(loader: Any) -> bool:
    """Return whether a DataLoader has workers, or a pass under way, that outlive an epoch."""
    if not is_loader(loader):
        return False
    own = (each for name, each in attributes(loader).items() if name != "_iterator")
    return loader.persistent_workers or any(map(private.is_loader_iterator, own))


def describe_workers(loader: Any, name: str) -> str:
    if not loader.persistent_workers:
        return (
            f"this {name} keeps one iterator for all epochs, so after a resume its order and its "
            "workers' random numbers differ. Use a plain DataLoader with persistent_workers=True, "
            "which keeps its workers too"
        )
    is_own = private.has_own_iteration(loader)
    cure = "use a plain DataLoader" if is_own else "first iterate it in run.batches() or from state"
    return (
        f"if the persistent workers of this {name} draw random numbers or change their dataset, a "
        f"resume differs. Set persistent_workers=False, or {cure}"
    )


def describe_data(names: list[str], loader: str) -> str:
    return (
        f"this {loader} changes its {listed(names)} from pass to pass, and data of over "
        f"{MAX_BYTES >> 20} MiB is not saved, so after a resume its order starts over. Have it "
        "shuffle indices instead"
    )


def part_with_memory(loader: Any) -> str | None:
    """Return the class of a sampler or stream whose ``__iter__`` changes a container, if any."""
    for part in parts_of(loader).values():
        method = getattr(type(part), "__iter__", None)
        if not inspect.isfunction(method) or method.__module__.startswith("torch."):
            continue
        code = inspect.unwrap(method).__code__
        stores = any(each.opname == "STORE_SUBSCR" for each in dis.get_instructions(code))
        if stores or not _REMEMBERING.isdisjoint(code.co_names):
            return type(part).__name__
    return None


def describe_shared_generator(part: str) -> str:
    return (
        f"{part} draws from a random number generator that training uses too, and a resume can "
        f"repeat that for {2 * draw_log.NOTES_KEPT:,} batches of a pass. If its order depends on "
        "those draws, as in a shuffle buffer, give it a generator of its own"
    )
