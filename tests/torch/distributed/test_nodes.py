"""Jobs with a directory for each node, which share only the mirror."""

import gc
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch

from keepstep import Every, KeepstepError, Last, Milestones, checkpoints
from keepstep.history import records
from keepstep.storage.local import LocalStorage
from keepstep.torch import Run, load
from tests.support import processes
from tests.support.clusters import STEPS, Cluster
from tests.support.commands import keepstep
from tests.support.internals.storage import folder_calls
from tests.support.jobs import launch, results, told, train
from tests.support.node_jobs import SIZE, stir
from tests.support.runs import contents, flip, steps_in

long = pytest.mark.long


@pytest.fixture
def disks(tmp_path):
    return Cluster(tmp_path / "nodes", tmp_path / "mirror")


@pytest.fixture
def memories(memory, tmp_path):
    return Cluster(memory, tmp_path / "mirror")


@pytest.fixture(params=["disks", "memories"])
def cluster(request):
    return request.getfixturevalue(request.param)


def test_ranks_that_have_changed_nodes_resume_from_each_others_memory(memories):
    memories.kill_at("aab", 5)
    assert memories.files("a", 5) & memories.files("b", 5) == {"manifest.json"}
    assert "tensors.0.rank-2.safetensors" in memories.files("b", 5)
    assert memories.finish("baa") == 5 and told(memories.ranks, "warning") == []
    assert [each for each in memories.root.rglob("*") if each.stat().st_size > SIZE] == []


@long
@pytest.mark.parametrize("nodes", ["aabb", "bbaa", "abab", "cabc"])
def test_a_restart_takes_the_step_that_is_whole_across_the_nodes(cluster, nodes):
    cluster.get_ahead("aabb")
    assert cluster.finish(nodes) == 5 and told(cluster.ranks, "warning") == []
    assert keepstep("report", cluster.mirror, "--json").code == 0


@long
@pytest.mark.parametrize("lost", ["a", "b", "ab"])
def test_a_lost_node_falls_back_to_the_mirror(cluster, lost):
    cluster.get_ahead("aab")
    for node in lost:
        shutil.rmtree(cluster.root / node)
    assert cluster.finish("aab") == 2
    assert list(cluster.root.glob("*/set-aside")) == []


@long
def test_a_job_that_has_moved_to_one_node_falls_back_and_has_a_plain_directory_again(disks):
    disks.get_ahead("ab")
    assert disks.finish("bb") == 2
    assert checkpoints(disks.root / "b")[-1].path == disks.root / "b" / f"step-{STEPS:09d}"
    assert keepstep("verify", disks.root / "b").code == 0


@long
def test_a_shared_directory_can_become_one_of_the_nodes(disks):
    disks.get_ahead("aa")
    assert disks.finish("ba") == 5


@long
def test_a_stale_node_adds_nothing_to_a_later_checkpoint_of_the_same_step(cluster):
    cluster.get_ahead("ab")
    cluster.kill_at("ac", 5)
    assert cluster.files("b", 5) == cluster.files("c", 5)
    assert cluster.finish("ab") == 2
    assert not any("damaged" in line for line in told(cluster.ranks, "warning"))


@long
def test_stale_nodes_yield_to_a_mirror_that_is_further_on(cluster):
    cluster.get_ahead("ab")
    results(cluster.launch("cd", steps=7))
    assert cluster.finish("ab") == 7


@long
@pytest.mark.parametrize(("place", "step"), [("disks", 4), ("memories", 2)])
def test_damage_on_one_node_has_all_fall_back(request, place, step):
    cluster = request.getfixturevalue(place)
    results(cluster.launch("ab", steps=2))
    cluster.kill_at("ab", 5, settings=dict(keep=Last(2)))
    flip(cluster.root / "b/step-000000005/tensors.0.rank-1.safetensors", 8 * SIZE)
    assert cluster.finish("ba") == step
    assert any(
        "tensors.0.rank-1.safetensors is damaged" in x for x in told(cluster.ranks, "warning")
    )


@long
def test_a_kill_between_the_nodes_manifests_leaves_the_step_before(disks):
    disks.kill_at("ab", 5, settings=dict(keep=Last(2)))
    (disks.root / "b/step-000000005/manifest.json").rename(
        disks.root / "b/step-000000005/pending.json"
    )
    assert disks.finish("ab") == 4


def noting_transfers(rank, **options):
    def receive(real, storage, name, pieces, size):
        processes.tell("received", (Path(storage.root).name, name.partition("/")[2]))
        return real(storage, name, pieces, size)

    with folder_calls(receive=receive):
        return stir(rank, **options)


@long
def test_each_node_uploads_and_fetches_only_its_own_files(disks):
    def moved(ranks, to):
        return [{name for at, name in each.told("received") if at in to} for each in ranks]

    first = disks.launch("ab", noting_transfers, steps=1)
    own = [disks.files(node, 1) - {"manifest.json"} for node in "ab"]
    assert all(own) and moved(first, ["mirror"]) == own
    assert moved(disks.launch("cd", noting_transfers, steps=1), ["c", "d"]) == own


def calling_back(rank, **options):
    def on_save(checkpoint):
        whole = load(checkpoint.path)["own"].numel() == SIZE
        processes.tell("called", (checkpoint.step, checkpoint.path.parent, whole))

    rank.settings |= dict(on_save=on_save, keep=[Last(1), Milestones(steps=3)])
    return stir(rank, **options)


@long
def test_on_save_is_given_the_mirrors_copy(cluster):
    first, second = cluster.launch("ab", calling_back, steps=STEPS)
    assert {(step, cluster.mirror, True) for step in (3, 6, 8)} <= set(first.told("called"))
    assert {each[1:] for each in first.told("called")} == {(cluster.mirror, True)}
    assert second.told("called") == [] and steps_in(cluster.mirror) == [3, 6, 8]


@long
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp-tp"])
def test_a_model_survives_a_preemption_a_kill_and_a_lost_node(cluster, kind):
    options = dict(script=train, kind=kind)
    whole = results(launch(train, 4, options=dict(kind=kind)))
    assert [rank.code for rank in cluster.launch("aabb", stop_at=1, **options)] == [143] * 4
    assert checkpoints(cluster.mirror)[-1].reason == "preemption"
    shutil.rmtree(cluster.root / "a")
    cluster.launch("aabb", kill=(2, ("step", 4)), uploads=False, **options)
    last = cluster.launch("baab", **options)
    assert results(last) == whole and "resumed at step 4" in last[0].told("notice")[0]


@long
def test_the_mirror_may_be_an_object_store(memories, store):
    memories.mirror = f"{store.url}/run"
    results(memories.launch("ab", steps=2, env=store.env))
    memories.kill_at("ab", 5, env=store.env)
    assert memories.finish("cb", env=store.env) == 2


@long
@pytest.mark.parametrize("by", ["command", "resume"])
def test_a_rollback_holds_on_a_node_that_has_missed_it(disks, by):
    keep = dict(keep=[Last(1), Milestones(steps=2)])
    results(disks.launch("ab", steps=6, settings=keep))
    if by == "command":
        assert keepstep("rollback", disks.root / "b", 2).code == 0
    else:
        results(disks.launch("ac", steps=2, settings=keep | dict(resume=2)))
    assert disks.finish("ab", settings=keep) == 2
    assert (disks.root / "b/set-aside/step-000000006-undone/manifest.json").exists()


@long
def test_a_nodes_directory_is_read_through_its_mirror(disks):
    disks.finish("ab")
    expected = load(disks.mirror)["own"]
    for place in (disks.root / "b", disks.root / "a" / f"step-{STEPS:09d}"):
        assert torch.equal(load(place)["own"], expected)
        assert keepstep("verify", place).code == 0
    cure = re.escape(f"Give mirror='{disks.mirror}'")
    with pytest.raises(KeepstepError, match=cure), Run(disks.root / "a", {}):
        pass


def failing(rank, on):
    with rank.open({"own": torch.full((SIZE,), float(rank.number))}, every=Every(steps=1)) as run:
        for _ in run.steps(STEPS):
            if run.step == 3 and rank.number in on:
                run.wait()
                raise ZeroDivisionError
            torch.distributed.barrier()


@long
@pytest.mark.parametrize("on", [(0, 1), (0,), (1,)])
def test_an_error_ends_the_job_and_loses_nothing(memories, on):
    ranks = memories.launch("ab", failing, on=on)
    assert [rank.code for rank in ranks] == [1, 1]
    assert all("ZeroDivisionError" in ranks[number].told("error")[0] for number in on)
    if 0 in on:  # The other node has stayed for the last upload.
        assert steps_in(memories.mirror)[-1] == 3
    assert "resumed at step 3" in memories.launch("ab", failing, on=())[0].told("notice")[0]


def losing_its_directory(rank, on):
    def point(run, _, step):
        if (rank.number, step) == (on, 4):
            shutil.rmtree(shutil.move(rank.directory, rank.directory.with_suffix(".gone")))

    rank.point = point
    rank.settings |= dict(max_failed_saves=1, keep=[Last(1), Milestones(steps=1)])
    return stir(rank, STEPS)


@long
@pytest.mark.parametrize("on", [0, 1])
def test_a_directory_that_vanishes_under_a_job_is_an_error_and_harms_no_other(cluster, on):
    results(cluster.launch("ab", steps=2))
    ranks = cluster.launch("ab", losing_its_directory, on=on)
    assert [rank.code for rank in ranks] == [1, 1]
    assert "The folder was moved or deleted" in ranks[0].told("error")[0]
    mirrored = steps_in(cluster.mirror)[-1]
    assert cluster.finish("ab") == mirrored >= 2


@long
def test_a_node_that_another_job_uses_is_refused_and_left_alone(disks):
    disks.get_ahead("ab")
    lock = LocalStorage(disks.root / "b").lock()
    try:
        assert "is in use by process" in refusal(disks, "cb")
    finally:
        lock.release()
    assert disks.finish("ab") == 5


def large(rank, steps):
    own = torch.zeros(12 << 20)
    with rank.open({"own": own}) as run:
        assert own.unique().tolist() == [run.step * (rank.number + 1)]
        for _ in run.steps(steps):
            run.wait()
            sizes = {x.stat().st_ino: x.stat().st_size for x in rank.directory.glob(".*spares/*")}
            processes.tell("copies", sum(sizes.values()) / own.nbytes)
            rank.point(run, "step", run.step)
            own += rank.number + 1
    return run.resumed_from


@long
def test_a_node_needs_memory_only_for_its_own_share_of_a_large_state(memories):
    first = memories.launch("ab", large, (1, ("step", 6)), steps=9)
    assert 1 < max(told(first, "copies")) < 3.01
    assert results(memories.launch("ba", large, steps=7)) == [6, 6]
    assert results(memories.launch("cd", large, steps=8)) == [7, 7]


def launching_again(rank):
    counts = []
    for steps in range(1, 5):
        stir(rank, steps)
        torch.distributed.barrier()
        for thread in threading.enumerate():
            if thread.name == "keepstep-node":
                thread.join(30)
        gc.collect()
        counts.append((threading.active_count(), len(os.listdir("/dev/fd"))))
    return counts


@long
def test_launches_leave_no_thread_or_connection_behind(disks):
    for counts in results(disks.launch("abbc", launching_again)):
        assert counts[-1] == counts[1]


@long
def test_the_history_counts_failures_and_lost_nodes_across_all_nodes(disks):
    disks.get_ahead("ab")
    disks.kill_at("ba", 6)
    disks.finish("ca")
    disks.finish("ac")
    past = records.read_record(LocalStorage(disks.mirror), 5).past
    assert (past.failure_count, past.loss_count, past.exited_at) == (2, 1, STEPS)


def refusal(cluster, nodes, script=stir, **options):
    """Return the error of a job that must fail on all ranks, and leave its checkpoints alone."""

    def saved():
        return {name: x for name, x in contents(cluster.root).items() if "/step-" in name}

    before, ranks = saved(), cluster.launch(nodes, script, **options)
    assert [rank.code for rank in ranks] == [1] * len(nodes) and saved() == before
    return ranks[0].told("error")[0]


@long
def test_without_a_mirror_separate_directories_are_refused(disks):
    assert "Or give such a place as mirror=" in refusal(disks, "ab", settings=dict(mirror=None))


def with_own_mirror(rank):
    rank.settings["mirror"] = rank.directory.with_suffix(".mirror")
    return stir(rank, 1)


@long
def test_a_mirror_that_the_nodes_do_not_share_is_refused(disks):
    assert "All nodes need the same mirror" in refusal(disks, "ab", with_own_mirror)


@long
def test_a_node_with_another_run_is_refused(disks, tmp_path):
    disks.get_ahead("ab")
    results(Cluster(disks.root, tmp_path / "other").launch("cd", steps=1))
    assert "belongs to another run" in refusal(disks, "ac")


@long
def test_a_missing_mirror_stops_only_a_job_that_has_lost_a_node(disks, tmp_path):
    disks.get_ahead("ab")
    os.rename(disks.mirror, tmp_path / "away")
    assert "nothing was started" in refusal(disks, "ac")
    disks.kill_at("ab", 6)
    os.rename(tmp_path / "away", disks.mirror)
    assert disks.finish("ab") == 6
