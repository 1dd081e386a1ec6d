"""ResNet, with bottleneck blocks."""

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import conv_norm


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.a, self.b = conv_norm(inputs, inner, 1), conv_norm(inner, inner, 3, stride)
        self.c = conv_norm(inner, 4 * inner, 1)
        self.shortcut = conv_norm(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.c(F.relu(self.b(F.relu(self.a(x))))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.body, inputs = nn.Sequential(conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), width
        for level, depth in enumerate(depths):
            for index in range(depth):
                self.body.append(Bottleneck(inputs, width << level, 1 + (level > 0 and index == 0)))
                inputs = 4 * width << level
        self.head = nn.Linear(inputs, 1000)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), classes)
