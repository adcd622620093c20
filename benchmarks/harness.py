"""What the benchmarks share: their options, timing, and the verdict on each target."""

import argparse
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path


class Samples:
    """Measurements by name. They are shown in ``unit``, of which there are ``scale`` to one."""

    def __init__(self, unit="ms", scale=1e3):
        self._unit, self._scale = unit, scale
        self._values = defaultdict(list)

    def __getitem__(self, name):
        return statistics.median(self._values[name])

    def best(self, name):
        return min(self._values[name])

    def add(self, name, value):
        self._values[name].append(value)

    @contextmanager
    def timed(self, name):
        began = time.perf_counter()
        yield
        self.add(name, time.perf_counter() - began)

    def forget(self):
        """What was measured so far was a warm-up."""
        self._values.clear()

    def show(self, title):
        print(f"\n{title}; medians, with the range")
        for name, values in self._values.items():
            median, least, most = (self._scale * x for x in (self[name], min(values), max(values)))
            d = 1 if abs(median) >= 1 else 2
            print(f"  {name:<52}{median:9,.{d}f} {self._unit} ({least:,.{d}f} to {most:,.{d}f})")


class Targets:
    def __init__(self):
        self.missed = 0

    def at_most(self, what, value, target, unit="x"):
        self._judge(what, value, value <= target, f"at most {target:g}{unit}", unit)

    def times_below(self, what, ours, theirs, target):
        # A time that is the difference of two others can be lost in their noise, and be negative.
        ratio = theirs / ours if ours > 0 else float("nan")
        self._judge(what, ratio, ratio >= target, f"at least {target:g}x", "x")

    def _judge(self, what, value, is_met, target, unit):
        self.missed += not is_met
        verdict = "met   " if is_met else "MISSED"
        print(f"  {verdict} {what}: {value:.2f}{unit}; the target is {target}", flush=True)


def settle():
    """So that no peer pays for collecting the garbage of the one before it."""
    gc.collect()


def thread_counts():
    """For training with a core spare, where there is more than one, and without."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores == 1:
        print("\nThere is no measuring with one core spare on a machine that has only one.")
        return {"no core spare": 1}
    return {"one core spare": cores - 1, "no core spare": cores}


def main(measure, description, rounds, parts=()):
    """Call ``measure(options, targets)``, and exit with 1 if it has missed a target."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--small", action="store_true", help="small states, for a quick look")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, targets = parser.parse_args(), Targets()
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        options.folder = Path(folder)
        measure(options, targets)
    if options.small:
        print("\nThe targets are set for the full sizes, and these were small.")
    sys.exit(targets.missed > 0)
