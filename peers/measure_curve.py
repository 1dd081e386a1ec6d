"""Prints how far PyTorch's own f32 training strays from the golden loss curve, which is in f64."""

import statistics

import torch
from icevae_torch import IceVAE
from make_fixtures import loss_curve
from measure_rounding import GOLDEN, TINY
from safetensors.torch import load_file

DRAWS = 100


def curve_error() -> float:
    model = IceVAE(TINY)
    model.load_state_dict(load_file(GOLDEN / "icevae_tiny_weights.safetensors"))
    # About one rounding, as another order of sums would cause.
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    case = load_file(GOLDEN / "icevae_tiny_case.safetensors")
    exact = case["loss_curve"]
    return float((loss_curve(model, case["clip"], case["noise"]) - exact).norm() / exact.norm())


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    errors = [curve_error() for _ in range(DRAWS)]
    print(f"least {min(errors):.1e}, median {statistics.median(errors):.1e}, most {max(errors):.1e}")
