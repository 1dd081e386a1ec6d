"""A small network for a table of numbers, whose step time is all overhead."""

import torch.nn.functional as F
from torch import Tensor, nn


class Tabular(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = (
            nn.Sequential(nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1))
            for inputs in (64, 256, 256, 256)
        )
        self.body = nn.Sequential(nn.Flatten(), *layers, nn.Linear(256, 1000))

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self.body(x), classes)
