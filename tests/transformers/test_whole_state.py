"""State that the Trainer's own checkpoint leaves out: attributes, and what start hooks build."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback

from keepstep.torch import load
from tests.support import transformers_scripts as scripts
from tests.support.exactness import bits, noise, seed_all
from tests.support.trainers import InProcess, assert_exact, assert_exact_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def follow(average, module):
    for mine, theirs in zip(average.parameters(), module.parameters(), strict=True):
        mine.data.lerp_(theirs.data, 0.1)


class Average(TrainerCallback):
    """It has no state_dict."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average, self.rates = copy.deepcopy(model), [0.9, 0.8]

    def on_epoch_begin(self, args, state, control, **_):
        self.rate = self.rates.pop(0)

    def on_step_end(self, args, state, control, model, **_):
        follow(self.average, model)
        model.transformer.ln_f.bias.data *= self.rate
        model.transformer.drop.p *= 0.9


class Strict(Average):
    """Neither method works before on_train_begin."""

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


class Waits(Average):
    average = waiting = None

    def on_train_begin(self, *args, **kwargs):
        super().on_train_begin(*args, **kwargs)
        if self.waiting:
            self.average.load_state_dict(self.waiting)
            self.waiting = None

    def state_dict(self):
        return self.average.state_dict() if self.average else {}

    def load_state_dict(self, state):
        self.waiting = state


class AddsModule(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.average = copy.deepcopy(model.transformer.ln_f)

    def on_step_end(self, args, state, control, model, **_):
        follow(model.average, model.transformer.ln_f)


class Grows(TrainerCallback):
    """It keeps a norm of the first weights, adds a layer in a step, and changes the configs."""

    def on_train_begin(self, args, state, control, model, **_):
        self.norm = float(model.transformer.wte.weight.norm())

    def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
        weight = model.transformer.wte.weight.data
        weight *= self.norm / weight.norm()
        model.config.n_seen = getattr(model.config, "n_seen", 0) + 1
        model.generation_config.top_k = (model.generation_config.top_k or 0) + 1
        model.transformer.ln_f.bias.data += 1 / (
            model.config.n_seen + model.generation_config.top_k
        )
        if state.global_step == 2:
            block = model.transformer.h[0]
            block.mlp = nn.Sequential(block.mlp, nn.Linear(8, 8), nn.Dropout(0.1))


class Prunes(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        prune.l1_unstructured(model.transformer.h[0].mlp.c_fc, "weight", 0.3)


class WithHead(Trainer):
    """Its loss has weights of its own, whose gradients the Trainer never clears."""

    def __init__(self, model, *args, **kwargs):
        self.head = nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2))
        self.seen, bias = defaultdict(list), nn.Parameter(torch.ones(2))
        self.shifted = lambda x: x + bias
        trained = [*model.parameters(), *self.head.parameters(), bias]
        super().__init__(model, *args, optimizers=(torch.optim.AdamW(trained), None), **kwargs)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs, output_hidden_states=True)
        loss = self.shifted(self.head(outputs.hidden_states[-1].flatten(0, 1))).square().mean()
        self.seen["loss"].append(loss.item())
        loss = outputs.loss + loss / sum(self.seen["loss"])
        return (loss, outputs) if return_outputs else loss


def train(job, made=(), **options):
    trainer, callbacks = scripts.make_trainer(job, **options), [each() for each in made]
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
    return {
        "weights": [trainer.model, getattr(trainer, "head", None)],
        "averages": [getattr(each, "average", None) for each in callbacks],
        "optimizer": trainer.optimizer,
        "noise": noise(),
    }


def here(directory=None, **options):
    seed_all()
    return bits(train(InProcess(directory), **options))


CASES = {
    "callbacks": dict(made=[AddsModule, Average, Strict, Waits]),
    "weights outside the model": dict(kind=WithHead, eval_on_start=True),
    "a model and configs that change in training": dict(made=[Grows]),
    "pruning": dict(made=[Prunes]),
}


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", CASES)
def test_a_killed_training_ends_as_one_without_keepstep(tmp_path, case, stride):
    assert_exact(train, tmp_path, stride, **CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_a_training_goes_on_from_the_end_of_an_epoch(tmp_path, case, warned):
    here(tmp_path, stop_at=5, **CASES[case])
    assert here(tmp_path, **CASES[case]) == here(**CASES[case])
    assert warned() == []


@pytest.mark.long
def test_each_rank_gets_its_own_weights_outside_the_model_back(tmp_path):
    assert_exact_on_ranks(train, tmp_path, [("step", 3), ("step", 7)], kind=WithHead)


def test_a_stock_model_and_its_progress_bar_draw_no_warning(tmp_path, warned):
    def model():
        seed_all()
        sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, vocab_size=32)
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))

    options = dict(disable_tqdm=False, gradient_checkpointing=True, neftune_noise_alpha=1.0)
    here(tmp_path, model=model(), stop_at=4, **options)
    assert here(tmp_path, model=model(), **options) == here(model=model(), **options)
    assert warned() == []
    assert load(tmp_path)["model"].keys() == model().state_dict().keys()
