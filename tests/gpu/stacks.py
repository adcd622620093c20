"""Loops of Accelerate, Fabric and DeepSpeed whose state is sharded over two GPUs.

None of these starts on a CPU. ``Run`` refuses a strategy until its check here has passed.
"""

import importlib.util
from contextlib import nullcontext
from functools import partial

import torch
from torch import distributed

from tests.gpu.checks import KILLS, NotPossible, assert_same
from tests.gpu.scripts import WIDTH, loss_of, make_batch, network, set_up, steps
from tests.support import jobs
from tests.support.exactness import bits, seed_all
from tests.support.internals.stacks import with_unchecked_strategies


def with_accelerate(plugin, model):
    import accelerate

    if plugin == "deepspeed":
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3}}
        options = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(config, zero3_init_flag=False)}
    else:
        sharding = accelerate.FullyShardedDataParallelPlugin(fsdp_version=int(plugin[-1]))
        options = {"fsdp_plugin": sharding}
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=3, **options)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    state = dict(accelerator=accelerator)
    return state, model, optimizer, accelerator.backward, partial(accelerator.accumulate, model)


def with_fabric(strategy, model):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    fabric = Fabric(devices=2, strategy=strategy, plugins=[TorchElasticEnvironment()])
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    state = dict(fabric=fabric, model=model, optimizer=optimizer)
    return state, model, optimizer, fabric.backward, nullcontext


@with_unchecked_strategies()
def train(rank, prepare):
    from tests.support.launchers import as_torchrun

    as_torchrun(rank)
    torch.cuda.set_device(device := set_up(f"cuda:{rank.number}"))
    seed_all()
    state, model, optimizer, backward, accumulating = prepare(network(device))
    seed_all(rank.number)
    with rank.open(state) as run:
        for _ in steps(run, rank.point):
            with accumulating():
                backward(loss := loss_of(model, make_batch(device)))
                optimizer.step()
                optimizer.zero_grad()
            run.vars.setdefault("losses", []).append(loss.item())
    moments = [kept["exp_avg"] for kept in optimizer.state.values() if kept]
    held = sum(getattr(each, "to_local", each.detach)().numel() for each in moments)
    assert 0 < held < 1.5 * WIDTH**2, "the state is not sharded"
    result = bits([model(make_batch(device)), run.vars])
    distributed.destroy_process_group()
    return result


def check(prepare, device, folder, needs="torch"):
    if device != "cuda" or torch.cuda.device_count() < 2:
        raise NotPossible("it needs two GPUs")
    if importlib.util.find_spec(needs) is None:
        raise NotPossible(f"it needs {needs}")
    options = dict(prepare=prepare, backend=partial(str, "nccl"))
    launch = partial(jobs.launch, train, 2, options=options)
    expected = jobs.results(launch())
    launches = [launch(folder, kill=(1, kill), end_on=[1]) for kill in KILLS] + [launch(folder)]
    for rank in range(2):
        assert_same([children[rank] for children in launches], expected[rank])


CHECKS = {
    "Accelerate with FSDP1": partial(check, partial(with_accelerate, "fsdp1")),
    "Accelerate with FSDP2": partial(check, partial(with_accelerate, "fsdp2")),
    "Accelerate with DeepSpeed": partial(
        check, partial(with_accelerate, "deepspeed"), needs="deepspeed"
    ),
    "Fabric with FSDPStrategy": partial(check, partial(with_fabric, "fsdp")),
    "Fabric with DeepSpeedStrategy": partial(
        check, partial(with_fabric, "deepspeed_stage_2"), needs="deepspeed"
    ),
}
