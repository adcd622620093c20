"""What ``make gpu`` runs, on the CPU, so that it still works when a GPU is to be had."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from tests.gpu import __main__ as command
from tests.gpu.checks import CHECKS, NotPossible

SERVERS = {"Lightning": "trainers", "Transformers": "trainers", "DDP": "jobs", "FSDP2": "jobs"}
REPEATS = ("two ranks over gloo", "another GPU", "sharded by")
"""On the CPU these do what another check does."""


def with_marks(name):
    marks = [pytest.mark.xdist_group(group) for key, group in SERVERS.items() if key in name]
    return pytest.param(name, marks=marks + [pytest.mark.long] * any(x in name for x in REPEATS))


@pytest.mark.parametrize("name", list(map(with_marks, CHECKS)))
def test_the_script_resumes_exactly(name, tmp_path):
    CHECKS[name]("cpu", tmp_path)


def test_the_benchmark_gives_each_figure(tmp_path, capsys):
    from benchmarks import gpu, harness

    options = Namespace(small=True, rounds=1, folder=tmp_path)
    gpu.measure_on(torch.device("cpu"), options, harness.Targets())
    _, *tables, _ = capsys.readouterr().out.split("\n\n")
    ways = gpu.PLAIN, gpu.HIDDEN, gpu.TORCH, gpu.DCP, gpu.STAGER
    assert [all(way in table for way in ways) for table in tables] == [True, True, False]
    assert all(way in tables[-1] for way in ("Run", "torch.load", "DCP load"))


def test_each_verdict_is_shown_and_only_a_failure_counts(capsys):
    def cannot(device, folder):
        raise NotPossible("it needs two GPUs")

    checks = {"sound": lambda *_: None, "broken": lambda *_: 1 / 0, "wide": cannot}
    assert command.run_checks(checks, "cpu") == ["broken"]
    shown = capsys.readouterr().out
    for part in ("ok      sound", "FAILED  broken", "ZeroDivisionError", "not run wide"):
        assert part in shown


@pytest.mark.long
def test_the_checks_pass_side_by_side_in_new_interpreters():
    names = "Lightning", "FSDP2", "a graph of the whole step"
    assert command.run_checks({name: CHECKS[name] for name in names}, "cpu") == []


def test_without_a_gpu_the_command_says_so_and_fails():
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and done.stderr.endswith("finds no CUDA device\n")
