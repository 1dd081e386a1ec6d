"""A detector like FCOS. Each picture's boxes and their classes are made from its first pixels."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import conv_norm

CLASSES, BOXES = 80, 20


def centres(side: int, device: torch.device) -> Tensor:
    cells = torch.arange(side * side, device=device)
    return (torch.stack([cells % side, cells // side], 1)[None] + 0.5) / side


def area(distances: Tensor) -> Tensor:
    sides = distances[..., :2] + distances[..., 2:]
    return sides[..., :1] * sides[..., 1:]


def assign(picture: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    numbers = picture[:, :1, :BOXES, :5].sigmoid()
    offsets, halves = points[:, :, None] - numbers[..., :2], numbers[..., 2:4] * 0.2
    distances = torch.cat([halves + offsets, halves - offsets], 3)
    is_outside = distances.amin(3, keepdim=True) <= 0
    least, chosen = torch.where(is_outside, 9.0, halves[..., :1] * halves[..., 1:]).min(2, keepdim=True)
    targets = distances.gather(2, chosen.expand(-1, -1, 1, 4))
    classes = (numbers[..., 4:] * (CLASSES - 1)).int().expand(is_outside.shape).gather(2, chosen)
    return targets[:, :, 0].clamp_min(1e-3), classes[:, :, 0], (least[:, :, 0] < 9).float()


class Detector(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths, inner = [3, width // 2, width, 2 * width, 4 * width, 8 * width], 4 * width
        self.stages = nn.ModuleList(
            nn.Sequential(conv_norm(a, b, 3, 2), nn.ReLU(), conv_norm(b, b, 3), nn.ReLU()) for a, b in pairwise(widths)
        )
        self.laterals = nn.ModuleList(nn.Conv2d(channels, inner, 1) for channels in widths[3:])
        layers = ((nn.Conv2d(inner, inner, 3, padding=1), nn.GroupNorm(32, inner), nn.ReLU()) for _ in range(2))
        self.tower = nn.Sequential(*(nn.Sequential(*layer) for layer in layers))
        self.classes, self.distances = (nn.Conv2d(inner, to, 3, padding=1) for to in (CLASSES, 4))

    def predict(self, x: Tensor) -> list[Tensor]:
        features, levels, above = [], [], None
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        for lateral, x in reversed(list(zip(self.laterals, features[2:], strict=True))):
            above = lateral(x) if above is None else lateral(x) + F.interpolate(above, scale_factor=2)
            y = self.tower(above)
            logits, distances = (head(y).flatten(2).mT for head in (self.classes, self.distances))
            levels.append((logits, distances.exp() * 0.1, centres(y.shape[3], y.device)))
        return [torch.cat(parts, 1) for parts in zip(*levels, strict=True)]

    def forward(self, picture: Tensor, _: Tensor) -> Tensor:
        logits, distances, points = self.predict(picture)
        targets, classes, is_positive = assign(picture, points)
        truth = (torch.arange(CLASSES, device=logits.device) == classes) * is_positive
        margins = logits * (truth * 2 - 1)
        focal = (-margins).sigmoid().square() * F.logsigmoid(margins) * (truth * 0.5 - 0.75)
        overlap, hull = area(distances.minimum(targets)), area(distances.maximum(targets))
        union = area(distances) + area(targets) - overlap
        misses = 2 - overlap / union - union / hull
        return (focal.sum() + (misses * is_positive).sum()) / is_positive.sum().clamp_min(1)
