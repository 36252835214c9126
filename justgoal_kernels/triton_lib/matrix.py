"""The portable matrix core: one tile of a product, from operands in either orientation, whose rows may be gathered."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import target

BAND = tl.constexpr(8)  # tiles of rows that go through all columns together, so that both operands stay in L2


def operand(matrices: Tensor) -> tuple[Any, ...]:
    """The pointer, and the strides between matrices, rows and columns. None stands for a constant one."""
    between, rows, columns = (0, *matrices.stride())[-3:]
    return (matrices, between, None, columns) if rows == 1 and columns != 1 else (matrices, between, rows, None)


def matrix_tiling(rows: int, columns: int, depth: int, warps: int, stages: int) -> dict[str, Any]:
    """The constants and options of a product. Where shared memory is short, the steps get shallower and then fewer."""
    room = (target().shared_memory - 8192) // (2 * (rows + columns))
    depth = depth if room >= 3 * depth else depth // 2
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "num_warps": warps,
        "num_stages": min(stages, room // depth),
    }


@triton.jit
def _stepped(index, stride):
    if stride is not None:
        index = index.to(tl.int64) * stride
    return index


@triton.jit
def elements(matrices, index, rows, columns):
    """The addresses of a tile of an `operand`."""
    first = matrices[0] + tl.cast(index, tl.int64) * matrices[1]
    return first + _stepped(rows, matrices[2])[:, None] + _stepped(columns, matrices[3])[None, :]


@triton.jit
def through(table, places, inside):
    """`table[places]`, or with no table the places themselves."""
    if table is not None:
        places = tl.load(table + places, inside, 0)
    return places


@triton.jit
def banded(tile, high, wide):
    """A tile's place among `high` x `wide`."""
    top = tile // (BAND * wide) * BAND
    size, index = tl.minimum(high - top, BAND), tile - top * wide
    return top + index % size, index // size


@triton.jit
def tile_range(index, size, BLOCK: tl.constexpr):
    places = index * BLOCK + tl.arange(0, BLOCK)
    return places, places < size


@triton.jit
def multiply(a, a_index, rows, has_row, b, b_index, columns, has_column, begin, end, DEPTH: tl.constexpr, table=None):
    """The float32 sum of a[rows, k] b[k, columns] over begin <= k < end. With a table, b's row is table[k]."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for first in range(begin, end, DEPTH):
        steps = first + tl.arange(0, DEPTH)
        inside = steps < end
        left = elements(a, a_index, rows, steps)
        right = elements(b, b_index, through(table, steps, inside), columns)
        left = tl.load(left, has_row[:, None] & inside[None, :], 0.0)
        total = tl.dot(left, tl.load(right, inside[:, None] & has_column[None, :], 0.0), total)
    return total


@triton.jit
def add_bias(total, bias, index, width, columns, has_column):
    if bias is not None:
        total += tl.load(bias + index.to(tl.int64) * width + columns, has_column, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def quarters(tile):
    """By columns. An epilogue that takes them in turn needs fewer registers."""
    left, right = halves(tile)
    first, second = halves(left)
    third, fourth = halves(right)
    return first, second, third, fourth
