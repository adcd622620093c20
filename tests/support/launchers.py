"""Loops of Accelerate and Fabric, written as their users write them, for one rank or several."""

import copy
import os

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from tests.support import jobs, processes
from tests.support.exactness import bits, noise, seed_all
from tests.support.without_gpus import accelerate_as_on_gpus

WINDOW = 3


class Ema:
    """Keeps its averages in a list, and replaces that list when it is loaded."""

    def __init__(self, parameters):
        self.shadow_params = [each.detach().clone() for each in parameters]
        self.optimization_step, self.decay = 0, 0.9

    def step(self, parameters):
        self.optimization_step += 1
        rate = min(self.decay, self.optimization_step / (3 + self.optimization_step))
        for shadow, parameter in zip(self.shadow_params, parameters, strict=True):
            shadow.lerp_(parameter.detach(), 1 - rate)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state))


def as_torchrun(rank):
    place = dict(RANK=rank.number, LOCAL_RANK=rank.number, WORLD_SIZE=rank.size)
    others = dict(LOCAL_WORLD_SIZE=rank.size, GROUP_RANK=0, MASTER_ADDR="127.0.0.1", MASTER_PORT=0)
    os.environ.update({name: str(value) for name, value in (place | others).items()})


def parts(rank):
    torch.manual_seed(0)
    net = jobs.Net(normed=True)
    seed_all(rank.number)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    data = jobs.samples(16 * rank.size)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, rank.size, rank.number))
    return net, optimizer, scheduler, loader


def small_scaler():
    """It grows at each update, and so soon overflows."""
    return torch.amp.GradScaler("cpu", 2.0**126, growth_interval=1)


def prepared(rank, precision="no"):
    if rank.size > 1:
        as_torchrun(rank)
    is_scaled = precision == "scaled"
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=WINDOW,
        mixed_precision="no" if is_scaled else precision,
    )
    if is_scaled:  # Accelerate makes one only for a GPU.
        accelerator.scaler = small_scaler()
    net, optimizer, scheduler, loader = parts(rank)
    model, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    assert (model is not net) == (rank.size > 1)
    accelerator.register_for_checkpointing(ema := Ema(net.parameters()))
    return accelerator, net, model, optimizer, scheduler, ema, loader


class Holder:
    def __init__(self, **members):
        vars(self).update(members)


def accelerated(rank, given="all", precision="no", epochs=2, save_state=None):
    accelerator, net, model, optimizer, scheduler, ema, loader = prepared(rank, precision)
    named = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema)
    state = {
        "all": dict(named, accelerator=accelerator),
        "accelerator": dict(accelerator=accelerator),
        "left out": named,
        "inner": dict(model=net),
        "held": dict(trainer=Holder(accelerator=accelerator, **named)),
    }[given]
    with rank.open(state) as run:
        processes.tell("entered", bits([net, optimizer, scheduler, ema, accelerator.scaler]))
        for epoch in run.epochs(epochs):
            loader.sampler.set_epoch(epoch)
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                with accelerator.accumulate(model):
                    accelerator.backward((model(x) - noise()).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    ema.step(model.parameters())
                flags = accelerator.sync_gradients, accelerator.optimizer_step_was_skipped
                run.vars.setdefault("flags", []).append(flags)
            rank.point(run, "tail", epoch)
    if save_state:
        accelerator.save_state(save_state)
    return bits([net, optimizer, scheduler, ema, accelerator.scaler]), run.vars, noise()


def fabricated(rank, precision="32-true", with_fabric=True):
    as_torchrun(rank)
    plugins = [TorchElasticEnvironment()]
    if precision == "scaled":
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**18)))
    fabric = Fabric(
        accelerator="cpu",
        devices=rank.size,
        strategy="ddp" if rank.size > 1 else "auto",
        precision=None if precision == "scaled" else precision,
        plugins=plugins,
    )
    fabric.launch()
    net, optimizer, scheduler, loader = parts(rank)
    model, optimizer = fabric.setup(net, optimizer)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    with rank.open(state | (dict(fabric=fabric) if with_fabric else {})) as run:
        for epoch in run.epochs(2):
            loader.sampler.set_epoch(epoch)
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                is_early = (run.step + 1) % WINDOW > 0
                with fabric.no_backward_sync(model, enabled=is_early):
                    fabric.backward((model(x) - noise()).square().mean())
                if not is_early:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
    return bits([net, optimizer, scheduler, fabric.strategy.precision]), noise()


def by_accelerate(rank, net):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 0.01))

    def step(number, x):
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - noise()).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    return dict(accelerator=accelerator), model, step


def by_fabric(rank, net):
    def shard(module, mesh):
        return fully_shard(module, mesh=mesh["data_parallel"])

    strategy = ModelParallelStrategy(shard, data_parallel_size=rank.size, tensor_parallel_size=1)
    plugins = [TorchElasticEnvironment()]
    fabric = Fabric(accelerator="cpu", devices=rank.size, strategy=strategy, plugins=plugins)
    fabric.launch()
    model = fabric.setup_module(net)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))

    def step(number, x):
        is_early = (number + 1) % WINDOW > 0
        with fabric.no_backward_sync(model, enabled=is_early):
            fabric.backward((model(x) - noise()).square().mean())
        if not is_early:
            optimizer.step()
            optimizer.zero_grad()

    return dict(fabric=fabric, model=model, optimizer=optimizer), model, step


@accelerate_as_on_gpus()
def sharded(rank, by):
    """A loop that accumulates gradients, with a model that FSDP2 shards."""
    as_torchrun(rank)
    net, _, _, loader = parts(rank)
    state, model, step = by(rank, net)
    with rank.open(state) as run:
        for epoch in run.epochs(2):
            loader.sampler.set_epoch(epoch)
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                step(run.step, x)
    return bits([each.full_tensor() for each in model.parameters()]), noise()
