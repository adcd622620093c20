"""The command and the package import only what is asked for."""

import subprocess
import sys
from pathlib import Path

import pytest

import keepstep as package
from keepstep import cli
from keepstep.rundir.catalog import checkpoints
from tests.support.commands import keepstep

SLOW = {"numpy", "torch", "lightning", "transformers", "mindspore", "keepstep.engine"}


def started(*arguments):
    """The words that the command prints, and the modules that it imports."""
    listing = "atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    script = f"import atexit, sys; {listing}; import keepstep.__main__"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0
    return set(done.stdout.split()), set(done.stderr.split())


def test_help_lists_every_command_and_imports_neither_numpy_nor_a_framework():
    words, modules = started("--help")
    assert set(cli.COMMANDS) <= words
    assert modules & {*SLOW, "keepstep.cli"} == {"keepstep.cli"}


def test_a_plan_from_figures_alone_imports_no_more():
    _, modules = started("plan", "--step-time", "2s", "--save-cost", "30s", "--mtbf", "6h")
    assert modules & {*SLOW, "keepstep.cli.plan"} == {"keepstep.cli.plan"}


def test_every_command_that_has_a_module_is_listed():
    modules = Path(cli.__file__).parent.glob("*.py")
    written = {module.stem for module in modules if f"\ndef {module.stem}(" in module.read_text()}
    assert written == set(cli.COMMANDS)


@pytest.mark.parametrize("before", [[], ["--"]])
@pytest.mark.parametrize("name", cli.COMMANDS)
def test_a_command_that_is_named_has_its_own_options(name, before):
    output = keepstep(*before, name, "--help")
    assert output.code == 0 and "--json" in output.out


def test_the_version_is_the_packages():
    output = keepstep("--version")
    assert (output.code, output.out) == (0, f"keepstep {package.__version__}\n")


def test_an_unknown_command_is_an_error():
    output = keepstep("verfy")
    assert output.code == 2 and "verfy" in output.err


def test_a_name_that_is_imported_late_is_like_any_other():
    assert package.checkpoints is checkpoints and set(package.__all__) <= set(dir(package))
    with pytest.raises(AttributeError, match="'keepstep' has no attribute 'checkpoint'"):
        _ = package.checkpoint
