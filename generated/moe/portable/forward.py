"""A mixture of experts, on the (token, choice) pairs sorted by expert.

The first product gathers its tokens, and applies the gate in its epilogue. The second scatters its rows back into the
order of the pairs, where each token's are added up in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton, scratch
from justgoal_kernels.triton_lib import (
    add_bias,
    banded,
    clear_foreign,
    combine,
    gate_and_slopes,
    group_tiles,
    grouped_rows,
    matrix_tiling,
    multiply,
    operand,
    paired_columns,
    route,
    through,
    tile_of,
    tile_range,
    unpair,
)

ROWS = 128
FIRST = (256, 64, 8, 4)  # columns, depth, warps, stages
SECOND = (256, 64, 8, 4)


@triton.jit(do_not_specialize=["slots", "experts"])
def moe_gate_up(
    input, weights, bias, projected, hidden, table, pairs, tokens, slots, experts, depth, inner, alpha, limit,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    slot, across = banded(tl.program_id(0), slots, tl.cdiv(inner, COLUMNS // 2))
    expert, rows, has_row, wanted = tile_of(table, slot, ROWS)
    if wanted & (expert < experts):
        columns, has_column = paired_columns(across, inner, COLUMNS // 2, INTERLEAVED)
        sources = through(tokens, rows, has_row)
        total = multiply(input, 0, sources, has_row, weights, expert, columns, has_column, 0, depth, DEPTH)
        values = add_bias(total, bias, expert, 2 * inner, columns, has_column).to(projected.dtype.element_ty)
        places = through(pairs, rows, has_row).to(tl.int64)[:, None] * (2 * inner) + columns[None, :]
        tl.store(projected + places, values, has_row[:, None] & has_column[None, :])
        gate, up = unpair(values, INTERLEAVED)
        channels, has_channel = tile_range(across, inner, COLUMNS // 2)
        outputs = hidden + rows.to(tl.int64)[:, None] * inner + channels[None, :]
        tl.store(
            outputs, gate_and_slopes(gate, up, alpha, limit, ACTIVATION)[0], has_row[:, None] & has_channel[None, :]
        )


def supports() -> str | None:
    return None


def launch(
    input: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: int, interleaved: bool, alpha: float,
    limit: float, output: Tensor, projected: Tensor,
) -> None:  # fmt: skip
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    clear_foreign(top_k_index, projected, experts)
    ends, pairs, tokens = route(top_k_index, experts)
    table = group_tiles(ends, count, ROWS)
    hidden, results = scratch(count, inner, dtype=input.dtype), scratch(count, width, dtype=input.dtype)
    run_triton(
        moe_gate_up, len(table) * cdiv(inner, FIRST[0] // 2), operand(input), operand(gate_up_proj.mT), gate_up_bias,
        projected, hidden, table, pairs, tokens, len(table), experts, width, inner, alpha, limit,
        ACTIVATION=activation, INTERLEAVED=interleaved, **matrix_tiling(ROWS, *FIRST),
    )  # fmt: skip
    grouped_rows(hidden, down_proj.mT, results, down_bias, table, matrix_tiling(ROWS, *SECOND), pairs)
    combine(results, top_k_index, top_k_weights, output, experts)
