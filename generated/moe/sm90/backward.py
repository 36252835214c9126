"""The backward of a mixture of experts on the persistent core, which sorts the pairs again.

One product carries the gathered gradient back through the down projection. Its epilogue makes the gate again, and gives
the projection's gradient, the weighted hidden values and the routing weights' gradients. The two products for the
experts' weights gather their tokens along the sum. Wide experts read copies in the pairs' order instead.

Where it fits, the projection's gradient borrows the memory of the down projection's. That one is then made last, in
thirds, from hidden values that a pass makes again. For 128 experts this frees a sixth of the memory, for 3% more time.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch
from justgoal_kernels.triton_lib import (
    TILE_WIDTH,
    Core,
    Gate,
    combine,
    gate_and_slopes,
    group_totals,
    in_order,
    pair_buffers,
    paired_columns,
    route,
    routing_gradients,
    unpair,
)

GATE = 2  # the blocks of a cluster
SUMS = 2
WIDE = 2048  # inner channels, above which the tokens are read so often that a copy beats gathering
LONG = 8192  # a sum this long makes few tiles, which single blocks share out more evenly

kernels = CudaFile(__file__)


@triton.jit(do_not_specialize=["last", "first"])
def _weigh(
    projected, weights, pairs, ends, out, last, first, width, inner, alpha, limit,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The weighted hidden values in the pairs' order, for `width` channels from the tile `first` on."""
    wide = tl.cdiv(width, COLUMNS)
    tile, rows = tl.program_id(0) % wide, tl.program_id(0) // wide * ROWS + tl.arange(0, ROWS)[:, None]
    has_row = rows < tl.load(ends + last)
    pair = tl.load(pairs + rows, has_row, 0).to(tl.int64)
    channels = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, row = has_row & (channels < width), projected + pair * 2 * inner
    if INTERLEAVED:
        columns, exist = paired_columns(first + tile, inner, COLUMNS, True)
        gate, up = unpair(tl.load(row + columns[None, :], has_row & exist[None, :], 0.0), True)
    else:
        row += first * COLUMNS + channels
        gate, up = tl.load(row, inside, 0.0).to(tl.float32), tl.load(row + inner, inside, 0.0).to(tl.float32)
    hidden = gate_and_slopes(gate, up, alpha, limit, ACTIVATION)[0] * tl.load(weights + pair).to(tl.float32)
    tl.store(out + rows.to(tl.int64) * width + channels, hidden, inside)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, input: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor,
    top_k_weights: Tensor, down_bias: Tensor | None, projected: Tensor, activation: int, interleaved: bool,
    alpha: float, limit: float, grad_input: Tensor | None, grad_gate_up_proj: Tensor | None,
    grad_down_proj: Tensor | None, grad_top_k_weights: Tensor | None, grad_gate_up_bias: Tensor | None,
    grad_down_bias: Tensor | None,
) -> None:  # fmt: skip
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    ends, pairs, tokens = routes = route(top_k_index, experts)
    onward = any(each is not None for each in (grad_input, grad_gate_up_proj, grad_gate_up_bias))
    if onward and grad_down_proj is not None and inner <= WIDE and 2 * count <= experts * width:
        for_projected: Tensor | None = grad_down_proj.as_strided((count, 2 * inner), (2 * inner, 1))
        lent, grad_down_proj = grad_down_proj, None
    else:
        lent, for_projected = None, scratch(count, 2 * inner, dtype=input.dtype) if onward else None
    weighted, results = pair_buffers(count, down_proj, grad_input, grad_gate_up_proj, grad_down_proj)
    shares = None if grad_top_k_weights is None else scratch(cdiv(inner, TILE_WIDTH), count)
    gate, sums = Gate(activation, interleaved, alpha, limit), Core(kernels, SUMS).sums
    copy = scratch(count, width, dtype=input.dtype) if inner > WIDE else None

    grads, read = (grad_output, routes) if copy is None else in_order(grad_output, routes, copy)
    saved, slopes = gate.sides(projected), gate.sides(for_projected)
    Core(kernels, GATE).gate_backward(grads, down_proj, saved, slopes, weighted, gate, read, top_k_weights, shares)
    if grad_top_k_weights is not None and shares is not None:
        routing_gradients(shares, top_k_index, grad_output, down_bias, grad_top_k_weights, experts)
    if grad_down_bias is not None:
        group_totals(grad_output, grad_down_bias, ends, tokens, top_k_weights, pairs)
    if grad_down_proj is not None and weighted is not None:
        sums(grads, weighted, grad_down_proj, ends, read.tokens)
    if for_projected is None:
        return
    if grad_gate_up_bias is not None:
        group_totals(for_projected, grad_gate_up_bias, ends)
    if grad_input is not None and results is not None:
        Core(kernels, 1 if 2 * inner >= LONG else 2).rows(for_projected, gate_up_proj, results, ends, None, pairs)
        combine(results, top_k_index, None, grad_input, experts)
    if grad_gate_up_proj is not None:
        inputs = input if copy is None else in_order(input, routes, copy)[0]
        sums(inputs, for_projected, grad_gate_up_proj.mT, ends, read.tokens)
    if lent is not None:
        step = TILE_WIDTH * cdiv(inner, 3 * TILE_WIDTH)
        buffer = scratch(count * min(step, inner), dtype=input.dtype)
        for first in range(0, inner, step):
            size = min(step, inner - first)
            part = buffer[: count * size].view(count, size)
            run_triton(
                _weigh, cdiv(count, 8) * cdiv(size, TILE_WIDTH), projected, top_k_weights, pairs, ends, part,
                experts - 1, first // TILE_WIDTH, size, inner, alpha, limit, activation, interleaved, 8, TILE_WIDTH,
            )  # fmt: skip
            sums(grad_output, part, lent[:, :, first : first + size], ends, tokens)
