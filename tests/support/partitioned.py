"""Jobs under FSDP1 and ZeroRedundancyOptimizer, and what torch itself gathers of their state."""

from contextlib import nullcontext

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.support import jobs, processes
from tests.support.exactness import bits, noise, seed_all

WINDOW = 2


def build(kind, rank, strategy="FULL_SHARD", mixed=False):
    """The model to call, and its optimizer."""
    if kind in ("fsdp", "tp", "plain"):
        model = jobs.build(kind, rank)[0]
        return model, torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    torch.manual_seed(0)
    net = jobs.Net(normed=mixed)
    if kind == "redundancy":
        model = DistributedDataParallel(net)
        return model, ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
    options = dict(
        device_id=torch.device("cpu"),
        use_orig_params=kind == "original",
        sharding_strategy=ShardingStrategy[strategy],
        mixed_precision=MixedPrecision(*[torch.bfloat16] * 3) if mixed else None,
    )
    net.up, net.down = Fsdp(net.up, **options), Fsdp(net.down, **options)
    model = Fsdp(net, **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def whole(model, optimizer):
    """The weights and the optimizer's state by plain names, as torch gathers them."""
    if isinstance(model, Fsdp):
        weights = dict(model.state_dict())
        return bits({"weights": weights, "moments": _moments(model, optimizer, weights)})
    if not isinstance(optimizer, ZeroRedundancyOptimizer):
        return jobs.weights_and_moments(model, optimizer)
    found = _from_all(jobs.weights_and_moments(model, optimizer.optim))
    return {**found[0], "moments": {k: x for each in found for k, x in each["moments"].items()}}


def _moments(model, optimizer, weights):
    if any("_flat_param" in name for name, _ in model.named_parameters()):
        return Fsdp.optim_state_dict(model, optimizer)["state"]
    # On a CPU, torch gathers all moments of the original parameters into one and the same buffer.
    own = {name: optimizer.state.get(each) for name, each in model.named_parameters()}
    every, moments = _from_all(own), {}
    for name in own:
        held, key = [x[name] for x in every if x[name]], name.replace("_fsdp_wrapped_module.", "")
        for slot, first in held[0].items() if held else ():
            joined = first if slot == "step" else torch.cat([x[slot].flatten() for x in held])
            moments.setdefault(key, {})[slot] = joined.view(
                () if slot == "step" else weights[key].shape
            )
    return moments


def _from_all(value):
    found = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(found, value)
    return found


def share_held(optimizer):
    """The share of the first moments that this rank holds."""
    state = getattr(optimizer, "optim", optimizer).state
    held = sum(each["exp_avg"].numel() for each in state.values() if each)
    return held / sum(each.numel() for each in jobs.Net(normed=False).parameters())


def holding_back(model, is_early):
    if hasattr(model, "set_requires_gradient_sync"):
        return model.set_requires_gradient_sync(not is_early) or nullcontext()
    return model.no_sync() if is_early else nullcontext()


def train(rank, kind, no_sync=False, epochs=2, look=False, **options):
    model, optimizer = build(kind, rank, **options)
    hands, hand = (1, 0) if kind == "tp" else (rank.size, rank.number)
    seed_all(hand)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    data = jobs.samples(16 * hands)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, hands, hand))
    saved = model.module if kind == "redundancy" else model
    with rank.open(dict(model=saved, optimizer=optimizer, schedule=schedule)) as run:
        if look:
            processes.tell("entered", whole(model, optimizer))
        for epoch in run.epochs(epochs):
            loader.sampler.set_epoch(epoch)
            model.train()
            for _, x in run.batches(loader):
                rank.point(run, "step", run.step)
                is_early = (run.step + 1) % WINDOW > 0
                with holding_back(model, is_early) if no_sync else nullcontext():
                    (model(x).float() - noise()).square().mean().backward()
                if not is_early:
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                run.vars["score"] = model.eval()(data.tensors[1]).sum().item()
            schedule.step()
    if kind in ("flat", "original", "redundancy") and rank.size > 1:
        assert share_held(optimizer) < 0.7
    return whole(model, optimizer), run.vars, noise()


def stored(state, name="model"):
    """What ``load`` has returned, in the form of ``whole``."""
    moments = state["optimizer"]["state"].items()
    moments = {key.removeprefix(f"{name}."): each for key, each in moments}
    return bits({"weights": dict(state[name]), "moments": moments})
