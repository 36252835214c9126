"""RMSNorm backward, in one pass over the data.

A fixed number of programs stride over the rows, each keeping its share of the weight gradient in registers. A second
kernel adds the shares in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import add_shares, load_scale, persistent, row_tile, row_tiling, store_share
from justgoal_kernels.launch import run_triton, scratch

TILE = 2048  # elements per step, unless one row has more
PER_THREAD = 16
WARPS_PER_SM = 16
STAGES = 3


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    grad_output,
    input,
    weight,
    rstd,
    grad_input,
    shares,
    count,
    grad_stride: tl.int64,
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
    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(count, ROWS)
    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows, columns, inside = row_tile(tiles - 1 - step, count, WIDTH, ROWS, COLUMNS)  # the last are still in L2
        grad = tl.load(grad_output + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
        r = tl.load(rstd + rows, rows < count, 0.0)
        normed = x * r
        share += grad * normed
        if grad_input is not None:
            scaled = grad * scale
            mean = tl.sum(scaled * normed, 1, keep_dims=True) / WIDTH
            tl.store(grad_input + rows * WIDTH + columns, (scaled - normed * mean) * r, inside)
    store_share(shares, share, WIDTH)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    count, width = input.shape
    tiling = row_tiling(width, TILE, PER_THREAD)
    programs, stages = persistent(tiling, count, 2 * input.itemsize, WARPS_PER_SM, STAGES)
    shares = None if grad_weight is None else scratch(programs, width)
    run_triton(
        rms_norm_backward,
        programs,
        grad_output,
        input,
        weight,
        rstd,
        grad_input,
        shares,
        count,
        grad_output.stride(0),
        input.stride(0),
        weight_offset,
        STAGES=stages,
        **tiling,
        **pdl_options(),
    )
    add_shares((shares, grad_weight))
