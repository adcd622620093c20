"""A subclass of DataLoader whose workers outlive an epoch is exact, with its own ``__iter__``."""

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from tests.support.exactness import assert_exact
from tests.support.loaders import Augmented, Doubling, forever, learn, make_model
from tests.support.sweeps import long

WORKERS = {"num_workers": 2, "prefetch_factor": 1}


class OneIterator(DataLoader):
    """Keeps one iterator over an endless sampler, as timm's and YOLO's loaders do."""

    def __init__(self, sampler, **options):
        super().__init__(Augmented(7), 2, sampler=sampler, **options)
        self.batches = BatchSampler(sampler, 2, False)
        object.__setattr__(self, "batch_sampler", Endless(self.batches))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return forever(self.sampler)


LOADERS = {
    "persistent": lambda: Doubling(Augmented(7), 2, True, persistent_workers=True, **WORKERS),
    "shuffled": lambda: OneIterator(RandomSampler(range(7)), **WORKERS),
    "by_epoch": lambda: OneIterator(DistributedSampler(range(7), 1, 0), **WORKERS),
    "no_workers": lambda: OneIterator(RandomSampler(range(7))),
}


def script(open_run, point, kind, is_held):
    loader, (model, optimizer) = LOADERS[kind](), make_model()
    state = {"model": model, "optimizer": optimizer, **({"loader": loader} if is_held else {})}
    with open_run(state) as run:
        for epoch in run.epochs(3):
            if kind == "by_epoch":
                loader.sampler.set_epoch(epoch)
            for batch in run.batches(loader):
                point(run, "step", run.step)
                learn(model, optimizer, [batch])
            point(run, "tail", epoch)
    return model


@pytest.mark.parametrize(
    ("kind", "is_held", "stride"),
    [
        *(("persistent", False, 6), ("by_epoch", False, 6)),
        *(long(kind, False, 1) for kind in LOADERS),
        *(long(kind, True, 2) for kind in ("persistent", "shuffled")),
    ],
)
def test_killed_in_later_epochs(tmp_path, kind, is_held, stride):
    assert_exact(script, tmp_path, strides=(stride,), kind=kind, is_held=is_held)
