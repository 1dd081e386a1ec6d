"""Times a model's training step under Lightning, and prints one line of JSON."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import lightning as L
import torch

LAPS = 5
CUDA = torch.cuda.is_available()
MODES = {"compiled": None, "graphed": "reduce-overhead", "autotuned": "max-autotune"}
VARIANTS = ["f32", "recompute", "read", "sgd", "muon"]


class Data(NamedTuple):
    """The batches are collated and pinned beforehand, so that no loader holds the peer back."""

    batches: list[list[torch.Tensor]]
    warm_up: int = 12
    lap: int = 4


Models = dict[str, Callable[[], tuple[torch.nn.Module, Data]]]


def pinned(*parts: torch.Tensor) -> list[torch.Tensor]:
    return [part.pin_memory() if CUDA else part for part in parts]


def repeated(*parts: torch.Tensor) -> Data:
    empty = Data([])
    return Data([pinned(*parts)] * (empty.warm_up + LAPS * empty.lap))


def pictures(batch: int, channels: int, side: int) -> Data:
    x = torch.randn(batch, channels, side, side)
    # A cube is a volume, whose second axis is its depth.
    if channels != side:
        x = x.contiguous(memory_format=torch.channels_last)
    return repeated(x, torch.arange(batch) % 1000)


def tokens(batch: int, length: int, vocabulary: int) -> Data:
    return repeated(*torch.randint(vocabulary, (2, batch, length)))


def tokens_of_many_lengths(batch: int, vocabulary: int) -> Data:
    """Each batch has a new length, from 64 to 1,024."""
    warm_up, lap = 200, 20
    lengths = (64 + step * 367 % 961 for step in range(warm_up + LAPS * lap))
    return Data([pinned(*torch.randint(vocabulary, (2, batch, length))) for length in lengths], warm_up, lap)


class Task(L.LightningModule):
    def __init__(
        self, model: torch.nn.Module, data: Data, variants: list[str], before_timing: Callable[[], None] | None
    ) -> None:
        super().__init__()
        self.model = model
        self.data = data
        self.variants = variants
        self.before_timing = before_timing
        self.muon: torch.optim.Optimizer | None = None
        self.marks: list[float] = []
        self.paused_s = 0.0
        self.reserved = 0

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.model(*batch)
        self.log("loss", loss)
        if "read" in self.variants:
            loss.item()
        return loss

    def configure_optimizers(self) -> Any:
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if "muon" in self.variants:
            # Lightning steps only one optimizer by itself, so on_train_batch_end steps this one.
            hidden = [name for name, p in trained.items() if p.ndim == 2 and name.startswith("blocks")]
            self.muon = torch.optim.Muon([trained.pop(name) for name in hidden], lr=0.01)
        if "sgd" in self.variants:
            return torch.optim.SGD(trained.values(), lr=0.01, momentum=0.9, fused=True)
        return torch.optim.AdamW(trained.values(), lr=1e-4, fused=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if self.muon:
            self.muon.step()
            self.muon.zero_grad()
        timed = index + 1 - self.data.warm_up
        if timed == -self.data.lap and self.before_timing:
            if CUDA:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            start = time.perf_counter()
            self.before_timing()
            self.paused_s = time.perf_counter() - start
        if timed >= 0 and timed % self.data.lap == 0:
            if CUDA:
                torch.cuda.synchronize()
                if not self.marks:
                    torch.cuda.empty_cache()
                # Once fit has returned, the weights and the optimizer's state have left the GPU.
                self.reserved = torch.cuda.memory_reserved()
            self.marks.append(time.perf_counter())


def build(models: Models, workload: str) -> tuple[torch.nn.Module, Data]:
    name, *variants = workload.split("+")
    if name not in models:
        sys.exit(f"error: there is no model {name} for this machine; it has {', '.join(models)}")
    for variant in variants:
        if variant not in VARIANTS:
            sys.exit(f"error: there is no variant +{variant}; use +{', +'.join(VARIANTS)}")
        if variant in ("recompute", "muon") and not name.startswith("gpt"):
            sys.exit(f"error: only gpt has the variant +{variant}")
    model, data = models[name]()
    if "recompute" in variants:
        model.recomputes = True
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
        if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            layer.to(memory_format=torch.channels_last_3d)
    return model, data


def measure(
    workload: str, peer: str, model: torch.nn.Module, data: Data, before_timing: Callable[[], None] | None = None
) -> None:
    """`before_timing` is called one lap before the warm-up ends, and its time isn't counted."""
    torch.set_float32_matmul_precision("high")
    if peer in MODES:
        model.compile(mode=MODES[peer])
    variants = workload.split("+")[1:]
    task = Task(model, data, variants, before_timing)
    trainer = L.Trainer(
        devices=1,
        precision="bf16-mixed" if CUDA and "f32" not in variants else "32-true",
        max_steps=len(data.batches),
        benchmark=True,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    start = time.perf_counter()
    trainer.fit(task, torch.utils.data.DataLoader(data.batches, batch_size=None))
    figures = {
        "workload": workload,
        "peer": peer,
        "parameters": sum(p.numel() for p in task.parameters()),
        "step_ms": round(statistics.median((b - a) / data.lap * 1e3 for a, b in pairwise(task.marks)), 2),
        "warm_up_s": round(task.marks[0] - start - task.paused_s, 2),
        "reserved_gib": round(task.reserved / 2**30, 2) if CUDA else None,
    }
    print(json.dumps(figures), flush=True)


def main(models: Models) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("peer", choices=["eager", *MODES])
    args = parser.parse_args()
    measure(args.workload, args.peer, *build(models, args.workload))
