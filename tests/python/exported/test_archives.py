"""What the `nilas` program accepts as a model, and how it refuses the rest."""

import json
import os
import random
import resource
import subprocess
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import TestCase

import nilas
import numpy as np
import torch
from program import NILAS, fails, run
from safetensors.torch import load_file, save_file
from test_training import prepared
from torch import nn
from torch.testing import assert_close

RUN = "run model.pt2 --inputs data.safetensors --output out.safetensors"


class Unsupported(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.special.bessel_j0(x)
        return torch.linalg.matrix_exp(x)


def unsupported_operations_are_listed_with_their_lines() -> None:
    nilas.export(Unsupported(), torch.ones(2, 3, 3), "model.pt2")
    words = ["special_bessel_j0", "test_archives.py:", "x = torch.special.bessel_j0(x)", "linalg_matrix_exp"]
    text = run("inspect model.pt2")
    assert all(word in text for word in [*words, "x: floats [any, 3, 3]"]), text
    fails(words, RUN)


def a_plain_export_runs_in_its_own_mode_only() -> None:
    model, data = prepared()
    program = torch.export.export(model, (data["x"], data["labels"]))
    expected = model(**data)["loss"]
    for saved in (program, program.run_decompositions({})):
        torch.export.save(saved, "model.pt2")
        run(RUN)
        assert_close(load_file("out.safetensors")["output.0"], expected)
        words = ["only in training mode", "batch_norm", "nilas.export"]
        fails(words, "validate model.pt2 --data data.safetensors", "batch_size=64")
    fails(["batches of exactly 64"], "fit model.pt2 --data data.safetensors", "trainer.max_epochs=1")


class Branch(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 2 if x.shape[1] > 4 else x


def other_sizes_than_the_graph_allows_are_refused() -> None:
    nilas.export(Branch(), torch.ones(2, 6), "model.pt2", dynamic_axes={"x": [0, 1]})
    save_file({"x": torch.ones(1, 9)}, "data.safetensors")
    run(RUN)
    assert load_file("out.safetensors")["output.0"].equal(torch.full((1, 9), 2.0))
    save_file({"x": torch.ones(2, 3)}, "data.safetensors")
    fails(["axis 1 of x is at least 5", "[2, 3]"], RUN)


class Scaled(torch.autograd.Function):
    """It doubles its input, and multiplies the gradient by any factor."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return 2 * x

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.factor, None


class Then(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(self.layers(x))


def a_model_that_would_train_otherwise_is_not_exported() -> None:
    def clipped(x: torch.Tensor) -> torch.Tensor:
        x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return x

    hooked, masked = Then(torch.tanh), Then(torch.tanh)
    hooked.layers[0].register_full_backward_pre_hook(lambda _, gradients: (-gradients[0],))
    masked.layers[0].weight.register_hook(torch.tril)
    for model, words in [
        (Then(lambda x: Scaled.apply(x, -2.0)), "Scaled"),
        (Then(clipped), "hook"),
        (hooked, "hook of layers.0"),
        (masked, "layers.0.weight"),
        (Then(lambda x: x * random.random()), "torch.rand"),
        (Then(lambda x: x * np.random.rand()), "torch.rand"),
    ]:
        with TestCase().assertRaisesRegex(ValueError, words):
            nilas.export(model, torch.randn(8, 3), "model.pt2")
    assert not Path("model.pt2").exists()
    model = Then(lambda x: Scaled.apply(x, 2.0))
    nilas.export(model, torch.randn(8, 3), "model.pt2")
    assert model.layers[1].num_batches_tracked == 0 and model.layers[0].weight.grad is None


def places(tree: Any) -> list[tuple[Any, Any]]:
    """Each container in a JSON value, with each of its keys."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else []
    return [place for key in keys for place in [(tree, key), *places(tree[key])]]


def mutated(text: bytes, draws: random.Random) -> bytes:
    tree = json.loads(text)
    numbers = [(parent, key) for parent, key in places(tree) if type(parent[key]) in (int, float)]
    for _ in range(draws.choice([1, 1, 2, 5])):
        if numbers and draws.random() < 0.6:
            parent, key = draws.choice(numbers)
            parent[key] = draws.choice([0, 1, 2, 3, 7, -1, -2, 10**5, 2**31 - 1, 2**32, 2**63 - 1, -(2**63)])
        else:
            parent, key = draws.choice(places(tree) or [([0], 0)])
            alike = [own[name] for own, name in places(tree) if name == key] or [None]
            parent[key] = json.loads(json.dumps(draws.choice([*alike, [], ""])))
    return json.dumps(tree).encode()


def limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))


def a_damaged_archive_is_an_error() -> None:
    """Each entry's checksum would stop a byte fuzzer, so this also changes the JSON and packs it properly."""
    prepared()
    whole = Path("model.pt2").read_bytes()
    with zipfile.ZipFile("model.pt2") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    weight = max((name for name in entries if "/weights/weight" in name), key=lambda name: len(entries[name]))
    for damaged in (b"", whole[: len(whole) // 2], whole.replace(entries[weight], entries[weight][::-1])):
        Path("model.pt2").write_bytes(damaged)
        fails(["model.pt2", "damaged"], RUN)
    torch.save({}, "model.pt2")
    fails(["torch.save", "nilas.export"], RUN)

    first, _, last = os.environ.get("NILAS_TEST_ARCHIVES", "0..150").partition("..")
    names = [name for name in entries if name.endswith(".json") and len(entries[name]) > 100]
    for seed in range(int(first), int(last)):
        draws = random.Random(seed)
        chosen = draws.choice(names)
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, contents in entries.items():
                archive.writestr(name, mutated(contents, draws) if name == chosen else contents)
        arguments = [NILAS, *RUN.split(), "--eval" if "evaluation" in chosen else "--gradients"]
        outcome = subprocess.run(arguments, capture_output=True, text=True, timeout=60, preexec_fn=limit_memory)
        assert outcome.returncode in (0, 1, 2) and "panicked" not in outcome.stderr, f"seed {seed}: {outcome}"
