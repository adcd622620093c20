"""A small conditional GAN, and the files that scripts without keepstep save it to."""

from collections import OrderedDict

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.main = nn.Linear(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(1))
        self.shortcut = nn.Linear(inputs, outputs)
        self.resizes = inputs != outputs

    def forward(self, x):
        """Where the width stays, the shortcut is never used, and so never gets a gradient."""
        return (self.shortcut(x) if self.resizes else x) + self.gain * self.main(x).tanh()


def gan(nf=4):
    g = nn.Sequential(nn.Linear(5, 2 * nf), Block(2 * nf, nf), nn.BatchNorm1d(nf), nn.Linear(nf, 3))
    d = nn.Sequential(nn.Linear(3, nf), Block(nf, nf))
    c = nn.Sequential(OrderedDict(judge=nn.Linear(nf, 1)))
    return {
        "G": g,
        "D": d,
        "C": c,
        "opt_g": torch.optim.Adam(g.parameters(), 1e-4, (0.0, 0.9)),
        "opt_d": torch.optim.Adam([*d.parameters(), *c.parameters()], 4e-4, (0.0, 0.9)),
    }


def train(state, steps=1):
    for _ in range(steps):
        for name, sign in (("opt_d", 1), ("opt_g", -1)):
            state[name].zero_grad()
            (sign * state["C"](state["D"](state["G"](torch.randn(4, 5)))).mean()).backward()
            state[name].step()
    return state


def prefixed(module, prefix="module."):
    return OrderedDict((prefix + key, value) for key, value in module.state_dict().items())


def save_2020(folder, state, epoch):
    folder.mkdir(exist_ok=True)
    for name in "GD":
        torch.save(state[name].state_dict(), folder / f"net{name}_{epoch}.pth")
    return folder


def save_2022(folder, state, epoch, **more):
    content = {
        "model": {f"net{name}": prefixed(state[name]) for name in "GDC"},
        "optimizers": {f"optimizer_{x.upper()}": state[f"opt_{x}"].state_dict() for x in "gd"},
        "epoch": epoch,
    }
    return saved(folder / f"state_epoch_{epoch:03d}.pth", {**content, **more})


def saved(path, content, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    torch.save(content, path, **options)
    return path


def only(state, *names):
    return {name: state[name] for name in names}
