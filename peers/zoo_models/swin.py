"""Swin-T: attention in shifted windows, with a learned bias for each offset within a window."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import heads, table


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, x: Tensor, head: int, bias: Tensor | None = None) -> Tensor:
        q, k, v = (heads(part, head) for part in self.qkv(self.norm(x)).chunk(3, 2))
        return self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))


class Swin(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.stages, self.head = nn.ModuleList(), nn.Linear(width << len(depths) - 1, 1000)
        for level, depth in enumerate(depths):
            to = width << level
            blocks = nn.ModuleList(nn.ModuleList([Block(to), table(169, to // 32)]) for _ in range(depth))
            self.stages.append(
                nn.ModuleList([nn.Conv2d(to // 2, to, 2, 2) if level else nn.Conv2d(3, to, 4, 4), blocks])
            )

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        cells = torch.arange(49, device=x.device)
        codes = cells // 7 * 13 + cells % 7
        offsets = codes[:, None] - codes + 84
        for shrink, blocks in self.stages:
            y = shrink(x).permute(0, 2, 3, 1)
            batch, side, _, width = y.shape
            across = side // 7
            for index, (block, bias) in enumerate(blocks):
                rolled = y.roll((-3, -3), (1, 2)) if index % 2 else y
                windows = rolled.reshape(batch, across, 7, across, 7, width).transpose(2, 3).reshape(-1, 49, width)
                mixed = block.attend(windows, 32, bias(offsets).permute(2, 0, 1).contiguous()[None])
                mixed = mixed.reshape(batch, across, across, 7, 7, width).transpose(2, 3).reshape(y.shape)
                y = y + (mixed.roll((3, 3), (1, 2)) if index % 2 else mixed)
                y = y + block.feed(y)
            x = y.permute(0, 3, 1, 2)
        return F.cross_entropy(self.head(x.mean((2, 3))), classes)
