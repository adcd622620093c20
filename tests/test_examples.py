import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from keepstep import checkpoints
from tests.support.commands import keepstep
from tests.support.quick_start import starting_quickly
from tests.support.trainers import ON_SERVER, SERVER

ROOT = Path(__file__).parents[1]


def example(name, *args, cwd):
    command = [sys.executable, ROOT / "examples" / name, *args]
    variables = starting_quickly(os.environ)
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.early
def test_the_classifier_learns(tmp_path):
    assert example("classifier.py", cwd=tmp_path).stderr == ""
    assert max(c.metrics["accuracy"] for c in checkpoints(tmp_path / "runs/classifier")) > 0.9


@pytest.mark.early
def test_the_demo(tmp_path):
    began = time.time()
    output = example("demo.py", "--epochs", "6", "--out", "demo", cwd=tmp_path).stdout
    assert output.count("SIGKILL at step") == 4 and output.count("resumed at step") >= 3
    assert "failures so far: 4" in output and "Identical, bit for bit" in output
    assert Image.open(tmp_path / "demo/killed/digits.png").size == (610, 400)
    assert (
        "useful work" in output and "Waste against" in (tmp_path / "demo/report.html").read_text()
    )
    (report,) = keepstep("report", tmp_path / "demo/killed", "--json").json["runs"]
    assert [launch["ended"] for launch in report["launches"]] == ["killed"] * 4 + ["finished"]
    assert 0 < report["useful_seconds"] < report["wall_seconds"] < time.time() - began


def in_a_child(name, args, cwd):
    """For the frameworks that take many seconds to import."""
    os.chdir(cwd)
    sys.argv = [name, *map(str, args)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@ON_SERVER
def test_the_lightning_example_learns(tmp_path):
    child = SERVER.call(in_a_child, "lightning_classifier.py", [], tmp_path)
    assert child.result is None and child.told("warning") == []
    found = checkpoints(tmp_path / "runs/lightning")
    assert max(c.metrics.get("accuracy", 0) for c in found) > 0.85


def make_small_model(folder):
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)
    config.tokenizer_class = "ByT5Tokenizer"
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@ON_SERVER
def test_the_transformers_example_learns(tmp_path):
    assert SERVER.call(make_small_model, tmp_path / "small").code == 0
    args = ["--model", "small", "--steps", 9]
    child = SERVER.call(in_a_child, "transformers_language_model.py", args, tmp_path)
    assert child.result is None and child.told("warning") == []
    before, last = checkpoints(tmp_path / "runs/transformers")
    assert last.step == 9 and last.metrics["eval_loss"] < before.metrics.get("eval_loss", 6)
