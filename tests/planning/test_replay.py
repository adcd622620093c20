import itertools
import math
import random
from dataclasses import replace

import pytest

from keepstep import Adaptive, Every, KeepstepError, Optimal
from keepstep.engine.scheduler import SaveScheduler
from keepstep.history.timeline import Timings
from keepstep.planning.plan import Costs, MirrorCosts
from keepstep.planning.simulate import Comparison, replay
from tests.support.runs import VirtualTime


def exponential(mtbf, count):
    """Quantiles, which have far less noise than as many draws."""
    lives = [-mtbf * math.log(1 - (rank + 0.5) / count) for rank in range(count)]
    return random.Random(0).sample(lives, count)


def test_each_second_of_a_launch_is_accounted_for():
    # After recovery, saves end at 130, 240 and 350. The last would be durable at 380.
    tally = replay(Every(steps=50), Costs(2, 10, 30, 20, 7), [[370, 15]])
    assert (tally.useful, tally.saving, tally.lost) == (200, 30, 120)
    assert (tally.recovery, tally.downtime, tally.saves, tally.wall) == (35, 14, 2, 399)


def test_a_job_ends_with_its_work_though_a_write_is_under_way():
    tally = replay(Every(steps=50), Costs(2, 10, 90), [[250, 150, 1e9]], work=310)
    assert (tally.useful, tally.saving, tally.lost, tally.finished) == (310, 50, 270, 1)
    tally = replay(Every(steps=50), Costs(2, 10, 90), [[235]], work=210)
    assert (tally.useful, tally.saving, tally.lost, tally.finished) == (210, 20, 0, 1)


@pytest.mark.parametrize(
    ("costs", "steps", "mtbf"),
    [
        (Costs(2, 30, 0, 120), 500, 21600),
        (Costs(2, 300, 0, 600, 900), 400, 1800),
        (Costs(2, 1, 60, 120), 40, 500),
        (Costs(2, 1, 60, 120), 10, 500),
    ],
)
def test_exponential_failures_give_the_closed_form(costs, steps, mtbf):
    tally = replay(Every(steps=steps), costs, [exponential(mtbf, 5000)])
    period, cycle = steps * 2, max(steps * 2, costs.write_time) + costs.save_cost
    expected = period * math.exp(-(costs.recovery_time + costs.write_time) / mtbf)
    expected /= (mtbf + costs.downtime) * math.expm1(cycle / mtbf)
    assert tally.useful / tally.wall == pytest.approx(expected, rel=1e-3)
    assert costs.goodput(steps, mtbf) == pytest.approx(expected)


@pytest.mark.parametrize(("hours", "minutes"), [(24, 117), (6, 57), (0.25, 9.1)])
def test_the_best_interval_in_hindsight_is_dalys(hours, minutes):
    comparison = Comparison(exponential(hours * 3600, 1000), Costs(1, 300, 0, 600))
    assert comparison.best / 60 == pytest.approx(minutes, rel=0.1)
    daly = comparison.result("", Every(f"{minutes}m"))
    assert daly.ratio == pytest.approx(1, abs=0.01)


def test_the_policy_is_told_what_a_run_would_tell_it():
    class Spy:
        def interval(self, conditions):
            told.append(conditions.failures)
            return 100

    told = []
    replay(Spy(), Costs(2, 1, 0, 60), [[500, 61, 700, 900], [300]])
    # The launch of 61 s died before its first step, and the second job starts afresh.
    assert [failures for failures, _ in itertools.groupby(told)] == [(), (500,), (500, 700), ()]


@pytest.mark.parametrize(("cost", "lifetime"), [(0.1, 300), (2, 6000)])
def test_it_saves_as_often_as_the_real_scheduler(cost, lifetime):
    time, saves = VirtualTime(), 0
    start = time.now
    scheduler = SaveScheduler(Adaptive(), time.clock, Timings(1.0, cost, 0.0, 0.0))
    for step in itertools.count(1):
        time.now += 1
        if time.now - start > lifetime:
            break
        if scheduler.step() and scheduler.due(step):
            time.now += cost
            scheduler.saved(cost)
            scheduler.exclude(cost)
            scheduler.written(0.0)
            saves += 1
    assert replay(Adaptive(), Costs(1, cost), [[lifetime]]).saves == pytest.approx(saves, rel=0.05)


@pytest.mark.parametrize(("mtbf", "cost"), [(6, 0.1), (3600, 30), (7 * 86400, 30)])
def test_the_default_learns_to_be_nearly_as_good_as_hindsight(mtbf, cost):
    comparison = Comparison(exponential(mtbf, 100), Costs(cost / 15, cost), replicas=8)
    assert comparison.result("", Adaptive()).ratio < 1.06


def test_the_default_does_not_lose_whole_launches_while_it_learns_of_quick_kills():
    comparison = Comparison(exponential(6, 200), Costs(0.1, 0.08, 0.3), work=60, replicas=100)
    assert comparison.result("", Adaptive()).ratio < 1.3


def test_a_policy_that_never_gets_to_save_has_no_ratio():
    comparison = Comparison([100, 200], Costs(1, 1), work=1000, replicas=3)
    assert comparison.result("", Every("1h")).ratio is None
    assert comparison.result("", Optimal(mtbf=150)).ratio < 1.2


def test_a_job_that_cannot_advance_is_an_error():
    with pytest.raises(KeepstepError, match=r"hardly advances.*every 15 s.*--unit"):
        Comparison([10, 20], Costs(1, 1, 0, 60), replicas=2)


@pytest.mark.parametrize("share", [1, 0.2])
def test_a_mirror_is_replayed_as_the_formula_expects(share):
    mtbf, plain = 3600, Costs(1, 0.5, 0.5, 30)
    costs = replace(plain, mirror=MirrorCosts(10, 100, mtbf / share))
    lives = exponential(mtbf, 1500)
    tally = replay(Every(steps=60), costs, [lives], loss_share=share)
    assert tally.wall == pytest.approx(sum(lives))
    assert 1 - tally.useful / tally.wall == pytest.approx(1 - costs.goodput(60, mtbf), rel=0.08)
    assert costs.goodput(60, mtbf) < plain.goodput(60, mtbf) - 0.02


def test_a_long_log_is_replayed_in_stretches_from_all_over_it():
    calm, stormy = exponential(3000, 30_000), exponential(300, 30_000)
    comparison = Comparison([*calm, *stormy], costs := Costs(1, 5))
    figures = comparison.figures(comparison.result("", Every(steps=100)))
    whole = replay(Every(steps=100), costs, [[*calm, *stormy]])
    assert comparison.scale == pytest.approx(6, rel=0.05)
    assert figures["wall_seconds"] == pytest.approx(whole.wall, rel=0.01)
    assert figures["goodput"] == pytest.approx(whole.useful / whole.wall, abs=0.003)
