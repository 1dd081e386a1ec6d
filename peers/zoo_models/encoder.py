"""PyTorch's own transformer, with dropout and a padding mask, tagging each token."""

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import table


class Encoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True)
        self.words, self.body = table(vocabulary, width), nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, 16)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.body(self.words(x), src_key_padding_mask=x < 100))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten() % 16)
