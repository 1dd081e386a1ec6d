"""Compares imported models with PyTorch: `NILAS=PROGRAM python check.py [NAME...]`, with `nilas` on Python's path.

A name picks the cases that start with it, such as `timm/` or `operations/`. With none, all cases run.
"""

import argparse
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha1
from itertools import repeat
from pathlib import Path

import torch
from architectures import ARCHITECTURES
from cases import compare, write
from operations import OPERATIONS

CASES = OPERATIONS | ARCHITECTURES


def passes(name: str, keep: Path | None) -> bool:
    torch.set_num_threads(1)
    # Among a model's many ReLUs, one may have an input that is zero but for rounding, which changes the gradient. So a
    # model gets two more seeds. A mistake in a translation fails with all of them.
    for seed in range(3 if name in ARCHITECTURES else 1):
        with tempfile.TemporaryDirectory() as scratch:
            folder = (keep or Path(scratch)) / (name if name in ARCHITECTURES else sha1(name.encode()).hexdigest())
            folder = folder.with_suffix(f".{seed}") if seed else folder
            try:
                if not (folder / "batch-0/eval.json").exists():
                    write(CASES[name], folder, seed)
                print(f"{name}: ok with seed {seed} ({compare(folder)})", flush=True)
                return True
            except Exception as error:
                print(f"{name}: FAILED with seed {seed}: {type(error).__name__}: {str(error)[:1500]}", flush=True)
                if "results differ: gradient" not in str(error):
                    break
    return False


def check(*prefixes: str, keep: Path | None = None) -> None:
    warnings.simplefilter("ignore")
    names = [name for name in CASES if name.startswith(prefixes)]
    assert names, f"no case starts with {prefixes}"
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(passes, names, repeat(keep)))
    print(f"{passed} of {len(names)} cases passed")
    sys.exit(passed < len(names))


def each_operation_matches_pytorch() -> None:
    check("operations/")


def some_architectures_match_pytorch() -> None:
    check("timm/vit_tiny", "timm/resnet18", "transformers/Bert", "transformers/Llama", "torch/Transformer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the exported cases for later runs")
    arguments = parser.parse_args()
    check(*arguments.names, keep=arguments.keep)
