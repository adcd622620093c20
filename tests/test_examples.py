import subprocess
import sys
from pathlib import Path

from PIL import Image

from keepstep import checkpoints

ROOT = Path(__file__).parents[1]


def example(name, *args, cwd):
    command = [sys.executable, ROOT / "examples" / name, *args]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_classifier_learns_and_is_the_readmes_first_code(tmp_path):
    assert example("classifier.py", cwd=tmp_path).stderr == ""
    assert max(c.metrics["accuracy"] for c in checkpoints(tmp_path / "runs/classifier")) > 0.9
    code = (ROOT / "examples/classifier.py").read_text()
    assert (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0] == code


def test_the_demo(tmp_path):
    output = example("demo.py", "--epochs", "6", "--out", "demo", cwd=tmp_path).stdout
    assert output.count("SIGKILL at step") == 4 and output.count("resumed at step") >= 3
    assert "failures so far: 4" in output and "Identical, bit for bit" in output
    assert Image.open(tmp_path / "demo/killed/digits.png").size == (610, 400)
