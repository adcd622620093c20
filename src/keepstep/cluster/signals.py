"""Turning the signals that end a job into a request to stop at the next boundary."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

_listening: list[StopSignals] = []
_forking = threading.local()


class StopSignals:
    """While it listens, a stop signal only sets ``received``. A second Ctrl-C raises."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self._on_signal = on_signal
        self._interrupted = False
        self._earlier: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        """Does nothing off the main thread, where Python allows no handlers."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            earlier = signal.signal(number, self._handle)
            self._earlier[number] = signal.SIG_DFL if earlier is None else earlier
        _listening.append(self)

    def restore(self) -> None:
        if self in _listening:
            _listening.remove(self)
        while self._earlier:
            number, earlier = self._earlier.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            # Not through logging or sys.stderr: the interrupted code may hold their locks.
            with suppress(OSError):
                os.write(2, b"\nkeepstep: saving after this step; Ctrl-C again stops at once\n")
        self.received = self.received or signal.Signals(number)
        self._on_signal()


def is_listening() -> bool:
    return bool(_listening)


@contextmanager
def held_back() -> Iterator[None]:
    """Delay stop signals in this thread. A process started meanwhile begins with them blocked."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def obey_only(parent: int) -> None:
    """In a helper process: outlive stop signals, except a SIGTERM that ``parent`` sends.

    Schedulers signal every process of a job, and the trainer needs its helpers to finish the
    step. The parent's own SIGTERM is how ``multiprocessing`` ends them, so that must still work.
    """
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return

    def watch() -> None:
        while True:
            info = signal.sigwaitinfo(STOP_SIGNALS)
            if info.si_signo == signal.SIGTERM and info.si_pid == parent:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, name="keepstep-signals", daemon=True).start()


def _before_fork() -> None:
    """A signal that reached the child before its handlers are restored would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _listening else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    """A forked child has no loop to stop, and must stay as easy to end as it was."""
    for listener in reversed(list(_listening)):
        listener.restore()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
