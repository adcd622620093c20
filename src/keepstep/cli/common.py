"""The arguments, output and exit codes that all commands share. It does not import NumPy."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from keepstep._extras import how_to_install
from keepstep.errors import CorruptCheckpointError, KeepstepError

DAMAGED = 1
FAILED = 2

PathArgument = Annotated[
    str, typer.Argument(help="The path or URL of a run, or of one checkpoint.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def fail(error: Exception) -> NoReturn:
    print(f"keepstep: {printable(str(error))}", file=sys.stderr)
    raise SystemExit(DAMAGED if isinstance(error, CorruptCheckpointError) else FAILED)


def say(text: str = "") -> None:
    print(printable(text))


def printable(text: str) -> str:
    """Escape ``text``, so that a name from a file cannot control the terminal or fail to encode."""
    clean = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return clean.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def needing_report_extra(needs: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says ``needs``, and how to install."""
    try:
        yield
    except ImportError as error:
        raise KeepstepError(f"{needs} ({error}): {how_to_install('report')}") from None


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Print plain columns that are never cut or wrapped, so that they can be piped."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())
