"""One launch of the script at a time, in a scratch folder."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keepstep.drill.processes import POLL_SECONDS, Process, Start, family, kill_all
from keepstep.drill.trace import Trace
from keepstep.engine.drilled.launch import SHOW_STACK
from keepstep.engine.drilled.log import VARIABLE, Orders, Place

_STACK = "Stack (most recent call first)"
_TAIL_LINES = 20
_TAIL_BYTES = 1 << 14
_SECONDS_FOR_STACK = 5.0


@dataclass(frozen=True)
class Bench:
    start: Start
    scratch: Path
    run: int
    timeout: float
    """For how many seconds a launch may report nothing."""
    announce: Callable[[str], None]

    def launch(
        self,
        title: str,
        steps: int,
        *,
        fresh: bool,
        kill: Place | None = None,
        spare: Place | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Trace:
        """Unless ``fresh``, the script finds the checkpoints of the launch before."""
        self.announce(title)
        runs, orders, log, output = (self.scratch / n for n in ("runs", "orders", "log", "output"))
        if fresh and runs.exists():
            shutil.rmtree(runs)
        for file in (log, output):
            file.unlink(missing_ok=True)
            file.touch()
        Orders(str(runs), str(log), self.run, steps, kill, spare).write(orders)
        process = self.start({**(variables or {}), VARIABLE: str(orders)}, output)
        try:
            trace = self._follow(process, log)
            if trace.how == "hung":
                _ask_for_stack(process, trace, output)
        finally:
            kill_all(process)
        trace.output = _tail(output)
        return trace

    def _follow(self, process: Process, log: Path) -> Trace:
        trace, heard, line = Trace(), time.monotonic(), b""
        with log.open("rb") as events:
            while trace.how is None:
                code = process.poll()  # Asked first, so that its last words are read.
                while trace.how is None and (line := line + events.readline()).endswith(b"\n"):
                    trace.add(json.loads(line))
                    heard, line = time.monotonic(), b""
                if trace.how is not None:
                    break
                if code is not None:
                    trace.how = "exited"
                    trace.detail = f"signal {-code}" if code < 0 else f"status {code}"
                elif time.monotonic() - heard > self.timeout:
                    trace.how, trace.detail = "hung", f"{self.timeout:g} s"
                else:
                    time.sleep(POLL_SECONDS)
        return trace


def _ask_for_stack(process: Process, trace: Trace, output: Path) -> None:
    if trace.pid is None or trace.pid not in {process.pid, *family(process.pid)}:
        return
    with suppress(OSError):
        os.kill(trace.pid, SHOW_STACK)
    give_up, before = time.monotonic() + _SECONDS_FOR_STACK, None
    while time.monotonic() < give_up:
        time.sleep(10 * POLL_SECONDS)
        if (lines := _tail(output)) == before and len(lines) > 1 and _STACK in lines[0]:
            return
        before = lines


def _tail(output: Path) -> list[str]:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        text = file.read(_TAIL_BYTES).decode(errors="replace")
    # Of a progress bar, only what a terminal would still show.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
    lines = [line[:300] for line in lines if line]
    # A stack that was asked for has the innermost call first.
    stack = max((at for at, line in enumerate(lines) if _STACK in line), default=-1)
    return lines[stack : stack + _TAIL_LINES] if stack >= 0 else lines[-_TAIL_LINES:]
