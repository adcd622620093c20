"""The ``keepstep`` command. It needs no framework."""

from __future__ import annotations

import importlib
import pkgutil

import typer

from keepstep.cli.output import fail
from keepstep.errors import KeepstepError

_app = typer.Typer(
    help="Inspect keepstep's runs and checkpoints. Every command is safe beside a live run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _module in pkgutil.iter_modules(__path__):
    if _command := vars(importlib.import_module(f"{__name__}.{_module.name}")).get(_module.name):
        _app.command()(_command)


def main() -> None:
    try:
        _app(prog_name="keepstep")
    except (KeepstepError, OSError) as error:
        fail(error)
