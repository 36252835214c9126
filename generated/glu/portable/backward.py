"""The backward of a gated activation, which is computed again. Tiles go last first, since those are still in L2."""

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
def glu_backward(
    grad_output,
    gate,
    up,
    grad_gate,
    grad_up,
    count,
    width,
    grad_stride: tl.int64,
    gate_stride: tl.int64,
    up_stride: tl.int64,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    rows, columns, inside = element_tile(tl.num_programs(0) - 1 - tl.program_id(0), count, width, ROWS, COLUMNS)
    grad = tl.load(grad_output + rows * grad_stride + columns, inside).to(tl.float32)
    x = tl.load(gate + rows * gate_stride + columns, inside).to(tl.float32)
    y = tl.load(up + rows * up_stride + columns, inside).to(tl.float32)
    value, derivative = activate(x, ACTIVATION)
    if grad_gate is not None:
        tl.store(grad_gate + rows * width + columns, grad * y * derivative, inside)
    if grad_up is not None:
        tl.store(grad_up + rows * width + columns, grad * value, inside)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, gate: Tensor, up: Tensor, activation: int, grad_gate: Tensor | None, grad_up: Tensor | None
) -> None:
    (count, width), strides = gate.shape, [matrix.stride(0) for matrix in (grad_output, gate, up)]
    grid, tiling = element_tiling(count, width, TILE)
    arguments = (grad_output, gate, up, grad_gate, grad_up, count, width, *strides)
    run_triton(glu_backward, grid, *arguments, ACTIVATION=activation, num_warps=WARPS, **tiling, **pdl_options())
