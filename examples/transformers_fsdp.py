"""A small language model under the Trainer and FSDP2. Each rank writes only its own shards.

torchrun --standalone --nproc-per-node 2 examples/transformers_fsdp.py [DIRECTORY]
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import distributed
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from keepstep.transformers import attach, export

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/transformers-fsdp")
has_gpus = torch.cuda.is_available()
settings = TrainingArguments(
    tempfile.gettempdir(),
    max_steps=40,
    learning_rate=3e-3,
    logging_steps=10,
    save_strategy="no",
    use_cpu=not has_gpus,
    ddp_backend="nccl" if has_gpus else "gloo",
    disable_tqdm=True,
)

tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:40_000], verbose=False).input_ids)
blocks = [{"input_ids": block, "labels": block} for block in tokens.split(32)[:-1]]

# In place of a model from the hub: Transformers shards a model as it loads its files.
with tempfile.TemporaryDirectory() as base:
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    fresh = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    fresh.config.save_pretrained(base)
    torch.save(fresh.state_dict(), Path(base, "pytorch_model.bin"))
    sharding = DistributedConfig(fsdp_size=settings.world_size)
    model = AutoModelForCausalLM.from_pretrained(base, distributed_config=sharding)

trainer = Trainer(model, settings, train_dataset=blocks, processing_class=tokenizer)
attached = attach(trainer, directory / "run")
trainer.train()

if trainer.is_world_process_zero() and not (directory / "model").exists():
    export(directory / "run", directory / "model")
    print(f"{attached.stats['saves']} saves; from_pretrained opens {directory / 'model'}")
distributed.destroy_process_group()
