"""Eager PyTorch on a cache that it writes in place."""

import torch

from benchmarks.harness.calling import Call
from benchmarks.tasks.kernels import CacheWrite


def write_cache(task: CacheWrite) -> Call:
    cache, writes = torch.from_numpy(task.empty_cache()), task.writes()

    def write() -> torch.Tensor:
        position, row = next(writes)
        cache[:, position] = torch.from_numpy(row)
        return cache[:, position - 1]

    return write
