"""What a user of ``attach`` sees, in this process."""

from itertools import pairwise
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.utils import DistributedType

import keepstep.torch
from keepstep import Best, KeepstepError, Last, MismatchError, Optimal, Overhead, checkpoints
from keepstep.transformers import attach, export
from tests.support import transformers_scripts as scripts
from tests.support.commands import keepstep as command
from tests.support.exactness import bits, seed_all
from tests.support.internals.adapters import needing_of_transformers, trainers_on
from tests.support.runs import VirtualTime, contents, flip, steps_in
from tests.support.trainers import InProcess

pytestmark = pytest.mark.filterwarnings("ignore")


def train(directory=None, settings=None, **options):
    seed_all()
    return bits(scripts.train(InProcess(directory, settings=settings or {}), **options))


@pytest.mark.parametrize("stop_at", [3, 5])
def test_a_training_that_a_callback_stopped_goes_on_exactly(tmp_path, stop_at):
    train(tmp_path, {"every": None}, stop_at=stop_at)
    assert steps_in(tmp_path) == [stop_at]
    assert train(tmp_path) == train()


def test_a_frozen_and_streamed_training_goes_on_exactly(tmp_path):
    def model():
        seed_all()
        (made := scripts.make_model()).get_input_embeddings().requires_grad_(False)
        return made

    settings = dict(frozen=True, staging_limit=0)
    train(tmp_path, settings, model=model(), stop_at=3)
    assert (checkpoints(tmp_path)[-1].path / "model.frozen.safetensors").exists()
    assert train(tmp_path, settings, model=model()) == train(model=model())


def test_a_higher_limit_goes_on_from_the_very_batch_and_says_what_changed(tmp_path, warned):
    options = dict(lr_scheduler_type="constant", eval_strategy="no")
    train(tmp_path, max_steps=3, **options)
    assert train(tmp_path, max_steps=8, **options) == train(max_steps=8, **options)
    assert "`max_steps` was 3 and is now 8" in warned()[0]


@pytest.mark.parametrize(
    ("policy", "interval"), [(Overhead(10), 18), (Optimal(failure_rate=0.01, exact=False), 20)]
)
def test_the_interval_follows_the_policy(tmp_path, policy, interval):
    time = VirtualTime()

    class Timed(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            time.now += 1

        def state_dict(self):
            time.now += 2

        load_state_dict = state_dict

    job = InProcess(tmp_path, settings=dict(every=policy, keep=Last(99)))
    with trainers_on(time.clock):
        trainer = scripts.make_trainer(job, max_steps=90, eval_strategy="no")
        trainer.add_callback(Timed())
        trainer.train()
    assert [b - a for a, b in pairwise(steps_in(tmp_path)[1:-1])] == [interval] * 3


def test_best_is_fed_from_the_logs(tmp_path, warned):
    result = train(tmp_path, dict(every=None, keep=[Best("eval_loss", "max"), Best("accuracy")]))
    worst = max((log["eval_loss"], log["step"]) for log in result["logs"] if "eval_loss" in log)
    best, last = checkpoints(tmp_path)
    assert (best.metrics["eval_loss"], best.step) == worst and last.step == 10
    (warning,) = warned()
    assert "Best('accuracy'), but so far the run has logged" in warning and "eval_loss" in warning


def test_best_is_fed_from_an_epoch_that_max_steps_cuts_short(tmp_path, warned):
    keep = [Best("eval_loss"), Best("loss")]
    options = dict(max_steps=3, eval_strategy="epoch", eval_on_start=True)
    result = train(tmp_path, dict(every=None, keep=keep), **options)
    (last,) = checkpoints(tmp_path)
    assert last.metrics["eval_loss"] == result["logs"][-2]["eval_loss"]
    assert last.metrics["loss"] == result["logs"][-3]["loss"] and warned() == []


def test_a_batch_size_that_was_found_is_kept(tmp_path, warned):
    class Tight(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            if len(inputs["labels"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            sizes.append(len(inputs["labels"]))
            return super().training_step(model, inputs, *args)

    options, sizes = dict(kind=Tight, auto_find_batch_size=True, per_device_train_batch_size=4), []
    train(tmp_path, stop_at=3, **options)
    train(tmp_path, **options)
    assert sizes == [3, 3, 3, 1] * 2 and warned() == []


def test_it_gets_along_with_the_trainers_own_checkpoints_and_best_model(tmp_path):
    def with_own(folder, *args, **options):
        own = dict(save_strategy="steps", save_steps=4, save_total_limit=1)
        best = dict(load_best_model_at_end=True, greater_is_better=True)
        return train(*args, output_dir=tmp_path / folder, **own, **best, **options)

    with_own("both", tmp_path / "both", stop_at=6)
    assert with_own("both", tmp_path / "both") == with_own("whole")
    assert (tmp_path / "both" / "checkpoint-4").is_dir()


def test_an_explicit_checkpoint_wins_and_later_ones_are_set_aside(tmp_path):
    run, own = tmp_path / "run", dict(output_dir=tmp_path)
    train(stop_at=3, save_strategy="steps", save_steps=3, **own)
    train(run, **own)
    own["resume_from_checkpoint"] = str(tmp_path / "checkpoint-3")
    assert train(run, stop_at=4, **own) == train(stop_at=4, **own)
    assert steps_in(run) == [4]
    assert len(list((run / "set-aside").iterdir())) == 2
    assert train(run)["weights"] == train(**own)["weights"]


def test_resume_from_checkpoint_may_be_keepsteps_own(tmp_path):
    options = dict(output_dir=tmp_path / "empty", resume_from_checkpoint=True)
    train(tmp_path / "a", dict(keep=Last(99)), stop_at=4, **options)
    assert train(tmp_path / "a", dict(keep=Last(99)), **options) == train()
    assert train(tmp_path / "a", resume_from_checkpoint=tmp_path / "a/step-000000002") == train()


def test_damage_falls_back_loudly(tmp_path, warned):
    train(tmp_path, stop_at=4)
    flip(tmp_path / "step-000000004" / "model.safetensors", 8 * 3000)
    assert command("verify", tmp_path).code == 1
    assert train(tmp_path) == train()
    assert "model.safetensors is damaged" in warned()[0]
    assert [each["step"] for each in command("ls", tmp_path, "--json").json] == [9, 10]
    (report,) = command("report", tmp_path, "--json").json["runs"]
    assert [(x["first_step"], x["last_step"]) for x in report["launches"]] == [(0, 4), (3, 10)]


def test_a_model_that_does_not_fit_is_explained_and_left_unchanged(tmp_path):
    train(tmp_path, stop_at=2)
    trainer = scripts.make_trainer(InProcess(tmp_path), model={"width": 4})
    before = bits(trainer.model)
    with pytest.raises(MismatchError, match="2x wider"):
        trainer.train()
    assert bits(trainer.model) == before
    assert train(tmp_path) == train()


def test_ignore_data_skip_starts_the_epoch_over_and_says_so(tmp_path, warned):
    train(tmp_path, stop_at=2)
    assert train(tmp_path, ignore_data_skip=True)["output"][0] == 10
    assert "ignore_data_skip" in warned()[0]


SMALL = dict(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
MODELS = {
    "gpt2": scripts.make_model,
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(intermediate_size=8, **SMALL)
    ),
    "experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(intermediate_size=8, num_key_value_heads=2, **SMALL)
    ).to(torch.bfloat16),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_export_opens_with_from_pretrained(tmp_path, kind):
    trainer = scripts.make_trainer(InProcess(tmp_path / "run"), model=MODELS[kind](), max_steps=2)
    trainer.train()
    export(tmp_path / "run", tmp_path / "out")
    model, found = type(trainer.model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert bits(model) == bits(trainer.model)
    assert not any(found.values())
    assert {name.rpartition(".")[2] for name in contents(tmp_path)} == {"json", "safetensors"}


@pytest.mark.parametrize("adapters", ["lora", "prompt", "native"])
def test_with_adapters_the_base_is_not_stored_and_the_export_opens(tmp_path, adapters):
    options = dict(model={"adapters": adapters})
    train(tmp_path / "run", stop_at=3, **options)
    stored = keepstep.torch.load(tmp_path / "run")["model"]
    assert stored and not any("mlp" in key or "wte" in key for key in stored)
    seed_all()
    trainer = scripts.make_trainer(InProcess(tmp_path / "run"), **options)
    trainer.train()
    assert bits(trainer.model) == train(**options)["weights"]
    export(tmp_path / "run", tmp_path / "out")
    seed_all()
    opened = peft.PeftModel.from_pretrained(scripts.make_model(), tmp_path / "out")
    tokens = torch.arange(6)[None]
    assert torch.equal(opened(tokens).logits, trainer.model.eval()(tokens).logits)


def test_resized_embeddings_are_saved_and_exported_with_the_adapters(tmp_path):
    def resized():
        base = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(40, mean_resizing=False)
        return base

    scripts.make_model().save_pretrained(tmp_path / "base")
    embeddings = []
    for steps in (1, 2):
        torch.manual_seed(steps)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2)
        model = peft.get_peft_model(resized(), lora)
        embeddings.append(bits(model.get_input_embeddings()))
        scripts.make_trainer(InProcess(tmp_path / "run"), model=model, max_steps=steps).train()
    export(tmp_path / "run", tmp_path / "out")
    opened = peft.PeftModel.from_pretrained(resized(), tmp_path / "out")
    assert bits(opened) == bits(model) and bits(opened.get_input_embeddings()) == embeddings[0]


def test_another_base_under_the_adapters_is_warned_of(tmp_path, warned):
    train(tmp_path, stop_at=3, model={"adapters": "lora"})
    train(tmp_path, model=scripts.make_model(adapters="lora"))
    assert warned() == [
        "keepstep: this resume is not exact: the frozen base model is not the one the adapters "
        "were trained on"
    ]


def test_attaching_again_replaces_the_directory(tmp_path):
    trainer = scripts.make_trainer(InProcess(tmp_path / "a"), max_steps=2)
    attach(trainer, tmp_path / "b")
    trainer.train()
    assert not (tmp_path / "a").exists() and steps_in(tmp_path / "b") == [2]


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    trainer = scripts.make_trainer(InProcess())
    for kind, name in [(DistributedType.XLA, "XLA"), (DistributedType.MEGATRON_LM, "MEGATRON_LM")]:
        # These cannot be set up without their hardware.
        in_use = mock.patch.object(type(trainer.accelerator), "distributed_type", kind)
        with in_use, pytest.raises(KeepstepError, match=f"does not support {name}"):
            attach(trainer, tmp_path)
    with pytest.raises(KeepstepError, match="OwnLoop, which has its own training loop"):
        train(tmp_path, kind=scripts.OwnLoop)
    with pytest.raises(TypeError, match="trainer must be a Transformers Trainer"):
        attach(trainer.model, tmp_path)


def test_a_private_name_that_has_moved_is_refused_at_set_up(tmp_path):
    with (
        needing_of_transformers("_moved"),
        pytest.raises(KeepstepError, match=r"has no _moved\. Install version"),
    ):
        scripts.make_trainer(InProcess(tmp_path))


def test_a_training_resumes_from_a_store_and_from_a_mirror_and_is_exported(tmp_path, store):
    first, second = f"{store.url}/first", f"{store.url}/second"
    train(first, {"every": None, "mirror": second}, stop_at=3)
    whole = train()["weights"]
    assert train(first, {"every": None, "resume": "must"})["weights"] == whole
    settings = {"every": None, "mirror": second, "resume": "must"}
    assert train(tmp_path / "new", settings)["weights"] == whole
    export(second, tmp_path / "out")
    assert bits(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")) == whole
