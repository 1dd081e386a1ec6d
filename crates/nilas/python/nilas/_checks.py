"""Finds the ways in which `torch.export` changes a model's training without saying so."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    import torch


@contextmanager
def refusing_python_randomness() -> Iterator[None]:
    def state() -> bytes:
        numpy = sys.modules.get("numpy")
        return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))

    before = state()
    yield
    if state() != before:
        raise ValueError(
            "the model draws from Python's or NumPy's generator, and the graph would repeat that one draw in every "
            "step. Draw with torch.rand, or turn off the augmentation that draws, such as apply_spec_augment"
        )


@contextmanager
def watching_for_custom_backward(model: torch.nn.Module) -> Iterator[set[str]]:
    """Collects the names of the custom functions and backward hooks that the model has or uses."""
    import torch

    for name, parameter in model.named_parameters():
        if parameter._backward_hooks:
            raise ValueError(f"{name} has a hook on its gradient, which an exported graph can't keep")
    modules = model.named_modules()
    found = {f"a hook of {name}" for name, module in modules if module._backward_hooks or module._backward_pre_hooks}
    register_hook = torch.Tensor.register_hook

    # Every call of a custom function makes a context, even a call through a saved reference to its `apply`.
    def new_context(context: Any) -> None:
        found.add(context._forward_cls.__name__)

    def watched_register_hook(tensor: torch.Tensor, hook: Any) -> Any:
        found.add("a tensor's hook")
        return register_hook(tensor, hook)

    with (
        patch.object(torch.autograd.function.BackwardCFunction, "__init__", new_context),
        patch.object(torch.Tensor, "register_hook", watched_register_hook),
    ):
        yield found


def check_gradients(
    model: torch.nn.Module, program: torch.export.ExportedProgram, arguments: dict[str, Any], causes: set[str]
) -> None:
    """Many custom functions only compute the usual gradient faster, so the example decides whether they matter."""
    import torch

    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    expected, found = (_gradients(forward, model, arguments, weights) for forward in (model, program.module()))
    # The smallest gradients are nothing but rounding, so each may also differ by a share of the largest.
    floor = max((gradient.norm() for gradient in expected), default=0.0) * 1e-3
    for name, own, other in zip(weights, expected, found, strict=True):
        limit = max(1e-3, 4 * torch.finfo(own.dtype).eps)
        if (own - other).norm() > limit * (own.norm() + floor):
            raise ValueError(
                f"the exported graph gives {name} another gradient than the model does, since it loses the backward "
                f"pass of {', '.join(sorted(causes))}. Write that with tensor operations, as in x + (y - x).detach()"
            )


def _gradients(
    forward: Callable[..., Any], model: torch.nn.Module, arguments: dict[str, Any], weights: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        outputs = tree_leaves(forward(**tree_map_only(torch.Tensor, torch.clone, arguments)))
        outputs = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
        torch.manual_seed(1)
        total = sum((output * torch.randn(output.shape).to(output)).sum() for output in outputs)
        gradients = tuple(torch.zeros_like(weight) for weight in weights.values())
        if outputs and weights:
            gradients = torch.autograd.grad(total, list(weights.values()), materialize_grads=True)
    for buffer, value in buffers:
        buffer.detach().copy_(value)
    return gradients
