"""Reads a run's newest or best checkpoint without taking its lock, even during training."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from keepstep._arguments import argument_error
from keepstep._log import warn
from keepstep.errors import (
    ArgumentError,
    CorruptCheckpointError,
    KeepstepError,
    NoCheckpointError,
    storage_errors,
)
from keepstep.policy.retention import Best, rules_of
from keepstep.rundir import catalog, replicas, rollback
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.reader import CheckpointReader, read_summary
from keepstep.rundir.restore import choose, committed_folders
from keepstep.storage.base import Storage

T = TypeVar("T")
own_writers: WeakValueDictionary[tuple[int, str], threading.Event] = WeakValueDictionary()
"""For each process ID and run directory: an event that is set while its writer is idle."""
_MODES = {
    "min": re.compile(
        r"(?i)(?<![a-z])(loss|err(or)?|perplexity|ppl|fid|r?mse|mae|[cw]er)(?![a-z])"
    ),
    "max": re.compile(r"(?i)(?<![a-z])(acc(uracy)?|f1|auc|auroc|bleu|rouge|m?iou|psnr)(?![a-z])"),
}
"""Guesses the mode of a metric from its name, if no ``Best`` rule of the run has named it."""


class _Overtaken(Exception):
    """A live writer removed the checkpoint that was being read."""


def read_newest(
    storage: Storage, use: Callable[[CheckpointReader], T], best: str | Best | None = None
) -> T:
    """Call ``use`` on a checkpoint, or on a run's newest usable one, or on its ``best``.

    If a live writer prunes the checkpoint meanwhile, the read starts over, and no damage is
    reported. A save that this same process has under way is waited for.
    """

    if (idle := own_writers.get((os.getpid(), storage.root))) is not None:
        idle.wait()
    with storage_errors(f"could not read {storage.locate('')}"):
        storage = catalog.holder_of(storage)
        for _ in range(catalog.RELISTINGS):
            with suppress(_Overtaken):
                return _read_once(storage, use, best)
    raise KeepstepError(f"{storage.locate('')} is replaced faster than it can be read. Try again")


def checked_best(best: object) -> str | Best | None:
    if best is None or isinstance(best, Best) or (isinstance(best, str) and best):
        return best
    accepted = 'the name of a metric, or a rule such as Best("accuracy", "max")'
    raise argument_error("best", accepted, best, of_type=not isinstance(best, str))


def best_of(where: str, found: Sequence[Checkpoint], best: str | Best) -> Checkpoint:
    """Return the best of ``found``. The mode comes from ``best``, the run's rules, or the name."""
    metric = best if isinstance(best, str) else best.metric
    if all(math.isnan(each.metrics.get(metric, math.nan)) for each in found):
        known = ", ".join(sorted({name for each in found for name in each.metrics})) or "none"
        raise NoCheckpointError(
            f"no checkpoint in {where} has a value for {metric!r}. Their metrics: {known}"
        )
    ruled = {
        (until, rule.mode)
        for rule, until in rules_of(found).items()
        if isinstance(rule, Best) and rule.metric == metric
    }
    # The latest rule counts, as it may have corrected a mistake.
    modes = {mode for until, mode in ruled if until == max(ruled)[0]}
    modes = {best.mode} if isinstance(best, Best) else modes
    modes = modes or {mode for mode, names in _MODES.items() if names.search(metric)}
    if len(modes) != 1:
        raise ArgumentError(
            f"{where} does not tell whether a high or a low {metric!r} is best. Give "
            f"best=Best({metric!r}, 'max') or 'min'; to the command, --best {metric}:max or :min"
        )
    (mode,) = modes
    (chosen,) = Best(metric, mode)._select(sorted(found, key=lambda each: each.step))
    if not ruled and len(found) > 1 and chosen.rules is not None:
        warn(
            f"the run had no Best({metric!r}) in keep, so step {chosen.step} is only the best of "
            "the checkpoints that are left"
        )
    if isinstance(best, str) and len({each for _, each in ruled}) > 1:
        warn(f"the run has kept the lowest and the highest {metric!r}; its last rule is {mode!r}")
    return chosen


def only_in_other_tier(run: Storage, found: Sequence[Checkpoint]) -> Iterator[tuple[Storage, str]]:
    """Yield the checkpoints with metrics that only the run's other tier has.

    A new machine fetches just the newest checkpoint, so the best may be in the mirror alone.
    """
    own, here = RunTip.of(run), {(each.step, each.created) for each in found}
    for tier in replicas.other_tiers(run):
        try:
            if catalog.NODE in tier.list(""):  # It has only a part of each.
                continue
            undone = sorted({*rollback.read_rollbacks(run), *rollback.read_rollbacks(tier)})
            if not (folders := committed_folders(tier)) and tier.root in own.lineage.mirrors:
                raise OSError("it is missing")
            for folder in folders:
                try:
                    other = read_summary(tier, folder)
                except CorruptCheckpointError:
                    continue  # It is being pruned, or reading that tier will report the damage.
                is_ours = other.lineage is None or other.lineage.run == own.lineage.run
                is_earlier = other.launch <= own.launch and other.step <= found[-1].step
                is_news = other.metrics and (other.step, other.created) not in here
                if is_ours and is_earlier and is_news and not rollback.is_undone(other, undone):
                    yield tier, folder
        except OSError as error:
            warn(f"a better checkpoint may be in {tier.root}, which cannot be read: {error}")


def _read_once(
    storage: Storage, use: Callable[[CheckpointReader], T], best: str | Best | None
) -> T:
    candidates = committed_folders(storage)
    if candidates and best is None:
        on_damage = partial(_unless_pruned, storage)
        choice = choose(storage, candidates, use, replicas.open_to_read, on_damage)
        for problem in (*choice.damaged.values(), *choice.diverged.values()):
            warn(f"{problem}; using {choice.folder}")
        return choice.result
    if not candidates and not catalog.was_committed(storage, ""):
        raise NoCheckpointError(
            f"{storage.root} is neither a keepstep checkpoint nor a run that holds one"
        )
    if best is None:
        return _read(storage, "", use)
    # There is no fallback for the best checkpoint, so damage is an error here.
    places = [(storage, folder) for folder in candidates or [""]]
    found = [_read(*place, _described) for place in places]
    for place in only_in_other_tier(storage, list(found)) if candidates else ():
        places.append(place)
        found.append(_read(*place, _described))
    return _read(*places[found.index(best_of(storage.root, found, best))], use)


def _unless_pruned(storage: Storage, folder: str, reader: CheckpointReader | None) -> None:
    if not (reader.is_current() if reader else catalog.is_damaged(storage, folder)):
        raise _Overtaken


def _read(storage: Storage, folder: str, use: Callable[[CheckpointReader], T]) -> T:
    reader = None
    try:
        return use(reader := replicas.open_to_read(storage, folder))
    except CorruptCheckpointError:
        _unless_pruned(storage, folder, reader)
        raise


def _described(reader: CheckpointReader) -> Checkpoint:
    return Checkpoint.of(reader.manifest, reader.where)
