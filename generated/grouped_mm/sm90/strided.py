"""Grouped products for any dtype and strides, in Triton: one program for each tile of the result.

Results in float32 are summed with Kahan's compensation, block by block.
"""

from typing import Any

import triton
import triton.language as tl

from justgoal_kernels.launch import cdiv, run_triton

Tensor = Any

BLOCK = 64
BLOCK_K = 32
SCAN = 256


@triton.jit
def _span(offs, group, groups, ragged):
    """The start and the length of a group. The group `groups` is what lies past the last end."""
    start = tl.load(offs + group - 1, (group > 0) & (group <= groups), 0).to(tl.int64)
    end = tl.where(group == groups, ragged, tl.load(offs + group, group < groups, 0).to(tl.int64))
    start = tl.maximum(start, 0)
    return start, tl.maximum(tl.minimum(end, ragged) - start, 0)


@triton.jit
def _tile(a, a_mask, a_step, b, b_mask, b_step, depth, dtype: tl.constexpr, EXACT: tl.constexpr, STEP: tl.constexpr):
    """The product of the rows that start at the pointers `a` and the columns that start at the pointers `b`."""
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    lost = tl.zeros_like(total)
    for first in range(0, depth, STEP):
        k = first + tl.arange(0, STEP).to(tl.int64)
        x = tl.load(a[:, None] + k[None, :] * a_step, a_mask[:, None] & (k[None, :] < depth), 0.0).to(dtype)
        y = tl.load(b[None, :] + k[:, None] * b_step, b_mask[None, :] & (k[:, None] < depth), 0.0).to(dtype)
        if EXACT:
            part = tl.dot(x, y, input_precision="ieee") - lost
            updated = total + part
            lost = tl.where(tl.abs(updated) < float("inf"), (updated - total) - part, 0.0)
            total = updated
        else:
            total = tl.dot(x, y, total)
    return total


@triton.jit(do_not_specialize=["groups", "ragged", "depth", "width"])
def _rows(
    a, a_strides, b, b_strides, out, out_strides, bias, bias_strides, offs, groups, ragged, depth, width,
    BLOCK: tl.constexpr, STEP: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, BLOCK)
    tile = tl.program_id(0) // across
    group, before, seen = 0, 0, 0
    for first in range(0, groups + 1, SCAN):
        each = first + tl.arange(0, SCAN)
        _, lengths = _span(offs, each, groups, ragged)
        counts = tl.cdiv(lengths, BLOCK).to(tl.int32)
        passed = seen + tl.cumsum(counts, 0) <= tile
        group += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, counts, 0))
        seen += tl.sum(counts)
    if group <= groups:
        start, length = _span(offs, group, groups, ragged)
        m = start + (tile - before).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        n = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        m_mask, n_mask, g = m < start + length, n < width, group.to(tl.int64)  # type: ignore[attr-defined]
        dtype: tl.constexpr = b.dtype.element_ty if a.dtype.element_ty == tl.float32 else a.dtype.element_ty
        total = _tile(
            a + m * a_strides[0], m_mask, a_strides[1], b + g * b_strides[0] + n * b_strides[2], n_mask, b_strides[1],
            tl.where(group < groups, depth, 0), dtype, out.dtype.element_ty == tl.float32, STEP,
        )  # fmt: skip
        if bias is not None:
            row = tl.load(bias + g * bias_strides[0] + n * bias_strides[1], n_mask & (group < groups), 0.0)
            total += row.to(tl.float32)[None, :]
        to = out + m[:, None] * out_strides[0] + n[None, :] * out_strides[1]
        tl.store(to, total, m_mask[:, None] & n_mask[None, :])


@triton.jit(do_not_specialize=["groups", "ragged", "height", "width"])
def _sums(
    a, a_strides, b, b_strides, out, out_strides, offs, groups, ragged, height, width,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(height, BLOCK), tl.cdiv(width, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    group = program // across // down
    m = program // across % down * BLOCK + tl.arange(0, BLOCK)
    n = program % across * BLOCK + tl.arange(0, BLOCK)
    start, length = _span(offs, group, groups, ragged)
    dtype: tl.constexpr = b.dtype.element_ty if a.dtype.element_ty == tl.float32 else a.dtype.element_ty
    total = _tile(
        a + m * a_strides[0] + start * a_strides[1], m < height, a_strides[1],
        b + n * b_strides[1] + start * b_strides[0], n < width, b_strides[0],
        length, dtype, out.dtype.element_ty == tl.float32, STEP,
    )  # fmt: skip
    to = out + group * out_strides[0] + m[:, None] * out_strides[1] + n[None, :] * out_strides[2]
    tl.store(to, total, (m < height)[:, None] & (n < width)[None, :])


@triton.jit(do_not_specialize=["groups", "ragged", "width"])
def _column_sums(rows, strides, out, out_strides, offs, groups, ragged, width, BLOCK: tl.constexpr):
    across = tl.cdiv(width, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    group, n = program // across, program % across * BLOCK + tl.arange(0, BLOCK)
    start, length = _span(offs, group, groups, ragged)
    total = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, length, BLOCK):
        m = first + tl.arange(0, BLOCK)
        at = rows + (start + m)[:, None] * strides[0] + n[None, :] * strides[1]
        values = tl.load(at, (m < length)[:, None] & (n < width)[None, :], 0.0)
        total += tl.sum(values.to(tl.float32), 0).to(tl.float64)
    tl.store(out + group * out_strides[0] + n * out_strides[1], total.to(tl.float32), n < width)


def strided_product(a: Tensor, b: Tensor, out: Tensor, offs: Tensor, bias: Tensor | None) -> None:
    """[R, K] x [G, K, N] or [M, R] x [R, N]. A float32 operand is rounded to the dtype of the other."""
    groups, width = offs.shape[0], b.shape[-1]
    operands = (a, a.stride(), b, b.stride(), out, out.stride())
    if b.ndim == 3:
        ragged, depth = a.shape
        grid = (cdiv(ragged, BLOCK) + groups) * cdiv(width, BLOCK)
        bias_strides = (0, 0) if bias is None else bias.stride()
        run_triton(_rows, grid, *operands, bias, bias_strides, offs, groups, ragged, depth, width, BLOCK, BLOCK_K, SCAN)
    else:
        height, ragged = a.shape
        grid = groups * cdiv(height, BLOCK) * cdiv(width, BLOCK)
        run_triton(_sums, grid, *operands, offs, groups, ragged, height, width, BLOCK, BLOCK_K)


def column_sums(rows: Tensor, out: Tensor, offs: Tensor) -> None:
    """out[g] is the sum of the rows of group g."""
    groups, (ragged, width) = offs.shape[0], rows.shape
    grid = groups * cdiv(width, BLOCK)
    run_triton(_column_sums, grid, rows, rows.stride(), out, out.stride(), offs, groups, ragged, width, BLOCK)
