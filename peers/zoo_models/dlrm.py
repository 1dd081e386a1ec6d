"""DLRM, a recommender: embedding tables, the dot products of their rows, and an MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import table


class Dlrm(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(table(rows, 64) for _ in range(26))
        self.mlp = nn.Sequential(
            nn.Linear(26 * 26, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 2)
        )

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = torch.stack([layer(ids[:, column]) for column, layer in enumerate(self.tables)], 1)
        return F.cross_entropy(self.mlp((x @ x.mT).flatten(1)), targets[:, 0] % 2)
