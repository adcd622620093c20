"""``keepstep rollback``: makes an earlier checkpoint the one that a run resumes from."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from keepstep.cli import common
from keepstep.cli.common import JsonOption
from keepstep.errors import KeepstepError, storage_errors
from keepstep.history import records
from keepstep.report.build import liveness
from keepstep.rundir import catalog, restore
from keepstep.rundir.lineage import RunTip
from keepstep.rundir.reader import CheckpointReader
from keepstep.rundir.rollback import record_rollback, start_tracking
from keepstep.storage import open_storage
from keepstep.storage.base import Storage


def rollback(
    directory: Annotated[str, typer.Argument(help="The path or URL of a run, or of its mirror.")],
    step: Annotated[int, typer.Argument(min=0, help="The step of the checkpoint to go back to.")],
    as_json: JsonOption = False,
) -> None:
    """Move the checkpoints after STEP to set-aside/, so that the next launch resumes from STEP.

    If the run has a mirror, that launch rolls it back too.
    """
    storage = open_storage(directory, "DIRECTORY")
    with storage_errors(f"could not roll {storage.root} back"):
        runs = catalog.runs_in(storage)
        for run in runs:  # MindSpore has a run for each worker, and all must have the step.
            restore.check_resume(run, step)
            _refuse_if_live(run)
        results = [_roll_back(run, step) for run in runs]
    if as_json:
        common.say_json({"step": step, "checkpoints": results})
    for where in () if as_json else results:
        common.say(f"the next launch resumes from {where}")


def _refuse_if_live(run: Storage) -> None:
    """Raise if a job is using an object store, as taking the lock would steal it from that job."""
    record = RunTip.of(run).record if run.has_lease else None
    if record is not None and record.ended is None and liveness(record, time.time())[0]:
        raise KeepstepError(
            f"{run.root} is in use by process {record.pid} on {record.host}. Stop that job; if it "
            "was just killed, try again in two minutes"
        )


def _roll_back(run: Storage, step: int) -> str:
    def check(stored: CheckpointReader) -> None:
        if stored.manifest.not_finite:
            raise KeepstepError(
                f"{stored.where} has diverged, so a launch would not resume from it by itself. "
                f"Choose an earlier step, or give the script resume={step}"
            )
        stored.verify()

    lock = run.lock()
    try:
        lock.confirm()
        launch = max(RunTip.of(run).launch, *records.launch_numbers(run), 0) + 1
        stored = restore.resume_run(run, step, check)
        assert stored is not None
        start_tracking(run)  # This may be the mirror, and then the run directory must follow.
        record_rollback(run, step, stored.manifest.summary.created, launch)
    finally:
        lock.release()
    return stored.where
