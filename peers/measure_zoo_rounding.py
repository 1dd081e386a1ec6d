"""Prints how far autocast takes the gradients of the small zoo models from f32. It needs a GPU."""

import statistics

import torch
from zoo import CPU

SEEDS = 32
LOSS_SCALE = 256


def gradient(model: torch.nn.Module, batch: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    # Both precisions get the same noise.
    torch.manual_seed(0)
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = model(*batch)
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss * LOSS_SCALE, list(model.parameters()))])


def error(name: str, seed: int, dtype: torch.dtype) -> float:
    torch.manual_seed(seed)
    model, data = CPU[name]()
    # PyTorch's encoder starts with equal layers, and Burn's doesn't.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
        elif isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, torch.nn.MultiheadAttention):
            layer.dropout = 0.0
            for part in (layer.in_proj_weight, layer.in_proj_bias):
                torch.nn.init.uniform_(part, -(layer.embed_dim**-0.5), layer.embed_dim**-0.5)
    batch = [part.cuda() for part in data.batches[0]]
    exact, rounded = (gradient(model.cuda(), batch, each) for each in (torch.float32, dtype))
    return ((rounded - exact).norm() / exact.norm()).item()


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    for name in ("resnet", "gpt", "encoder", "unet"):
        for dtype in (torch.float16, torch.bfloat16):
            errors = [error(name, seed, dtype) for seed in range(SEEDS)]
            print(f"{name} {dtype}: mean {statistics.mean(errors):.3g}, deviation {statistics.stdev(errors):.2g}")
