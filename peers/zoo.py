"""The twins of the models in `tests/bench/zoo`: `python zoo.py MODEL eager|compiled|graphed|autotuned`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from zoo_harness import CUDA, Workload, main, pictures, tokens, tokens_of_many_lengths


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, kernel, stride, bias=False), nn.BatchNorm2d(outputs))


def table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(0.02 * torch.randn(rows, width), freeze=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.a, self.b = conv_norm(inputs, inner, 1), conv_norm(inner, inner, 3, stride)
        self.c = conv_norm(inner, 4 * inner, 1)
        self.shortcut = conv_norm(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.c(F.relu(self.b(F.relu(self.a(x))))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.body, inputs = nn.Sequential(conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), width
        for level, depth in enumerate(depths):
            for index in range(depth):
                self.body.append(Bottleneck(inputs, width << level, 1 + (level > 0 and index == 0)))
                inputs = 4 * width << level
        self.head = nn.Linear(inputs, 1000)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), classes)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, is_causal: bool) -> Tensor:
        q, k, v = (part.unflatten(2, (-1, 64 if CUDA else 32)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2))


class GptBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), True)
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = table(vocabulary, width), table(length, width)
        self.body = nn.Sequential(*(GptBlock(width) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.body(self.words(x) + self.places.weight[: x.shape[1]]), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Encoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True)
        self.words, self.body = table(vocabulary, width), nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, 16)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.body(self.words(x), src_key_padding_mask=x < 100))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten() % 16)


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


class LlamaBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, outputs, bias=False) for outputs in (width, width // 4, width // 4))
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(x: Tensor) -> Tensor:
            a, b = x.float().unflatten(3, (-1, 2)).unbind(4)
            return torch.stack([a * cos - b * sin, a * sin + b * cos], 4).flatten(3).type_as(x)

        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(2, (-1, 128)).transpose(1, 2) for layer in self.qkv)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, inner: int, depth: int) -> None:
        super().__init__()
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(64) / 64)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())
        self.words = table(vocabulary, width)
        self.blocks = nn.ModuleList(LlamaBlock(width, inner) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, vocabulary, bias=False))

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        x = self.words(x)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


class AlongChannels(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = AlongChannels(*layers)
        self.gain = nn.Parameter(torch.full([width, 1, 1], 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.depthwise(x)) * self.gain


class ConvNext(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for level, depth in enumerate(depths):
            own = width << level
            inputs, step = (own // 2, 2) if level else (3, 4)
            self.body.append(nn.Conv2d(inputs, own, step, step))
            self.body.extend([*(ConvNextBlock(own) for _ in range(depth)), AlongChannels(nn.LayerNorm(own))])
        self.head = nn.Linear(8 * width, 1000)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), classes)


Workloads = dict[str, Callable[[], tuple[nn.Module, Workload]]]

GPU: Workloads = {
    "resnet": lambda: (ResNet(64, [3, 4, 6, 3]), pictures(128, 3, 224)),
    "gpt": lambda: (Gpt(50304, 1024, 768, 12), tokens(8, 1024, 50304)),
    "encoder": lambda: (Encoder(30528, 768, 12, 12), tokens(32, 256, 30528)),
    "unet": lambda: (Unet(192), pictures(32, 4, 64)),
    "gpt-lengths": lambda: (Gpt(50304, 1024, 768, 12), tokens_of_many_lengths(8, 50304)),
    "llama": lambda: (Llama(32000, 2048, 1024, 2816, 12), tokens(4, 2048, 32000)),
    "llama-1b": lambda: (Llama(32000, 2048, 2048, 5632, 20), tokens(4, 2048, 32000)),
    "convnext": lambda: (ConvNext(96, [3, 3, 9, 3]), pictures(128, 3, 224)),
}
CPU: Workloads = {
    "resnet": lambda: (ResNet(32, [1, 1, 1, 1]), pictures(16, 3, 96)),
    "gpt": lambda: (Gpt(2048, 128, 128, 4), tokens(8, 128, 2048)),
    "encoder": lambda: (Encoder(2048, 128, 4, 4), tokens(8, 128, 2048)),
    "unet": lambda: (Unet(32), pictures(4, 4, 32)),
}

if __name__ == "__main__":
    main(GPU if CUDA else CPU)
