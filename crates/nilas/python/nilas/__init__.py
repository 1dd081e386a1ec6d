"""Exports a PyTorch module as an archive that the `nilas` program trains."""

from __future__ import annotations

import inspect
import io
import os
import shutil
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ._checks import check_gradients, refusing_python_randomness, watching_for_custom_backward

if TYPE_CHECKING:
    import torch

__all__ = ["export"]

# The version of what `export` adds to PyTorch's archive.
_FORMAT_VERSION = "1"


def export(
    model: torch.nn.Module,
    example: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Saves the model's weights with two graphs: one in training mode, and one in evaluation mode.

    `example` is one batch of at least two samples: a tensor, a tuple of positional arguments, or a mapping of keyword
    arguments, such as a tokenizer gives. The model's mode and buffers are left as they were.

    The first axis of each input may vary later, and so may the second axis of integer and Boolean inputs, which is a
    length of tokens. `dynamic_axes` gives other axes for the inputs that it names, as in `{"audio": [0, 1]}`. An axis
    stays fixed if the model needs that; `nilas inspect` shows which ones do.

    It raises a `ValueError` if the graph would train otherwise than the model does: because the model draws from
    Python's or NumPy's generator, or because a custom `autograd.Function` or a backward hook changes its gradients.
    """
    import torch

    arguments = _by_name(model, example)
    shapes = _dynamic_shapes(arguments, dynamic_axes or {})
    modes = {module: module.training for module in model.modules()}
    try:
        _start_training(model)
        with _inference_mode_as_no_grad():
            with refusing_python_randomness(), watching_for_custom_backward(model) as custom_backward:
                training = torch.export.export(model, (), arguments, dynamic_shapes=shapes)
            if custom_backward:
                check_gradients(model, training, arguments, custom_backward)
            evaluation = torch.export.export(model.eval(), (), arguments, dynamic_shapes=shapes)
    finally:
        for module, mode in modes.items():
            module.training = mode

    draft = f"{os.fspath(path)}.partial"
    try:
        with open(draft, "wb") as file:
            # The example is data, which doesn't belong in a model's file.
            training.example_inputs = evaluation.example_inputs = None
            torch.export.save(training, file)
        _add_evaluation_graph(draft, evaluation)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def _start_training(model: torch.nn.Module) -> None:
    """As in Lightning, a part that is in evaluation mode stays so. A model that is wholly in that mode is switched."""
    if not model.training:
        model.train()
    names = [name for name, module in model.named_modules() if not module.training]
    if outermost := [name for name in names if name.rpartition(".")[0] not in names]:
        warnings.warn(
            f"these modules are in evaluation mode, and will train without dropout or batch statistics: {outermost}. "
            "If that isn't intended, call model.train() before nilas.export",
            stacklevel=3,
        )


@contextmanager
def _inference_mode_as_no_grad() -> Iterator[None]:
    """`torch.export` ignores `inference_mode`, so a teacher under it would be trained. It does record `no_grad`."""
    import torch

    def enter(block: Any) -> None:
        block.stand_in = torch.no_grad() if block.mode else nullcontext()
        block.stand_in.__enter__()

    def leave(block: Any, *error: Any) -> None:
        block.stand_in.__exit__(*error)

    with patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave):
        yield


def _by_name(model: torch.nn.Module, example: Any) -> dict[str, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    values = example if isinstance(example, (tuple, list)) else (example,)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(names) < len(values):
        raise TypeError(
            f"the example has {len(values)} arguments, and forward has names for only {names}. "
            "A LightningModule needs a forward that does what its training_step does"
        )
    return dict(zip(names, values, strict=False))


def _dynamic_shapes(arguments: dict[str, Any], dynamic_axes: Mapping[str, Sequence[int]]) -> Any:
    import torch
    from torch.utils._pytree import tree_leaves

    if unknown := dynamic_axes.keys() - arguments.keys():
        raise ValueError(f"dynamic_axes names {sorted(unknown)}, and the inputs are {list(arguments)}")
    shapes = torch.export.ShapesCollection()
    for name, argument in arguments.items():
        for tensor in tree_leaves(argument):
            if isinstance(tensor, torch.Tensor):
                usual = range(min(tensor.dim(), 1 if tensor.is_floating_point() else 2))
                shapes[tensor] = dict.fromkeys(dynamic_axes.get(name, usual), torch.export.Dim.AUTO)
    return shapes


def _add_evaluation_graph(path: str, evaluation: torch.export.ExportedProgram) -> None:
    """Copies the program's graph and constants into the archive. The weights are those that it already has."""
    import torch

    saved = io.BytesIO()
    torch.export.save(evaluation, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(f"{root}/nilas/version", _FORMAT_VERSION)
        for entry in source.namelist():
            name = entry.partition("/")[2]
            if name.startswith(("models/", "data/constants/")):
                with source.open(entry) as old, archive.open(f"{root}/nilas/evaluation/{name}", "w") as new:
                    shutil.copyfileobj(old, new)
