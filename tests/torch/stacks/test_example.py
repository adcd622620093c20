"""examples/accelerate_loop.py, whose loader Accelerate has prepared too."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from accelerate import Accelerator

from keepstep import checkpoints
from keepstep.torch import load
from tests.support import launchers
from tests.support.exactness import bits
from tests.support.jobs import results, told
from tests.support.stacks import ON_SERVER, launch
from tests.support.sweeps import long

pytestmark = ON_SERVER
EXAMPLE = Path(__file__).parents[3] / "examples" / "accelerate_loop.py"


def example(rank, stop_after=None):
    if rank.size > 1:
        launchers.as_torchrun(rank)
    backward, calls = Accelerator.backward, []

    def counted(accelerator, loss):
        calls.append(backward(accelerator, loss))
        if len(calls) == stop_after:
            os.kill(os.getpid(), 15)

    sys.argv = [EXAMPLE.name, str(rank.directory)]
    with mock.patch.object(Accelerator, "backward", counted):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.parametrize("size", [1, long(2)])
def test_the_example_learns_and_resumes_within_an_accumulation(tmp_path, size):
    whole = launch(example, size, tmp_path / "whole")
    assert results(whole) == [None] * size and told(whole, "warning") == []
    assert checkpoints(tmp_path / "whole")[-1].metrics["accuracy"] > 0.8
    launch(example, size, tmp_path / "stopped", dict(stop_after=100))
    assert checkpoints(tmp_path / "stopped")[-1].mid_epoch
    assert told(launch(example, size, tmp_path / "stopped"), "warning") == []
    assert bits(load(tmp_path / "stopped")) == bits(load(tmp_path / "whole"))
