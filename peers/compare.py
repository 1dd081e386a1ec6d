"""Runs Nilas and its peers one after the other, and prints a table. `cargo xtask bench` starts it.

python compare.py PROGRAMS_DIR [BENCHMARK...]
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from projection import NETWORKS, wait_ms

PEERS = Path(__file__).parent
STRINGS, WORKERS = "3000000", "2"
# What is measured, its unit, Nilas's figure and the peer's.
Row = tuple[str, str, float, float]


class Bench:
    def __init__(self, programs: Path, caches: Path) -> None:
        self.programs = programs
        # Each benchmark starts with every cache of compiled kernels empty.
        names = ["NILAS_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
        self.environment = os.environ | {name: str(caches / name) for name in names}

    def measure(self, command: list[str], on_cpu: bool) -> dict[str, Any]:
        cores = sorted(os.sched_getaffinity(0))[: 2 if on_cpu else None]
        done = subprocess.run(
            command,
            env=self.environment | ({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"} if on_cpu else {}),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            sys.exit(f"error: {' '.join(command)} failed:\n{done.stderr[-2000:]}")
        line = done.stdout.splitlines()[-1]
        print(line, file=sys.stderr, flush=True)
        return json.loads(line)

    def ours(self, program: str, *arguments: str, on_cpu: bool = False) -> dict[str, Any]:
        return self.measure([str(self.programs / program), *arguments], on_cpu)

    def peer(self, script: str, *arguments: str, on_cpu: bool = False) -> dict[str, Any]:
        return self.measure([sys.executable, "-B", str(PEERS / script), *arguments], on_cpu)


def full(bench: Bench) -> Iterator[Row]:
    cold, warm, lean = (bench.ours("icevae", "bench", "full", "--json", *more) for more in ([], [], ["--recompute"]))
    peer = bench.peer("bench_lightning.py", "full", "compiled")
    yield "full, 16-mixed, against compiled", "ms", warm["step_ms"], peer["step_ms"]
    yield "the same with recomputation", "ms", lean["step_ms"], peer["step_ms"]
    yield "peak memory", "GiB", warm["peak_gib"], peer["peak_gib"]
    yield "peak memory with recomputation", "GiB", lean["peak_gib"], peer["peak_gib"]
    yield "twelve steps, empty caches", "s", cold["warm_up_s"], peer["warm_up_s"]
    yield "twelve steps, our caches warm", "s", warm["warm_up_s"], peer["warm_up_s"]


def step(workload: str, rival: str, precision: str, steps: int, *own: str) -> Callable[[Bench], Iterator[Row]]:
    def rows(bench: Bench) -> Iterator[Row]:
        flags, on_cpu = ["--precision", precision, "--steps", str(steps)], workload == "cpu"
        ours = bench.ours("icevae", "bench", workload, "--json", *flags, *own, on_cpu=on_cpu)
        peer = bench.peer("bench_lightning.py", workload, rival, *flags, on_cpu=on_cpu)
        yield f"{workload}, {precision}, against {rival}", "ms", ours["step_ms"], peer["step_ms"]

    return rows


def loader(bench: Bench) -> Iterator[Row]:
    ours = bench.ours("sequences", "--time-loader", "--strings", STRINGS, "--workers", WORKERS, on_cpu=True)
    peer = bench.peer("bench_loader.py", STRINGS, WORKERS, on_cpu=True)
    yield "a string, against DataLoader", "ns", 1e9 / ours["strings_per_s"], 1e9 / peer["strings_per_s"]


def overhead(bench: Bench) -> Iterator[Row]:
    times = bench.ours("overhead", on_cpu=True)
    yield "a tiny step, against a hand-written loop", "µs", times["trainer_us"], times["by_hand_us"]


def resume(bench: Bench) -> Iterator[Row]:
    times = bench.ours("overhead", "resume", on_cpu=True)
    yield "resuming at step one million, against step ten", "ms", times["at_a_million_ms"], times["at_ten_ms"]


def all_reduce(bench: Bench) -> Iterator[Row]:
    ours, peer = bench.ours("overhead", "all-reduce", on_cpu=True), bench.peer("bench_gloo.py", on_cpu=True)
    yield "all-reduce of 100 MB on two ranks, against Gloo", "ms", ours["all_reduce_ms"], peer["all_reduce_ms"]


def sea_ice(bench: Bench) -> Iterator[Row]:
    """These have no peer, and stand beside what a run needs."""
    found = bench.ours("overhead", "sea-ice", on_cpu=True)
    yield "indexing 6 lists of 16,436 days, against 2 s", "s", found["lists_s"], 2
    yield "the same in folders", "s", found["folders_s"], 2
    yield "loading a full clip, against 100 a second", "ms", 1000 / found["clips_per_s"], 10


def overlap(bench: Bench) -> Iterator[Row]:
    alone, rank = bench.ours("icevae", "bench", "full", "--json")["step_ms"], bench.ours("overhead", "overlap")
    yield "full as one of several ranks, with no network, against alone", "ms", rank["step_ms"], alone
    for gpus in (8, 64, 1024):
        for name, rate in NETWORKS.items():
            projected = rank["step_ms"] + wait_ms(rank["megabytes_and_ms_before_the_last"], gpus, rate)
            yield f"projected to {gpus} GPUs, {name} a machine", "ms", projected, alone


def zoo(model: str) -> Callable[[Bench], Iterator[Row]]:
    def rows(bench: Bench) -> Iterator[Row]:
        cold, warm = bench.ours("zoo", model), bench.ours("zoo", model, 'compile = "replay"')
        eager, graphed = (bench.peer("zoo.py", model, peer) for peer in ("eager", "graphed"))
        yield f"{model}, auto, against eager", "ms", cold["step_ms"], eager["step_ms"]
        yield f"{model}, replay, against graphed", "ms", warm["step_ms"], graphed["step_ms"]
        yield "reserved memory", "GiB", warm["reserved_gib"], graphed["reserved_gib"]
        yield "twelve steps, empty caches", "s", cold["warm_up_s"], graphed["warm_up_s"]
        yield "twelve steps, our caches warm", "s", warm["warm_up_s"], graphed["warm_up_s"]

    return rows


def billion(bench: Bench) -> Iterator[Row]:
    bf16, fp8 = (bench.ours("zoo", "llama-1b", f'precision = "{name}-mixed"') for name in ("bf16", "fp8"))
    peer = bench.peer("zoo.py", "llama-1b", "compiled")
    yield "a billion parameters in bf16, against compiled", "ms", bf16["step_ms"], peer["step_ms"]
    yield "the same in FP8, against our bf16", "ms", fp8["step_ms"], bf16["step_ms"]


def cpu_zoo(bench: Bench) -> Iterator[Row]:
    for model in ("gpt", "encoder", "resnet", "unet"):
        stock, tuned = (bench.ours("zoo", name, on_cpu=True) for name in (model, f"{model}-tuned"))
        peer = bench.peer("zoo.py", model, "eager", on_cpu=True)
        yield f"{model} on a CPU, drop-in layers, against eager", "ms", tuned["step_ms"], peer["step_ms"]
        yield "the same with Burn's layers", "ms", stock["step_ms"], peer["step_ms"]


def lengths(bench: Bench) -> Iterator[Row]:
    # The peer is faster without cuDNN's attention, which makes a plan for each new length.
    bench.environment["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    ours, peer = bench.ours("zoo", "gpt-lengths"), bench.peer("zoo.py", "gpt-lengths", "eager")
    yield "gpt with a new length in each batch, against eager", "ms", ours["step_ms"], peer["step_ms"]
    yield "reserved memory", "GiB", ours["reserved_gib"], peer["reserved_gib"]


def experts(bench: Bench) -> Iterator[Row]:
    # Its sizes change at every step, so it is never replayed.
    ours, peer = bench.ours("zoo", "moe"), bench.peer("zoo.py", "moe", "eager")
    yield "moe, auto, against eager", "ms", ours["step_ms"], peer["step_ms"]


ZOO = [
    *("gpt", "encoder", "unet", "resnet", "llama", "convnext", "tabular", "lora", "graph", "long", "dlrm", "swin"),
    *("unet3d", "lstm", "deeplab", "ssm", "detector", "fno", "gpt+f32", "gpt+recompute", "resnet+sgd", "gpt+muon"),
]
ON_GPU = {
    "full": full,
    "bf16": step("full", "compiled", "bf16-mixed", 20),
    "small": step("small", "graphed", "16-mixed", 200, "--compile", "replay"),
    "overlap": overlap,
    **{model: zoo(model) for model in ZOO},
    "llama-1b": billion,
    "gpt-lengths": lengths,
    "moe": experts,
}
ON_CPU = {
    "cpu": step("cpu", "eager", "32-true", 20),
    "cpu-zoo": cpu_zoo,
    "loader": loader,
    "overhead": overhead,
    "resume": resume,
    "all-reduce": all_reduce,
    "sea-ice": sea_ice,
}


def main() -> None:
    programs, *names = sys.argv[1:]
    if missing := [package for package in ("torch", "lightning") if not find_spec(package)]:
        sys.exit(f"error: {sys.executable} lacks {' and '.join(missing)}; install them, or set NILAS_PYTHON")
    import torch

    known = (ON_GPU if torch.cuda.is_available() else {}) | ON_CPU
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"error: this machine can't run {', '.join(unknown)}; it can run {', '.join(known)}")
    lines = ["| Benchmark | Nilas | Peer | Peer over Nilas |", "|---|---|---|---|"]
    for name in names or known:
        with tempfile.TemporaryDirectory() as caches:
            for title, unit, ours, peer in known[name](Bench(Path(programs), Path(caches))):
                lines.append(f"| {title} | {ours:.4g} {unit} | {peer:.4g} {unit} | {peer / ours:.2f} |")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"PyTorch {torch.__version__}, {gpu}\n", *lines, sep="\n")


if __name__ == "__main__":
    main()
