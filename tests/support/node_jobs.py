"""Jobs whose ranks have different directories, as on nodes that share only the mirror."""

import hashlib
import os
from contextlib import nullcontext

import torch
from torch import distributed

from tests.support import processes
from tests.support.internals.storage import before_each_upload

SIZE = 1 << 19
"""Floats in a tensor. Its file is large enough to be linked, and to be taken into a spare."""


def _refuse(folder):
    raise OSError("the link is down")


def on_nodes(rank, script, nodes, uploads=True, env=(), **options):
    """Run ``script``. ``nodes`` has a letter for each rank: the name of its directory.

    ``rank`` is a ``Rank``, or a trainer's ``Job``.
    """
    os.environ.update(env)
    if rank.directory is not None:
        rank.directory /= nodes[rank.number if hasattr(rank, "number") else rank.rank]
    with nullcontext() if uploads else before_each_upload(_refuse):
        return script(rank, **options)


def stir(rank, steps, waits=True):
    """Each step mixes random numbers of all ranks into the state, whose hash it then tells."""
    torch.manual_seed(rank.number)
    shared, own = torch.zeros(SIZE), torch.zeros(SIZE)

    def described():
        return hashlib.sha1(shared.numpy().tobytes() + own.numpy().tobytes()).hexdigest()

    with rank.open({"shared": torch.nn.ParameterList([shared]), "own": own}) as run:
        processes.tell("resumed", (run.step, described()))
        for _ in run.steps(steps):
            if waits:
                run.wait()
                processes.tell("durable", run.step)
            rank.point(run, "step", run.step)
            distributed.all_reduce(drawn := torch.rand(8))
            shared.view(-1, 8).mul_(0.9).add_(drawn)
            own.add_(torch.rand(SIZE)).add_(shared)
            processes.tell("state", (run.step + 1, described()))
    return described()
