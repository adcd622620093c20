"""The states that the benchmarks save."""

import torch
from torch import nn


def gpt2_small_with_adamw():
    """Workload L: GPT-2 small's shapes after one AdamW step. 592 tensors, 1.5 GB."""
    width = 768

    def block():
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        layers = [nn.Linear(*size) for size in sizes]
        return nn.Sequential(nn.LayerNorm(width), *layers[:2], nn.LayerNorm(width), *layers[2:])

    embeddings = nn.Embedding(50257, width), nn.Embedding(1024, width)
    model = nn.Sequential(*embeddings, *(block() for _ in range(12)), nn.LayerNorm(width))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    moments = (t for entry in state["optimizer"].state.values() for t in entry.values())
    return [*state["model"].state_dict().values(), *moments]
