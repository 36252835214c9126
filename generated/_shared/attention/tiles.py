"""Tiles, schedules and masks for attention."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import FAR, exp
from justgoal_kernels.launch import cdiv, run_triton, scratch, target


class Tiling(NamedTuple):
    rows: int  # that a program holds: queries, or in the backward's KV passes keys
    step: int  # rows of the other side
    warps: int
    stages: int


def is_hopper() -> bool:
    """With all of its shared memory, so that a test can run another card's tile sizes on one."""
    return target().capability == 90 and target().shared_memory >= 227 * 1024


def section_size(heads: int, tiles_per_head: int, waves: int = 4) -> int:
    """How many heads `schedule` should take together, to fill the GPU about `waves` times."""
    return cdiv(heads, max(1, heads * tiles_per_head // (waves * target().sm_count)))


@triton.jit
def schedule(n_tiles, section):
    """This program's (head, tile) on a one-axis grid of heads x tiles.

    Heads go a section at a time, so that their operands stay in L2. Within one, tile 0 of every head starts first.
    """
    first = tl.program_id(0) // (section * n_tiles) * section
    size = tl.minimum(section, tl.num_programs(0) // n_tiles - first)
    index = tl.program_id(0) - first * n_tiles
    return first + index % size, index // size


@triton.jit(do_not_specialize=["length", "before", "after"])
def _document_spans(ids, spans, length, before, after, BLOCK: tl.constexpr, SEARCH: tl.constexpr):
    blocks = tl.cdiv(length, BLOCK)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    ids += batch * length
    rows = first + tl.arange(0, BLOCK)
    mine = tl.load(ids + rows, rows < length, -1)
    # Where the runs at the block's two ends begin and end.
    last = tl.minimum(first + BLOCK, length) - 1
    begin, cursor = -1, first
    while (begin < 0) & (cursor > 0):
        cursor -= SEARCH
        probe = cursor + tl.arange(0, SEARCH)
        differs = (probe >= 0) & (tl.load(ids + probe, probe >= 0) != tl.load(ids + first))
        begin = tl.max(tl.where(differs, probe + 1, -1))
    end, cursor = length, last + 1
    while (end == length) & (cursor < length):
        probe = cursor + tl.arange(0, SEARCH)
        differs = (probe < length) & (tl.load(ids + probe, probe < length) != tl.load(ids + last))
        end = tl.min(tl.where(differs, probe, length))
        cursor += SEARCH
    other = (mine[None, :] != mine[:, None]) & (rows[None, :] < length)
    low = tl.max(tl.where(other & (rows[None, :] < rows[:, None]), rows[None, :] + 1, tl.maximum(begin, 0)), 1)
    high = tl.min(tl.where(other & (rows[None, :] > rows[:, None]), rows[None, :], end), 1)
    spans += batch * 2 * length + rows
    tl.store(spans, tl.maximum(low, rows - before), rows < length)
    tl.store(spans + length, tl.where(mine == -1, 0, tl.minimum(high, rows + after + 1)), rows < length)


@triton.jit(do_not_specialize=["count", "length", "other_length", "before", "after"])
def _sequence_spans(offsets, other_offsets, spans, count, length, other_length, before, after, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # Binary search for the number of offsets that are at most the row.
    passed, remaining = tl.zeros((BLOCK,), tl.int32), count
    while remaining > 0:
        probe = passed + (remaining + 1) // 2
        passed = tl.where(tl.load(offsets + probe - 1, probe <= count, FAR) <= rows, probe, passed)
        remaining //= 2
    inside = (passed > 0) & (passed < count)
    begin = tl.maximum(tl.load(other_offsets + passed - 1, inside, 0), 0).to(tl.int32)
    end = tl.minimum(tl.load(other_offsets + passed, inside, 0), other_length).to(tl.int32)
    diagonal = rows + end - tl.load(offsets + passed, inside, 0).to(tl.int32)
    tl.store(spans + rows, tl.maximum(begin, diagonal - before), rows < length)
    tl.store(spans + length + rows, tl.minimum(end, diagonal + after + 1), rows < length)


def row_spans(
    length: int,
    other_length: int,
    before: int,
    after: int,
    bottom_right: bool,
    document_ids: Tensor | None,
    offsets: Tensor | None,
    other_offsets: Tensor | None,
) -> tuple[Any, ...]:
    """Every attention mask lets a row meet one span of the other side's rows. Describes those, for `tile_span`.

    For queries, `before` and `after` are the window's left and right; for keys they are its right and left.
    """
    unlimited = max(length, other_length)
    before, after = (unlimited if limit < 0 else min(limit, unlimited) for limit in (before, after))
    if document_ids is not None:
        table = scratch(len(document_ids), 2, length, dtype=torch.int32)
        grid = len(document_ids) * cdiv(length, 64)
        run_triton(_document_spans, grid, document_ids, table, length, before, after, BLOCK=64, SEARCH=2048)
        return (table,)
    if offsets is not None:
        table = scratch(1, 2, length, dtype=torch.int32)
        sizes = (len(offsets), length, other_length, before, after)
        run_triton(_sequence_spans, cdiv(length, 128), offsets, other_offsets, table, *sizes, BLOCK=128)
        return (table,)
    shift = other_length - length if bottom_right else 0
    return before - shift, after + shift


class Visibility(NamedTuple):
    """The options that decide which keys a query sees, apart from an attn_mask."""

    left: int
    right: int
    bottom_right: bool
    document_ids: Tensor | None
    cu_seq_q: Tensor | None = None
    cu_seq_k: Tensor | None = None

    def is_packed(self) -> bool:
        return self.document_ids is not None or self.cu_seq_q is not None

    def query_spans(self, length: int, key_length: int) -> tuple[Any, ...]:
        return row_spans(length, key_length, *self)

    def key_spans(self, length: int, key_length: int) -> tuple[Any, ...]:
        left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k = self
        return row_spans(key_length, length, right, left, bottom_right, document_ids, cu_seq_k, cu_seq_q)


@triton.jit
def tile_span(spans, batch, first, length, other_length, ROWS: tl.constexpr):
    """For the rows from `first` on: each one's span [low, high), the span that any meets, and the one that all do."""
    rows = first + tl.arange(0, ROWS)
    if len(spans) == 1:
        table = spans[0] + batch.to(tl.int64) * 2 * length + rows
        low, high = tl.load(table, rows < length, 0), tl.load(table + length, rows < length, 0)
        any_low, any_high = tl.min(tl.where(low < high, low, FAR)), tl.max(tl.where(low < high, high, 0))
        all_low, all_high = tl.max(low), tl.min(tl.where(rows < length, high, FAR))
    else:
        last = tl.minimum(first + ROWS, length) - 1
        low, high = tl.maximum(rows - spans[0], 0), tl.minimum(rows + spans[1] + 1, other_length)
        any_low, any_high = tl.maximum(first - spans[0], 0), tl.minimum(last + spans[1] + 1, other_length)
        all_low, all_high = tl.maximum(last - spans[0], 0), tl.minimum(first + spans[1] + 1, other_length)
    return low, high, any_low, any_high, all_low, all_high


@triton.jit
def mask_edges(scores, first, low, high, all_low, all_high):
    """Sets scores outside each row's span to -inf. Tiles that every row meets in full skip the work."""
    if (first < all_low) | (first + scores.shape[1] > all_high):
        columns = first + tl.arange(0, scores.shape[1])[None, :]
        scores = tl.where((columns >= low[:, None]) & (columns < high[:, None]), scores, float("-inf"))
    return scores


@triton.jit
def softmax_step(scores, factor, peak, mass):
    """One tile of an online softmax: its weights, what the earlier ones shrink by, and each row's new peak and mass.

    `factor` takes scores to base 2, which the peak is then in. With None both are natural and may be of any size.
    """
    if factor is None:
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = exp(scores - new_peak[:, None]), exp(peak - new_peak)
    else:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, shrink = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, shrink, new_peak, mass * shrink + tl.sum(weights, 1)


@triton.jit
def softmax_end(peak, mass, sinks, head):
    """From a natural peak: the lse with the head's sink, and the factor that normalises the weighted sum."""
    decay = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        new_peak = tl.maximum(peak, sink)
        decay = exp(peak - new_peak)
        mass = mass * decay + exp(sink - new_peak)
        peak = new_peak
    return peak + tl.log(mass), tl.where(mass == 0, 0.0, decay / mass)
