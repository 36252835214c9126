"""Keeps NaN and infinity inside the packed document that holds them.

Tiles cross the boundaries of documents. A masked score has a weight of zero, but zero times NaN or infinity is NaN, so
such a value reaches the neighbours in its tile. Clearing those rows in every call would slow the main loop. Instead a
kernel raises `nan_flag` when it stores a NaN, and a second launch follows, with REPAIR, which ends at once unless the
flag is up. Otherwise it recomputes each tile that holds NaN, one document at a time, with zeros for the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.attention.tiles import Tiling, tile_span
from generated._shared.common.arithmetic import FAR
from generated._shared.heads.tiles import _addresses, load_rows, padded, store_rows
from justgoal_kernels.launch import run_triton, scratch, target


@triton.jit
def clear_nan_flag(nan_flag):
    tl.store(nan_flag, 0)


def new_nan_flag(document_ids: Tensor | None, offsets: Tensor | None) -> Tensor | None:
    """A call without documents needs none."""
    if document_ids is None and offsets is None:
        return None
    nan_flag = scratch(1, dtype=torch.int32)
    run_triton(clear_nan_flag, 1, nan_flag, num_warps=1)
    return nan_flag


def head_sizes(query: Tensor, value: Tensor) -> dict[str, int]:
    """The kernels' constants for both head dimensions."""
    dim, value_dim = query.shape[3], value.shape[3]
    return {"DIM": dim, "VALUE_DIM": value_dim, "WIDTH": padded(dim), "VALUE_WIDTH": padded(value_dim)}


def repair_tiling(query: Tensor, value: Tensor) -> Tiling:
    """Small, so that it fits every card and compiles quickly."""
    rows = 16 if max(padded(query.shape[3]), padded(value.shape[3])) > 256 else 32
    return Tiling(rows=rows, step=rows, warps=4, stages=1)


def repair_grid(tasks: int) -> int:
    """One wave of programs, since nearly every launch has nothing to do."""
    return min(tasks, 2 * target().sm_count)


@triton.jit
def flag_nan(nan_flag, tile):
    if nan_flag is not None:
        sums = tl.sum(tile, 1)
        tl.store(nan_flag + tl.zeros(sums.shape, tl.int32), 1, sums != sums)


@triton.jit
def count_tasks(nan_flag, tasks, REPAIR: tl.constexpr):
    """How many tiles this program takes. The compiler removes a loop over one."""
    count = 1
    if REPAIR:
        count = tl.where(tl.load(nan_flag) == 0, 0, tl.cdiv(tasks - tl.program_id(0), tl.num_programs(0)))
    return count


@triton.jit
def repair_task(turn, n_tiles):
    """The (head, tile) of this program's turn."""
    task = turn * tl.num_programs(0) + tl.program_id(0)
    return task // n_tiles, task % n_tiles


@triton.jit
def holds_nan(result, batch, head, first, length, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    tile = load_rows(result, batch, head, first, length, ROWS, DIM, WIDTH).to(tl.float32)
    return tl.max((tile != tile).to(tl.int32)) > 0


@triton.jit
def number_documents(spans, batch, first, length, wanted, ROWS: tl.constexpr):
    """Numbers the documents of a tile's rows from 0. Also gives their count, or 0 unless the tile is `wanted`.

    Rows whose spans overlap are in one document. A row that meets nothing goes with the row before it.
    """
    rows = first + tl.arange(0, ROWS)
    table, follows = spans[0] + batch.to(tl.int64) * 2 * length + rows, (rows > first) & (rows < length)
    low, high = tl.load(table, follows, 0), tl.load(table + length, follows, 0)
    starts = ((low < high) & (low >= tl.load(table + length - 1, follows, 0))).to(tl.int32)
    return tl.cumsum(starts, 0), tl.where(wanted, tl.sum(starts) + 1, 0)


@triton.jit
def confine(tile, first, start, stop, REPAIR: tl.constexpr, AXIS: tl.constexpr = 0):
    """In a repair, puts zeros outside [start, stop) in a tile that begins at `first` along this axis."""
    if REPAIR:
        places = tl.expand_dims(first + tl.arange(0, tile.shape[AXIS]), 1 - AXIS)
        tile = tl.where((places >= start) & (places < stop), tile, tl.zeros_like(tile))
    return tile


@triton.jit
def chosen_span(spans, batch, first, length, other_length, ROWS: tl.constexpr, chosen):
    """As `tile_span`. Unless `chosen` is None, the other rows meet nothing."""
    low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, length, other_length, ROWS)
    if chosen is not None:
        high = tl.where(chosen, high, 0)
        start, stop = tl.min(tl.where(low < high, low, FAR)), tl.max(tl.where(low < high, high, 0))
        all_high = tl.min(high)
    return low, high, start, stop, all_low, all_high


@triton.jit
def store_chosen(matrix, batch, head, first, length, tile, DIM: tl.constexpr, chosen):
    """As `store_rows`. Unless `chosen` is None, it stores only those rows, and takes no TMA descriptor."""
    if chosen is None:
        store_rows(matrix, batch, head, first, length, tile, DIM)
    else:
        pointers, inside = _addresses(matrix, batch, head, first, length, tile.shape[0], DIM, tile.shape[1])
        tl.store(pointers, tile, inside & chosen[:, None])
