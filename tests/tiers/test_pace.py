"""How often the mirror gets a checkpoint, and what the run learns of losing its directory."""

import os
import shutil
import signal
import time
from contextlib import nullcontext

import pytest

from keepstep import Best, Every, Last, Milestones, Preempted
from keepstep.engine.scheduler import SaveScheduler
from keepstep.history import records
from keepstep.history.records import Past
from keepstep.history.timeline import Timings
from keepstep.policy.formulas import optimal_period, upload_period
from keepstep.storage import open_storage
from tests.support.commands import keepstep
from tests.support.internals.storage import before_waiting_for_the_mirror
from tests.support.runs import Crash, VirtualTime, advance, count_to, counter, steps_in

HOUR = 3600.0


def await_mirror(run, *steps):
    give_up = time.monotonic() + 20
    while run.stats.get("mirror_step") not in steps or "upload_time" not in run.stats:
        assert time.monotonic() < give_up
        time.sleep(0.002)


def test_the_period_follows_the_cost_and_the_losses():
    calm = upload_period(1.0, 10.0, (), 100 * HOUR)
    assert calm == pytest.approx(optimal_period(1.0, 101 * HOUR))
    assert upload_period(4.0, 10.0, (), 100 * HOUR) == pytest.approx(2 * calm, rel=0.01)
    often = upload_period(1.0, 10.0, (600.0,) * 30, 0.0)
    assert often == pytest.approx(optimal_period(1.0, 600.0), rel=0.01)


def test_a_new_run_is_cautious_but_keeps_to_a_budget():
    assert upload_period(0.1, 1.0, (), 20.0) == 10.0
    assert upload_period(3.0, 10.0, (), 10.0) == pytest.approx(97.0)
    assert upload_period(0.0, 100.0, (1.0,) * 30, 0.0) == 100.0


def test_an_upload_is_charged_with_the_slowing_of_steps_and_not_with_a_write_beside_it():
    virtual = VirtualTime()
    scheduler = SaveScheduler(Every(steps=10**6), virtual.clock, Timings(), Past())

    def steps(count, seconds):
        for _ in range(count):
            virtual.now += seconds
            scheduler.step()

    for _ in range(3):
        steps(50, 1.0)
        scheduler.saved(0.5)
        steps(4, 1.25)
        scheduler.written(5.0)
        scheduler.uploads.began()
        steps(10, 1.2)
        scheduler.saved(0.5)
        steps(4, 1.45)
        scheduler.written(5.0)
        scheduler.uploads.ended(19.0)
        steps(1, 1.2)
    timings = scheduler.timings()
    assert (timings.step_time, timings.excess) == pytest.approx((1.0, 1.0))
    assert (timings.upload_cost, timings.upload_time) == pytest.approx((3.0, 19.0))
    assert scheduler.slowed == pytest.approx(3 * 5.0)


@pytest.mark.parametrize("ending", ["end", "preemption", "error", "exit"])
def test_saves_outnumber_uploads_but_the_important_ones_arrive(tmp_path, ending, warned):
    virtual, state, mirror = VirtualTime(), counter(), tmp_path / "mirror"
    keep = [Last(99), Best("loss"), Milestones(steps=20)]
    run = virtual.run(tmp_path / "run", state, mirror=mirror, every=Every(steps=1), keep=keep)
    raised = {"preemption": Preempted, "error": Crash, "exit": SystemExit}.get(ending)
    with pytest.raises(raised) if raised else nullcontext(), run:
        for step in run.steps(30):
            if step in (1, 7, 20):  # None of them waits for its turn.
                await_mirror(run, step)
            if step == 25 and ending in ("error", "exit"):
                raise raised
            advance(state)
            virtual.now += 0.01
            if step in (6, 9):
                run.save(metrics={"loss": step})
            if step == 24 and ending == "preemption":
                os.kill(os.getpid(), signal.SIGTERM)
    assert steps_in(mirror) == [1, 7, 20, 30 if ending == "end" else 25] and warned() == []


def test_a_checkpoint_that_has_waited_is_sent_when_its_turn_comes(tmp_path):
    virtual, state, mirror = VirtualTime(), counter(), tmp_path / "mirror"
    with virtual.run(tmp_path / "run", state, mirror=mirror, every=Every(steps=1)) as run:
        for step in run.steps(9):
            if step == 1:
                await_mirror(run, 1)
            if step == 4:
                run.wait()
                assert run.stats["mirror_step"] == 1
                virtual.now += 2 * HOUR
            if step == 5:
                run.wait()
                await_mirror(run, 4, 5)
            advance(state)
            virtual.now += 0.01


def test_a_checkpoint_that_came_early_waits_for_its_successor(tmp_path):
    virtual, state, mirror = VirtualTime(), counter(), tmp_path / "mirror"
    with virtual.run(tmp_path / "run", state, mirror=mirror, every=None, keep=Last(9)) as run:
        for step in run.steps(6):
            if step == 1:
                await_mirror(run, 1)
                period = run.stats["upload_interval"]
            run.wait()
            if step == 3:
                time.sleep(0.2)  # The mirror's is over a period old, and step 2 is not.
            if step == 4:
                await_mirror(run, 4)
            advance(state)
            virtual.now += 0.6 * period if step in (1, 2) else 0.01
            if step in (0, 1, 3):
                run.save()
    assert steps_in(mirror) == [1, 4, 6]


def test_the_wait_for_the_last_upload_counts_as_saving(tmp_path):
    virtual, state = VirtualTime(), counter()
    run = virtual.run(tmp_path / "run", state, mirror=tmp_path / "mirror", every=None)
    with before_waiting_for_the_mirror(lambda: setattr(virtual, "now", 100.0)), run:
        for _ in run.steps(6):
            advance(state)
            virtual.now += 10
    (report,) = keepstep("report", tmp_path / "mirror", "--json").json["runs"]
    assert (report["saving_seconds"], report["goodput"]) == pytest.approx((40, 0.6))


def test_only_a_failure_that_loses_the_directory_counts_as_a_loss(tmp_path):
    directory, mirror, virtual = tmp_path / "run", tmp_path / "mirror", VirtualTime()

    def launch(until, fails):
        state = counter()
        with virtual.run(directory, state, mirror=mirror, every=Every(steps=1)) as run:
            for step in run.steps(until):
                if fails and step == until - 1:
                    raise Crash
                advance(state)
                virtual.now += 100

    def past():
        return records.latest_record(open_storage(directory))[1].past

    for until, fails, loses in [(3, True, False), (5, True, True), (6, False, True)]:
        try:
            launch(until, fails)
        except Crash:
            assert fails
        if loses:
            shutil.rmtree(directory)
    count_to(directory, 7, mirror=mirror)
    assert (past().failure_count, past().loss_count) == (2, 1)
    (report,) = keepstep("report", directory, "--json").json["runs"]
    assert (report["losses"], report["mirror_step"]) == (1, 7) and report["upload_interval"] > 0
    assert "(seen: 1 time). The mirror has step 7." in keepstep("report", directory).out
    plan = keepstep("plan", "--from", directory, "--save-cost", "1s", "--json")
    assert plan.json["upload_time"] == report["upload_time"] and plan.json["upload_interval"] > 0
    assert (past().losses, past().loss_uptime) == ((400.0,), 200.0)
