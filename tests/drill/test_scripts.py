"""Scripts of many shapes: what is called exact, what is not covered, and what is left alone."""

import os

import pytest

from keepstep.drill.kill_points import BETWEEN, EPOCH_END, LAST, MID
from keepstep.system.processes import process_tree
from tests.drill.scripts import drill, run_for_real, script, write

_TICKS = """
import torch
from keepstep.torch import Run

torch.manual_seed(0)
weights = torch.zeros(3)
with Run({directory!r}, {state}) as run:
    for _ in {steps}:
        weights += torch.randn(3)
        run.tick()
"""


def ticks(folder, steps="range(run.step, 6)", state="dict(weights=weights)"):
    return write(folder, _TICKS.format(directory=str(folder / "real"), steps=steps, state=state))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sound_script_is_exact_through_real_kills_of_each_kind(tmp_path):
    launches = tmp_path / "launches"
    changes = dict(
        top="workers = 2; np.random.seed()",
        dataset="self.rng = np.random.default_rng(0)",
        noise="self.rng.random() + random.random()",
        inside=f"open({str(launches)!r}, 'a', 1).write(f'{{os.getpid()}} {{run.resumed_from}}\\n')",
        tail="run.save(metrics={'loss': 1.0})",
        after="raise AssertionError('the code after the run was reached')",
    )
    verdict = drill(script(tmp_path, **changes))
    assert (verdict.answer, verdict.steps, verdict.notes, verdict.warnings) == ("exact", 14, [], [])
    kills = [(kill.place.step, kill.where) for kill in verdict.kills]
    assert kills == [(5, EPOCH_END), (8, MID), (10, LAST)]
    pids, resumed = zip(*map(str.split, launches.read_text().splitlines()), strict=True)
    assert resumed == ("None", "None", "None", "5", "8", "10") and len(set(pids)) == 6
    assert not (tmp_path / "real").exists() and not any(process_tree(int(pid)) for pid in pids)


@pytest.mark.parametrize(
    ("tail", "error"),
    [("print(loss)", "UnboundLocalError"), ("torch.stack(losses)", "RuntimeError")],
)
def test_a_tail_that_reads_the_losses_costs_one_launch_and_no_exactness(tmp_path, tail, error):
    changes = dict(head="losses = []", step="losses.append(loss)", tail=tail)
    verdict = drill(script(tmp_path, **changes), steps=6)
    assert verdict.answer == "exact", verdict.as_text()
    assert [kill.where for kill in verdict.kills] == [MID, LAST, EPOCH_END]
    (warning,) = verdict.warnings
    assert f"one launch crashed ({error}" in warning and "run.vars" in warning


def test_a_real_run_is_neither_read_nor_changed_whatever_resume_says(tmp_path):
    run_for_real(script(tmp_path, epochs=1))
    before = contents(tmp_path / "real")
    verdict = drill(script(tmp_path, top="options = dict(resume=5)"), steps=2, kills=1)
    assert verdict.answer == "exact" and verdict.kills[0].place.step < 5
    assert 'resume="auto" in place of resume=5' in verdict.notes[-1]
    assert before and contents(tmp_path / "real") == before


def test_with_init_from_the_steps_count_from_that_checkpoint(tmp_path):
    run_for_real(script(tmp_path, epochs=2))
    top = "options = dict(init_from=directory, resume='must', deadline=0.001); directory += '-2'"
    verdict = drill(script(tmp_path, top=top), steps=8, kills=2)
    assert (verdict.answer, verdict.steps) == ("exact", 8)
    assert [kill.place.step for kill in verdict.kills] == [13, 15]


def test_what_differs_to_no_effect_is_named_beside_exact(tmp_path):
    step = "total += loss.item(); run.vars['clock'] = time.time()"
    verdict = drill(script(tmp_path, head="total = 0", step=step), steps=6, kills=1)
    assert verdict.answer == "exact"
    assert "run.vars['clock']" in verdict.notes[0] and "`total`" in verdict.notes[1]
    assert f"No kill fell {EPOCH_END} or {LAST}" in verdict.notes[2]


def test_it_says_when_the_bound_lies_inside_the_first_epoch(tmp_path):
    verdict = drill(script(tmp_path), steps=3, kills=9)
    assert verdict.answer == "exact" and [kill.place.step for kill in verdict.kills] == [1, 2]
    (note,) = verdict.notes
    assert "No epoch boundary was covered" in note and "5 batches" in note


def test_a_run_that_ends_before_the_bound_is_compared_to_its_end(tmp_path):
    verdict = drill(ticks(tmp_path), kills=1)
    assert (verdict.answer, verdict.steps, verdict.kills[0].where) == ("exact", 6, BETWEEN)
    assert "ended at step 6" in verdict.notes[0]


def test_a_resumed_run_that_goes_on_for_too_long_is_not_exact(tmp_path):
    verdict = drill(ticks(tmp_path, steps="range(6)"), kills=1)
    assert verdict.answer == "not-exact" and verdict.finding.causes[0].kind == "loop"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [(dict(state="{}"), "nothing to compare"), (dict(steps="range(1)"), "fewer than two steps")],
)
def test_it_is_not_called_exact_if_nothing_was_compared(tmp_path, changes, reason):
    verdict = drill(ticks(tmp_path, **changes), kills=1)
    assert verdict.answer == "undecided" and reason in verdict.summary


_LATE = """
import random, torch
from keepstep.torch import Run

torch.manual_seed(0), random.seed(0)
q, memory = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1)), []
adam = torch.optim.Adam(q.parameters())
with Run({directory!r}, dict(q=q, memory=memory, {more})) as run:
    for step in run.steps(99):
        memory.append(torch.rand(2, 1))
        loss = q(random.choice(memory)).square().sum()
        if step >= 8:
            adam.zero_grad(), loss.backward(), adam.step()
"""


def test_it_is_not_called_exact_before_a_weight_has_changed(tmp_path):
    path = write(tmp_path, _LATE.format(directory=str(tmp_path / "real"), more="adam=adam"))
    early, late = drill(path, steps=6, kills=1), drill(path, steps=11, kills=1)
    assert early.answer == "undecided" and "no weight changed in 6 steps" in early.summary
    assert late.answer == "exact" and late.kills[0].place.step >= 9


def test_of_several_runs_the_chosen_one_is_drilled(tmp_path):
    set_up = """
    del state['adam'], state['schedule']
    count = torch.zeros(1)
    with Run(directory + '-first', dict(count=count)) as first:
        for _ in first.steps(3):
            count += 1
    """
    path = script(tmp_path, set_up=set_up)
    first, second = drill(path, kills=1), drill(path, steps=2, kills=1, run=2)
    assert first.answer == "exact" and first.directory.endswith("-first")
    assert "--run 2" in first.notes[0]
    assert second.answer == "not-exact" and second.finding.causes[0].name == "adam", (
        second.as_text()
    )
    assert os.listdir(tmp_path) == ["train.py"]


def test_a_run_that_the_script_does_not_have_is_an_error(tmp_path):
    verdict = drill(ticks(tmp_path), run=2)
    assert verdict.answer == "undecided" and "--run is 2, and the script began 1" in verdict.summary


def test_a_crash_with_no_kill_is_shown_and_no_resume_is_blamed(tmp_path):
    verdict = drill(script(tmp_path, step="if run.step == 3: open(directory + '/log', 'w')"))
    assert verdict.answer == "undecided" and "FileNotFoundError after step 3" in verdict.summary
    assert "real/log" in verdict.output[-1] and "does not create" in verdict.notes[0]


def test_a_script_that_hangs_shows_where(tmp_path):
    os.mkfifo(stuck := tmp_path / "stuck")
    step = f"if run.step == 2: open({str(stuck)!r}, 'w').close(); threading.Event().wait()"
    path = script(tmp_path, top="import threading", step=step)
    verdict = drill(path, timeout=0.01, once_started=stuck.read_text)
    assert verdict.answer == "undecided" and "no progress" in verdict.summary
    assert "after step 2" in verdict.summary and "train.py" in "".join(verdict.output[1:4])


def test_objects_that_fail_when_looked_at_do_not_stop_the_script(tmp_path):
    top = """
    import weakref
    class Touchy:
        __slots__ = ("unset",)
        def __getattr__(self, name): raise RuntimeError(name)
    touchy, gone, cycle = Touchy(), weakref.proxy(nn.ReLU()), []
    cycle += [cycle, torch.eye(2).to_sparse(), torch.empty(2, device="meta"), nn.LazyLinear(2)]
    """
    set_up = "loader.collate_fn = lambda items: (torch.stack([x for x, _ in items]), touchy)"
    changes = dict(top=top, set_up=set_up, batches="((x, 1) for x, _ in run.batches(loader))")
    verdict = drill(script(tmp_path, **changes), steps=2, kills=1)
    assert verdict.answer == "exact", verdict
