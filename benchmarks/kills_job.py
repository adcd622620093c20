"""The job that benchmarks.kills kills, and its ways to save. This runs in a child process."""

import logging
import os
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # An optimizer imports it on first use, which the fork server should pay for.
import torch.distributed.checkpoint as dcp
import xxhash
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from keepstep.torch import Run

WIDTH = 1024
MEGABYTES_A_LAYER = 3 * 4 * WIDTH * WIDTH / 1e6


class Step(NamedTuple):
    number: int
    began: float
    ended: float
    background: float
    """The CPU time that the process's other threads used meanwhile."""


def launch(pipe, way, folder, layers, steps, interval, rate):
    """Train up to ``steps``, from the newest checkpoint in ``folder``, telling of each step.

    With a ``rate``, the disk takes only that many bytes a second.
    """
    if rate:
        _throttle(folder, rate)
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "torch.distributed is")
    # As on a host whose accelerator does the training, a core is free for a background write.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for number in WAYS[way](folder, model, optimizer, steps, interval):
        began, before = time.monotonic(), _background()
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(number))
        optimizer.zero_grad(set_to_none=False)
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        pipe.send(Step(number, began, time.monotonic(), _background() - before))
    pipe.send(time.monotonic())
    pipe.send(xxhash.xxh3_64_hexdigest(next(model.parameters()).detach().numpy()))


def with_keepstep(folder, model, optimizer, steps, interval):
    with Run(folder, dict(model=model, optimizer=optimizer)) as run:
        yield from run.steps(steps)


def with_memory(folder, model, optimizer, steps, interval):
    with Run(in_memory(folder), dict(model=model, optimizer=optimizer), mirror=folder) as run:
        yield from run.steps(steps)


def in_memory(folder):
    return Path("/dev/shm") / f"keepstep-kills-{folder.parent.name}"


def with_torch_save(folder, model, optimizer, steps, interval):
    path, draft, first = folder / "state.pth", folder / "draft.pth", 0
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved.pop("model"))
        optimizer.load_state_dict(saved.pop("optimizer"))
        first = saved["step"]
    for done in range(first + 1, steps + 1):
        yield done - 1
        if done % interval == 0 or done == steps:
            state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=done)
            with open(draft, "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            _sync(folder)


def with_dcp(folder, model, optimizer, steps, interval):
    """DCP syncs its files, and commits a folder by renaming its metadata into place."""

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def tidy(written, target):
        written.result()
        _sync(target)
        _sync(folder)
        for other in folder.iterdir():
            if other != target:
                shutil.rmtree(other)

    first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if first:
        saved = state()
        dcp.load(saved, checkpoint_id=folder / str(first))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    with ThreadPoolExecutor(1) as background:
        pending = None
        for done in range(first + 1, steps + 1):
            yield done - 1
            if done % interval == 0 or done == steps:
                if pending:
                    pending.result()
                target = folder / str(done)
                written = dcp.async_save(state(), checkpoint_id=target)
                pending = background.submit(tidy, written, target)
        if pending:
            pending.result()


WAYS = {
    "torch.save": with_torch_save,
    "DCP async_save": with_dcp,
    "keepstep": with_keepstep,
    "keepstep in memory": with_memory,
}


def _throttle(folder, rate):
    """Every way syncs each file once, so that is where its bytes queue for the slow disk."""
    sync, device, queue = os.fsync, folder.stat().st_dev, threading.Lock()

    def slowly(descriptor):
        status = os.fstat(descriptor)
        if status.st_dev == device and status.st_size > 1 << 20:
            with queue:
                time.sleep(status.st_size / rate)
        sync(descriptor)

    os.fsync = slowly


def _background():
    return time.process_time() - time.thread_time()


def _sync(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
