"""Attention forward, with an online softmax.

A program takes one tile of queries and walks down the span of keys that they see. Key tiles are counted from the
span's end, so nothing past it is read, and only tiles on the span's edges are masked.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton
from justgoal_kernels.triton_lib import (
    LOG2E,
    is_hopper,
    load_rows,
    mask_edges,
    matrices,
    padded,
    row_spans,
    schedule,
    section_size,
    store_rows,
    tanh,
    tile_span,
)

# (queries, keys, warps, stages) by tile width. Triton keeps a block's warps in step, so on Hopper the softmax overlaps
# the matrix products only where two blocks share an SM.
HOPPER = {64: (64, 64, 4, 3), 128: (128, 64, 4, 2), 256: (128, 64, 8, 2)}
HOPPER_EXTRAS = {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)}
SMALL = {64: (128, 64, 4, 2), 128: (128, 64, 8, 2), 256: (64, 32, 4, 2)}  # within 99 KiB


@triton.jit(do_not_specialize=["spans", "heads", "group", "length", "key_length", "section"])
def attention_forward(
    query, key, value, sinks, spans, output, lse, heads, group, length, key_length, section, factor, softcap,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    n_tiles = tl.cdiv(length, QUERIES)
    index, tile = schedule(n_tiles, section)
    batch, head = index // heads, index % heads
    first = (n_tiles - 1 - tile) * QUERIES  # late queries see the most keys
    q = load_rows(query, batch, head, first, length, QUERIES, DIM, WIDTH)
    low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, length, key_length, QUERIES)

    total = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
    peak = tl.full((QUERIES,), -1e37, tl.float32)  # finite, so that a masked row gives no NaN
    mass = tl.zeros((QUERIES,), tl.float32)
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), KEYS)):
        at = stop - (step + 1) * KEYS
        k = load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH)
        scores = tl.dot(q, k.T)
        if softcap is not None:
            scores = tanh(scores * softcap)
        scores = mask_edges(scores, at, low, high, all_low, all_high)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        mass = mass * shrink + tl.sum(weights, 1)
        peak = new_peak
        v = load_rows(value, batch, head // group, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])

    decay = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2E
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.exp2(sink - new_peak)
        peak = new_peak
    rows = first + tl.arange(0, QUERIES)
    tl.store(lse + index.to(tl.int64) * length + rows, (peak + tl.log2(mass)) * (1 / LOG2E), rows < length)
    total *= tl.where(mass == 0, 0.0, decay / mass)[:, None]
    store_rows(output, batch, head, first, length, total, VALUE_DIM)


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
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
    extras = left >= 0 or softcap or document_ids is not None or cu_seq_q is not None
    table = (HOPPER_EXTRAS if extras else HOPPER) if is_hopper() else SMALL
    queries, keys, warps, stages = table[max(padded(dim), padded(value_dim), 64)]
    n_tiles = cdiv(length, queries)
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    run_triton(
        attention_forward, batch * heads * n_tiles,
        matrices(query, queries), matrices(key, keys), matrices(value, keys), sinks, spans,
        matrices(output, queries), lse,
        heads, heads // key_heads, length, key_length, section_size(batch * heads, n_tiles),
        (softcap or scale) * LOG2E.value, scale / softcap if softcap else None,
        DIM=dim, VALUE_DIM=value_dim, WIDTH=padded(dim), VALUE_WIDTH=padded(value_dim),
        QUERIES=queries, KEYS=keys, num_warps=warps, num_stages=stages,
    )  # fmt: skip
