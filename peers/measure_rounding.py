"""Writes ../golden/rounding.json: the errors of the golden case's gradients under PyTorch's own autocast."""

import json
import statistics
from pathlib import Path

import torch
from icevae_torch import Config, IceVAE, losses
from safetensors.torch import load_file

GOLDEN = Path(__file__).parent.parent / "golden"
TINY = Config(
    channels=2, dim=4, z_dim=2, dim_mult=(1, 2, 2, 4), num_res_blocks=1, temperal_downsample=(False, True, True)
)
LOSS_SCALE = 1024.0
DRAWS = 20


def gradient_errors(dtype: torch.dtype) -> dict[str, float]:
    """The relative errors of the parameters' gradients, taken as the golden test takes them."""
    model = IceVAE(TINY)
    model.load_state_dict(load_file(GOLDEN / "icevae_tiny_weights.safetensors"))
    # Far below the errors that are measured, but enough to have other values round the other way.
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-6 * torch.randn_like(parameter)
    case = load_file(GOLDEN / "icevae_tiny_case.safetensors")
    with torch.autocast("cpu", dtype=dtype):
        recon, mu, log_var = model(case["clip"], case["noise"])
    # This target leaves the signs of the L1 loss's terms as they were in f64.
    target = recon.float().detach() - case["recon"] + case["clip"]
    (losses(target, recon.float(), mu.float(), log_var.float())["loss"] * LOSS_SCALE).backward()
    errors = []
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None
        exact = case[f"grad.{name}"]
        errors.append(float((parameter.grad / LOSS_SCALE - exact).norm() / exact.norm()))
    return {"median": statistics.median(errors), "worst": max(errors)}


def ranges(dtype: torch.dtype) -> dict[str, list[float]]:
    """The least and the most of each figure, over draws of the weights' last bits."""
    draws = [gradient_errors(dtype) for _ in range(DRAWS)]
    return {name: [pick(draw[name] for draw in draws) for pick in (min, max)] for name in draws[0]}


if __name__ == "__main__":
    torch.manual_seed(0)
    measured = {"F16": ranges(torch.float16), "BF16": ranges(torch.bfloat16)}
    (GOLDEN / "rounding.json").write_text(json.dumps({"torch": torch.__version__} | measured) + "\n")
