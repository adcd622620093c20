"""Jobs of several ranks: real processes on gloo over loopback, ended as torchrun ends them."""

import os
import signal
import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from keepstep import Every
from keepstep.torch import Run
from tests.support import processes
from tests.support.exactness import NoKeepstep, bits, noise, seed_all

SERVER = processes.Server("tests.support.jobs")
SAMPLES = 48


@dataclass
class Rank:
    number: int
    size: int
    directory: object
    """None for a job without keepstep."""
    settings: dict = field(default_factory=dict)
    kill: tuple = None
    """The rank that is killed, and the point at which."""

    def open(self, state, **settings):
        if self.directory is None:
            return nullcontext(NoKeepstep())
        return Run(self.directory, state, **{"every": Every(steps=1), **settings, **self.settings})

    def point(self, run, *label):
        processes.tell("point", label)
        if self.kill == (self.number, label):
            run.wait()
            processes.die()


def _main(script, rank, store, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    backend = options.pop("backend", lambda: "gloo")()
    place = dict(rank=rank.number, world_size=rank.size)
    distributed.init_process_group(backend, init_method=f"file://{store}", **place)
    return script(rank, **options)


@contextmanager
def started(script, size, directory=None, options=None, kill=None, **settings):
    """Yields each rank's process. All are killed as the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Rank(number, size, directory, settings, kill) for number in range(size)]
        children = [SERVER.start(_main, script, r, f"{folder}/store", options or {}) for r in ranks]
        try:
            yield children
        finally:
            for child in children:
                child.signal_group(signal.SIGKILL)
        for child in children:
            child.finish()


def launch(script, size, directory=None, options=None, kill=None, end_on=(), **settings):
    """Returns each rank's process. All are killed once those in ``end_on`` have ended."""
    with started(script, size, directory, options, kill, **settings) as children:
        _listen(children, [children[number] for number in end_on] or children)
    return children


def _listen(children, awaited):
    """A rank whose messages are not read would block, and with it all the others."""
    pipes = {child.pipe: child for child in children}
    while any(child.pipe in pipes for child in awaited):
        ready = wait(pipes, 120)
        assert ready, f"the job hangs after {[child.messages[-3:] for child in children]}"
        for pipe in ready:
            try:
                pipes[pipe].messages.append(pipe.recv())
            except (EOFError, OSError):
                pipes.pop(pipe).process.join()


def results(children):
    return [child.result for child in children]


def told(children, kind):
    return [line for child in children for line in child.told(kind)]


class Net(nn.Module):
    """Its sizes divide among few world sizes, and the last layer leaves some shards empty."""

    def __init__(self, normed):
        super().__init__()
        self.last = nn.Linear(7, 1)  # First, so that gradients do not come in the order made.
        self.up, self.down = nn.Linear(7, 12), nn.Linear(12, 7)
        self.tied, self.twin = nn.Linear(7, 7), nn.Linear(7, 7)
        self.twin.weight = self.tied.weight
        self.norm = nn.BatchNorm1d(7) if normed else nn.Identity()

    def forward(self, x):
        x = self.down(self.up(nn.functional.dropout(x, 0.2, self.training)).relu())
        return self.last(self.twin(self.tied(self.norm(x)).tanh()))


def build(kind, rank, **ddp):
    """The model to call, the module to save, and this rank's place among those that share data."""
    torch.manual_seed(0)
    net, share = Net(normed=kind.startswith("ddp")), (rank.size, rank.number)
    if kind.startswith("ddp"):
        model = DistributedDataParallel(net, **ddp)
        return model, net if kind == "ddp-inner" else model, share
    if kind == "plain":
        return net, net, share
    two = (rank.size // 2, 2)
    shape = {"fsdp": (rank.size,), "tp": (1, rank.size)}.get(kind, two)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    if kind.endswith("tp"):
        parallelize_module(net, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh, share = mesh["outer"], (shape[0], mesh["outer"].get_local_rank())
    if kind != "tp":
        for module in (net.up, net.down, net):
            fully_shard(module, mesh=mesh)
    return net, net, share


def samples(count=SAMPLES):
    values = torch.randn(count, 7, generator=torch.Generator().manual_seed(1))
    return TensorDataset(torch.arange(count), values)


def gathered(value):
    """With each DTensor in full. A collective."""
    if isinstance(value, dict):
        return {key: gathered(item) for key, item in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def weights_and_moments(module, optimizer):
    weights = getattr(module, "module", module).state_dict()
    named = getattr(module, "module", module).named_parameters()
    moments = {name: dict(optimizer.state[p]) for name, p in named if p in optimizer.state}
    return bits(gathered({"weights": dict(weights), "moments": moments}))


def train(rank, kind, epochs=2, batch=4, count=SAMPLES, workers=0, stop_at=None, **ddp):
    model, saved, (hands, hand) = build(kind, rank, **ddp)
    seed_all(hand)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    sampler = DistributedSampler(data := samples(count), hands, hand)
    loader = DataLoader(data, batch, sampler=sampler, num_workers=workers)
    with rank.open(dict(model=saved, optimizer=optimizer, schedule=schedule)) as run:
        processes.tell("entered", weights_and_moments(saved, optimizer))
        run.vars.setdefault("total", 0.0)
        for epoch in run.epochs(epochs):
            sampler.set_epoch(epoch)
            model.train()
            for numbers, x in run.batches(loader):
                rank.point(run, "step", run.step)
                optimizer.zero_grad()
                loss = (model(x) - noise()).square().mean()
                loss.backward()
                optimizer.step()
                run.vars["total"] += loss.item()
                processes.tell("batch", (epoch, numbers.tolist()))
                if run.step + 1 == stop_at:
                    processes.tell("stopping", weights_and_moments(saved, optimizer))
                    os.kill(os.getpid(), signal.SIGTERM)
            with torch.no_grad():
                run.vars["score"] = model.eval()(data.tensors[1]).sum().item()
            schedule.step()
            rank.point(run, "tail", epoch)
    return weights_and_moments(saved, optimizer), run.vars, noise()
