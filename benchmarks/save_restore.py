"""The stall of a save, the time until it is durable, and a restore, on workloads L and S."""

import logging
import mmap
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import xxhash

from benchmarks import harness, peers, workloads
from keepstep.torch import load

STALL, DURABLE = "keepstep: stall", "keepstep: until durable"
COPY, RAW = "bare copy into warm memory", "raw write + fsync"
TORCH, SAFETENSORS = "torch.save + fsync", "safetensors + fsync"
DCP, STAGER = "DCP async_save: stall", "DCP with a reused stager: stall"
RESUME = "keepstep: Run, up to its first step"
LOAD = "keepstep: load(into=)"
MAPPED, READ = "safetensors, mapped and copied", "safetensors, with pread"
HASHED = "safetensors, mapped and copied, then hashed"


def measure_saves(state, folder, rounds, with_dcp):
    """The last round's files stay, and all hold the state as it is on return."""
    times, sources = harness.Samples(), workloads.tensors_of(state)
    copies = [tensor.clone() for tensor in sources]
    raw_write, stager = peers.RawWrite(workloads.size_of(state)), peers.reused_stager()

    def blocking(name, write, file):
        peers.remove(folder / file)
        harness.settle()
        with times.timed(name):
            write(folder / file)

    def in_background(name, stager):
        harness.settle()
        with times.timed(name.replace("stall", "until durable")):
            with times.timed(name):
                future = peers.dcp_save(state, folder / "dcp", stager)
            future.result()
        peers.remove(folder / "dcp")

    with peers.prepared_run(folder / "run", state) as loop:
        for round_ in range(rounds + 1):
            workloads.change(state)
            peers.timed_save(loop, times, STALL, DURABLE)
            with times.timed(COPY):
                for copy, source in zip(copies, sources, strict=True):
                    copy.copy_(source)
            blocking(RAW, raw_write, "raw")
            blocking(TORCH, partial(peers.torch_save, state), "state.pth")
            blocking(SAFETENSORS, partial(peers.safetensors_save, state), "state.safetensors")
            if with_dcp:
                in_background(DCP, None)
                in_background(STAGER, stager)
            if not round_:
                times.forget()
    stager.close()
    peers.remove(folder / "raw")
    return times


def touch(tensor):
    """Read a byte of each page, so that the file has been read."""
    tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return tensor


def load_and_hash(state, path):
    """The least that a restore which verifies could do: one copy, and one hash on all cores."""
    peers.safetensors_load(state, path)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(hash_of, workloads.tensors_of(state)))


def hash_of(tensor):
    xxhash.xxh3_64().update(tensor.reshape(-1).numpy())


WAYS = {
    RESUME: (peers.keepstep_resume, "run"),
    MAPPED: (peers.safetensors_load, "state.safetensors"),
    READ: (partial(peers.safetensors_load, own=lambda x: x, backend="pread"), "state.safetensors"),
    HASHED: (load_and_hash, "state.safetensors"),
    LOAD: (lambda state, path: load(path, state), "run"),
    "safetensors, moments left in the mapped file": (
        partial(peers.safetensors_load, own=touch),
        "state.safetensors",
    ),
    "torch.load": (peers.torch_load, "state.pth"),
}


def time_restore(state, name, folder, prepare, expected):
    """``prepare`` puts a path into the page cache, or takes it out."""
    (restore, file), times = WAYS[name], harness.Samples()
    workloads.wipe(state)
    harness.settle()
    prepare(folder / file)
    with times.timed(name):
        restore(state, folder / file)
    workloads.check(state, expected, name)
    return times[name]


def time_first_restore(small, *arguments):
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    return time_restore(workloads.blank_l(small), *arguments)


def in_new_process(small, *arguments):
    """As every real resume is. Here, the allocator has no used memory to hand out again."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.peers", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(time_first_restore, small, *arguments).result()


def measure_restores(timer, names, rounds, *arguments):
    times = harness.Samples()
    for _ in range(rounds):
        for name in names:
            times.add(name, timer(name, *arguments))
    return times


def of_safetensors(times):
    """The faster of its two ways to the same result as keepstep's. Neither verifies."""
    return min(times[MAPPED], times[READ])


def on_l(options, targets):
    state, folder = workloads.workload_l(options.small), options.folder / "L"
    times = measure_saves(state, folder, options.rounds, with_dcp=True)
    times.show(f"Saving L: {workloads.describe(state)}")
    targets.at_most("the stall against a bare copy", times[STALL] / times[COPY], 1.25)
    targets.times_below("the stall below torch.save", times[STALL], times[TORCH], 20)
    targets.times_below("the stall below DCP async_save", times[STALL], times[DCP], 4)
    targets.times_below("the stall below a reused stager", times[STALL], times[STAGER], 2)
    targets.at_most("until durable, against a raw write", times[DURABLE] / times[RAW], 1.15)

    expected = workloads.fingerprint(state)
    for where, timer, names in (
        ("in a new process", partial(in_new_process, options.small), (RESUME, MAPPED, READ)),
        ("in the process that saved it", partial(time_restore, state), WAYS),
    ):
        times = measure_restores(timer, names, options.rounds, folder, peers.warm, expected)
        times.show(f"Restoring L from the page cache, {where}")
        ours, theirs = times[RESUME], of_safetensors(times)
        targets.at_most("a restore against safetensors", ours / theirs, 1.3)
        if LOAD in names:
            targets.at_most("load(into=) against safetensors", times[LOAD] / theirs, 1.3)
        times = measure_restores(timer, names, options.rounds, folder, peers.evict, expected)
        times.show(f"Restoring L from the disk, {where}")
        ours, theirs = times[RESUME], of_safetensors(times)
        targets.times_below("a restore below safetensors", ours, theirs, 1.3)
    peers.remove(folder)


def on_s(options, targets):
    state, folder = workloads.workload_s(options.small), options.folder / "S"
    times = measure_saves(state, folder, options.rounds, with_dcp=False)
    times.show(f"Saving S: {workloads.describe(state)}")
    targets.times_below("the stall below safetensors", times[STALL], times[SAFETENSORS], 10)
    timer, expected = partial(time_restore, state), workloads.fingerprint(state)
    names = [name for name in WAYS if name != HASHED]
    times = measure_restores(timer, names, options.rounds, folder, peers.warm, expected)
    times.show("Restoring S from the page cache")
    targets.at_most("a restore against safetensors", times[RESUME] / of_safetensors(times), 1.0)
    peers.remove(folder)


def measure(options, targets):
    for name in options.only:
        {"L": on_l, "S": on_s}[name](options, targets)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=5, parts=("L", "S"))
