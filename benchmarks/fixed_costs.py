"""What a save costs beside its copy: in memory, with thousands kept, and within a budget."""

import logging
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import harness, peers
from keepstep import Every, Last, Milestones, Overhead
from keepstep.torch import Run

MEMORY = Path("/dev/shm")
STALL, SAFE, COPY = "keepstep: stall", "keepstep: until safe from a kill", "bare copy"


def beside_a_bare_copy(directory, megabytes, rounds):
    """Times saves of a state in tensors of 4 MB, and copies of it into warm memory, in turn."""
    model = torch.nn.ParameterList(torch.rand(10**6) for _ in range(megabytes // 4))
    sources, times = [each.detach() for each in model], harness.Samples()
    copies = [each.clone() for each in sources]
    with peers.prepared_run(directory, {"model": model}) as loop:
        for round_ in range(-4, rounds):
            for source in sources:
                source += 1
            with times.timed(COPY):
                for copy, source in zip(copies, sources, strict=True):
                    copy.copy_(source)
            for source in sources:
                source += 1
            with times.timed(SAFE):
                with times.timed(STALL):
                    loop.save()
                loop.run.wait()
            loop.step()  # A run gets its next buffers ready after a step.
            loop.run.wait()
            if round_ < 0:
                times.forget()
    times.show(f"Saving {megabytes} MB in {directory.parent}")
    return times


def in_memory(options, targets):
    megabytes = 56 if options.small else 540
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        times = beside_a_bare_copy(Path(folder) / "run", megabytes, options.rounds)
    targets.at_most("until safe, against a bare copy", times[SAFE] / times[COPY], 3)


def stall(options, targets):
    times = beside_a_bare_copy(options.folder / "run", 60 if options.small else 600, options.rounds)
    ratio = times.best(STALL) / times.best(COPY)
    targets.at_most("the best stall against the best bare copy", ratio, 1.25)


def many_kept(options, targets):
    """The mean is over enough saves to include the listings that a large run makes now and then."""
    many, saves = (500, 60) if options.small else (5000, 240)
    times, state = harness.Samples(), {"count": torch.zeros(4)}

    def train(count, keep, name=None):
        with (
            tempfile.TemporaryDirectory(dir=MEMORY) as folder,
            Run(folder, state, every=Every(steps=1), keep=keep) as run,
        ):
            for step in run.steps(count + saves + 1):
                state["count"] += 1
                if step == count:
                    began = time.process_time()
                elif step == count + saves:
                    times.add(name, (time.process_time() - began) / saves)

    train(50, Last(50), "50 kept")
    rules = {"Last": Last(many), "Milestones": [Last(2), Milestones(steps=1)]}
    for name, keep in rules.items():
        train(many, keep, f"{many:,} kept by {name}")
    train(50, Last(50), "50 kept")
    times.show("CPU time for a save")
    for name in rules:
        ratio = times[f"{many:,} kept by {name}"] / times["50 kept"]
        targets.at_most(f"with {many:,} kept by {name}, against 50", ratio, 1.5)


def budget(options, targets):
    state, inside, steps = {"values": torch.rand(16 * 10**6)}, [], 300 if options.small else 2500
    with peers.unsaved(Run(options.folder / "budget", state, every=Overhead(percent=5))) as run:
        start = time.perf_counter()
        for _ in range(steps):
            state["values"][::1000] += 1
            time.sleep(0.01)
            began = time.perf_counter()
            run.tick()
            inside.append(time.perf_counter() - began)
        share = 100 * sum(inside) / (time.perf_counter() - start)
    print(f"\nOverhead(percent=5), with steps of 10 ms and 64 MB: {run.stats['saves']} saves")
    targets.at_most("the time inside tick", share, 5, "%")


PARTS = {each.__name__: each for each in (in_memory, stall, many_kept, budget)}


def measure(options, targets):
    logging.getLogger("keepstep").setLevel(logging.ERROR)  # Some runs are in memory alone.
    for name in options.only:
        PARTS[name](options, targets)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=9, parts=tuple(PARTS))
