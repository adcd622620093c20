"""``keepstep drill``: the command line of ``keepstep.drill``."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, NoReturn

import typer

from keepstep.cli import common
from keepstep.cli.common import JsonOption
from keepstep.drill.runner import run_drill
from keepstep.drill.verdict import EXIT_CODES
from keepstep.system.processes import ENDING_SIGNALS, starter


def drill(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="The command that starts your training, after --."),
    ],
    steps: Annotated[int, typer.Option(min=2, help="How many steps to compare.")] = 100,
    kills: Annotated[
        int, typer.Option(min=1, help="How many times to kill the script and resume it.")
    ] = 3,
    run: Annotated[
        int, typer.Option(min=1, help="Which Run to test, if the script has several.")
    ] = 1,
    timeout: Annotated[
        int, typer.Option(min=1, help="Give up after this many seconds without a step.")
    ] = 600,
    as_json: JsonOption = False,
) -> None:
    """Find out whether a script resumes exactly: keepstep drill -- python train.py

    The drill runs the script twice without interruption and once with kills, in a scratch folder,
    and compares the three step by step. The exit status is 0 if the resume is exact, 1 if it is
    not, 2 if the drill could not tell, and 3 if the script is not deterministic.
    """
    with _exit_on_signals():
        verdict = run_drill(
            starter(command), steps=steps, kills=kills, run=run, timeout=timeout, announce=_announce
        )
    if as_json:
        common.say_json(verdict.as_json())
    else:
        common.say(verdict.as_text())
    raise typer.Exit(EXIT_CODES[verdict.answer])


def _announce(title: str) -> None:
    print(f"keepstep drill: {title}", file=sys.stderr, flush=True)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turn the signals that end a job into ``SystemExit``, so that the drill cleans up.

    The script runs in its own session, so it gets none of them and must be killed by the drill.
    """

    def leave(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as undo:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, leave))
        yield
