"""Identifies this process and its machine, and starts and kills the scripts that are drilled."""

from __future__ import annotations

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol

from keepstep.errors import KeepstepError
from keepstep.system.signals import signals_blocked

_TOKEN = secrets.token_hex(8)
POLL_SECONDS = 0.01
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_DIE = 30.0


def this_process() -> str:
    """Return an identifier that differs from that of every other process, on any machine."""
    return f"{_TOKEN}-{os.getpid()}"


def pid_space() -> str:
    """Return the PID namespace. With the host name, it tells where a pid is valid."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return sys.platform


def machine_id() -> str:
    """Identify the kernel. Containers have their own host names, but share the kernel's locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True


def in_forked_children(function: Callable[[], None]) -> None:
    """Have each child that is forked from now on call ``function`` first."""
    os.register_at_fork(after_in_child=function)


def leave_process_group() -> None:
    """Stop receiving the signals that are sent to the whole job, such as Ctrl-C."""
    with suppress(OSError):
        os.setpgid(0, 0)


def kill_self() -> NoReturn:
    os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit(128 + signal.SIGKILL)  # Only a container's first process survives that.


class Process(Protocol):
    """A child process: the part of ``subprocess.Popen`` that is needed to watch and kill it."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...


Start = Callable[[Mapping[str, str], Path], Process]
"""Starts a script in a new session, with extra environment variables and its output in a file."""


def starter(command: Sequence[str]) -> Start:
    def start(variables: Mapping[str, str], output: Path) -> Process:
        with output.open("ab") as sink:
            try:
                return subprocess.Popen(
                    command,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,
                )
            except OSError as error:
                raise KeepstepError(
                    f"cannot start {command[0]!r}: {error.strerror}. Give the command as you "
                    "would type it, word by word: keepstep drill -- python train.py --lr 3e-4"
                ) from None

    return start


def process_tree(leader: int) -> set[int]:
    """Return the live processes of ``leader``'s session and their descendants. Needs ``/proc``."""
    parents, found = {}, set()
    with suppress(OSError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", 0) as file:
                status = file.read(1024).rpartition(b")")[2].split()
                state, parent, _, session = status[:4]
                # A process shows as a zombie while its other threads still hold its files.
                if state != b"Z" or int(status[17]) > 1:
                    parents[int(name)] = int(parent)
                    if leader in (int(name), int(session)):
                        found.add(int(name))
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


@signals_blocked(ENDING_SIGNALS)
def kill_all(process: Process) -> None:
    """SIGKILL a script with its wrappers and workers, and wait until their files are closed."""
    doomed = process_tree(process.pid)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    give_up = time.monotonic() + _SECONDS_TO_DIE
    while (process.poll() is None or doomed) and time.monotonic() < give_up:
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)
        # A process in a session of its own drops out of the tree when its parent dies.
        left = process_tree(process.pid)
        doomed = left | {pid for pid in doomed - left - {process.pid} if pid in process_tree(pid)}


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
