"""RMSNorm backward, in one pass over the data.

A fixed number of programs stride over the rows, each keeping its share of the weight gradient in registers. A second
kernel adds the shares in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, scratch, target

TILE = 2048  # elements per step, unless one row has more
PER_THREAD = 16
WARPS_PER_SM = 16
STAGES = 3


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    grad_output, input, weight, rstd, grad_input, shares, count, grad_stride: tl.int64, stride: tl.int64, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    scale = 1.0
    if weight is not None:
        scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset
    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < WIDTH)
        grad = tl.load(grad_output + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
        r = tl.load(rstd + rows, rows < count, 0.0)
        normed = x * r
        share += grad * normed
        if grad_input is not None:
            scaled = grad * scale
            mean = tl.sum(scaled * normed, 1, keep_dims=True) / WIDTH
            tl.store(grad_input + rows * WIDTH + columns, (scaled - normed * mean) * r, inside)
    if shares is not None:
        tl.store(shares + tl.program_id(0) * WIDTH + columns, tl.sum(share, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def rms_norm_add_shares(shares, grad_weight, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(shares + rows * WIDTH + columns[None, :], (rows < count) & (columns[None, :] < WIDTH), 0.0)
    tl.store(grad_weight + columns, tl.sum(total, 0), columns < WIDTH)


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
    columns = next_power_of_2(width)
    rows = max(TILE // columns, 1)
    warps = min(rows * columns // (32 * PER_THREAD), 16)
    per_sm = max(WARPS_PER_SM // warps, 1)
    programs = min(cdiv(count, rows), per_sm * target().sm_count)
    stages = min(STAGES, 1 + (target().shared_memory // per_sm - 8192) // (2 * rows * columns * input.itemsize))
    shares = None if grad_weight is None else scratch(programs, width)
    run_triton(
        rms_norm_backward, programs, grad_output, input, weight, rstd, grad_input, shares,
        count, grad_output.stride(0), input.stride(0), weight_offset,
        WIDTH=width, ROWS=rows, COLUMNS=columns, STAGES=stages, num_warps=warps,
    )  # fmt: skip
    if grad_weight is not None:
        run_triton(
            rms_norm_add_shares, cdiv(width, 16), shares, grad_weight, programs,
            WIDTH=width, ROWS=256, COLUMNS=16, num_warps=8,
        )  # fmt: skip
