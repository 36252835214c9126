"""The launch options of the CUDA kernels on rows.cuh and row_ring.cuh."""

from typing import Any

from torch import Tensor

from justgoal_kernels.launch import cdiv, next_power_of_2, target


def row_group(matrix: Tensor, packs_each: int, block: int, most: int) -> dict[str, Any]:
    """`threads` and the macros of rows.cuh: about `packs_each` packs of 16 bytes per thread, and `block` threads."""
    width = matrix.shape[1]
    group = min(max(cdiv(width * matrix.itemsize // 16, packs_each), 4), most)
    group = next_power_of_2(group) if group <= 32 else 32 * cdiv(group, 32)
    rows = max(block // group, 1)
    return {"threads": group * rows, "INPUT": matrix.dtype, "WIDTH": width, "GROUP": group, "ROWS": rows}


def ring_options(matrix: Tensor, layout: dict[str, Any], matrices: int, statistics: int, stages: int) -> dict[str, Any]:
    """`layout` from `row_group`, with `shared` and the macro STAGES for a `Ring` of rows.cuh."""
    packs = cdiv(matrix.shape[1] * matrix.itemsize // 16, layout["GROUP"])
    stage = layout["threads"] * (16 * packs * matrices + 4 * max(statistics, 1))
    stages = min(stages, (target().shared_memory - 1024) // stage)
    return layout | {"shared": stages * stage, "STAGES": stages}
