"""Saving and restoring 1.5 GB, beside torch.save. The peers take turns within one run."""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash

from benchmarks.workloads import gpt2_small_with_adamw, tensors_of
from keepstep import Last
from keepstep.torch import Run, load

TARGET = 15
"""How many times shorter than torch.save with fsync the stall must be."""

times = defaultdict(list)


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    times[name].append(time.perf_counter() - began)


def fingerprint(state):
    return [xxhash.xxh3_64_hexdigest(t.reshape(-1).numpy()) for t in tensors_of(state)]


def torch_save(state, path):
    with open(path, "wb") as file:
        torch.save({name: value.state_dict() for name, value in state.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(state, path):
    for name, saved in torch.load(path).items():
        state[name].load_state_dict(saved)


def measure_saves(state, folder, rounds):
    sources = tensors_of(state)
    warm = [tensor.clone() for tensor in sources]
    with Run(folder / "run", state, every=None, keep=Last(1)) as run:
        run.tick()
        run.wait()
        for _ in range(rounds):
            for tensor in sources:
                tensor += 1
            (folder / "state.pth").unlink(missing_ok=True)
            with timed("torch.save + fsync"):
                torch_save(state, folder / "state.pth")
            with timed("keepstep: until durable"):
                run.save()
                with timed("keepstep: stall"):
                    run.tick()
                run.wait()
            with timed("bare copy into warm memory"):
                for target, source in zip(warm, sources, strict=True):
                    target.copy_(source)


def measure_restores(state, folder, rounds):
    expected = fingerprint(state)
    ways = {
        "torch.load, unverified": lambda: torch_load(state, folder / "state.pth"),
        "keepstep: entering Run": lambda: enter(state, folder / "run"),
        "keepstep: load(into=)": lambda: load(folder / "run", state),
    }
    for round_ in range(rounds + 1):
        for name, restore in ways.items():
            for tensor in tensors_of(state):
                tensor.zero_()
            with timed(name if round_ else "warming the page cache"):
                restore()
            if fingerprint(state) != expected:
                sys.exit(f"{name} did not restore what was saved")


class Entered(Exception):
    pass


def enter(state, directory):
    try:
        with Run(directory, state, resume="must"):
            raise Entered
    except Entered:
        pass


def show(peer, names):
    base = statistics.median(times[peer])
    for name in (peer, *names):
        samples = [1000 * seconds for seconds in times[name]]
        median = statistics.median(samples)
        spread = f"({min(samples):.0f} to {max(samples):.0f})"
        print(f"{name:<28}{median:7.0f} ms {spread:<16}{1000 * base / median:5.1f}x")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    args = parser.parse_args()
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    state = gpt2_small_with_adamw()
    tensors = tensors_of(state)
    print(f"{len(tensors)} tensors, {sum(t.nbytes for t in tensors) / 1e9:.2f} GB; medians")
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure_saves(state, Path(folder), args.rounds)
        measure_restores(state, Path(folder), args.rounds)
    saves = ("keepstep: stall", "keepstep: until durable", "bare copy into warm memory")
    show("torch.save + fsync", saves)
    show("torch.load, unverified", ("keepstep: entering Run", "keepstep: load(into=)"))
    stall, peer = (statistics.median(times[n]) for n in ("keepstep: stall", "torch.save + fsync"))
    print(f"first stall: {1000 * times['keepstep: stall'][0]:.0f} ms")
    print(f"the stall is {peer / stall:.1f}x below torch.save + fsync; the target is {TARGET}x")
    sys.exit(peer / stall < TARGET)


if __name__ == "__main__":
    main()
