"""A state-space language model like Mamba-2. Its scan works in chunks, as products of decay matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import table

HEAD, STATE, CHUNK, TAPS = 64, 64, 64, 4


def decays(to: Tensor, start: Tensor, diagonal: int) -> Tensor:
    is_earlier = torch.ones(to.shape[-1], to.shape[-1], dtype=torch.bool, device=to.device).tril(diagonal)
    return (to[..., None] - start[..., None, :]).masked_fill(~is_earlier, -torch.inf).exp()


def scan(x: Tensor, log_decays: Tensor, writes: Tensor, reads: Tensor) -> Tensor:
    sums = log_decays.cumsum(3)
    within = (reads @ writes.mT * decays(sums, sums, 0)) @ x
    totals = sums[..., -1]
    states = writes.mT @ (x * (totals[..., None] - sums).exp()[..., None])
    ends = totals.cumsum(2)
    earlier = (decays(ends - totals, ends, -1) @ states.flatten(3)).view_as(states)
    return within + reads @ earlier * sums.exp()[..., None]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner, heads, mixed = 2 * width, 2 * width // HEAD, 2 * width + 2 * STATE
        self.sizes = [inner, mixed, heads]
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(inner)
        self.input, self.output = nn.Linear(width, inner + mixed + heads), nn.Linear(inner, width)
        self.conv = nn.Conv1d(mixed, mixed, TAPS, padding=TAPS - 1, groups=mixed)
        self.log_rates = nn.Parameter(torch.zeros(heads))

    def forward(self, x: Tensor) -> Tensor:
        (batch, length, _), (inner, _, heads) = x.shape, self.sizes
        gate, mixed, steps = self.input(self.first(x)).split(self.sizes, 2)
        x, *shared = F.silu(self.conv(mixed.mT)[..., :length]).mT.split([inner, STATE, STATE], 2)
        steps = F.softplus(steps).mT.reshape(batch, heads, -1, CHUNK)
        x = x.reshape(batch, -1, CHUNK, heads, HEAD).permute(0, 3, 1, 2, 4) * steps[..., None]
        log_decays = -self.log_rates.exp()[:, None, None] * steps
        y = scan(x, log_decays, *(part.reshape(batch, 1, -1, CHUNK, STATE) for part in shared))
        return self.output(self.second(y.permute(0, 2, 3, 1, 4).reshape(gate.shape) * F.silu(gate)))


class StateSpaceModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.norm = table(vocabulary, width), nn.RMSNorm(width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        x = self.words(x)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(F.linear(self.norm(x), self.words.weight).flatten(0, 1), targets.flatten())
