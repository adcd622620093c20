"""The stall of a save under Lightning and Transformers, beside each framework's own save.

Both train distilgpt2 with AdamW. The two kinds of save take turns within one training, with a
step that saves nothing between them. A stall is the time from one step's end to the next's start.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

import keepstep.lightning
import keepstep.transformers
from keepstep import Every, Last
from keepstep.torch import load

TARGET = 5
"""How many times shorter than the framework's own save the stall must be."""
MODEL = "distilbert/distilgpt2"
KINDS = ("keepstep", "its own save", "no save")
"""By the step's number, modulo three."""


class Gaps:
    def __init__(self):
        self.times = defaultdict(list)
        self._since = None

    def step_ended(self, step):
        """True if it is the framework's turn to save."""
        self._since = KINDS[step % 3], time.perf_counter()
        return KINDS[step % 3] == "its own save"

    def step_begins(self):
        if self._since is not None:
            self.times[self._since[0]].append(time.perf_counter() - self._since[1])
        for thread in threading.enumerate():  # The peer is to have the disk to itself.
            if thread.name == "keepstep-writer":
                thread.join()


def samples(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (count, 16))]


def with_transformers(model, folder, steps, gaps):
    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            gaps.step_begins()

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = gaps.step_ended(state.global_step)

    settings = transformers.TrainingArguments(
        folder / "own",
        num_train_epochs=1,
        per_device_train_batch_size=1,
        save_strategy="no",
        save_total_limit=1,
        use_cpu=not torch.accelerator.is_available(),
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=samples(steps))
    trainer.add_callback(Timing())
    trainer.remove_callback(transformers.PrinterCallback)
    keepstep.transformers.attach(trainer, folder / "run", every=Every(steps=3), keep=Last(1))
    trainer.train()
    return model


def with_lightning(model, folder, steps, gaps):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def on_train_batch_start(self, batch, index):
            gaps.step_begins()

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *args):
            if gaps.step_ended(self.global_step):
                self.trainer.save_checkpoint(folder / "own.ckpt")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=5e-5)

    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = L.Trainer(max_epochs=1, devices=1, enable_checkpointing=False, **quiet)
    keepstep.lightning.attach(trainer, folder / "run", every=Every(steps=3), keep=Last(1))
    trainer.fit(module := Module(), DataLoader(samples(steps)))
    return module


def measure(train, parent, rounds):
    gaps, model = Gaps(), transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        trained = train(model, Path(folder), 3 * rounds + 1, gaps).state_dict()
        saved = load(Path(folder, "run"))["model"]
        size = keepstep.checkpoints(Path(folder, "run"))[-1].size
    if not all(torch.equal(saved[key], tensor.cpu()) for key, tensor in trained.items()):
        sys.exit("the last checkpoint does not hold the trained weights")
    print(f"{train.__name__.removeprefix('with_')}, {size / 1e9:.2f} GB; medians")
    medians = {kind: statistics.median(gaps.times[kind]) for kind in KINDS}
    for kind in KINDS:
        spread = f"({1000 * min(gaps.times[kind]):.0f} to {1000 * max(gaps.times[kind]):.0f})"
        print(f"  {kind:<14}{1000 * medians[kind]:7.0f} ms {spread}")
    ratio = medians["its own save"] / medians["keepstep"]
    print(f"  the stall is {ratio:.1f}x below its own save; the target is {TARGET}x")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.folder.mkdir(parents=True, exist_ok=True)
    ratios = [measure(way, args.folder, args.rounds) for way in (with_lightning, with_transformers)]
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
