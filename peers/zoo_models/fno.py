"""A Fourier neural operator. It keeps only the lowest modes, so its transforms are matrix products."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import learned

Complex = list[Tensor]


def multiply(left: Complex, right: Complex) -> Complex:
    (a, b), (c, d) = left, right
    return [a @ c - b @ d, a @ d + b @ c]


def waves(side: int, first: int, modes: int, device: torch.device) -> Complex:
    phases = torch.arange(side, device=device)[:, None] * torch.arange(first, first + modes, device=device)
    phases = phases * (-math.tau / side)
    return [part / math.sqrt(side) for part in (phases.cos(), phases.sin())]


def conjugate_transpose(matrix: Complex) -> Complex:
    return [matrix[0].mT, -matrix[1].mT]


class Layer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.real, self.imaginary = (learned(modes, 2 * modes, width, width) for _ in range(2))
        self.bypass = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, along_rows: Complex, down_columns: Complex) -> Tensor:
        spectrum = multiply([(x @ part).mT for part in along_rows], down_columns)
        mixed = multiply([part.permute(2, 3, 0, 1) for part in spectrum], [self.real, self.imaginary])
        a, b = multiply([part.permute(2, 3, 0, 1) for part in mixed], conjugate_transpose(down_columns))
        c, d = conjugate_transpose(along_rows)
        return F.gelu(a.mT @ c - b.mT @ d + self.bypass(x))


class NeuralOperator(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.lift, self.modes = nn.Conv2d(3, width, 1), modes
        self.layers = nn.ModuleList(Layer(width, modes) for _ in range(4))
        self.head = nn.Sequential(nn.Conv2d(width, 128, 1), nn.GELU(), nn.Conv2d(128, 3, 1))

    def forward(self, field: Tensor, _: Tensor) -> Tensor:
        side, x = field.shape[3], self.lift(field)
        along_rows = waves(side, 0, self.modes, field.device)
        down_columns = waves(side, -self.modes, 2 * self.modes, field.device)
        for layer in self.layers:
            x = layer(x, along_rows, down_columns)
        truth = field.roll(-1, 3)
        return ((self.head(x) - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean()
