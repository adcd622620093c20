"""Fine-tunes a language model on Python's own help texts. Kill it, and start it again."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from keepstep import Best, Last
from keepstep.transformers import attach

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False).input_ids)
blocks = [{"input_ids": block, "labels": block} for block in tokens.split(64)[:-1]]

settings = TrainingArguments(
    "runs/transformers",
    max_steps=args.steps,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=1 / 3,
    save_strategy="no",
    use_cpu=not torch.accelerator.is_available(),
)
model = AutoModelForCausalLM.from_pretrained(args.model)
trainer = Trainer(model, settings, train_dataset=blocks[16:], eval_dataset=blocks[:16])
attach(trainer, "runs/transformers", keep=[Last(2), Best("eval_loss")])
trainer.train()
