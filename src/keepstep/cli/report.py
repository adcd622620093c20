"""``keepstep report``: prints where a run's time went, and can write it as an HTML page."""

from __future__ import annotations

import sys
import time
from typing import Annotated

import typer

from keepstep._arguments import argument_error
from keepstep._units import duration_text
from keepstep.cli import common
from keepstep.cli.common import JsonOption
from keepstep.report import text
from keepstep.report.build import reports_in
from keepstep.report.model import Report
from keepstep.storage import open_storage
from keepstep.storage.atomic_output import atomic_output, local_path


def report(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The path or URL of a run.")],
    html: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also write a page with charts, such as report.html."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a run's time went, how each launch ended, and why it saves when it does."""
    # The file is overwritten, so a mistyped name must not be able to hit a checkpoint.
    if html is not None and not html.lower().endswith((".html", ".htm")):
        raise argument_error("--html", "the name of a file that ends in .html", html)
    now = time.time()
    reports = reports_in(open_storage(directory, "DIR"), now)
    if html is not None:
        _write_page(reports, now, html)
    if as_json:
        common.say_json({"runs": [each.as_json() for each in reports]})
    else:
        for index, each in enumerate(reports):
            if index:
                common.say("\n")
            _say(each)
    if html is not None:
        sys.stdout.flush()
        print(common.printable(f"keepstep: wrote {html}"), file=sys.stderr)


def _write_page(reports: list[Report], now: float, path: str) -> None:
    target = local_path(path, "--html")
    with common.needing_report_extra("--html needs matplotlib and jinja2"):
        from keepstep.report.html import render
    with atomic_output(target, replace=True) as (draft,):
        draft.write_bytes(render(reports, now))


def _say(report: Report) -> None:
    """Print a report. The launches come first, so that the totals stay on the screen."""
    if report.entries:
        rows = [text.HEADINGS, *map(text.row, report.entries)]
        common.say_table(rows, right=text.RIGHT_ALIGNED)
        common.say()
    common.say(f"{report.path}: {text.status(report)}")
    if report.entries:
        wall = report.figures["wall_seconds"]
        whole = ("wall time", duration_text(wall), "100.0%" if wall else "0.0%")
        common.say()
        common.say_table([*text.split(report), whole], right=(1, 2))
        common.say()
        common.say_table(text.facts(report))
    for note in report.notes:
        common.say(f"note: {note}")
