"""One training job under one schedule of SIGKILLs, saved by torch.save, by DCP and by keepstep."""

import argparse
import heapq
import itertools
import json
import math
import multiprocessing
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness, kills_job
from keepstep import Conditions, Optimal

TARGETS = {"keepstep": 0.4, "keepstep in memory": 0.3}
"""keepstep's save cost and lost work, over the better peer's."""
THROTTLED_TARGETS = {"keepstep in memory": 0.1}
AGREEMENT = 2
"""In points of goodput, between the report and the measurement from outside."""

_PEERS = ("torch.save", "DCP async_save")
_TRIAL_SAVES = 6
_TRIAL_PERIOD = 1.5
_LIFETIMES = 16
_NEAR = 12

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.kills_job"])


@dataclass
class Launch:
    began: float
    ended: float
    """When it was killed, or when its last checkpoint was durable."""
    gone: float
    steps: list
    weights: str | None
    """A hash, if it finished."""


def lifetimes(mtbf, seed):
    """Exponential. They are shuffled quantiles, so that a few have the mean that peers are told."""
    lives = [-math.log(1 - (rank + 0.5) / _LIFETIMES) for rank in range(_LIFETIMES)]
    scale, chance = mtbf / statistics.fmean(lives), random.Random(seed)
    while True:
        yield from (life * scale for life in chance.sample(lives, len(lives)))


def run_launch(lifetime, *job):
    ours, theirs = _context.Pipe(duplex=False)
    process = _context.Process(target=kills_job.launch, args=(theirs, *job), daemon=True)
    began, messages, killed = time.monotonic(), [], None
    process.start()
    theirs.close()
    with suppress(EOFError):
        while True:
            left = None if killed else min(3600, began + lifetime - time.monotonic())
            if (killed or left > 0) and ours.poll(left):
                messages.append(ours.recv())
            else:
                process.kill()
                killed = time.monotonic()
    process.join()
    steps = [message for message in messages if isinstance(message, kills_job.Step)]
    if len(messages) == len(steps) + 2:
        return Launch(began, messages[-2], time.monotonic(), steps, messages[-1])
    if not killed:
        sys.exit(f"the job failed under {job[0]}, with exit code {process.exitcode}")
    return Launch(began, killed, time.monotonic(), steps, None)


def clear(folder):
    for each in (folder, kills_job.in_memory(folder)):
        shutil.rmtree(each, ignore_errors=True)


def run_job(way, folder, layers, steps, interval, lives, rate=None):
    clear(folder)
    folder.mkdir()
    launches = []
    while not launches or launches[-1].weights is None:
        launches.append(run_launch(next(lives), way, folder, layers, steps, interval, rate))
        if len(launches) >= 2 * _LIFETIMES and not any(x.steps for x in launches[-_LIFETIMES:]):
            sys.exit(f"no launch under {way} lives to take a step: raise --mtbf")
    return launches


def work_in(launches):
    """For each step, the time that it would have taken with no saving.

    That is its own time, unless it is a launch's first, or a background write overlaps it or has
    just done so. Then it is that of the nearest other steps, as a machine's speed drifts.
    """
    pairs = [pair for launch in launches for pair in itertools.pairwise(launch.steps)]
    quiet = {
        step: step.ended - step.began
        for before, step in pairs
        if all(each.background < 0.05 * (each.ended - each.began) for each in (before, step))
    }
    if not quiet:
        sys.exit("every step overlapped a write, so their cost cannot be measured: raise --mtbf")

    def near(step):
        others = heapq.nsmallest(_NEAR, quiet, key=lambda other: abs(other.began - step.began))
        return statistics.fmean(map(quiet.get, others))

    return {step: quiet.get(step) or near(step) for launch in launches for step in launch.steps}


def step_time(launches):
    return statistics.fmean(work_in(launches).values())


def account(launches):
    """Where the wall time went, from the job's own timestamps alone. All in seconds."""
    work, trained = work_in(launches), [launch for launch in launches if launch.steps]
    # Of a step that was taken more than once, the last counts.
    useful = sum({step.number: seconds for step, seconds in work.items()}.values())
    # What a launch's first step takes beyond the usual is part of its restart.
    starts = [launch.steps[0].ended - work[launch.steps[0]] for launch in trained]
    training = sum(launch.ended - start for launch, start in zip(trained, starts, strict=True))
    killed = [(launch.steps[-1], launch.ended) for launch in trained if launch.weights is None]
    cut_short = sum(min(work[last], ended - last.ended) for last, ended in killed)
    lost = sum(work.values()) - useful + cut_short
    restarts = [start - launch.began for launch, start in zip(trained, starts, strict=True)]
    wall = launches[-1].gone - launches[0].began
    return {
        "saving": training - useful - lost,
        "lost": lost,
        "waste": training - useful,
        "restart": statistics.median(restarts[1:] or restarts),
        "wall": wall,
        "goodput": useful / wall,
    }


def plan_for(way, folder, layers, usual, mtbf, rate):
    """A peer's best interval, from a run without kills."""
    slow_write = layers * kills_job.MEGABYTES_A_LAYER * 1e6 / rate if rate else 0.0
    saves = _TRIAL_SAVES // 2 if rate else _TRIAL_SAVES
    interval = max(4, round((_TRIAL_PERIOD + slow_write * (way != "torch.save")) / usual))
    steps = (saves + 2) * interval
    (launch,) = run_job(way, folder, layers, steps, interval, itertools.repeat(math.inf), rate)
    # The first save is dearer than the rest, and no step follows the last.
    work, (before, *measured) = work_in([launch]), launch.steps[2 * interval - 1 :]
    worked = sum(map(work.get, measured))
    cost = max(1e-3, (measured[-1].ended - before.ended - worked) / saves)
    usual = worked / len(measured)
    write = launch.ended - launch.steps[-1].ended if way != "torch.save" else 0.0
    best = Optimal(mtbf=mtbf).interval(Conditions(usual, cost, write))
    print(f"{way}: a save costs {1000 * cost:.0f} ms, so it saves every {best} steps", flush=True)
    return best


def report_on(folder):
    command = [sys.executable, "-m", "keepstep", "report", str(folder), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["runs"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=300, help="of state")
    parser.add_argument("--work", type=float, default=45, help="seconds of training without kills")
    parser.add_argument("--mtbf", type=float, default=6, help="seconds")
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--throttle", type=float, metavar="MB/S", help="slow the disk for all")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    targets = THROTTLED_TARGETS if args.throttle else TARGETS
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder = Path(scratch) / "job"
        try:
            results = measure(args, folder, [*_PEERS, *targets])
        finally:
            clear(folder)
    sys.exit(not show(results, targets))


def measure(args, folder, ways):
    """Returns the result of each seed, for each way."""
    layers = max(1, round(args.megabytes / kills_job.MEGABYTES_A_LAYER))
    rate = args.throttle and args.throttle * 1e6
    usual = step_time(run_job(_PEERS[0], folder, layers, 30, 30, itertools.repeat(math.inf)))
    intervals = {way: plan_for(way, folder, layers, usual, args.mtbf, rate) for way in _PEERS}
    steps, size = max(2, round(args.work / usual)), layers * kills_job.MEGABYTES_A_LAYER
    print(f"{size:.0f} MB, {steps} steps of {1000 * usual:.0f} ms, MTBF {args.mtbf:g} s")
    results, weights = {way: [] for way in ways}, set()
    for seed, way in itertools.product(args.seed, ways):
        lives = lifetimes(args.mtbf, seed)
        launches = run_job(way, folder, layers, steps, intervals.get(way), lives, rate)
        result = {**account(launches), "kills": len(launches) - 1}
        if way not in _PEERS:
            result["gap"] = 100 * abs(result["goodput"] - report_on(folder)["goodput"])
        print(f"seed {seed}, {way}: {result['waste']:.1f} s wasted", flush=True)
        results[way].append(result)
        weights.add(launches[-1].weights)
    if len(weights) > 1:
        sys.exit("the ways did not all end with the same weights")
    return results


def show(results, targets):
    """Prints the means over the seeds, and returns whether all targets are met."""
    means = {
        way: {name: statistics.fmean(each[name] for each in seeds) for name in seeds[0]}
        for way, seeds in results.items()
    }
    parts = {"saving": "saving", "lost": "lost work", "waste": "both"}
    columns = {**parts, "restart": "a restart", "wall": "wall time"}
    print(f"\n{'':<20}{'kills':>6}{''.join(f'{x:>11}' for x in columns.values())}{'goodput':>9}")
    for way, mean in means.items():
        times = "".join(f"{mean[column]:9.2f} s" for column in columns)
        print(f"{way:<20}{mean['kills']:6.1f}{times}{mean['goodput']:9.1%}")
    best, verdicts = min(means[peer]["waste"] for peer in _PEERS), harness.Targets()
    for way, target in targets.items():
        ratio, gap = means[way]["waste"] / best, means[way]["gap"]
        verdicts.at_most(f"{way}: waste against the better peer", ratio, target)
        verdicts.at_most(f"{way}: the report's goodput is off by", gap, AGREEMENT, " points")
    return not verdicts.missed


if __name__ == "__main__":
    main()
