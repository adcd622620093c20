"""A Lightning training that uses every source of randomness, with options for the hard cases."""

import logging

import lightning as L
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchmetrics import MeanSquaredError, MetricCollection

from keepstep.lightning import attach
from tests.support.exactness import noise

QUIET = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False, logger=False)


class Noisy(Dataset):
    def __init__(self, size):
        self.size, self.shift = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.arange(4.0) * index / 10 + noise() + self.shift


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        share = slice(info.id, None, info.num_workers) if info else slice(None)
        return (Noisy(0)[index] for index in range(10)[share])


class Net(L.LightningModule):
    def __init__(self, width=8, lr=0.05, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head = nn.Linear(width, 4)
        self.errors = MetricCollection({"a": MeanSquaredError(), "b": MeanSquaredError(False)})
        self.history = []

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss_of(self, batch):
        x = torch.cat([b for b in batch if b is not None]) if isinstance(batch, list) else batch
        y = self(x)
        if self.training:
            self.errors.update(y.detach(), x)
        return (y - x).square().mean() * (1 + noise() / 10)

    def training_step(self, batch, index):
        self.log("loss", loss := self.loss_of(batch), on_step=True, on_epoch=True, batch_size=2)
        self.log_dict(self.errors, on_step=False, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.loss_of(batch), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.history.append(("val", self.global_step, self.logged("val")))

    def on_train_epoch_end(self):
        self.history.append(("epoch", self.current_epoch, self.logged("loss_epoch", "a", "b")))

    def logged(self, *names):
        return [float(self.trainer.callback_metrics.get(name, -1)) for name in names]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint.pop("history")

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.hparams.lr)
        schedulers = torch.optim.lr_scheduler
        each_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [each_step, schedulers.ExponentialLR(optimizer, 0.9)]


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "val"}]


class BusyHooks(Net):
    """Its hooks change the state and draw random numbers, so each must take effect once."""

    def on_fit_start(self):
        nn.init.normal_(self.head.weight, std=0.1)

    def on_train_start(self):
        self.offset = torch.randn(4)

    def on_train_epoch_start(self):
        self.scale = 1 + noise() / 10
        self.head.bias.data += self.offset
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.7

    def loss_of(self, batch):
        return super().loss_of(batch) * getattr(self, "scale", 1)


class Manual(Net):
    """Two optimizers, of which one accumulates by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 1 + (index % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.head, self.backbone)]


class NeverZeroes(Manual):
    """Each update uses the sum of all gradients so far."""

    def training_step(self, batch, index):
        self.manual_backward(Net.training_step(self, batch, index))
        for optimizer in self.optimizers():
            optimizer.step()


class PullsBatches(Net):
    def training_step(self, dataloader_iter):
        return super().training_step([next(dataloader_iter)[0] for _ in range(2)], 0)


class Remade(Net):
    """Its loader is made anew at each reload, from random numbers and the epoch."""

    order = torch.Generator().manual_seed(1)

    def val_dataloader(self):
        return DataLoader(torch.randn(4, 4), batch_size=2)

    def train_dataloader(self):
        picked = torch.randperm(20)[: 6 + 2 * self.current_epoch].tolist()
        subset = torch.utils.data.Subset(Noisy(20), picked)
        return DataLoader(subset, batch_size=2, shuffle=True, generator=self.order)


class OneSchedule(Net):
    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[1:]


class OneCycle(Net):
    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.AdamW(self.parameters()),
            self.trainer.estimated_stepping_batches,
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class OwnData(Net):
    """Its validation set is drawn at random, and each epoch's head changes its training set."""

    batch_size = 2

    def setup(self, stage):
        self.data = Noisy(12)
        assert self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(torch.randn(4, 4), batch_size=2)

    def on_train_epoch_start(self):
        self.data.shift = self.current_epoch + 1


class Points(L.Callback):
    def __init__(self, job, stop_at=None):
        self.job, self.stop_at = job, stop_at

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.job.point("step", trainer.current_epoch, index)
        trainer.should_stop |= trainer.global_step == self.stop_at

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        if not index and not trainer.sanity_checking:
            self.job.point("validation", trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        self.job.point("epoch", trainer.current_epoch)

    def on_train_end(self, trainer, module):
        self.job.point("end")


class Subclass(L.Trainer):
    def fit(self, model, *loaders, **options):
        return super().fit(model, *loaders, **options)


CALLBACKS = {
    "stopping": lambda: stock.EarlyStopping("val", mode="max", patience=2),
    "ema": lambda: stock.WeightAveraging(),  # Lightning 2.5.0 lacks it.
    "swa": lambda: stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None),
    "finder": lambda: stock.LearningRateFinder(num_training_steps=2),
    "unfreeze": lambda: stock.BackboneFinetuning(1),
    "accumulation": lambda: stock.GradientAccumulationScheduler({0: 1, 1: 2}),
}


def make_loaders(data, workers, persistent, batch_size):
    options = dict(batch_size=batch_size, num_workers=workers, persistent_workers=persistent)

    def shuffled(size):
        own = torch.Generator().manual_seed(size) if data != "map" else None
        return DataLoader(Noisy(size), shuffle=True, generator=own, **options)

    train = {
        "map": lambda: shuffled(12),
        "stream": lambda: DataLoader(Stream(), drop_last=True, **options),
        "cycle": lambda: [shuffled(10), shuffled(4)],
        "mixed": lambda: [DataLoader(Stream(), **options), shuffled(4)],
        "longest": lambda: CombinedLoader([shuffled(10), shuffled(4)], "max_size"),
        "long": lambda: DataLoader(Noisy(200), **options),
        "own": lambda: None,
    }[data]()
    return train, None if data == "own" else DataLoader(Noisy(4), **options)


def make_trainer(job, callbacks=(), stop_at=None, accumulate=1, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    made = [CALLBACKS[each]() if isinstance(each, str) else each for each in callbacks]
    defaults = {**QUIET, "max_epochs": 2, "enable_checkpointing": False}
    if job.ranks > 1:
        defaults |= dict(devices=job.ranks, strategy="ddp")
    trainer = Subclass(
        callbacks=[Points(job, stop_at), *made],
        accumulate_grad_batches=accumulate,
        **defaults | options,
    )
    job.attach(attach, trainer)
    return trainer


def fit(
    job,
    net=Net,
    hparams=None,
    data="map",
    workers=0,
    persistent=False,
    batch_size=2,
    ckpt_path=None,
    **options,
):
    model, trainer = net(**hparams or {}), make_trainer(job, **options)
    trainer.fit(model, *make_loaders(data, workers, persistent, batch_size), ckpt_path=ckpt_path)
    return {
        "weights": (dict(model.named_parameters()), dict(model.named_buffers())),
        "optimizers": trainer.optimizers,
        # What on_save_checkpoint adds is the first rank's.
        "history": model.history[-1:] if job.rank else model.history,
        "position": (trainer.global_step, trainer.current_epoch),
        "noise": noise(),
    }
