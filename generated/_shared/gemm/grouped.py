"""Grouped GEMMs, whose ends are on the device. Ends are clamped, so that any are safe to run."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.scaling import rescale
from generated._shared.gemm.portable import add_bias, elements, gather, gemm_tile, operand, swizzle_tile, tile_range
from justgoal_kernels.launch import cdiv, run_triton, scratch


@triton.jit
def _group_start(ends, group, groups, count):
    """The rows past the last end count as one more group."""
    start = tl.load(ends + group - 1, (group > 0) & (group <= groups), 0)
    return tl.where(group > groups, count, tl.minimum(tl.maximum(start, 0), count).to(tl.int32))


@triton.jit(do_not_specialize=["groups", "count", "slots", "halvings"])
def _find_tiles(ends, table, groups, count, slots, halvings, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr):
    """Group g has the slots from start // BLOCK_M + g on, which needs no sum over groups and leaves it enough."""
    slot, has_slot = tile_range(tl.program_id(0), slots, BLOCK)
    group = tl.zeros((BLOCK,), tl.int32)
    for step in range(halvings):
        later = group + (1 << (halvings - 1 - step))
        fits = (later <= groups) & (_group_start(ends, later, groups, count) // BLOCK_M + later <= slot)
        group = tl.where(fits, later, group)
    start = _group_start(ends, group, groups, count)
    tl.store(table + 3 * slot, group, has_slot)
    tl.store(table + 3 * slot + 1, start + (slot - start // BLOCK_M - group) * BLOCK_M, has_slot)
    tl.store(table + 3 * slot + 2, _group_start(ends, group + 1, groups, count), has_slot)


def group_tiles(ends: Tensor, count: int, rows: int) -> Tensor:
    """A table for `tile_of`, with a slot for each tile of so many rows. Some slots are empty."""
    groups = len(ends)
    table = scratch(count // rows + groups + 1, 3, dtype=torch.int32)
    sizes = (groups, count, len(table), groups.bit_length())
    run_triton(_find_tiles, cdiv(len(table), 128), ends, table, *sizes, BLOCK_M=rows, BLOCK=128)
    return table


@triton.jit
def tile_of(table, slot, BLOCK_M: tl.constexpr):
    """The group, the rows, which of them it has, and whether it has any."""
    first, end = tl.load(table + 3 * slot + 1), tl.load(table + 3 * slot + 2)
    rows = first + tl.arange(0, BLOCK_M)
    return tl.load(table + 3 * slot), rows, rows < end, first < end


@triton.jit(do_not_specialize=["slots", "groups"])
def _m_grouped_gemm(
    a,
    b,
    out,
    bias,
    table,
    places,
    slots,
    groups,
    size_k,
    width,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    slot, across = swizzle_tile(tl.program_id(0), slots, tl.cdiv(width, BLOCK_N))
    group, rows, has_row, wanted = tile_of(table, slot, BLOCK_M)
    if places is not None:
        wanted &= group < groups
    if wanted:
        columns, has_column = tile_range(across, width, BLOCK_N)
        acc = gemm_tile(a, 0, rows, has_row, b, group, columns, has_column, 0, size_k * (group < groups), BLOCK_K)
        acc = add_bias(acc, bias, group, width, columns, has_column & (group < groups))
        tl.store(elements(out, 0, gather(places, rows, has_row), columns), acc, has_row[:, None] & has_column[None, :])


def m_grouped_gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None,
    table: Tensor,
    options: dict[str, Any],
    places: Tensor | None = None,
) -> None:
    """out[rows] = a[rows] @ b[group] + bias[group], and zeros past the last end. `places` scatters the rows."""
    grid = len(table) * cdiv(b.shape[2], options["BLOCK_N"])
    run_triton(_m_grouped_gemm, grid, *map(operand, (a, b, out)), bias, table, places, len(table), *b.shape, **options)


@triton.jit(do_not_specialize=["groups", "count"])
def _k_grouped_gemm(
    a,
    b,
    out,
    ends,
    table,
    count,
    groups,
    height,
    width,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    high, wide = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    group = tl.program_id(0) // (high * wide)
    down, across = swizzle_tile(tl.program_id(0) % (high * wide), high, wide)
    rows, has_row = tile_range(down, height, BLOCK_M)
    columns, has_column = tile_range(across, width, BLOCK_N)
    begin, end = _group_start(ends, group, groups, count), _group_start(ends, group + 1, groups, count)
    acc = gemm_tile(a, 0, rows, has_row, b, 0, columns, has_column, begin, end, BLOCK_K, table)
    tl.store(elements(out, group, rows, columns), acc, has_row[:, None] & has_column[None, :])


def k_grouped_gemm(
    a: Tensor, b: Tensor, out: Tensor, ends: Tensor, options: dict[str, Any], table: Tensor | None = None
) -> None:
    """out[group] = a[:, rows] @ b[rows], or with a table, b[table[rows]]."""
    groups, height, width = out.shape
    if table is not None and width % 8 == 0:  # Triton then gives half of the stages to the table's loads
        options = options | {"num_stages": 2 * options["num_stages"] - 1}
    grid = groups * cdiv(height, options["BLOCK_M"]) * cdiv(width, options["BLOCK_N"])
    run_triton(_k_grouped_gemm, grid, *map(operand, (a, b, out)), ends, table, a.shape[1], *out.shape, **options)


def grouped_gemm(
    a: Tensor, b: Tensor, out: Tensor, ends: Tensor, options: dict[str, Any], bias: Tensor | None = None
) -> None:
    """Any form of `grouped_mm` with a ragged axis."""
    if a.ndim == 3:
        grouped_gemm(b.T, a.mT, out.T, ends, options, bias)
    elif b.ndim == 2:
        k_grouped_gemm(a, b, out, ends, options)
    else:
        m_grouped_gemm(a, b, out, bias, group_tiles(ends, len(a), options["BLOCK_M"]), options)


@triton.jit(do_not_specialize=["groups", "count"])
def _group_totals(
    matrix, totals, ends, table, weights, places, count, groups, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    group = tl.program_id(0) // tl.cdiv(width, COLUMNS)
    columns, has_column = tile_range(tl.program_id(0) % tl.cdiv(width, COLUMNS), width, COLUMNS)
    total, end = tl.zeros((ROWS, COLUMNS), tl.float32), _group_start(ends, group + 1, groups, count)
    for first in range(_group_start(ends, group, groups, count), end, ROWS):
        rows = first + tl.arange(0, ROWS)
        inside = rows < end
        addresses = elements(matrix, 0, gather(table, rows, inside), columns)
        values = tl.load(addresses, inside[:, None] & has_column[None, :], 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + gather(places, rows, inside), inside, 0.0).to(tl.float32)[:, None]
        total += values
    tl.store(totals + group.to(tl.int64) * width + columns, tl.sum(total, 0), has_column)


def group_totals(
    matrix: Tensor,
    totals: Tensor,
    ends: Tensor,
    table: Tensor | None = None,
    weights: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """totals[group] = the sum over its rows of matrix[table[row]] * weights[places[row]]."""
    (groups, width), count = totals.shape, len(matrix if table is None else table)
    arguments = (operand(matrix), totals, ends, table, weights, places, count, groups, width)
    run_triton(_group_totals, groups * cdiv(width, 64), *arguments, ROWS=128, COLUMNS=64, num_warps=8)


def grouped_backward(
    grad: Tensor, a: Tensor, b: Tensor, ends: Tensor, gradients: list[Tensor | None], options: dict[str, Any]
) -> None:
    """`gradients` are those of a, b and the bias. An operand's is a grouped GEMM of another form."""
    for_a, for_b, for_bias = gradients
    if for_bias is not None:
        group_totals(grad if a.ndim == 2 else grad.T, for_bias, ends)
    if grad.dtype != a.dtype:
        rescale(grad, grad := scratch(*grad.shape, dtype=a.dtype))
    if for_a is not None:
        grouped_gemm(grad, b.mT, for_a, ends, options)
    if for_b is not None:
        grouped_gemm(a.mT, grad, for_b, ends, options)
