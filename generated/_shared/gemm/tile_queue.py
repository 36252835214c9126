"""The counters from which the clusters of tile_queue.cuh take their tiles."""

import torch
from torch import Tensor

from justgoal_kernels.launch import CudaFile, scratch, target

COUNT = 8
LEAST_WORK = 2**27  # multiply-adds for each SM, which take about 45 us. Less would not hide the launch that clears.

kernels = CudaFile(__file__)


class TileCounters:
    """One launch clears those of up to COUNT GEMMs, which have so many multiply-adds. Short GEMMs get none."""

    def __init__(self, work: int) -> None:
        self.unused: list[Tensor | None] = [None] * COUNT
        if work >= LEAST_WORK * target().sm_count:
            counters = scratch(COUNT, dtype=torch.int32)
            kernels.run("clear_tile_counters", 1, counters, threads=COUNT, overlap=True)
            self.unused = [counters[index:] for index in range(COUNT)]

    def take(self) -> Tensor | None:
        return self.unused.pop(0)
