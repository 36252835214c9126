"""Attention backward in Triton, in two passes with no atomics. repair.py explains REPAIR.

The first takes a tile of queries, walks down their keys for the query gradient, and leaves each row's statistics for
the second. That takes a tile of keys and walks down their queries, over all heads of the group, for the key and value
gradients. Tiles are counted from a span's end, so nothing past it is read, and only those on its edges are masked.
With an attn_mask both passes visit only the tiles that are not empty.
An additive mask can put a row's lse so low that float32 loses its mass. The first pass finds the mass of such a row
again. Both passes then take that lse off the scores, and after it the logarithm of the mass.
With dropout the gradients of the scores are those times the kept share, which the results are divided by at the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.attention.dropout import Dropout, kept_weights, load_seeds, stream_seeds
from generated._shared.attention.masks import (
    by_shared_bias,
    load_bias,
    load_transposed_bias,
    mask_bits,
    mask_tiles,
    start_walk,
    take_step,
)
from generated._shared.attention.repair import (
    chosen_span,
    confine,
    count_tasks,
    flag_nan,
    head_sizes,
    holds_nan,
    number_documents,
    repair_grid,
    repair_task,
    repair_tiling,
    store_chosen,
)
from generated._shared.attention.tiles import Tiling, Visibility, mask_edges, schedule, section_size, tile_span
from generated._shared.common.arithmetic import LOG2E, exp, tanh
from generated._shared.heads.tiles import load_rows, matrices
from justgoal_kernels.launch import cdiv, run_triton, scratch, tiles

_VARYING = ["spans", "lists", "words", "bias", "dropout", "end", "heads", "length", "key_length", "section", "tasks"]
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
    return values


@triton.jit
def row_delta(grad, out, PADDED: tl.constexpr):
    """Each row's product of its output and that output's gradient. If PADDED, that of a zero output may be NaN."""
    terms = grad.to(tl.float32) * out.to(tl.float32)
    return tl.sum(tl.where(out == 0, 0.0, terms) if PADDED else terms, 1)


@triton.jit(do_not_specialize=[*_VARYING, "group"])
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
    dropout,
    grad_query,
    stats,
    bases,
    pitch,
    end,
    nan_flag,
    heads,
    group,
    length,
    key_length,
    section,
    scale,
    factor,
    softcap,
    tasks,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    REPAIR: tl.constexpr,
):
    """A repair leaves the statistics of every tile, since the first launch may have been another kernel's."""
    n_tiles = tl.cdiv(length, QUERIES)
    for turn in range(count_tasks(nan_flag, tasks, REPAIR)):
        index, tile = repair_task(turn, n_tiles) if REPAIR else schedule(n_tiles, section)
        index = by_shared_bias(index, heads, bias)
        batch, head = index // heads, index % heads
        tile = n_tiles - 1 - tile  # late queries see the most keys
        first, place = tile * QUERIES, (batch, head, tile)
        rows = first + tl.arange(0, QUERIES)
        at_rows = index.to(tl.int64) * length + rows
        grad = load_rows(grad_output, batch, head, first, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
        out = load_rows(output, batch, head, first, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
        delta = row_delta(grad, out, nan_flag is not None)
        if grad_lse is not None:
            delta -= tl.load(grad_lse + at_rows, rows < length, 0.0)
        natural = tl.load(lse + at_rows, rows < length, 0.0)
        row_lse = tl.where(natural == float("-inf"), 0.0, natural * LOG2E)
        low, high, start, stop, all_low, all_high = tile_span(spans, batch, first, length, key_length, QUERIES)
        steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, key_length, KEYS)
        edges = (low, high, all_low, all_high)
        if grad_query is not None or bias is not None:
            q = load_rows(query, batch, head, first, length, QUERIES, DIM, WIDTH)
        base = None if bias is None else _base(natural)[:, None]
        if bias is not None:
            lowered, mass = _base(natural), tl.zeros((QUERIES,), tl.float32)
            for step in tl.range(tl.where(tl.min(lowered) < 0, steps, 0), num_stages=1):
                at = take_step(lists, walk, tl.load(walk + step), step, step, key_length, KEYS)[0]
                scores = tl.dot(q, load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH).T)
                tile_bias = load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
                unscaled = _weights(scores, 0.0, factor, softcap, tile_bias, base, None, place, 0, at, edges)[0]
                mass += tl.sum(unscaled, 1)
            row_lse = tl.where(lowered < 0, tl.log2(tl.where(mass > 0, mass, 1.0)), row_lse)
        skew = _skew(end, length)
        own_stats = stats + (index.to(tl.int64) * pitch + rows)
        pair = (delta.to(tl.int32, bitcast=True).to(tl.int64) << 32) | row_lse.to(tl.uint32, bitcast=True).to(tl.int64)
        tl.store(own_stats + skew, pair, rows < length)
        tl.store(own_stats, 0, rows < skew)
        if bases is not None:
            own_bases = bases + (index.to(tl.int64) * pitch + rows)
            tl.store(own_bases + skew, lowered, rows < length)
            tl.store(own_bases, 0.0, rows < skew)

        if grad_query is not None:
            if dropout is not None:
                query_seeds, delta = load_seeds(dropout[0], index, first, length, QUERIES), delta * dropout[3]
            documents = 1
            if REPAIR:
                wanted = holds_nan(grad_query, batch, head, first, length, QUERIES, DIM, WIDTH)
                numbers, documents = number_documents(spans, batch, first, length, wanted, QUERIES)
            for document in range(documents):
                chosen = numbers == document if REPAIR else None
                if REPAIR:
                    start, stop = chosen_span(spans, batch, first, length, key_length, QUERIES, chosen)[2:4]
                    steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, key_length, KEYS)
                total = tl.zeros((QUERIES, WIDTH), tl.float32)
                for step in range(steps):
                    at, following = take_step(lists, walk, entry, step, step + 1, key_length, KEYS)
                    k = load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH)
                    v = load_rows(value, batch, head // group, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
                    k, v = confine(k, at, start, stop, REPAIR), confine(v, at, start, stop, REPAIR)
                    added = (
                        None
                        if bias is None
                        else load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
                    )
                    weights, derivative = _weights(
                        tl.dot(q, k.T), row_lse[:, None], factor, softcap, added, base, words, place, entry, at, edges
                    )
                    grad_weights = tl.dot(grad, v.T)
                    if dropout is not None:
                        key_seeds = stream_seeds(dropout[1], index // group, at, key_length, KEYS)
                        grad_weights = tl.where(kept_weights(query_seeds, key_seeds, dropout[2]), grad_weights, 0.0)
                    total = tl.dot((weights * (grad_weights - delta[:, None]) * derivative).to(k.dtype), k, total)
                    entry = following
                total = tl.where((low < high)[:, None], total * scale, 0.0)
                flag_nan(None if REPAIR else nan_flag, total)
                store_chosen(grad_query, batch, head, first, length, total, DIM, chosen)


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_keys(
    query,
    key,
    value,
    grad_output,
    lse,
    stats,
    bases,
    end,
    spans,
    lists,
    words,
    bias,
    dropout,
    grad_key,
    grad_value,
    nan_flag,
    heads,
    length,
    key_length,
    section,
    scale,
    factor,
    softcap,
    tasks,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    REPAIR: tl.constexpr,
):
    """`heads` are those of the keys. A repair takes both gradients."""
    n_tiles = tl.cdiv(key_length, KEYS)
    for turn in range(count_tasks(nan_flag, tasks, REPAIR)):
        index, tile = repair_task(turn, n_tiles) if REPAIR else schedule(n_tiles, section)
        index = by_shared_bias(index, heads, bias)
        batch, head = index // heads, index % heads
        first, documents = tile * KEYS, 1  # early keys are seen by the most queries
        if REPAIR:
            wanted = holds_nan(grad_key, batch, head, first, key_length, KEYS, DIM, WIDTH)
            wanted |= holds_nan(grad_value, batch, head, first, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
            numbers, documents = number_documents(spans, batch, first, key_length, wanted, KEYS)
        for document in range(documents):
            chosen = numbers == document if REPAIR else None
            k = load_rows(key, batch, head, first, key_length, KEYS, DIM, WIDTH)
            if grad_key is not None:
                v = load_rows(value, batch, head, first, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
            low, high, start, stop, all_low, all_high = chosen_span(
                spans, batch, first, key_length, length, KEYS, chosen
            )
            key_total = tl.zeros((KEYS, WIDTH), tl.float32)
            value_total = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
            skew = _skew(end, length)
            aligned_stop = tl.where(start < stop, ((stop + skew + 3) & -4) - skew, 0)
            steps, walk, entry = start_walk(lists, batch, head, tile, start, aligned_stop, length, QUERIES)
            if dropout is not None:
                key_seeds = load_seeds(dropout[1], index, first, key_length, KEYS)
            for step in range(steps * GROUP):
                at, following = take_step(lists, walk, entry, step // GROUP, (step + 1) // GROUP, length, QUERIES)
                member = step % GROUP
                query_head, query_index = head * GROUP + member, index * GROUP + member
                q = load_rows(query, batch, query_head, at, length, QUERIES, DIM, WIDTH)
                grad = load_rows(grad_output, batch, query_head, at, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
                q, grad = confine(q, at, start, stop, REPAIR), confine(grad, at, start, stop, REPAIR)
                pairs = _load_stats(stats, query_index, at + skew, QUERIES)
                row_lse, delta = _unpack(confine(pairs, at, start, stop, REPAIR, AXIS=1))
                added, base = None, None
                if bias is not None:
                    added = load_transposed_bias(bias, batch, query_head, at, first, length, key_length, QUERIES, KEYS)
                    if bases is None:
                        columns = at + tl.arange(0, QUERIES)[None, :]
                        base = _base(tl.load(lse + query_index.to(tl.int64) * length + columns, columns >= 0, 0.0))
                    else:
                        base = bases.load([query_index, at + skew])
                place, edges = (batch, query_head, tile), (low, high, all_low, all_high)
                weights, derivative = _weights(
                    tl.dot(k, q.T), row_lse, factor, softcap, added, base, words, place, entry, at, edges
                )
                # In this order, each product runs while the elementwise work for the next is done.
                if grad_key is not None:
                    grad_weights = tl.dot(v, grad.T)
                dropped = weights
                if dropout is not None:
                    query_seeds = stream_seeds(dropout[0], query_index, at, length, QUERIES)
                    kept = kept_weights(key_seeds, query_seeds, dropout[2])
                    dropped = tl.where(kept, weights, 0.0)
                if grad_value is not None:
                    value_total = tl.dot(dropped.to(grad.dtype), grad, value_total)
                if grad_key is not None:
                    if dropout is not None:
                        grad_weights, delta = tl.where(kept, grad_weights, 0.0), delta * dropout[3]
                    key_total = tl.dot((weights * (grad_weights - delta) * derivative).to(q.dtype), q, key_total)
                entry = following
            seen = (low < high)[:, None]
            if grad_key is not None:
                key_total = tl.where(seen, key_total * scale, 0.0)
                flag_nan(None if REPAIR else nan_flag, key_total)
                store_chosen(grad_key, batch, head, first, key_length, key_total, DIM, chosen)
            if grad_value is not None:
                if dropout is not None:
                    value_total *= 1 / dropout[3]
                value_total = tl.where(seen, value_total, 0.0)
                flag_nan(None if REPAIR else nan_flag, value_total)
                store_chosen(grad_value, batch, head, first, key_length, value_total, VALUE_DIM, chosen)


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


class Gradients(NamedTuple):
    """None where one is not wanted."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    sinks: Tensor | None


class AttentionBackward:
    """The launches for one call. The query pass must come first, since the others read its statistics."""

    def __init__(
        self,
        grad_output: Tensor,
        grad_lse: Tensor | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        cu_seq_q: Tensor | None,
        output: Tensor,
        lse: Tensor,
        scale: float,
        softcap: float,
        nan_flag: Tensor | None,
        dropout: Dropout | None = None,
        tiled_bias: bool = False,
    ) -> None:
        self.query, self.key, self.value, self.attn_mask, self.nan_flag = query, key, value, attn_mask, nan_flag
        self.output, self.lse, self.grad_output, self.grad_lse = output, lse, grad_output, grad_lse
        self.batch, self.heads, self.length = query.shape[:3]
        self.key_heads, self.key_length = key.shape[1:3]
        self.pitch = 8 * cdiv(self.length + 3, 8)
        self.stats = scratch(self.batch * self.heads, self.pitch, dtype=torch.int64)  # lse in base 2, and delta
        self.bases = scratch(self.batch * self.heads, self.pitch) if tiled_bias else None  # `_base`, for TMA to read
        self.end = None if cu_seq_q is None else cu_seq_q[-1:]
        self.dropout, self.tiled_batches = dropout, self.batch if tiled_bias else 0
        self.scalars = (
            scale / (dropout.kept_share if dropout else 1),
            softcap or scale,
            scale / softcap if softcap else None,
        )

    def query_pass(self, tiling: Tiling, spans: Any, grad_query: Tensor | None, repair: bool = False) -> None:
        queries, keys, warps, stages = tiling
        n_tiles, all_heads, tma = cdiv(self.length, queries), self.batch * self.heads, not repair
        tasks, lengths = all_heads * n_tiles, (self.length, self.key_length)
        run_triton(
            attention_backward_queries,
            repair_grid(tasks) if repair else tasks,
            matrices(self.query, queries, tma),
            matrices(self.key, keys, tma),
            matrices(self.value, keys, tma),
            matrices(self.output, queries, tma=False),
            matrices(self.grad_output, queries, tma),
            self.lse,
            self.grad_lse,
            spans,
            *mask_tiles(self.attn_mask, *lengths, queries, keys, None, self.tiled_batches),
            self.dropout,
            None if grad_query is None else matrices(grad_query, queries, tma),
            self.stats,
            self.bases,
            self.pitch,
            self.end,
            self.nan_flag,
            self.heads,
            self.heads // self.key_heads,
            *lengths,
            section_size(all_heads, n_tiles),
            *self.scalars,
            tasks,
            **head_sizes(self.query, self.value),
            QUERIES=queries,
            KEYS=keys,
            REPAIR=repair,
            num_warps=warps,
            num_stages=stages,
        )

    def key_pass(
        self, tiling: Tiling, spans: Any, grad_key: Tensor | None, grad_value: Tensor | None, repair: bool = False
    ) -> None:
        keys, queries, warps, stages = tiling
        n_tiles, all_heads, tma = cdiv(self.key_length, keys), self.batch * self.key_heads, not repair
        tasks, group = all_heads * n_tiles, self.heads // self.key_heads
        descriptor = tiles(self.stats, (1, queries)) if tma else None
        run_triton(
            attention_backward_keys,
            repair_grid(tasks) if repair else tasks,
            matrices(self.query, queries, tma),
            matrices(self.key, keys, tma),
            matrices(self.value, keys, tma),
            matrices(self.grad_output, queries, tma),
            self.lse,
            (descriptor,) if descriptor else (self.stats, self.pitch),
            None if self.bases is None else tiles(self.bases, (1, queries)),
            self.end,
            spans,
            *mask_tiles(self.attn_mask, self.key_length, self.length, keys, queries, group, self.tiled_batches),
            self.dropout,
            *(None if grad is None else matrices(grad, keys, tma) for grad in (grad_key, grad_value)),
            self.nan_flag,
            self.key_heads,
            self.length,
            self.key_length,
            section_size(all_heads, n_tiles),
            *self.scalars,
            tasks,
            **head_sizes(self.query, self.value),
            GROUP=group,
            QUERIES=queries,
            KEYS=keys,
            REPAIR=repair,
            num_warps=warps,
            num_stages=stages,
        )

    def sink_pass(self, sinks: Tensor | None, grad_sinks: Tensor) -> None:
        arguments = (sinks, self.lse, self.stats, self.pitch, self.end, grad_sinks, self.batch, self.length)
        run_triton(attention_backward_sinks, self.heads, *arguments, BLOCK=4096, num_warps=16)

    def run(self, tilings: Sequence[Tiling], visibility: Visibility, sinks: Tensor | None, grads: Gradients) -> None:
        """`tilings` has the query pass, then the KV pass. With a third, the value gradient has a pass of its own."""
        (query_tiling, *key_tilings), lengths = tilings, (self.length, self.key_length)
        query_spans, key_spans = visibility.query_spans(*lengths), None
        self.query_pass(query_tiling, query_spans, grads.query)
        if grads.sinks is not None:
            self.sink_pass(sinks, grads.sinks)
        if grads.key is not None:
            key_spans = visibility.key_spans(*lengths)
            passes = [(grads.key, grads.value)] if len(key_tilings) == 1 else [(grads.key, None), (None, grads.value)]
            for tiling, each in zip(key_tilings, passes, strict=True):
                self.key_pass(tiling, key_spans, *each)
        self.repair(query_spans, key_spans, grads.query, grads.key, grads.value)

    def repair(
        self,
        query_spans: Any,
        key_spans: Any,
        grad_query: Tensor | None,
        grad_key: Tensor | None,
        grad_value: Tensor | None,
    ) -> None:
        """Follows the kernels that filled these gradients."""
        if self.nan_flag is None or (grad_query is None and grad_key is None):
            return
        tiling = repair_tiling(self.query, self.value)
        self.query_pass(tiling, query_spans, grad_query, repair=True)
        if grad_key is not None:
            self.key_pass(tiling, key_spans, grad_key, grad_value, repair=True)
