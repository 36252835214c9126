"""Tiles of rows of [B, H, S, D] tensors, through TMA or through pointers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import next_power_of_2, tiles


def padded(dim: int) -> int:
    """The tile width for a head dimension."""
    return max(16, next_power_of_2(dim))


def matrices(tensor: Tensor, rows: int, tma: bool = True) -> tuple[Any, ...]:
    """A [B, H, S, D] tensor, for `load_rows` and `store_rows` in tiles of this many rows."""
    descriptor = tiles(tensor, (1, 1, rows, padded(tensor.shape[3]))) if tma else None
    return (descriptor,) if descriptor else (tensor, *tensor.stride()[:3])


@triton.jit
def _addresses(matrix, batch, head, first, length, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    start = batch.to(tl.int64) * matrix[1] + head.to(tl.int64) * matrix[2] + first.to(tl.int64) * matrix[3]
    inside = (first + rows >= 0) & (first + rows < length)
    if DIM < WIDTH:
        inside &= columns < DIM
    return matrix[0] + start + (rows * matrix[3] + columns), inside


@triton.jit
def load_rows(matrix, batch, head, first, length, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The [ROWS, WIDTH] tile from row `first` on, with zeros outside [0, length) x [0, DIM)."""
    if len(matrix) == 1:
        tile = matrix[0].load([batch, head, first, 0]).reshape(ROWS, WIDTH)
    else:
        pointers, inside = _addresses(matrix, batch, head, first, length, ROWS, DIM, WIDTH)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_rows(matrix, batch, head, first, length, tile, DIM: tl.constexpr):
    """Stores what `load_rows` would read."""
    if len(matrix) == 1:
        matrix[0].store([batch, head, first, 0], tile.to(matrix[0].dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        pointers, inside = _addresses(matrix, batch, head, first, length, tile.shape[0], DIM, tile.shape[1])
        tl.store(pointers, tile, inside)
