"""The stall of a save under Accelerate and DeepSpeed, beside each library's own save.

Each case trains about 1 GB of state on the CPU. The two kinds of save take turns within one
training, with a step that saves nothing between them. A stall is the time from one step's end to
the next one's start, on the slowest rank. Extra memory is a rank's peak in keepstep's first
save, less what it used between two steps before the run was entered.
"""

import ctypes
import logging
import os
import shutil
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed, multiprocessing, nn

from benchmarks import harness
from keepstep import Every, Last, checkpoints
from keepstep.torch import Run

STALL, MEMORY = 10, 1.1
OURS, THEIRS, NEITHER = KINDS = "keepstep", "its own save", "no save"
"""By the number of steps done, modulo three."""
LAYERS = 18


class Meter:
    """Measures on one rank. A training calls it at both ends of each step."""

    def __init__(self):
        self.stalls, self.extra_memory = [], None
        self._since = self._at_rest = None

    def note_rest(self):
        """Call it after a warm-up, and before keepstep has taken any memory."""
        _start_peak()
        self._at_rest = _memory("VmRSS")

    def step_begins(self, wait):
        """``wait`` returns when keepstep's save is written, so the peer has the disk to itself."""
        if self._since is None:
            return
        kind, began = self._since
        self.stalls.append((kind, time.perf_counter() - began))
        wait()
        if kind == OURS and self.extra_memory is None:
            self.extra_memory = _memory("VmHWM") - self._at_rest

    def step_ended(self, steps_done):
        """True if it is the library's turn to save."""
        distributed.barrier()
        if (kind := KINDS[steps_done % 3]) == OURS and self.extra_memory is None:
            _start_peak()
        self._since = kind, time.perf_counter()
        return kind == THEIRS


def _start_peak():
    harness.settle()
    ctypes.CDLL(None).malloc_trim(0)  # Freed gradients would otherwise count as memory in use.
    Path("/proc/self/clear_refs").write_text("5")


def _memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))


def loop(state, step, own_save, folder, steps, meter):
    step()
    own_save(folder / "own")
    meter.note_rest()
    with Run(folder / "run", state, every=Every(steps=3), keep=Last(1)) as run:
        for done in run.steps(steps):
            meter.step_begins(run.wait)
            if distributed.get_rank() == 0:
                shutil.rmtree(folder / "own", ignore_errors=True)
            step()
            if meter.step_ended(done + 1):
                own_save(folder / "own")


def with_accelerate(width, *rest):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network(width)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step():
        accelerator.backward(model(torch.randn(1, width)).sum())
        optimizer.step()
        optimizer.zero_grad()

    loop(dict(accelerator=accelerator), step, accelerator.save_state, *rest)


def with_deepspeed(stage, width, *rest):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take a compiler.
    deepspeed.init_distributed("gloo", verbose=False)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2 * width**2},
    }
    model = network(width)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step():
        engine.backward(engine(torch.randn(1, width, dtype=torch.bfloat16)).sum())
        engine.step()

    loop(dict(model=engine), step, lambda folder: engine.save_checkpoint(str(folder)), *rest)


class Case(NamedTuple):
    train: object
    """Called on each rank with the layers' width, a folder, the number of steps and a ``Meter``.

    Every third step, it has keepstep save into ``run`` in that folder.
    """
    ranks: int
    own_save: str


CASES = {
    "accelerate": Case(with_accelerate, 2, "accelerator.save_state"),
    "zero2": Case(partial(with_deepspeed, 2), 2, "engine.save_checkpoint"),
    "zero3": Case(partial(with_deepspeed, 3), 2, "engine.save_checkpoint"),
}


def on_rank(rank, case, folder, options, results):
    place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=case.ranks, LOCAL_WORLD_SIZE=case.ranks)
    loopback = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=0, GLOO_SOCKET_IFNAME="lo")
    os.environ.update({name: str(value) for name, value in (place | loopback).items()})
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // case.ranks))
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    store = f"file://{folder.resolve()}/store"
    distributed.init_process_group("gloo", store, rank=rank, world_size=case.ranks)
    # The first round is a warm-up.
    case.train(512 if options.small else 2112, folder, 3 * options.rounds + 4, meter := Meter())
    results.put((meter.stalls, meter.extra_memory))
    distributed.barrier()


def measure(options, targets):
    for name in options.only:
        case, results = CASES[name], multiprocessing.get_context("spawn").SimpleQueue()
        (folder := options.folder / name).mkdir()
        multiprocessing.spawn(on_rank, (case, folder, options, results), case.ranks)
        stalls, extra = zip(*(results.get() for _ in range(case.ranks)), strict=True)
        size, times = checkpoints(folder / "run")[-1].size, harness.Samples()
        for on_each in list(zip(*stalls, strict=True))[3:]:
            kind, stall = max(on_each)
            times.add(case.own_save if kind == THEIRS else kind, stall)
        times.show(f"{name}: {size / 1e6:,.0f} MB on {case.ranks} ranks, the stall")
        targets.times_below(
            f"the stall below {case.own_save}", times[OURS], times[case.own_save], STALL
        )
        targets.at_most("extra memory over a rank's share", max(extra) * case.ranks / size, MEMORY)
        shutil.rmtree(folder)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=5, parts=tuple(CASES))
