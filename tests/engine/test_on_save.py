"""The function that is called with each durable checkpoint."""

import os
import signal
import threading

import pytest

from keepstep import Best, Every, Last, Milestones, Preempted
from keepstep.errors import ArgumentError
from keepstep.torch import Run, load
from tests.support import processes
from tests.support.internals.constants import tuned
from tests.support.runs import advance, count_to, counter, steps_in


class Held:
    """Notes what each call finds in its checkpoint, and holds the first call until released."""

    def __init__(self):
        self.found, self.began, self.release = [], threading.Event(), threading.Event()
        self.alone = threading.Lock()

    def __call__(self, checkpoint):
        assert self.alone.acquire(blocking=False)
        self.began.set()
        assert self.release.wait(60)
        self.found.append((checkpoint.step, load(checkpoint.path)["a"][0].item()))
        self.alone.release()


def test_slow_calls_skip_to_the_newest_but_not_past_the_best_or_a_milestone(tmp_path, warned):
    state, held = counter(), Held()
    keep = [Last(1), Best("loss"), Milestones(steps=4)]
    with Run(tmp_path, state, every=Every(steps=1), keep=keep, on_save=held) as run:
        for step in run.steps(10):
            assert not step or held.began.wait(60)
            advance(state)
            if step >= 4:
                run.save(metrics={"loss": abs(step - 5)})
        run.wait()
        assert steps_in(tmp_path)[0] == 1 and held.found == []
        held.release.set()
    assert list(dict.fromkeys(held.found)) == [(step, step) for step in (1, 4, 6, 8, 10)]
    assert steps_in(tmp_path) == [4, 6, 8, 10] and warned() == []


@pytest.mark.parametrize("error", [ValueError("no network"), SystemExit(3)])
def test_a_failure_is_a_warning_and_later_calls_are_made(tmp_path, warned, error):
    steps = []

    def fail(checkpoint):
        steps.append(checkpoint.step)
        raise error

    count_to(tmp_path, 4, every=None, keep=Milestones(steps=2), on_save=fail)
    assert steps == [2, 4]
    assert warned()[0].startswith(f"keepstep: on_save failed for step 2: {error!r}")


def killed_in_a_call(directory, at):
    def kill(checkpoint):
        if checkpoint.step == at:
            os.kill(os.getpid(), signal.SIGKILL)

    count_to(directory, 5, every=None, keep=[Last(1), Milestones(steps=2)], on_save=kill)


@pytest.mark.parametrize(("at", "owed"), [(4, [4, 5]), (5, [5])])
def test_the_next_launch_makes_the_calls_that_a_kill_has_cut_off(tmp_path, at, owed):
    assert processes.call(killed_in_a_call, tmp_path, at).code == -signal.SIGKILL
    for expected in (owed, []):
        got = []
        count_to(tmp_path, 5, every=None, keep=[Last(1), Milestones(steps=2)], on_save=got.append)
        assert [each.step for each in got] == expected


def test_checkpoints_from_before_the_function_was_given_get_no_call(tmp_path):
    count_to(tmp_path, 2, keep=Milestones(steps=1))
    got = []
    count_to(tmp_path, 3, keep=Milestones(steps=1), on_save=got.append)
    assert [each.step for each in got] == [3]


def test_a_preemption_does_not_wait_for_ever(tmp_path, warned):
    state, held = counter(), Held()
    with (
        tuned(upload_wait_when_stopping=0.05),
        pytest.raises(Preempted),
        Run(tmp_path, state, every=None, on_save=held) as run,
    ):
        for _ in run.steps(5):
            advance(state)
            signal.raise_signal(signal.SIGTERM)
    assert held.began.wait(60) and "on_save has not returned" in warned()[0]
    held.release.set()


async def push(checkpoint):
    pass


@pytest.mark.parametrize("function", ["push", push])
def test_anything_but_a_plain_function_is_refused(tmp_path, function):
    with pytest.raises(ArgumentError, match="on_save"):
        Run(tmp_path, counter(), on_save=function)
