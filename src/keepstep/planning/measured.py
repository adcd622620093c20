"""The costs, interval and MTBF that a run has measured, for ``--from``.

This is apart from ``plan`` because it imports NumPy, which a plan from given figures does not need.
"""

from __future__ import annotations

from dataclasses import dataclass

from keepstep.errors import KeepstepError
from keepstep.planning.plan import Costs, MirrorCosts
from keepstep.report.build import reports_in
from keepstep.report.model import waste_model_of
from keepstep.storage import open_storage


@dataclass(frozen=True)
class Measured:
    """What a run has measured, as a starting point for a plan."""

    costs: Costs
    interval: int
    mtbf: float
    basis: str
    """Where ``mtbf`` comes from, in words."""


def measured_in(directory: str, now: float) -> Measured:
    report, *others = reports_in(open_storage(directory, "--from"), now)
    if others:
        paths = ", ".join(each.path for each in (report, *others))
        raise KeepstepError(f"{directory} holds several runs. Give --from one of: {paths}")
    outlook = waste_model_of(report)
    if outlook is None or not outlook.step_time:
        raise KeepstepError(
            f"{report.path} has not measured a step and a save yet. Let it run for longer, "
            "or give --step-time and --save-cost in place of --from"
        )
    figures, mirror = report.figures, None
    if figures["upload_time"] is not None and figures["loss_mtbf"]:
        cost = figures["upload_cost"] or 0.0
        mirror = MirrorCosts(cost, figures["upload_time"], figures["loss_mtbf"])
    of_saves = outlook.step_time, outlook.save_cost, outlook.write_time
    costs = Costs(*of_saves, outlook.recovery, outlook.downtime, mirror)
    interval = max(1, round(outlook.period / outlook.step_time))
    basis = outlook.basis if report.figures["failures"] else f"no failure yet; {outlook.basis}"
    return Measured(costs, interval, outlook.mtbf, basis)
