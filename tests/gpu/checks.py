"""What ``make gpu`` checks. Each is ``check(device, folder)``, and raises if it fails.

A script is run without keepstep, and then with it and SIGKILLs. Both must end with the same bits.
"""

import os
from functools import partial

import torch

from keepstep import checkpoints
from keepstep.rundir.reader import CheckpointReader
from keepstep.storage import open_storage
from tests.gpu import scripts, strategies
from tests.support import exactness

KILLS = [("step", 4), ("step", 9)]
"""One while gradients are being accumulated, and one right after an update."""


class NotPossible(Exception):
    """This machine cannot run the check."""


def assert_same(launches, expected):
    assert [line for child in launches for line in child.told("warning")] == []
    assert launches[-1].result == expected, "it ended with other bits than the unbroken script"
    assert launches[-1].told("point")[0] == KILLS[-1], "it did not go on from the last kill"


def single(script, device, folder, later_on=None, settings=None, **options):
    """The launches after the first are ``later_on`` another device, if that is given."""
    expected = exactness.launch(script, dict(options, device=device)).result
    devices = [device, *[later_on or device] * len(KILLS)]
    launches = [
        exactness.launch(script, dict(options, device=each), folder, kill, **settings or {})
        for each, kill in zip(devices, [*KILLS, None], strict=True)
    ]
    assert_same(launches, expected)


def on_another_gpu(script, device, folder):
    if device == "cuda" and torch.cuda.device_count() < 2:
        raise NotPossible("it needs two GPUs")
    single(script, f"{device}:1", folder, later_on=f"{device}:0")


def recurrent(device, folder):
    """cuDNN's dropout cannot be restored, and the resume must say so. The CPU's can."""
    if device == "cpu":
        return single(scripts.recurrent, device, folder)
    launch = partial(exactness.launch, scripts.recurrent, dict(device=device))
    assert launch(folder / "whole").result == launch().result, "saves have changed the training"
    launch(folder / "killed", KILLS[0])
    (warning,) = launch(folder / "killed").told("warning")
    assert "cuDNN keeps the random state of LSTM's dropout" in warning


def job(wrapper, device, folder, backend="nccl"):
    """NCCL needs a GPU for each rank. With gloo, two ranks can share one."""
    from tests.gpu import ranks
    from tests.support import jobs

    backend = backend if device == "cuda" else "gloo"
    size = min(2, torch.cuda.device_count()) if backend == "nccl" else 2
    options = dict(device=device, wrapper=wrapper, backend=partial(str, backend))
    launch = partial(jobs.launch, ranks.train, size, options=options)
    expected = jobs.results(launch())
    launches = [launch(folder, kill=(0, kill), end_on=[0]) for kill in KILLS] + [launch(folder)]
    for rank in range(size):
        assert_same([children[rank] for children in launches], expected[rank])
    manifest = CheckpointReader(open_storage(checkpoints(folder)[-1].path), "").manifest
    assert size == 1 or not manifest.job.differing, f"{manifest.job.differing} differ by rank"


def lightning_script(job, device):
    from tests.support.lightning_scripts import fit

    precision = "16-mixed" if scripts.set_up(device).type == "cuda" else "bf16-mixed"
    return fit(job, accelerator=device, devices=1, precision=precision)


def transformers_script(job, device):
    # With several GPUs in sight, the Trainer would use DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    from tests.support.transformers_scripts import train

    is_gpu = scripts.set_up(device).type == "cuda"
    return train(job, use_cpu=not is_gpu, fp16=is_gpu, bf16=not is_gpu)


def trainer(script, device, folder):
    from tests.support import trainers

    launch = partial(trainers.launch, script, dict(device=device))
    plain = launch()
    steps = trainers.steps_of([plain])
    launches = [launch(folder, kill) for kill in (*(steps[at] for _, at in KILLS), None)]
    assert launches[-1].result == plain.result, "it ended with other bits than the unbroken script"
    assert trainers.warnings_of(launches) == []
    assert len(trainers.steps_of(launches)) <= len(steps) + len(KILLS)


_OF_LIGHTNING = {
    "ModelParallelStrategy": None,
    "FSDPStrategy": "fsdp",
    "DeepSpeedStrategy": "deepspeed_stage_2",
}
_OF_TRANSFORMERS = {
    "from_pretrained": "fsdp2",
    "tensor parallelism": "tensor",
    "Accelerate's plugin": "plugin",
    "FSDP1": "fsdp1",
    "ZeRO": "zero",
}

# The slowest come first, as several run at once.
CHECKS = {
    "torch.compile": partial(single, scripts.compiled),
    "Transformers": partial(trainer, transformers_script),
    "Lightning": partial(trainer, lightning_script),
    **{
        f"Lightning, sharded by {name}": partial(strategies.of_lightning, strategy)
        for name, strategy in _OF_LIGHTNING.items()
    },
    **{
        f"Transformers, sharded by {name}": partial(strategies.of_transformers, strategy)
        for name, strategy in _OF_TRANSFORMERS.items()
    },
    "DDP": partial(job, "ddp"),
    "DDP, two ranks over gloo": partial(job, "ddp", backend="gloo"),
    "FSDP2": partial(job, "fsdp"),
    "FSDP2 with CPU offload": partial(job, "offload"),
    "AMP with a scaler and a fused optimizer": partial(single, scripts.mixed_precision),
    "the same with hide_copy": partial(
        single, scripts.mixed_precision, settings={"hide_copy": True}
    ),
    "a capturable optimizer with a tensor rate": partial(single, scripts.capturable),
    "a graph of the whole step": partial(single, scripts.graph_of_a_step),
    "a graph captured inside the block": partial(single, scripts.graph_of_a_step, inside=True),
    "a graph of both passes under AMP": partial(single, scripts.graph_of_the_passes),
    "gradients in one flat buffer": partial(single, scripts.flat_gradients),
    "data shuffled on the device": partial(single, scripts.shuffled_on_device),
    "an LSTM with dropout": recurrent,
    "AMP, relaunched on another GPU": partial(on_another_gpu, scripts.mixed_precision),
    "shuffling, relaunched on another GPU": partial(on_another_gpu, scripts.shuffled_on_device),
}
