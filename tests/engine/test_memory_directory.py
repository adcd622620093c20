"""A run directory in memory, whose snapshots are taken straight into the checkpoint's files."""

import os
import shutil
import signal
import threading
import time

import pytest
import torch
from safetensors import safe_open

from keepstep import Best, Every, KeepstepError, Last, Milestones, checkpoints
from keepstep.errors import StorageError
from keepstep.torch import Run, load
from tests.support import processes
from tests.support.commands import keepstep
from tests.support.internals.engine import (
    during_each_copy,
    memory_with_room_for,
    spares_that_cannot_grow,
    without_leases,
)
from tests.support.internals.storage import before_each_upload, folder_calls
from tests.support.runs import Crash, advance, count_in, count_to, counter, steps_in

SIZE = 1 << 19
STATE = 2 * 4 * SIZE


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def large_files(directory):
    """The size of each, by its inode."""
    found = {}
    for folder, _, names in os.walk(directory):
        for name in names:
            try:
                status = os.stat(os.path.join(folder, name))
            except FileNotFoundError:
                continue
            found[status.st_ino] = status.st_size
    return {inode: size for inode, size in found.items() if size > SIZE}


def test_saves_write_no_tensor_and_reuse_a_bounded_set_of_files(memory, mirror):
    state, seen, written = counter(SIZE), set(), []

    def create(real, storage, name, data, size=None):
        written.append(len(data) if storage.root == str(memory) else 0)
        return real(storage, name, data, size)

    with (
        folder_calls(create=create),
        Run(memory, state, mirror=mirror, every=Every(steps=1)) as run,
    ):
        for _ in run.steps(30):
            advance(state)
            run.wait()
            seen |= large_files(memory).keys()
            assert sum(large_files(memory).values()) < 3.01 * STATE
    assert 4 <= len(seen) <= 6 and 0 < max(written) < SIZE


def test_milestones_wait_for_a_slow_mirror_and_do_not_pile_up(memory, mirror):
    state, keep = counter(SIZE), [Last(1), Milestones(steps=1)]
    with (
        before_each_upload(lambda folder: time.sleep(0.03)),
        Run(memory, state, mirror=mirror, every=None, keep=keep) as run,
    ):
        for _ in run.steps(10):
            advance(state)
            assert sum(large_files(memory).values()) < 3.01 * STATE
    assert steps_in(mirror) == list(range(1, 11))
    assert [load(each.path)["a"][0] for each in checkpoints(mirror)] == list(range(1, 11))


def test_a_finished_run_frees_the_memory_and_is_read_from_its_mirror(memory, mirror, warned):
    count_to(memory, 5, SIZE, mirror=mirror)
    assert not large_files(memory) and not list(memory.glob("step-*"))
    assert load(memory)["a"][0] == 5 and steps_in(memory) == steps_in(mirror)
    assert keepstep("verify", memory).code == 0
    assert count_to(memory, 5, SIZE, mirror=mirror).resumed_from == 5
    assert count_to(memory, 7, SIZE, mirror=mirror).resumed_from == 5
    assert not large_files(memory) and warned() == []
    with pytest.raises(KeepstepError, match=f"Give mirror='{mirror}'"):
        count_to(memory, 9, SIZE)


def test_memory_is_not_freed_while_the_mirror_lacks_the_checkpoint(memory, mirror):
    def fail(folder):
        raise OSError("the mirror is down")

    with before_each_upload(fail), pytest.raises(StorageError, match="not all are in the mirror"):
        count_to(memory, 2, SIZE, mirror=mirror)
    assert count_to(memory, 2, SIZE, mirror=mirror).resumed_from == 2
    assert steps_in(mirror) == [2] and not large_files(memory)


def test_the_best_and_the_last_healthy_checkpoint_outlive_the_memory(memory, mirror):
    state = counter(SIZE)
    keep = [Last(1), Best("loss")]
    with (
        pytest.raises(Crash),
        Run(memory, state, mirror=mirror, every=Every(steps=1), keep=keep) as run,
    ):
        for step in run.steps(9):
            if step == 8:
                raise Crash
            advance(state)
            if step == 6:
                state["b"][0].data.fill_(float("nan"))
            if step in (1, 2, 3):
                run.save(metrics={"loss": abs(step - 2)})
    shutil.rmtree(memory)
    assert steps_in(mirror) == [3, 6, 8]
    assert count_to(memory, 6, SIZE, mirror=mirror, keep=keep, resume=6).resumed_from == 6


def killed_in_a_copy(memory, mirror, at):
    state = counter(SIZE)

    def kill():
        if count_in(state) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    with during_each_copy(kill), Run(memory, state, mirror=mirror, every=Every(steps=1)) as run:
        for _ in run.steps(99):
            advance(state)


def test_a_kill_during_the_copy_leaves_the_checkpoint_before(memory, mirror, warned):
    for at in (4, 8, 9, 12):
        assert processes.call(killed_in_a_copy, memory, mirror, at).code == -signal.SIGKILL
        assert steps_in(memory)[-1] == at - 1 and keepstep("verify", memory).code == 0
        assert sum(large_files(memory).values()) < 3.01 * STATE
    assert count_to(memory, 14, SIZE, mirror=mirror).resumed_from == 11
    assert not large_files(memory) and warned() == []


@pytest.mark.parametrize("kernel", ["leases", "none"])
@pytest.mark.parametrize("reader", ["open", "mapped", "linked"])
def test_a_reader_keeps_the_bytes_of_a_checkpoint_that_is_pruned(memory, reader, kernel, request):
    if kernel == "none":
        (sandbox := without_leases()).__enter__()
        request.addfinalizer(lambda: sandbox.__exit__(None, None, None))
    state, link = counter(SIZE), memory.parent / "kept.safetensors"
    with Run(memory, state, every=Every(steps=1), keep=Last(1)) as run:
        for step in run.steps(9):
            run.wait()
            if step == 3:
                path = checkpoints(memory)[-1].path / "b.safetensors"
                before = path.read_bytes()
                file = open(path, "rb") if reader == "open" else None  # noqa: SIM115
                mapped = safe_open(path, "pt") if reader == "mapped" else None
                if reader == "linked":
                    os.link(path, link)
            advance(state)
    if mapped is not None:
        assert torch.equal(mapped.get_tensor("0"), torch.full([SIZE], 3.0))
    else:
        with file or open(link, "rb") as kept:
            assert kept.read() == before
    assert load(memory)["a"][0] == 9


def test_a_checkpoint_is_not_overwritten_after_its_spares_were_deleted(memory):
    state = counter(SIZE)
    with Run(memory, state, every=Every(steps=1), keep=Last(9)) as run:
        for step in run.steps(6):
            run.wait()
            if step == 3:
                shutil.rmtree(memory / ".keepstep.spares")
            advance(state)
    assert [load(each.path)["a"][0] for each in checkpoints(memory)] == [1, 2, 3, 4, 5, 6]


def test_a_state_that_changes_its_size_is_saved(memory):
    state = {"grown": {"values": torch.zeros(SIZE)}}
    with Run(memory, state, every=Every(steps=1), keep=Last(1)) as run:
        for step, more in zip(
            run.steps(8), [1, 1, 5000, -9000, 3, -SIZE // 2, SIZE, 0], strict=False
        ):
            run.wait()
            if step:
                assert torch.equal(load(memory)["grown"]["values"], state["grown"]["values"])
            state["grown"]["values"] = torch.rand(len(state["grown"]["values"]) + more)


@pytest.mark.parametrize(("room", "steps"), [(2.5, 0), (4, 1)])
def test_too_little_memory_is_an_error_before_any_work_can_be_lost(memory, mirror, room, steps):
    model = torch.nn.ParameterList([torch.zeros(2 * SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with (
        memory_with_room_for(int(room * STATE)),
        pytest.raises(StorageError, match=r"in memory, and needs .* for 3 copies.*--shm-size"),
        Run(memory, dict(model=model, optimizer=optimizer), mirror=mirror) as run,
    ):
        for _ in run.steps(5):
            model[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.step == steps


def test_a_save_without_a_spare_is_written_from_the_live_tensors(memory):
    with spares_that_cannot_grow():
        count_to(memory, 3, SIZE)
    assert [load(each.path)["a"][0] for each in checkpoints(memory)] == [2, 3]


def test_memory_without_a_mirror_on_a_disk_is_warned_of(memory, warned):
    count_to(memory, 3, SIZE)
    assert steps_in(memory) == [2, 3] and len(large_files(memory)) == 4
    count_to(memory, 3, SIZE, mirror=memory.parent / "mirror")
    first, second = warned()
    assert "is in memory" in first and "mirror=" in first and "its mirror are in memory" in second


def test_on_save_is_given_the_copy_that_is_durable(memory, mirror):
    got, main = [], threading.current_thread()

    def note(checkpoint):
        assert threading.current_thread() is not main
        got.append((checkpoint.path.parent, checkpoint.step, load(checkpoint.path)["a"][0].item()))

    count_to(memory, 6, SIZE, mirror=mirror, on_save=note, keep=[Last(1), Milestones(steps=4)])
    assert (mirror, 4, 4) in got
    assert got[-1] == (mirror, 6, 6) and {each[0] for each in got} == {mirror}
