"""The GEMM mainloop in Triton: one tile, from K-major or MN-major operands whose rows may be gathered."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import target

GROUP_M = tl.constexpr(8)  # tiles of rows that go through all columns together, so that both operands stay in L2


def operand(matrices: Tensor) -> tuple[Any, ...]:
    """The pointer, and the strides between matrices, rows and columns. None stands for a constant one."""
    between, rows, columns = (0, *matrices.stride())[-3:]
    return (matrices, between, None, columns) if rows == 1 and columns != 1 else (matrices, between, rows, None)


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def gemm_options(config: GemmConfig) -> dict[str, Any]:
    """A GEMM's constants and options. Where shared memory is short, BLOCK_K is halved, and then stages are dropped."""
    block_m, block_n, block_k, warps, stages = config
    room = (target().shared_memory - 8192) // (2 * (block_m + block_n))
    block_k = block_k if room >= 3 * block_k else block_k // 2
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "num_warps": warps,
        "num_stages": min(stages, room // block_k),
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
def gather(table, places, inside):
    """`table[places]`, or with no table the places themselves."""
    if table is not None:
        places = tl.load(table + places, inside, 0)
    return places


@triton.jit
def swizzle_tile(tile, high, wide):
    """A tile's place among `high` x `wide`, in groups of GROUP_M rows of tiles."""
    top = tile // (GROUP_M * wide) * GROUP_M
    size, index = tl.minimum(high - top, GROUP_M), tile - top * wide
    return top + index % size, index // size


@triton.jit
def tile_range(index, size, BLOCK: tl.constexpr):
    places = index * BLOCK + tl.arange(0, BLOCK)
    return places, places < size


@triton.jit
def gemm_tile(
    a, a_index, rows, has_row, b, b_index, columns, has_column, begin, end, BLOCK_K: tl.constexpr, table=None
):
    """The float32 sum of a[rows, k] b[k, columns] over begin <= k < end. With a table, b's row is table[k]."""
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for first in range(begin, end, BLOCK_K):
        ks = first + tl.arange(0, BLOCK_K)
        inside = ks < end
        left = elements(a, a_index, rows, ks)
        right = elements(b, b_index, gather(table, ks, inside), columns)
        left = tl.load(left, has_row[:, None] & inside[None, :], 0.0)
        acc = tl.dot(left, tl.load(right, inside[:, None] & has_column[None, :], 0.0), acc)
    return acc


@triton.jit
def add_bias(acc, bias, index, width, columns, has_column):
    if bias is not None:
        acc += tl.load(bias + index.to(tl.int64) * width + columns, has_column, 0.0).to(tl.float32)[None, :]
    return acc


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
