"""LayerNorm forward. Each program holds a few whole rows in registers, and centres them before it squares them."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import load_scale, row_tile, row_tiling
from justgoal_kernels.launch import cdiv, run_triton

TILE = 4096  # elements per program, unless one row has more
PER_THREAD = 32


@triton.jit(do_not_specialize=["count"])
def layer_norm_forward(
    input,
    weight,
    bias,
    output,
    means,
    rstd,
    count,
    stride: tl.int64,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISE: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    rows, columns, inside = row_tile(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
    if PRECISE:  # float32 data can show the rounding error of a float32 mean
        exact = tl.sum(x.to(tl.float64), 1, keep_dims=True) / WIDTH
        mean = exact.to(tl.float32)
        x = tl.where(inside, (x - mean) - (exact - mean.to(tl.float64)).to(tl.float32), 0.0)
    else:
        mean = tl.sum(x, 1, keep_dims=True) / WIDTH
        x = tl.where(inside, x - mean, 0.0)
    r = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    y = x * r * load_scale(weight, columns, 0.0, WIDTH)
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, y, inside)
    tl.store(means + rows, mean, rows < count)
    tl.store(rstd + rows, r, rows < count)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, output: Tensor, mean: Tensor, rstd: Tensor
) -> None:
    tiling = row_tiling(input.shape[1], TILE, PER_THREAD)
    arguments = (input, weight, bias, output, mean, rstd, len(input), input.stride(0), eps)
    run_triton(
        layer_norm_forward,
        cdiv(len(input), tiling["ROWS"]),
        *arguments,
        PRECISE=input.itemsize == 4,
        **tiling,
        **pdl_options(),
    )
