"""Showing on standard error what a long command is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def shown(doing: str) -> Iterator[Callable[[str], None]]:
    """Show ``doing`` during the block, and yield a function that replaces it.

    A terminal gets a spinner. A file or a pipe gets a line now and then, if the block is slow.
    """
    console, ended, began = Console(stderr=True), threading.Event(), time.monotonic()
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    spinner = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = spinner.add_task(doing, total=None)

    def print_lines() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES) and not console.is_terminal:
            seconds = time.monotonic() - began
            print(f"keepstep: {spinner.tasks[0].description} ({seconds:.0f} s)", file=sys.stderr)

    thread = threading.Thread(target=print_lines, name="keepstep-progress", daemon=True)
    thread.start()
    try:
        with spinner:
            yield lambda doing: spinner.update(task, description=doing)
    finally:
        ended.set()
        thread.join()
