"""A residual addition and RMSNorm. Each program holds a few whole rows of the total in registers."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import load_scale, row_tile, row_tiling
from justgoal_kernels.launch import cdiv, run_triton

TILE = 4096  # elements per program, unless one row has more
PER_THREAD = 32


@triton.jit(do_not_specialize=["count"])
def add_rms_norm_forward(
    input,
    residual,
    weight,
    output,
    total,
    rstd,
    count,
    stride: tl.int64,
    residual_stride: tl.int64,
    eps,
    offset,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    rows, columns, inside = row_tile(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
    x += tl.load(residual + rows * residual_stride + columns, inside, 0.0).to(tl.float32)
    rounded = x.to(total.dtype.element_ty)
    tl.store(total + rows * WIDTH + columns, rounded, inside)
    x = rounded.to(tl.float32)
    r = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output + rows * WIDTH + columns, x * r * load_scale(weight, columns, offset, WIDTH), inside)
    tl.store(rstd + rows, r, rows < count)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    output: Tensor,
    total: Tensor,
    rstd: Tensor,
) -> None:
    tiling = row_tiling(input.shape[1], TILE, PER_THREAD)
    run_triton(
        add_rms_norm_forward,
        cdiv(len(input), tiling["ROWS"]),
        input,
        residual,
        weight,
        output,
        total,
        rstd,
        len(input),
        input.stride(0),
        residual.stride(0),
        eps,
        weight_offset,
        **tiling,
        **pdl_options(),
    )
