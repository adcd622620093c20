"""The trials of a job with a directory for each node, which share only the mirror."""

import itertools
import logging
import random
import select
import shutil
import signal
from collections import Counter
from pathlib import Path

from keepstep import Last, Milestones
from tests.support import jobs
from tests.support.commands import keepstep
from tests.support.node_jobs import on_nodes, stir
from tests.support.runs import flip, steps_in
from tests.support.scratch import folder_in_memory

FAULTS = ("kills", "lost nodes", "swaps", "stale nodes", "flips", "losses of all nodes")
"""Each follows a kill. After a kill alone or a swap, no step that was durable may be missing."""
_KEEP = [Last(1), Milestones(steps=10)]
_NODES = "aab"


def nodes_on_disks(root, count, seed=0):
    return _faults(root / "nodes", root / "mirror", count, random.Random(seed))


def nodes_in_memory(root, count, seed=0):
    with folder_in_memory() as memory:
        return _faults(Path(memory), root / "mirror", count, random.Random(seed))


def _faults(root, mirror, count, chance):
    """One run that saves at every step. Each state that a rank has must be an unbroken job's."""
    tally, nodes, owed, states = Counter(lost=0), _NODES, 0, set()
    for trial, fault in enumerate(itertools.islice(itertools.cycle(FAULTS), count + 1)):
        ranks = _killed_at_random(root, mirror, nodes, chance)
        resumed = {step for step, _ in jobs.told(ranks, "resumed")}
        if len(resumed) != 1 or min(resumed) < owed:
            logging.error("trial %d resumed at %s, and was owed step %d", trial, resumed, owed)
            tally["lost"] += 1
        tally["resumed from the mirror"] += any("fetching" in x for x in ranks[0].told("notice"))
        states |= _states(ranks)
        if trial < count:
            tally[fault] += 1
            tally["during a write or a prune"] += any(root.glob("?/step-*/pending.json*"))
            tally["during an upload"] += any(mirror.glob("step-*/pending.json*"))
            owed = max(steps_in(mirror), default=0)
            if fault in ("kills", "swaps"):
                owed = max(owed, *jobs.told(ranks, "durable"))
            nodes = _harm(root, nodes, fault, chance)
    last = max(step for _, step, _ in states)
    unbroken = jobs.launch(stir, len(nodes), options=dict(steps=last, waits=False))
    tally["lost"] += len(states - _states(unbroken)) + keepstep("verify", mirror).code
    tally["states compared"] = len(states)
    return tally


def _killed_at_random(root, mirror, nodes, chance):
    """Kill one rank, and a moment later the others, as a launcher does."""
    options = dict(script=stir, nodes=nodes, steps=10**9)
    with jobs.started(on_nodes, len(nodes), root, options, mirror=mirror, keep=_KEEP) as ranks:
        for _ in range(chance.randint(4, 7)):
            ranks[0].until("durable")
        select.select([], [], [], chance.uniform(0, 0.2))
        chance.choice(ranks).signal_group(signal.SIGKILL)
        select.select([], [], [], chance.uniform(0, 0.05))
    return ranks


def _states(ranks):
    return {
        (number, *state)
        for number, rank in enumerate(ranks)
        for state in rank.told("resumed") + rank.told("state")
    }


def _harm(root, nodes, fault, chance):
    """Apply ``fault``, and return each rank's node for the next launch."""
    node = chance.choice(sorted(set(nodes)))
    if fault == "lost nodes":
        shutil.rmtree(root / node)
    elif fault == "losses of all nodes":
        for each in set(nodes):
            shutil.rmtree(root / each)
    elif fault == "swaps":
        return nodes[1:] + nodes[0]
    elif fault == "stale nodes":  # The third node comes back with what it had when it left.
        (spare,) = set("abc") - set(nodes)
        return nodes.replace(node, spare)
    elif fault == "flips":
        manifest = max(root.glob(f"{node}/step-*/manifest.json"))
        file = chance.choice(sorted(x for x in manifest.parent.iterdir() if x.stat().st_size))
        flip(file, chance.randrange(8 * file.stat().st_size))
    return nodes
