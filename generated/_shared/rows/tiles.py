"""Tiles of [rows, width] matrices, and gradients that are summed over all rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, target


def row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)


def row_tiling(width: int, tile: int, per_thread: int) -> dict[str, Any]:
    """The constants of `row_tile` and `num_warps`, for tiles of whole rows that have about `tile` elements."""
    columns = next_power_of_2(width)
    rows = max(tile // columns, 1)
    warps = min(max(rows * columns // (32 * per_thread), 1), 16)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def persistent(tiling: dict[str, Any], count: int, bytes_each: int, warps_per_sm: int, stages: int) -> tuple[int, int]:
    """How many programs should stride over `count` rows, and how many stages of their loads fit in shared memory."""
    per_sm = max(warps_per_sm // tiling["num_warps"], 1)
    fit = 1 + (target().shared_memory // per_sm - 8192) // (tiling["ROWS"] * tiling["COLUMNS"] * bytes_each)
    return min(cdiv(count, tiling["ROWS"]), per_sm * target().sm_count), max(min(stages, fit), 1)


@triton.jit
def row_tile(tile, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The rows [ROWS, 1], the columns [1, COLUMNS], and which elements exist."""
    rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


def element_tiling(count: int, width: int, tile: int) -> tuple[int, dict[str, Any]]:
    """The grid and the constants of `element_tile`. Tiles are as wide as they can be without much padding."""
    columns = min(next_power_of_2(width), tile)
    while columns > 256 and -width % columns > width // 16:
        columns //= 2
    return cdiv(count, tile // columns) * cdiv(width, columns), {"ROWS": tile // columns, "COLUMNS": columns}


@triton.jit
def element_tile(tile, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """As `row_tile`, for tiles that need not hold whole rows."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tile % across).to(width.dtype) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < width)


@triton.jit
def load_scale(weight, columns, offset, WIDTH: tl.constexpr):
    """offset + weight, or ones if there is no weight."""
    if weight is None:
        scale = tl.full(columns.shape, 1.0, tl.float32)
    else:
        scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset
    return scale


@triton.jit
def centre(x, mean, inside, WIDTH: tl.constexpr, REFINE: tl.constexpr):
    """x - mean, and zero outside. REFINE also removes the mean's rounding error, which float32 data can show."""
    x = tl.where(inside, x - mean, 0.0)
    if REFINE:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    return x


@triton.jit
def store_share(shares, share, WIDTH: tl.constexpr):
    """Sums a [ROWS, COLUMNS] tile over its rows, into this program's row of `shares`, unless that is None."""
    if shares is not None:
        columns = tl.arange(0, share.shape[1])
        tl.store(shares + tl.program_id(0) * WIDTH + columns, tl.sum(share, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _add_shares(
    shares, totals, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr
):
    wait_for_previous_kernel(PDL)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for index in tl.static_range(len(totals)):
        if index == tl.program_id(1):
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(0, count, ROWS):
                rows = first + tl.arange(0, ROWS)[:, None]
                inside = (rows < count) & (columns[None, :] < WIDTH)
                total += tl.load(shares[index] + rows * WIDTH + columns[None, :], inside, 0.0)
            tl.store(totals[index] + columns, tl.sum(total, 0), columns < WIDTH)


def add_shares(*pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """For each (shares, total) that is not None: adds up the float32 [programs, width] shares, in a fixed order."""
    wanted = [(shares, total) for shares, total in pairs if shares is not None and total is not None]
    if wanted:
        count, width = wanted[0][0].shape
        rows, columns = (256, 16) if width > 512 else (1024, 8)
        run_triton(
            _add_shares,
            (cdiv(width, columns), len(wanted)),
            *zip(*wanted, strict=True),
            count,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            **pdl_options(),
        )
