"""The ``keepstep`` command, which needs no framework.

Each subcommand has a module of its name. ``common``, ``opening`` and ``cost_options`` hold the
arguments and the output that several share.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from importlib import import_module
from typing import Annotated

import typer

from keepstep import __version__
from keepstep.errors import KeepstepError

COMMANDS = {
    "ls": "List a run's checkpoints.",
    "show": "Describe a checkpoint in any known format.",
    "verify": "Check every stored byte against its checksum.",
    "diff": "Compare two checkpoints.",
    "export": "Write a checkpoint as files that need no keepstep.",
    "rollback": "Roll a run back to an earlier checkpoint.",
    "drill": "Find out whether a script resumes exactly.",
    "report": "Show where a run's time went, and why it saves when it does.",
    "plan": "Compute how often to save, and what that costs.",
    "simulate": "Compare the save policies on a log of failures.",
}
"""Each command's line in ``--help``. The command ``x`` is the function ``x`` in ``cli/x.py``."""


def app_for(arguments: Collection[str]) -> typer.Typer:
    """Build the command line, importing only the subcommands that ``arguments`` name.

    The others are only listed. They import NumPy and the engine, which would take most of the time
    of ``--help``.
    """
    app = typer.Typer(
        help="Inspect and convert checkpoints, test a training script, and plan how often to save. "
        "Every command is safe while a run is training; rollback then refuses to act.",
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Help drawn by rich takes twice as long.
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        register = app.command(name, short_help=summary)
        if name in arguments:
            register(getattr(import_module(f"{__name__}.{name}"), name))
        else:
            register(lambda: None)
    return app


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"keepstep {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
)


def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    try:
        app_for(sys.argv[1:])(prog_name="keepstep")
    except (KeepstepError, OSError) as error:
        from keepstep.cli.common import fail

        fail(error)
