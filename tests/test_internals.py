"""Tests reach into keepstep only through ``tests.support.internals``, and two stand-ins."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.coupling import couplings
from tests.support.internals.constants import CONSTANTS, tuned

ROOT = Path(__file__).parents[1]
INTERNALS = ROOT / "tests/support/internals"
STAND_INS = {
    "tests/support/disks.py": {"'keepstep.storage.local.os'", "'keepstep.system.files.os'"},
    "tests/support/gpus.py": {"cuda", "devices"},
}
"""What each may patch."""


def test_no_other_file_patches_keepstep_or_uses_its_private_names():
    files = [file for top in ("tests", "benchmarks") for file in (ROOT / top).rglob("*.py")]
    names = [file.relative_to(ROOT).as_posix() for file in files if INTERNALS not in file.parents]
    assert {"benchmarks/ranks.py", *STAND_INS} < set(names)
    found = [
        f"{name}:{line}: {target}"
        for name in names
        for line, target in couplings((ROOT / name).read_text())
        if target not in STAND_INS.get(name, ())
    ]
    assert not found, "\n".join(["Pass it in, or add it to tests/support/internals:", *found])


IMPORTS = """\
import os, torch, keepstep.torch as kt
from keepstep.engine import saver; from keepstep.torch import Run
api = Lazy("keepstep.mindspore")
"""


@pytest.mark.parametrize(
    "line",
    [
        "monkeypatch.setattr(saver, 'LIMIT', 0)",
        "monkeypatch.setattr('keepstep.engine.saver.LIMIT', 0)",
        "monkeypatch.setitem(saver.TABLE, 'key', 0)",
        "mock.patch(f'keepstep.{module}.LIMIT', 0)",
        "mock.patch.object(kt.Run, 'wait')",
        "mock.patch.multiple(Run, wait=print)",
        "setattr(api.Callback, name, 0)",
        "saver.LIMIT, other = 0, 0",
        "saver.TABLE['key'] += 1",
        "del Run.wait",
        "with Run(path, {}) as run: run.wait = print",
        "run = Run(path, {}); mock.patch.object(type(run), 'wait')",
        "anything._launch.wait()",
        "self.run._launch",
        "getattr(anything, '_launch')",
        "from keepstep.engine.saver import _ANYTHING",
    ],
)
def test_each_way_of_reaching_in_is_found(line):
    assert [number for number, _ in couplings(IMPORTS + line)] == [4]


@pytest.mark.parametrize(
    "line",
    [
        "monkeypatch.setattr(os, 'fsync', saver.sync)",
        "mock.patch('os.fsync')",
        "torch._launch",
        "self._launch",
        "model._buffers",
        "with Run(path, {}) as run: run.vars = {}; run.vars['best'] = saver.LIMIT",
    ],
)
def test_public_names_and_other_packages_are_free_to_use(line):
    assert couplings(IMPORTS + line) == []


def test_each_constant_is_where_the_table_says():
    """MindSpore is kept out of this process, and its own tests use its constants."""
    with tuned(**{name: None for name, path in CONSTANTS.items() if "mindspore" not in path}):
        pass


def test_a_name_that_has_moved_is_an_error(monkeypatch):
    monkeypatch.setitem(CONSTANTS, "moved", "keepstep.engine.saver._MOVED")
    with pytest.raises(AttributeError, match=r"keepstep\.engine\.saver.*_MOVED"), tuned(moved=0):
        pass


def test_it_can_be_imported_without_any_extra():
    extras = "torch", "lightning", "transformers", "mindspore", "obstore", "botocore", "google"
    modules = [f"tests.support.internals.{file.stem}" for file in INTERNALS.glob("[a-z]*.py")]
    script = f"import sys; sys.modules.update(dict.fromkeys({extras})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
