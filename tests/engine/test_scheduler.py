"""The scheduler on a virtual clock, judged by the time that the simulated job really loses."""

import random
from dataclasses import dataclass, replace

import pytest

from keepstep import Adaptive, Every, Optimal, Overhead
from keepstep.engine.scheduler import SaveScheduler
from keepstep.history.timeline import Timings
from tests.support.internals.engine import writing_at_once
from tests.support.runs import VirtualTime


@dataclass(frozen=True)
class World:
    step: float = 0.1
    stall: float = 0.3
    write: float = 3.0
    drag: float = 0.2
    """The share of a write's duration that training loses to it."""
    pause: float = 0.0
    """Time in this step that has nothing to do with saving."""


class Job:
    def __init__(self, policy, world_at=lambda step: World(), timings=None, jitter=0.05, seed=0):
        self.time = VirtualTime()
        self.scheduler = SaveScheduler(policy, self.time.clock, timings or Timings())
        self.world_at, self.jitter, self.random = world_at, jitter, random.Random(seed)
        self.step, self.lost, self.writing, self.saves = 0, 0.0, None, []

    def train(self, steps):
        for _ in range(steps):
            self.step += 1
            world = self.world_at(self.step)
            self._work(world.step * self.random.gauss(1, self.jitter) + world.pause)
            look = self.scheduler.step()
            if self.writing and self.time.now >= self.writing[0]:
                self._end_write()
                look = True
            if look and self.scheduler.due(self.step, bool(self.writing)):
                self._save(world)
        return self

    def overhead(self, after):
        """The percentage of wall time lost, over the whole cycles that began after a step."""
        first, *_, last = (save for save in self.saves if save[0] > after)
        return 100 * (last[2] - first[2]) / (last[1] - first[1])

    def _work(self, seconds):
        if self.writing:
            end, world = self.writing
            slowed = max(0, min(end - self.time.now, seconds / (1 - world.drag)))
            self.lost += slowed * world.drag
            seconds += slowed * world.drag
        self.time.now += seconds

    def _end_write(self):
        self.scheduler.written(self.writing[1].write)
        self.writing = None

    def _save(self, world):
        self.saves.append((self.step, self.time.now, self.lost))
        began = self.time.now
        if self.writing:
            self.time.now = self.writing[0]
            self._end_write()
        stall = world.stall * (8 if len(self.saves) == 1 else self.random.gauss(1, self.jitter))
        self.time.now += stall
        self.lost += self.time.now - began
        self.scheduler.saved(stall)
        self.scheduler.exclude(self.time.now - began)
        self.writing = self.time.now + world.write, world


WORLDS = {
    "steady": lambda step: World(),
    "blocking_saves": lambda step: World(stall=1, write=0),
    "long_steps": lambda step: World(step=2, stall=5, write=20),
    "storage_slows": lambda step: World(stall=1.5, write=15) if step > 5000 else World(),
    "blocking_storage_slows": lambda step: World(stall=1.5 if step > 5000 else 0.3, write=0),
    "storage_recovers": lambda step: World() if step > 5000 else World(stall=1.5, write=15),
    "steps_slow_down": lambda step: World(step=0.3 if step > 5000 else 0.1),
    "steps_drift": lambda step: World(step=0.1 + step / 400_000),
    "waits_each_step": lambda step: World(pause=0.1),
    "waits_every_other_step": lambda step: World(pause=0.2 * (step % 2)),
    "waits_in_bursts": lambda step: World(pause=1.6 * (step % 16 == 0)),
    "waits_rarely": lambda step: World(pause=20 * (step % 200 == 0)),
    "waits_at_random": lambda step: World(pause=random.Random(step).expovariate(10)),
    **{
        f"compiles_in_step_{at}": lambda step, at=at: World(pause=120 * (step == at))
        for at in (1, 2, 3, 5, 8, 9, 12, 30)
    },
    "compiles_again_and_again": lambda step: World(pause=60 * (step in (1, 2, 7, 10, 40))),
}


@pytest.mark.parametrize("name", WORLDS)
def test_a_budget_of_three_percent_is_met(name):
    job = Job(Overhead(percent=3), WORLDS[name]).train(40_000)
    assert 2.7 <= job.overhead(after=20_000) <= 3.3


@pytest.mark.parametrize("name", ["steady", "compiles_in_step_2", "compiles_in_step_12"])
def test_the_budget_is_met_within_a_few_saves(name):
    job = Job(Overhead(percent=3), WORLDS[name]).train(8000)
    assert 2.7 <= job.overhead(after=job.saves[2][0]) <= 3.3


def test_the_default_policy_keeps_to_its_budget():
    job = Job(Adaptive(), lambda step: World(step=2, stall=30, write=100)).train(20_000)
    assert job.overhead(after=0) <= 3.3


def test_the_cost_is_the_stall_and_the_slowing_of_overlapped_steps():
    timings = Job(Every(steps=200)).train(5000).scheduler.timings()
    assert timings.stall == pytest.approx(0.3, rel=0.05)
    assert timings.save_cost == pytest.approx(0.3 + 0.2 * 3, rel=0.05)
    assert timings.step_time == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_noise_drives_the_cost_neither_to_zero_nor_away(seed):
    job = Job(Overhead(), lambda step: World(drag=0), jitter=0.3, seed=seed).train(10_000)
    assert 0.2 < job.scheduler.timings().save_cost < 0.5


def test_one_long_validation_does_not_distort_the_step_time():
    job = Job(None, lambda step: World(pause=900 * (step == 90))).train(100)
    assert job.scheduler.timings().step_time == pytest.approx(0.1, rel=0.03)


def test_time_between_steps_is_not_step_time():
    job = Job(None)
    for _ in range(50):
        job.train(2).time.now += 60
        job.scheduler.between_steps()
    assert job.scheduler.timings().step_time == pytest.approx(0.1, rel=0.03)


def test_a_writer_that_never_rests_does_not_hide_its_cost():
    """Steps get faster, so against the old step time the write would seem to be free."""
    before, after = World(stall=0.01, drag=0), World(step=0.05, stall=0.01, drag=0.5)
    job = Job(Overhead(), lambda step: after if step > 1000 else before, jitter=0).train(40_000)
    assert 2.7 <= job.overhead(after=20_000) <= 3.3


def test_optimal_settles_on_the_formula():
    job = Job(Optimal(mtbf="1h")).train(20_000)
    assert job.saves[-1][0] - job.saves[-2][0] == pytest.approx(799, rel=0.03)


def test_a_duration_follows_the_step_time():
    job = Job(Every("1m"), lambda step: World(step=0.5 if step > 3000 else 0.1)).train(4000)
    gaps = [b[0] - a[0] for a, b in zip(job.saves, job.saves[1:], strict=False)]
    assert gaps[0] == pytest.approx(600, rel=0.02) and gaps[-1] == pytest.approx(120, rel=0.02)


def test_every_waits_for_the_writer_and_an_adaptive_policy_does_not():
    slow = replace(World(), write=50)
    assert [save[0] for save in Job(Every(steps=3), lambda s: slow).train(10).saves] == [3, 6, 9]
    assert len(Job(Overhead(percent=100), lambda s: slow).train(300).saves) == 1
    assert len(Job(Overhead(max_interval=3), lambda s: slow).train(10).saves) == 3


def test_the_first_save_comes_early_unless_an_earlier_launch_has_measured_one():
    assert Job(Overhead()).train(20).saves[0][0] == 8
    carried = Timings(step_time=0.1, stall=0.3, excess=0.6, write_time=3)
    assert Job(Overhead(), timings=carried).train(400).saves[0][0] == pytest.approx(291, abs=6)


@pytest.mark.parametrize("answer", [0, 2.5, None])
def test_a_policy_that_gives_no_interval_is_named(answer):
    class Odd:
        def interval(self, conditions):
            return answer

    with pytest.raises(ValueError, match=r"Odd\.interval\(\) must be a whole number of steps"):
        Job(Odd()).train(1)


def test_steps_that_end_together_are_timed_and_charged_one_by_one():
    time = VirtualTime()
    scheduler = SaveScheduler(Overhead(percent=10), time.clock, Timings())
    for _ in range(8):
        time.now += 100
        scheduler.step(100)
    scheduler.saved(stall=2)
    time.now += 107
    scheduler.step(100)
    scheduler.written(50)
    assert (scheduler.timings().step_time, scheduler.timings().save_cost) == (
        1,
        pytest.approx(2 + 7),
    )
    assert scheduler.longest_step() == pytest.approx(107)


@pytest.mark.parametrize("drag", [0, 0.2, 0.5])
def test_what_all_steps_lose_to_writes_is_summed(drag):
    job = Job(Every(steps=200), lambda step: World(stall=0, drag=drag)).train(10_100)
    assert job.lost == pytest.approx(50 * 3 * drag)
    assert job.scheduler.slowed == pytest.approx(job.lost, abs=1)


@pytest.mark.parametrize("carried", [Timings(), Timings(step_time=0.1, stall=0.3, write_time=3)])
def test_steps_beside_the_prefault_are_no_measure_for_those_beside_a_write(carried):
    def world(step):
        return World(pause=5 * (step == 1) + 0.05 * (2 <= step <= 7))

    job = Job(Every(steps=10), world, carried, jitter=0).train(6)
    job.scheduler.prefaulted(0.85)
    job.train(4)
    assert job.scheduler.slowed == pytest.approx(6 * 0.05)
    assert job.scheduler.timings().step_time == pytest.approx(0.1)
    job.scheduler.policy = None
    assert job.train(40).scheduler.slowed == pytest.approx(6 * 0.05 + 0.2 * 3)


def test_a_prefault_is_not_charged_with_more_than_it_lasted():
    job = Job(Every(steps=10), lambda step: World(pause=60 * (step == 2)), jitter=0).train(1)
    job.scheduler.prefaulted(0.5)
    assert job.train(8).scheduler.slowed == 0.5


def test_a_budget_pays_for_the_slow_saves_that_the_usual_cost_leaves_out():
    def world_at(step):
        return World(drag=0, write=0.1, stall=2 if len(job.saves) % 8 == 7 else 1)

    job = Job(Overhead(percent=5), world_at)
    assert 4.8 <= job.train(20_000).overhead(after=0) <= 5.1


def test_a_budget_counts_the_time_of_deciding_and_of_the_policy(tmp_path):
    virtual, spent = VirtualTime(), []

    class Slow(Overhead):
        def interval(self, conditions):
            virtual.now += 0.01
            return super().interval(conditions)

    class Saved:
        def state_dict(self):
            virtual.now += 0.1
            return {}

        def load_state_dict(self, state):
            pass

    with writing_at_once(), virtual.run(tmp_path, {"saved": Saved()}, every=Slow(5)) as run:
        for _ in range(600):
            virtual.now += 0.1
            began = virtual.now
            run.tick()
            spent.append(virtual.now - began)
    later = sum(spent[100:])
    assert 4.5 <= 100 * later / (later + 50) <= 5.2
