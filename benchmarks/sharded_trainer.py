"""The stall and the memory of a save under a sharded trainer, beside that trainer's own save.

Two ranks train a Llama with AdamW. Each trainer writes sharded files, which gathers nothing either.
The Trainer gets FSDP2 from Accelerate's plugin: with Transformers' own sharding, it cannot save an
optimizer. The kinds of save take turns, and a stall is the time from one step's end to the next's
start. Extra memory is a rank's peak, less its peak in the same training without keepstep.
"""

import ctypes
import importlib
import json
import logging
import os
import re
import shutil
import threading
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import distributed, multiprocessing
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from benchmarks import harness
from keepstep import Every, Last, checkpoints
from keepstep.transformers import attach, export
from tests.support.ports import free_port
from tests.support.without_gpus import accelerate_as_on_gpus

RANKS = 2
OURS, THEIRS, NEITHER = KINDS = "keepstep", "the trainer's own save", "no save"
"""By the number of steps done, modulo three."""
WARM_UP = 4
"""The peak of memory is read after these steps, in which only keepstep saves."""
SETTINGS = dict(every=Every(steps=3), keep=Last(1))


class Turns:
    """Measures on one rank. A training calls it at both ends of each step."""

    def __init__(self, own_folder, steps):
        self.own_folder, self.steps = own_folder, steps
        self.stalls, self.peak, self._ended = [], 0, None

    def step_begins(self, done):
        if not done:
            _reset_peak()
        if done >= WARM_UP:
            self.stalls.append((KINDS[done % 3], time.perf_counter() - self._ended))
        for thread in threading.enumerate():  # Each save is to have the disk to itself.
            if thread.name == "keepstep-writer":
                thread.join()
        distributed.barrier()
        if distributed.get_rank() == 0:
            shutil.rmtree(self.own_folder, ignore_errors=True)

    def step_ended(self, done):
        """True if it is the trainer's turn to save."""
        if done == WARM_UP:
            self.peak = _memory("VmHWM")
            _keep_freed_blocks(up_to=32 << 20)  # As glibc comes to do by itself.
        distributed.barrier()
        self._ended = time.perf_counter()
        return KINDS[done % 3] == THEIRS and WARM_UP <= done < self.steps


def _keep_freed_blocks(up_to):
    """Freed tensors that stay in the heap move a peak by as much as a rank's share."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(mmap_threshold, up_to)
    ctypes.CDLL(None).mallopt(trim_threshold, 2 * up_to)


def _reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _has_dtensors(model):
    return all(isinstance(each, DTensor) for each in model.parameters())


def with_transformers(stage, model, rows, turns, run):
    """Under DeepSpeed's ZeRO, or under FSDP2 if there is no ``stage``."""

    class Calls(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            turns.step_begins(state.global_step)

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = turns.step_ended(state.global_step)

    sharding = dict(fsdp=True, fsdp_config=dict(version=2, state_dict_type="SHARDED_STATE_DICT"))
    if stage:
        importlib.import_module("tests.support.quiet_deepspeed")
        zero = {"stage": stage, "reduce_bucket_size": 4 * model.config.hidden_size**2}
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        sharding = dict(deepspeed=config | {"zero_optimization": zero}, bf16=True)
    settings = transformers.TrainingArguments(
        str(turns.own_folder),
        max_steps=turns.steps,
        per_device_train_batch_size=1,
        save_strategy="no",
        optim="adamw_torch",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        **sharding,
    )
    with nullcontext() if stage else accelerate_as_on_gpus():
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Calls()])
        trainer.remove_callback(transformers.PrinterCallback)
        if run:
            attach(trainer, run, **SETTINGS)
        trainer.train()
    engine = trainer.model_wrapped
    assert engine.zero_optimization_stage() == stage if stage else _has_dtensors(model)


def with_lightning(model, rows, turns, run):
    import lightning as L

    import keepstep.lightning

    class Module(L.LightningModule):
        def configure_model(self):
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])
            self.model = model

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_start(self, *args):
            turns.step_begins(self.global_step)

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *args):
            if turns.step_ended(self.global_step):
                self.trainer.save_checkpoint(turns.own_folder)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=L.pytorch.strategies.ModelParallelStrategy(RANKS, 1),
        max_steps=turns.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if run:
        keepstep.lightning.attach(trainer, run, **SETTINGS)
    trainer.fit(Module(), DataLoader(rows))
    assert _has_dtensors(model)


CASES = {
    "fsdp2": partial(with_transformers, None),
    "zero2": partial(with_transformers, 2),
    "zero3": partial(with_transformers, 3),
    "lightning": with_lightning,
}


def _rank(rank, port, train, options, folder, has_keepstep):
    place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=RANKS, LOCAL_WORLD_SIZE=RANKS)
    place |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS=1, GROUP_RANK=0)
    place |= dict(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="benchmark")
    os.environ.update({name: str(value) for name, value in place.items()})
    warnings.simplefilter("ignore")
    _keep_freed_blocks(up_to=64 << 10)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    width, layers = (256, 4) if options.small else (1024, 7)
    sizes = dict(hidden_size=width, intermediate_size=5 * width // 2, num_hidden_layers=layers)
    config = transformers.LlamaConfig(vocab_size=1024, num_attention_heads=8, **sizes)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (256, 8))]
    turns = Turns(folder / "own", WARM_UP + 3 * options.rounds * has_keepstep)
    train(transformers.LlamaForCausalLM(config), rows, turns, has_keepstep and folder / "run")
    (folder / f"rank-{rank}").write_text(json.dumps([turns.stalls, turns.peak]))
    distributed.destroy_process_group()


def job(train, options, folder, has_keepstep):
    multiprocessing.spawn(_rank, (free_port(), train, options, folder, has_keepstep), RANKS)
    found = [json.loads((folder / f"rank-{rank}").read_text()) for rank in range(RANKS)]
    return zip(*found, strict=True)


def memory_of_export(folder):
    """Return the memory that an export takes at its peak, over the size of the model."""
    _reset_peak()
    before = _memory("VmRSS")
    export(folder / "run", folder / "model", max_shard_size="100MB")
    extra = _memory("VmHWM") - before
    return extra / sum(each.stat().st_size for each in (folder / "model").glob("*.safetensors"))


def measure(options, targets):
    for name in options.only:
        (folder := options.folder / name).mkdir()
        _, plain_peaks = job(CASES[name], options, folder, False)
        stalls, peaks = job(CASES[name], options, folder, True)
        size, times = checkpoints(folder / "run")[-1].size, harness.Samples()
        for of_ranks in zip(*stalls, strict=True):
            times.add(*max(of_ranks))
        times.show(f"{name}: {size / 1e6:,.0f} MB on {RANKS} ranks, the slower rank's stall")
        targets.times_below(f"the stall below {THEIRS}", times[OURS], times[THEIRS], 10)
        extra = max(ours - plain for ours, plain in zip(peaks, plain_peaks, strict=True))
        targets.at_most("extra memory over a rank's share", extra * RANKS / size, 1.1)
        if name != "lightning":
            targets.at_most("an export's memory over the model's size", memory_of_export(folder), 1)
        shutil.rmtree(folder)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=5, parts=tuple(CASES))
