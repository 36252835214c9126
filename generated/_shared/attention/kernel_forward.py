"""Attention forward in Triton, with an online softmax. repair.py explains REPAIR.

A program takes one tile of queries and walks down the span of keys that they see. Key tiles are counted from the
span's end, so nothing past it is read, and only tiles on the span's edges are masked. With an attn_mask it visits only
the tiles that are not empty.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.attention.dropout import Dropout, kept_weights, load_seeds, stream_seeds
from generated._shared.attention.masks import by_shared_bias, load_bias, mask_bits, mask_tiles, start_walk, take_step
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
from generated._shared.attention.tiles import (
    Tiling,
    mask_edges,
    schedule,
    section_size,
    softmax_end,
    softmax_step,
)
from generated._shared.common.arithmetic import LOG2E, LOWEST, tanh
from generated._shared.heads.tiles import load_rows, matrices
from justgoal_kernels.launch import cdiv, run_triton

_VARYING = ["spans", "lists", "words", "bias", "dropout", "heads", "group", "length", "key_length", "section", "tasks"]


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    query,
    key,
    value,
    sinks,
    spans,
    lists,
    words,
    bias,
    dropout,
    output,
    lse,
    nan_flag,
    heads,
    group,
    length,
    key_length,
    section,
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
    n_tiles = tl.cdiv(length, QUERIES)
    for turn in range(count_tasks(nan_flag, tasks, REPAIR)):
        index, tile = repair_task(turn, n_tiles) if REPAIR else schedule(n_tiles, section)
        index = by_shared_bias(index, heads, bias)
        batch, head = index // heads, index % heads
        tile = n_tiles - 1 - tile  # late queries see the most keys
        first, documents = tile * QUERIES, 1
        if REPAIR:
            wanted = holds_nan(output, batch, head, first, length, QUERIES, VALUE_DIM, VALUE_WIDTH)
            numbers, documents = number_documents(spans, batch, first, length, wanted, QUERIES)
        for document in range(documents):
            chosen = numbers == document if REPAIR else None
            q = load_rows(query, batch, head, first, length, QUERIES, DIM, WIDTH)
            low, high, start, stop, all_low, all_high = chosen_span(
                spans, batch, first, length, key_length, QUERIES, chosen
            )
            total = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
            peak = tl.full((QUERIES,), LOWEST, tl.float32)  # finite, so that a masked row gives no NaN
            mass = tl.zeros((QUERIES,), tl.float32)
            if dropout is not None:
                query_seeds = load_seeds(dropout[0], index, first, length, QUERIES)
            steps, walk, entry = start_walk(lists, batch, head, tile, start, stop, key_length, KEYS)
            for step in range(steps):
                at, following = take_step(lists, walk, entry, step, step + 1, key_length, KEYS)
                k = load_rows(key, batch, head // group, at, key_length, KEYS, DIM, WIDTH)
                scores = tl.dot(q, k.T)
                if softcap is not None:
                    scores = tanh(scores * softcap)
                if bias is not None:
                    added = load_bias(bias, batch, head, first, at, length, key_length, QUERIES, KEYS)
                    scores = scores * factor + added
                scores = mask_bits(scores, words, batch, head, tile, entry)
                scores = mask_edges(scores, at, low, high, all_low, all_high)
                weights, shrink, peak, mass = softmax_step(scores, factor * LOG2E if bias is None else None, peak, mass)
                if dropout is not None:
                    key_seeds = stream_seeds(dropout[1], index // group, at, key_length, KEYS)
                    weights = tl.where(kept_weights(query_seeds, key_seeds, dropout[2]), weights, 0.0)
                v = load_rows(value, batch, head // group, at, key_length, KEYS, VALUE_DIM, VALUE_WIDTH)
                total = tl.dot(weights.to(v.dtype), confine(v, at, start, stop, REPAIR), total * shrink[:, None])
                entry = following

            row_lse, norm = softmax_end(peak * (1 / LOG2E) if bias is None else peak, mass, sinks, head)
            if dropout is not None:
                norm /= dropout[3]
            if REPAIR:  # the lse is right already, since hidden scores are replaced and not multiplied
                total = tl.where((low < high)[:, None], total, 0.0)
            else:
                rows = first + tl.arange(0, QUERIES)
                tl.store(lse + index.to(tl.int64) * length + rows, row_lse, rows < length)
                flag_nan(nan_flag, total)
            store_chosen(output, batch, head, first, length, total * norm[:, None], VALUE_DIM, chosen)


class AttentionForward(NamedTuple):
    """The launches for one call. `spans` are those of the queries."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    spans: tuple[Any, ...]
    scale: float
    softcap: float
    output: Tensor
    lse: Tensor
    nan_flag: Tensor | None
    dropout: Dropout | None = None
    tiled_bias: bool = False  # see masks.py

    def run(self, tiling: Tiling, repair: bool = False) -> None:
        (batch, heads, length, _), (_, key_heads, key_length, _) = self.query.shape, self.key.shape
        queries, keys, warps, stages = tiling
        n_tiles, tma = cdiv(length, queries), not repair
        tasks = batch * heads * n_tiles
        run_triton(
            attention_forward,
            repair_grid(tasks) if repair else tasks,
            matrices(self.query, queries, tma),
            matrices(self.key, keys, tma),
            matrices(self.value, keys, tma),
            self.sinks,
            self.spans,
            *mask_tiles(self.attn_mask, length, key_length, queries, keys, None, batch if self.tiled_bias else 0),
            self.dropout,
            matrices(self.output, queries, tma),
            self.lse,
            self.nan_flag,
            heads,
            heads // key_heads,
            length,
            key_length,
            section_size(batch * heads, n_tiles),
            self.softcap or self.scale,
            self.scale / self.softcap if self.softcap else None,
            tasks,
            **head_sizes(self.query, self.value),
            QUERIES=queries,
            KEYS=keys,
            REPAIR=repair,
            num_warps=warps,
            num_stages=stages,
        )

    def repair(self) -> None:
        """Follows the kernel that filled the output."""
        if self.nan_flag is not None:
            self.run(repair_tiling(self.query, self.value), repair=True)
