"""A rank that dies, hangs or fails leaves no checkpoint of its step, and no other rank waiting."""

import errno
import math
import os
import signal
import threading
from contextlib import suppress

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, init_device_mesh

from keepstep import CorruptCheckpointError, KeepstepError, Last, MismatchError, checkpoints
from keepstep.history import records
from keepstep.storage.local import LocalStorage
from keepstep.torch import load
from tests.support import processes
from tests.support.commands import keepstep
from tests.support.internals.constants import tuned
from tests.support.internals.storage import folder_calls
from tests.support.jobs import launch, results, told
from tests.support.runs import contents, flip, steps_in


def count(rank, steps, at_step=lambda rank, run: None, rows=6, meets_until=math.inf, **settings):
    """Every element of the state, on every rank, is the number of steps taken."""
    mesh = init_device_mesh("cpu", (rank.size,))
    table = distribute_tensor(torch.zeros(rows, 2), mesh, [Shard(0)])
    own = torch.zeros(rank.number + 1)
    with rank.open(dict(table=table, own=own), **settings) as run:
        assert {*table.to_local().flatten().tolist(), *own.tolist()} == {run.step}
        assert list(run.vars) == [f"after {run.step}"] * bool(run.step)
        for step in run.steps(steps):
            if step < meets_until:
                distributed.barrier()
            table += 1
            own += 1
            run.vars = {f"after {step + 1}": True}
            at_step(rank, run)
    return run.resumed_from


def fail_in(rank, who, method, name, how, steps=5, **settings):
    """``how`` happens to rank ``who`` where it would write such a file for step 3."""
    fired = []

    def faulty(real, storage, file, *arguments, **options):
        if rank.number == who and "step-000000003" in file and name in file:
            fired.append(file)
            how(len(fired) - 1)
        return real(storage, file, *arguments, **options)

    with folder_calls(**{method: faulty}):
        # A rank in the script's own barrier would wait for a frozen one, whatever keepstep does.
        return count(rank, steps, meets_until=3 if how is freeze else math.inf, **settings)


def die(times):
    processes.die()


def hang(times):
    threading.Event().wait()


def freeze(times):
    os.kill(os.getpid(), signal.SIGSTOP)


def be_full(times):
    raise OSError(errno.ENOSPC, "No space left on device")


def be_full_once(times):
    if not times:
        be_full(times)


@pytest.mark.parametrize(
    ("who", "method", "name", "how"),
    [
        (1, "create", "tensors", die),
        (2, "create", "rank-2.json", die),
        (0, "publish", "pending", die),
        (0, "publish", "manifest", die),
        (1, "create", "tensors", hang),
        (2, "create", "tensors.0", freeze),
    ],
)
def test_a_rank_lost_in_a_save_leaves_the_checkpoint_before(tmp_path, who, method, name, how):
    others = [number for number in range(3) if number != who]
    options = dict(who=who, method=method, name=name, how=how)
    timeout = "30m" if how is die else "4s"
    job = launch(fail_in, 3, tmp_path, options, end_on=others, rank_timeout=timeout)
    assert [job[number].code for number in others] == [1, 1]
    assert how is die or any("not answered for 4 s" in error for error in told(job, "error"))
    assert steps_in(tmp_path) == [1, 2], told(job, "warning") + told(job, "error")
    again = launch(count, 3, tmp_path, dict(steps=4))
    assert results(again) == [2, 2, 2] and told(again, "warning") == []
    assert sorted(os.listdir(tmp_path)) == ["launches", "step-000000003", "step-000000004"]
    storage = LocalStorage(tmp_path)
    assert records.launch_numbers(storage) == [1, 2]
    assert records.read_record(storage, 2).past.failure_count == 1


def save_once_and_stop_when_it_is_there(rank, run):
    if run.step == 2:
        run.save()
    with tuned(first_save_retry=0), suppress(OSError):
        if (
            rank.number and run.step != 2
        ):  # So that the ranks take note of the failure at different steps.
            run.wait()
    if run.stats["saves"]:
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("options", "code"),
    [(dict(steps=3), 0), (dict(steps=10**9, at_step=save_once_and_stop_when_it_is_there), 143)],
)
def test_a_write_that_fails_on_one_rank_is_repeated_by_all(tmp_path, options, code):
    options = dict(options, who=1, method="create", name="tensors", how=be_full_once)
    job = launch(fail_in, 2, tmp_path, options, keep=Last(9), every=None)
    assert [child.code for child in job] == [code] * 2, told(job, "error")
    (warning,) = told(job, "warning")
    assert "step 3: on rank 1" in warning and "No space left" in warning
    assert steps_in(tmp_path)[0] == 3


def score_on_the_first(rank, run):
    if run.step == 2:
        run.save(None if rank.number else {"loss": 0.5})


def test_a_failed_save_that_one_rank_scored_is_rescued_by_all(tmp_path):
    options = dict(who=1, method="create", name="tensors", how=be_full_once)
    job = launch(fail_in, 2, tmp_path, dict(options, at_step=score_on_the_first), keep=Last(9))
    assert results(job) == [None, None]
    assert [c.metrics for c in checkpoints(tmp_path)] == [{}, {}, {"loss": 0.5}, {}, {}]


def test_all_ranks_give_up_together_and_leave_nothing_of_that_step(tmp_path):
    options = dict(who=1, method="create", name="tensors", how=be_full, steps=10**9)
    job = launch(fail_in, 2, tmp_path, options, max_failed_saves=1)
    assert [child.code for child in job] == [1, 1]
    assert all("No space left" in child.told("error")[0].splitlines()[-1] for child in job)
    assert sorted(os.listdir(tmp_path)) == ["launches", "step-000000001", "step-000000002"]


def complaint(path):
    output = keepstep("verify", path, "--json")
    assert output.code == 1
    return output.out


@pytest.mark.parametrize("file", ["tensors.0.rank-1.*", "rank-2.json", "_run.0.rank-1.*"])
def test_damage_on_one_rank_has_all_fall_back(tmp_path, file):
    results(launch(count, 3, tmp_path, dict(steps=3)))
    (damaged,) = checkpoints(tmp_path)[-1].path.glob(file)
    flip(damaged, 8 * damaged.stat().st_size - 9)
    assert damaged.name in complaint(tmp_path)
    job = launch(count, 3, tmp_path, dict(steps=4))
    assert results(job) == [2, 2, 2]
    (warning,) = told(job, "warning")
    assert damaged.name in warning and "set-aside" in warning


def test_every_byte_of_every_ranks_files_is_checked(tmp_path):
    results(launch(count, 2, tmp_path, dict(steps=1), every=None))
    (checkpoint,) = checkpoints(tmp_path)
    for file in checkpoint.path.iterdir():
        for bit in (70, 4 * file.stat().st_size, 8 * file.stat().st_size - 1):
            flip(file, bit)
            assert file.name in complaint(checkpoint.path)
            flip(file, bit)
    assert keepstep("verify", tmp_path).code == 0
    (checkpoint.path / "manifest.json").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"manifest\.json is missing"):
        load(tmp_path)


def refused(rank, kind, match, apart=False, **options):
    if apart:
        rank.directory /= str(rank.number)
    with pytest.raises(kind, match=match):
        count(rank, **{"steps": 3, **options})
    distributed.barrier()  # The default group is still in step.


def store_a_function(rank, run):
    run.vars["f"] = print if rank.number else 0


def store_partial_sums(rank, run):
    mesh = init_device_mesh("cpu", (rank.size,))
    run.vars["loss"] = DTensor.from_local(torch.ones(1), mesh, [Partial()])


def leave_early(rank, run):
    if rank.number and run.step == 2:
        raise KeepstepError("rank 1 has left")


@pytest.mark.parametrize(
    "options",
    [
        dict(kind=MismatchError, match=r"\[6, 2\]", rows=7),
        dict(kind=KeepstepError, match='resume="never"', resume="never"),
        dict(kind=FileNotFoundError, match="no checkpoint at that step", resume=17),
        dict(kind=TypeError, match=r"run.vars\['f'\]", at_step=store_a_function),
        dict(kind=TypeError, match="DTensor", at_step=store_partial_sums),
        dict(kind=KeepstepError, match="rank 1 has left", at_step=leave_early),
        dict(kind=KeepstepError, match="All ranks need the same", apart=True),
    ],
    ids=lambda options: options["match"],
)
def test_an_error_on_any_rank_is_raised_on_all(tmp_path, options):
    results(launch(count, 2, tmp_path, dict(steps=2)))
    before = {name: data for name, data in contents(tmp_path).items() if "step-" in name}
    assert results(launch(refused, 2, tmp_path, options)) == [None, None]
    assert {name: data for name, data in contents(tmp_path).items() if "step-" in name} == before


def uneven(rank):
    with pytest.raises(KeepstepError, match="out of step"), rank.open({}, every=None) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(3 + rank.number)):
                pass


def test_ranks_that_take_different_numbers_of_steps_are_told(tmp_path):
    assert results(launch(uneven, 2, tmp_path)) == [None, None]
    assert checkpoints(tmp_path) == []


def total_up(rank, steps):
    with rank.open({}) as run:
        run.vars.setdefault("total", torch.zeros(1))
        for _ in run.steps(steps):
            run.vars["total"] += 1
    return run.resumed_from, run.vars["total"].item()


def test_a_job_rolls_back_and_forth(tmp_path):
    results(launch(count, 2, tmp_path, dict(steps=3)))
    assert results(launch(count, 2, tmp_path, dict(steps=2), resume=2)) == [2, 2]
    assert results(launch(count, 2, tmp_path, dict(steps=4), resume=3)) == [3, 3]


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_checkpoint_that_was_set_aside_is_read_from_where_it_is_put_back(tmp_path, size):
    results(launch(total_up, size, tmp_path, dict(steps=3)))
    results(launch(total_up, size, tmp_path, dict(steps=2), resume=2))
    job = launch(total_up, size, tmp_path, dict(steps=4), resume=3)
    assert results(job) == [(3, 4)] * size
    assert told(job, "notice")[-1].endswith(f"from {tmp_path}/step-000000003")
