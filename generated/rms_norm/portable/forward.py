"""RMSNorm forward. Each program holds a few whole rows in registers, so the input is read once."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import load_scale, row_tile, row_tiling
from justgoal_kernels.launch import cdiv, run_triton

TILE = 4096  # elements per program, unless one row has more
PER_THREAD = 32


@triton.jit(do_not_specialize=["count"])
def rms_norm_forward(
    input,
    weight,
    output,
    rstd,
    count,
    stride: tl.int64,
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
    r = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output + rows * WIDTH + columns, x * r * load_scale(weight, columns, offset, WIDTH), inside)
    tl.store(rstd + rows, r, rows < count)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, weight: Tensor | None, eps: float, weight_offset: float, output: Tensor, rstd: Tensor
) -> None:
    count, width = input.shape
    tiling = row_tiling(width, TILE, PER_THREAD)
    arguments = (input, weight, output, rstd, count, input.stride(0), eps, weight_offset)
    run_triton(rms_norm_forward, cdiv(count, tiling["ROWS"]), *arguments, **tiling, **pdl_options())
