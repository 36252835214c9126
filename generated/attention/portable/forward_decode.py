"""Attention forward for a few queries against a long cache.

The queries of all heads that share a key head are the rows of one tile, so the cache is read once. The keys are split
among enough programs to fill the GPU. Each leaves its rows' weighted sums, peaks and masses, which a second kernel
joins. With an attn_mask a program first trims its keys to those that some row sees, so padding is skipped.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.attention.masks import mask_strides
from generated._shared.attention.tiles import Tiling, is_hopper, row_spans, softmax_end, softmax_step
from generated._shared.common.arithmetic import FAR, LOWEST, exp, tanh
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.heads.tiles import load_rows, matrices, padded
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, scratch, target

# By tile width. Fewer queries get fewer rows.
HOPPER = {
    64: Tiling(rows=64, step=64, warps=4, stages=3),
    128: Tiling(rows=64, step=64, warps=4, stages=3),
    256: Tiling(rows=32, step=32, warps=4, stages=3),
    512: Tiling(rows=16, step=32, warps=4, stages=2),
}
SMALL = {
    64: Tiling(rows=64, step=64, warps=4, stages=3),
    128: Tiling(rows=64, step=64, warps=4, stages=2),
    256: Tiling(rows=32, step=32, warps=4, stages=2),
    512: Tiling(rows=16, step=16, warps=4, stages=2),
}  # within 99 KiB
PER_SM = 2  # programs
PER_SM_MASKED = 8  # more and shorter ones, since they differ in length
FEWEST_KEYS = 128  # for each program
MOST_SPLITS = 128


@triton.jit
def _addresses(tensor, batch, head, row):
    return tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2] + row.to(tl.int64) * tensor[3]


@triton.jit
def _load_mask(rows, stride, keys, inside):
    """As an additive mask."""
    values = tl.load(rows[:, None] + keys.to(tl.int64)[None, :] * stride, inside[None, :], 0)
    added = tl.where(values, 0.0, float("-inf")) if rows.dtype.element_ty == tl.int1 else values.to(tl.float32)
    return tl.where(inside[None, :], added, float("-inf"))


@triton.jit
def _trim(rows, stride, start, stop, BLOCK: tl.constexpr):
    """The part of [start, stop) from the first key that a row sees to the last."""
    first, last = FAR, 0
    for at in range(start, stop, BLOCK):
        keys = at + tl.arange(0, BLOCK)
        seen = _load_mask(rows, stride, keys, keys < stop) != float("-inf")
        first = tl.minimum(first, tl.min(tl.where(seen, keys[None, :], FAR)))
        last = tl.maximum(last, tl.max(tl.where(seen, keys[None, :] + 1, 0)))
    return first, last


@triton.jit(do_not_specialize=["mask", "spans", "key_heads", "group", "length", "key_length", "splits"])
def attention_split(
    query,
    key,
    value,
    mask,
    spans,
    partials,
    key_heads,
    group,
    length,
    key_length,
    splits,
    factor,
    softcap,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL, LET_NEXT_START=True)
    n_tiles = tl.cdiv(group * length, ROWS)
    tile, split = tl.program_id(0) % n_tiles, tl.program_id(0) // n_tiles % splits
    index = tl.program_id(0) // n_tiles // splits
    batch, head = index // key_heads, index % key_heads
    rows = tl.minimum(tile * ROWS + tl.arange(0, ROWS), group * length - 1)  # spare rows repeat the last
    columns = tl.arange(0, WIDTH)[None, :]
    q = tl.load(
        _addresses(query, batch, head * group + rows // length, rows % length)[:, None] + columns, columns < DIM, 0.0
    )

    start, stop = tl.maximum(-spans[0], 0), tl.minimum(length + spans[1], key_length)
    share = tl.cdiv(tl.maximum(stop - start, 0), KEYS * splits) * KEYS
    stop -= split * share
    start = tl.maximum(start, stop - share)
    if mask is not None:
        own = tl.minimum(tile * ROWS + tl.arange(0, MASK_ROWS), group * length - 1)
        mask_rows = _addresses(mask, batch, head * group + own // length, own % length)
        start, stop = _trim(mask_rows, mask[4], start, stop, 2048 // MASK_ROWS)
    low, high = tl.maximum(rows % length - spans[0], start)[:, None], (rows % length + spans[1] + 1)[:, None]

    total = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), KEYS)):
        at = stop - (step + 1) * KEYS
        keys = at + tl.arange(0, KEYS)
        scores = tl.dot(q, load_rows(key, batch, head, at, key_length, KEYS, DIM, WIDTH).T)
        if softcap is not None:
            scores = tanh(scores * softcap)
        scores *= factor
        if mask is not None:
            scores += _load_mask(mask_rows, mask[4], keys, keys >= start)
        scores = tl.where((keys[None, :] >= low) & (keys[None, :] < high), scores, float("-inf"))
        weights, shrink, peak, mass = softmax_step(scores, None, peak, mass)
        v = load_rows(value, batch, head, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])

    real = tile * ROWS + tl.arange(0, ROWS) < group * length
    partials += ((index.to(tl.int64) * group * length + rows) * splits + split) * (VALUE_WIDTH + 4)
    tl.store(partials[:, None] + tl.arange(0, VALUE_WIDTH)[None, :], total, real[:, None])
    tl.store(partials + VALUE_WIDTH, peak, real)
    tl.store(partials + VALUE_WIDTH + 1, mass, real)


@triton.jit(do_not_specialize=["output", "heads", "length", "splits"])
def attention_join(
    partials,
    sinks,
    output,
    lse,
    heads,
    length,
    splits,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0)
    batch, head = row // length // heads, row // length % heads
    partials += row.to(tl.int64) * splits * (WIDTH + 4)
    every = tl.arange(0, SPLITS)
    peaks = tl.load(partials + every * (WIDTH + 4) + WIDTH, every < splits, LOWEST)
    masses = tl.load(partials + every * (WIDTH + 4) + WIDTH + 1, every < splits, 0.0)
    peak = tl.max(peaks)
    row_lse, norm = softmax_end(peak, tl.sum(masses * exp(peaks - peak)), sinks, head)
    columns = tl.arange(0, WIDTH)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for first in range(0, splits, BLOCK):
        some = first + tl.arange(0, BLOCK)[:, None]
        mine = partials + some * (WIDTH + 4)
        weight = exp(tl.load(mine + WIDTH, some < splits, LOWEST) - peak)
        total += weight * tl.load(mine + columns[None, :], some < splits, 0.0)
    tl.store(_addresses(output, batch, head, row % length) + columns, tl.sum(total, 0) * norm, columns < DIM)
    tl.store(lse + row, row_lse)


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    batch, heads, length, dim = query.shape
    _, key_heads, key_length, value_dim = value.shape
    group, width = heads // key_heads, padded(value_dim)
    most_rows, keys, warps, stages = (HOPPER if is_hopper() else SMALL)[max(padded(dim), width, 64)]
    rows = min(padded(group * length), most_rows)
    spans = row_spans(length, key_length, left, right, bottom_right, None, None, None)
    seen = min(length + spans[1], key_length) - max(-spans[0], 0)
    n_tiles = batch * key_heads * cdiv(group * length, rows)
    wanted = (PER_SM if attn_mask is None else PER_SM_MASKED) * target().sm_count // n_tiles
    # The grid changes only where the length reaches a power of two, so that a growing cache keeps its plan.
    splits = max(min(wanted, next_power_of_2(seen + 1) // (2 * FEWEST_KEYS), MOST_SPLITS), 1)
    partials = scratch(batch * heads * length, splits, width + 4)  # the sum, then the peak and the mass
    mask = None if attn_mask is None else (attn_mask, *mask_strides(attn_mask))
    run_triton(
        attention_split,
        n_tiles * splits,
        *(matrices(tensor, keys, tma=False) for tensor in (query, key, value)),
        mask,
        spans,
        partials,
        key_heads,
        group,
        length,
        key_length,
        splits,
        softcap or scale,
        scale / softcap if softcap else None,
        DIM=dim,
        VALUE_DIM=value_dim,
        WIDTH=padded(dim),
        VALUE_WIDTH=width,
        ROWS=rows,
        MASK_ROWS=rows if mask and any(mask[2:4]) else 1,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
        **pdl_options(),
    )
    run_triton(
        attention_join,
        batch * heads * length,
        partials,
        sinks,
        matrices(output, 1, tma=False),
        lse,
        heads,
        length,
        splits,
        DIM=value_dim,
        WIDTH=width,
        SPLITS=MOST_SPLITS,
        BLOCK=min(8192 // width, 32),
        **pdl_options(),
    )
