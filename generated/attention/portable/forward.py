"""Attention forward, with an online softmax.

A program takes one tile of queries and walks down the span of keys that they see. Key tiles are counted from the
span's end, so nothing past it is read, and only tiles on the span's edges are masked. With an attn_mask it visits only
the tiles that are not empty.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import LOG2E, LOWEST, tanh
from generated._shared.heads.tiles import load_rows, matrices, padded, store_rows
from generated.attention.portable.masks import is_additive, load_bias, mask_bits, mask_tiles, start_walk, take_step
from generated.attention.portable.tiles import (
    Tiling,
    is_hopper,
    mask_edges,
    row_spans,
    schedule,
    section_size,
    softmax_end,
    softmax_step,
    tile_span,
)
from justgoal_kernels.launch import cdiv, run_triton

# By tile width. Triton keeps a block's warps in step, so on Hopper the softmax overlaps
# the GEMMs only where two blocks share an SM.
HOPPER = {
    64: Tiling(rows=64, step=64, warps=4, stages=3),
    128: Tiling(rows=128, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=64, warps=8, stages=2),
    512: Tiling(rows=64, step=32, warps=8, stages=2),
}
HOPPER_EXTRAS = HOPPER | {128: Tiling(rows=64, step=64, warps=4, stages=3)}
HOPPER_ADDITIVE = HOPPER | {
    128: Tiling(rows=64, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=32, warps=8, stages=3),
}
SMALL = {
    64: Tiling(rows=128, step=64, warps=4, stages=2),
    128: Tiling(rows=128, step=64, warps=8, stages=2),
    256: Tiling(rows=64, step=32, warps=4, stages=2),
    512: Tiling(rows=32, step=16, warps=8, stages=2),
}  # within 99 KiB
SMALL_ADDITIVE = SMALL | {128: Tiling(rows=64, step=32, warps=4, stages=2)}


@triton.jit(do_not_specialize=["spans", "lists", "words", "bias", "heads", "group", "length", "key_length", "section"])
def attention_forward(
    query,
    key,
    value,
    sinks,
    spans,
    lists,
    words,
    bias,
    output,
    lse,
    heads,
    group,
    length,
    key_length,
    section,
    factor,
    softcap,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    n_tiles = tl.cdiv(length, QUERIES)
    index, tile = schedule(n_tiles, section)
    batch, head = index // heads, index % heads
    tile = n_tiles - 1 - tile  # late queries see the most keys
    first = tile * QUERIES
    q = load_rows(query, batch, head, first, length, QUERIES, DIM, WIDTH)
    low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, length, key_length, QUERIES)

    total = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
    peak = tl.full((QUERIES,), LOWEST, tl.float32)  # finite, so that a masked row gives no NaN
    mass = tl.zeros((QUERIES,), tl.float32)
    steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, key_length, KEYS)
    for step in range(steps):
        at, following = take_step(lists, walk, entry, step, step + 1, key_length, KEYS)
        k = load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH)
        scores = tl.dot(q, k.T)
        if softcap is not None:
            scores = tanh(scores * softcap)
        if bias is not None:
            scores = scores * factor + load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
        scores = mask_edges(mask_bits(scores, words, batch, head, tile, entry), at, low, high, all_low, all_high)
        weights, shrink, peak, mass = softmax_step(scores, factor * LOG2E if bias is None else None, peak, mass)
        v = load_rows(value, batch, head // group, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])
        entry = following

    row_lse, norm = softmax_end(peak * (1 / LOG2E) if bias is None else peak, mass, sinks, head)
    rows = first + tl.arange(0, QUERIES)
    tl.store(lse + index.to(tl.int64) * length + rows, row_lse, rows < length)
    store_rows(output, batch, head, first, length, total * norm[:, None], VALUE_DIM)


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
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
    extras = left >= 0 or softcap or document_ids is not None or cu_seq_q is not None or attn_mask is not None
    table = (HOPPER_EXTRAS if extras else HOPPER) if is_hopper() else SMALL
    if is_additive(attn_mask):
        table = HOPPER_ADDITIVE if is_hopper() else SMALL_ADDITIVE
    queries, keys, warps, stages = table[max(padded(dim), padded(value_dim), 64)]
    n_tiles = cdiv(length, queries)
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    run_triton(
        attention_forward,
        batch * heads * n_tiles,
        matrices(query, queries),
        matrices(key, keys),
        matrices(value, keys),
        sinks,
        spans,
        *mask_tiles(attn_mask, length, key_length, queries, keys),
        matrices(output, queries),
        lse,
        heads,
        heads // key_heads,
        length,
        key_length,
        section_size(batch * heads, n_tiles),
        softcap or scale,
        scale / softcap if softcap else None,
        DIM=dim,
        VALUE_DIM=value_dim,
        WIDTH=padded(dim),
        VALUE_WIDTH=padded(value_dim),
        QUERIES=queries,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
    )
