import subprocess
import sys

import pytest

from keepstep.policy.formulas import goodput
from tests.support.commands import keepstep
from tests.support.internals.constants import tuned
from tests.support.timed_jobs import Job

JOB = ("--step-time", "2", "--save-cost", "30s")


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "failures.csv"
    path.write_text("time_s,downtime_s\n" + "".join(f"{1000 * n * n},60\n" for n in range(13)))
    return path


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (("--failure-rate", "5e-6"), 2439),
        (("--mtbf", "4d 15:06:40"), 2439),
        (("--node-mtbf", "4e7", "--nodes", 100), 2439),
        (("--overhead", "3%"), 485),
        (("--overhead", 3, "--mtbf", "10 min"), 485),
        (("--overhead", 3, "--mtbf", "4e5"), 2439),
        (("--overhead", 3, "--write-time", "1h"), 1800),
    ],
)
def test_the_planned_interval(options, steps):
    assert keepstep("plan", *JOB, *options, "--json").json["interval"] == pytest.approx(
        steps, abs=1
    )


def test_the_plan_stands_beside_the_current_interval():
    options = (*JOB, "--mtbf", "6h", "--write-time", "1m", "--recovery-time", 120, "--downtime", 0)
    plan = keepstep("plan", *options, "--interval", "1h", "--json").json
    assert plan["current"]["interval"] == 1800
    for each in (plan, plan["current"]):
        expected = goodput(2 * each["interval"], 30, 21600, write_time=60, recovery=120)
        assert each["goodput"] == pytest.approx(expected)
    text = keepstep("plan", *options, "--interval", 1800).out
    assert "1,800 steps (60 min)" in text
    assert "more useful work a day" in text
    assert "every=Optimal(mtbf=21600)" in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--mtbf", "1h"), "--step-time is missing"),
        (JOB, "nothing to plan for"),
        ((*JOB, "--mtbf", "soon"), "--mtbf must be a duration"),
        ((*JOB, "--mtbf", "0"), "--mtbf must be a duration above 0"),
        ((*JOB, "--mtbf", "1h", "--failure-rate", 0.1), "Give only one"),
        ((*JOB, "--mtbf", "1h", "--nodes", 8), "--node-mtbf and --nodes go together"),
        ((*JOB, "--failure-rate", "nan"), "failures per step"),
        ((*JOB, "--overhead", 200), "3 means 3%"),
        ((*JOB, "--overhead", 3, "--interval", 2.5), "whole number of steps"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    output = keepstep("plan", *options)
    assert (output.code, output.out) == (2, "")
    assert words in output.err


def test_a_plan_says_what_its_budget_costs_and_when_no_interval_helps():
    def notes(*options):
        return keepstep("plan", *JOB, *options, "--json").json["notes"]

    assert notes("--mtbf", "6h") == notes("--mtbf", "6h", "--overhead", 3) == []
    assert notes("--mtbf", "6h", "--overhead", 0.03) == [
        "Without --overhead, saving every 559 steps (18.6 min) takes 2.61% and gives a goodput "
        "of 94.82%."
    ]
    assert "note: With a failure every 6 s, most" in keepstep("plan", *JOB, "--mtbf", 6).out


def test_without_a_rate_of_failure_no_interval_is_called_better():
    text = keepstep("plan", *JOB, "--overhead", 3, "--interval", "1,800").out
    assert "current  1,800 steps" in text and "useful work a day" not in text


def test_simulate_says_how_it_read_the_log(log):
    said = keepstep("simulate", log, *JOB, "--replicas", 1).err
    assert said == "keepstep: read column 'time_s' as the time of each failure, in seconds\n"


def test_from_takes_what_a_run_measured_and_options_override_it(tmp_path, log):
    job = Job(tmp_path / "run")
    job.start().train(1).crash()
    assert "has not measured" in keepstep("plan", "--from", job.directory).err
    job.start(down=100).train(45).crash()
    job.start(down=100).train(60).finish()
    plan = keepstep("plan", "--from", job.directory, "--json").json
    assert [plan[key] for key in ("step_time", "save_cost", "downtime")] == [2, 3, 120]
    assert (plan["mtbf"], plan["current"]["interval"]) == (
        job.report().figures["mtbf_observed"],
        10,
    )
    plan = keepstep(
        "plan", "--from", job.directory, "--save-cost", 9, "--mtbf", "1h", "--json"
    ).json
    assert [plan[key] for key in ("step_time", "save_cost", "mtbf")] == [2, 9, 3600]
    found = keepstep("simulate", log, "--from", job.directory, "--replicas", 1, "--json").json
    assert (found["save_cost"], found["downtime"]) == (3, 60)


def test_simulate_compares_the_modes_and_fixed_intervals(log):
    command = ("simulate", log, *JOB, "--interval", 50, "--interval", "5h", "--replicas", 20)
    found = keepstep(*command, "--json").json
    assert (found["failures"], found["mtbf"], found["downtime"]) == (13, 11940, 60)
    rows = {row["policy"]: row for row in found["policies"]}
    assert rows["best fixed, in hindsight"]["waste_ratio"] == 1
    assert rows["Overhead, 3%"]["interval"] == 485
    assert rows["Adaptive"]["waste_ratio"] < 1.2 < 3 < rows["every 50 steps"]["waste_ratio"]
    assert len({round(row["wall_seconds"]) for row in rows.values()}) == 1
    text = keepstep(*command).out
    assert all(name in text for name in rows)
    assert (
        keepstep(*command, "--json").json == found != keepstep(*command, "--seed", 1, "--json").json
    )


def test_simulate_a_short_job_and_plot_it(log, tmp_path):
    plot = tmp_path / "new" / "plot.PNG"
    options = ("--work", "10h", "--replicas", 5, "--plot", plot, "--json")
    found = keepstep("simulate", log, *JOB, *options).json
    assert {round(row["useful_seconds"]) for row in found["policies"]} == {36000}
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert ".png, .svg or .pdf" in keepstep("simulate", log, *JOB, "--plot", log).err


def test_simulate_reads_a_pipe_and_needs_no_framework(log):
    blocked = (
        "import sys; sys.modules.update(torch=None, matplotlib=None); import keepstep.__main__"
    )
    command = [sys.executable, "-c", blocked, "simulate", "-", *JOB, "--replicas", "2"]
    done = subprocess.run(command, input=log.read_text(), text=True, capture_output=True)
    assert "13 failures" in done.stdout, done.stderr


MIRROR = ["--step-time", "1s", "--save-cost", "1s", "--upload-cost", "20s", "--upload-time", "2m"]


def test_a_plan_has_an_interval_for_each_tier():
    plan = keepstep("plan", *MIRROR, "--mtbf", "1h", "--loss-mtbf", "10h", "--json").json
    assert plan["interval"] == 84 and plan["upload_interval"] == 15 * 84
    cautious = keepstep("plan", *MIRROR, "--mtbf", "1h")
    assert "the directory is lost every 60 min" in cautious.out and "every 7 min" in cautious.out
    assert "Give at least" in keepstep("plan", *MIRROR, "--mtbf", "2h", "--loss-mtbf", "1h").err
    assert "need --upload-cost" in keepstep("plan", *MIRROR[:4], *MIRROR[6:], "--mtbf", "1h").err


def test_simulate_charges_uploads_and_the_work_that_a_lost_directory_takes(log):
    alone, mirrored = (
        keepstep("simulate", log, *options, "--replicas", 2, "--json").json["policies"][0]
        for options in (MIRROR[:4], MIRROR)
    )
    assert mirrored["saving_seconds"] > alone["saving_seconds"]
    assert mirrored["lost_seconds"] > alone["lost_seconds"]


def test_a_slow_command_says_what_it_is_doing(log):
    with tuned(seconds_between_progress_lines=0.001):
        said = keepstep("simulate", log, *MIRROR[:4], "--replicas", 2, "--json")
    assert "keepstep: replaying policy 1 of 7 (0 s)" in said.err and said.json["replicas"] == 2
