"""Keeping the tests' files in memory, where a sync costs nothing and waits for nobody."""

import os
import shutil
import tempfile

import pytest

from keepstep.system import mounts
from tests.support.internals.site import sitecustomize

_MEMORY = "/dev/shm"
_ROOM = 2 << 30
_DISK = "KEEPSTEP_TEST_DISK"
"""Tells pytest's workers where temporary files would have gone."""


def move_to_memory():
    """Returns the folder that now takes all temporary files, if this call made one."""
    if _DISK in os.environ:
        return None
    os.environ[_DISK] = tempfile.gettempdir()
    paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if not _is_usable(_MEMORY):
        _take_for_a_disk(tempfile.gettempdir())
        return None
    folder = tempfile.mkdtemp(prefix="keepstep-", dir=_MEMORY)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    _take_for_a_disk(folder)
    return folder


def _take_for_a_disk(folder):
    os.environ["KEEPSTEP_TEST_SCRATCH"] = folder
    sitecustomize.pretend(mounts)


def _is_usable(folder):
    """A container's is often small, and may forbid the programs that some tests write."""
    return (
        os.access(folder, os.W_OK)
        and shutil.disk_usage(folder).free > _ROOM
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    )


def folder_on_disk():
    return tempfile.TemporaryDirectory(prefix="keepstep-", dir=os.environ[_DISK])


def folder_in_memory():
    """One that keepstep knows to be in memory, unlike the scratch folder."""
    if not (os.access(_MEMORY, os.W_OK) and mounts.is_in_memory(_MEMORY)):
        pytest.skip(f"{_MEMORY} is not a file system in memory")
    return tempfile.TemporaryDirectory(prefix="keepstep-memory-", dir=_MEMORY)
