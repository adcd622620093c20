"""``keepstep verify``: checks a run's checkpoints and launch records for damage."""

from __future__ import annotations

from contextlib import suppress

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from keepstep.cli import common
from keepstep.cli.common import JsonOption, PathArgument
from keepstep.errors import KeepstepError
from keepstep.rundir.catalog import RELISTINGS, runs_in
from keepstep.rundir.reader import read_manifest
from keepstep.rundir.verify import (
    Finding,
    check_checkpoint,
    check_history,
    check_nothing_is_missing,
    checkpoint_folders,
)
from keepstep.storage import open_storage
from keepstep.storage.base import Storage


def verify(path: PathArgument, as_json: JsonOption = False) -> None:
    """Check every byte of a run's checkpoints and launch records against its checksum.

    The exit status is 1 if something is damaged, and 2 if the check could not be completed.
    """
    runs = [_check_run(run) for run in runs_in(open_storage(path, "PATH"))]
    checkpoints = [finding for findings, _ in runs for finding in findings]
    launches = [finding for _, findings in runs for finding in findings]
    problems = [finding for finding in (*checkpoints, *launches) if finding.status != "ok"]
    if as_json:
        found = {"checkpoints": list(map(vars, checkpoints)), "launches": list(map(vars, launches))}
        common.say_json({"ok": not problems, **found})
    else:
        for finding in (*checkpoints, *(each for each in launches if each.status != "ok")):
            common.say(f"{finding.status:<10}  {finding.problem or finding.path}")
        common.say(
            f"checkpoints: {len(checkpoints)}, launch records: {len(launches)}, "
            f"problems: {len(problems)}"
        )
    if problems:
        damaged = any(finding.status == "damaged" for finding in problems)
        raise typer.Exit(common.DAMAGED if damaged else common.FAILED)


def _check_run(storage: Storage) -> tuple[list[Finding], list[Finding]]:
    """Return the findings on a run's checkpoints, and those on its launch records."""
    missing = check_nothing_is_missing(storage)
    for _ in range(RELISTINGS):
        folders = checkpoint_folders(storage, may_be_none=bool(missing))
        checked = _check_with_progress(storage, folders)
        if checked or not folders:  # Otherwise a live writer has replaced them all meanwhile.
            break
    return missing + checked, list(check_history(storage, _last_launch(storage, folders)))


def _check_with_progress(storage: Storage, folders: list[str]) -> list[Finding]:
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    findings = []
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")
        for number, folder in enumerate(folders, 1):
            bar.reset(task, description=f"{folder or 'checkpoint'} ({number} of {len(folders)})")
            finding = check_checkpoint(
                storage,
                folder,
                expect=lambda total: bar.update(task, total=total),
                progress=lambda size: bar.advance(task, size),
            )
            findings += [finding] if finding else []
    return findings


def _last_launch(storage: Storage, folders: list[str]) -> int:
    with suppress(KeepstepError):
        if folders and folders[-1]:
            return read_manifest(storage, folders[-1]).summary.launch
    return 0
