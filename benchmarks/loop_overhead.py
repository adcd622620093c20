"""What keepstep adds to a step that does not save, beside the same loop without it."""

import random
import statistics
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from keepstep import Every
from keepstep.torch import Run

ROUNDS = 5


class Augmented(Dataset):
    """Each sample moves all three global generators, which is the dearest case to follow."""

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return random.random() + np.random.rand() + torch.rand(()).item()


def as_it_is(batch):
    return batch


def microseconds_each(items):
    began = time.perf_counter()
    count = sum(1 for _ in items)
    return 1e6 * (time.perf_counter() - began) / count


def compare(name, plain, tracked):
    pairs = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder, Run(folder, {}, every=Every("1h")) as run:
            pairs.append((microseconds_each(plain()), microseconds_each(tracked(run))))
    without, with_ = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name:<24}{without:8.1f} us without, {with_:8.1f} us with: {with_ - without:+.1f} us")


def main():
    compare("run.steps", lambda: range(10**6), lambda run: run.steps(10**6))
    for workers in (0, 2):
        loader = DataLoader(Augmented(), shuffle=True, num_workers=workers, collate_fn=as_it_is)
        name = f"run.batches, {workers} workers"
        compare(name, lambda loader=loader: loader, lambda run, loader=loader: run.batches(loader))


if __name__ == "__main__":
    main()
