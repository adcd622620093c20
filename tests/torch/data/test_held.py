"""A loader in ``state`` continues from its place, however the script iterates it."""

import itertools
import os
import random
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from keepstep import Every
from keepstep.errors import ArgumentTypeError
from keepstep.torch import Run
from tests.support import jobs
from tests.support import loaders as kinds
from tests.support.exactness import assert_exact, noise, seed_all
from tests.support.loaders import Ahead, Augmented, Logged, forever, learn, make_model
from tests.support.quick_start import starting_quickly
from tests.support.runs import Crash
from tests.support.sweeps import long

WORKERS = {"num_workers": 2, "prefetch_factor": 1}
PERSISTENT = {**WORKERS, "persistent_workers": True}
OPTIONS = {"none": {}, "workers": WORKERS, "persistent": PERSISTENT}


def shuffled(size=7, **options):
    return DataLoader(Augmented(size), batch_size=2, shuffle=True, **options)


class Training:
    def __init__(self, point, **state):
        self.model, self.optimizer = make_model()
        self.state = {"model": self.model, "optimizer": self.optimizer, **state}
        self.point = point

    def step(self, run, *batches):
        self.point(run, "step", run.step)
        learn(self.model, self.optimizer, batches)


def remakes(open_run, point, make, above=False):
    loader = make()
    training = Training(point, loader=loader)
    batches = iter(loader) if above else None
    with open_run(training.state) as run:
        batches = batches if above else iter(loader)
        fixed = next(batches) + noise()
        for _ in run.steps(9):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            training.step(run, batch, fixed)
    return training.model, next(batches, None)


def ticks_on_an_old_iterator(open_run, point, make):
    loader = make()
    training, batches = Training(point, loader=loader), forever(loader)
    next(batches)
    with open_run(training.state) as run:
        while run.step < 8:
            training.step(run, next(batches))
            run.tick()
    return training.model


def two_rates(open_run, point, make):
    shared = torch.Generator().manual_seed(1)
    loaders = {"often": make(generator=shared), "seldom": make(size=3, generator=shared)}
    training = Training(point, loaders=loaders)
    with open_run(training.state) as run:
        often, seldom = map(forever, loaders.values())
        for _ in run.epochs(3):
            for _ in run.batches(range(3)):
                extra = [next(seldom)] if run.step % 2 else []
                training.step(run, next(often) * noise(), *extra)
    return training.model


def counts_epochs(open_run, point, make):
    sampler = DistributedSampler(range(5), 1, 0)
    loader = DataLoader(Augmented(5), 2, sampler=sampler, **make.keywords)

    def endless():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader
            run.vars["passes"] = run.vars.get("passes", 0) + 1

    training, batches = Training(point, loader=loader), endless()
    with open_run(training.state) as run:
        for _ in run.steps(11):
            training.step(run, next(batches))
    return training.model, run.vars


def ticks_in_epochs(open_run, point, make, wrap=lambda loader: loader):
    first, second = make(size=3), wrap(make())
    training = Training(point, first=first, second=second)
    schedule = training.state["schedule"] = torch.optim.lr_scheduler.StepLR(training.optimizer, 2)
    with open_run(training.state) as run:
        for epoch in run.epochs(2):
            scale = noise()
            run.vars["heads"] = run.vars.get("heads", 0) + 1
            for batch in tqdm(first, disable=True):
                training.step(run, batch)
                run.tick()
            for batch in second:
                training.step(run, last := batch * scale)
                run.tick()
            point(run, "tail", epoch)
            run.vars["last"] = last
            schedule.step()
    return training.model, run.vars


def ticks_in_while(open_run, point, make):
    loader = make()
    training = Training(point, loader=loader)
    with open_run(training.state) as run:
        while run.step < 8:
            for batch in loader:
                training.step(run, batch)
                run.tick()
    return training.model


def new_iterator_each_epoch(open_run, point, make):
    loader = make(size=9)
    training = Training(point, loader=loader)
    with open_run(training.state) as run:
        for _ in run.epochs(3):
            batches = iter(loader)
            for _ in run.batches(range(2)):
                training.step(run, next(batches))
    return training.model


def makes_it_on_first_use(open_run, point, make):
    loader, held_out, batches = make(), make(size=9), None
    training = Training(point, loader=loader, held_out=held_out)
    with open_run(training.state) as run:
        for step in run.steps(4):
            if batches is None:
                batches = iter(loader)
            training.step(run, next(batches))
            if step % 2:
                samples = iter(held_out)
                run.vars[step] = next(samples)
    return training.model, run.vars


def evaluates_in_mid_pass(open_run, point, make):
    loader = make()
    training, batches = Training(point, loader=loader), forever(loader)
    with open_run(training.state) as run:
        for step in run.steps(6):
            if step % 2:
                run.vars[step] = [batch.sum() for batch in loader]
            training.step(run, next(batches))
    return training.model, run.vars


def given_to_batches(open_run, point, make, wrap=lambda loader: loader, held=True, sample=False):
    loader = make()
    training = Training(point, **({"loader": loader} if held else {}))
    if sample:
        next(iter(loader))
    with open_run(training.state) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(wrap(loader)):
                training.step(run, *(batch if isinstance(batch, tuple) else [batch]))
            point(run, "tail", epoch)
    return training.model


def wraps_what_is_in_state(open_run, point, make):
    loader = make()
    training, wrapper = Training(point, loader=loader), Ahead(loader)
    with open_run(training.state) as run:
        batches = forever(wrapper)
        for _ in run.steps(7):
            training.step(run, next(batches))
    return training.model


def counts_its_ticks(open_run, point, make):
    loader = make()
    training = Training(point, loader=loader)
    with open_run(training.state) as run:
        for _ in run.epochs(2):
            for number, batch in tqdm(enumerate(loader, 1), disable=True):
                training.step(run, batch * number)
                run.tick()
        while run.step < 16:
            for number, batch in enumerate(loader):
                training.step(run, batch * number)
                run.tick()
    return training.model


def validates(open_run, point, make):
    held_out, training = make(size=3), Training(point)
    with open_run(training.state) as run:
        for epoch in run.epochs(3):
            for batch in run.batches(shuffled(4)):
                training.step(run, batch)
            point(run, "tail", epoch)
            run.vars[epoch] = list(held_out)
    return training.model, run.vars


def zipped(loader):
    return zip(loader, itertools.repeat(torch.ones(1, 3)))


def ahead(size=7, **options):
    return Ahead(shuffled(size, **options))


SCRIPTS = {
    "remakes": remakes,
    "made_above": partial(remakes, above=True),
    "old_generator": ticks_on_an_old_iterator,
    "two_rates": two_rates,
    "counts_epochs": counts_epochs,
    "ticks_in_epochs": ticks_in_epochs,
    "ticks_in_while": ticks_in_while,
    "each_epoch": new_iterator_each_epoch,
    "first_use": makes_it_on_first_use,
    "evaluates": evaluates_in_mid_pass,
    "batches": given_to_batches,
    "batches_zipped": partial(given_to_batches, wrap=zipped),
    "batches_ahead": partial(given_to_batches, wrap=Ahead),
    "unheld_ahead": partial(given_to_batches, wrap=Ahead, held=False),
    "unheld_sampled": partial(given_to_batches, held=False, sample=True),
    "ticks_ahead": partial(ticks_in_epochs, wrap=Ahead),
    "counts_its_ticks": counts_its_ticks,
    "unheld_validation": validates,
    "wrapped_outside": wraps_what_is_in_state,
}
QUICK = [
    *((name, "none") for name in SCRIPTS if "unheld" not in name and "batches" not in name),
    *((name, "persistent") for name in ("made_above", "each_epoch", "unheld_ahead")),
    ("unheld_sampled", "persistent"),
    ("unheld_validation", "persistent"),
    ("batches_zipped", "none"),
]


@pytest.mark.parametrize(("name", "options"), QUICK)
def test_killed_at_some_steps(tmp_path, name, options):
    make = partial(shuffled, **OPTIONS[options])
    assert_exact(SCRIPTS[name], tmp_path, strides=(3,), make=make)


@pytest.mark.long
@pytest.mark.parametrize(("name", "options"), list(itertools.product(SCRIPTS, OPTIONS)))
def test_killed_at_every_step(tmp_path, name, options):
    make = partial(shuffled, **OPTIONS[options])
    assert_exact(SCRIPTS[name], tmp_path, strides=(1,), make=make)


def spawning(script, *arguments, **options):
    os.environ.update(starting_quickly(os.environ))
    return script(*arguments, **options)


@pytest.mark.long
@pytest.mark.parametrize(("name", "options"), [("made_above", PERSISTENT), ("remakes", WORKERS)])
def test_spawned_workers(tmp_path, name, options):
    make = partial(shuffled, 15, **options | {"num_workers": 1}, multiprocessing_context="spawn")
    assert_exact(partial(spawning, SCRIPTS[name]), tmp_path, strides=(5,), make=make)


def endless_on_rank(rank, steps):
    sampler = DistributedSampler(range(24), rank.size, rank.number)
    loader, seen = DataLoader(range(24), 2, sampler=sampler), []
    with rank.open({"loader": loader, "weight": torch.zeros(1)}) as run:
        batches = forever(loader)
        for _ in run.steps(steps):
            seen += next(batches).tolist()
    return seen


@pytest.mark.parametrize(("before", "after", "steps"), [(3, 2, 5), long(1, 2, 7)])
def test_another_world_size_splits_the_rest_of_the_pass(tmp_path, before, after, steps):
    first = jobs.launch(endless_on_rank, before, tmp_path, {"steps": 2})
    second = jobs.launch(endless_on_rank, after, tmp_path, {"steps": steps})
    assert sorted(itertools.chain(*jobs.results(first + second))) == list(range(24))


def test_a_count_around_a_progress_bar_is_named_unless_only_printed(tmp_path, warned):
    loader = DataLoader(range(3))
    with Run(tmp_path, {"data": loader}) as run:
        for number, _ in enumerate(tqdm(loader, disable=True)):
            print(number)
            run.tick()
    assert warned() == []
    with Run(tmp_path / "used", {"data": loader}) as run:
        for number, _ in enumerate(tqdm(loader, disable=True)):
            run.vars["number"] = number
            run.tick()
    assert len(warned()) == 1 and "tqdm(enumerate(loader))" in warned()[0]


@pytest.mark.parametrize("is_early", [False, True])
def test_a_break_between_a_draw_and_its_tick_is_named(tmp_path, warned, is_early):
    loader = DataLoader(range(9))
    with Run(tmp_path, {"data": loader}) as run:
        for _ in loader:
            if is_early and run.step == 3:
                break
            run.tick()
            if run.step == 4:
                break
    assert ["before run.tick()" in line for line in warned()] == [True] * is_early


class Preloading:
    """Holds the next batch, as the prefetcher of NVIDIA's examples does."""

    def __init__(self, loader):
        self.batches = iter(loader)
        self.ahead = next(self.batches)

    def next(self):
        batch, self.ahead = self.ahead, next(self.batches)
        return batch


def test_an_object_that_holds_the_next_batch_is_named(tmp_path, warned):
    loader, total = DataLoader(range(9)), torch.zeros(1)
    prefetcher = Preloading(loader)
    with Run(tmp_path, {"data": loader, "total": total}, every=Every(steps=1)) as run:
        for _ in run.steps(2):
            total += prefetcher.next()
    assert len(warned()) == 1 and "prefetcher" in warned()[0]


def other(kind, **options):
    if kind == "ahead":
        return ahead(**options)
    if kind == "subclass":
        return kinds.Doubling(Augmented(), batch_size=2, shuffle=True, **options)
    if issubclass(kind, kinds.Sized):
        return DataLoader(Augmented(), 2, sampler=kind(), **options)
    return DataLoader(kind(), 2, **options)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, WORKERS], ids=["none", "workers"])
@pytest.mark.parametrize(
    ("kind", "above"),
    [
        *itertools.product(
            [kinds.Stream, kinds.StatefulStream, kinds.KeepsItsPlace, kinds.DrawsPerIndex],
            [False, True],
        ),
        *((kind, False) for kind in ("ahead", "subclass", kinds.ShufflesInPlace)),
    ],
)
def test_other_kinds_of_loader(tmp_path, kind, above, options):
    make = partial(other, kind, **options)
    assert_exact(remakes, tmp_path, strides=(3,), make=make, above=above)


def draw(directory, loader, crash_at=None, above=False, state=True, steps=16):
    seed_all()
    seen, batches = [], iter(loader) if above else None
    with (
        suppress(Crash),
        Run(directory, {"data": loader} if state else {}, every=Every(steps=1)) as run,
    ):
        batches = batches if above else iter(loader)
        for step in run.steps(steps):
            if step == crash_at:
                raise Crash
            with suppress(KeyError):
                seen.append(next(batches).item())
    return seen


@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_no_skipped_sample_is_read(tmp_path, options, above):
    def loader(log):
        return DataLoader(Logged(tmp_path / log, 16), shuffle=True, **OPTIONS[options])

    before = draw(tmp_path / "run", loader("first"), 9, above)
    after = draw(tmp_path / "run", loader("second"), None, above)
    assert sorted(before + after) == list(range(16))
    # Above the block, the script's own workers ask for a batch each.
    early = before[:2] if above and OPTIONS[options] else []
    assert sorted(map(int, (tmp_path / "second").read_text().split())) == sorted(early + after)


def test_a_batch_that_fails_does_not_end_the_pass(tmp_path):
    def loader():
        return DataLoader({0: 0, 2: 2, 3: 3, 4: 4}, sampler=range(5))

    before = draw(tmp_path, loader(), crash_at=3, steps=5)
    assert before + draw(tmp_path, loader(), steps=5) == [0, 2, 3, 4]


@pytest.mark.parametrize("above", [False, True])
def test_a_loader_in_mid_pass_that_state_lacks_is_named_by_the_first_save(tmp_path, warned, above):
    draw(tmp_path, DataLoader(range(16)), crash_at=1, above=above, state=False)
    (warning,) = warned()
    assert "`loader`, a DataLoader of range (read at test_held.py:" in warning
    assert "Put the DataLoader in state" in warning
    draw(tmp_path, DataLoader(range(16)), above=above, state=False)
    assert len(warned()) == 2 and "not exact: the script held an iterator" in warned()[1]


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["none", "persistent"])
def test_so_is_the_stream_of_a_tick_loop(tmp_path, warned, options):
    with Run(tmp_path, {}, every=Every(steps=1)) as run:
        for _ in DataLoader(kinds.Stream(), **options):
            run.tick()
            assert len(warned()) == 1 and "middle of a pass" in warned()[0]


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["none", "persistent"])
def test_validation_and_sample_batches_raise_no_alarm(tmp_path, warned, options):
    held_out, shown = DataLoader(range(9), **options), DataLoader(range(9))
    with Run(tmp_path, {}, every=Every(steps=1)) as run:
        samples = iter(shown)
        next(samples)
        for _ in run.steps(3):
            list(held_out)
            for _ in held_out:
                break
            some = iter(shown)
            next(some)
    assert warned() == []


def prefetched(loader):
    yield from Ahead(loader)


@pytest.mark.parametrize("words", ["itertools.cycle", "reads ahead"])
def test_what_holds_batches_out_of_sight_is_named(tmp_path, warned, words):
    loader = DataLoader(range(9))
    with Run(tmp_path, {"data": loader}) as run:
        batches = prefetched(loader) if "ahead" in words else itertools.cycle(loader)
        for _ in run.steps(4):
            next(batches)
    assert len(warned()) == 1 and words in warned()[0]


def test_a_loader_may_be_put_in_state_or_taken_out_in_mid_run(tmp_path, warned):
    def launch(directory, held, crash_at=None):
        seed_all()
        loader, seen = shuffled(generator=torch.Generator().manual_seed(0)), []
        state = {"loader": loader} if held else {}
        with suppress(Crash), Run(directory, state, every=Every(steps=1)) as run:
            for _ in run.epochs(3):
                for batch in run.batches(loader):
                    if run.step == crash_at:
                        raise Crash
                    seen.append((batch.tolist(), random.random()))
        return seen

    parts = [launch(tmp_path / "a", *each) for each in [(False, 2), (True, 6), (False,)]]
    assert list(itertools.chain(*parts)) == launch(tmp_path / "b", False) and warned() == []


def test_an_iterator_in_state_is_refused(tmp_path):
    with pytest.raises(ArgumentTypeError, match="Give the DataLoader itself"):
        Run(tmp_path, {"data": iter(shuffled())})


def test_the_classes_are_left_as_they_were(tmp_path):
    owners = Ahead, DataLoader, type(iter(shuffled())).__base__
    before = [dict(vars(owner)) for owner in owners]
    draw(tmp_path, Ahead(DataLoader(range(4))), steps=2)
    assert [dict(vars(owner)) for owner in owners] == before
