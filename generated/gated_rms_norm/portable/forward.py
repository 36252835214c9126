"""RMSNorm times an activated gate. Each program holds a few whole rows of both in registers."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import sigmoid
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import load_scale, row_tile, row_tiling
from justgoal_kernels.launch import cdiv, run_triton

TILE = 1024  # elements per program, unless one row has more
PER_THREAD = 16


@triton.jit(do_not_specialize=["count"])
def gated_rms_norm_forward(
    input,
    gate,
    weight,
    output,
    count,
    stride: tl.int64,
    gate_stride: tl.int64,
    eps,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    rows, columns, inside = row_tile(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    x = tl.load(input + rows * stride + columns, inside, 0.0).to(tl.float32)
    z = tl.load(gate + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * load_scale(weight, columns, 0.0, WIDTH)
    tl.store(output + rows * WIDTH + columns, normed * (z * sigmoid(z) if SILU else sigmoid(z)), inside)


def supports() -> str | None:
    return None


def launch(input: Tensor, gate: Tensor, weight: Tensor | None, eps: float, silu: bool, output: Tensor) -> None:
    tiling = row_tiling(input.shape[1], TILE, PER_THREAD)
    run_triton(
        gated_rms_norm_forward,
        cdiv(len(input), tiling["ROWS"]),
        input,
        gate,
        weight,
        output,
        len(input),
        input.stride(0),
        gate.stride(0),
        eps,
        SILU=silu,
        **tiling,
        **pdl_options(),
    )
