"""Message passing on a mesh, as in GraphCast. A batch holds the senders and receivers of the edges."""

import torch
from torch import Tensor, nn

from .layers import learned


class GraphNetwork(nn.Module):
    def __init__(self, nodes: int, width: int, depth: int) -> None:
        super().__init__()

        def mlp(parts: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(parts * width, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width)
            )

        self.nodes, self.layers = (
            learned(nodes, width),
            nn.ModuleList(nn.ModuleList([mlp(3), mlp(2)]) for _ in range(depth)),
        )

    def forward(self, senders: Tensor, receivers: Tensor) -> Tensor:
        x, senders, receivers = self.nodes, senders.flatten(), receivers.flatten()
        edges = x.index_select(0, senders) - x.index_select(0, receivers)
        for edge_mlp, node_mlp in self.layers:
            edges = edges + edge_mlp(torch.cat([edges, x.index_select(0, senders), x.index_select(0, receivers)], 1))
            x = x + node_mlp(torch.cat([x, torch.zeros_like(x).index_add(0, receivers, edges)], 1))
        return x.square().mean()
