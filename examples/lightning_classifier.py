"""A Lightning classifier. Kill it at any time, and start it again with the same command."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from keepstep import Best, Last
from keepstep.lightning import attach


class Classifier(L.LightningModule):
    def __init__(self, width=256, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


if __name__ == "__main__":
    L.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(images[:300], labels[:300]), batch_size=100)

    trainer = L.Trainer(max_epochs=20, enable_checkpointing=False, logger=False)
    attach(trainer, "runs/lightning", keep=[Last(2), Best("accuracy", "max")])
    trainer.fit(Classifier(), train, validation)
