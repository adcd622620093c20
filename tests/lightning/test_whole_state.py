"""State that Lightning's own checkpoint leaves out: attributes, and what start hooks build."""

import copy
import time
from collections import deque
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric
from tqdm import tqdm

from keepstep import MismatchError
from keepstep.lightning import export
from keepstep.torch import load
from tests.support import lightning_scripts as scripts
from tests.support.commands import keepstep
from tests.support.exactness import bits, noise, seed_all
from tests.support.lightning_scripts import Net, Noisy
from tests.support.runs import flip
from tests.support.trainers import InProcess, assert_exact, assert_exact_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def follow(average, module):
    for mine, theirs in zip(average.parameters(), module.parameters(), strict=True):
        mine.data.lerp_(theirs.data, 0.1)


class Warmup(LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 2:
            self.after.step()
        return [group["lr"] * 0.99 for group in self.optimizer.param_groups]


class Remembers(Net):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.scales, self.validated = gain, [0.5, 2.0], 0
        self.recent = deque(maxlen=3)
        self.register_buffer("center", torch.zeros(4), persistent=False)

    def on_train_start(self):
        self.anchor = {name: p.detach().clone() for name, p in self.head.named_parameters()}
        self.ramp = torch.linspace(1, 2, 6 * self.trainer.max_epochs)

    def on_train_epoch_start(self):
        self.scale = self.scales.pop(0)

    def on_validation_batch_end(self, *_):
        self.validated += 1

    def loss_of(self, batch):
        loss = super().loss_of(batch - self.center)
        if not self.training:
            return loss
        self.center = 0.9 * self.center + 0.1 * batch.mean(0)
        self.recent.append(loss.detach())
        loss = loss + (self.head.weight - self.anchor["weight"]).square().sum()
        assert self.ramp[self.global_step]
        return loss * self.gain * self.scale * (1 + self.validated) / (1 + sum(self.recent))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)
        scheduler = Warmup(optimizer, CosineAnnealingLR(optimizer, 20))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Average(L.Callback):
    """It has no state_dict."""

    def on_fit_start(self, trainer, module):
        self.average, self.mean = copy.deepcopy(module.head), MeanMetric()
        self.trainer, self.updates, self.bar = trainer, 0, None

    def on_train_epoch_start(self, trainer, module):
        self.bar = tqdm(disable=True)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.bar.update()
        self.updates += 1
        self.mean.update(outputs["loss"])
        follow(self.average, module.head)

    def result(self):
        return self.average, self.updates, self.mean.compute()


class Strict(Average):
    """Neither method works before on_train_start."""

    def on_fit_start(self, trainer, module):
        pass

    def on_train_start(self, trainer, module):
        super().on_fit_start(trainer, module)

    def state_dict(self):
        return {"average": self.average.state_dict(), "updates": self.updates}

    def load_state_dict(self, state):
        self.average.load_state_dict(state["average"])
        self.updates = state["updates"]


class Waits(Strict):
    """It keeps what it is loaded with for the next epoch's start."""

    waiting = None

    def load_state_dict(self, state):
        self.waiting = state

    def on_train_epoch_start(self, trainer, module):
        super().on_train_epoch_start(trainer, module)
        if self.waiting:
            super().load_state_dict(self.waiting)
            self.waiting = None


class Holds(Average):
    """Its state is a module, which Lightning would pickle."""

    def state_dict(self):
        return {"average": self.average, "updates": self.updates}

    def load_state_dict(self, state):
        self.average, self.updates = state["average"], state["updates"]


class Hooks(Average):
    """Its average lies in a helper object, and it saves through the checkpoint hooks."""

    def on_train_start(self, trainer, module):
        self.helper = SimpleNamespace(shadow=[p.detach().clone() for p in module.parameters()])

    def on_train_batch_end(self, trainer, module, *args):
        super().on_train_batch_end(trainer, module, *args)
        for mine, theirs in zip(self.helper.shadow, module.parameters(), strict=True):
            mine.lerp_(theirs.detach(), 0.1)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["average"] = self.average.state_dict()

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.average.load_state_dict(checkpoint["average"])

    def result(self):
        return super().result(), self.helper.shadow


class Lazy(Average):
    """It builds its average in the first step."""

    def on_fit_start(self, trainer, module):
        super().on_fit_start(trainer, module)
        self.average = None

    def on_train_batch_start(self, trainer, module, *_):
        self.average = self.average or copy.deepcopy(module.head)


class BuildsLate(scripts.Net):
    def on_fit_start(self):
        self.average = copy.deepcopy(self.head).requires_grad_(False)
        self.outside = [nn.Parameter(torch.ones(4))]
        self.trainer.optimizers[0].add_param_group({"params": self.outside})

    def on_train_start(self):
        self.adapter = nn.Linear(4, 4)
        self.trainer.optimizers[0].add_param_group({"params": self.adapter.parameters()})

    def loss_of(self, batch):
        if not self.training:
            return super().loss_of(batch)
        follow(self.average, self.head)
        return super().loss_of(self.adapter(batch) * self.outside[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Deepens(Net):
    """It gains a layer in each epoch's start hook, and other parts in its steps."""

    def __init__(self):
        super().__init__()
        self.blocks, self.gate, self.gains = nn.Sequential(), None, nn.ParameterList()

    def on_train_epoch_start(self):
        self.blocks.append(block := nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.trainer.optimizers[0].add_param_group({"params": block.parameters()})

    def on_train_batch_start(self, batch, index):
        if self.global_step == 1:
            self.gate = nn.TransformerEncoderLayer(4, 2, 4)
            self.register_buffer("center", batch.mean(0))
            self.gains.append(nn.Parameter(torch.ones(4)))
            new = [*self.gate.parameters(), *self.gains]
            self.trainer.optimizers[0].add_param_group({"params": new})
        elif self.global_step == 4:
            self.blocks.append(nn.Dropout(0.2))
            self.head = nn.Sequential(self.head, nn.Tanh())

    def forward(self, x):
        y = self.blocks(super().forward(x))
        return y if self.gate is None else self.gate(y - self.center) * self.gains[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Anneals(Net):
    def __init__(self, scale=1.0, weight=1.0, nested=None, api_key="first-secret"):
        nested = OmegaConf.create({"loss": {"power": 1.0}})
        super().__init__()
        self.save_hyperparameters()
        self.hparams.nested = nested

    def on_train_epoch_start(self):
        self.hparams.scale *= 0.5

    def on_train_batch_end(self, *_):
        self.hparams.nested.loss.power *= 0.9
        self.hparams.seen = self.hparams.get("seen", 0) + 1
        self.hparams.api_key = f"later-secret-{self.global_step}"

    def loss_of(self, batch):
        settings = self.hparams
        loss = super().loss_of(batch) ** settings.nested.loss.power
        return loss * settings.scale * settings.weight / (1 + settings.get("seen", 0))


class Measures(Net):
    """Its start hooks compute values from the weights, beside settings that do not need them."""

    def on_fit_start(self):
        self.rows = self.head.weight.detach().norm(dim=1)

    def on_train_start(self):
        self.limit = self.head.weight.norm().item() * 1.1
        self.ranking = sorted(range(4), key=lambda row: float(self.head.bias[row]))
        self.epochs, self.began = self.trainer.max_epochs, time.time()

    def loss_of(self, batch):
        if not self.training:
            return super().loss_of(batch)
        assert self.epochs == self.trainer.max_epochs and self.began > self.trainer.born
        drift = (self.head.weight.norm(dim=1) - self.rows)[self.ranking[0]]
        return super().loss_of(batch) * self.limit + drift.square()

    def setup(self, stage):
        self.trainer.born = time.time()


class Curriculum(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.made, self.chosen = 0, torch.arange(4)

    def train_dataloader(self):
        self.made += 1
        self.data = torch.utils.data.Subset(Noisy(40), [*self.chosen.tolist(), *range(self.made)])
        return DataLoader(self.data, 2, shuffle=True, drop_last=True)


class Chooses(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.chosen = torch.randperm(40)[:6]


class Levels(Noisy):
    level = 1

    def __getitem__(self, index):
        return super().__getitem__(index) * self.level


class GetsHarder(L.LightningDataModule):
    def train_dataloader(self):
        self.data = Levels(8)
        return DataLoader(self.data, 2, shuffle=True)


class Raises(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.datamodule.data.level += 1


class KeepsLoader(L.LightningDataModule):
    waiting = None

    def train_dataloader(self):
        self.loader = StatefulDataLoader(Noisy(8), 2, shuffle=True)
        if self.waiting:
            self.loader.load_state_dict(self.waiting)
        return self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.waiting = state


def fit(job, net=Net, hparams=None, made=(), data=None, pruning=None, **options):
    callbacks = [each() for each in made]
    callbacks += [] if pruning is None else [stock.ModelPruning(amount=0.2, **pruning)]
    model, trainer = net(**hparams or {}), scripts.make_trainer(job, callbacks, **options)
    trainer.fit(model, *([data()] if data else scripts.make_loaders("map", 0, False, 2)))
    return {
        "weights": dict(model.named_parameters()),
        "others": [each.result() for each in callbacks if isinstance(each, Average)],
        "optimizers": trainer.optimizers,
        "noise": noise(),
    }


def here(directory=None, **options):
    seed_all()
    return bits(fit(InProcess(directory), **options))


PRUNING = dict(pruning_fn="l1_unstructured")
CASES = {
    "attributes": dict(net=Remembers, made=[Average]),
    "callbacks that are built late": dict(made=[Strict, Waits, Holds, Hooks, Lazy]),
    "modules and groups that are built late": dict(net=BuildsLate),
    "a model that gains parts in training": dict(net=Deepens),
    "hparams that training changes": dict(net=Anneals),
    "values that start hooks compute from the weights": dict(net=Measures),
    "a curriculum": dict(
        data=Curriculum, made=[Chooses], reload_dataloaders_every_n_epochs=1, max_epochs=3
    ),
    "a dataset that each epoch changes": dict(data=GetsHarder, made=[Raises], max_epochs=3),
    "a DataModule's loader": dict(data=KeepsLoader),
    "pruning": dict(pruning=PRUNING, max_epochs=3, limit_train_batches=3),
    "pruning that stays": dict(
        pruning=dict(
            **PRUNING,
            make_pruning_permanent=False,
            use_global_unstructured=False,
            resample_parameters=True,
        ),
        max_steps=8,
        limit_train_batches=3,
        max_epochs=3,
    ),
}


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", CASES)
def test_a_killed_fit_ends_as_one_without_keepstep(tmp_path, case, stride):
    assert_exact(fit, tmp_path, stride, **CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_a_fit_goes_on_from_the_end_of_an_epoch(tmp_path, case, warned):
    for epochs in (1, 2):
        result = here(tmp_path, **CASES[case] | {"max_epochs": epochs})
    assert result == here(**CASES[case] | {"max_epochs": 2})
    assert warned() == []


@pytest.mark.long
def test_each_rank_gets_its_own_attributes_back(tmp_path):
    ends = [("step", 0, 2), ("step", 1, 1)]
    assert_exact_on_ranks(fit, tmp_path, ends, net=Remembers, made=[Average])


def test_a_setting_that_training_leaves_alone_takes_its_new_value(tmp_path):
    here(tmp_path, net=Remembers, max_steps=2)
    model = Remembers(gain=3.0)
    loaders = scripts.make_loaders("map", 0, False, 2)
    scripts.make_trainer(InProcess(tmp_path), max_steps=3).fit(model, *loaders)
    assert (model.gain, model.scales, len(model.recent)) == (3.0, [2.0], 3)


def test_an_export_has_the_plain_state(tmp_path):
    options = dict(net=Remembers, made=[Average], pruning=PRUNING)
    result = here(tmp_path / "run", **options)
    export(tmp_path / "run", tmp_path / "a.ckpt")
    model = Remembers.load_from_checkpoint(tmp_path / "a.ckpt")
    assert bits(dict(model.named_parameters())) == result["weights"]
    assert list(load(tmp_path / "run")) == ["model", "optimizer", "trainer"]


def test_stock_callbacks_and_loggers_draw_no_warning(tmp_path, warned):
    class Bar(stock.TQDMProgressBar):
        steps = 0

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.steps += 1

    class Files(stock.ModelCheckpoint):
        pass

    for limit in (4, 8):
        made = [Bar(), Files(tmp_path / "own"), stock.LearningRateMonitor(), stock.Timer()]
        made += [stock.EMAWeightAveraging(), stock.EarlyStopping("loss"), stock.ModelSummary()]
        options = dict(enable_progress_bar=True, enable_checkpointing=True, max_steps=limit)
        here(
            tmp_path / "run",
            made=[lambda x=x: x for x in made],
            logger=CSVLogger(tmp_path),
            **options,
        )
    assert made[0].steps == 8 and warned() == []


def test_a_large_average_is_saved_and_a_frozen_teacher_is_not(tmp_path, warned):
    class Large(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(5 << 20), requires_grad=False)

    class Shadow(Average):
        def on_train_start(self, trainer, module):
            self.teacher = nn.Linear(2048, 2048)
            self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}

        def on_train_batch_end(self, trainer, module, *args):
            super().on_train_batch_end(trainer, module, *args)
            weights = module.named_parameters()
            self.shadow = {name: self.shadow[name].lerp(p.detach(), 0.1) for name, p in weights}

        def state_dict(self):
            return self.shadow

        def result(self):
            return self.shadow

    for limit in (1, 2):
        result = here(tmp_path, net=Large, made=[Shadow], max_steps=limit)
    assert result == here(net=Large, made=[Shadow], max_steps=2) and warned() == []
    assert keepstep("show", tmp_path, "--json").json["size"] < 41 << 20


def test_what_cannot_be_saved_or_built_again_is_named_once(tmp_path, warned):
    class Grows(Net):
        on_load_checkpoint = L.LightningModule.on_load_checkpoint

        def on_train_batch_end(self, *_):
            self.numbers = iter(range(3))
            self.extra = nn.Linear(1, 1)
            self.extra.register_forward_hook(lambda *_: None)

    here(tmp_path, net=Grows, max_steps=3)
    attribute, entries = warned()
    assert "training changes model.numbers (cannot be stored)" in attribute
    assert "has gained entries since training began (extra.bias)" in entries
    assert "_forward_hooks" in entries and "Build them in the model's constructor" in entries


def test_hparams_that_training_leaves_alone_take_new_values_and_no_secret_is_stored(tmp_path):
    here(tmp_path, net=Anneals, max_steps=2)
    model = Anneals(weight=3.0)
    loaders = scripts.make_loaders("map", 0, False, 2)
    scripts.make_trainer(InProcess(tmp_path), max_steps=3).fit(model, *loaders)
    assert (model.hparams.weight, model.hparams.scale, model.hparams.seen) == (3.0, 0.5, 3)
    assert not any(b"-secret" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())


def test_a_late_part_that_the_script_no_longer_builds_is_a_mismatch(tmp_path):
    class Without(BuildsLate):
        def on_train_start(self):
            pass

    here(tmp_path, net=BuildsLate, max_steps=2)
    with pytest.raises(MismatchError, match="adapter"):
        here(tmp_path, net=Without)


def test_damage_to_the_attributes_falls_back_to_the_checkpoint_before(tmp_path, warned):
    here(tmp_path, made=[Average], max_steps=4)
    file = tmp_path / "step-000000004" / "_run.safetensors"
    flip(file, 8 * (file.stat().st_size - 1))
    assert here(tmp_path, made=[Average]) == here(made=[Average])
    assert "is damaged" in warned()[0]
