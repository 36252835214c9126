"""The backward of a mixture of experts, which sorts the pairs again.

One product carries the gathered gradient back through the down projection, without the routing weight. Its epilogue
makes the gate again, and gives the projection's gradient, the weighted hidden values, and that weight's gradient, which
is their inner product. So the experts' results are never needed. Three grouped products do the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton, scratch
from justgoal_kernels.triton_lib import (
    banded,
    combine,
    gate_and_slopes,
    group_tiles,
    group_totals,
    grouped_rows,
    grouped_sums,
    matrix_tiling,
    multiply,
    operand,
    pair_buffers,
    paired_columns,
    quarters,
    route,
    routing_gradients,
    through,
    tile_of,
    tile_range,
    unpair,
)

ROWS = 128
GATE = (256, 64, 8, 4)  # columns, depth, warps, stages
ODD_GATE = (128, 64, 8, 6)  # unaligned loads take more registers
INPUT = (256, 64, 8, 4)
SUMS = (256, 128, 64, 8, 4)  # with the rows first


@triton.jit
def gate_gradients(
    grad, tile, saved, for_projected, weighted, rows, has_row, weight, inner, alpha, limit,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The epilogue on one tile of channels. Returns its share of each routing weight's gradient."""
    channels, has_channel = tile_range(tile, inner, grad.shape[1])
    inside = has_row[:, None] & has_channel[None, :]
    if INTERLEAVED:
        columns, has_column = paired_columns(tile, inner, grad.shape[1], True)
        both = has_row[:, None] & has_column[None, :]
        gate, up = unpair(tl.load(saved + columns[None, :], both, 0.0), True)
    else:
        gate = tl.load(saved + channels[None, :], inside, 0.0).to(tl.float32)
        up = tl.load(saved + inner + channels[None, :], inside, 0.0).to(tl.float32)
    hidden, for_gate, for_up = gate_and_slopes(gate, up, alpha, limit, ACTIVATION)
    if weighted is not None:
        tl.store(weighted + rows * inner + channels[None, :], hidden * weight, inside)
    if for_projected is not None:
        outputs = for_projected + rows * (2 * inner)
        for_gate = (grad * weight * for_gate).to(for_projected.dtype.element_ty)
        for_up = (grad * weight * for_up).to(for_projected.dtype.element_ty)
        if INTERLEAVED:
            tl.store(outputs + columns[None, :], tl.interleave(for_gate, for_up), both)
        else:
            tl.store(outputs + channels[None, :], for_gate, inside)
            tl.store(outputs + inner + channels[None, :], for_up, inside)
    return tl.sum(grad * hidden, 1)


@triton.jit(do_not_specialize=["slots", "experts", "count"])
def moe_through_gate(
    grad_output, weights, projected, top_k_weights, for_projected, weighted, shares, table, pairs, tokens, slots,
    experts, count, depth, inner, alpha, limit,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    slot, across = banded(tl.program_id(0), slots, tl.cdiv(inner, COLUMNS))
    expert, rows, has_row, wanted = tile_of(table, slot, ROWS)
    if wanted & (expert < experts):
        channels, has_channel = tile_range(across, inner, COLUMNS)
        sources = through(tokens, rows, has_row)
        grad = multiply(grad_output, 0, sources, has_row, weights, expert, channels, has_channel, 0, depth, DEPTH)
        pair, grads = through(pairs, rows, has_row).to(tl.int64), quarters(grad)
        weight = tl.load(top_k_weights + pair, has_row, 0.0).to(tl.float32)[:, None]
        share, saved = tl.zeros((ROWS,), tl.float32), projected + pair[:, None] * (2 * inner)
        for part in tl.static_range(4):
            share += gate_gradients(
                grads[part], 4 * across + part, saved, for_projected, weighted, rows.to(tl.int64)[:, None], has_row,
                weight, inner, alpha, limit, ACTIVATION, INTERLEAVED,
            )  # fmt: skip
        if shares is not None:
            tl.store(shares + across.to(tl.int64) * count + pair, share, has_row)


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
    ends, pairs, tokens = route(top_k_index, experts)
    tiling, sums = matrix_tiling(ROWS, *(ODD_GATE if width % 8 or inner % 8 else GATE)), matrix_tiling(*SUMS)
    table, parts = group_tiles(ends, count, ROWS), cdiv(inner, tiling["COLUMNS"])

    weighted, results = pair_buffers(count, down_proj, grad_input, grad_gate_up_proj, grad_down_proj)
    onward = any(each is not None for each in (grad_input, grad_gate_up_proj, grad_gate_up_bias))
    for_projected = scratch(count, 2 * inner, dtype=input.dtype) if onward else None
    shares = None if grad_top_k_weights is None else scratch(parts, count)

    run_triton(
        moe_through_gate, len(table) * parts, operand(grad_output), operand(down_proj), projected, top_k_weights,
        for_projected, weighted, shares, table, pairs, tokens, len(table), experts, count, width, inner, alpha, limit,
        ACTIVATION=activation, INTERLEAVED=interleaved, **tiling,
    )  # fmt: skip
    if grad_top_k_weights is not None and shares is not None:
        routing_gradients(shares, top_k_index, grad_output, down_bias, grad_top_k_weights, experts)
    if grad_down_bias is not None:
        group_totals(grad_output, grad_down_bias, ends, tokens, top_k_weights, pairs)
    if grad_down_proj is not None and weighted is not None:
        grouped_sums(weighted.T, grad_output, grad_down_proj.mT, ends, sums, tokens)
    if for_projected is None:
        return
    if grad_gate_up_bias is not None:
        group_totals(for_projected, grad_gate_up_bias, ends)
    if grad_input is not None and results is not None:
        grouped_rows(for_projected, gate_up_proj, results, None, table, matrix_tiling(ROWS, *INPUT), pairs)
        combine(results, top_k_index, None, grad_input, experts)
    if grad_gate_up_proj is not None:
        grouped_sums(for_projected.T, input, grad_gate_up_proj, ends, sums, tokens)
