import shutil
from pathlib import Path

import pytest

from keepstep.torch import load
from tests.released.script import train
from tests.support.commands import keepstep


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")


def test_a_run_of_format_1_resumes_exactly_with_its_history(stored, tmp_path, warned):
    (unbroken, expected), (resumed, weights) = train(tmp_path / "new"), train(stored)
    assert (resumed.resumed_from, resumed.stats["failures"]) == (7, 3)
    assert (weights, resumed.vars) == (expected, unbroken.vars)
    assert [line for line in warned() if "the torch version was" not in line] == []


def test_a_run_of_format_1_opens_and_verifies(stored):
    assert keepstep("verify", stored).code == 0
    assert keepstep("show", stored, "--json").json["config"] == {"lr": 0.5}
    (report,) = keepstep("report", stored, "--json").json["runs"]
    assert [launch["first_step"] for launch in report["launches"]] == [0, 2, 5]
    assert load(stored)["schedule"]["last_epoch"] == 1
