import math
import os
import pty
import subprocess
import sys

import pytest
import torch
from torch import nn

from keepstep import Last
from keepstep.torch import Run, save
from tests.support.commands import keepstep
from tests.support.native import save_steps
from tests.support.runs import contents, flip


@pytest.fixture
def run(tmp_path):
    model = nn.Linear(2, 3)
    model(torch.ones(2)).sum().backward()
    with Run(tmp_path / "run", {"G": model}, keep=Last(3), config={"nf": 64}) as run:
        for epoch in run.epochs(3):
            list(run.batches("ab"))
            model.bias.data[0] = math.nan if epoch == 2 else 0
            run.save(metrics={"fid": [12.5, 9.0, math.inf][epoch]})
    return tmp_path / "run"


def test_ls(run):
    heading, *rows = keepstep("ls", run).out.splitlines()
    assert heading.split()[:2] == ["step", "epoch"]
    assert [row.split()[:2] for row in rows] == [["2", "1"], ["4", "2"], ["6", "3"]]
    assert rows[0].endswith("fid=12.5") and "DIVERGED" in rows[2]
    listed = keepstep("ls", run, "--json").json
    assert [c["metrics"]["fid"] for c in listed] == [12.5, 9, "inf"]
    assert keepstep("ls", listed[0]["path"], "--json").json == listed[:1]


def test_ls_tells_a_mistyped_path_from_the_folder_above_a_run(run):
    assert "no such folder" in keepstep("ls", run.parent / "typo").err
    assert "It holds run" in keepstep("ls", run.parent).err


def test_rollback_to_a_missing_step_lists_the_steps_and_no_argument_of_run(run):
    error = keepstep("rollback", run, "3").err
    assert "step 3" in error and "2, 4, 6" in error and "resume=" not in error


def test_h_is_short_for_help():
    assert "oldest first" in keepstep("ls", "-h").out


def test_show(run):
    shown = keepstep("show", run, "--json").json
    assert (shown["step"], shown["config"], shown["objects"]["G"]["size"]) == (4, {"nf": 64}, 36)
    text = keepstep("show", next(run.glob("step-000000006*")), "--tensors").out
    assert "not finite   G/bias" in text and "G/weight  float32  [3, 2]" in text


def test_names_cannot_steer_the_terminal(tmp_path):
    save(tmp_path, {"\x1b[2J\ud800": {"w": torch.ones(1)}})
    assert "\\x1b[2J\\ud800" in keepstep("show", tmp_path, "--tensors").out


@pytest.mark.parametrize(
    "name", ["step-000000002/G.safetensors", "step-000000004/manifest.json", "launches/000001.json"]
)
@pytest.mark.parametrize("harm", [lambda f: flip(f, 8 * f.stat().st_size - 9), os.unlink])
def test_verify_names_the_damage_and_changes_nothing(run, name, harm):
    sound = keepstep("verify", run)
    assert (sound.code, sound.out.count("ok  ")) == (0, 3)
    harm(run / name)
    before = contents(run)
    found = keepstep("verify", run)
    assert found.code == 1 and name in found.out and "problems: 1" in found.out
    assert keepstep("verify", run, "--json").json["ok"] is False
    assert contents(run) == before


@pytest.mark.parametrize("command", ["ls", "show", "verify"])
def test_a_path_that_holds_nothing_is_an_error(tmp_path, command):
    output = keepstep(command, tmp_path / "typo")
    assert output.code == 2 and "typo is neither" in output.err and output.out == ""


def test_on_a_terminal_verify_shows_progress_and_needs_no_torch(run):
    script = "import sys; sys.modules['torch'] = None; import keepstep.__main__"
    terminal, inside = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    command = [sys.executable, "-c", script, "verify", run]
    done = subprocess.run(command, stderr=inside, stdout=subprocess.PIPE, env=environment)
    os.close(inside)
    shown = os.read(terminal, 1 << 16).decode()
    os.close(terminal)
    assert done.returncode == 0 and "(3 of 3)" in shown and b"problems: 0" in done.stdout


def test_ls_lists_what_it_can_and_fails_on_a_damaged_manifest(run):
    flip(run / "step-000000004/manifest.json", 900)
    output = keepstep("ls", run, "--json")
    assert [c["step"] for c in output.json] == [2, 6]
    assert output.code == 1 and "step-000000004/manifest.json" in output.err


def test_a_frameworks_directory_stands_for_the_runs_of_all_its_prefixes(tmp_path):
    save_steps(tmp_path, 4, prefix="q")
    save_steps(tmp_path, 1, 2)
    save_steps(tmp_path, 2, anew=True)
    names = ["q-4.ckpt", "p.keepstep/step-000000002/p-2.ckpt", "p-2.ckpt"]
    assert [row.split()[-1] for row in keepstep("ls", tmp_path).out.splitlines()[1:]] == names
    listed = keepstep("ls", tmp_path, "--json").json
    assert [c["path"] for c in listed] == [str(tmp_path / name) for name in names]
    for checkpoint in listed:
        assert keepstep("ls", checkpoint["path"], "--json").json == [checkpoint]
        assert keepstep("verify", checkpoint["path"]).code == 0
    assert "checkpoints: 3, launch records: 3, problems: 0" in keepstep("verify", tmp_path).out

    flip(tmp_path / "q-4.ckpt", 9)
    blocked = "import sys; sys.modules.update(torch=None, mindspore=None); import keepstep.__main__"
    command = [sys.executable, "-c", blocked, "verify", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "q-4.ckpt is damaged" in done.stdout
