"""The training whose run is kept in ``format-1``. Its arithmetic is exact on any machine.

That folder was written by commit 1253be6, which ran this file with the folder as its argument
three times: ``die_at`` 2, 5 and 7.
"""

import os
import random
import signal
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader

from keepstep import Every, Last
from keepstep.torch import Run


def train(directory, die_at=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = torch.nn.Linear(2, 1, dtype=torch.float64)
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(torch.arange(16.0, dtype=torch.float64).view(8, 2), 2, shuffle=True)
    state = dict(model=model, optimizer=optimizer, schedule=schedule)
    with Run(directory, state, every=Every(steps=1), keep=Last(1), config={"lr": 0.5}) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                if run.step == die_at:
                    run.wait()
                    os.kill(os.getpid(), signal.SIGKILL)
                draw = random.randrange(9) + np.random.randint(9) + torch.randint(9, ()).item()
                run.vars.setdefault("draws", []).append(draw)
                optimizer.zero_grad()
                (model(batch).sum() * draw).backward()
                optimizer.step()
            schedule.step()
    return run, [parameter.tolist() for parameter in model.parameters()]


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
