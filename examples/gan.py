"""A small text-conditioned GAN: it learns to draw handwritten digits from captions.

    python examples/gan.py runs/gan

Kill it whenever you like and start it again: it ends with the same weights. The images are
scikit-learn's copy of the UCI optical digits set (E. Alpaydin and C. Kaynak, 1998).
"""

import argparse
import copy
import json
import random
import zlib
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, Dataset

from keepstep.torch import Run

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PHRASES = ["a handwritten {}", "the digit {}", "the number {} in ink", "a small {}"]
NOISE, TEXT, WIDTH = 24, 32, 256


def encode(caption):
    """A frozen text encoder: the sum of one fixed random vector for each word."""
    seeds = (torch.Generator().manual_seed(zlib.crc32(word.encode())) for word in caption.split())
    return sum(torch.randn(TEXT, generator=seed) for seed in seeds) / 2


class CaptionedDigits(Dataset):
    def __init__(self):
        images, self.labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images, dtype=torch.float32) / 8 - 1
        self.captions = [[encode(phrase.format(name)) for phrase in PHRASES] for name in NAMES]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], random.choice(self.captions[self.labels[index]])


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(NOISE + TEXT, WIDTH), nn.LeakyReLU(0.2)),
            *(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)),
            *(nn.Linear(WIDTH, 64), nn.Tanh()),
        )

    def forward(self, text, noise=None):
        noise = torch.randn(len(text), NOISE) if noise is None else noise
        return self.layers(torch.cat([noise, text], 1))


def make_discriminator():
    return nn.Sequential(
        *(spectral_norm(nn.Linear(64, WIDTH)), nn.LeakyReLU(0.2)),
        *(spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.LeakyReLU(0.2)),
    )


class Head(nn.Module):
    """Scores the discriminator's features: is this a real image of what the caption says?"""

    def __init__(self):
        super().__init__()
        self.real = nn.Linear(WIDTH, 1)
        self.matches = nn.Linear(TEXT, WIDTH, bias=False)

    def forward(self, features, text):
        return self.real(features).squeeze(1) + (self.matches(text) * features).sum(1)


def draw_grid(generator, path, columns=12, cell=40):
    """One row of samples for each digit's caption."""
    noise = torch.randn(columns, NOISE, generator=torch.Generator().manual_seed(0))
    sheet = Image.new("L", (130 + columns * cell, 10 * cell), 255)
    for row, name in enumerate(NAMES):
        caption = PHRASES[0].format(name)
        ImageDraw.Draw(sheet).text((6, row * cell + 14), caption, fill=0)
        with torch.no_grad():
            ink = generator(encode(caption).expand(columns, TEXT), noise).view(-1, 8, 8)
        for column, pixels in enumerate(((1 - ink) * 127.5).to(torch.uint8)):
            digit = Image.fromarray(pixels.numpy()).resize((cell - 6,) * 2, Image.BICUBIC)
            sheet.paste(digit, (130 + column * cell, row * cell + 3))
    sheet.save(path)


def train(directory, epochs, report):
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(CaptionedDigits(), batch_size=64, shuffle=True, drop_last=True)
    net_g, net_d, net_c = Generator(), make_discriminator(), Head()
    average = copy.deepcopy(net_g).requires_grad_(False)
    opt_g = torch.optim.Adam(net_g.parameters(), 1e-3, betas=(0.5, 0.99))
    opt_d = torch.optim.Adam([*net_d.parameters(), *net_c.parameters()], 2e-3, betas=(0.5, 0.99))
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt_g, 0.99)

    def train_d(real, text):
        features, fake = net_d(torch.cat([real, net_g(text).detach()])).chunk(2)
        loss = functional.softplus(-net_c(features, text)).mean()
        loss += functional.softplus(net_c(fake, text)).mean()
        loss += functional.softplus(net_c(features, text.roll(1, 0))).mean() / 4
        opt_d.zero_grad()
        loss.backward()
        opt_d.step()

    def train_g(text):
        loss = functional.softplus(-net_c(net_d(net_g(text)), text)).mean()
        opt_g.zero_grad()
        loss.backward()
        opt_g.step()
        for mean, parameter in zip(average.parameters(), net_g.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.01)

    state = dict(G=net_g, D=net_d, C=net_c, average=average)
    state.update(opt_g=opt_g, opt_d=opt_d, schedule=schedule)
    with Run(directory, state, config={"width": WIDTH, "noise": NOISE}) as run:
        for _ in run.epochs(epochs):
            for real, text in run.batches(loader):
                train_d(real, text)
                train_g(text)
                report(run, epochs * len(loader))
            schedule.step()
    draw_grid(average, Path(directory, "digits.png"))


def report_for_people(run, total):
    if run.step % 500 == 0:
        print(f"step {run.step} of {total}")


def report_as_json(run, total):
    if run.step % 10 == 0:
        position = {"step": run.step, "total": total, "resumed_from": run.resumed_from}
        print(json.dumps(position | run.stats), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--epochs", type=int, default=120)
    parser.add_argument("--json", action="store_true", help="report progress as lines of JSON")
    args = parser.parse_args()
    train(args.directory, args.epochs, report_as_json if args.json else report_for_people)
