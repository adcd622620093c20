"""A Trainer that uses every source of randomness, with options for the hard cases."""

import tempfile

import torch
import transformers
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from keepstep.transformers import attach
from tests.support.exactness import noise, seed_all

_TIMES = ("runtime", "per_second")


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        tokens = (torch.arange(6) * range(self.size)[index] + int(abs(noise()) * 5)) % 32
        return {"input_ids": tokens, "labels": tokens}


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        share = slice(info.id, None, info.num_workers) if info else slice(None)
        return (Noisy(12)[index] for index in range(12)[share])


class Points(TrainerCallback):
    def __init__(self, job, stop_at):
        self.job, self.stop_at = job, stop_at

    def on_step_end(self, args, state, control, **_):
        self.job.point("step", state.global_step)
        control.should_training_stop |= state.global_step == self.stop_at

    def on_evaluate(self, args, state, control, **_):
        self.job.point("evaluation", state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.job.point("epoch", state.global_step)

    def on_train_end(self, args, state, control, **_):
        self.job.point("end")


class BusyHooks(TrainerCallback):
    """They change the state and draw random numbers, so each must take effect once."""

    def on_train_begin(self, args, state, control, model, **_):
        self.offset = noise() / 100
        model.transformer.ln_f.weight.data *= 0.9

    def on_epoch_begin(self, args, state, control, model, **_):
        self.scale = 1 + noise() / 100 + state.epoch / 50 + state.global_step / 100
        model.transformer.ln_f.bias.data += self.offset

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.transformer.ln_f.bias.data *= self.scale


class CutsShort(TrainerCallback):
    """Ends the first epoch within an accumulation, whose gradients go into the next update."""

    def __init__(self):
        self.has_cut = False

    def on_substep_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 1 and not self.has_cut
        self.has_cut |= control.should_epoch_stop


class PlainLoader(Trainer):
    def train(self, *args, **kwargs):
        return super().train(*args, **kwargs)

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, batch_size=2, shuffle=True, num_workers=1)


class OwnLoop(Trainer):
    def _inner_training_loop(self, batch_size, **options):
        return None


def make_model(width=8, adapters=None):
    config = GPT2Config(
        vocab_size=32, n_positions=8, n_embd=width, n_layer=1, n_head=2, use_cache=False
    )
    config.bos_token_id = config.eos_token_id = 0
    model = GPT2LMHeadModel(config)
    if adapters is None:
        return model
    import peft

    lora = dict(r=2, lora_dropout=0.2, fan_in_fan_out=True, target_modules=["c_attn"])
    if adapters == "native":
        model.add_adapter(peft.LoraConfig(**lora))
        return model
    settings = {
        "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["ln_f"], **lora),
        "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }
    return peft.get_peft_model(model, settings[adapters]())


def make_trainer(job, kind=Trainer, model=None, data="map", hooks=(), stop_at=None, **arguments):
    transformers.logging.set_verbosity_error()
    defaults = dict(
        output_dir=arguments.get("output_dir") or tempfile.gettempdir(),
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=4,
        logging_steps=3,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    callbacks = {"stopping": lambda: EarlyStoppingCallback(2), "busy": BusyHooks, "cuts": CutsShort}
    torch.manual_seed(0)
    trainer = kind(
        model if isinstance(model, torch.nn.Module) else make_model(**model or {}),
        TrainingArguments(**defaults | arguments),
        train_dataset=Stream() if data == "stream" else Noisy(10 * job.ranks),
        eval_dataset=Noisy(4),
        callbacks=[Points(job, stop_at), *(callbacks[name]() for name in hooks)],
    )
    seed_all(job.rank)
    job.attach(attach, trainer)
    return trainer


def train(job, resume_from_checkpoint=None, **options):
    trainer = make_trainer(job, **options)
    output = trainer.train(resume_from_checkpoint=resume_from_checkpoint)
    logs = trainer.state.log_history
    return {
        "weights": trainer.model,
        "optimizer": trainer.optimizer,
        "logs": [{k: v for k, v in log.items() if not k.endswith(_TIMES)} for log in logs],
        "output": output[:2],
        "noise": noise(),
    }
