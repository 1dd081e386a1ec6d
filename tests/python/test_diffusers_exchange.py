"""Opens the model `ours`, saves another as `theirs`, and writes what both make of `clip` to `expected`."""

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file, save_file

torch.manual_seed(0)
ours, report = AutoencoderKLWan.from_pretrained("ours", output_loading_info=True)
assert not any(report.values()), report
theirs = AutoencoderKLWan(base_dim=6, z_dim=3, num_res_blocks=2, in_channels=2, out_channels=2)
theirs.save_pretrained("theirs")

clip = load_file("clip")["clip"]
with torch.no_grad():
    outputs = {name: model(clip).sample.contiguous() for name, model in [("ours", ours), ("theirs", theirs)]}
save_file(outputs, "expected")
