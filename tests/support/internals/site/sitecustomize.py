"""Set-up for every process that the tests start, which have this folder on ``PYTHONPATH``.

It makes keepstep take the scratch folder for a disk, as that is in memory only for speed.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder


def pretend(mounts):
    real, scratch = mounts.is_in_memory, os.environ["KEEPSTEP_TEST_SCRATCH"]
    mounts.is_in_memory = lambda path: not path.startswith(scratch) and real(path)


class _Finder:
    """Waits for the import, as tests check what a process has imported."""

    def find_spec(self, name, path, target=None):
        if name != "keepstep.system.mounts":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), pretend(module))
        return spec


if __name__ == "sitecustomize":
    if "KEEPSTEP_TEST_SCRATCH" in os.environ:
        sys.meta_path.insert(0, _Finder())
    # Collections take a third of the time that a short script spends in starting and ending.
    gc.set_threshold(100_000)
    if "KEEPSTEP_TEST_QUICK_EXIT" in os.environ:
        atexit.register(gc.freeze)
