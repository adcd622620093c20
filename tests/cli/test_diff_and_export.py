import errno
import math
import os
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from keepstep import Last
from keepstep.torch import Run, load, save
from tests.support.commands import keepstep
from tests.support.exactness import bits, seed_all
from tests.support.gans import gan, only, prefixed, save_2020, save_2022, saved, train
from tests.support.runs import contents, flip


@pytest.fixture
def run(tmp_path):
    """A run of three epochs, whose generator is wrapped; and its objects, unwrapped."""
    state = gan()
    wrapped = {**state, "G": nn.DataParallel(state["G"])}
    with Run(tmp_path / "run", wrapped, config={"nf": 4}, keep=Last(2)) as run:
        for epoch in run.epochs(3):
            train(state)
            run.vars["best"] = np.float32(epoch)
            run.save()
    return tmp_path / "run", state


def test_show_lists_the_entries_of_a_foreign_file(tmp_path):
    file = save_2022(tmp_path, train(gan()), 940, args=Namespace(nf=4))
    shown = keepstep("show", file, "--json").json
    assert (shown["format"], shown["epoch"], shown["config"]) == ("torch", 940, {"nf": 4})
    assert list(shown["objects"]) == ["netG", "netD", "netC", "optimizer_G", "optimizer_D"]
    assert shown["objects"]["netC"]["size"] == 20 and shown["size"] == file.stat().st_size
    rows = [line.split() for line in keepstep("show", tmp_path, "--tensors").out.splitlines()]
    assert ["epochs", "done", "940"] in rows
    assert ["model.netC.module.judge.bias", "float32", "[1]"] in rows


def test_a_pth_opens_with_plain_torch_and_trains_on_alike(tmp_path, run):
    assert keepstep("export", run[0], tmp_path / "new/out.pth").code == 0
    content, target = torch.load(tmp_path / "new/out.pth"), gan()
    assert only(content, "epoch", "step", "config", "vars") == {
        "epoch": 3,
        "step": 3,
        "config": {"nf": 4},
        "vars": {"best": 2.0},
    }
    for name, value in target.items():
        assert bits(content[name]) == bits(run[1][name])
        value.load_state_dict(content[name])
    assert content["G"]._metadata == target["G"].state_dict()._metadata
    for state in (target, run[1]):
        seed_all()
        train(state, 2)
    assert bits(target) == bits(run[1])


def test_every_storable_value_becomes_one_that_torch_accepts(tmp_path, warned):
    values = [np.arange(2), np.array(["a"]), Namespace(a=b""), deque([1]), range(2), Path("/x")]
    save(
        tmp_path / "a",
        {"x": [*values, defaultdict(int, a=frozenset([1])), torch.eye(2).to_sparse()]},
    )
    assert keepstep("export", tmp_path / "a", tmp_path / "a.pt").code == 0
    expected = [torch.arange(2), ["a"], {"a": b""}, [1], [0, 1], "/x", {"a": {1}}, torch.eye(2)]
    assert bits(torch.load(tmp_path / "a.pt")) == bits({"x": expected})
    assert len(warned()) == 1 and "['x'][5] is exported as text" in warned()[0]


def test_safetensors_of_chosen_weights(tmp_path, run):
    folder, state = run
    done = keepstep("export", folder, file := tmp_path / "g/G.safetensors", "--only", "G", "--json")
    assert done.json["files"] == [{"path": str(file), "size": file.stat().st_size}]
    assert bits(load_file(file)) == bits(load(file.parent)) == bits(state["G"])
    keepstep("export", folder, file := tmp_path / "all", "--format", "safetensors")
    assert bits(load_file(file)) == bits(nn.ModuleDict(only(state, "G", "D", "C")))
    load(file, target := only(gan(), "D", "C"))
    assert bits(target) == bits(only(state, "D", "C"))


def test_tied_weights_and_a_real_module_keep_their_names(tmp_path):
    model = nn.ModuleDict({"module": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).bfloat16()})
    model["module"][1].weight = model["module"][0].weight
    save(tmp_path / "a", {"m": model})
    keepstep("export", tmp_path / "a", tmp_path / "w.safetensors")
    assert bits(load_file(tmp_path / "w.safetensors")) == bits(model)


def test_both_dfgan_layouts(tmp_path, run):
    folder, state = run
    for year in (2020, 2022):
        assert keepstep("export", folder, tmp_path / "out", "--format", f"dfgan-{year}").code == 0
    files = {file.name: torch.load(file) for file in (tmp_path / "out").iterdir()}
    assert bits(files) == bits(
        {
            "netG_3.pth": state["G"],
            "netD_3.pth": state["D"],
            "state_epoch_003.pth": {
                "model": {f"net{name}": prefixed(state[name]) for name in "GDC"},
                "optimizers": {"optimizer_G": state["opt_g"], "optimizer_D": state["opt_d"]},
                "epoch": 3,
            },
        }
    )


def test_a_layout_asks_for_what_it_cannot_tell(tmp_path):
    save(tmp_path / "a", {"painter": (g := nn.Linear(1, 2)), "D": nn.Linear(2, 1)})
    command = ["export", tmp_path / "a", tmp_path / "out", "--format", "dfgan-2020"]
    assert "painter, D. Say which, with --only netG=NAME" in keepstep(*command).err
    assert not (tmp_path / "out").exists()
    assert keepstep(*command, "--only", "netG=painter").code == 0
    assert bits(torch.load(tmp_path / "out/netG_0.pth")) == bits(g)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["out.txt"], "does not say what to write"),
        (["out.pth", "--only", "H"], "has no 'H'. It holds G, D"),
        (["out.safetensors", "--only", "opt_g"], "opt_g is not weights"),
        (["out.pth", "--format", "dfgan-2020"], "give a folder"),
        (["run", "--format", "pth"], "is a folder"),
        (["mine.pth"], "exists. Give another name, or --force"),
        (["mine.pth/x.pth"], "could not write"),
        (["run/step-000000003/G.safetensors", "--force"], "never replaced"),
    ],
)
def test_a_refused_export_changes_nothing(tmp_path, run, arguments, words):
    (tmp_path / "mine.pth").write_text("mine")
    before = contents(tmp_path)
    done = keepstep("export", run[0], tmp_path / arguments[0], *arguments[1:])
    assert done.code == 2 and words in done.err and contents(tmp_path) == before


def test_a_failed_export_leaves_the_old_files_and_no_others(tmp_path, run, monkeypatch):
    save_2020(out := tmp_path / "out", gan(), 3)
    command = ["export", run[0], out, "--format", "dfgan-2020", "--force"]
    before, outcomes = contents(out), iter([None, OSError(errno.ENOSPC, "No space left")])

    def fsync(_):
        if error := next(outcomes):
            raise error

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        assert "could not write" in keepstep(*command).err and contents(out) == before
    assert "never replaced" in keepstep("export", out, *command[2:]).err
    assert keepstep(*command).code == 0 and contents(out).keys() == before.keys()
    assert bits(torch.load(out / "netD_3.pth")) == bits(run[1]["D"])


def test_a_file_that_is_made_during_an_export_is_left_as_it_is(tmp_path, run, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "fsync", lambda _: (out / "G.pth").write_text("theirs"))
    done = keepstep("export", run[0], out / "G.pth")
    assert done.code == 2 and "is not overwritten" in done.err
    assert [file.read_text() for file in out.iterdir()] == ["theirs"]


def test_a_checkpoint_and_its_export_are_identical(tmp_path, run):
    keepstep("export", run[0], tmp_path / "out", "--format", "dfgan-2022")
    found = keepstep("diff", run[0], tmp_path / "out", "--json").json
    assert found["identical"] and found["objects"]["opt_d"]["name_in_b"] == "optimizer_D"
    assert found["objects"]["opt_d"]["compared"] == 3 * len(run[1]["opt_d"].state)
    keepstep("export", run[0], pth := tmp_path / "out.pth")
    for a, b in ((run[0], pth), (pth, run[0])):
        found = keepstep("diff", a, b, "--json").json
        assert found["only_in_a"] == found["only_in_b"] == []
        assert list(found["objects"]["vars"]["values"]) == ["best"]  # It is no longer NumPy's.
    assert keepstep("diff", run[0], run[0]).out.endswith("\nidentical\n")


def test_diff_of_two_steps_of_a_run(run):
    text = keepstep("diff", run[0] / "step-000000002", run[0]).out
    assert "epoch is 2 in A and 3 in B" in text and "random generators differ: torch" in text
    assert "exp_avg" in text and "num_batches_tracked" not in text and ".step" not in text
    assert "run.vars: best is" in text and text.endswith("\ndifferent\n")


def test_diff_says_so_if_only_the_random_generators_differ(tmp_path):
    for name, seed, weight in (("a", 0, 1.0), ("b", 1, 1.0), ("c", 1, 2.0)):
        np.random.seed(seed)
        with Run(tmp_path / name, {"w": torch.tensor([weight])}) as run:
            list(run.steps(1))
    a, b, c = (tmp_path / name for name in "abc")
    assert keepstep("diff", a, b).out.endswith("random generators; all objects are equal\n")
    assert not keepstep("diff", a, b, "--json").json["identical"]
    assert keepstep("diff", a, c).out.endswith("\ndifferent\n")


def test_diff_measures_how_far_values_differ(tmp_path):
    a = {"w": torch.tensor([3.0, 4.0]), "nan": torch.tensor([math.nan]), "h": torch.zeros(1)}
    b = {**a, "w": torch.tensor([3.0, 4.5]), "h": torch.zeros(1).bfloat16()}
    save(tmp_path / "a", a)
    found = keepstep("diff", tmp_path / "a", saved(tmp_path / "b.pt", b), "--json").json
    (measured,) = found["objects"].values()
    assert measured["tensors"] == {"w": {"max_difference": 0.5, "relative_difference": 0.1}}
    assert measured["structure"] == ["tensors: float32 in A, bfloat16 in B (h)"]
    assert (measured["compared"], found["identical"]) == (3, False)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.zeros(1), -torch.zeros(1)),
        (torch.zeros(1), torch.tensor([math.nan])),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
        (torch.eye(2).to_sparse(), 2 * torch.eye(2).to_sparse()),
        (torch.ones(1).to(torch.float8_e5m2), torch.zeros(1).to(torch.float8_e5m2)),
        ([0.5] * 99, [0.5] * 98 + [1.0]),
        (np.array(["a"]), np.array(["b"])),
        (1, 1.0),
        (torch.ones(1), None),
    ],
    ids=lambda value: "",
)
def test_diff_misses_no_bit(tmp_path, a, b):
    files = [
        saved(tmp_path / f"{'abc'[n]}.pt", {"x": {"v": v, "n": 1}}) for n, v in enumerate((a, a, b))
    ]
    assert keepstep("diff", *files[:2], "--json").json["identical"]
    assert not keepstep("diff", *files[1:], "--json").json["identical"]
    assert keepstep("diff", *files[1:], "--tensors").out.endswith("different\n")


def test_diff_explains_structure_and_config(tmp_path):
    a = save_2022(tmp_path, train(gan(8)), 1, args={"nf": 8}, ema=gan()["C"].state_dict())
    (state := train(gan(4)))["opt_g"].param_groups[0]["lr"] = 0.5
    text = keepstep("diff", a, save_2022(tmp_path, state, 2, args={"nf": 4})).out
    assert "netG: 11 tensors are 2x wider in A; config `nf` was 8 and is now 4" in text
    assert "only in A: ema" in text and "param_groups.0.lr is 0.0001 in A and 0.5 in B" in text


def test_damage_is_neither_compared_nor_exported(tmp_path, run):
    folder = run[0] / "step-000000003"
    flip(file := folder / "D.safetensors", 8 * file.stat().st_size - 1)
    for command in (["diff", folder, run[0]], ["export", folder, tmp_path / "out.pth"]):
        done = keepstep(*command)
        assert done.code == 1 and "D.safetensors is damaged" in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_only_torchs_own_files_need_torch(tmp_path, run):
    def without_torch(*arguments):
        script = "import sys; sys.modules['torch'] = None; import keepstep.__main__"
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)

    weights, pth = tmp_path / "w.safetensors", saved(tmp_path / "a.pth", {"x": 1})
    assert without_torch("export", run[0], weights, "--only", "G").returncode == 0
    assert b" 0 of 14\n" in without_torch("diff", run[0], weights).stdout
    for command in (["show", pth], ["export", weights, tmp_path / "b.pth"]):
        done = without_torch(*command)
        assert done.returncode == 2 and b'pip install ".[torch]"' in done.stderr


def test_only_the_wrapper_is_taken_off_a_model_that_has_a_module(tmp_path):
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    save(tmp_path / "a", {"m": nn.DataParallel(model)})
    keepstep("export", tmp_path / "a", tmp_path / "a.pth")
    assert bits(torch.load(tmp_path / "a.pth")) == bits({"m": model})


def test_an_export_of_chosen_objects_can_carry_the_progress(tmp_path, run):
    names = ("state_dict=G", "epoch", "global_step=step", "best=vars.best")
    options = [word for name in names for word in ("--only", name)]
    assert keepstep("export", run[0], tmp_path / "a.pth", *options).code == 0
    expected = {"state_dict": run[1]["G"], "epoch": 3, "global_step": 3, "best": 2.0}
    assert bits(torch.load(tmp_path / "a.pth")) == bits(expected)
    keepstep(
        "export",
        saved(tmp_path / "netG_7.pth", run[1]["G"].state_dict()),
        tmp_path / "b.pth",
        "--only",
        "epoch",
    )
    assert torch.load(tmp_path / "b.pth") == {"epoch": 7}
