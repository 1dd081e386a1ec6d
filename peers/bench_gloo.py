"""Times Gloo's all-reduce of 100 MB between two local ranks. Prints one line of JSON."""

import json
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

VALUES, ROUNDS = 25_000_000, 21


def rank_main(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    values, times = torch.ones(VALUES), []
    for _ in range(ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(values)
        times.append(time.perf_counter() - start)
    assert values[-1] == 2**ROUNDS
    if rank == 0:
        print(json.dumps({"all_reduce_ms": round(1e3 * statistics.median(times), 1)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(rank_main, args=(f"{folder}/store",), nprocs=2)
