"""A gated activation. Each program takes one tile of elements."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import activate
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rows.tiles import element_tile, element_tiling
from justgoal_kernels.launch import run_triton

TILE = 512
WARPS = 4


@triton.jit(do_not_specialize=["count"])
def glu_forward(
    gate,
    up,
    output,
    count,
    width,
    gate_stride: tl.int64,
    up_stride: tl.int64,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    rows, columns, inside = element_tile(tl.program_id(0), count, width, ROWS, COLUMNS)
    x = tl.load(gate + rows * gate_stride + columns, inside).to(tl.float32)
    y = tl.load(up + rows * up_stride + columns, inside).to(tl.float32)
    tl.store(output + rows * width + columns, activate(x, ACTIVATION)[0] * y, inside)


def supports() -> str | None:
    return None


def launch(gate: Tensor, up: Tensor, activation: int, output: Tensor) -> None:
    count, width = gate.shape
    grid, tiling = element_tiling(count, width, TILE)
    arguments = (gate, up, output, count, width, gate.stride(0), up.stride(0))
    run_triton(glu_forward, grid, *arguments, ACTIVATION=activation, num_warps=WARPS, **tiling, **pdl_options())
