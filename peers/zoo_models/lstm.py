"""A language model of two LSTM layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import table


class LstmModel(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words, self.head = table(vocabulary, width), nn.Linear(width, vocabulary)
        self.layers = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.layers(self.words(x))[0]).flatten(0, 1), targets.flatten())
