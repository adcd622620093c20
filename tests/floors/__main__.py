"""Install the oldest versions that pyproject.toml allows, and run the tests that bear on them."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.floors.stages import BASE, STAGES
from tests.handout.venvs import ROOT, Venv

PYTEST = ("pytest", "pytest-timeout", "pytest-xdist")


def find_python(version):
    """The interpreter of that version on the PATH or in pyenv; or else the one that runs this."""
    asking = "import sys; print(sys.executable)"
    if shutil.which(name := f"python{version}"):
        command = ["env", f"PYENV_VERSION={version}", name, "-c", asking]
        if found := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return found
    return sys.executable


def try_out(stage, folder, options):
    """Returns whether its tests passed, and a line that says what they ran on."""
    venv = Venv(folder, find_python(stage.python))
    python = venv.run("python", "--version").stdout.strip()
    if not python.startswith(f"Python {stage.python}."):
        python += f" (python{stage.python} was not found, and is untested)"
    versions = f"{python}, {', '.join(stage.pins())}"
    print(f"{stage.name}: installing {versions}", flush=True)
    (pins := folder / "floors.txt").write_text("\n".join(stage.pins()))
    extras = ",".join(extra for extra in stage.at_floor if extra != BASE)
    venv.install("-e", f"{ROOT}[{extras}]", *PYTEST, *stage.tools, constraints=pins)
    wanted = " and ".join(f"not {word}" for word in stage.left_out)
    paths = [f"tests/{each}" for each in stage.tests]
    paths += (f"--ignore=tests/{each}" for each in stage.ignored)
    return venv.passes(*paths, "-k", wanted, *options), versions


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--stage", choices=[stage.name for stage in STAGES], help="only this one")
    parser.add_argument("--venvs", type=Path, help="keep the venvs here, and use them again")
    arguments, options = parser.parse_known_args()
    outcomes = {}
    for stage in STAGES:
        if arguments.stage in (None, stage.name):
            with ExitStack() as ending:  # Each venv takes some 6 GB, so one goes before the next.
                scratch = arguments.venvs or ending.enter_context(
                    tempfile.TemporaryDirectory(prefix="keepstep-floors-")
                )
                outcomes[stage.name] = try_out(stage, Path(scratch, stage.name).resolve(), options)
    for name, (passed, versions) in outcomes.items():
        print(f"{name} {'passed' if passed else 'FAILED'} on {versions}")
    sys.exit(not all(passed for passed, _ in outcomes.values()))


if __name__ == "__main__":
    main()
