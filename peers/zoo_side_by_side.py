"""Times several of `zoo.py`'s workloads, eager and graphed: `python zoo_side_by_side.py WORKLOAD...`.

Compiling takes most of the time, so each workload has a process and they all compile at once. They are timed one
at a time, while the others wait. The GPU must hold them all together.
"""

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
from zoo import MODELS
from zoo_harness import build, measure


def work(workload: str, parent: Connection) -> None:
    def pause() -> None:
        parent.send(None)
        parent.recv()

    model, data = build(MODELS, workload)
    pause()
    measure(workload, "eager", model, data)
    torch.cuda.empty_cache()
    pause()
    measure(workload, "graphed", model, data, before_timing=pause)


def advance(workers: list[Connection]) -> None:
    """Lets the workers run together until each has paused again or ended."""
    for worker in workers:
        with suppress(ConnectionError):
            worker.send(None)
    wait_for(workers)


def wait_for(workers: list[Connection]) -> None:
    for worker in workers:
        with suppress(EOFError, ConnectionError):
            worker.recv()


def main(workloads: list[str], work: Callable[[str, Connection], None]) -> None:
    context = multiprocessing.get_context("spawn")
    processes, workers = [], []
    for workload in workloads:
        worker, parent = context.Pipe()
        process = context.Process(target=work, args=(workload, parent), name=workload)
        process.start()
        parent.close()
        processes.append(process)
        workers.append(worker)
    wait_for(workers)
    for worker in workers:
        advance([worker])  # The first of the two is timed.
    advance(workers)  # All compile.
    for worker, process in zip(workers, processes, strict=True):
        advance([worker])  # The graphed peer is timed.
        process.join()
    if failed := [process.name for process in processes if process.exitcode != 0]:
        sys.exit(f"error: these workloads failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:], work)
