"""Two tiers. Most tests run with both kinds of mirror: a second folder, and an object store."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

from keepstep import (
    Best,
    CorruptCheckpointError,
    Every,
    KeepstepError,
    Last,
    Milestones,
    MismatchError,
    Preempted,
    checkpoints,
)
from keepstep.storage import open_storage
from keepstep.storage.object_store import store as objects
from keepstep.storage.reads import read_whole
from keepstep.torch import Run
from tests.support import processes
from tests.support.commands import keepstep
from tests.support.internals.constants import tuned
from tests.support.internals.engine import stops_taking
from tests.support.internals.storage import after_each_mirror_prune, before_each_upload
from tests.support.runs import Crash, VirtualTime, advance, contents, count_to, counter, steps_in


@pytest.fixture(params=["folder", "store"])
def mirror(request, tmp_path):
    is_folder = request.param == "folder"
    return str(tmp_path / "mirror") if is_folder else request.getfixturevalue("store").url


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def damage(checkpoint, file="b.safetensors"):
    storage = open_storage(checkpoint.path)
    data = read_whole(storage, file, storage.size(file))
    storage.publish(file, data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def mirror_each(disk, mirror, *steps, **options):
    for step in steps:
        count_to(disk, step, mirror=mirror, **{"every": None, "keep": Last(9), **options})


def test_a_new_machine_goes_on_from_the_mirror_with_its_history(disk, mirror, warned):
    mirror_each(disk, mirror, 1, 2, 3, keep=Last(2))
    assert steps_in(mirror) == [2, 3] and keepstep("verify", mirror).code == 0
    before = contents(disk / "step-000000003")
    shutil.rmtree(disk)
    run = count_to(disk, 4, mirror=mirror, resume="must", every=None)
    assert run.resumed_from == 3 and contents(disk / "step-000000003") == before
    assert (run.stats["mirror_step"], run.stats["mirror_lag"]) == (4, 0)
    for place in (disk, mirror):
        (report,) = keepstep("report", place, "--json").json["runs"]
        assert [launch["ended"] for launch in report["launches"]] == ["finished"] * 4
    assert warned() == []


def test_a_store_can_be_mirrored_to_another(store):
    size = objects.PART // 4 + 1000
    count_to(f"{store.url}/first", 1, size, mirror=f"{store.url}/second", every=None)
    assert count_to(f"{store.url}/third", 1, size, mirror=f"{store.url}/second").resumed_from == 1


def test_a_stale_disk_gives_way_and_a_new_mirror_is_filled(tmp_path, disk, mirror):
    count_to(disk, 2, keep=[Last(1), Milestones(steps=1)])
    count_to(disk, 2, mirror=mirror, keep=[Last(1), Milestones(steps=1)])
    assert steps_in(mirror) == [1, 2]
    mirror_each(tmp_path / "other", mirror, 5)
    assert count_to(disk, 5, mirror=mirror).resumed_from == 5


@pytest.mark.parametrize("file", ["b.safetensors", "manifest.json"])
def test_damage_on_the_disk_falls_back_to_the_mirrors_copy(disk, mirror, warned, file):
    mirror_each(disk, mirror, 1, 2)
    damage(checkpoints(disk)[-1], file)
    assert count_to(disk, 2, mirror=mirror).resumed_from == 2
    (warning,) = warned()
    assert file in warning and "set-aside" in warning
    assert keepstep("verify", disk).code == 0 and steps_in(mirror) == [1, 2]


@pytest.mark.parametrize("file", ["b.safetensors", "manifest.json"])
def test_damage_in_the_mirror_falls_back_and_is_set_aside(tmp_path, disk, mirror, warned, file):
    mirror_each(disk, mirror, 1, 2)
    damage(checkpoints(mirror)[-1], file)
    assert count_to(tmp_path / "new", 1, mirror=mirror).resumed_from == 1
    assert any(f"{mirror}/step-000000002/{file}" in warning for warning in warned())
    assert steps_in(mirror) == steps_in(tmp_path / "new") == [1]


def test_damage_in_both_tiers_is_never_a_fresh_start(tmp_path, disk, mirror):
    mirror_each(disk, mirror, 1)
    damage(checkpoints(disk)[0])
    damage(checkpoints(mirror)[0])
    for directory in (disk, tmp_path / "new", tmp_path / "new"):
        with pytest.raises(CorruptCheckpointError, match="mirror has no usable one"):
            count_to(directory, 2, mirror=mirror)
    assert steps_in(disk) == steps_in(mirror) == [1]


def test_a_checkpoint_damaged_before_its_upload_evicts_nothing(disk, mirror, warned):
    mirror_each(disk, mirror, 1, keep=Last(1))
    with (
        before_each_upload(lambda folder: damage(checkpoints(disk)[-1])),
        pytest.raises(KeepstepError, match=r"not all are in the mirror.*b\.safetensors"),
    ):
        mirror_each(disk, mirror, 2, keep=Last(1))
    assert steps_in(mirror) == [1] and keepstep("verify", mirror).code == 0
    assert "not sent to the mirror" in warned()[0]


def test_a_rollback_holds_on_every_machine_and_can_be_taken_back(tmp_path, disk, mirror):
    mirror_each(disk, mirror, 1, 2, 3)
    assert count_to(tmp_path / "second", 1, mirror=mirror, resume=1).resumed_from == 1
    assert steps_in(mirror) == [1]
    assert count_to(disk, 1, mirror=mirror).resumed_from == 1
    assert count_to(tmp_path / "third", 3, mirror=mirror, resume=3).resumed_from == 3
    assert count_to(tmp_path / "fourth", 3, mirror=mirror).resumed_from == 3


def test_a_rollback_made_without_the_mirror_reaches_it_later(disk, mirror):
    mirror_each(disk, mirror, 1, 2, 3)
    count_to(disk, 1, resume=1)
    assert count_to(disk, 2, mirror=mirror, every=None).resumed_from == 1
    assert steps_in(mirror) == [1, 2]


def test_a_diverged_checkpoint_does_not_come_back(tmp_path, disk, mirror):
    state = counter()
    state["b"][0].grad = torch.zeros(4)
    with Run(disk, state, mirror=mirror, every=Every(steps=1), keep=Last(1)) as run:
        for step in run.steps(2):
            advance(state)
            state["b"][0].data /= 1 - step
    assert steps_in(mirror) == [1, 2]
    assert count_to(tmp_path / "new", 1, mirror=mirror).resumed_from == 1
    assert steps_in(mirror) == [1]


def test_resume_is_judged_by_both_tiers(tmp_path, disk, mirror):
    with pytest.raises(FileNotFoundError, match="must"):
        count_to(disk, 1, mirror=mirror, resume="must")
    mirror_each(tmp_path / "other", mirror, 2)
    with pytest.raises(KeepstepError, match=f"{mirror} holds checkpoints"):
        count_to(disk, 1, mirror=mirror, resume="never")
    with pytest.raises(FileNotFoundError, match=f"from step 7.*{mirror} has: 2"):
        count_to(disk, 1, mirror=mirror, resume=7)
    with pytest.raises(ValueError, match="another place"):
        count_to(mirror, 1, mirror=mirror + "/")
    assert not disk.exists()


def test_the_mirror_of_another_run_leaves_nothing_on_the_disk(tmp_path, disk, mirror):
    mirror_each(tmp_path / "other", mirror, 2)
    with pytest.raises(MismatchError):
        count_to(disk, 1, size=5, mirror=mirror)
    assert list(contents(disk)) == ["rollbacks.json"]


def test_a_stuck_store_stalls_nothing_and_uploads_skip_to_what_is_kept(disk, store, wire, warned):
    reached, go_on = wire.hold("PUT .*step-000000001/b")
    state, time = counter(), VirtualTime()
    keep = [Last(1), Best("loss"), Milestones(steps=5)]
    with time.run(disk, state, mirror=store.url, every=Every(steps=1), keep=keep) as run:
        for step in run.steps(8):
            run.wait()
            assert step == 0 or reached.wait(60)
            advance(state)
            time.now += 10
            run.save(metrics={"loss": abs(run.step - 2)})
        run.wait()
        while_stuck = steps_in(disk), run.stats["mirror_lag"]
        go_on.set()
    assert while_stuck == ([1, 3, 5, 7, 8], 70)  # 7 stays until the code after the loop has run.
    assert steps_in(disk) == steps_in(store.url) == [3, 5, 8]
    assert not any("step-000000007" in line for line in wire.requests)
    (warning,) = warned()
    assert "lags by 30" in warning


def test_an_outage_in_mid_upload_is_made_good_and_cleaned_up(disk, store, wire, caplog, warned):
    state, failed = counter(objects.PART // 4 + 1000), threading.Event()
    caplog.handler.addFilter(
        lambda record: ("tried again" in record.getMessage() and failed.set()) or 1
    )
    wire.fail_at("partNumber=2")
    with Run(disk, state, mirror=store.url, every=Every(steps=1)) as run:
        for step in run.steps(3):
            advance(state)
            if step == 1:
                assert failed.wait(60)
        run.wait()
        assert store.unfinished_uploads() and not any("manifest" in n for n in store.names())
        wire.down = False
    caplog.handler.filters.clear()
    assert steps_in(store.url) == [3] and keepstep("verify", store.url).code == 0
    assert store.unfinished_uploads() == []
    assert not any("step-000000001" in name for name in store.names())


def test_an_empty_disk_never_starts_without_its_mirror(disk, store, wire):
    wire.down = True
    with pytest.raises(OSError, match=r"no answer from 127\.0\.0\.1.*nothing was started"):
        count_to(disk, 1, mirror=store.url)
    assert not disk.exists()


def test_a_disk_with_a_checkpoint_trains_through_an_outage(disk, store, wire, warned):
    mirror_each(disk, store.url, 1)
    wire.down = True
    with pytest.raises(OSError, match="not all are in the mirror"):
        mirror_each(disk, store.url, 2)
    assert steps_in(disk) == [1, 2] and "Continuing with what" in warned()[0]
    wire.down = False
    mirror_each(disk, store.url, 2)
    assert steps_in(store.url) == [1, 2]
    assert len(keepstep("report", store.url, "--json").json["runs"][0]["launches"]) == 3


def test_a_launch_that_could_not_see_a_better_mirror_leaves_it_alone(
    tmp_path, disk, store, wire, warned
):
    mirror_each(disk, store.url, 1, keep=Last(1))
    mirror_each(tmp_path / "other", store.url, 9, keep=Last(1))
    _, go_on = wire.hold("GET")
    with (
        tuned(mirror_patience=0.0),
        Run(disk, state := counter(), mirror=store.url, keep=Last(1)) as run,
    ):
        go_on.set()
        for _ in run.steps(2):
            advance(state)
    assert run.resumed_from == 1 and steps_in(store.url) == [9]
    assert "does not answer" in warned()[0] and any("has step 9" in each for each in warned())


def test_a_second_job_takes_the_mirror_and_the_first_says_so(tmp_path, disk, store):
    mirror_each(disk, store.url, 1)
    with (
        pytest.raises(KeepstepError, match="taken over"),
        Run(disk, counter(), mirror=store.url, every=None) as run,
    ):
        mirror_each(tmp_path / "other", store.url, 2)
        list(run.steps(5))
    assert steps_in(store.url) == [1, 2] and steps_in(disk) == [1, 5]


def test_a_crash_of_the_script_waits_for_the_upload(disk, mirror):
    with pytest.raises(Crash), Run(disk, counter(), mirror=mirror, every=Every(steps=1)) as run:
        for step in run.steps(5):
            if step == 2:
                raise Crash
    assert steps_in(mirror)[-1] == 2


def _until_signalled(env, disk, url, **constants):
    os.environ.update(env)
    with tuned(**constants), Run(disk, state := counter(), mirror=url, every=None) as run:
        for step in run.steps(9):
            advance(state)
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)


def test_a_preemption_waits_for_the_upload(disk, store):
    child = processes.call(_until_signalled, store.env, disk, store.url)
    assert child.code == 143 and steps_in(store.url) == [3] and child.told("warning") == []
    assert b'"ended":"preempted"' in store.read("launches/000001.json")


def test_a_preemption_does_not_wait_for_ever(disk, store, wire):
    wire.hold("safetensors")
    child = processes.call(
        _until_signalled, wire.env, disk, store.url, upload_wait_when_stopping=0.2
    )
    assert child.code == 143 and steps_in(disk) == [3] and steps_in(store.url) == []
    assert "no time left" in child.told("warning")[0]


def test_the_deadline_leaves_time_for_the_upload(tmp_path):
    def stops_at(name, **options):
        with (
            pytest.raises(Preempted) as caught,
            time.run(tmp_path / name, counter(), every=None, deadline=1000, **options) as run,
        ):
            for step in run.steps(2000):
                time.now += 1
                if step == 0:
                    run.save()
                if step == 1 and options:
                    assert uploaded.wait(60)
        return caught.value.step

    def slowly(folder):
        time.now += 100

    time, uploaded = VirtualTime(), threading.Event()
    with (
        before_each_upload(slowly),
        after_each_mirror_prune(lambda steps: steps and uploaded.set()),
        stops_taking(5),
    ):
        assert stops_at("alone") > 990
        began = time.now
        step = stops_at("mirrored", mirror=tmp_path / "mirror")
    assert steps_in(tmp_path / "mirror")[-1] == step > 600 and time.now - began < 1000


def test_two_jobs_cannot_share_a_folder_as_their_mirror(tmp_path, disk):
    mirror = Path(tmp_path, "mirror")
    with Run(disk, {}, mirror=mirror), pytest.raises(KeepstepError, match="mirror is in use"):
        count_to(tmp_path / "other", 1, mirror=mirror)
