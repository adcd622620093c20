"""Following a page as a reader would: saving its files, and typing its code and its commands."""

import logging
import multiprocessing
import os
import re
import runpy
import shlex
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tests.docs.pages import ROOT, blocks

_FIGURE = re.compile(r"-?\d[\d.,:]*(e-?\d+)?( ?(%|[mµ]?s\b|min\b|h\b|[kMG]?B\b|steps?\b))?")
_NOT_IN_OUTPUT = "..."


@dataclass(frozen=True)
class Command:
    line: str
    shown: str
    """The output that the page has for it."""
    printed: str

    def differences(self):
        """Figures may differ, and a page may leave out any line but one of keepstep's messages."""
        printed = [_shape(line) for line in self.printed.splitlines()]
        shown = [_shape(line) for line in self.shown.splitlines() if line != _NOT_IN_OUTPUT]
        rest = iter(printed)
        missing = [f"not printed: {line}" for line in shown if line and line not in rest]
        hidden = [line for line in printed if line.startswith("keepstep:") and line not in shown]
        return missing + [f"not shown: {line}" for line in hidden]


def _shape(line):
    return " ".join(_FIGURE.sub("N", line).split())


def follow(name, page, set_up, folder):
    """Return the page's commands, each with what it has printed."""
    os.chdir(folder)
    names, commands = {"__name__": "__main__"}, []
    with set_up(names) if set_up else nullcontext():
        for block in blocks(page):
            if block.title:
                Path(block.title).write_text(block.text)
            elif block.language == "python":
                # The blank lines make a traceback point at the page's own line.
                exec(compile("\n" * block.line + block.text, ROOT / name, "exec"), names)
            elif block.language == "console":
                for part in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                    line, _, shown = part.partition("\n")
                    commands.append(Command(line, shown, _output_of(line)))
    return commands


def _output_of(line):
    """A command must succeed, unless its line has a comment such as ``# exits with 1``."""
    stated = re.search(r"# exits with (\d+)", line)
    with tempfile.TemporaryFile("w+") as output:
        words = shlex.split(line, comments=True)
        process = multiprocessing.get_context("fork").Process(target=_run, args=(words, output))
        process.start()
        process.join()
        output.seek(0)
        printed = output.read().replace(os.getcwd(), "...")
    status = process.exitcode if process.exitcode >= 0 else 128 - process.exitcode
    assert status == (int(stated[1]) if stated else 0), f"{line} exited with {status}:\n{printed}"
    return printed


def _run(words, output):
    """Python runs in a fork of this process, which has already imported the framework."""
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
    logging.getLogger("keepstep").handlers.clear()
    logging.getLogger("keepstep").setLevel(logging.NOTSET)
    while "=" in words[0]:
        os.environ.update([words.pop(0).split("=", 1)])
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if words[0] == "python":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy.run_path(os.path.abspath(words[1]), run_name="__main__")
    elif words[0] == "keepstep":
        sys.argv = words
        runpy.run_module("keepstep", run_name="__main__")
    else:
        os.execvpe(words[0], words, {**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
