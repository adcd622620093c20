"""FSDP2 and tensor parallelism under ``ModelParallelStrategy``."""

import signal

import pytest

from keepstep import Best, Last, Milestones, checkpoints
from keepstep.lightning import export
from tests.support.exactness import bits
from tests.support.sharded_scripts import Net, fit
from tests.support.trainers import assert_exact_in_shards, launch_ranks, warnings_of

CASES = {
    "fsdp2": dict(accumulate=2, val_check_interval=1),
    "fsdp2 with averages": dict(averages=True),
    "tensor parallelism": dict(tensor_ranks=2, max_steps=8),
    "both": dict(tensor_ranks=2, ranks=4, max_steps=4),
}


def test_fsdp2_resumes_exactly_and_one_process_exports_it(tmp_path):
    ends, options = [("step", 0, 1), ("step", 1, 1)], dict(accumulate=2, averages=True)
    expected, _ = assert_exact_in_shards(fit, tmp_path / "run", ends, **options)
    export(tmp_path / "run", tmp_path / "out.ckpt")
    assert bits(Net.load_from_checkpoint(tmp_path / "out.ckpt")) == expected["weights"]


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_job_that_loses_a_rank_at_every_point_ends_as_one_without_keepstep(tmp_path, case):
    assert_exact_in_shards(fit, tmp_path, **CASES[case])


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, dict(ranks=3)),
        ({}, dict(ranks=1)),
        (dict(strategy="ddp"), {}),
        ({}, dict(tensor_ranks=2)),
    ],
)
def test_weights_and_moments_are_exact_on_other_ranks(tmp_path, first, then):
    def job(ranks=2, max_epochs=1, **options):
        options |= dict(max_epochs=max_epochs, averages=True)
        return launch_ranks(fit, options, tmp_path, ranks=ranks)

    before, after = job(**first)[0].result, job(**then)
    for part in ("weights", "moments", "average"):
        assert [rank.result[part] for rank in after] == [before[part]] * len(after)
    assert "the device mesh was" in "".join(warnings_of(after))
    assert job(max_epochs=2, **then)[0].result["weights"] != before["weights"]


@pytest.mark.long
def test_best_milestones_a_signal_and_a_later_validation_are_served(tmp_path):
    settings = dict(every=None, keep=[Last(1), Best("val"), Milestones(steps=4)])
    ranks = launch_ranks(fit, {}, tmp_path, ("step", 0, 1), signal.SIGTERM, **settings)
    assert [rank.code for rank in ranks] == [143, 143]
    assert checkpoints(tmp_path)[-1].reason == "preemption"
    result = launch_ranks(fit, {}, tmp_path, **settings)[0].result
    losses = {step: value for kind, step, (value, *_) in result["logs"] if kind == "val"}
    assert {c.step for c in checkpoints(tmp_path)} == {4, 6, min(losses, key=losses.get)}
    for rank in launch_ranks(fit, dict(validates_from=tmp_path), tmp_path):
        assert rank.result["weights"] == result["weights"]
