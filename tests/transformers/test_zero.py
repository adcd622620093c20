"""DeepSpeed's ZeRO under the Trainer."""

import signal

import peft
import pytest
import transformers

from keepstep import Best, Every, Last, Milestones, checkpoints
from keepstep.torch import load
from keepstep.transformers import export
from tests.support import engines
from tests.support.exactness import bits
from tests.support.runs import steps_in
from tests.support.sharded_scripts import make_llama
from tests.support.sweeps import long
from tests.support.trainers import assert_exact_in_shards, launch_ranks, warnings_of
from tests.support.zero_scripts import OWN_OPTIMIZER, train

PARTS = ("weights", "masters", "moments")
CASES = {
    "stage 1": dict(stage=1),
    "stage 2, accumulating": dict(stage=2, gradient_accumulation_steps=2),
    "stage 3, partitioned as it loads": dict(stage=3, loads_in_parts=True, extra=OWN_OPTIMIZER),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("base"))


def as_reported(value):
    """A rank's result goes through ``bits`` once more on its way here."""
    return bits(bits(value))


@pytest.mark.parametrize("stage", [long(1), long(2), 3])
def test_a_killed_job_resumes_exactly_and_one_process_loads_and_exports_it(tmp_path, base, stage):
    run, out = tmp_path / "run", tmp_path / "out"
    options = dict(base=base, stage=stage, max_steps=3)
    expected, _ = assert_exact_in_shards(train, run, [("step", 2)], **options)
    assert bits(engines.stored(load(run))) == {part: expected[part] for part in PARTS}
    export(run, out, max_shard_size=1000)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    model, found = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert as_reported(model) == expected["weights"] and not any(found.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_job_that_loses_a_rank_at_every_point_ends_as_one_without_keepstep(tmp_path, base, case):
    assert_exact_in_shards(train, tmp_path, base=base, max_steps=6, **CASES[case])


@pytest.mark.long
@pytest.mark.parametrize("stage", [2, 3])
def test_adapters_resume_exactly_under_deepspeeds_scheduler_and_are_exported(tmp_path, base, stage):
    options = dict(base=base, stage=stage, lora=True, max_steps=4, warmup_steps=4)
    options["extra"] = {"scheduler": engines.WARM_UP}
    expected, _ = assert_exact_in_shards(train, tmp_path / "run", [("step", 3)], **options)
    assert all("lora_" in key for key in load(tmp_path / "run")["model"])
    export(tmp_path / "run", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    opened = peft.PeftModel.from_pretrained(model, tmp_path / "out").bfloat16()
    assert as_reported(opened) == expected["weights"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "ranks", "then"), [(1, 3, 1), (2, 3, 3), (3, 3, 3), (3, 1, 2), (3, 2, 2)]
)
def test_weights_masters_and_moments_are_exact_on_other_ranks(tmp_path, base, first, ranks, then):
    def job(ranks, stage, steps=3):
        options = dict(base=base, stage=stage, max_steps=steps, lr_scheduler_type="constant")
        return launch_ranks(train, options, tmp_path, ranks=ranks)

    before, after = job(2, first)[0].result, job(ranks, then)
    for part in (*PARTS, "anchor"):
        assert [rank.result[part] for rank in after] == [before[part]] * ranks
    change = f"was ZeRO stage {first} [2] and is now ZeRO stage {then} [{ranks}]"
    assert change in "".join(warnings_of(after))
    assert job(ranks, then, steps=4)[0].result["masters"] != before["masters"]


@pytest.mark.long
def test_best_milestones_and_a_signal_to_one_rank_are_served(tmp_path, base):
    settings = dict(every=None, keep=[Last(1), Best("eval_loss"), Milestones(steps=3)])
    options = dict(base=base, stage=3, max_steps=7)
    ranks = launch_ranks(train, options, tmp_path, ("step", 2), signal.SIGTERM, **settings)
    assert [rank.code for rank in ranks] == [143, 143]
    assert checkpoints(tmp_path)[-1].reason == "preemption"
    logs = launch_ranks(train, options, tmp_path, **settings)[0].result["logs"]
    losses = {step: loss for step, _, loss in logs if loss is not None}
    assert {c.step for c in checkpoints(tmp_path)} == {3, 6, 7, min(losses, key=losses.get)}


@pytest.mark.long
def test_init_from_the_trainers_own_folder_resumes_as_the_trainer_does(tmp_path, base):
    own = tmp_path / "own"
    options = dict(base=base, stage=3, max_steps=4, output_dir=str(own), warmup_steps=4)
    options["extra"] = {"scheduler": engines.WARM_UP}
    launch_ranks(train, dict(options, save_strategy="steps", save_steps=2, stop_at=2))
    expected = launch_ranks(train, dict(options, resume_from_checkpoint=True))
    ranks = launch_ranks(train, options, tmp_path / "run", init_from=own, keep=Last(9))
    assert [rank.result for rank in ranks] == [rank.result for rank in expected]
    assert steps_in(tmp_path / "run") == [3, 4]


@pytest.mark.long
def test_init_from_an_export_starts_from_its_weights(tmp_path, base):
    options, run = dict(stage=3, max_steps=2), tmp_path / "run"
    launch_ranks(train, dict(options, base=base), tmp_path / "old")
    export(tmp_path / "old", out := tmp_path / "out")
    expected = launch_ranks(train, dict(options, base=str(out)))[0].result
    assert launch_ranks(train, dict(options, base=base), run, init_from=out)[0].result == expected


@pytest.mark.long
def test_an_engine_that_cannot_be_resumed_is_refused_before_its_first_step(tmp_path, base):
    extra = {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}}
    for rank in launch_ranks(train, dict(base=base, stage=3, extra=extra), tmp_path):
        assert "model is trained by a DeepSpeed engine with hierarchical" in rank.told("error")[0]
        assert rank.told("point") == []


@pytest.mark.long
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_gradients_of_an_epoch_that_is_stopped_are_kept(tmp_path, base, stage):
    options = dict(base=base, stage=stage, hooks=["cuts"], gradient_accumulation_steps=2)
    assert_exact_in_shards(train, tmp_path, [("step", 2)], every=Every(epochs=1), **options)
