"""Trains the parameters in parameters.json with each of PyTorch's optimizers, and writes expected.json."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.optim import SGD, Adam, AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

STEPS = int(sys.argv[1])
PARAMETERS = json.loads(Path("parameters.json").read_text())


class Lion(torch.optim.Optimizer):
    """The formula of "Symbolic Discovery of Optimization Algorithms"."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            mean = self.state[weight].get("mean", 0.0)
            weight -= group["lr"] * ((0.9 * mean + 0.1 * weight.grad).sign() + group["weight_decay"] * weight)
            self.state[weight]["mean"] = 0.99 * mean + 0.01 * weight.grad


class Lamb(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            step, mean, square = self.state[weight].get("all", (0, 0.0, 0.0))
            step, mean, square = step + 1, 0.9 * mean + 0.1 * weight.grad, 0.99 * square + 0.01 * weight.grad**2
            change = mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-6)
            weight -= 0.02 * weight.norm() / change.norm() * change
            self.state[weight]["all"] = step, mean, square


def to_torch(values, shape):
    """A matrix becomes [outputs, inputs]. A filter is flattened, since PyTorch's Muon takes only matrices."""
    tensor = torch.tensor(values).reshape(shape)
    return tensor.T.contiguous() if len(shape) == 2 else tensor.flatten(min(1, len(shape) - 1))


def train(make_optimizers, schedule=None, clip=None):
    weights = {own["path"]: to_torch(own["values"], own["shape"]).requires_grad_() for own in PARAMETERS}
    directions = [[to_torch(values, own["shape"]) for values in own["directions"]] for own in PARAMETERS]
    optimizers = make_optimizers(weights)
    schedules = [schedule(optimizer) for optimizer in optimizers if schedule]
    for step in range(STEPS):
        for (path, weight), (first, second) in zip(weights.items(), directions, strict=True):
            target = first * math.cos(step) + second * math.sin(0.7 * step)
            weight.grad = None if path == "rare" and step % 3 else weight.detach() - target
        if clip:
            clip(weights.values())
        for stepped in optimizers + schedules:
            stepped.step()
    pairs = zip(weights.values(), PARAMETERS, strict=True)
    return [(weight.T if len(own["shape"]) == 2 else weight).flatten().tolist() for weight, own in pairs]


def alone(kind, *arguments, **settings):
    return lambda weights: [kind(weights.values(), *arguments, **settings)]


def muon(lr, **settings):
    return lambda weights: [
        Muon([weight for weight in weights.values() if weight.ndim == 2], lr, **settings),
        AdamW([weights["vectors.0"]], 0.02),
    ]


def mixed(weights):
    matrices = [weight for path, weight in weights.items() if path.startswith(("matrices", "rare"))]
    return [AdamW([weights["vectors.0"]], 0.02), Muon(matrices, 0.05), SGD([weights["filter"]], 0.05, 0.9)]


def one_cycle(optimizer):
    return OneCycleLR(optimizer, 0.05, STEPS)


def muon_cases():
    return {
        "muon": train(muon(0.05)),
        "muon rms": train(muon(0.02, nesterov=False, ns_steps=3, momentum=0.8, adjust_lr_fn="match_rms_adamw")),
        "muon unclamped": train(muon(0.05, adjust_lr_fn="spectral_unclamped")),
        "muon among others": train(
            mixed,
            lambda optimizer: CosineAnnealingLR(optimizer, STEPS),
            lambda weights: torch.nn.utils.clip_grad_norm_(weights, 20.0),
        ),
    }


expected = {
    "adamw": train(alone(AdamW, 0.02)),
    "adamw amsgrad": train(alone(AdamW, 0.02, betas=(0.8, 0.9), amsgrad=True)),
    "adam": train(alone(Adam, 0.02, weight_decay=0.3, eps=1e-3)),
    "adam one cycle": train(alone(Adam, 0.02), one_cycle),
    "sgd": train(alone(SGD, 0.05)),
    "sgd dampening": train(alone(SGD, 0.05, momentum=0.9, dampening=0.3, weight_decay=0.1)),
    "sgd nesterov": train(
        alone(SGD, 0.05, momentum=0.8, nesterov=True),
        clip=lambda weights: torch.nn.utils.clip_grad_value_(weights, 0.5),
    ),
    "sgd one cycle": train(alone(SGD, 0.05), one_cycle),
    "lion": train(alone(Lion, 0.0123, 0.2)),
    "lamb": train(alone(Lamb)),
}
expected |= {f"{name} in bf16": weights for name, weights in muon_cases().items()}
# Without bf16's rounding, the comparison can be tight.
with mock.patch.object(torch, "bfloat16", torch.float32):
    expected |= muon_cases()
Path("expected.json").write_text(json.dumps(expected))
