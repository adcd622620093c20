"""FSDP2 and tensor parallelism under the Trainer."""

import json
import signal

import pytest
import transformers

from keepstep import Best, Every, Last, Milestones, checkpoints
from keepstep.torch import load
from keepstep.transformers import export
from tests.support.exactness import bits
from tests.support.runs import flip, steps_in
from tests.support.sharded_scripts import make_llama, tell_of, train
from tests.support.trainers import assert_exact_in_shards, launch_ranks, warnings_of

CASES = {
    "fsdp2": dict(gradient_accumulation_steps=2),
    "fsdp2 with an average": dict(averages=True, eval_on_start=True),
    "the plugin": dict(how="plugin"),
    "the plugin with LoRA": dict(how="plugin", lora=True),
    "tensor parallelism": dict(how="tensor"),
}
FINISHED = dict(max_steps=3, lr_scheduler_type="constant")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("base"))


def test_fsdp2_resumes_exactly_and_one_process_loads_and_exports_it(tmp_path, base):
    run, out = tmp_path / "run", tmp_path / "out"
    ends = [("step", 3), ("step", 6)]
    expected, _ = assert_exact_in_shards(train, run, ends, base=base, averages=True)
    assert bits(load(run)["model"]) == expected["weights"]
    export(run, out, max_shard_size=2000)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    model, found = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert bits(model) == expected["weights"] and not any(found.values())
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_job_that_loses_a_rank_at_every_point_ends_as_one_without_keepstep(tmp_path, base, case):
    assert_exact_in_shards(train, tmp_path, base=base, max_steps=7, **CASES[case])


@pytest.mark.long
@pytest.mark.parametrize("how", ["fsdp2", "plugin"])
def test_the_gradients_of_an_epoch_that_is_stopped_are_kept(tmp_path, base, how):
    options = dict(base=base, how=how, hooks=["cuts"], gradient_accumulation_steps=2)
    assert_exact_in_shards(train, tmp_path, [("step", 2)], every=Every(epochs=1), **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((2, "fsdp2"), (3, "fsdp2")),
        ((2, "fsdp2"), (1, "")),
        ((2, "ddp"), (2, "plugin")),
        ((2, "tensor"), (2, "ddp")),
    ],
)
def test_weights_and_moments_are_exact_on_other_ranks(tmp_path, base, first, then):
    def job(ranks, how, steps=3):
        options = FINISHED | dict(base=base, how=how, averages=True, max_steps=steps)
        return launch_ranks(train, options, tmp_path, ranks=ranks)

    before, after = job(*first)[0].result, job(*then)
    for part in ("weights", "moments", "average"):
        assert [rank.result[part] for rank in after] == [before[part]] * then[0]
    assert "the device mesh was" in "".join(warnings_of(after))
    assert job(*then, steps=4)[0].result["weights"] != before["weights"]


def test_best_milestones_on_save_and_a_signal_to_one_rank_are_served(tmp_path, base):
    settings = dict(every=None, keep=[Last(1), Best("eval_loss"), Milestones(steps=3)])
    options = dict(base=base, max_steps=7, eval_strategy="epoch", per_device_eval_batch_size=1)
    ranks = launch_ranks(train, options, tmp_path, ("step", 2), signal.SIGTERM, **settings)
    assert [rank.code for rank in ranks] == [143, 143]
    assert [c.reason for c in checkpoints(tmp_path)][-1] == "preemption"
    ranks = launch_ranks(train, options, tmp_path, on_save=tell_of, **settings)
    assert {6, 7} <= set(ranks[0].told("saved")) and ranks[1].told("saved") == []
    logs = ranks[0].result["logs"]
    losses = {step: loss for step, _, loss in logs if loss is not None}
    found = {c.step: c.metrics.get("eval_loss") for c in checkpoints(tmp_path)}
    best = min(losses, key=losses.get)
    assert found.keys() == {3, 6, 7, best} and found[7] == losses[7] and found[best] == losses[best]


@pytest.mark.long
def test_damage_to_one_ranks_file_takes_all_ranks_to_the_checkpoint_before(tmp_path, base):
    options = dict(base=base, **FINISHED)
    expected = [rank.result for rank in launch_ranks(train, options, tmp_path)]
    file = tmp_path / "step-000000003" / "optimizer.rank-1.safetensors"
    flip(file, 8 * (file.stat().st_size - 1))
    ranks = launch_ranks(train, options, tmp_path)
    assert [rank.result for rank in ranks] == expected and steps_in(tmp_path) == [2, 3]
    assert "is damaged" in warnings_of(ranks)[0]


@pytest.mark.long
def test_fsdp1_is_refused_on_entry(tmp_path, base):
    for rank in launch_ranks(train, dict(base=base, how="fsdp1"), tmp_path / "run"):
        assert "does not support FSDP1 under the Trainer" in rank.told("error")[0]
    assert not (tmp_path / "run").exists()
