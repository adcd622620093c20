"""A classifier under Accelerate, with accumulation and mixed precision. Kill it: it goes on.

python examples/accelerate_loop.py [DIRECTORY]
torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py [DIRECTORY]
"""

import sys

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from keepstep.torch import Run

on_cpu = not torch.cuda.is_available()
accelerator = Accelerator(cpu=on_cpu, mixed_precision="bf16", gradient_accumulation_steps=4)

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
loader = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
average = AveragedModel(model, accelerator.device, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

directory = sys.argv[1] if len(sys.argv) > 1 else "runs/accelerate"
# The Accelerator brings the model, the optimizer and the scheduler with it.
with Run(directory, dict(accelerator=accelerator, average=average)) as run:
    for epoch in run.epochs(6):
        for x, y in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.update_parameters(model)
        with torch.no_grad():
            guesses = average(images[:300].to(accelerator.device)).argmax(1).cpu()
        accuracy = (guesses == labels[:300]).float().mean()
        accelerator.print(f"epoch {epoch}: accuracy {accuracy:.3f}")
        run.save(metrics={"accuracy": accuracy})
accelerator.end_training()
