"""The Trainer under DeepSpeed's ZeRO, with weights in bfloat16 and their masters in float32."""

import logging
import os

import torch
import transformers

from tests.support import engines
from tests.support.exactness import noise
from tests.support.transformers_scripts import make_trainer

OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}


class Anchor(transformers.TrainerCallback):
    """Copies the weights as training begins. A resume must not copy the restored ones."""

    def on_train_begin(self, args, state, control, model, **_):
        from deepspeed import zero

        with zero.GatheredParameters(list(model.parameters())):
            self.weights = {name: x.detach().clone() for name, x in model.named_parameters()}


def load_model(base, config, device):
    """As scripts do that make their arguments first: stage 3 then partitions it while it loads."""
    arguments = dict(use_cpu=device == "cpu", ddp_backend=_backend(device), bf16=True)
    alive = transformers.TrainingArguments(base, deepspeed=config, **arguments)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert all(hasattr(each, "ds_id") for each in model.parameters()) and alive
    return model


def train(job, base, stage, lora=False, loads_in_parts=False, extra=None, device="cpu", **options):
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if job.ranks == 1:  # DeepSpeed needs a process group even then.
        place = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_PORT=str(job.port))
        os.environ.update(place, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group(_backend(device))
    config = engines.config(stage, window="auto") | {"train_micro_batch_size_per_gpu": "auto"}
    config |= extra or {}
    if loads_in_parts:
        model = load_model(base, config, device)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    given = options.pop("resume_from_checkpoint", None)
    options |= dict(deepspeed=config, bf16=True, optim="adamw_torch", use_cpu=device == "cpu")
    trainer = make_trainer(job, model=model, ddp_backend=_backend(device), **options)
    trainer.add_callback(anchor := Anchor())
    trainer.train(resume_from_checkpoint=given)
    engine = trainer.model_wrapped
    held = sum(len(x) for group in engine.optimizer.optimizer.param_groups for x in group["params"])
    trained = [each for each in engine.parameters() if each.requires_grad]
    size = sum(getattr(each, "ds_numel", each.numel()) for each in trained)
    assert engine.zero_optimization_stage() == stage and (held < size or job.ranks == 1)
    assert {each.dtype for each in trained} == {torch.bfloat16}
    logs = [(x["step"], x.get("loss"), x.get("eval_loss")) for x in trainer.state.log_history]
    return engines.whole(engine) | {"anchor": anchor.weights, "logs": logs, "noise": noise()}


def _backend(device):
    return "gloo" if device == "cpu" else "nccl"
