"""A latent-diffusion denoiser of three levels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Attention


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)


class UnetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), conv(inputs, outputs))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), conv(outputs, outputs))
        self.time = nn.Linear(4 * width, outputs)
        self.shortcut = conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attention = nn.ModuleList([nn.GroupNorm(32, outputs), Attention(outputs)] if outputs > width else [])

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.second(self.first(x) + self.time(time)[..., None, None]) + self.shortcut(x)
        if not self.attention:
            return x
        norm, attention = self.attention
        return x + attention(norm(x).flatten(2).transpose(1, 2), False).transpose(1, 2).reshape(x.shape)


class Unet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(UnetBlock(times * width, outputs * width, width) for times in (inputs, outputs))

        self.width, self.first = width, conv(4, width)
        self.time = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width), nn.SiLU())
        self.down = nn.ModuleList([pair(1, 1), pair(1, 2), pair(2, 4)])
        self.up = nn.ModuleList([pair(6, 2), pair(3, 1)])
        self.shrink = nn.ModuleList(conv(times * width, times * width, stride=2) for times in (1, 2))
        self.grow = nn.ModuleList(conv(times * width, times * width) for times in (4, 2))
        self.last = nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), conv(width, 4))

    def forward(self, latent: Tensor, steps: Tensor) -> Tensor:
        noise, angle, half = torch.randn_like(latent), steps[:, None, None, None] * 1.5e-3, self.width // 2
        phases = steps[:, None] * (torch.arange(half, device=steps.device) * (-9.21 / half)).exp()
        time = self.time(torch.cat([phases.cos(), phases.sin()], 1))

        def through(x: Tensor, pair: nn.ModuleList) -> Tensor:
            return pair[1](pair[0](x, time), time)

        x, skips = through(self.first(latent * angle.cos() + noise * angle.sin()), self.down[0]), []
        for level in (0, 1):
            skips.append(x)
            x = through(self.shrink[level](x), self.down[level + 1])
        for grow, pair in zip(self.grow, self.up, strict=True):
            x = through(torch.cat([grow(F.interpolate(x, scale_factor=2.0)), skips.pop()], 1), pair)
        return F.mse_loss(self.last(x), noise)
