"""What a resume reads, and what it says when it cannot be exact."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from keepstep import Every
from keepstep.torch import Run
from tests.support import loaders as kinds
from tests.support.exactness import bits, noise, seed_all
from tests.support.internals.constants import tuned
from tests.support.loaders import Logged
from tests.support.runs import Crash, VirtualTime, steps_in


def batches_of(directory, loader, crash_at=None, epochs=2, make_run=Run, limit=None, **options):
    """The batches that one launch sees."""
    seen = []
    seed_all()
    try:
        with make_run(directory, {}, every=Every(steps=1)) as run:
            for _ in run.epochs(epochs):
                for batch in run.batches(loader, **options):
                    if run.step == crash_at:
                        raise Crash
                    seen.append((batch, noise()))
                    if run.batch + 1 == limit:
                        break
                run.save()
    except Crash:
        pass
    return seen


def samples(seen):
    return [index for batch, _ in seen for index in batch.tolist()]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_no_skipped_sample_is_read(tmp_path, options):
    def loader(log):
        return DataLoader(Logged(tmp_path / log), batch_size=2, shuffle=True, **options)

    before = samples(batches_of(tmp_path / "run", loader("first"), crash_at=9))
    after = samples(batches_of(tmp_path / "run", loader("second")))
    assert sorted(before[12:] + after) == list(range(12)) and len(after) == 6
    assert sorted(map(int, (tmp_path / "second").read_text().split())) == sorted(after)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_workers": 2}, "worker count was 0 and is now 2"),
        ({"batch_size": 3}, "batch size was 2 and is now 3"),
    ],
)
def test_a_changed_loader_is_warned_of_once_and_loses_no_sample(tmp_path, warned, change, words):
    options = {"dataset": range(12), "batch_size": 2, "shuffle": True}
    before = samples(batches_of(tmp_path, DataLoader(**options), crash_at=3))
    after = samples(batches_of(tmp_path, DataLoader(**options | change)))
    assert sorted(before + after[:6]) == sorted(after[6:]) == list(range(12))
    assert len(warned()) == 1 and "not exact" in warned()[0] and words in warned()[0]


@pytest.mark.parametrize(("size", "left"), [(20, 14), (4, 0)])
def test_a_dataset_of_another_length_goes_on_from_the_same_batch(tmp_path, warned, size, left):
    batches_of(tmp_path, DataLoader(range(12), batch_size=2), crash_at=3)
    after = samples(batches_of(tmp_path, DataLoader(range(size), batch_size=2)))
    assert after == [*range(size - left, size), *range(size)]
    assert len(warned()) == 1 and f"dataset length was 12 and is now {size}" in warned()[0]


def test_a_change_between_epochs_is_warned_of_too(tmp_path, warned):
    batches_of(tmp_path, DataLoader(range(4)), epochs=1)
    assert len(batches_of(tmp_path, DataLoader(range(4), num_workers=1), epochs=3)) == 8
    assert len(warned()) == 1 and "worker count" in warned()[0]


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 20))


@pytest.mark.parametrize("as_sampler", [False, True])
def test_an_order_that_does_not_repeat_is_noticed(tmp_path, warned, as_sampler):
    loader = DataLoader(range(1000), sampler=Unseeded()) if as_sampler else DataLoader(Unseeded())
    batches_of(tmp_path, loader, crash_at=10)
    assert len(batches_of(tmp_path, loader)) == 30
    assert len(warned()) == 1 and "did not repeat" in warned()[0]


def test_a_stream_that_has_shrunk_costs_no_later_epoch(tmp_path, warned):
    class Stream:
        def __init__(self, size):
            self.size = size

        def __iter__(self):
            return iter(range(self.size))

    batches_of(tmp_path, Stream(9), crash_at=5)
    assert [batch for batch, _ in batches_of(tmp_path, Stream(3))] == [0, 1, 2]
    assert "ended after 3 batches, and 5 had been taken" in warned()[0]


@tuned(draw_log_notes=4, draw_log_fingerprints=4)
def test_notes_are_bounded_and_a_sampler_without_memory_needs_no_more(tmp_path, warned):
    class Draws:
        def __iter__(self):
            return (torch.randint(99, ()).item() for _ in range(60))

    loader = DataLoader(range(99), sampler=Draws())
    whole = batches_of(tmp_path / "whole", loader, epochs=1)
    first = batches_of(tmp_path / "run", loader, crash_at=50)
    assert max(f.stat().st_size for f in tmp_path.glob("run/*/_run.safetensors")) < 100_000
    assert bits(first + batches_of(tmp_path / "run", loader, epochs=1)) == bits(whole)
    assert warned() == []


def test_with_a_seed_the_worker_count_may_change(tmp_path, warned):
    def loader(**options):
        return DataLoader(kinds.Augmented(), batch_size=2, sampler=kinds.DrawsPerIndex(), **options)

    whole = batches_of(tmp_path / "whole", loader(), seed=1)
    parts = [
        *batches_of(tmp_path / "run", loader(num_workers=2), 2, seed=1),
        *batches_of(tmp_path / "run", loader(), 4, seed=1),
        *batches_of(tmp_path / "run", loader(num_workers=1, persistent_workers=True), 7, seed=1),
        *batches_of(tmp_path / "run", loader(num_workers=2), seed=1),
    ]
    assert bits(parts) == bits(whole) and warned() == []
    assert bits(whole[0][0]) != bits(whole[5][0])
    assert bits(batches_of(tmp_path / "other", loader(), seed=2)) != bits(whole)


class OwnIterators(DataLoader):
    def _get_iterator(self):
        return super()._get_iterator()


def test_workers_that_cannot_be_followed_are_named_by_the_first_save(tmp_path, warned):
    def loader():
        return OwnIterators(range(4), num_workers=1, persistent_workers=True, shuffle=True)

    first = batches_of(tmp_path / "run", loader(), 1)
    assert len(warned()) == 1 and "Set persistent_workers=False" in warned()[0]
    parts = first + batches_of(tmp_path / "run", loader(), 6)
    parts += batches_of(tmp_path / "run", loader())
    assert len(warned()) == 2 and "persistent workers of this OwnIterators" in warned()[1]
    assert bits(parts) == bits(batches_of(tmp_path / "whole", loader()))


class ShufflesItsData:
    def __init__(self):
        self.data = torch.arange(5 << 20).reshape(-1, 4)

    def __iter__(self):
        self.data = self.data.roll(random.randrange(1, 99), 0)
        return iter(self.data[:6])


class Drawn:
    def __iter__(self):
        left = list(range(30))
        while left:
            yield left.pop(random.randrange(len(left)))

    def __len__(self):
        return 30


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (ShufflesItsData, "Have it shuffle indices"),
        (lambda: DataLoader(range(30), sampler=Drawn()), "give it a generator of its own"),
    ],
)
@tuned(draw_log_notes=4)
def test_what_a_resume_would_lose_is_named_in_the_first_epoch(tmp_path, warned, make, words):
    batches_of(tmp_path, make(), crash_at=5)
    assert len(warned()) == 1 and words in warned()[0]


def test_one_iterator_for_all_epochs_goes_on_after_the_first(tmp_path, warned):
    whole = batches_of(tmp_path / "whole", kinds.endless(), limit=2)
    first = batches_of(tmp_path / "run", kinds.endless(), crash_at=2, limit=2)
    assert bits(first + batches_of(tmp_path / "run", kinds.endless(), limit=2)) == bits(whole)
    assert warned() == []


class Restarting:
    """Is its own iterator, and begins a pass when it is asked for one, as DeepSpeed's loader."""

    def __init__(self):
        self.batches = None

    def __iter__(self):
        self.restart()
        return self

    def __next__(self):
        return next(self.batches)

    def restart(self):
        self.batches = (batch for batch in DataLoader(range(4), shuffle=True))


@pytest.mark.parametrize("limit", [None, 3])
def test_an_iterator_that_starts_over_for_each_pass_is_a_loader(tmp_path, warned, limit):
    def launch(name, crash_at=None):
        return batches_of(tmp_path / name, Restarting(), crash_at, epochs=3, limit=limit)

    parts = [*launch("run", 3), *launch("run", 5), *launch("run", 8), *launch("run")]
    assert bits(parts) == bits(launch("whole")) and warned() == []


def test_a_loader_that_fails_on_a_resume_costs_no_checkpoint(tmp_path, warned):
    batches_of(tmp_path, DataLoader(range(4), collate_fn=sum), crash_at=2, epochs=1)
    before = steps_in(tmp_path)
    with pytest.raises(ZeroDivisionError):
        batches_of(tmp_path, (1 / 0 for _ in range(4)), epochs=1)
    assert steps_in(tmp_path) == before and not any("no step left" in x for x in warned())


def test_reading_again_shows_progress(tmp_path, warned, caplog):
    time = VirtualTime()

    def slow():
        for index in range(9):
            time.now += 20
            yield index

    batches_of(tmp_path, slow(), crash_at=5, epochs=1)
    batches_of(tmp_path, slow(), epochs=1, make_run=time.run)
    assert [m.split("batch ")[1][:6] for m in caplog.messages if "loader again" in m] == [
        *("1 of 5", "3 of 5", "5 of 5")
    ]


def test_dataloader_is_left_as_it_was(tmp_path):
    before = dict(vars(DataLoader))
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    batches_of(tmp_path, loader, crash_at=1)
    assert dict(vars(DataLoader)) == before and loader.worker_init_fn is None
    assert [batch.item() for batch in loader] == [0, 1, 2, 3]
