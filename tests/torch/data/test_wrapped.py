"""Loaders that Accelerate or Fabric has wrapped are exact, and skip by index."""

import itertools
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from keepstep.torch.data import private
from tests.support import exactness, jobs, launchers, processes
from tests.support import loaders as kinds
from tests.support.exactness import bits, noise, seed_all
from tests.support.loaders import Augmented, forever, learn, make_model
from tests.support.sweeps import long
from tests.support.trainers import ON_SERVER, SERVER

pytestmark = ON_SERVER
KINDS = {
    "plain": {},
    "seedable": {"use_seedable_sampler": True},
    "stateful": {"use_stateful_dataloader": True},
    "dispatched": {"dispatch_batches": True},
    "split": {"split_batches": True},
    "dispatched_split": {"dispatch_batches": True, "split_batches": True},
    "fabric": None,
}
WORKERS = {"num_workers": 2, "prefetch_factor": 1}
OPTIONS = {"none": {}, "workers": WORKERS, "persistent": {**WORKERS, "persistent_workers": True}}


@pytest.fixture(autouse=True)
def on_the_trainers_server(monkeypatch):
    monkeypatch.setattr(processes, "call", SERVER.call)
    monkeypatch.setattr(jobs, "SERVER", SERVER)


class Told(Augmented):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is None:
            processes.tell("read", index)
        return super().__getitem__(index)


def prepared(kind, options, size=7, dataset=None, **settings):
    """The wrapped loader, and a function that returns what the wrapper says of its pass."""
    dataset, shuffle = dataset or Told(size), dataset is None
    if kind == "fabric":
        from lightning.fabric import Fabric

        sampler = DistributedSampler(dataset, 1, 0)
        loader = DataLoader(dataset, 2, sampler=sampler, **OPTIONS[options])
        return Fabric(accelerator="cpu").setup_dataloaders(loader), lambda: None
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**KINDS[kind])
    accelerator = Accelerator(cpu=True, dataloader_config=config, **settings)
    loader = accelerator.prepare(DataLoader(dataset, 2, shuffle=shuffle, **OPTIONS[options]))
    state = accelerator.gradient_state
    return loader, lambda: (state.end_of_dataloader, state.remainder, loader.iteration)


def script(open_run, point, kind, options="none", how="batches", **settings):
    loader, facts = prepared(kind, options, **settings)
    seed_all(1 + int(os.environ.get("RANK", 0)))
    model, optimizer = make_model()
    state = {"model": model, "optimizer": optimizer}

    def step(run, batch):
        point(run, "step", run.step)
        learn(model, optimizer, [batch])
        run.vars.setdefault("seen", []).append((batch, facts()))

    with open_run(state if how == "batches" else {**state, "loader": loader}) as run:
        if how == "endless":
            batches = forever(loader)
            for _ in run.steps(9):
                step(run, next(batches))
        for epoch in run.epochs(3) if how != "endless" else ():
            for batch in loader if how == "ticks" else run.batches(loader):
                step(run, batch)
                if how == "ticks":
                    run.tick()
            point(run, "tail", epoch)
    return model, run.vars


QUICK = [
    ("seedable", "none", "batches"),
    ("stateful", "none", "endless"),
    ("dispatched", "none", "ticks"),
    ("fabric", "none", "batches"),
]


@pytest.mark.parametrize(("kind", "options", "how"), QUICK)
def test_killed_at_some_steps(tmp_path, kind, options, how):
    exactness.assert_exact(script, tmp_path, strides=(5,), kind=kind, options=options, how=how)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options", "how"),
    [
        *itertools.product(
            ["plain", "seedable", "stateful", "dispatched", "fabric"],
            ["none"],
            ["batches", "endless"],
        ),
        *(("plain", "none", how) for how in ("ticks", "both")),
        *(("stateful", options, "batches") for options in ("workers", "persistent")),
        ("seedable", "persistent", "endless"),
        ("fabric", "persistent", "ticks"),
    ],
)
def test_killed_at_every_step(tmp_path, kind, options, how):
    exactness.assert_exact(script, tmp_path, strides=(1,), kind=kind, options=options, how=how)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dispatched", "stateful"])
def test_a_prepared_stream(tmp_path, kind):
    exactness.assert_exact(script, tmp_path, strides=(2,), kind=kind, dataset=kinds.Stream())


@pytest.mark.parametrize("kind", ["stateful", *map(long, ["plain", "dispatched", "fabric"])])
def test_no_skipped_sample_is_read(tmp_path, kind):
    exactness.launch(script, {"kind": kind}, tmp_path, ("step", 10))
    assert len(exactness.launch(script, {"kind": kind}, tmp_path).told("read")) == 3


def validating(open_run, point, where):
    loader, validation = (prepared("stateful", "none")[0] for _ in range(2))
    with open_run({}) as run:
        for epoch in run.epochs(2):
            first = [*validation, noise()] if where == "head" else None
            for batch in run.batches(loader):
                point(run, "step", run.step)
                run.vars.setdefault("seen", []).append((first, batch, noise()))
            point(run, "tail", epoch)
            run.vars["seen"] += validation if where == "tail" else ()
    return run.vars


@pytest.mark.parametrize("where", ["tail", long("head")])
def test_a_stateful_validation_loader_gets_its_first_pass_only_once(tmp_path, where):
    exactness.assert_exact(validating, tmp_path, strides=(3,), where=where)


def on_rank(rank, **options):
    place = dict(RANK=rank.number, LOCAL_RANK=rank.number, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2)
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    seed_all(rank.number)
    result = script(rank.open, rank.point, **options)
    assert len(result[1]["seen"]) < 21 or "split" in options["kind"], "the data was not shared"
    return bits([result, noise()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dispatched", {}),
        *(long(kind, {}) for kind in ("plain", "seedable", "stateful", "split")),
        long("dispatched_split", {"how": "endless"}),
        long("plain", {"how": "endless", "rng_types": ["torch", "generator"]}),
    ],
    ids=str,
)
def test_two_ranks_with_a_padded_last_batch(tmp_path, kind, options):
    options = {"kind": kind, "size": 13, **options}
    plain = jobs.launch(on_rank, 2, None, options)
    for step in (3, 6):
        jobs.launch(on_rank, 2, tmp_path, options, kill=(0, ("step", step)), end_on=[0])
    last = jobs.launch(on_rank, 2, tmp_path, options)
    assert jobs.results(last) == jobs.results(plain) and jobs.told(last, "warning") == []
    # Six steps have used this many samples. A dispatcher pads a batch without reading any.
    used = 12 if "split" in kind else 13 + 8 if kind == "dispatched" else 16 + 8
    assert len(jobs.told(plain, "read")) - len(jobs.told(last, "read")) == used


def whole_loop(rank, is_held):
    accelerator, net, model, optimizer, scheduler, ema, _ = launchers.prepared(rank, "bf16")
    loader = accelerator.prepare(DataLoader(jobs.samples(14 * rank.size), 4, shuffle=True))
    state = {"accelerator": accelerator, **({"loader": loader} if is_held else {})}
    with rank.open(state) as run:
        for epoch in run.epochs(2):
            for numbers, x in run.batches(loader):
                rank.point(run, "step", run.step)
                with accelerator.accumulate(model):
                    accelerator.backward((model(x) - noise()).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    ema.step(model.parameters())
                seen = accelerator.sync_gradients, accelerator.gather_for_metrics(numbers)
                run.vars.setdefault("seen", []).append(seen)
            rank.point(run, "tail", epoch)
    assert sum(len(numbers) for _, numbers in run.vars["seen"]) == 2 * 14 * rank.size
    return bits([net, optimizer, scheduler, ema, run.vars, noise()])


@pytest.mark.long
@pytest.mark.parametrize(("size", "is_held"), [(1, True), (2, False)])
def test_a_whole_loop_killed_at_every_step(tmp_path, size, is_held):
    options = {"is_held": is_held}
    plain = jobs.launch(whole_loop, size, None, options)
    for point in plain[0].told("point"):
        killed = jobs.launch(whole_loop, size, tmp_path, options, kill=(0, point), end_on=[0])
        assert killed[0].code == -signal.SIGKILL, jobs.told(killed, "error")
    last = jobs.launch(whole_loop, size, tmp_path, options)
    assert jobs.results(last) == jobs.results(plain) and jobs.told(last, "warning") == []


def private_names():
    from accelerate.data_loader import DataLoaderDispatcher

    fabric, stateful = prepared("fabric", "none")[0], prepared("stateful", "none")[0]
    return [
        {private.FABRIC_BASE, private.FABRIC_COUNT} <= vars(fabric).keys(),
        private.is_dispatcher(DataLoaderDispatcher([0])) and not private.is_dispatcher(stateful),
        private.has_unused_iterator(stateful.base_dataloader) and not private.drops_last(stateful),
    ]


def test_the_private_names_are_still_there():
    assert SERVER.call(private_names).result == [True] * 3, "update keepstep.torch.data.private"
