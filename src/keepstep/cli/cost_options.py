"""The options with which ``plan`` and ``simulate`` describe a job."""

from __future__ import annotations

import dataclasses
import re
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepstep._arguments import argument_error, is_bare_number, require_positive, require_seconds
from keepstep._units import count_text, duration_text
from keepstep.errors import ArgumentError
from keepstep.planning.plan import Costs, MirrorCosts
from keepstep.policy.intervals import Every

if TYPE_CHECKING:
    from keepstep.planning.measured import Measured

_LONGEST = 1e12
_SHORTEST = 1e-9
_INTERVAL = "a whole number of steps such as 500, or a duration with its unit such as 30m"
_LABELS = {
    "step_time": "a step takes",
    "save_cost": "a save costs",
    "write_time": "a write takes",
    "recovery_time": "recovery",
    "downtime": "downtime",
}


def _option(help: str, *names: str, metavar: str = "TIME") -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


StepTime = Annotated[str | None, _option("The time of one step, such as 2s or 350ms.")]
SaveCost = Annotated[str | None, _option("The training time that is lost to one save.")]
WriteTime = Annotated[
    str | None, _option("The time of a save's background write. The default is 0.")
]
RecoveryTime = Annotated[
    str | None, _option("The time from a launch to its first step. The default is 0.")
]
Downtime = Annotated[
    str | None, _option("The time from a failure to the next launch. The default is 0.")
]
UploadCost = Annotated[
    str | None, _option("The training time that is lost to one upload to a mirror.")
]
UploadTime = Annotated[str | None, _option("The time that one upload to a mirror takes.")]
LossMtbf = Annotated[
    str | None,
    _option("The mean time between failures that lose the directory. By default, all do."),
]
FromRun = Annotated[
    str | None, _option("Take the times that are not given from this run.", "--from", metavar="DIR")
]


def duration(option: str, text: str, zero: bool = False) -> float:
    accepted = f"a duration {'of 0 or more' if zero else 'above 0'}, such as 90s, 1h30m or 02:00:00"
    value = require_seconds(option, text, accepted, zero)
    if value and not _SHORTEST <= value <= _LONGEST:
        raise argument_error(option, "between a nanosecond and 30,000 years", text)
    return value


def percent(text: str) -> float:
    accepted = "a percentage of wall time above 0 and at most 100 (3 means 3%)"
    number = text.strip().removesuffix("%")
    if not is_bare_number(number):
        raise argument_error("--overhead", accepted, text)
    return require_positive("--overhead", float(number), accepted, most=100)


def fixed_policy(text: str) -> Every:
    """Parse ``--interval``. As in ``min_interval``, a bare number counts steps."""
    plain = re.sub(r"(?<=\d)[,_](?=\d{3}\b|\d{3}_)", "", text.strip())
    if steps := re.fullmatch(r"0*([1-9]\d{0,15})\s*(steps?)?", plain, re.IGNORECASE):
        return Every(steps=int(steps[1]))
    if is_bare_number(text):
        raise argument_error("--interval", _INTERVAL, text)
    require_seconds("--interval", text, _INTERVAL)
    return Every(text.strip())


def measured(directory: str | None) -> Measured | None:
    if directory is None:
        return None
    # Imported late: it loads NumPy and the engine, which ``plan`` needs for nothing else.
    from keepstep.planning.measured import measured_in

    return measured_in(directory, time.time())


def costs(run: Measured | None, **given: str | None) -> Costs:
    """Combine the options as typed, by field of ``Costs``, with what ``run`` has measured."""
    values = vars(run.costs).copy() if run else {}
    for name, text in given.items():
        option, needed = "--" + name.replace("_", "-"), name in ("step_time", "save_cost")
        if text is not None:
            values[name] = duration(option, text, zero=not needed)
        elif needed and run is None:
            raise ArgumentError(
                f"{option} is missing. Give --step-time and --save-cost, such as "
                "--step-time 2s --save-cost 30s, or take them from a run with --from DIR"
            )
    return Costs(**values)


def with_mirror(
    job: Costs, mtbf: float | None, cost: str | None, seconds: str | None, loss_mtbf: str | None
) -> Costs:
    """Add the options for a mirror, as typed, to ``job``. ``mtbf`` is that of all failures."""
    if job.mirror is None and cost is None:
        if seconds is not None or loss_mtbf is not None:
            raise ArgumentError("--upload-time and --loss-mtbf need --upload-cost, such as 5s")
        return job
    known = job.mirror or MirrorCosts(0.0, 0.0, mtbf or 0.0)
    losses = known.loss_mtbf if loss_mtbf is None else duration("--loss-mtbf", loss_mtbf)
    if not losses:
        raise ArgumentError("--upload-cost needs a rate of failure. Give --mtbf or --loss-mtbf")
    if loss_mtbf is not None and mtbf and losses < mtbf * (1 - 1e-9):
        raise ArgumentError(
            f"--loss-mtbf is {duration_text(losses)}, but only some failures lose the directory, "
            f"and one of any kind comes every {duration_text(mtbf)}. Give at least that"
        )
    mirror = MirrorCosts(
        known.upload_cost if cost is None else duration("--upload-cost", cost),
        known.upload_time if seconds is None else duration("--upload-time", seconds, zero=True),
        max(losses, mtbf or 0.0),
    )
    return dataclasses.replace(job, mirror=mirror)


def job_rows(job: Costs) -> list[tuple[str, str]]:
    """Return the rows of a table that describe the job."""
    rows = [("job", _costs_text(job))]
    if job.mirror is not None:
        cost, seconds, mtbf = map(duration_text, job.mirror.as_json().values())
        lost = f"the directory is lost every {mtbf}"
        rows.append(("mirror", f"an upload costs {cost} and takes {seconds}; {lost}"))
    return rows


def _costs_text(job: Costs) -> str:
    known = (name for name in _LABELS if getattr(job, name))
    return ", ".join(f"{_LABELS[name]} {duration_text(getattr(job, name))}" for name in known)


def interval_text(steps: int, job: Costs) -> str:
    return f"{count_text(steps, 'step')} ({duration_text(steps * job.step_time)})"
