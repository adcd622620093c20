"""Copies a few files at a time, on threads that never keep the process from exiting."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_FILES_AT_ONCE = 3


def in_parallel(
    work: Callable[[T], None], items: Iterable[T], failures: list[BaseException]
) -> None:
    """Run ``work`` on each item in a few threads, and raise the first error.

    Errors are appended to ``failures``, which ``work`` can check in order to stop early.
    """
    waiting, taking = iter(items), threading.Lock()

    def run() -> None:
        try:
            while not failures:
                with taking:
                    item = next(waiting, None)
                if item is None:
                    return
                work(item)
        except BaseException as error:
            failures.append(error)

    threads = []
    try:
        with suppress(RuntimeError):  # Out of threads. Those already started must be joined.
            for _ in range(_FILES_AT_ONCE):
                # A pool's threads would keep the process from exiting while a store is silent.
                thread = threading.Thread(target=run, name="keepstep-copy", daemon=True)
                thread.start()
                threads.append(thread)
        if not threads:
            run()
        for thread in threads:
            thread.join()
    except BaseException as error:  # After Ctrl-C the others stop at their next piece.
        failures.append(error)
    if failures:
        raise failures[0]
