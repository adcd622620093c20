"""All ranks save and stop at the same step, and what is equal on all is written once."""

import itertools
import os
import signal
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from keepstep import Best, Every, Last, Overhead, checkpoints
from keepstep.system.clock import Clock
from keepstep.torch import load, save
from tests.support import jobs, processes
from tests.support.internals.constants import tuned
from tests.support.internals.engine import all_runs_on
from tests.support.internals.pytorch import collectives
from tests.support.jobs import launch, results, told
from tests.support.runs import steps_in


def count(rank, steps=10**9, at_step=lambda rank, run: None, **settings):
    total = torch.zeros(1)
    with rank.open(dict(total=total), **{"keep": Last(99), "every": None, **settings}) as run:
        for _ in run.steps(steps):
            distributed.all_reduce(one := torch.ones(1))
            total += one
            at_step(rank, run)
    return run.step


def ask(rank, run):
    if run.step == 2 or (run.step == 6 and rank.number == 1):
        run.save({"score": run.step + rank.number / 2} if run.step == 2 else None)


def test_a_request_is_served_at_once_from_all_ranks_and_a_step_later_from_one(tmp_path):
    results(launch(count, 3, tmp_path, dict(steps=12, at_step=ask)))
    from_all, from_one, _ = checkpoints(tmp_path)
    assert (from_all.step, from_all.reason, from_all.metrics) == (3, "request", {"score": 2})
    assert from_one.step in (7, 8) and load(from_one.path)["total"] == 3 * from_one.step


def score_on_the_first(rank):
    weight = torch.zeros(1)
    with rank.open(dict(weight=weight), every=None, keep=[Best("loss"), Last(1)]) as run:
        for epoch in run.epochs(3):
            for _ in run.batches(range(2)):
                weight += 1
            if not rank.number:
                run.save({"loss": abs(epoch - 1)})


def test_a_score_from_one_rank_belongs_to_the_epoch_that_it_measured(tmp_path):
    job = launch(score_on_the_first, 2, tmp_path)
    assert results(job) == [None, None] and told(job, "warning") == []
    found = [(each.step, each.metrics) for each in checkpoints(tmp_path)]
    assert found == [(4, {"loss": 0}), (6, {"loss": 1})]


def test_a_count_of_steps_is_kept_to_exactly(tmp_path):
    results(launch(count, 3, tmp_path, dict(steps=100, every=Every(steps=23))))
    assert steps_in(tmp_path) == [23, 46, 69, 92, 100]


def with_clocks_apart(rank, policy):
    ticks = itertools.count()
    rate = [1e-3, 10.0, 1e-6][rank.number]
    with all_runs_on(Clock(lambda: rate * next(ticks))):
        return count(rank, at_step=stop_after_three_saves, every=policy)


def stop_after_three_saves(rank, run):
    if not rank.number and run.stats.get("saves", 0) >= 3:
        os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.parametrize("policy", [Every("0.2s"), Overhead(20)], ids=repr)
def test_ranks_agree_whatever_their_clocks_say(tmp_path, policy):
    job = launch(with_clocks_apart, 3, tmp_path, dict(policy=policy))
    assert [child.code for child in job] == [128 + signal.SIGUSR1] * 3, told(job, "error")
    found = checkpoints(tmp_path)
    assert len(found) >= 4 and min(b.step - a.step for a, b in itertools.pairwise(found[:-1])) > 1
    assert all(load(each.path)["total"] == 3 * each.step for each in found)


def signal_the_last(rank, run):
    processes.tell("step", run.step)
    if rank.number == rank.size - 1 and run.step == 20:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    job = launch(count, 3, tmp_path, dict(at_step=signal_the_last))
    assert [child.code for child in job] == [143] * 3
    (last,) = {child.told("step")[-1] for child in job}
    assert last in (20, 21)
    assert [(c.step, c.reason) for c in checkpoints(tmp_path)] == [(last + 1, "preemption")]
    assert len(told(job, "notice")) == 1


def count_collectives(rank):
    with tuned(seconds_between_polls=None), collectives() as calls:
        counts = []
        count(rank, 300, lambda rank, run: counts.append(len(calls)))
    return counts[-1] - counts[2]


def test_a_step_that_does_not_save_has_no_collective(tmp_path):
    assert results(launch(count_collectives, 2, tmp_path)) == [0, 0]


def default_group_for_devices_only():
    """As with NCCL, any collective of CPU tensors on it is an error."""
    return "cuda:gloo"


def beside_that_group(rank):
    with pytest.raises(RuntimeError, match=r"(?i)no backend"):
        distributed.all_reduce(torch.ones(1))
    with rank.open(dict(total=(total := torch.zeros(1)))) as run:
        for _ in run.steps(3):
            total += 1
    return run.resumed_from


def test_the_default_group_is_never_used(tmp_path):
    options = dict(backend=default_group_for_devices_only)
    assert results(launch(beside_that_group, 2, tmp_path, options)) == [None, None]
    assert results(launch(beside_that_group, 2, tmp_path, options)) == [3, 3]


def replicate(rank):
    def make():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)), nn.BatchNorm1d(512))

    torch.manual_seed(0)
    model, average = DistributedDataParallel(make()), make()
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank.number)
    with rank.open(dict(model=model, optimizer=optimizer, average=average), every=None) as run:
        for _ in run.steps(1):
            model(torch.randn(4, 512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            average[-1](torch.randn(4, 512))
        return sum(p.nbytes for p in model.parameters())


def test_replicated_state_is_written_once_and_by_all(tmp_path):
    size, *_ = results(launch(replicate, 3, tmp_path))
    (checkpoint,) = checkpoints(tmp_path)
    assert 4 * size < checkpoint.size < 4.02 * size
    written, keys = Counter(), Counter()
    for file in checkpoint.path.glob("*.safetensors"):
        written[file.stem.rpartition("rank-")[2]] += file.stat().st_size
        keys.update((file.name.partition(".")[0], key) for key in load_file(file))
    assert len(written) == 3 and max(written.values()) < 1.1 * min(written.values())
    assert keys["model", "module.0.weight"] == keys["average", "0.weight"] == 1
    assert keys["model", "module.12.running_mean"] == keys["average", "12.running_mean"] == 3


def save_alone(rank):
    model, _, _ = jobs.build("fsdp", rank)
    with pytest.raises(TypeError, match=r"last\.weight.*DTensor.*full_tensor"):
        save(rank.directory, dict(model=model))


def test_a_lone_save_does_not_take_a_shard_for_the_whole(tmp_path):
    assert results(launch(save_alone, 2, tmp_path)) == [None, None]
