"""What a forked launch runs. Each of some two hundred imports this, so it imports little."""

import gc
import os
import runpy
import sys


def run_script(path, variables, output):
    gc.freeze()  # A collection would touch, and so copy, all of the server's memory.
    sink = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    os.environ.update(variables)
    for name in [name for name in sys.modules if name.startswith("tests.")]:
        del sys.modules[name]  # The drill would search them at each step, as the script's own.
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1) from None
