"""What users' scripts rely on: the names of the options, and the keys of ``--json``.

The keys of ``keepstep report`` are in ``tests/report/test_command.py``.
"""

import re

import pytest
import torch
from torch import nn

from keepstep import cli
from keepstep.torch import Run
from tests.support.commands import keepstep

COST_OPTIONS = "--step-time --save-cost --write-time --recovery-time --downtime --from"
COST_OPTIONS += " --upload-cost --upload-time --loss-mtbf"
OPTIONS = {
    "ls": "",
    "show": "--tensors --best --trusted",
    "verify": "",
    "diff": "--tensors --trusted",
    "export": "--format --only --force --best --trusted",
    "rollback": "",
    "drill": "--steps --kills --run --timeout",
    "report": "--html",
    "plan": f"{COST_OPTIONS} --mtbf --node-mtbf --nodes --failure-rate --overhead --interval",
    "simulate": f"{COST_OPTIONS} --work --interval --overhead --replicas --seed --plot "
    "--column --values --unit --dates --decimal --failure-states",
}
"""Beside ``--json``, ``--help`` and ``-h``."""

JOB = ("--step-time", "2", "--save-cost", "30s")
COSTS = {"step_time", "save_cost", "write_time", "recovery_time", "downtime"}
ANY_CHECKPOINT = {"path", "step", "epoch", "mid_epoch", "created", "size", "metrics"}
OWN_CHECKPOINT = ANY_CHECKPOINT | {"reason", "diverged", "series"}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_the_options(command):
    listed = keepstep(command, "--help").out.partition("\nOptions:\n")[2]
    first_column = " ".join(re.findall(r"^  (-.*?)(?:  |$)", listed, re.MULTILINE))
    names = re.findall(r"(?<![\w-])--?[a-z][\w-]*", first_column)
    assert set(names) == {*OPTIONS[command].split(), "--json", "--help", "-h"}


@pytest.fixture
def run(tmp_path):
    with Run(tmp_path / "run", dict(model=nn.Linear(1, 1, bias=False))) as run:
        run.tick()
    return tmp_path / "run"


def test_the_keys_of_plan():
    plan = keepstep("plan", *JOB, "--mtbf", "6h", "--interval", 9, "--json").json
    forecast = {"interval", "interval_seconds", "overhead", "goodput"}
    assert set(plan) == COSTS | forecast | {"mtbf", "policy", "reason", "current", "notes"}
    assert set(plan["current"]) == forecast


def test_the_keys_of_simulate(tmp_path):
    (log := tmp_path / "failures.csv").write_text("time_s\n1000\n5000\n12000\n")
    found = keepstep("simulate", log, *JOB, "--replicas", 1, "--json").json
    own = {"failures", "mtbf", "work", "replicas", "best_interval", "policies", "notes"}
    assert set(found) == COSTS | own
    parts = ("wall", "useful", "saving", "lost", "recovery", "downtime")
    assert set(found["policies"][0]) == {
        *("policy", "interval", "goodput", "waste_ratio", "saves"),
        *(f"{part}_seconds" for part in parts),
    }


def test_the_keys_of_ls(run):
    (listed,) = keepstep("ls", run, "--json").json
    assert set(listed) == OWN_CHECKPOINT


def test_the_keys_of_show(run, tmp_path):
    torch.save(dict(model=nn.Linear(1, 1, bias=False).state_dict()), tmp_path / "a.pth")
    own, foreign = (keepstep("show", path, "--json").json for path in (run, tmp_path / "a.pth"))
    details = {"format", "config", "not_finite", "objects"}
    assert set(own) == OWN_CHECKPOINT | details | {"world_size"}
    assert set(foreign) == ANY_CHECKPOINT | details | {"files"}
    for model in (own["objects"]["model"], foreign["objects"]["model"]):
        assert set(model) == {"kind", "type", "size", "tensors"}
        assert [set(each) for each in model["tensors"].values()] == [{"dtype", "shape", "tied_to"}]


def test_the_keys_of_verify(run):
    found = keepstep("verify", run, "--json").json
    assert set(found) == {"ok", "checkpoints", "launches"}
    (checkpoint,), (launch,) = found["checkpoints"], found["launches"]
    assert set(checkpoint) == set(launch) == {"path", "status", "problem"}
