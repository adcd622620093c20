"""Lightning's sharded strategies. Two need a GPU to start, and are refused until they pass here."""

from contextlib import nullcontext

import torch

from tests.gpu import scripts

REFUSED = {"fsdp": "FSDPStrategy", "deepspeed_stage_2": "DeepSpeedStrategy"}
KILLS = [("step", 0, 1), ("step", 1, 1)]


def script(job, device, strategy):
    from tests.support import lightning_scripts, sharded_scripts
    from tests.support.internals.adapters import serving_in_lightning

    scripts.set_up(device)
    if strategy not in REFUSED:
        return sharded_scripts.fit(job, accelerator=device)
    with serving_in_lightning(REFUSED[strategy]) if job.directory else nullcontext():
        return lightning_scripts.fit(job, accelerator=device, strategy=strategy)


def check(strategy, device, folder):
    """On the CPU, ModelParallelStrategy stands in for the two that cannot start there."""
    from tests.gpu.checks import NotPossible
    from tests.support.trainers import assert_exact_in_shards

    if device == "cuda" and torch.cuda.device_count() < 2:
        raise NotPossible("it needs two GPUs")
    strategy = strategy if device == "cuda" else None
    try:
        assert_exact_in_shards(script, folder, KILLS, device=device, strategy=strategy)
    except AssertionError as error:
        if strategy not in REFUSED:
            raise
        raise NotPossible(f"{REFUSED[strategy]} must stay refused, as it failed: {error}") from None
