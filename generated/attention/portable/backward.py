"""Attention backward, in two passes with no atomics.

The first takes a tile of queries, walks down their keys for the query gradient, and leaves each row's statistics for
the second. That takes a tile of keys and walks down their queries, over all heads of the group, for the key and value
gradients. Tiles are counted from a span's end, so nothing past it is read, and only those on its edges are masked.
With an attn_mask both passes visit only the tiles that are not empty.
An additive mask can put a row's lse so low that float32 loses its mass. The first pass finds the mass of such a row
again. Both passes then take that lse off the scores, and after it the logarithm of the mass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import LOG2E, exp, tanh
from generated._shared.heads.tiles import load_rows, matrices, padded, store_rows
from generated.attention.portable.masks import is_additive, load_bias, mask_bits, mask_tiles, start_walk, take_step
from generated.attention.portable.tiles import (
    Tiling,
    is_hopper,
    mask_edges,
    row_spans,
    schedule,
    section_size,
    tile_span,
)
from justgoal_kernels.launch import cdiv, run_triton, scratch, tiles

# By tile width: the query pass, then the KV pass. With a third
# entry, the value gradient has a pass of its own, since both accumulators would not fit in registers.
HOPPER = {
    64: [Tiling(rows=64, step=64, warps=4, stages=3), Tiling(rows=64, step=64, warps=4, stages=3)],
    128: [Tiling(rows=128, step=64, warps=8, stages=3), Tiling(rows=64, step=64, warps=4, stages=2)],
    256: [
        Tiling(rows=128, step=32, warps=8, stages=3),
        Tiling(rows=128, step=32, warps=8, stages=3),
        Tiling(rows=128, step=32, warps=8, stages=4),
    ],
    512: [
        Tiling(rows=64, step=32, warps=8, stages=1),
        Tiling(rows=64, step=32, warps=8, stages=1),
        Tiling(rows=64, step=32, warps=8, stages=2),
    ],
}
HOPPER_EXTRAS = HOPPER | {
    128: [Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=128, step=64, warps=8, stages=3)]
}
HOPPER_ADDITIVE = HOPPER | {
    64: [Tiling(rows=64, step=32, warps=4, stages=4), Tiling(rows=64, step=64, warps=4, stages=2)],
    128: [Tiling(rows=128, step=64, warps=8, stages=2), Tiling(rows=128, step=32, warps=8, stages=3)],
    256: [Tiling(rows=128, step=32, warps=8, stages=2)] * 3,
}
HOPPER_FEW = [
    Tiling(rows=16, step=64, warps=4, stages=4),
    Tiling(rows=64, step=16, warps=4, stages=3),
]  # up to 16 queries against more keys, at widths up to 128
SMALL = {  # within 99 KiB
    64: [Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=64, step=32, warps=4, stages=2)],
    128: [Tiling(rows=64, step=32, warps=4, stages=2), Tiling(rows=64, step=32, warps=4, stages=2)],
    256: [
        Tiling(rows=64, step=16, warps=4, stages=2),
        Tiling(rows=64, step=16, warps=4, stages=2),
        Tiling(rows=64, step=32, warps=4, stages=2),
    ],
    512: [
        Tiling(rows=16, step=16, warps=4, stages=1),
        Tiling(rows=16, step=16, warps=4, stages=1),
        Tiling(rows=16, step=16, warps=4, stages=1),
    ],
}
SWAMPED = tl.constexpr(-(2.0**14))


@triton.jit
def _weights(scores, lse, factor, softcap, added, base, words, place, entry, first, edges):
    """The softmax weights, and the derivative of the cap."""
    derivative = 1.0
    if softcap is not None:
        scores = tanh(scores * softcap)
        derivative = 1.0 - scores * scores
    if added is not None:
        scores, factor = scores * factor + added - base, 1.0
    scores = mask_edges(mask_bits(scores, words, *place, entry), first, *edges)
    return tl.exp2(scores * (factor * LOG2E) - lse), derivative


@triton.jit
def _base(lse):
    """The lse of a row that is swamped, and else 0."""
    return tl.where((lse < SWAMPED) & (lse > float("-inf")), lse, 0.0)


@triton.jit
def _skew(end, length):
    """Row r's statistics are in column r + skew, so that the real rows end on a boundary that TMA can start from."""
    if end is not None:
        length = tl.minimum(tl.load(end), length).to(tl.int32)
    return -length & 3


@triton.jit
def _unpack(pair):
    return pair.to(tl.int32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _load_stats(stats, index, first, SIZE: tl.constexpr):
    if len(stats) == 1:
        values = stats[0].load([index, first])
    else:
        columns = tl.multiple_of(first, 4) + tl.arange(0, SIZE)[None, :]
        values = tl.load(stats[0] + index.to(tl.int64) * stats[1] + columns, columns >= 0, 0)
    return _unpack(values)


@triton.jit(
    do_not_specialize=["spans", "lists", "words", "bias", "end", "heads", "group", "length", "key_length", "section"]
)
def attention_backward_queries(
    query,
    key,
    value,
    output,
    grad_output,
    lse,
    grad_lse,
    spans,
    lists,
    words,
    bias,
    grad_query,
    stats,
    pitch,
    end,
    heads,
    group,
    length,
    key_length,
    section,
    scale,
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
    first, place = tile * QUERIES, (batch, head, tile)
    rows = first + tl.arange(0, QUERIES)
    at_rows = index.to(tl.int64) * length + rows
    grad = load_rows(grad_output, batch, head, first, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
    out = load_rows(output, batch, head, first, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + at_rows, rows < length, 0.0)
    natural = tl.load(lse + at_rows, rows < length, 0.0)
    row_lse = tl.where(natural == float("-inf"), 0.0, natural * LOG2E)
    low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, length, key_length, QUERIES)
    steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, key_length, KEYS)
    edges, base = (low, high, all_low, all_high), None
    if grad_query is not None or bias is not None:
        q = load_rows(query, batch, head, first, length, QUERIES, DIM, WIDTH)
    if bias is not None:
        lowered = _base(natural)
        base, mass = lowered[:, None], tl.zeros((QUERIES,), tl.float32)
        for step in tl.range(tl.where(tl.min(lowered) < 0, steps, 0), num_stages=1):
            at = take_step(lists, walk, tl.load(walk + step), step, step, key_length, KEYS)[0]
            scores = tl.dot(q, load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH).T)
            tile_bias = load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
            mass += tl.sum(_weights(scores, 0.0, factor, softcap, tile_bias, base, None, place, 0, at, edges)[0], 1)
        row_lse = tl.where(lowered < 0, tl.log2(tl.where(mass > 0, mass, 1.0)), row_lse)
    skew = _skew(end, length)
    stats += index.to(tl.int64) * pitch + rows
    pair = (delta.to(tl.int32, bitcast=True).to(tl.int64) << 32) | row_lse.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(stats + skew, pair, rows < length)
    tl.store(stats, 0, rows < skew)

    if grad_query is not None:
        total = tl.zeros((QUERIES, WIDTH), tl.float32)
        for step in range(steps):
            at, following = take_step(lists, walk, entry, step, step + 1, key_length, KEYS)
            k = load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH)
            v = load_rows(value, batch, head // group, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
            added = None if bias is None else load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
            weights, derivative = _weights(
                tl.dot(q, k.T), row_lse[:, None], factor, softcap, added, base, words, place, entry, at, edges
            )
            grad_weights = tl.dot(grad, v.T)
            total = tl.dot((weights * (grad_weights - delta[:, None]) * derivative).to(k.dtype), k, total)
            entry = following
        store_rows(grad_query, batch, head, first, length, tl.where((low < high)[:, None], total * scale, 0.0), DIM)


@triton.jit(
    do_not_specialize=["spans", "lists", "words", "bias", "end", "key_heads", "length", "key_length", "section"]
)
def attention_backward_keys(
    query,
    key,
    value,
    grad_output,
    lse,
    stats,
    end,
    spans,
    lists,
    words,
    bias,
    grad_key,
    grad_value,
    key_heads,
    length,
    key_length,
    section,
    scale,
    factor,
    softcap,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    index, tile = schedule(tl.cdiv(key_length, KEYS), section)
    batch, head = index // key_heads, index % key_heads
    first = tile * KEYS  # early keys are seen by the most queries
    k = load_rows(key, batch, head, first, key_length, KEYS, DIM, WIDTH)
    if grad_key is not None:
        v = load_rows(value, batch, head, first, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
    low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, key_length, length, KEYS)
    key_total = tl.zeros((KEYS, WIDTH), tl.float32)
    value_total = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
    skew = _skew(end, length)
    stop = tl.where(start < stop, ((stop + skew + 3) & -4) - skew, 0)
    steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, length, QUERIES)
    for step in range(steps * GROUP):
        at, following = take_step(lists, walk, entry, step // GROUP, (step + 1) // GROUP, length, QUERIES)
        member = step % GROUP
        q = load_rows(query, batch, head * GROUP + member, at, length, QUERIES, DIM, WIDTH)
        grad = load_rows(grad_output, batch, head * GROUP + member, at, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
        row_lse, delta = _load_stats(stats, index * GROUP + member, at + skew, QUERIES)
        added, base = None, None
        if bias is not None:
            added = load_bias(bias, batch, head * GROUP + member, at, first, length, key_length, QUERIES, KEYS).T
            columns = at + tl.arange(0, QUERIES)[None, :]
            base = _base(tl.load(lse + (index * GROUP + member).to(tl.int64) * length + columns, columns >= 0, 0.0))
        place, edges = (batch, head * GROUP + member, tile), (low, high, all_low, all_high)
        weights, derivative = _weights(
            tl.dot(k, q.T), row_lse, factor, softcap, added, base, words, place, entry, at, edges
        )
        # In this order, each product runs while the elementwise work for the next is done.
        if grad_key is not None:
            grad_weights = tl.dot(v, grad.T)
        if grad_value is not None:
            value_total = tl.dot(weights.to(grad.dtype), grad, value_total)
        if grad_key is not None:
            key_total = tl.dot((weights * (grad_weights - delta) * derivative).to(q.dtype), q, key_total)
        entry = following
    seen = (low < high)[:, None]
    if grad_key is not None:
        store_rows(grad_key, batch, head, first, key_length, tl.where(seen, key_total * scale, 0.0), DIM)
    if grad_value is not None:
        store_rows(grad_value, batch, head, first, key_length, tl.where(seen, value_total, 0.0), VALUE_DIM)


@triton.jit(do_not_specialize=["end", "batches", "length"])
def attention_backward_sinks(sinks, lse, stats, pitch, end, grad_sinks, batches, length, BLOCK: tl.constexpr):
    head = tl.program_id(0)
    sink = tl.load(sinks + head).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for batch in range(batches):
        index = tl.cast(batch, tl.int64) * tl.num_programs(0) + head
        mine = stats + index * pitch + _skew(end, length)
        for first in range(0, length, BLOCK):
            rows = first + tl.arange(0, BLOCK)
            delta = _unpack(tl.load(mine + rows, rows < length, 0))[1]
            row_lse = tl.load(lse + index * length + rows, rows < length, float("-inf"))
            total -= tl.where(row_lse > float("-inf"), exp(sink - row_lse) * delta, 0.0)
    tl.store(grad_sinks + head, tl.sum(total))


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    grad_lse: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    output: Tensor,
    lse: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    batch, heads, length, dim = query.shape
    _, key_heads, key_length, value_dim = value.shape
    pitch = 8 * cdiv(length + 3, 8)
    stats = scratch(batch * heads, pitch, dtype=torch.int64)  # each row's lse in base 2, and its delta
    end = None if cu_seq_q is None else cu_seq_q[-1:]
    scalars = (scale, softcap or scale, scale / softcap if softcap else None)
    sizes = {"DIM": dim, "VALUE_DIM": value_dim, "WIDTH": padded(dim), "VALUE_WIDTH": padded(value_dim)}

    extras = left >= 0 or document_ids is not None or cu_seq_q is not None or attn_mask is not None
    table = (HOPPER_EXTRAS if extras else HOPPER) if is_hopper() else SMALL
    if is_additive(attn_mask) and is_hopper():
        table = HOPPER_ADDITIVE
    width = max(padded(dim), padded(value_dim), 64)
    few = is_hopper() and length <= 16 < key_length and width <= 128 and cu_seq_q is None
    (queries, keys, warps, stages), *key_tiles = HOPPER_FEW if few else table[width]
    n_tiles = cdiv(length, queries)
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    run_triton(
        attention_backward_queries,
        batch * heads * n_tiles,
        matrices(query, queries),
        matrices(key, keys),
        matrices(value, keys),
        matrices(output, queries, tma=False),
        matrices(grad_output, queries),
        lse,
        grad_lse,
        spans,
        *mask_tiles(attn_mask, length, key_length, queries, keys),
        None if grad_query is None else matrices(grad_query, queries),
        stats,
        pitch,
        end,
        heads,
        heads // key_heads,
        length,
        key_length,
        section_size(batch * heads, n_tiles),
        *scalars,
        **sizes,
        QUERIES=queries,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
    )
    if grad_sinks is not None:
        run_triton(
            attention_backward_sinks,
            heads,
            sinks,
            lse,
            stats,
            pitch,
            end,
            grad_sinks,
            batch,
            length,
            4096,
            num_warps=16,
        )
    if grad_key is None:
        return

    spans = row_spans(key_length, length, right, left, bottom_right, document_ids, cu_seq_k, cu_seq_q)
    passes = [(grad_key, grad_value)] if len(key_tiles) == 1 else [(grad_key, None), (None, grad_value)]
    for (keys, queries, warps, stages), grads in zip(key_tiles, passes, strict=True):
        n_tiles = cdiv(key_length, keys)
        descriptor = tiles(stats, (1, queries))
        run_triton(
            attention_backward_keys,
            batch * key_heads * n_tiles,
            matrices(query, queries),
            matrices(key, keys),
            matrices(value, keys),
            matrices(grad_output, queries),
            lse,
            (descriptor,) if descriptor else (stats, pitch),
            end,
            spans,
            *mask_tiles(attn_mask, key_length, length, keys, queries, heads // key_heads),
            *(None if grad is None else matrices(grad, keys) for grad in grads),
            key_heads,
            length,
            key_length,
            section_size(batch * key_heads, n_tiles),
            *scalars,
            **sizes,
            GROUP=heads // key_heads,
            QUERIES=queries,
            KEYS=keys,
            num_warps=warps,
            num_stages=stages,
        )
