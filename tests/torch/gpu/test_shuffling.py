"""Loaders that draw their random numbers on a GPU, on the stand-in."""

from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader, Sampler

from keepstep import Every
from keepstep.torch import Run
from tests.support.gpus import ON_GPU, device_of, on
from tests.support.internals.pytorch import (
    following_loaders_on_the_cpu_only,
    forbidding_batch_fetches,
)
from tests.support.runs import Crash


class Drawing(Sampler):
    """It draws once for the pass, and again for each item."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        for index in self.draw(8).tolist():
            yield 8 * index + int(self.draw(8)[0])


def resident(draw):
    class Loader:
        def __iter__(self):
            return (torch.tensor([index], dtype=ON_GPU) for index in Drawing(draw))

    return Loader()


class Remembering:
    """Each pass shuffles the last one's order, which it makes at first use."""

    def __init__(self, draw):
        self.draw, self.order = draw, None

    def __iter__(self):
        if self.order is None:
            self.order = on(self.draw.index, torch.arange(8, dtype=ON_GPU))
        assert device_of(self.order).index == self.draw.index
        self.order = on(self.draw.index, self.order[self.draw(8)])
        return iter(self.order.split(1))


def sampled(draw):
    return DataLoader(torch.arange(64, dtype=ON_GPU), sampler=Drawing(draw))


def train(machine, directory, make, index=0, crash_at=None, source=None, **options):
    machine.start()

    def draw(size):
        return torch.randperm(size, generator=source or machine.generators[index])

    draw.index = index
    loader, state = make(draw), dict(weight=on(index, torch.zeros(1)))
    with suppress(Crash), Run(directory, state, every=Every(steps=1)) as run:
        seen = run.vars.setdefault("seen", [])
        for _ in run.epochs(2):
            for batch in run.batches(loader, **options):
                if run.step == crash_at:
                    run.wait()
                    raise Crash
                seen.append((int(batch), int(draw(99)[0])))
    return seen


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize(
    ("make", "options"), [(resident, {}), (Remembering, {}), (sampled, {}), (sampled, {"seed": 0})]
)
def test_the_order_is_that_of_the_unbroken_run(tmp_path, gpu, warned, make, options, index):
    expected = train(gpu.machine, tmp_path / "whole", make, **options)
    for crash_at, on_gpu in ((3, 0), (5, index), (12, 0)):
        train(gpu.machine, tmp_path / "run", make, on_gpu, crash_at, **options)
    assert train(gpu.machine, tmp_path / "run", make, index, **options) == expected
    assert warned() == []


def test_batches_on_a_gpu_that_do_not_repeat_are_reported(tmp_path, gpu, warned):
    for seed, crash_at in ((1, 4), (2, None)):
        unsaved = torch.Generator().manual_seed(seed)
        train(gpu.machine, tmp_path, resident, crash_at=crash_at, source=unsaved)
    first, warning, again = warned()
    assert "`source`" in first and again == first
    assert "did not repeat the batches" in warning


def test_a_checkpoint_that_lacks_the_order_says_so(tmp_path, gpu, warned):
    with following_loaders_on_the_cpu_only():
        train(gpu.machine, tmp_path, resident, crash_at=4)
    train(gpu.machine, tmp_path, resident)
    (warning,) = warned()
    assert "did not repeat the batches" in warning


class ShufflesItsData:
    def __init__(self, dtype, width):
        self.labels = torch.arange(8, dtype=dtype)
        self.samples = self.labels[:, None].repeat(1, width)

    def __iter__(self):
        order = torch.randperm(8)
        self.samples, self.labels = self.samples[order], self.labels[order]
        yield from zip(self.samples.split(2), self.labels.split(2), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, ON_GPU])
@pytest.mark.parametrize("crash_at", [2, 6, 8])
@pytest.mark.parametrize("is_large", [False, True])
def test_labels_are_never_restored_without_their_samples(
    tmp_path, gpu, warned, dtype, crash_at, is_large
):
    for stop in (crash_at, None):
        gpu.machine.start()
        loader = ShufflesItsData(dtype, 600_000 if is_large else 3)
        with suppress(Crash), Run(tmp_path, dict(w=torch.zeros(1)), every=Every(steps=1)) as run:
            for _ in run.epochs(3):
                for samples, labels in run.batches(loader):
                    assert torch.equal(samples[:, 0], labels)
                    if run.step == stop:
                        run.wait()
                        raise Crash
    assert run.step == 12
    starts_over = any("changes its samples from pass to pass" in w for w in warned())
    assert starts_over == is_large and bool(warned()) == starts_over


class FillsABuffer:
    def __init__(self, draw):
        self.draw, self.order, self.buffer = draw, torch.arange(8), torch.zeros(1, 1)

    def __iter__(self):
        self.order = self.order[self.draw(8)]
        return (self.buffer.fill_(index + 1) for index in self.order)


class KeepsTheOriginal:
    def __init__(self, draw):
        self.draw, self.order = draw, torch.arange(8)
        self.data = self.shuffled = torch.arange(8.0)[:, None]

    def __iter__(self):
        self.order = self.order[self.draw(8)]
        self.shuffled = self.data[self.order]
        return iter(self.shuffled)


@pytest.mark.parametrize("make", [FillsABuffer, KeepsTheOriginal])
def test_what_is_made_from_the_data_is_not_taken_for_it(tmp_path, gpu, warned, make):
    expected = train(gpu.machine, tmp_path / "whole", make)
    train(gpu.machine, tmp_path / "run", make, crash_at=12)
    assert train(gpu.machine, tmp_path / "run", make) == expected and warned() == []


def test_no_batch_is_fetched_from_the_device_between_saves(tmp_path, gpu):
    with forbidding_batch_fetches(), Run(tmp_path, dict(weight=torch.zeros(1)), every=None) as run:
        copies = [len(gpu.copies) for _ in run.batches(resident(torch.randperm))]
    assert copies == [0] * 8
