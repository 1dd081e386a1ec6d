"""ConvNeXt: depthwise convolutions, and LayerNorm and MLPs along the channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AlongChannels(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = AlongChannels(*layers)
        self.gain = nn.Parameter(torch.full([width, 1, 1], 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.depthwise(x)) * self.gain


class ConvNext(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for level, depth in enumerate(depths):
            own = width << level
            inputs, step = (own // 2, 2) if level else (3, 4)
            self.body.append(nn.Conv2d(inputs, own, step, step))
            self.body.extend([*(ConvNextBlock(own) for _ in range(depth)), AlongChannels(nn.LayerNorm(own))])
        self.head = nn.Linear(8 * width, 1000)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), classes)
