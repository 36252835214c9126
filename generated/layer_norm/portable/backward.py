"""LayerNorm backward, in one pass over the data.

A fixed number of programs stride over the rows, last first. Each keeps its shares of the weight's and the bias's
gradients in registers, and a second kernel adds those up.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import add_shares, centre, load_scale, persistent, row_tile, row_tiling, store_share
from justgoal_kernels.launch import run_triton, scratch

TILE = 1024  # elements per step, unless one row has more
PER_THREAD = 16
WARPS_PER_SM = 16
STAGES = 3


@triton.jit(do_not_specialize=["count"])
def layer_norm_backward(
    grad_output,
    input,
    weight,
    means,
    rstd,
    grad_input,
    weight_shares,
    bias_shares,
    count,
    grad_stride: tl.int64,
    stride: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    REFINE: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL, LET_NEXT_START=True)
    scale, tiles = load_scale(weight, tl.arange(0, COLUMNS)[None, :], 0.0, WIDTH), tl.cdiv(count, ROWS)
    weight_share, bias_share = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows, columns, inside = row_tile(tiles - 1 - step, count, WIDTH, ROWS, COLUMNS)
        x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_output + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        mean, r = tl.load(means + rows, rows < count, 0.0), tl.load(rstd + rows, rows < count, 0.0)
        normed = centre(x, mean, inside, WIDTH, REFINE) * r
        weight_share += grad * normed
        bias_share += grad
        if grad_input is not None:
            grad *= scale
            plain, along = tl.sum(grad, 1, keep_dims=True) / WIDTH, tl.sum(grad * normed, 1, keep_dims=True) / WIDTH
            tl.store(grad_input + rows * WIDTH + columns, (grad - plain - normed * along) * r, inside)
    store_share(weight_shares, weight_share, WIDTH)
    store_share(bias_shares, bias_share, WIDTH)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    tiling = row_tiling(input.shape[1], TILE, PER_THREAD)
    programs, stages = persistent(tiling, len(input), 2 * input.itemsize, WARPS_PER_SM, STAGES)
    shares = [None if total is None else scratch(programs, len(total)) for total in (grad_weight, grad_bias)]
    run_triton(
        layer_norm_backward,
        programs,
        grad_output,
        input,
        weight,
        mean,
        rstd,
        grad_input,
        *shares,
        len(input),
        grad_output.stride(0),
        input.stride(0),
        STAGES=stages,
        REFINE=input.itemsize == 4,
        **tiling,
        **pdl_options(),
    )
    add_shares((shares[0], grad_weight), (shares[1], grad_bias))
