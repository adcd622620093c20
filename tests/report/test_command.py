import errno
import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from keepstep.report.html import render
from tests.support.commands import keepstep
from tests.support.native import save_steps
from tests.support.runs import contents
from tests.support.timed_jobs import Job

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=document.title=1><b>&amp;{{ 7*7 }}$x^$"


@pytest.fixture
def run(job):
    job.start().train(33).kill()
    job.start(down=100).train(57).crash()
    job.start(down=40).train(70).finish()
    return job.directory


def test_the_text(run):
    before, output = contents(run), keepstep("report", run)
    lines = [" ".join(line.split()) for line in output.out.splitlines()]
    assert (output.code, output.err, contents(run)) == (0, "", before)
    assert lines[2].endswith("node-1 30 to 57 95 s 2 14 s error: Crash")
    assert f"{run}: finished at step 70, in launch 3" in lines
    assert sum(map(float, re.findall(r"([\d.]+)%\n", output.out)[:5])) == pytest.approx(100)
    # 140 of 425 seconds; and 225 of uptime.
    assert "useful work 2.33 min 32.9%" in lines
    assert "MTBF 113 s (35.8 s to 10.6 min with 90% confidence, from 2 failures)" in lines
    assert "interval It saves every 10 steps (20 s), because that interval is fixed." in lines
    assert re.search(r"written +[\d.]+ kB a day", output.out)


def test_the_json_keys(run):
    (report,) = keepstep("report", run, "--json").json["runs"]
    parts = {f"{part}_seconds" for part in ("useful", "saving", "lost", "recovery", "downtime")}
    assert set(report) == parts | {
        *("mirror_step", "upload_cost", "upload_time", "upload_interval", "loss_mtbf", "losses"),
        *("path", "live", "wall_seconds", "goodput", "bytes_written", "bytes_per_day"),
        *("failures", "mtbf", "mtbf_observed", "mtbf_low", "mtbf_high"),
        *("interval", "step_time", "save_cost", "write_time", "recovery_time"),
        *("policy", "reason", "notes", "launches"),
    }
    assert set(report["launches"][0]) == parts | {
        *("number", "host", "series", "started", "ended", "error", "failure"),
        *("first_step", "last_step", "saves", "uploads", "bytes_written", "interval"),
    }
    assert (report["policy"], report["interval"]) == ("Every(steps=10)", 10)


def test_a_launch_that_has_not_stepped_shows_the_interval_of_the_one_before(job):
    job.start().kill()
    assert job.report().reason == "The policy has not been asked yet."
    job.start().train(15).crash()
    job.start().kill()
    assert job.report().figures["interval"] == 10
    job.start(every=None).train(20).finish()
    assert job.report().figures["interval"] is None and "only on request" in job.report().reason


def test_a_page_is_made_of_a_run_that_has_barely_begun_or_never_saves(job):
    never = type("Never", (), {"interval": lambda self, conditions: 10**30})()
    job.start().kill()
    assert b"none has been measured" in render([job.report()], 0)
    job.start(every=never).train(3).finish()
    assert render([job.report()], 0).count(b"<img") == 3


def test_a_frameworks_directory_gives_a_report_for_each_prefix(tmp_path):
    save_steps(tmp_path, 4, prefix="q")
    save_steps(tmp_path, 1, 2)
    save_steps(tmp_path, 2, anew=True)
    output = keepstep("report", tmp_path, "--json", "--html", tmp_path / "new/all.html")
    p, q = output.json["runs"]
    assert [launch["series"] for launch in p["launches"]] == [0, 1] and p["lost_seconds"] == 0
    assert q["path"] == str(tmp_path / "q.keepstep") and "all.html" in output.err
    assert (tmp_path / "new/all.html").read_text().count("<article>") == 2
    assert "0 to 2 (series 1)" in keepstep("report", tmp_path).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["typo"], "typo is not a keepstep run"),
        (["step-000000070"], "is one checkpoint, and a report is of a run"),
        ([".", "--html", "step-000000070/manifest.json"], "a file that ends in .html"),
    ],
)
def test_a_wrong_path_is_an_error(run, monkeypatch, arguments, cause):
    monkeypatch.chdir(run)
    output = keepstep("report", *arguments)
    assert output.code == 2 and cause in output.err and output.out == ""


def test_a_page_that_cannot_be_written_leaves_the_old_one_whole(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (page := tmp_path / "out/page.html").parent.mkdir()
    page.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    output = keepstep("report", run, "--html", page)
    assert output.code == 2 and "could not write" in output.err and "No space" in output.err
    assert contents(page.parent) == {"page.html": b"old"}


def test_only_the_page_needs_the_extra_and_nothing_needs_a_framework(run, tmp_path):
    def without_extras(*arguments):
        absent = "torch=None, matplotlib=None, jinja2=None"
        script = f"import sys; sys.modules.update({absent}); import keepstep.__main__"
        command = [sys.executable, "-c", script, "report", run, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert "useful work" in without_extras().stdout
    refused = without_extras("--html", tmp_path / "page.html")
    assert refused.returncode == 2 and 'pip install ".[report]"' in refused.stderr


INSPECTOR = """<iframe src="page.html" width="400" onload="
  const page = this.contentDocument, all = (what) => [...page.querySelectorAll(what)];
  document.body.textContent = JSON.stringify({
    heading: page.querySelector('h1').textContent,
    rows: all('tbody tr').map((row) => [...row.cells].map((cell) => cell.textContent)),
    text: page.body.innerText,
    charts: all('img').map((image) => image.naturalWidth > 0),
    scripts: all('script, [onerror]').length,
    addresses: all('[src], [href]').map((each) => (each.src || each.href).slice(0, 5)),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  })"></iframe>"""


@pytest.mark.skipif(not BROWSER, reason="chromium is not on PATH")
def test_the_page_in_a_browser(tmp_path):
    job = Job(tmp_path / (MARKUP + "\udcff"))
    job.host = MARKUP
    policy = type(MARKUP, (), {"interval": lambda self, conditions: 10})()
    job.start(every=policy).train(33).kill()
    job.start(down=100, every=policy).train(57).crash(type(MARKUP, (Exception,), {})())
    assert keepstep("report", job.directory, "--html", tmp_path / "page.html").code == 0
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    command = [
        *(BROWSER, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--dump-dom", (tmp_path / "inspector.html").as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert seen["heading"] == MARKUP + "\\udcff" and f"the policy {MARKUP} says so" in seen["text"]
    assert seen["rows"][0][2] == MARKUP
    assert [row[-1] for row in seen["rows"]] == ["killed", f"error: {MARKUP}"]
    assert seen["charts"] == [True] * 3 and set(seen["addresses"]) == {"data:"}
    assert not seen["scripts"] and not seen["overflows"] and str(tmp_path) not in seen["text"]
