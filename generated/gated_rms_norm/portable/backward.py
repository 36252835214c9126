"""The backward of RMSNorm times an activated gate, in one pass that takes the norm again.

Programs stride over the tiles of rows, the last ones first, and keep their shares of the weight's gradient in
registers. A second kernel adds the shares in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import sigmoid
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import add_shares, load_scale, persistent, row_tile, row_tiling, store_share
from justgoal_kernels.launch import run_triton, scratch

TILE = 4096
PER_THREAD = 16
STAGES = 3
WARPS_PER_SM = 8


@triton.jit(do_not_specialize=["count"])
def gated_rms_norm_backward(
    grad_output,
    input,
    gate,
    weight,
    grad_input,
    grad_gate,
    shares,
    count,
    grad_stride: tl.int64,
    stride: tl.int64,
    gate_stride: tl.int64,
    eps,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL, LET_NEXT_START=True)
    scale = load_scale(weight, tl.arange(0, COLUMNS)[None, :], 0.0, WIDTH)
    share, tiles = tl.zeros((ROWS, COLUMNS), tl.float32), tl.cdiv(count, ROWS)
    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows, columns, inside = row_tile(tiles - 1 - step, count, WIDTH, ROWS, COLUMNS)
        x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
        z = tl.load(gate + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_output + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        r = tl.where(rows < count, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        normed, value = x * r, sigmoid(z)
        derivative = value * sigmoid(-z)
        if SILU:
            value, derivative = z * value, value + z * derivative
        if grad_gate is not None:
            tl.store(grad_gate + rows * WIDTH + columns, grad * normed * scale * derivative, inside)
        grad *= value
        share += grad * normed
        if grad_input is not None:
            grad *= scale
            mean = tl.sum(grad * normed, 1, keep_dims=True) / WIDTH
            tl.store(grad_input + rows * WIDTH + columns, (grad - normed * mean) * r, inside)
    store_share(shares, share, WIDTH)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    silu: bool,
    grad_input: Tensor | None,
    grad_gate: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    (count, width), matrices = input.shape, (grad_output, input, gate)
    tiling = row_tiling(width, TILE, PER_THREAD)
    programs, stages = persistent(tiling, count, sum(each.itemsize for each in matrices), WARPS_PER_SM, STAGES)
    shares = None if grad_weight is None else scratch(programs, width)
    run_triton(
        gated_rms_norm_backward,
        programs,
        *matrices,
        weight,
        grad_input,
        grad_gate,
        shares,
        count,
        *(matrix.stride(0) for matrix in matrices),
        eps,
        SILU=silu,
        STAGES=stages,
        **tiling,
        **pdl_options(),
    )
    add_shares((shares, grad_weight))
