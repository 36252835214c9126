"""Hopper's attention backward up to 256 channels and with no attn_mask. It gives the same bits on every run.

A first kernel leaves each query's lse and delta. Then one block on each SM takes tiles of 128 keys and streams their
queries past, over the heads of the group, for the key and value gradients. Up to 128 channels that pass also makes the
query gradient, to which the key tiles add their shares in a fixed order. Otherwise the same kernel runs again, with the
sides exchanged. Packed tiles are laid so that one ends with the last sequence, since the rows after it may hold NaN.
With packed documents Triton kernels follow, which recompute the tiles that another document's NaN has reached.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.attention.dropout import Dropout
from generated._shared.attention.kernel_backward import AttentionBackward, Gradients, row_delta
from generated._shared.attention.tiles import Visibility
from generated._shared.common.arithmetic import LOG2E
from generated._shared.heads.tiles import load_rows, matrices, padded, store_rows
from generated._shared.heads.tma import panels, readable, writable
from generated._shared.hopper_attention.arguments import dropout_fields, mask_fields, panel_width, query_sections
from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch, target, tiles

CUDA = CudaFile(__file__)
ROWS = 128
COUNTERS = 4  # of tasks, one for each of three passes, and the NaN flag; the flags of the sums follow them


class Config(NamedTuple):
    """Of one pass."""

    step: int  # streamed rows
    stages: int
    held_stages: int
    # The consumers take no turns (0), or take them for the scores (1), or from a step's last GEMMs to the next one's
    # scores (2).
    turns: int


class Order(NamedTuple):
    """Of a pass's tasks."""

    parts: int  # into how many tasks a key tile's group of heads is split
    band: int  # tiles that every head gets before any gets more
    sections: list[int]  # heads that take turns within a band, and those in its last section


# The fused passes, by width.
FUSED_64 = Config(step=128, stages=2, held_stages=2, turns=0)
FUSED_64_DROPOUT = FUSED_64._replace(turns=2)  # 8% faster than with none, since the mask adds to the arithmetic
FUSED_128 = Config(step=64, stages=3, held_stages=1, turns=1)
FUSED_96 = FUSED_128._replace(turns=2)  # 2% to 3% faster at 96 channels, though not at 80 or 128
# By the sum of both tile widths: the query pass and the KV pass. With a third entry, the value gradient has a pass of
# its own, since both accumulators would not fit in registers.
PASSES_128 = [Config(step=128, stages=4, held_stages=2, turns=0), Config(step=96, stages=4, held_stages=2, turns=0)]
PASSES_256 = [Config(step=64, stages=3, held_stages=2, turns=0), Config(step=64, stages=3, held_stages=2, turns=0)]
PASSES_320 = [Config(step=64, stages=3, held_stages=1, turns=0), Config(step=64, stages=3, held_stages=1, turns=2)]
PASSES_512 = [
    Config(step=48, stages=2, held_stages=1, turns=0),
    Config(step=48, stages=2, held_stages=1, turns=0),
    Config(step=64, stages=2, held_stages=1, turns=0),
]
# Tasks in a section of a KV pass, and in the last. With fewer, each key tile waits for the one before it to add its
# share. With more, they follow so far apart that the queries and sums have left L2.
SECTIONS = (192, 256)
DOCUMENT = 2048  # the length that is assumed for those of `document_ids`


@triton.jit
def _place(end, heads, length, pitch):
    """This program's batch and head, and the first of its 64 columns with the query that goes there."""
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, column = tile // (pitch // 64), tile % (pitch // 64) * 64
    first = column
    if end is not None:
        first -= -tl.minimum(tl.load(end), length).to(tl.int32) & 127
    return batch, head, column, first


@triton.jit(do_not_specialize=["end", "heads", "length", "pitch"])
def attention_statistics(
    output,
    grad_output,
    lse,
    grad_lse,
    sinks,
    stats,
    counters,
    flags,
    shares,
    end,
    heads,
    length,
    pitch,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Each query's lse in base 2 and its delta, and the tile's share of the sink's gradient. Clears the counters.

    PADDED keeps the gradient of padding out of that share. It costs registers, and nothing else needs it.
    """
    batch, head, column, first = _place(end, heads, length, pitch)
    rows, index = first + tl.arange(0, 64), (batch * heads + head).to(tl.int64)
    inside = (rows >= 0) & (rows < length)
    grad = load_rows(grad_output, batch, head, first, length, 64, DIM, WIDTH)
    delta = row_delta(grad, load_rows(output, batch, head, first, length, 64, DIM, WIDTH), PADDED)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + index * length + rows, inside, 0.0)
    row_lse = tl.load(lse + index * length + rows, inside, 0.0) * LOG2E
    row_lse = tl.where(row_lse == float("-inf"), 0.0, row_lse)
    stats += 2 * index * pitch + column + tl.arange(0, 64)
    tl.store(stats, row_lse)
    tl.store(stats + pitch, delta)
    tl.store(flags + tl.program_id(0), 0)
    tl.store(counters + tl.arange(0, 4), 0, tl.program_id(0) == 0)
    if shares is not None:
        share = tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2E - row_lse) * delta
        at = head * (tl.num_programs(0) // heads) + tl.program_id(0) // heads
        tl.store(shares + at, -tl.sum(tl.where(inside, share, 0.0)))


@triton.jit(do_not_specialize=["count"])
def attention_sink_gradient(shares, grad_sinks, count):
    total = tl.zeros((1024,), tl.float32)
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        total += tl.load(shares + tl.program_id(0) * count + at, at < count, 0.0)
    tl.store(grad_sinks + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["end", "heads", "length", "pitch"])
def attention_clear_unmet(
    grad_query, flags, end, heads, length, pitch, DIM: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """Zeros for the tiles of queries that no key tile has met."""
    batch, head, column, first = _place(end, heads, length, pitch)
    if tl.load(flags + (batch * heads + head) * (pitch // 64) + column // STEP * (STEP // 64)) == 0:
        for row in range(first, first + 64, 8):
            store_rows(grad_query, batch, head, row, length, tl.zeros((8, WIDTH), tl.float32), DIM)


def _rough_order(splits: list[int], heads: int, n_tiles: int, steps: int, even: bool) -> Order:
    """For any KV pass: enough parts to fill the GPU, and in long sequences to stay in L2."""
    wanted, most = target().sm_count * (0.9 if even else 1.9), splits[-1]
    enough = (n for n in splits if heads * n_tiles * n >= wanted and (steps // n <= 512 or 2 * n >= most))
    sections = [max(tasks // n_tiles, least) for tasks, least in zip(SECTIONS, (2, 4), strict=True)]
    return Order(next(enough, most), n_tiles, sections)


def _spread(order: Order, steps: int) -> Order:
    """For a fused pass over documents, whose first key tiles have up to so many steps over their whole group.

    A key tile must stay some steps behind the one before it. So the shorter the tasks, the more heads take turns.
    """
    least = round(1260 * order.parts / max(steps, 1))
    return order._replace(sections=[max(each, least) for each in order.sections])


def _dense_order(splits: list[int], heads: int, n_tiles: int, steps: int, causal: bool, dim: int) -> Order:
    """For a fused pass with a full or a causal mask, whose first key tile has `steps` over its whole group."""
    sms = target().sm_count
    # Up to so many heads, with so many steps for each key tile, all fit in L2 together.
    few_heads, few_steps = (32, 4) if dim <= 64 else (16, 6)
    # Heads that leave their tile partly empty take less of L2, and their key tiles follow one another more closely.
    room, band_tiles = (1.5, 8) if 64 < dim < 128 else (1, 12)

    def timed(parts: int) -> tuple[float, Order]:
        longest, tasks, overhead = steps // parts, heads * parts * n_tiles, 2.5 if parts == 1 else 4.5
        fitting = room * (420 if causal else 260) / longest
        section, last = max(round(fitting), 1), max(round(1.4 * fitting), 1)
        if not causal:
            time = cdiv(tasks, sms) * (longest + overhead) + 4 * min(n_tiles, sms / last) + longest / 10
            return time, Order(parts, n_tiles, [section, last])
        bands = cdiv(n_tiles, band_tiles)
        tail = longest / bands / 2
        if tasks <= 1.8 * sms or (longest <= few_steps * n_tiles and heads * parts <= few_heads):
            bands, last, tail = 1, heads * parts, longest / 20
        time = max(tasks / sms * ((longest + longest / n_tiles) / 2 + overhead) + tail, longest + overhead)
        return time, Order(parts, cdiv(n_tiles, bands), [section, last if bands == 1 else section])

    return min(map(timed, splits))[1]


def run_passes(
    grad_output: Tensor,
    grad_lse: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    output: Tensor,
    lse: Tensor,
    visibility: Visibility,
    max_q: int,
    scale: float,
    softcap: float,
    grads: Gradients,
    dropout: Dropout | None = None,
) -> None:
    """With dropout, head dimensions are at most 128."""
    left, right, _, _, cu_seq_q, cu_seq_k = visibility
    grad_query, grad_key, grad_value, grad_sinks = grads
    batch, heads, length, dim = query.shape
    _, key_heads, key_length, value_dim = value.shape
    group, width, value_width = heads // key_heads, panel_width(query), panel_width(value)
    query_end, key_end = (None if offsets is None else offsets[-1:] for offsets in (cu_seq_q, cu_seq_k))
    slack = 0 if cu_seq_q is None else ROWS - 1
    pitch = ROWS * cdiv(length + slack, ROWS)
    programs, where = batch * heads * pitch // 64, (query_end, heads, length, pitch)
    stats, counters = scratch(2 * batch * heads, pitch), scratch(COUNTERS + programs, dtype=torch.int32)
    flags, shares = counters[COUNTERS:], None if grad_sinks is None else scratch(heads, programs // heads)
    packed = visibility.is_packed()
    nan_flag = counters[COUNTERS - 1 :] if packed else None
    run_triton(
        attention_statistics,
        programs,
        matrices(output, 64, tma=False),
        matrices(grad_output, 64, tma=False),
        lse,
        grad_lse,
        None if shares is None else sinks,
        stats,
        counters,
        flags,
        shares,
        *where,
        value_dim,
        padded(value_dim),
        packed and shares is not None,
        num_warps=4 if value_dim <= 64 else 8,
    )
    if shares is not None:
        run_triton(attention_sink_gradient, heads, shares, grad_sinks, shares.shape[1])
    if grad_query is None and grad_key is None:
        return

    sides = (readable(query), readable(grad_output)), (readable(key), readable(value))
    fused = grad_query is not None and grad_key is not None and width == value_width <= 128 and not softcap
    # In a short window, neighbouring key tiles stay close in time only if each finishes a member before the next.
    longest = length if cu_seq_q is None else max_q
    by_member = left >= 0 and right >= 0 and 4 * (left + right) <= longest
    key_tiles = cdiv(key_length + slack, ROWS)
    # Parts are rounded, and in float16 small ones would underflow.
    splits = [n for n in range(1, group + 1) if group % n == 0] if query.dtype == torch.bfloat16 else [1]
    fused_config = FUSED_128 if width > 64 else FUSED_64_DROPOUT if dropout else FUSED_64
    fused_config = FUSED_96 if 80 < dim <= 96 else fused_config
    if fused and not packed and left < 0 and (right < 0 or (right == 0 and length == key_length)):
        steps = group * cdiv(length, fused_config.step)
        key_order = _dense_order(splits, batch * key_heads, key_tiles, steps, right == 0, max(dim, value_dim))
    else:
        steps = 0 if by_member else group * longest // 64
        key_order = _rough_order(splits, batch * key_heads, key_tiles, steps, by_member or right < 0)
        if fused and packed and not by_member:
            document = min(length, DOCUMENT) if cu_seq_q is None else max_q
            key_order = _spread(key_order, group * cdiv(document, fused_config.step))

    def run(number: int, config: Config, spans: Any, own: Tensor | None, values: Tensor | None) -> None:
        """Pass 0 holds queries, and the others keys."""
        (step, stages, held, turns), kv_pass = config, number > 0
        mine, other = sides[::-1] if kv_pass else sides
        if kv_pass:
            n_tiles, task_heads, order = key_tiles, key_heads * key_order.parts, key_order
        else:
            n_tiles, task_heads = pitch // ROWS, heads
            order = Order(1, n_tiles, query_sections(query, key, value))
        with (
            writable(own, order.parts) as own_fields,
            writable(values, order.parts) as value_fields,
            writable(grad_query if fused else None) as query_fields,
        ):
            CUDA.run(
                "attention_backward",
                min(batch * task_heads * n_tiles, target().sm_count),
                *(panels(each, ROWS) for each in mine),
                *(panels(each, step) for each in other),
                tiles(stats, (2, step)),
                stats,
                pitch,
                scratch(64 * programs, width) if fused else None,
                flags,
                *own_fields,
                *value_fields,
                *query_fields,
                *mask_fields(spans),
                mine[0].shape[2],
                other[0].shape[2],
                key_end if kv_pass else query_end,
                query_end,
                counters[number:],
                batch,
                n_tiles,
                task_heads,
                heads // task_heads,
                task_heads // key_heads,
                by_member,
                order.band,
                *order.sections,
                scale / (dropout.kept_share if dropout else 1),
                (softcap or scale) * LOG2E.value,
                scale / (softcap or 1.0),
                nan_flag,
                *dropout_fields(dropout, holds_keys=kv_pass),
                threads=384,
                shared=target().shared_memory,
                overlap=True,
                T=query.dtype,
                WIDTH=width,
                VALUE_WIDTH=value_width,
                DIM=16 * cdiv(dim, 16),
                VALUE_DIM=16 * cdiv(value_dim, 16),
                STEP=step,
                STAGES=stages,
                HELD_STAGES=held,
                TURNS=turns,
                KV_PASS=kv_pass,
                OWN=own is not None,
                VALUES=values is not None,
                FUSED=fused,
                SOFTCAP=softcap > 0,
                TABLE=len(spans) == 1,
                DROPOUT=dropout is not None,
            )

    both = width + value_width
    passes = PASSES_128 if both == 128 else PASSES_256 if both <= 256 else PASSES_512
    passes = PASSES_320 if both == 320 and not softcap else passes
    query_spans = visibility.query_spans(length, key_length)
    if grad_query is not None and not fused:
        run(0, passes[0], query_spans, grad_query, None)
    key_spans = None
    if grad_key is not None:
        key_spans = visibility.key_spans(length, key_length)
        if fused and grad_query is not None:
            run(1, fused_config, key_spans, grad_key, grad_value)
            if packed or key_spans[0] < 0 or key_length + key_spans[1] < length:  # some queries may meet no key
                view, sizes = matrices(grad_query, 8, tma=False), (dim, padded(dim), fused_config.step)
                run_triton(attention_clear_unmet, programs, view, flags, *where, *sizes, num_warps=1)
        elif len(passes) == 2:
            run(1, passes[1], key_spans, grad_key, grad_value)
        else:
            run(1, passes[1], key_spans, grad_key, None)
            run(2, passes[2], key_spans, None, grad_value)
    if packed:
        call = AttentionBackward(
            grad_output, grad_lse, query, key, value, None, cu_seq_q, output, lse, scale, softcap, nan_flag, dropout
        )
        call.repair(query_spans, key_spans, grad_query, grad_key, grad_value)
