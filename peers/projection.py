"""Projects a step's time to many GPUs, from when its gradients leave on one."""

import math

# The bytes a second that an all-reduce is assumed to keep up on its slowest link.
NVLINK = 300e9
NETWORKS = {"100 Gb/s": 11e9, "400 Gb/s": 45e9}
SECONDS_A_HOP = 10e-6
GPUS_A_MACHINE = 8


def wait_ms(buckets: list[list[float]], gpus: int, network: float) -> float:
    """How long the last sum ends after its bucket left. Each bucket is megabytes, and ms before the last."""
    rate = NVLINK if gpus <= GPUS_A_MACHINE else network
    link_free_at = -math.inf
    for megabytes, early in buckets:
        seconds = 2 * (gpus - 1) / gpus * megabytes * 1e6 / rate + 2 * math.log2(gpus) * SECONDS_A_HOP
        link_free_at = max(link_free_at, -early) + seconds * 1e3
    return link_free_at
