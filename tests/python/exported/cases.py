"""Writes a case's archive, its inputs and what PyTorch computes from them, and compares `nilas run` with that."""

import copy
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import nilas
import numpy as np
import safetensors.numpy
import torch
from program import ACCELERATOR, NILAS
from torch import nn
from torch.utils._pytree import tree_leaves

LIMIT = 1e-4


@dataclass
class Case:
    model: nn.Module
    # It takes 0 for the example that is exported, and 1 for a batch of other sizes.
    inputs: Callable[[int], dict[str, torch.Tensor]]
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    is_architecture: bool = True


def results(model: nn.Module, inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """What `nilas run --gradients` should write."""
    model = copy.deepcopy(model).to(dtype)
    inputs = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor.clone() for name, tensor in inputs.items()
    }
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    torch.set_default_dtype(dtype)
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # PyTorch has no grouped product in f64.
    try:
        with patch.object(torch.Tensor, "float", lambda tensor: tensor.to(dtype)):
            outputs = [leaf for leaf in tree_leaves(model(**inputs)) if isinstance(leaf, torch.Tensor)]
    finally:
        torch.set_default_dtype(torch.float32)
    found = {f"output.{number}": output for number, output in enumerate(outputs)}
    if outputs[0].requires_grad:
        outputs[0].sum().backward()
    found |= {f"gradient.{name}": weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    found |= {f"buffer.{name}": buffer for name, buffer in model.named_buffers() if not buffer.equal(before[name])}
    return {name: tensor.detach() for name, tensor in found.items()}


def without_randomness(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
        if hasattr(module, "drop_prob"):
            module.drop_prob = 0.0


def with_varied_weights(model: nn.Module) -> None:
    """A weight that starts as zeros or ones would hide the mistakes that it multiplies."""
    for weight in model.parameters():
        if weight.numel() > 1 and weight.min() == weight.max():
            weight.data += 0.1 * torch.randn_like(weight)


def write(build: Callable[[], Case], folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    case = build()
    without_randomness(case.model)
    with_varied_weights(case.model)
    folder.mkdir(parents=True, exist_ok=True)
    example = case.inputs(0)
    try:
        nilas.export(case.model, example, folder / "model.pt2", dynamic_axes=case.dynamic_axes)
    except Exception:
        if not case.is_architecture:
            raise
        # PyTorch can export some models only at fixed sizes.
        nilas.export(case.model, example, folder / "model.pt2", dynamic_axes=dict.fromkeys(example, ()))
    for size in (1, 0) if example else (0,):
        write_batch(case.model, case.inputs(size), folder / f"batch-{size}")


def write_batch(model: nn.Module, inputs: dict[str, torch.Tensor], folder: Path) -> None:
    def save(tensors: dict[str, torch.Tensor], name: str) -> None:
        arrays = {key: np.array(tensor.numpy(), order="C") for key, tensor in tensors.items()}
        safetensors.numpy.save_file(arrays, folder / f"{name}.safetensors")

    folder.mkdir(exist_ok=True)
    save(inputs, "inputs")
    for mode in ("train", "eval"):
        model.train(mode == "train")
        exact, single = (results(model, inputs, dtype) for dtype in (torch.float64, torch.float32))
        if mode == "eval":
            exact = {name: tensor for name, tensor in exact.items() if name.startswith("output.")}
        save({name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in exact.items()}, mode)
        errors = relative_errors(*({name: tensors[name].numpy() for name in exact} for tensors in (single, exact)))
        (folder / f"{mode}.json").write_text(json.dumps(errors))


def relative_errors(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> dict[str, float]:
    """The relative L2 error of each output and buffer, and of the whole gradient.

    Some parameters' gradients are zero but for rounding, as that of a bias before a norm is. So each one's error is
    relative to its own norm plus a hundredth of the whole gradient's.
    """

    def norm(array: np.ndarray) -> float:
        return float(np.linalg.norm(np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0)))

    gradients = [name for name in expected if name.startswith("gradient.")]
    whole = float(np.linalg.norm([norm(expected[name]) for name in gradients]))
    distances = {}
    for name, wanted in expected.items():
        own = found[name]
        assert own.shape == wanted.shape, f"{name} has the shape {own.shape}, not {wanted.shape}"
        assert own.dtype.kind == wanted.dtype.kind, f"{name} has the type {own.dtype}, not {wanted.dtype}"
        own, wanted = own.astype(np.float64), wanted.astype(np.float64)
        is_finite = np.isfinite(wanted)
        agrees = np.isfinite(own[is_finite]).all() and np.array_equal(
            own[~is_finite], wanted[~is_finite], equal_nan=True
        )
        distances[name] = norm(own[is_finite] - wanted[is_finite]) if agrees else np.inf
    floors = {name: 0.01 * whole for name in gradients}
    errors = {name: distances[name] / (norm(expected[name]) + floors.get(name, 0) or 1) for name in expected}
    errors["the whole gradient"] = float(np.linalg.norm([distances[name] for name in gradients])) / (whole or 1)
    return errors


def compare(folder: Path) -> str:
    """Raises an error unless Nilas agrees with PyTorch, and otherwise describes the worst error."""
    archive = folder / "model.pt2"
    worst, sizes = 0.0, "other sizes too"
    for batch, mode in (("batch-0", "train"), ("batch-1", "train"), ("batch-0", "eval")):
        if not (folder / batch).exists():
            sizes = "fixed sizes"
            continue
        output = folder / "output.safetensors"
        command = [NILAS, "run", archive, f"--accelerator={ACCELERATOR}"]
        command += ["--inputs", folder / batch / "inputs.safetensors", "--output", output]
        run = subprocess.run([*command, "--gradients" if mode == "train" else "--eval"], capture_output=True, text=True)
        if batch == "batch-1" and "was exported with" in run.stderr:
            sizes = "fixed sizes"
            continue
        assert run.returncode == 0, run.stderr
        expected = safetensors.numpy.load_file(folder / batch / f"{mode}.safetensors")
        errors = relative_errors(safetensors.numpy.load_file(output), expected)
        own = json.loads((folder / batch / f"{mode}.json").read_text())
        failures = [
            f"{name} is off by {error:.1e} in {batch}/{mode}, and PyTorch's f32 by {own[name]:.1e}"
            for name, error in errors.items()
            if not error <= max(LIMIT, 2 * own[name])
        ]
        assert not failures, f"{len(failures)} results differ: " + "; ".join(failures[:3] + failures[3:][-1:])
        worst = max(worst, *errors.values())
    return f"{worst:.1e}, {sizes}"
