"""The verdicts for launches that crashed, hung, or never came to a run."""

from __future__ import annotations

import os

from keepstep.drill.kills import LAST, Kill
from keepstep.drill.trace import Trace
from keepstep.drill.verdict import Cause, Finding, Verdict


def undecided(reason: str, trace: Trace | None = None) -> Verdict:
    return Verdict("undecided", f"Could not tell: {reason}.", output=trace.output if trace else [])


def failed_unbroken(trace: Trace, run: int, again: bool = False) -> Verdict:
    """No resume is to blame. ``again`` if an earlier launch got through."""
    if trace.how == "refused":
        return undecided(trace.detail)
    if trace.directory is None and trace.detail == "status 0":
        if trace.directories:
            return undecided(f"--run is {run}, and the script began {len(trace.directories)}")
        reason = "the script ended without entering a Run, so it has nothing to resume from"
        return undecided(f"{reason}. Put its loop inside `with Run(directory, state)`", trace)
    verdict = undecided(f"with no kill, the script {_ending(trace)}", trace)
    if trace.how == "hung":
        verdict.notes.append("If it is only slow, raise --timeout.")
        if not trace.points:
            verdict.notes.append(
                "Only a step counts as progress: one of run.batches(), run.steps() or run.tick()."
            )
    elif again:
        verdict.notes.append(
            "The first launch got through. Does it leave files that are in the way?"
        )
    elif _missed_directory(trace):
        verdict.notes.append(
            "A drill does not create the run's directory. If the script keeps files of its own "
            "there, give it another directory for the drill, and create that first."
        )
    return verdict


def failed_resumed(trace: Trace, kill: Kill) -> Verdict:
    if trace.how == "refused":
        return undecided(trace.detail)
    resumed = (
        f"after the kill at step {kill.place.step} ({kill.where}), the script {_ending(trace)}"
    )
    if trace.how == "hung":
        verdict = undecided(resumed, trace)
        verdict.notes.append("Unbroken, it did not stall. If it is only slow, raise --timeout.")
        return verdict
    in_tail = kill.where == LAST and trace.opened and not trace.points
    if in_tail or trace.detail in ("NameError", "UnboundLocalError", "ZeroDivisionError"):
        skipped = "the tail runs with no step before it" if in_tail else "earlier steps are skipped"
        text = f"On this resume {skipped}, so what steps set is missing, empty or still zero."
        fix = "Keep the values that must last, such as the last loss or a total, in run.vars."
    elif not trace.opened and trace.directory is not None:
        text = "The script's own checkpoint could not be loaded; its output says why."
        fix = "Build every object in state above the with block, the same way at each launch."
    else:
        text = "Something that the script needs is not there, or is there already, on a resume."
        fix = (
            "Read the error below. Whatever the steps set and later code reads belongs in run.vars."
        )
    finding = Finding([], [], [Cause("crash", None, text, fix)])
    return Verdict("not-exact", f"Not exact: {resumed}.", finding=finding, output=trace.output)


def cost_a_launch(trace: Trace) -> str:
    error = trace.output[-1] if trace.output else trace.detail
    return (
        f"After the kill on an epoch's last batch, one launch crashed ({error}), as the tail ran "
        "with no step before it. The next launch went on from the checkpoint before. A preemption "
        "at that step would do the same. To prevent it, keep what the tail reads in run.vars, as "
        'in run.vars["loss"] = loss.item().'
    )


def not_resumed(trace: Trace, kill: Kill, directory: str | None) -> Verdict:
    did = "started from scratch" if trace.resumed is None else f"resumed at step {trace.resumed}"
    summary = f"Not exact: after the kill at step {kill.place.step}, the script {did}."
    if trace.directory != directory:
        text = f"The run's directory was {directory} and then {trace.directory}."
        cause = Cause("directory", None, text, "Give Run the same directory at each launch.")
    else:
        text = "The checkpoint was passed over, as one with NaN or infinite weights is."
        cause = Cause("checkpoint", None, text, "Read the warnings, and cure the divergence.")
    return Verdict("not-exact", summary, finding=Finding([], [], [cause]))


def _ending(trace: Trace) -> str:
    where = "before it entered a Run" if trace.directory is None else "before its first step"
    if steps := [point.place.step for point in trace.points if point.place.kind != "start"]:
        where = f"after step {steps[-1]}"
    elif trace.resumed is not None:
        where = "before its next step"
    if trace.how == "hung":
        return f"made no progress for {trace.detail}, {where}"
    return f"{'raised' if trace.how == 'error' else 'ended with'} {trace.detail} {where}"


def _missed_directory(trace: Trace) -> bool:
    missing = trace.directory is not None and not os.path.exists(trace.directory)
    return missing and any("No such file" in t or "not exist" in t for t in trace.output)
