"""A segmenter like DeepLab: dilated convolutions, a pyramid of pools, and bilinear resizing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import conv_norm


class DeepLab(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        sizes = [
            (3, w, 2),
            (w, w, 1),
            (w, 2 * w, 2),
            (2 * w, 2 * w, 1),
            (2 * w, 4 * w, 2),
            (4 * w, 4 * w, 1),
            (4 * w, 8 * w, 2),
            (8 * w, 8 * w, 1),
        ]
        body = [nn.Sequential(conv_norm(a, b, 3, stride), nn.ReLU()) for a, b, stride in sizes]
        self.low, self.high = nn.Sequential(*body[:4]), nn.Sequential(*body[4:])
        self.dilated = nn.ModuleList(conv_norm(8 * w, 4 * w, 3, dilation=rate) for rate in (1, 6, 12))
        self.pooled = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), nn.Conv2d(8 * w, 4 * w, 1)) for bins in (1, 3, 6)
        )
        self.first, self.second, self.head = (
            conv_norm(24 * w, 4 * w, 1),
            conv_norm(6 * w, 4 * w, 3),
            nn.Conv2d(4 * w, 21, 1),
        )

    def forward(self, picture: Tensor, _: Tensor) -> Tensor:
        def resize(x: Tensor, side: int) -> Tensor:
            return F.interpolate(x, (side, side), mode="bilinear").to(x.dtype)

        side, low = picture.shape[2], self.low(picture)
        high = self.high(low)
        parts = [F.relu(layer(high)) for layer in self.dilated] + [
            resize(F.relu(layer(high)), side // 16) for layer in self.pooled
        ]
        joined = resize(F.relu(self.first(torch.cat(parts, 1))), side // 4)
        return F.cross_entropy(
            resize(self.head(F.relu(self.second(torch.cat([joined, low], 1)))), side), picture.argmax(1)
        )
