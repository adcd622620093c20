"""What each page's samples take for granted, and what must hold once they have run.

A set-up puts names in ``names`` and files in the current folder, yields while the samples run,
and then checks what they did. A page whose samples stand alone and show their output needs none.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import keepstep
from tests.support.mindspore_server import Lazy

# MindSpore's processes have no torch, and the others no MindSpore.
torch, adapter, gans = Lazy("torch"), Lazy("keepstep.torch"), Lazy("tests.support.gans")
exactness = Lazy("tests.support.exactness")


@dataclass(frozen=True)
class SetUp:
    around: object = None
    imported: str = "torch"
    """What the process has imported: "torch", "trainers" or "mindspore"."""
    is_long: bool = False
    """Whether it starts interpreters or servers, and so is left to ``make test-long``."""
    needs: str = ""
    """A module without which the page is skipped."""


SET_UPS = {
    "docs/how-to/accelerate.md": SetUp(imported="trainers"),
    "docs/how-to/deepspeed.md": SetUp(is_long=True),
    "docs/how-to/drill.md": SetUp(is_long=True),
    # Hydra needs an older OmegaConf than the other tests use, so `dev` does not install it.
    "docs/how-to/hydra.md": SetUp(is_long=True, needs="hydra"),
    "docs/how-to/lightning.md": SetUp(imported="trainers"),
    "docs/how-to/mindspore.md": SetUp(imported="mindspore"),
    "docs/how-to/several-gpus.md": SetUp(is_long=True),
    "docs/how-to/transformers.md": SetUp(imported="trainers"),
}


def page(*pages, **options):
    def register(function):
        SET_UPS.update(dict.fromkeys(pages, SetUp(around := contextmanager(function), **options)))
        return around

    return register


def newest(directory):
    return keepstep.checkpoints(directory)[-1]


def same(one, other):
    return exactness.bits(one) == exactness.bits(other)


def small_training(names):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(batch):
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step()

    sampler = torch.utils.data.DistributedSampler(range(2), 1, 0)
    names.update(torch=torch, model=model, optimizer=optimizer, train_step=train_step)
    names.update(sampler=sampler, loader=torch.utils.data.DataLoader(range(2), sampler=sampler))


@page("README.md", "README.zh.md", "docs/index.md")
def front_page(names):
    small_training(names)
    yield
    assert (newest("runs/demo").epoch, newest("runs/demo").step) == (10, 20)


@page("docs/concepts/exact-resume.md")
def exact_resume(names):
    small_training(names)
    names.update(scheduler=torch.optim.lr_scheduler.StepLR(names["optimizer"], 1))
    names.update(Run=adapter.Run, state=gans.only(names, "model", "optimizer", "scheduler"))
    yield
    assert newest("runs/demo").step == 20


@page("docs/how-to/notebooks.md")
def notebooks(names):
    yield
    assert newest("runs/notebook").step == 300


@page("docs/how-to/s3.md", is_long=True)
def s3(names):
    from tests.support.stores import own_server

    with own_server(prefer_weed=False) as store:  # moto starts sooner.
        os.environ.update(store.env)
        yield


@page("docs/reference/format.md")
def format_(names):
    saved = gans.gan()
    with adapter.Run("runs/gan", saved, every=None) as run:
        list(run.steps(12400))
    names["net_g"] = gans.gan()["G"]
    yield
    assert same(names["net_g"], saved["G"])


@page("docs/reference/policies.md")
def policies(names):
    yield
    with adapter.Run("run", {}, every=names["Cautious"](), keep=keepstep.Last(9)) as run:
        list(run.steps(2500))
    assert [checkpoint.step for checkpoint in keepstep.checkpoints("run")] == [1000, 2000, 2500]


@page("docs/reference/existing-files.md")
def existing_files(names):
    old, model = (torch.nn.ModuleDict({name: torch.nn.Linear(2, 2)}) for name in ("fc", "head"))
    torch.save(old.state_dict(), "old.pth")
    names.update(model=model, load=adapter.load)
    yield
    assert same(model.head, old.fc)
