"""Prints PyTorch's rates under five schedules, given scores and lists of the groups' rates as JSON."""

import json
import sys

import torch
from torch.optim import lr_scheduler as schedules

scores, cases = map(json.loads, sys.argv[1:])


def trace(lrs, make):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in lrs])
    schedule = make(optimizer)
    for score in scores:
        yield from (group["lr"] for group in optimizer.param_groups)
        optimizer.step()
        schedule.step(*[score][: isinstance(schedule, schedules.ReduceLROnPlateau)])


def warm_then_cosine(optimizer):
    parts = [
        schedules.LinearLR(optimizer, 1 / 4, total_iters=3),
        schedules.CosineAnnealingLR(optimizer, len(scores) - 4, eta_min=0.01),
    ]
    return schedules.SequentialLR(optimizer, parts, [4])


makers = [
    lambda optimizer: schedules.CosineAnnealingLR(optimizer, len(scores), eta_min=0.01),
    warm_then_cosine,
    lambda optimizer: schedules.ReduceLROnPlateau(optimizer, "min", 0.5, 1, cooldown=1, min_lr=0.02),
    lambda optimizer: schedules.OneCycleLR(optimizer, [group["lr"] for group in optimizer.param_groups], len(scores)),
    lambda optimizer: schedules.LambdaLR(optimizer, lambda tick: 1 / (tick + 1)),
]
print(json.dumps([[list(trace(lrs, make)) for make in makers] for lrs in cases]))
