"""A Llama-style decoder: RMSNorm, rotary embeddings, grouped queries and SwiGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import table


class LlamaBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, outputs, bias=False) for outputs in (width, width // 4, width // 4))
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(x: Tensor) -> Tensor:
            a, b = x.float().unflatten(3, (-1, 2)).unbind(4)
            return torch.stack([a * cos - b * sin, a * sin + b * cos], 4).flatten(3).type_as(x)

        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(2, (-1, 128)).transpose(1, 2) for layer in self.qkv)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, inner: int, depth: int) -> None:
        super().__init__()
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(64) / 64)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())
        self.words = table(vocabulary, width)
        self.blocks = nn.ModuleList(LlamaBlock(width, inner) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, vocabulary, bias=False))

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        x = self.words(x)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())
