"""The stall and the memory of a save under the Trainer and FSDP2, beside the Trainer's own save.

Two ranks train a Llama with AdamW, through Accelerate's plugin: with Transformers' own sharding,
the Trainer cannot save an optimizer. It writes sharded state dicts, which gathers nothing either.
The kinds of save take turns, and a stall is the time from one step's end to the next's start.
"""

import json
import os
import re
import threading
import time
from pathlib import Path

import torch
import transformers
from torch import distributed, multiprocessing
from torch.distributed.tensor import DTensor

from benchmarks import harness
from keepstep import Every, Last
from keepstep.transformers import attach
from tests.support.ports import free_port
from tests.support.without_gpus import accelerate_as_on_gpus

RANKS = 2
KINDS = ("keepstep", "the Trainer's own save", "no save")
"""By the step's number, modulo three."""
WARM_UP = 4
"""The peak of memory is read after these steps, in which only keepstep saves."""


class Turns(transformers.TrainerCallback):
    def __init__(self):
        self.stalls, self.peak, self._ended = [], 0, None

    def on_train_begin(self, *args, **kwargs):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step >= WARM_UP:
            self.stalls.append((KINDS[state.global_step % 3], time.perf_counter() - self._ended))
        for thread in threading.enumerate():  # Each save is to have the disk to itself.
            if thread.name == "keepstep-writer":
                thread.join()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == WARM_UP:
            self.peak = 1024 * int(
                re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            )
        control.should_save = (
            state.global_step % 3 == 1 and WARM_UP <= state.global_step < state.max_steps
        )
        distributed.barrier()
        self._ended = time.perf_counter()


def _rank(rank, port, options, has_keepstep):
    place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=RANKS, LOCAL_WORLD_SIZE=RANKS)
    place |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS=1)
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    width, layers = (256, 4) if options.small else (1024, 7)
    sizes = dict(hidden_size=width, intermediate_size=5 * width // 2, num_hidden_layers=layers)
    config = transformers.LlamaConfig(vocab_size=1024, num_attention_heads=8, **sizes)
    settings = transformers.TrainingArguments(
        options.folder / "own",
        max_steps=WARM_UP + 3 * options.rounds * has_keepstep,
        per_device_train_batch_size=1,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        fsdp=True,
        fsdp_config=dict(version=2, state_dict_type="SHARDED_STATE_DICT"),
        save_total_limit=1,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (256, 8))]
    with accelerate_as_on_gpus():
        model = transformers.LlamaForCausalLM(config)
        trainer = transformers.Trainer(
            model, settings, train_dataset=rows, callbacks=[turns := Turns()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if has_keepstep:
            attach(trainer, options.folder / "run", every=Every(steps=3), keep=Last(1))
        trainer.train()
    assert all(isinstance(each, DTensor) for each in model.parameters()), "it was not sharded"
    share = 3 * sum(each.to_local().nbytes for each in model.parameters())
    (options.folder / f"rank-{rank}").write_text(json.dumps([turns.stalls, turns.peak, share]))
    distributed.destroy_process_group()


def job(options, has_keepstep):
    multiprocessing.spawn(_rank, (free_port(), options, has_keepstep), RANKS)
    found = [json.loads((options.folder / f"rank-{rank}").read_text()) for rank in range(RANKS)]
    return zip(*found, strict=True)


def measure(options, targets):
    (_, plain_peaks, _), (stalls, peaks, shares) = job(options, False), job(options, True)
    times = harness.Samples()
    for of_ranks in zip(*stalls, strict=True):
        times.add(of_ranks[0][0], max(seconds for _, seconds in of_ranks))
    times.show(f"The slower rank's stall, for {sum(shares) / 1e9:.2f} GB on {RANKS} ranks")
    targets.times_below("the stall, below the Trainer's", times[KINDS[0]], times[KINDS[1]], 10)
    extra = max((a - b) / share for a, b, share in zip(peaks, plain_peaks, shares, strict=True))
    targets.at_most("the extra memory, over a rank's share", extra, 1.1)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=5)
