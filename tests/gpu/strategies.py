"""The trainers' sharded strategies on two GPUs.

Those in ``REFUSED`` need a GPU to start, and ``attach`` refuses them until they have passed here.
"""

import importlib.util
from contextlib import nullcontext

import torch

from tests.gpu import scripts

REFUSED = {"fsdp": "FSDPStrategy", "deepspeed_stage_2": "DeepSpeedStrategy", "fsdp1": "FSDP1"}
_NEED_DEEPSPEED = ("deepspeed_stage_2", "zero")


def fit(job, device, strategy):
    from tests.support import lightning_scripts, sharded_scripts
    from tests.support.internals.adapters import serving_in_lightning

    scripts.set_up(device)
    if strategy not in REFUSED:
        return sharded_scripts.fit(job, accelerator=device)
    with serving_in_lightning(REFUSED[strategy]) if job.directory else nullcontext():
        return lightning_scripts.fit(job, accelerator=device, strategy=strategy)


def train(job, device, strategy, base):
    from tests.support import sharded_scripts, zero_scripts
    from tests.support.internals.adapters import serving_any_strategy_of_transformers

    if scripts.set_up(device).type == "cuda":
        torch.cuda.set_device(job.rank)
    if strategy == "zero":
        return zero_scripts.train(job, base, 3, device=device, max_steps=4)
    with serving_any_strategy_of_transformers() if strategy in REFUSED else nullcontext():
        return sharded_scripts.train(job, base, strategy or "plugin", device=device, max_steps=4)


def of_lightning(strategy, device, folder):
    _check(fit, [("step", 0, 1), ("step", 1, 1)], strategy, device, folder)


def of_transformers(strategy, device, folder):
    from tests.support.sharded_scripts import make_llama

    base = make_llama(folder / "base")
    _check(train, [("step", 2), ("step", 4)], strategy, device, folder / "run", base=base)


def _check(script, kills, strategy, device, folder, **options):
    """On the CPU, FSDP2 stands in for the strategies that cannot start there."""
    from tests.gpu.checks import NotPossible
    from tests.support.trainers import assert_exact_in_shards

    if device == "cuda" and torch.cuda.device_count() < 2:
        raise NotPossible("it needs two GPUs")
    if strategy in _NEED_DEEPSPEED and importlib.util.find_spec("deepspeed") is None:
        raise NotPossible("it needs deepspeed")
    strategy = None if device == "cpu" and strategy in REFUSED else strategy
    try:
        assert_exact_in_shards(script, folder, kills, device=device, strategy=strategy, **options)
    except AssertionError as error:
        if strategy not in REFUSED:
            raise
        raise NotPossible(f"{REFUSED[strategy]} must stay refused, as it failed: {error}") from None
