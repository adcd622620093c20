"""The trials of the fault campaign. Each returns counts; ``lost`` must be zero."""

import errno
import gc
import itertools
import logging
import os
import random
import select
import shutil
import signal
import subprocess
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import suppress

from keepstep import Every, KeepstepError, Last
from keepstep.torch import Run
from tests.support import processes
from tests.support.commands import keepstep
from tests.support.crashes import SaveAndPrune
from tests.support.disks import CHANGES, intercepting, mounted
from tests.support.runs import advance, count_in, count_to, counter, flip, logged, steps_in

SIZE = 500_000
"""Two tensors of this many floats: 4 MB a checkpoint."""


def _saving_every_step(directory):
    with Run(directory, state := counter(SIZE), every=Every(steps=1), keep=Last(1)) as run:
        processes.tell("resumed", (run.step, count_in(state)))
        for _ in run.steps(10**9):
            advance(state)
            run.wait()
            processes.tell("durable", run.step)


def kills(root, count, seed=0):
    """One run that saves at every step with Last(1), killed at random moments."""
    chance, tally, durable = random.Random(seed), Counter(lost=0), 0
    for trial in range(count + 1):
        child = processes.start(_saving_every_step, root)
        try:
            step, value = child.until("resumed")
            child.until("durable")
            select.select([], [], [], chance.uniform(0, 0.06))
        finally:
            child.signal_group(signal.SIGKILL)
            child.finish()
        tally["lost"] += step != value or step < durable or bool(child.told("warning"))
        durable = child.told("durable")[-1]
        if trial < count:
            tally["kills"] += 1
            tally["during a write or a prune"] += any(root.glob("step-*/pending.json*"))
    return tally


def flipped_bits(root, count, seed=0):
    """A random bit of a random file: of the newest checkpoint, or of the launch record."""
    chance, tally = random.Random(seed), Counter(lost=0)
    count_to(root / "sound", 2, 5000)
    files = [*root.glob("sound/step-000000002/*"), *root.glob("sound/launches/*")]
    names = sorted(str(file.relative_to(root / "sound")) for file in files)
    for _ in range(count):
        run, name = shutil.copytree(root / "sound", root / "harmed"), chance.choice(names)
        flip(run / name, chance.randrange(8 * (run / name).stat().st_size))
        found = keepstep("verify", run)
        with logged() as warnings:
            resumed = count_to(run, 2, 5000).resumed_from
        named = found.code == 1 and name in found.out and any(name in line for line in warnings)
        tally["lost"] += not named or resumed != (2 if name.startswith("launches") else 1)
        tally["flips"] += 1
        shutil.rmtree(run)
    return tally


def full_disks(root, count):
    """A real file system, with from no room to enough for the next checkpoint."""
    tally = Counter(lost=0)
    with mounted(root / "disk", "-t", "tmpfs", "-o", "size=10m", "none") as disk, logged():
        for trial in range(count):
            count_to(run := disk / "run", 1, SIZE, keep=Last(1))
            room = trial * 9 * SIZE // max(1, count - 1)
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            try:
                newest = count_to(run, 9, SIZE, keep=Last(1)).step
            except KeepstepError as error:
                newest = 1 if error.errno == errno.ENOSPC else None
                tally["that were too full"] += 1
            tally["lost"] += [f.name for f in run.glob("step-*")] != [f"step-00000000{newest}"]
            (disk / "filler").unlink()
            tally["lost"] += count_to(run, 10, SIZE, keep=Last(1)).resumed_from != newest
            tally["disks"] += 1
            shutil.rmtree(run)
    return tally


def power_cuts(root, every):
    """Copies of an ext4 image, taken before ``every``-th change of a save and a prune.

    Each is taken twice: at once, and after an unrelated fsync has forced the journal out.
    """
    job, image, cuts, calls = SaveAndPrune(), root / "disk.img", [], itertools.count()
    job.size = SIZE
    image.touch()
    os.truncate(image, 32 << 20)
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-J", "size=4", image], check=True)

    def cut():
        cuts.append((root / f"cut-{len(cuts)}.img", job.allowed))
        subprocess.run(["cp", "--sparse=always", image, cuts[-1][0]], check=True)

    def cut_twice():
        cut()
        with open(disk / f"unrelated-{len(cuts)}", "wb") as file:
            os.fsync(file.fileno())
        cut()

    def before(name, path, args):
        if name in CHANGES and next(calls) % every == 0:
            cut_twice()

    with mounted(root / "live", "-o", "loop", image) as disk:
        job.prepare(disk)
        with open(disk / "run" / job.foreign) as file:
            os.fsync(file.fileno())
        with intercepting(before):
            job.run(disk)
        cut_twice()
    tally = Counter(lost=0, cuts=len(cuts))
    for copy, allowed in cuts:
        with mounted(root / "after", "-o", "loop", copy) as disk:
            try:
                job.check(disk, allowed)
            except (AssertionError, KeepstepError):
                logging.exception("lost in %s", copy.name)
                tally["lost"] += 1
        copy.unlink()
    return tally


def _endure(directory, launches, steps_each):
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    tracemalloc.start()
    readings, entering = [], []
    for launch in range(1, launches + 1):
        began = time.perf_counter()
        with suppress(InterruptedError), Run(directory, {}, every=Every(steps=steps_each)) as run:
            entering.append(time.perf_counter() - began)
            for step in run.steps(10**9):
                if step == launch * steps_each:
                    raise InterruptedError
        if launch in (launches // 4, launches):
            del run
            gc.collect()
            recent, entering = sorted(entering[-25:]), []
            readings.append(
                {
                    "launch": launch,
                    "step": steps_in(directory)[-1],
                    "Python heap, kB": tracemalloc.get_traced_memory()[0] // 1000,
                    "threads": threading.active_count(),
                    "descriptors": len(os.listdir("/dev/fd")),
                    "resume, ms": round(1000 * recent[len(recent) // 2]),
                }
            )
    return readings


def endurance(root, launches, steps_each):
    """Readings after a quarter of the launches and after all; one process makes them all."""
    return processes.call(_endure, root, launches, steps_each).result
