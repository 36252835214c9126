"""The backward of a residual addition and RMSNorm, in one pass over the data.

A fixed number of programs stride over the rows, last first. Each adds the norm's gradient to the total's own, and
keeps its share of the weight's gradient in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import (
    add_shares,
    load_scale,
    persistent,
    row_stride,
    row_tile,
    row_tiling,
    store_share,
)
from justgoal_kernels.launch import run_triton, scratch

TILE = 2048  # elements per step, unless one row has more
PER_THREAD = 16
WARPS_PER_SM = 16
STAGES = 3


@triton.jit(do_not_specialize=["count"])
def add_rms_norm_backward(
    grad_output,
    grad_total,
    total,
    weight,
    rstd,
    outputs,
    shares,
    count,
    output_stride: tl.int64,
    total_stride: tl.int64,
    stride: tl.int64,
    offset,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL, LET_NEXT_START=True)
    scale = load_scale(weight, tl.arange(0, COLUMNS)[None, :], offset, WIDTH)
    share, tiles = tl.zeros((ROWS, COLUMNS), tl.float32), tl.cdiv(count, ROWS)
    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows, columns, inside = row_tile(tiles - 1 - step, count, WIDTH, ROWS, COLUMNS)
        result = tl.zeros((ROWS, COLUMNS), tl.float32)
        if grad_total is not None:
            result = tl.load(grad_total + rows * total_stride + columns, inside, 0.0).to(tl.float32)
        if grad_output is not None:
            r = tl.load(rstd + rows, rows < count, 0.0)
            grad = tl.load(grad_output + rows * output_stride + columns, inside, 0.0).to(tl.float32)
            normed = tl.load(total + rows * stride + columns, inside, 0.0).to(tl.float32) * r
            share += grad * normed
            grad *= scale
            result += (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / WIDTH)) * r
        for index in tl.static_range(len(outputs)):
            tl.store(outputs[index] + rows * WIDTH + columns, result, inside)
    store_share(shares, share, WIDTH)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    grad_input: Tensor | None,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    matrices, tiling = (grad_output, grad_total, total), row_tiling(total.shape[1], TILE, PER_THREAD)
    programs, stages = persistent(tiling, len(total), 3 * total.itemsize, WARPS_PER_SM, STAGES)
    shares = None if grad_weight is None else scratch(programs, total.shape[1])
    outputs = [output for output in (grad_input, grad_residual) if output is not None]
    run_triton(
        add_rms_norm_backward,
        programs,
        *matrices,
        weight,
        rstd,
        outputs,
        shares,
        len(total),
        *map(row_stride, matrices),
        weight_offset,
        STAGES=stages,
        **tiling,
        **pdl_options(),
    )
    add_shares((shares, grad_weight))
