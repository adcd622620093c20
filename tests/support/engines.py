"""Jobs under DeepSpeed on the CPU, by hand and through Accelerate."""

import logging
import os
from unittest import mock

import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.support import jobs, processes
from tests.support.exactness import bits, noise, seed_all
from tests.support.launchers import as_torchrun

WINDOW = 3
_DTYPES = [torch.float, torch.bfloat16, torch.half]
WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}


def config(stage, precision="bf16", sums=None, offload=False, window=WINDOW, **zero):
    zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100, **zero}
    if stage == 3:
        zero = {"stage3_param_persistence_threshold": 8, "sub_group_size": 60, **zero}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    scaling = {"initial_scale_power": 16, "loss_scale_window": 1, "hysteresis": 1}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": window,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", **scaling},
        "data_types": {"grad_accum_dtype": sums},
    }


def join(rank):
    import deepspeed

    as_torchrun(rank)
    deepspeed.init_distributed("gloo", verbose=False)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # DeepSpeed asks the processor, although torch computes in float16 on any.
    kind = type(deepspeed.get_accelerator())
    mock.patch.object(kind, "is_fp16_supported", lambda _: True).start()
    mock.patch.object(kind, "supported_dtypes", lambda _: _DTYPES).start()
    return deepspeed


def parts(kind="AdamW"):
    torch.manual_seed(0)
    net = jobs.Net(normed=False)
    net.down.bias.requires_grad_(False)
    trained = [each for each in net.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.dim() == n]} for n in (2, 1)]
    return net, getattr(torch.optim, kind)(groups, 0.01)


def build(rank, stage, kind="AdamW", **options):
    net, optimizer = parts(kind)
    settings = config(stage, **options) | {"scheduler": WARM_UP}
    return join(rank).initialize(model=net, optimizer=optimizer, config=settings)[0], optimizer


def whole(engine):
    """The weights, their masters and the moments by plain names, as DeepSpeed gathers them."""
    from deepspeed import utils, zero

    with zero.GatheredParameters(list(engine.parameters())):
        found = {"weights": bits(dict(engine.module.state_dict())), "masters": {}, "moments": {}}
    inner = getattr(engine.optimizer, "optimizer", None)
    slots = [x for x in next(iter(inner.state.values()), ()) if x != "step"] if inner else ()
    if slots and engine.zero_optimization_stage() < 3:
        # DeepSpeed links its views once, when only the first group has state.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, each in engine.module.named_parameters():
        if each.requires_grad and inner:
            found["masters"][name] = bits(utils.safe_get_full_fp32_param(each))
            moments = {slot: utils.safe_get_full_optimizer_state(each, slot) for slot in slots}
            found["moments"][name] = bits(moments)
    return found


def stored(state):
    """What ``load`` has returned, in the form of ``whole``."""
    weights, optimizer = dict(state["model"]), state["optimizer"]
    moments = {key.removeprefix("model."): each for key, each in optimizer["state"].items()}
    masters = optimizer.get("master_weights", {f"model.{key}": weights[key] for key in moments})
    return bits(
        {
            "weights": weights,
            "masters": {key.removeprefix("model."): each for key, each in masters.items()},
            "moments": {
                key: {slot: x for slot, x in each.items() if slot != "step"}
                for key, each in moments.items()
            },
        }
    )


def loader_for(rank):
    seed_all(rank.number)
    data = jobs.samples(16 * rank.size)
    return DataLoader(data, 4, sampler=DistributedSampler(data, rank.size, rank.number))


def loss_of(engine, x):
    dtype = next(engine.parameters()).dtype
    return (engine(x.to(dtype)).float() - noise()).square().mean()


def outcome(engine, run):
    stage, size = engine.zero_optimization_stage(), engine.world_size
    if stage and size > 1:
        total = sum(each.numel() for each in parts()[0].parameters())
        state = engine.optimizer.optimizer.state
        assert state and sum(each.numel() for each in state) < 0.7 * total
        assert stage < 3 or engine.module.up.weight.ds_tensor.numel() == 7 * 12 // size
    counts = engine.global_steps, engine.micro_steps, engine.skipped_steps, engine.global_samples
    return whole(engine), counts, run.vars, noise()


def train(rank, stage, given="engine", epochs=3, look=False, **options):
    engine, optimizer = build(rank, stage, **options)
    loader = loader_for(rank)
    state = {
        "engine": dict(model=engine),
        "all": dict(model=engine, optimizer=engine.optimizer, scheduler=engine.lr_scheduler),
        "left out": dict(model=engine.module, optimizer=optimizer),
    }[given]
    with rank.open(state) as run:
        if look:
            processes.tell("entered", whole(engine))
        for epoch in run.epochs(epochs):
            loader.sampler.set_epoch(epoch)
            engine.train()
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                engine.backward(loss_of(engine, x))
                engine.step()
                scale = getattr(engine.optimizer, "cur_scale", None)
                seen = engine.get_lr(), scale, str(engine.get_global_grad_norm())
                run.vars.setdefault("seen", []).append(seen)
            engine.eval()
            with torch.no_grad():
                run.vars["score"] = loss_of(engine, loader.dataset.tensors[1]).item()
    return outcome(engine, run)


def accelerated(rank, stage, given="accelerator"):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    join(rank)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(cpu=True)
    settings = {key: x for key, x in config(stage).items() if key != "fp16"}
    plugin = DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=WINDOW)
    net, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    model, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    assert model.zero_optimization_stage() == stage
    loader = loader_for(rank)
    named = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    with rank.open(dict(accelerator=accelerator) if given == "accelerator" else named) as run:
        for epoch in run.epochs(3):
            loader.sampler.set_epoch(epoch)
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, x))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
    return outcome(model, run)
