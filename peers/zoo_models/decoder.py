"""A decoder with tied embeddings, grouped queries and rotary embeddings: dense, or a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import heads, learned, table


class LoraLinear(nn.Module):
    """A frozen layer with a LoRA adapter. On a GPU the layer is stored in bf16, as is usual for fine-tuning."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        self.base = nn.Linear(inputs, outputs, bias).requires_grad_(False).to(dtype)
        self.down, self.up = nn.Linear(inputs, 16, bias=False), nn.Linear(16, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x) * 2)


class Experts(nn.Module):
    """Each token goes to two experts. Eager code loops over them, and compiled code uses grouped products."""

    def __init__(self, width: int, inner: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.gate, self.up, self.down = (
            learned(count, width, inner),
            learned(count, width, inner),
            learned(count, inner, width),
        )

    def forward(self, whole: Tensor) -> Tensor:
        x = whole.flatten(0, 1)
        weights, chosen = (part.flatten() for part in self.router(x).float().softmax(1).topk(2, 1))
        total = torch.zeros_like(x)
        if torch.compiler.is_compiling():
            places = chosen.argsort()
            ends = (chosen[:, None] == torch.arange(len(self.gate), device=x.device)).sum(0).cumsum(0).int()
            own, gate, up, down = (part.bfloat16() for part in (x[places // 2], self.gate, self.up, self.down))
            own = torch._grouped_mm(
                F.silu(torch._grouped_mm(own, gate, ends)) * torch._grouped_mm(own, up, ends), down, ends
            )
            return total.index_add(0, places // 2, (own * weights[places, None]).to(total.dtype)).view_as(whole)
        for number, (gate, up, down) in enumerate(
            zip(self.gate.unbind(), self.up.unbind(), self.down.unbind(), strict=True)
        ):
            places = (chosen == number).nonzero().flatten()
            own = x[places // 2]
            total.index_add_(
                0, places // 2, ((F.silu(own @ gate) * (own @ up)) @ down * weights[places, None]).to(total.dtype)
            )
        return total.view_as(whole)


class GatedMlp(nn.Module):
    def __init__(self, width: int, inner: int, linear: type[nn.Module]) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            linear(*size, bias=False) for size in [(width, inner), (width, inner), (inner, width)]
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Decoder(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        width: int,
        inner: int,
        depth: int,
        head: int,
        key_heads: int,
        experts: int,
        lora: bool = False,
    ) -> None:
        super().__init__()
        linear = LoraLinear if lora else nn.Linear

        def block() -> nn.ModuleList:
            norms = (nn.RMSNorm(width).requires_grad_(not lora) for _ in range(2))
            products = (linear(width, to, bias=False) for to in (width, key_heads * head, key_heads * head, width))
            return nn.ModuleList(
                [*norms, *products, Experts(width, inner, experts) if experts > 1 else GatedMlp(width, inner, linear)]
            )

        self.words, self.norm = (
            table(vocabulary, width).requires_grad_(not lora),
            nn.RMSNorm(width).requires_grad_(not lora),
        )
        self.blocks, self.head = nn.ModuleList(block() for _ in range(depth)), head

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        x, half = self.words(x), self.head // 2
        phases = (
            torch.arange(x.shape[1], device=x.device)[:, None]
            * (torch.arange(half, device=x.device) * (-9.21 / half)).exp()
        )
        cos, sin = phases.cos(), phases.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, 3)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], 3).to(x.dtype)

        for first, second, *qkv, out, mix in self.blocks:
            y = first(x)
            q, k, v = (heads(layer(y), self.head) for layer in qkv)
            x = x + out(
                F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
                .transpose(1, 2)
                .flatten(2)
            )
            x = x + mix(second(x))
        return F.cross_entropy(F.linear(self.norm(x), self.words.weight).flatten(0, 1), targets.flatten())
