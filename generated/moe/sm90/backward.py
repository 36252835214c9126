"""The backward of a mixture of experts on Hopper's persistent GEMM, which sorts the pairs again.

One GEMM carries the gathered gradient back through the down projection. Its epilogue recomputes the gate, and gives
the projection's gradient, the weighted hidden values and the routing weights' gradients. The two GEMMs for the
experts' weights gather their tokens along K. Wide experts read copies in the pairs' order instead.

Where it fits, the projection's gradient borrows the memory of the down projection's. That one is then made last, in
thirds, from hidden values that a pass recomputes. For 128 experts this frees a sixth of the memory, for 3% more time.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.experts.routing import route, routing_gradients
from generated._shared.gemm.gates import Gating
from generated._shared.gemm.grouped import group_totals
from generated._shared.gemm.hopper import BLOCK_N, HopperGemm
from generated.moe.portable.experts import (
    combine,
    gate_and_derivatives,
    in_order,
    pair_buffers,
    paired_columns,
    unpair,
)
from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch

GATE_CLUSTER = 2  # the blocks of a cluster
WEIGHT_CLUSTER = 2
WIDE = 2048  # inner channels, above which the tokens are read so often that a copy beats gathering
LONG = 8192  # a K this long makes few tiles, which single blocks share out more evenly

kernels = CudaFile(__file__)


@triton.jit(do_not_specialize=["last", "first"])
def _weigh(
    projected,
    weights,
    pairs,
    ends,
    out,
    last,
    first,
    width,
    inner,
    alpha,
    limit,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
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
    hidden = gate_and_derivatives(gate, up, alpha, limit, ACTIVATION)[0] * tl.load(weights + pair).to(tl.float32)
    tl.store(out + rows.to(tl.int64) * width + channels, hidden, inside)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    down_bias: Tensor | None,
    projected: Tensor,
    activation: int,
    interleaved: bool,
    alpha: float,
    limit: float,
    grad_input: Tensor | None,
    grad_gate_up_proj: Tensor | None,
    grad_down_proj: Tensor | None,
    grad_top_k_weights: Tensor | None,
    grad_gate_up_bias: Tensor | None,
    grad_down_bias: Tensor | None,
) -> None:
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    ends, pairs, tokens = routes = route(top_k_index, experts)
    onward = any(each is not None for each in (grad_input, grad_gate_up_proj, grad_gate_up_bias))
    if onward and grad_down_proj is not None and inner <= WIDE and 2 * count <= experts * width:
        dprojected: Tensor | None = grad_down_proj.as_strided((count, 2 * inner), (2 * inner, 1))
        lent, grad_down_proj = grad_down_proj, None
    else:
        lent, dprojected = None, scratch(count, 2 * inner, dtype=input.dtype) if onward else None
    weighted, results = pair_buffers(count, down_proj, grad_input, grad_gate_up_proj, grad_down_proj)
    shares = None if grad_top_k_weights is None else scratch(cdiv(inner, BLOCK_N), count)
    gate, k_grouped = Gating(activation, interleaved, alpha, limit), HopperGemm(kernels, WEIGHT_CLUSTER).k_grouped
    copy = scratch(count, width, dtype=input.dtype) if inner > WIDE else None

    grads, read = (grad_output, routes) if copy is None else in_order(grad_output, routes, copy)
    saved, gradients = gate.sides(projected), gate.sides(dprojected)
    HopperGemm(kernels, GATE_CLUSTER).gate_backward(
        grads, down_proj, saved, gradients, weighted, gate, read, top_k_weights, shares
    )
    if grad_top_k_weights is not None and shares is not None:
        routing_gradients(shares, top_k_index, grad_output, down_bias, grad_top_k_weights, experts)
    if grad_down_bias is not None:
        group_totals(grad_output, grad_down_bias, ends, tokens, top_k_weights, pairs)
    if grad_down_proj is not None and weighted is not None:
        k_grouped(grads, weighted, grad_down_proj, ends, read.tokens)
    if dprojected is None:
        return
    if grad_gate_up_bias is not None:
        group_totals(dprojected, grad_gate_up_bias, ends)
    if grad_input is not None and results is not None:
        HopperGemm(kernels, 1 if 2 * inner >= LONG else 2).m_grouped(
            dprojected, gate_up_proj, results, ends, None, pairs
        )
        combine(results, top_k_index, None, grad_input, experts)
    if grad_gate_up_proj is not None:
        inputs = input if copy is None else in_order(input, routes, copy)[0]
        k_grouped(inputs, dprojected, grad_gate_up_proj.mT, ends, read.tokens)
    if lent is not None:
        step = BLOCK_N * cdiv(inner, 3 * BLOCK_N)
        buffer = scratch(count * min(step, inner), dtype=input.dtype)
        for first in range(0, inner, step):
            size = min(step, inner - first)
            part = buffer[: count * size].view(count, size)
            run_triton(
                _weigh,
                cdiv(count, 8) * cdiv(size, BLOCK_N),
                projected,
                top_k_weights,
                pairs,
                ends,
                part,
                experts - 1,
                first // BLOCK_N,
                size,
                inner,
                alpha,
                limit,
                activation,
                interleaved,
                8,
                BLOCK_N,
            )
            k_grouped(grad_output, part, lent[:, :, first : first + size], ends, tokens)
