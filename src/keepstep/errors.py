"""Every exception that keepstep raises."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """Escape control characters, so that text quoted from a file cannot control a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def itemised(problems: Iterable[object]) -> str:
    """Return the first ten of ``problems`` for a message, each on a new, indented line."""
    return "".join(f"\n  {problem}" for problem in list(problems)[:10])


class KeepstepError(Exception):
    """The base class of keepstep's errors, apart from ``Preempted``.

    A wrong argument is also a ``ValueError``, a value that cannot be stored is also a
    ``TypeError``, and a failure of the storage is also an ``OSError``.
    """

    def __str__(self) -> str:
        return escaped(super().__str__())


class MismatchError(KeepstepError):
    """A checkpoint does not fit the objects that it was to be loaded into. No object has changed.

    Attributes:
        differences: Every difference, one line each. The message groups them by cause.
    """

    def __init__(self, message: str, differences: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.differences = tuple(differences)


class CorruptCheckpointError(KeepstepError):
    """A file is damaged, cut short or empty, and there is no other checkpoint to fall back to."""


class Preempted(SystemExit):
    """The run has saved and stopped, because of a signal or a deadline.

    It is a ``SystemExit``. After Ctrl-C it is also a ``KeyboardInterrupt``.

    Attributes:
        code: The exit status: 128 plus the signal's number, or 143 for a deadline.
        step: The step that was saved.
        cause: The signal's name, or ``"the deadline"``.
    """

    def __init__(self, code: int = 143, step: int = 0, cause: str = "SIGTERM") -> None:
        super().__init__(code)
        self.step = step
        self.cause = cause

    def __str__(self) -> str:
        return f"stopped at step {self.step} for {self.cause}"


# The rest are internal: users catch them as KeepstepError, or by their built-in base class.


class Interrupted(Preempted, KeyboardInterrupt):
    """The run saved and stopped for Ctrl-C.

    It is also a ``KeyboardInterrupt``, which scripts catch in order to run their final evaluation.
    """


def preempted(received: int, step: int) -> Preempted:
    """Return the exception that ends a run for signal ``received``, or for the deadline if 0."""
    kind = Interrupted if received == signal.SIGINT else Preempted
    cause = signal.Signals(received).name if received else "the deadline"
    return kind(128 + (received or signal.SIGTERM), step, cause)


def is_abrupt(error: BaseException | None) -> bool:
    """Return whether ``error`` is a Ctrl-C that must stop the run without waiting for a save."""
    return isinstance(error, KeyboardInterrupt) and not isinstance(error, Preempted)


class ArgumentError(KeepstepError, ValueError):
    """An argument has a value that is not accepted."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has a type that is not accepted."""


class UnstorableError(KeepstepError, TypeError):
    """The state holds a value that the format cannot express."""


class UnsupportedCheckpointError(KeepstepError):
    """A checkpoint may be intact, but this release cannot read it."""


class UntrustedError(KeepstepError):
    """A file cannot be read without running code from it."""


class NoCheckpointError(KeepstepError, FileNotFoundError):
    """There is no checkpoint where one was asked for."""


class ChangedError(KeepstepError):
    """A tensor changed before it was written, and the snapshot has no copy of it."""


class FrozenChangedError(ChangedError):
    """A tensor that was declared frozen has changed."""


class RankLostError(KeepstepError):
    """Another rank of the job has died, has left the run, or does not answer."""

    @classmethod
    def after(cls, seconds: float) -> RankLostError:
        return cls(
            f"another rank has not answered for {seconds:g} s (rank_timeout). It hangs, or the "
            "ranks do not all enter the Run and take the same number of steps"
        )


class StorageError(KeepstepError, OSError):
    """The storage failed. This does not mean that a checkpoint on it is damaged."""

    @classmethod
    def wrapping(cls, cause: BaseException, message: str) -> StorageError:
        error = cls(message)
        error.errno = getattr(cause, "errno", None)
        error.__cause__ = cause
        return error


@contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Turn a bare OSError into a StorageError that says what could not be done."""
    try:
        yield
    except OSError as error:
        if isinstance(error, KeepstepError):
            raise
        raise StorageError.wrapping(error, f"{doing}: {error}") from error
