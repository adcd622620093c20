"""What a dataset builds up inside its workers comes back, and its caches are left alone."""

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from keepstep import Every
from keepstep.torch import Run
from tests.support import loaders as kinds
from tests.support.exactness import assert_exact, noise
from tests.support.loaders import Augmented, sample
from tests.support.sweeps import long

WORKERS = {"num_workers": 2, "prefetch_factor": 1}
OPTIONS = {"workers": WORKERS, "persistent": {**WORKERS, "persistent_workers": True}}


class Curriculum(Augmented):
    """Counts its calls, mixes in earlier samples, and opens a file on first use."""

    def __init__(self):
        super().__init__()
        self.calls, self.recent, self.file, self.is_open = 0, [], None, False

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = open(__file__), True  # noqa: SIM115
        self.calls += 1 - self.file.closed
        self.recent = [*self.recent[-2:], index]
        return sample(self.calls, sum(self.recent))


class Sharded(Augmented):
    """The number of the shard that is loaded must not come back without the shard."""

    def __init__(self):
        super().__init__()
        self.number, self.shard, self.cache = -1, None, {}
        self.table, self.is_filled = np.zeros((9, 1 << 14)), np.zeros(9, bool)

    def __getitem__(self, index):
        if self.number != index // 5:
            self.number, self.shard = index // 5, np.full(1 << 16, index // 5)
        if not self.is_filled[index]:
            self.table[index], self.is_filled[index] = index + 1, True
        cached = self.cache.setdefault(index, np.full(1 << 14, index))
        return sample(self.shard[0] + cached[0], self.table[index, 1])


class CountingStream(IterableDataset):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        for _ in range(9):
            self.calls += 1
            yield sample(self.calls, noise())


def script(open_run, point, kind, options, limit=None):
    loader = DataLoader(kind(), 2, **OPTIONS[options])
    with open_run({}) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(loader):
                point(run, "step", run.step)
                run.vars.setdefault("seen", []).append(batch)
                if run.batch + 1 == limit:
                    break
            point(run, "tail", epoch)
    return run.vars["seen"]


CASES = [
    *((kind, options, None) for kind in (Curriculum, Sharded) for options in OPTIONS),
    (CountingStream, "persistent", None),
    *((kind, "persistent", 3) for kind in (CountingStream, kinds.StatefulStream, Curriculum)),
]
QUICK = [*CASES[1:3], CASES[5]]


@pytest.mark.parametrize(
    ("kind", "options", "limit"), [x if x in QUICK else long(*x) for x in CASES]
)
def test_killed_at_some_steps(tmp_path, kind, options, limit):
    assert_exact(script, tmp_path, strides=(3,), kind=kind, options=options, limit=limit)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "options", "limit"), [CASES[1], *CASES[5:7]])
def test_killed_at_every_step(tmp_path, kind, options, limit):
    assert_exact(script, tmp_path, strides=(1,), kind=kind, options=options, limit=limit)


def test_a_cache_is_not_stored(tmp_path):
    with Run(tmp_path, {}, every=Every(steps=1)) as run:
        for _ in run.batches(DataLoader(Sharded(), 3, num_workers=1)):
            pass
    assert max(file.stat().st_size for file in tmp_path.glob("*/*.safetensors")) < 100_000


class Replaying(Augmented):
    def __init__(self):
        super().__init__()
        self.buffer = []

    def __getitem__(self, index):
        self.buffer.append(np.zeros(1 << 16))
        return len(self.buffer)


def test_a_buffer_that_is_too_large_is_named_at_once(tmp_path, warned):
    with Run(tmp_path, {}) as run:
        for _ in run.batches(DataLoader(Replaying(), 2, num_workers=1)):
            assert len(warned()) == 1 and "change dataset.buffer, which is too" in warned()[0]
