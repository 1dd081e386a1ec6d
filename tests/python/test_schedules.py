"""Prints PyTorch's rates under three schedules, for the scores given as JSON."""

import json
import sys

import torch
from torch.optim import lr_scheduler as schedules

scores = json.loads(sys.argv[1])


def trace(make, follows_scores=False):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    schedule = make(optimizer)
    for score in scores:
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step(*[score][:follows_scores])


def warm_then_cosine(optimizer):
    parts = [
        schedules.LinearLR(optimizer, 1 / 4, total_iters=3),
        schedules.CosineAnnealingLR(optimizer, len(scores) - 4),
    ]
    return schedules.SequentialLR(optimizer, parts, [4])


traces = [
    trace(lambda optimizer: schedules.CosineAnnealingLR(optimizer, len(scores), eta_min=0.01)),
    trace(warm_then_cosine),
    trace(lambda optimizer: schedules.ReduceLROnPlateau(optimizer, "min", 0.5, 1, cooldown=1, min_lr=0.02), True),
]
print(json.dumps([list(rates) for rates in traces]))
