"""What is tried in each install: first without any extra, and then with the examples'."""

import json
import shutil

from tests.handout.venvs import ROOT

FRAMEWORKS = ("torch", "lightning", "transformers", "mindspore")
RUN = "runs/classifier"

EXERCISES = {
    "ls": (RUN, lambda found: found[-1]["epoch"] == 30),
    "show": (RUN, lambda found: {"model", "optimizer"} <= set(found["objects"])),
    "verify": (RUN, lambda found: found["ok"] and found["checkpoints"]),
    "export": (f"{RUN} model.pth --only model", lambda found: "model.pth" in str(found)),
    "diff": (f"{RUN} {RUN}", lambda found: found["identical"]),
    "report": (f"{RUN} --html report.html", lambda found: found["runs"][0]["useful_seconds"] > 0),
    "plan": (f"--from {RUN} --mtbf 6h", lambda found: 0.9 < found["goodput"] < 1),
    "simulate": (
        f"failures.csv --from {RUN} --replicas 4 --plot waste.png",
        lambda found: found["failures"] == 3 and found["best_interval"] > 0,
    ),
    "drill": (
        "--steps 10 --kills 1 -- python classifier.py",
        lambda found: found["verdict"] == "exact",
    ),
    "rollback": ("old 7", lambda found: found["checkpoints"][0].endswith("step-000000007")),
}
"""Each command's arguments, and what must hold of the JSON that it prints."""


def without_extras(venv):
    extras = venv.packages() & {*FRAMEWORKS, "pytorch-lightning", "matplotlib", "jinja2"}
    assert not extras, f"the base install pulled in {extras}"
    listing = "from keepstep.cli import COMMANDS; print(*COMMANDS)"
    commands = set(venv.run("python", "-c", listing).stdout.split())
    assert commands == set(EXERCISES), f"EXERCISES and the tool differ in {commands ^ {*EXERCISES}}"
    installed = "from importlib.metadata import version; print('keepstep', version('keepstep'))"
    assert venv.run("keepstep", "--version").stdout == venv.run("python", "-c", installed).stdout
    for name in commands:
        assert "--json" in venv.run("keepstep", name, "--help").stdout

    shutil.copytree(ROOT / "tests/released/format-1", venv.home / "old")
    assert "problems: 0" in venv.run("keepstep", "verify", "old").stdout
    refusals = [
        *(
            (name, venv.run("python", "-c", f"import keepstep.{name}", code=1))
            for name in FRAMEWORKS
        ),
        ("torch", venv.run("keepstep", "export", "old", "old.pth", code=2)),
        ("report", venv.run("keepstep", "report", "old", "--html", "old.html", code=2)),
    ]
    for extra, refused in refusals:
        assert f'pip install ".[{extra}]"' in refused.stderr.splitlines()[-1], refused.stderr


def with_extras(venv):
    shutil.copy(ROOT / "examples/classifier.py", venv.home)
    (venv.home / "failures.csv").write_text("uptime\n40 min\n3h\n1.5h\n")
    first, again = (venv.run("python", "classifier.py") for _ in range(2))
    assert float(first.stdout.split()[-1]) > 0.85 and first.stderr == "", first
    assert again.stdout == "" and "resumed at step" in again.stderr, again
    for name, (arguments, holds) in EXERCISES.items():
        printed = venv.run("keepstep", name, "--json", *arguments.split()).stdout
        assert holds(json.loads(printed)), f"keepstep {name} printed {printed}"
    assert "Waste against" in (venv.home / "report.html").read_text()
