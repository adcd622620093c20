"""Trainings whose state is sharded. Each checks that it is: some settings fall back to DDP."""

import copy
import os
from contextlib import ExitStack

import lightning as L
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from keepstep.torch.dtensor import reshard
from tests.support import lightning_scripts, processes, transformers_scripts
from tests.support.exactness import noise, seed_all
from tests.support.without_gpus import accelerate_as_on_gpus


def whole(value):
    """``value`` with each DTensor gathered. All ranks must call it."""
    if isinstance(value, dict):
        return {key: whole(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(whole, value))
    return value.full_tensor() if isinstance(value, DTensor) else value


def tell_of(checkpoint):
    processes.tell("saved", checkpoint.step)


def outcome(job, model, optimizer, is_sharded=True):
    reshard([model])
    trained = [each for each in model.parameters() if optimizer.state.get(each)]
    for tensors in (trained, [optimizer.state[each]["exp_avg"] for each in trained]):
        held = sum((x.to_local() if isinstance(x, DTensor) else x).numel() for x in tensors)
        assert (held < sum(x.numel() for x in tensors)) == (is_sharded and job.ranks > 1)
    return {
        "weights": whole(dict(model.state_dict())),
        "moments": [whole(optimizer.state[each]) for each in trained],
        "noise": noise(),
    }


# Transformers


def make_llama(folder):
    sizes = dict(vocab_size=32, hidden_size=12, intermediate_size=10, num_attention_heads=2)
    config = transformers.LlamaConfig(
        num_hidden_layers=1, attention_dropout=0.1, tie_word_embeddings=True, **sizes
    )
    seed_all()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


class Average(transformers.TrainerCallback):
    """Its average is sharded as the model is, and has no state_dict."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average = {name: x.detach().clone() for name, x in model.named_parameters()}

    def on_step_end(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            self.average[name].lerp_(parameter.detach(), 0.1)


def train(job, base, how="fsdp2", lora=False, averages=False, device="cpu", **options):
    transformers.logging.disable_progress_bar()
    loading, how = {}, how if job.ranks > 1 else "alone"
    backend, options["use_cpu"] = ("gloo", True) if device == "cpu" else ("nccl", False)
    if how in ("fsdp2", "tensor"):
        from transformers.distributed import DistributedConfig

        size = {"fsdp_size" if how == "fsdp2" else "tp_size": job.ranks}
        distributed.init_process_group(backend)
        loading["distributed_config"] = DistributedConfig(**size)
    elif how in ("plugin", "fsdp1"):
        version = 2 if how == "plugin" else 1
        options |= dict(fsdp=True, fsdp_config=dict(version=version, sync_module_states=False))
    options |= dict(ddp_backend=backend) if job.ranks > 1 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **loading)
    if lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    needs_gpus = how in ("plugin", "fsdp1", "tensor") and device == "cpu"
    with accelerate_as_on_gpus() if needs_gpus else ExitStack():
        trainer = transformers_scripts.make_trainer(job, model=model, **options)
        trainer.add_callback(average := Average() if averages else transformers.TrainerCallback())
        trainer.train()
    losses = [(x["step"], x.get("loss"), x.get("eval_loss")) for x in trainer.state.log_history]
    if how == "fsdp1":  # It flattens the parameters, and has no DTensors.
        assert isinstance(trainer.model, FullyShardedDataParallel)
        return {"shards": list(trainer.model.parameters()), "logs": losses, "noise": noise()}
    result = outcome(job, trainer.model, trainer.optimizer, how != "ddp")
    return result | {"logs": losses, "average": whole(getattr(average, "average", None))}


# Lightning


class Net(lightning_scripts.Net):
    def __init__(self, lr=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(4, 10), nn.Dropout(0.3), nn.Linear(10, 6))
        self.head = nn.Linear(6, 4)
        self.scale = nn.Parameter(torch.ones(1))  # Its shard is empty on all ranks but one.

    def forward(self, x):
        return super().forward(x) * self.scale

    def configure_model(self):
        if (mesh := self.device_mesh) is None or isinstance(self.backbone[0].weight, DTensor):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.backbone, mesh["tensor_parallel"], plan)
        if mesh["data_parallel"].size() > 1:
            for module in (self.backbone, self):
                fully_shard(module, mesh=mesh["data_parallel"])


class Shadow(L.Callback):
    """One sharded copy of the weights is in its state dict, and one is only an attribute."""

    def on_train_start(self, trainer, module):
        reshard([module])
        self.listed = {name: x.detach().clone() for name, x in module.named_parameters()}
        self.unlisted = copy.deepcopy(self.listed)

    def on_train_batch_end(self, trainer, module, *_):
        for name, parameter in module.named_parameters():
            self.listed[name].lerp_(parameter.detach(), 0.1)
            self.unlisted[name].lerp_(parameter.detach(), 0.2)

    def state_dict(self):
        return self.listed

    def load_state_dict(self, state):
        for name, tensor in self.listed.items():
            tensor.copy_(state[name])


def fit(job, tensor_ranks=1, averages=False, validates_from=None, **options):
    if job.ranks > 1 and "strategy" not in options:
        options["strategy"] = ModelParallelStrategy(job.ranks // tensor_ranks, tensor_ranks)
    os.environ.pop("PL_GLOBAL_SEED", None)
    model, shadows = Net(), [Shadow()] * averages
    seed_all(job.rank)
    trainer = lightning_scripts.make_trainer(job, shadows, **options)
    loaders = lightning_scripts.make_loaders("map", 0, False, 2)
    if validates_from:
        trainer.validate(model, loaders[1], ckpt_path=validates_from, verbose=False)
        reshard([model])
        return {"weights": whole(dict(model.state_dict()))}
    trainer.fit(model, *loaders)
    result = outcome(job, model, trainer.optimizers[0], options.get("strategy") != "ddp")
    return result | {
        "logs": model.history,
        "average": [whole(vars(x)["unlisted"]) for x in shadows]
        + [whole(x.listed) for x in shadows],
    }
