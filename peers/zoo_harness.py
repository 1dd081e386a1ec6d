"""Times a model's training step under Lightning, and prints one line of JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import lightning as L
import torch

LAPS = 5
CUDA = torch.cuda.is_available()
MODES = {"compiled": None, "graphed": "reduce-overhead", "autotuned": "max-autotune"}


class Workload(NamedTuple):
    """The batches are collated and pinned beforehand, so that no loader holds the peer back."""

    batches: list[list[torch.Tensor]]
    warm_up: int = 12
    lap: int = 4


def pinned(*parts: torch.Tensor) -> list[torch.Tensor]:
    return [part.pin_memory() if CUDA else part for part in parts]


def repeated(*parts: torch.Tensor) -> Workload:
    empty = Workload([])
    return Workload([pinned(*parts)] * (empty.warm_up + LAPS * empty.lap))


def pictures(batch: int, channels: int, side: int) -> Workload:
    x = torch.randn(batch, channels, side, side).contiguous(memory_format=torch.channels_last)
    return repeated(x, torch.arange(batch) % 1000)


def tokens(batch: int, length: int, vocabulary: int) -> Workload:
    return repeated(*torch.randint(vocabulary, (2, batch, length)))


def tokens_of_many_lengths(batch: int, vocabulary: int) -> Workload:
    """From 64 to 1,024, and none twice."""
    warm_up, lap = 200, 20
    lengths = (64 + step * 367 % 961 for step in range(warm_up + LAPS * lap))
    return Workload([pinned(*torch.randint(vocabulary, (2, batch, length))) for length in lengths], warm_up, lap)


class Task(L.LightningModule):
    def __init__(self, model: torch.nn.Module, workload: Workload) -> None:
        super().__init__()
        self.model = model
        self.workload = workload
        self.marks: list[float] = []
        self.reserved = 0

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.model(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        timed = index + 1 - self.workload.warm_up
        if timed >= 0 and timed % self.workload.lap == 0:
            if CUDA:
                torch.cuda.synchronize()
                if not self.marks:
                    torch.cuda.empty_cache()
                # Once fit has returned, the weights and the optimizer's state have left the GPU.
                self.reserved = torch.cuda.memory_reserved()
            self.marks.append(time.perf_counter())


def main(workloads: dict[str, Callable[[], tuple[torch.nn.Module, Workload]]]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("peer", choices=["eager", *MODES])
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    model, workload = workloads[args.workload]()
    model.to(memory_format=torch.channels_last)
    if args.peer in MODES:
        model.compile(mode=MODES[args.peer])
    task = Task(model, workload)
    trainer = L.Trainer(
        devices=1,
        precision="bf16-mixed" if CUDA else "32-true",
        max_steps=len(workload.batches),
        benchmark=True,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    start = time.perf_counter()
    trainer.fit(task, torch.utils.data.DataLoader(workload.batches, batch_size=None))
    figures = {
        "workload": args.workload,
        "peer": args.peer,
        "parameters": sum(p.numel() for p in task.parameters()),
        "step_ms": round(statistics.median((b - a) / workload.lap * 1e3 for a, b in pairwise(task.marks)), 2),
        "warm_up_s": round(task.marks[0] - start, 2),
        "reserved_gib": round(task.reserved / 2**30, 2) if CUDA else None,
    }
    print(json.dumps(figures))
