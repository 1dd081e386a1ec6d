"""Each operation alone, on its edge cases. A case is a line of `operations.txt`, which is Python.

Its last statement is the result. The names in `TENSORS` and each `new(...)` are parameters, so that their gradients are
compared too. `layer(...)` makes a submodule, and `d` is an input whose two axes vary.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import Case
from torch import nn
from torch.utils._pytree import tree_leaves

TENSORS: dict[str, Callable[[], torch.Tensor]] = {
    "x": lambda: torch.randn(3, 4),
    "y": lambda: torch.randn(3, 4),
    "row": lambda: torch.randn(4),
    "s": lambda: torch.tensor(0.7),
    "t": lambda: torch.randn(2, 3, 4),
    "positive": lambda: torch.rand(3, 4) * 3 + 0.1,
    "unit": lambda: torch.rand(3, 4) * 0.9 + 0.05,
    # These lie on the corners of activations, and have ties.
    "ties": lambda: torch.tensor([[-3.0, -1.0, 0.0, 0.0], [1.0, 3.0, 6.0, 6.0], [-2.5, 0.5, 0.5, -2.5]]),
    "large": lambda: torch.tensor([-100.0, -30.0, 30.0, 100.0]),
    "tiny": lambda: torch.tensor([-1e-7, 3e-8, 1e-5, -2e-6]),
    "odd": lambda: torch.tensor([math.nan, math.inf, -math.inf, 2.0]),
    "i": lambda: torch.tensor([[-7, -2, 0, 3], [5, 9, -4, 1], [2, 2, 8, -6]]),
    "j": lambda: torch.tensor([2, -3, 4, -5]),
    "index": lambda: torch.tensor([[2, 0, 1, 1], [0, 0, 2, 1]]),
    "classes": lambda: torch.tensor([3, -100, 0]),
    "m": lambda: torch.tensor([[True, False, True, True], [False] * 4, [True, True, False, False]]),
    "n": lambda: torch.tensor([True, False, False, True]),
    "seq": lambda: torch.randn(2, 4, 9),
    "img": lambda: torch.randn(2, 4, 7, 6),
    "vol": lambda: torch.randn(2, 2, 5, 6, 4),
    "q": lambda: torch.randn(2, 4, 3, 8),
    "k": lambda: torch.randn(2, 4, 4, 8),
    "v": lambda: torch.randn(2, 4, 4, 6),
}


class Line(nn.Module):
    def __init__(self, code: str) -> None:
        super().__init__()
        self.code = code
        self.names = compile(code, "operations.txt", "exec").co_names
        for name in TENSORS.keys() & self.names:
            self.keep(name, TENSORS[name]())

    def keep(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self.add_module(f"kept_{name}", value)
        elif value.is_floating_point():
            self.register_parameter(f"kept_{name}", nn.Parameter(value))
        else:
            self.register_buffer(f"kept_{name}", value)

    def forward(self, d: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        calls = iter(range(100))

        def made_once(make: Callable[[], Any]) -> Any:
            name = str(next(calls))
            if not hasattr(self, f"kept_{name}"):
                self.keep(name, make())
            return getattr(self, f"kept_{name}")

        names = {name: getattr(self, f"kept_{name}") for name in TENSORS.keys() & self.names}
        names |= {"torch": torch, "F": nn.functional, "nn": nn, "math": math, "inf": math.inf, "d": d}
        names["new"] = lambda *shape: made_once(lambda: torch.randn(shape))
        names["layer"] = lambda kind, *sizes, **settings: made_once(lambda: kind(*sizes, **settings))
        names["no_grad"] = lambda work: torch.no_grad()(work)()
        *statements, last = self.code.split("; ")
        exec("\n".join(statements), names)
        results = tree_leaves(eval(last, names))
        # Each element has another weight in the first output, so that a gradient can't be right by luck.
        total = torch.zeros(())
        for result in results:
            if result.requires_grad and "odd" not in self.names:
                weights = torch.ones_like(result).flatten().cumsum(0).mul(0.7).cos() + 1.5
                total = total + (result.flatten() * weights).sum()
        return total, *results


def case(code: str) -> Callable[[], Case]:
    def build() -> Case:
        line = Line(code)
        has_input = "d" in line.names

        def inputs(size: int) -> dict[str, torch.Tensor]:
            return {"d": torch.randn(3 + size, 8 + 4 * size) + 1} if has_input else {}

        line(**inputs(0))
        return Case(line, inputs, {"d": [0, 1]} if has_input else {}, is_architecture=False)

    return build


LINES = (Path(__file__).parent / "operations.txt").read_text().splitlines()
OPERATIONS = {f"operations/{line}": case(line) for line in LINES if line and not line.startswith("#")}
