"""Times `nilas fit` on exported models, beside the same modules under `torch.compile` with CUDA graphs.

Usage: `python imported.py NILAS [MODEL...]`, with `nilas` on Python's path. `NILAS_ALONE=1` leaves the peer out, and
`NILAS_SETTINGS` has more settings for `nilas fit`, separated by spaces.
"""

import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import nilas
import torch
from icevae_torch import Config, IceVAE, losses
from safetensors.torch import save_file
from torch import Tensor, nn
from zoo_harness import CUDA, measure, repeated
from zoo_side_by_side import main

BATCHES, WARM_UP, LAP, LAPS = 16, 16, 4, 7
Workload = tuple[nn.Module, tuple[Tensor, Tensor]]


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(self.model, x, y)


def classifier(name: str, batch: int) -> Workload:
    import timm

    model = WithLoss(timm.create_model(name), lambda model, x, y: nn.functional.cross_entropy(model(x), y))
    return model, (torch.randn(batch, 3, 224, 224), torch.arange(batch))


def language(name: str, batch: int, length: int, **settings: Any) -> Workload:
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    config.use_cache = False
    tokens = torch.randint(5, 30000, (batch, length))
    return WithLoss(kind(config), lambda model, x, y: model(input_ids=x, labels=y).loss), (tokens, tokens.clone())


def icevae() -> Workload:
    model = IceVAE(Config(6, 96, 16, (1, 2, 4, 4), 2, (False, True, True)))
    clip = torch.rand(1, 6, 9, 448, 304)
    return WithLoss(model, lambda model, x, _: losses(x, *model(x))["loss"]), (clip, torch.zeros(1))


SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": lambda: classifier("resnet50", 128),
    "convnext": lambda: classifier("convnext_tiny", 128),
    "efficientnet": lambda: classifier("efficientnet_b0", 128),
    "regnet": lambda: classifier("regnety_032", 64),
    "vit": lambda: classifier("vit_base_patch16_224", 64),
    "swin": lambda: classifier("swin_tiny_patch4_window7_224", 64),
    "mixer": lambda: classifier("mixer_b16_224", 64),
    "bert": lambda: language("BertForMaskedLM", 32, 256),
    "distilbert": lambda: language("DistilBertForMaskedLM", 32, 256),
    "gpt2": lambda: language("GPT2LMHeadModel", 8, 1024),
    "llama": lambda: language("LlamaForCausalLM", 4, 1024, **SMOL, num_hidden_layers=30, vocab_size=49152),
    "t5": lambda: language("T5ForConditionalGeneration", 32, 256, decoder_start_token_id=0),
    "icevae": icevae,
}


def logging_times(events: bytes) -> list[float]:
    """When each loss was logged. A record of a TensorBoard file starts with its length, a checksum and its time."""
    times: list[float] = []
    while events:
        (length,) = struct.unpack_from("<Q", events)
        if b"\x04loss" in events[12 : 12 + length]:
            times += struct.unpack_from("<d", events, 13)
        events = events[16 + length :]
    return times


def time_nilas(name: str, folder: Path, batch: int) -> None:
    settings = [f"batch_size={batch}", "lr=1e-4", "num_workers=12", *os.environ.get("NILAS_SETTINGS", "").split()]
    of_trainer = {
        "precision": "32-true" if not CUDA else "16-mixed" if name == "icevae" else "bf16-mixed",
        "devices": 1,
        "max_steps": WARM_UP + LAP * LAPS,
        "log_every_n_steps": LAP,
        "enable_checkpointing": "false",
        "enable_progress_bar": "false",
        "enable_model_summary": "false",
        "run_dir": "run",
    }
    settings += [f"trainer.{key}={value}" for key, value in of_trainer.items()]
    command = [os.path.abspath(sys.argv[1]), "fit", "model.pt2", "--data=data.safetensors"]
    subprocess.run([*command, *(f"--set={setting}" for setting in settings)], cwd=folder, stdout=sys.stderr, check=True)
    times = logging_times(next(folder.glob("run/events.*")).read_bytes())[-LAPS - 1 :]
    step_ms = round(statistics.median((b - a) / LAP * 1e3 for a, b in pairwise(times)), 2)
    print(json.dumps({"workload": name, "peer": "nilas", "step_ms": step_ms}), flush=True)


def work(name: str, parent: Connection) -> None:
    def pause() -> None:
        parent.send(None)
        parent.recv()

    torch.set_num_threads(1)
    model, (x, y) = MODELS[name]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        nilas.export(model, (x, y), folder / "model.pt2")
        save_file({"x": torch.cat([x] * BATCHES), "y": torch.cat([y] * BATCHES)}, folder / "data.safetensors")
        pause()
        time_nilas(name, folder, len(x))
    pause()
    if not os.environ.get("NILAS_ALONE") and name != "icevae":
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        measure(name, "graphed", model.to(memory_format=torch.channels_last), repeated(x, y), before_timing=pause)


if __name__ == "__main__":
    main(sys.argv[2:] or list(MODELS), work)
