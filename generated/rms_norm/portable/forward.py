"""RMSNorm forward. Each program holds a few whole rows in registers, so the input is read once."""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton

TILE = 4096  # elements per program, unless one row has more
PER_THREAD = 32


@triton.jit(do_not_specialize=["count"])
def rms_norm_forward(
    input, weight, output, rstd, count, stride: tl.int64, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows[:, None] < count) & (columns < WIDTH)
    x = tl.load(input + rows[:, None] * stride + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    y = x * scale[:, None]
    if weight is not None:
        y *= tl.load(weight + columns, columns < WIDTH).to(tl.float32) + offset
    tl.store(output + rows[:, None] * WIDTH + columns, y, inside)
    tl.store(rstd + rows, scale, rows < count)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, weight: Tensor | None, eps: float, weight_offset: float, output: Tensor, rstd: Tensor
) -> None:
    count, width = input.shape
    columns = next_power_of_2(width)
    rows = max(TILE // columns, 1)
    run_triton(
        rms_norm_forward, cdiv(count, rows), input, weight, output, rstd, count, input.stride(0), eps, weight_offset,
        WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=min(rows * columns // (32 * PER_THREAD), 16),
    )  # fmt: skip
