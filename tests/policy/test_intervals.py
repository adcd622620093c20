import math
from datetime import timedelta

import numpy as np
import pytest

from keepstep import Adaptive, Conditions, Every, KeepstepError, Optimal, Overhead
from keepstep.policy.formulas import estimate_mtbf, optimal_period

# step time, save cost, percent, failure rate; then the unrounded steps of each formula
VECTORS = [
    (1, 30, 3, 5e-6, 970, 3464.102, 3444.131),
    (2, 30, 3, 5e-6, 485, 2449.490, 2439.500),
    (0.1, 2, 1, 1e-6, 1980, 6324.555, 6311.229),
    (10, 300, 5, 1e-3, 570, 244.949, 225.371),
    (2, 300, 10, 4e-3, 1350, 273.861, 184.375),
    (60, 0.5, 3, 0.05, 0.269, 0.577, 0.572),
]


@pytest.mark.parametrize(("s", "cost", "percent", "rate", "budget", "first", "exact"), VECTORS)
def test_formulas(s, cost, percent, rate, budget, first, exact):
    conditions = Conditions(s, cost)
    assert Overhead(percent=percent).interval(conditions) == math.ceil(budget)
    assert Optimal(failure_rate=rate, exact=False).interval(conditions) == max(1, round(first))
    assert optimal_period(cost, s / rate) / s == pytest.approx(exact, abs=1e-3)
    for policy in (Optimal(failure_rate=rate), Optimal(mtbf=s / rate)):
        assert abs(policy.interval(conditions) - exact) <= 0.501


@pytest.mark.parametrize(("mtbf", "minutes"), [("24h", 116.69), ("6h", 56.71), ("15m", 9.17)])
def test_the_optimum_for_dalys_examples(mtbf, minutes):
    assert Optimal(mtbf=mtbf).interval(Conditions(0.6, 300)) == round(minutes * 100)


@pytest.mark.parametrize("ratio", [1e-14, 1e-10, 1e-9, 1e-4, 0.5, 3, 15])
def test_the_optimum_solves_its_equation_at_any_scale(ratio):
    x = optimal_period(ratio, 1.0)
    assert -x - math.log1p(-x) == pytest.approx(ratio, rel=1e-6)


def test_adaptive_without_a_prior_is_the_budget_and_then_the_observed_rate():
    policy = Adaptive(prior_mtbf=None)
    assert policy.interval(Conditions(1, 30, uptime=1e6)) == 970
    seen = Conditions(1, 30, failures=[1000, 3000], uptime=2000)
    assert policy.interval(seen) == Optimal(mtbf=3000).interval(seen) == 405


def test_adaptive_keeps_to_the_budget_until_the_first_failure():
    assert Adaptive().interval(Conditions(1, 30)) == 970
    assert Adaptive().interval(Conditions(1, 30, failures=(600,))) == Optimal(
        mtbf=(3600 / 8 + 600) / 1.5
    ).interval(Conditions(1, 30))


def test_the_prior_keeps_cheap_saves_from_running_without_pause():
    assert Adaptive(prior_mtbf=None).interval(Conditions(1, 0.01)) == 1
    assert Adaptive().interval(Conditions(1, 0.01)) == 8


@pytest.mark.parametrize("cost", [0.001, 0.1, 1, 30])
def test_a_new_run_may_spend_three_budgets_and_its_interval_only_grows(cost):
    ages = [Conditions(0.01, cost, uptime=1.5**n / 100) for n in range(50)]
    intervals = [Adaptive().interval(age) for age in ages]
    assert intervals == sorted(intervals)
    budget = Overhead(3).interval(ages[0])
    assert intervals[0] == max(math.ceil(budget / 3), 200)
    grown = [n for n, age in zip(intervals, ages, strict=True) if age.uptime > 4 * 0.01 * budget]
    assert grown and min(grown) >= budget


def test_without_a_prior_the_budget_holds_from_the_start():
    young = Conditions(1, 30, uptime=1.0)
    assert Adaptive(prior_mtbf=None).interval(young) == Overhead(3).interval(young) == 970


def test_a_young_run_risks_a_quarter_of_its_uptime_until_the_prior_takes_over():
    assert Adaptive().interval(Conditions(1, 0.1, uptime=40)) == 10
    old = Conditions(1, 0.1, uptime=400)
    assert Adaptive().interval(old) == Optimal(mtbf=4000).interval(old)


def test_one_early_failure_does_not_set_the_rate():
    early = Conditions(1, 30, failures=(20,))
    assert Adaptive().interval(early) > 5 * Adaptive(prior_mtbf=None).interval(early)
    assert Adaptive(prior_mtbf="1d").interval(early) > Adaptive().interval(early)


@pytest.mark.parametrize(("cost", "mtbf"), [(0.05, 6), (30, 500), (30, 86400), (300, 3e6)])
def test_a_few_failures_teach_any_rate(cost, mtbf):
    for count, tolerance in ((3, 0.15), (10, 0.01)):
        seen = Conditions(cost / 100, cost, failures=[mtbf] * count)
        best = Optimal(mtbf=mtbf).interval(seen)
        assert Adaptive().interval(seen) == pytest.approx(best, rel=tolerance)


def test_the_estimate_forgets_old_failures_and_the_prior():
    expected = (3600 / 64 + 0.9 * 100 + 200 + 50) / (0.25 + 1.9)
    assert estimate_mtbf([100, 200], 50, 3600) == pytest.approx(expected)
    assert estimate_mtbf([10] * 50 + [1000] * 50, 0, 3600) == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize("policy", [Overhead(percent=100), Optimal(failure_rate=1), Adaptive()])
def test_an_adaptive_interval_outlasts_the_write(policy):
    assert policy.interval(Conditions(2, 0.001, write_time=61)) == 31
    assert policy.interval(Conditions(2, 0, failures=(0,))) == 1


def test_every():
    assert Every(steps=np.int64(7)).interval(Conditions(2, 30, write_time=1000)) == 7
    assert Every("10m").interval(Conditions(2, 30)) == 300
    assert Every(timedelta(seconds=1)).interval(Conditions(60, 30)) == 1


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        (Overhead(min_interval=600), 600),
        (Overhead(max_interval=100), 100),
        (Overhead(min_interval="1h"), 1800),
        (Adaptive(max_interval="1m"), 30),
        (Optimal(mtbf="6h", min_interval="1h", max_interval=9), 9),
        (Every("10m", max_interval=50), 50),
        (Every(steps=5, min_interval="1m"), 30),
    ],
)
def test_bounds_in_steps_or_in_time(policy, steps):
    assert policy.interval(Conditions(2, 30, write_time=200)) == steps


def test_a_tiny_percentage_is_legal_and_is_not_a_fraction():
    assert Overhead(percent=0.03).interval(Conditions(1, 3)) == 9997
    assert repr(Overhead(0.03)) == "Overhead(percent=0.03)"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("90", 90), ("1.5h", 5400), ("1h30m", 5400), ("10 min", 600), ("02:00:00", 7200)),
        *((" 1 Hour, 5 MINUTES ", 3900), ("1-00:00:30", 86430), ("2d", 172800), ("500ms", 0.5)),
        *(("1 hour and 30 minutes", 5400), ("1 day, 2:00:00", 93600), ("1e3", 1000)),
        *(("1y", 31536000), ("10\N{NO-BREAK SPACE}min", 600)),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert Every(text).interval(Conditions(0.5, 0)) == seconds * 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Every(), "either steps, epochs or a duration"),
        (lambda: Every("1m", steps=3), "either steps, epochs or a duration"),
        (lambda: Every(500), r"Every\(steps=500\)"),
        (lambda: Every(steps=0), "steps=.*1 or more; got 0"),
        (lambda: Every(steps=2.5), "whole number of steps"),
        (lambda: Every(steps=True), "whole number of steps"),
        *((lambda t=t: Every(t), "duration such as") for t in ("", "-1m", "10:00", "1h30", "5 mo")),
        *((lambda p=p: Overhead(percent=p), "3 means 3%") for p in (0, 101, math.nan, True, "3")),
        (lambda: Optimal("6h"), r"Write Optimal\(mtbf="),
        (lambda: Every(epoch=1), r"'epoch'.*Every\(epochs=1\)"),
        (lambda: Optimal(), "either mtbf"),
        (lambda: Optimal(mtbf="1h", failure_rate=0.1), "either mtbf"),
        (lambda: Optimal(failure_rate=2), "failure_rate=.*per step"),
        (lambda: Optimal(mtbf=math.inf), "mtbf="),
        (lambda: Optimal(mtbf="1h", exact="no"), "exact="),
        (lambda: Adaptive(overhead=-1), "overhead="),
        (lambda: Adaptive(prior_mtbf="soon"), "prior_mtbf="),
        (lambda: Adaptive(min_interval=9, max_interval=3), "must not exceed"),
        (lambda: Adaptive(min_interval=2.5), "min_interval=.*steps, or a duration"),
        (lambda: Adaptive(max_interval="90"), "max_interval=.*with its unit"),
        (lambda: Conditions(0, 1), "step_time="),
        (lambda: Conditions(1, -1), "save_cost="),
        (lambda: Conditions(1, 1, failures=3), "failures="),
    ],
)
def test_a_wrong_argument_is_named_with_what_is_accepted(make, words):
    with pytest.raises(ValueError, match=words) as caught:
        make()
    assert isinstance(caught.value, KeepstepError)
