"""What ``attach`` returns, ``init_from``, ``config``, and what an export holds."""

import peft
import pytest
import torch
import transformers

from keepstep import Every, KeepstepError, Last, Milestones
from keepstep.torch import Run
from keepstep.transformers import attach, export
from tests.support import transformers_scripts as scripts
from tests.support.exactness import bits, seed_all
from tests.support.runs import steps_in
from tests.support.trainers import InProcess

pytestmark = pytest.mark.filterwarnings("ignore")


def train(directory=None, settings=None, **options):
    seed_all()
    return bits(scripts.train(InProcess(directory, settings=settings or {}), **options))


def test_the_stats_are_there_during_and_after_training(tmp_path):
    class Reads(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            during.append(attached.stats.get("saves"))

    trainer, during = scripts.make_trainer(InProcess(), max_steps=4), []
    trainer.add_callback(Reads())
    attached = attach(trainer, tmp_path, every=Every(steps=2))
    assert attached.stats == {}
    trainer.train()
    assert during[0] == 0 and attached.stats["saves"] == 2 and attached.stats["step_time"] > 0


def test_a_config_is_stored_and_compared(tmp_path, warned):
    train(tmp_path, dict(config={"corpus": "a"}), stop_at=2)
    train(tmp_path, dict(config={"corpus": "b"}), max_steps=9)
    assert '`corpus` was "a" and is now "b"' in warned()[0] and "`max_steps` was" in warned()[0]
    with pytest.raises(KeepstepError, match="finished run with other settings"):
        train(tmp_path, dict(config={"corpus": "c"}), max_steps=9)


def test_init_from_another_run_goes_on_exactly_and_is_used_only_once(tmp_path, warned):
    train(tmp_path / "old", stop_at=3)
    settings = dict(init_from=tmp_path / "old", keep=Last(99))
    train(tmp_path / "new", settings, stop_at=6)
    (tmp_path / "old").rename(tmp_path / "gone")
    assert train(tmp_path / "new", settings) == train()
    assert steps_in(tmp_path / "new") == list(range(4, 11)) and warned() == []


def test_init_from_the_trainers_own_folder_resumes_as_the_trainer_does(tmp_path):
    own = dict(output_dir=str(tmp_path / "own"))
    train(save_strategy="steps", save_steps=3, stop_at=3, **own)
    expected = train(resume_from_checkpoint=True, **own)
    assert train(tmp_path / "run", dict(init_from=tmp_path / "own", keep=Last(99))) == expected
    assert steps_in(tmp_path / "run")[0] == 4


def test_init_from_weights_alone_starts_from_them_and_says_what_is_lacking(tmp_path, warned):
    torch.manual_seed(7)
    (model := scripts.make_model()).save_pretrained(tmp_path / "base")
    assert train(tmp_path / "run", dict(init_from=tmp_path / "base")) == train(model=model)
    (warning,) = warned()
    assert "optimizer: momentum and moment estimates start from zero" in warning


def test_an_export_has_the_tokenizer_and_the_configs_as_training_left_them(tmp_path):
    class Changes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, processing_class, **_):
            if state.global_step == 2:
                model.config.id2label = {0: "no", 1: "yes"}
                model.generation_config.max_new_tokens = 7
                processing_class.add_tokens(["<new>"])

    def launch(**options):
        trainer = scripts.make_trainer(InProcess(tmp_path / "run"), max_steps=4, **options)
        trainer.processing_class = transformers.ByT5Tokenizer(extra_ids=0)
        trainer.callback_handler.processing_class = trainer.processing_class
        trainer.add_callback(Changes())
        trainer.train()

    for name, options in (("stopped", dict(stop_at=3)), ("resumed", {})):
        launch(**options)
        export(tmp_path / "run", tmp_path / name)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert (model.config.id2label[1], model.generation_config.max_new_tokens) == ("yes", 7)
    assert "<new>" in transformers.ByT5Tokenizer.from_pretrained(tmp_path / "stopped").get_vocab()


def test_adalora_resumes_in_its_last_phase_and_its_export_has_the_chosen_ranks(tmp_path):
    class Allocates(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    def base():
        seed_all()
        return scripts.make_model()

    def launch(directory, **options):
        phases = dict(init_r=4, target_r=2, tinit=1, tfinal=4, deltaT=2, total_step=10)
        config = peft.AdaLoraConfig(target_modules=["c_attn", "c_fc"], **phases)
        model = peft.get_peft_model(base(), config)
        trainer = scripts.make_trainer(
            InProcess(directory), model=model, eval_strategy="no", **options
        )
        trainer.add_callback(Allocates())
        trainer.train()
        return model.eval()

    for step in (4, 8):
        launch(tmp_path / "run", stop_at=step)
    model = launch(tmp_path / "run")
    assert bits(model) == bits(launch(None))
    export(tmp_path / "run", tmp_path / "out")
    opened, tokens = peft.PeftModel.from_pretrained(base(), tmp_path / "out"), torch.arange(6)[None]
    torch.testing.assert_close(opened(tokens).logits, model(tokens).logits)


def test_a_model_in_the_state_of_a_run_is_exported(tmp_path):
    model = scripts.make_model()
    with Run(tmp_path / "run", dict(student=model, teacher=scripts.make_model())) as run:
        for _ in run.steps(1):
            model.transformer.ln_f.bias.data += 1
    with pytest.raises(KeepstepError, match=r"student.*teacher.* with name="):
        export(tmp_path / "run", tmp_path / "out")
    with pytest.raises(KeepstepError, match="max_shard_size must be"):
        export(tmp_path / "run", tmp_path / "out", max_shard_size="large")
    options = dict(name="student", config=model.config, max_shard_size="2KB")
    export(tmp_path / "run", tmp_path / "out", **options)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == bits(model)


def test_a_run_stores_the_config_as_training_left_it(tmp_path):
    model = scripts.make_model()
    with Run(tmp_path / "run", dict(model=model, head=torch.nn.Linear(1, 1))) as run:
        for _ in run.steps(1):
            model.config.bos_token_id = 3
    export(tmp_path / "run", tmp_path / "out")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert bits(opened) == bits(model) and opened.config.bos_token_id == 3


def test_on_save_is_called_with_each_milestone_and_can_export_it(tmp_path):
    def publish(checkpoint):
        export(checkpoint.path, tmp_path / f"model-{checkpoint.step}")

    settings = dict(every=None, keep=[Last(1), Milestones(steps=4)], on_save=publish)
    weights = train(tmp_path / "run", settings)["weights"]
    assert {x.name for x in tmp_path.glob("model-*")} == {"model-4", "model-8", "model-10"}
    assert bits(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "model-10")) == weights
