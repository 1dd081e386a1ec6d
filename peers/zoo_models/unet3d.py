"""A 3-D U-Net like nnU-Net, with a Dice loss. A picture's channels serve as its depth."""

import torch
from torch import Tensor, nn


class Unet3d(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int, stride: int) -> nn.Module:
            convs = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)
            return nn.Sequential(
                *(part for conv in convs for part in (conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()))
            )

        steps = list(zip(widths, widths[1:], strict=False))
        self.down = nn.ModuleList([pair(1, widths[0], 1), *(pair(a, b, 2) for a, b in steps)])
        self.up = nn.ModuleList(
            nn.ModuleList([nn.ConvTranspose3d(b, a, 2, 2), pair(2 * a, a, 1)]) for a, b in reversed(steps)
        )
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        x, skips = x.contiguous()[:, None], []
        truth = (x > 0).float()
        for pair in self.down:
            x = pair(x)
            skips.append(x)
        for (grow, pair), skip in zip(self.up, skips[-2::-1], strict=True):
            x = pair(torch.cat([grow(x), skip], 1))
        guess = self.head(x).softmax(1)[:, :1]
        return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())
