"""Tiles of heads, and their rotation. A channel's result is `own * x + other * partner's x`."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton


def head_rows(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """The tensor and the strides of all its axes but the last. An axis of size one broadcasts."""
    if tensor is None:
        return None
    return tensor, *(step * (size > 1) for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False))


def rotary_options(
    q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor, rotary_dim: int, interleaved: bool, tile: int
) -> tuple[int, dict[str, Any]]:
    """The number of tiles of about `tile` elements, and the arguments that the rotary kernels share.

    A tile is ROWS heads, counted through the heads, then the samples, then the positions: a position's angles are
    then read from memory once for all samples. q's tiles come first.
    """
    batch, _, length, dim = next(tensor for tensor in (q, k) if tensor is not None).shape
    columns = next_power_of_2(dim)
    rows = max(tile // columns, 1)
    q_heads, k_heads = (0 if tensor is None else tensor.shape[1] for tensor in (q, k))
    return cdiv(batch * length * q_heads, rows) + cdiv(batch * length * k_heads, rows), {
        "cos": head_rows(cos),
        "sin": head_rows(sin),
        "tokens": batch * length,
        "batch": batch,
        "Q_HEADS": q_heads,
        "K_HEADS": k_heads,
        "DIM": dim,
        "ROTARY": rotary_dim,
        "INTERLEAVED": interleaved,
        "PER_PAIR": cos.shape[2] != rotary_dim,
        "ROWS": rows,
        "COLUMNS": columns,
    }


@triton.jit
def head_tile(tile, tokens, batch, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """Each row's batch, head and position, and whether it exists, as [ROWS, 1]."""
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    token = tile * ROWS // HEADS + tl.zeros_like(rows) if HEADS % ROWS == 0 else rows // HEADS
    where = ((token % batch).to(tl.int64), (rows - token * HEADS).to(tl.int64), (token // batch).to(tl.int64))
    return where, token < tokens


@triton.jit
def head_start(tensor, where):
    return tensor[0] + (where[0] * tensor[1] + where[1] * tensor[2] + where[2] * tensor[3])


@triton.jit
def load_partners(start, mask, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMNS: tl.constexpr):
    """For each of the first ROTARY channels, its partner's value in the rows at `start`. Zeros after those."""
    columns = tl.arange(0, COLUMNS)[None, :]
    if INTERLEAVED:
        own = tl.load(start + columns, mask & (columns < ROTARY), 0.0).to(tl.float32)
        even, odd = tl.split(own.reshape(own.shape[0], COLUMNS // 2, 2))
        partners = tl.join(odd, even).reshape(own.shape[0], COLUMNS)
    else:
        partners = tl.load(
            start + _in_runs((columns + ROTARY // 2) % ROTARY, ROTARY // 2), mask & (columns < ROTARY), 0.0
        )
    return partners.to(tl.float32)


@triton.jit
def _in_runs(columns, HALF: tl.constexpr):
    """Tells the compiler that columns which wrap at multiples of HALF can still be loaded 16 bytes at a time."""
    if HALF % 8 == 0:
        columns = tl.max_contiguous(tl.multiple_of(columns, [1, 8]), [1, 8])
    return columns


@triton.jit
def _load_table(
    table,
    where,
    mask,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWAP: tl.constexpr,
):
    start = table[0] + (where[0] * table[1] + where[2] * table[2])
    columns = tl.arange(0, COLUMNS)[None, :]
    if PER_PAIR and INTERLEAVED:
        pairs = tl.arange(0, COLUMNS // 2)[None, :]
        values = tl.load(start + pairs, mask & (pairs < ROTARY // 2), 0.0)
        values = tl.join(values, values).reshape(values.shape[0], COLUMNS)
    elif PER_PAIR:
        values = tl.load(start + _in_runs(columns % (ROTARY // 2), ROTARY // 2), mask & (columns < ROTARY), 0.0)
    elif SWAP:
        values = load_partners(start, mask, ROTARY, INTERLEAVED, COLUMNS)
    else:
        values = tl.load(start + columns, mask & (columns < ROTARY), 0.0)
    return values.to(tl.float32)


@triton.jit
def rotary_factors(
    cos,
    sin,
    where,
    mask,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """`own` and `other`, of the rotation or of its transpose."""
    columns = tl.arange(0, COLUMNS)[None, :]
    own = _load_table(cos, where, mask, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, False)
    other = _load_table(sin, where, mask, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, TRANSPOSED)
    leads = columns % 2 == 0 if INTERLEAVED else columns < ROTARY // 2
    return tl.where(columns < ROTARY, own, 1.0), tl.where(leads == TRANSPOSED, other, -other)


@triton.jit
def apply_rotary(
    tensor,
    cos,
    sin,
    where,
    mask,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """A tile of `tensor`, rotated, in float32."""
    start, columns = head_start(tensor, where), tl.arange(0, COLUMNS)[None, :]
    x = tl.load(start + columns, mask & (columns < DIM), 0.0).to(tl.float32)
    partners = load_partners(start, mask, ROTARY, INTERLEAVED, COLUMNS)
    own, other = rotary_factors(cos, sin, where, mask, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, TRANSPOSED)
    return own * x + other * partners


@triton.jit(do_not_specialize=["tokens", "batch"])
def _rope(
    q,
    k,
    q_out,
    k_out,
    cos,
    sin,
    tokens,
    batch,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    tile, q_tiles = tl.program_id(0), tl.cdiv(tokens * Q_HEADS, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    if q is not None:
        if tile < q_tiles:
            where, mask = head_tile(tile, tokens, batch, Q_HEADS, ROWS)
            rotated = apply_rotary(q, cos, sin, where, mask, DIM, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, TRANSPOSED)
            tl.store(head_start(q_out, where) + columns, rotated, mask & (columns < DIM))
    if k is not None:
        if tile >= q_tiles:
            where, mask = head_tile(tile - q_tiles, tokens, batch, K_HEADS, ROWS)
            rotated = apply_rotary(k, cos, sin, where, mask, DIM, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, TRANSPOSED)
            tl.store(head_start(k_out, where) + columns, rotated, mask & (columns < DIM))


def apply_rotary_qk(
    sources: Sequence[Tensor | None], outputs: Sequence[Tensor | None], transposed: bool, warps: int, *options: Any
) -> None:
    """Rotates q and k into those of the two outputs that are not None. `options` are the rest of `rotary_options`."""
    q, k = (None if output is None else source for source, output in zip(sources, outputs, strict=True))
    if q is not None or k is not None:
        tiles, shared = rotary_options(q, k, *options)
        run_triton(
            _rope,
            tiles,
            *map(head_rows, (q, k, *outputs)),
            **shared,
            TRANSPOSED=transposed,
            num_warps=warps,
            **pdl_options(),
        )
