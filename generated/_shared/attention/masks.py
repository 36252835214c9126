"""An attn_mask in kernels, and the walk over the tiles that it leaves.

A program holds some rows (queries, or keys in the backward's KV pass) and steps along the other side. Without a mask
its tiles are counted from the end of its span. With one they are counted from the end of the axis, and two small
kernels first list those that are not empty. They also pack a boolean mask, into one word for each row of a tile.

An additive mask may be a `tiled_bias`. That is read by TMA, the batches that share it run together so that they find it
in L2, and the survey of a tile ends at its first row unless that is all hidden.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton, scratch, tiles


def is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool


def mask_strides(mask: Tensor) -> list[int]:
    """With 0 for each axis that is broadcast."""
    return [0 if size == 1 else step for size, step in zip(mask.shape, mask.stride(), strict=True)]


def _values(mask: Tensor) -> tuple[Any, ...]:
    """For `_load_values`. The last stride is left out if rows can be read eight elements at a time."""
    *outer, inner = mask_strides(mask)
    aligned = inner == 1 and not any(each % 8 for each in (*outer, mask.shape[3]))
    return (mask, *outer) if aligned else (mask, *outer, inner)


def suits_tma(mask: Tensor | None) -> bool:
    """Whether it can be a tiled bias: additive, with values of its own for each query, in aligned rows."""
    if mask is None or not is_additive(mask) or len(_values(mask)) != 4:
        return False
    return tiles(_without_broadcasts(mask), (1, 1, 16, 16)) is not None and mask_strides(mask)[2] > 0


def _without_broadcasts(mask: Tensor) -> Tensor:
    """With size 1 for a batch or a head that is broadcast, in a stride that TMA takes."""
    outer = [(size, step) if step else (1, 8) for size, step in zip(mask.shape[:2], mask_strides(mask), strict=False)]
    sizes, strides = zip(*outer, strict=True)
    return mask.as_strided((*sizes, *mask.shape[2:]), (*strides, *mask.stride()[2:]))


@triton.jit
def _load_values(values, batch, head, first, first_key, length, key_length, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """A [QUERIES, KEYS] tile of the mask. What lies outside the mask is hidden."""
    boolean: tl.constexpr = values[0].dtype.element_ty == tl.int1
    start = values[0] + (batch.to(tl.int64) * values[1] + head.to(tl.int64) * values[2])
    pitch = values[3].to(tl.int64)
    if len(values) == 4:
        start = tl.multiple_of(start, 8 if boolean else 16)
        pitch, first_key, key_length = (pitch >> 3) * 8, (first_key >> 3) * 8, (key_length >> 3) * 8
    rows, keys = first + tl.arange(0, QUERIES)[:, None], first_key + tl.arange(0, KEYS)[None, :]
    inside = (rows >= 0) & (rows < length) & (keys >= 0) & (keys < key_length)
    if len(values) == 5:
        keys = keys.to(tl.int64) * values[4]
    return tl.load(start + rows * pitch + keys, inside, 0 if boolean else float("-inf"))


@triton.jit(do_not_specialize=["values", "heads", "row_tiles", "steps", "length", "other_length"])
def _survey_tiles(
    values,
    words,
    states,
    heads,
    row_tiles,
    steps,
    length,
    other_length,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    KEY_ROWS: tl.constexpr,
):
    """A tile's state is 0 if it is all hidden, 2 if none of it is, and else 1."""
    tile = tl.program_id(0)
    index = tile // steps // row_tiles
    first, at = tile // steps % row_tiles * ROWS, other_length - (tile % steps + 1) * STEP
    if KEY_ROWS:
        seen = _load_values(values, index // heads, index % heads, at, first, other_length, length, STEP, ROWS).T
    else:
        seen = _load_values(values, index // heads, index % heads, first, at, length, other_length, ROWS, STEP)
    if words is None:
        seen = seen != float("-inf")
    else:
        bits = tl.full((1, STEP), 1, tl.int64) << tl.arange(0, STEP)[None, :]
        tl.store(words + tile.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.sum(tl.where(seen, bits, 0), 1))
    count = tl.sum(seen.to(tl.int32))
    tl.store(states + tile, (count > 0).to(tl.int8) + (count == ROWS * STEP).to(tl.int8))


@triton.jit(do_not_specialize=["values", "heads", "row_tiles", "steps", "length", "other_length"])
def _survey_bias(
    values,
    states,
    heads,
    row_tiles,
    steps,
    length,
    other_length,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    KEY_ROWS: tl.constexpr,
):
    """A tile's state is 0 if it is all hidden, and else 1. Its last query is read first, and nearly always decides."""
    tile = tl.program_id(0)
    batch, head = tile // steps // row_tiles // heads, tile // steps // row_tiles % heads
    first, first_key = tile // steps % row_tiles * ROWS, other_length - (tile % steps + 1) * STEP
    QUERIES: tl.constexpr = STEP if KEY_ROWS else ROWS
    KEYS: tl.constexpr = ROWS if KEY_ROWS else STEP
    if KEY_ROWS:
        first, first_key, length, other_length = first_key, first, other_length, length
    last = _load_values(values, batch, head, first + QUERIES - 1, first_key, length, other_length, 1, KEYS)
    seen = tl.max((last != float("-inf")).to(tl.int32))
    if seen == 0:
        whole = _load_values(values, batch, head, first, first_key, length, other_length, QUERIES, KEYS)
        seen = tl.max((whole != float("-inf")).to(tl.int32))
    tl.store(states + tile, seen.to(tl.int8))


@triton.jit(do_not_specialize=["group", "row_tiles", "surveyed", "steps"])
def _list_tiles(states, lists, group, row_tiles, surveyed, steps, BLOCK: tl.constexpr):
    """For a tile of rows: how many of the steps before each are not empty, and then those steps.

    An entry is twice the step, plus 1 if the mask hides a part of it. A `group` of heads shares one list.
    """
    index, tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    lists += tl.program_id(0).to(tl.int64) * 2 * (steps + 1)
    count = 0
    for first in range(0, steps + 1, BLOCK):
        step = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.int32)
        for member in range(group):
            mine = states + ((index * group + member) * row_tiles + tile) * surveyed
            total += tl.load(mine + tl.minimum(step, surveyed - 1), step < steps, 0)
        live = (total > 0).to(tl.int32)
        before = count + tl.cumsum(live, 0) - live
        tl.store(lists + step, before, step <= steps)
        tl.store(lists + steps + 1 + before, 2 * step + (total < 2 * group).to(tl.int32), total > 0)
        count += tl.sum(live)


def mask_tiles(
    mask: Tensor | None,
    length: int,
    other_length: int,
    rows: int,
    step: int,
    group: int | None = None,
    tiled_batches: int = 0,
) -> tuple[Any, Any, Any]:
    """The `lists`, `words` and `bias` of a mask, for tiles of `rows` by `step`; a step is at most 64.

    With a `group`, the rows are keys, which meet that many query heads. A tiled bias needs `tiled_batches`, the batch
    size of the call. Name all three results in `do_not_specialize`.
    """
    if mask is None:
        return None, None, None
    strides = mask_strides(mask)
    batch, heads = (size if stride else 1 for size, stride in zip(mask.shape[:2], strides, strict=False))
    along_rows, along_steps = (strides[3], strides[2]) if group else strides[2:]
    steps, members = cdiv(other_length, step), min(group or 1, heads)
    # Along an axis that is broadcast, one tile stands for all.
    sizes = (length if along_rows else rows, other_length if along_steps else step)
    shape = (batch, heads, cdiv(sizes[0], rows), cdiv(sizes[1], step))
    states = scratch(*shape, dtype=torch.int8)
    words = None if is_additive(mask) else scratch(*shape, rows, dtype=torch.int64)
    lists = scratch(batch, heads // members, shape[2], 2 * (steps + 1), dtype=torch.int32)
    survey, bias = (states, *shape[1:], *sizes, rows, step, bool(group)), _values(mask)
    if tiled_batches:
        run_triton(_survey_bias, states.numel(), bias, *survey, num_warps=2)
        descriptor = tiles(_without_broadcasts(mask), (1, 1, step, rows) if group else (1, 1, rows, step))
        bias = (
            descriptor,
            tiled_batches // batch,
            int(heads > 1),
        )  # the batches that share it, and the step of its heads
    else:
        run_triton(_survey_tiles, states.numel(), bias, words, *survey)
    run_triton(_list_tiles, lists.shape[:3].numel(), states, lists, members, *shape[2:], steps, BLOCK=256)
    listed = (lists, *mask_strides(lists)[:3])
    return (listed, None, bias) if words is None else (listed, (words, *mask_strides(words)[:4]), None)


@triton.jit
def _of_tile(table, batch, head, tile):
    return table[0] + (batch.to(tl.int64) * table[1] + head.to(tl.int64) * table[2] + tile.to(tl.int64) * table[3])


@triton.jit
def start_walk(lists, batch, head, tile, start, stop, other_length, STEP: tl.constexpr):
    """The number of steps over the span [start, stop), the `walk` that describes them, and the first one's entry."""
    if lists is None:
        steps, walk, entry = tl.cdiv(tl.maximum(stop - start, 0), STEP), stop, 0
    else:
        counts = _of_tile(lists, batch, head, tile)
        skipped = tl.load(counts + (other_length - stop) // STEP, start < stop, 0)
        steps = tl.load(counts + tl.cdiv(other_length - start, STEP), start < stop, 0) - skipped
        walk = counts + tl.cdiv(other_length, STEP) + 1 + skipped
        entry = tl.load(walk)
    return steps, walk, entry


@triton.jit
def take_step(lists, walk, entry, step, following, other_length, STEP: tl.constexpr):
    """Where this step starts, and the entry of the `following` one.

    Entries are read a step ahead, since Triton would otherwise spend stages of its pipeline on them.
    """
    if lists is None:
        at = walk - (step + 1) * STEP
    else:
        at, entry = other_length - ((entry >> 1) + 1) * STEP, tl.load(walk + following)
    return at, entry


@triton.jit
def mask_bits(scores, words, batch, head, tile, entry):
    """Sets the scores that a boolean mask hides to -inf. Tiles of which it hides nothing skip the work."""
    if words is not None:
        if (entry & 1) == 1:
            mine = _of_tile(words, batch, head, tile) + (entry >> 1).to(tl.int64) * words[4]
            word, columns = (
                tl.load(mine + tl.arange(0, scores.shape[0]))[:, None],
                tl.arange(0, scores.shape[1])[None, :],
            )
            half = tl.where(columns < 32, word.to(tl.int32), (word >> 32).to(tl.int32))
            scores = tl.where((half & (1 << (columns & 31))) != 0, scores, float("-inf"))
    return scores


@triton.jit
def load_bias(bias, batch, head, first, first_key, length, key_length, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """A [QUERIES, KEYS] tile of an additive mask, in float32. Outside the mask, a tiled bias gives zeros."""
    if len(bias) == 3:
        tile = _load_tiled(bias, batch, head, first, first_key).reshape(QUERIES, KEYS)
    else:
        tile = _load_values(bias, batch, head, first, first_key, length, key_length, QUERIES, KEYS)
    return tile.to(tl.float32)


@triton.jit
def load_transposed_bias(
    bias, batch, head, first, first_key, length, key_length, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    """The transpose of `load_bias`. Before it is widened, a tiled bias is transposed as it leaves shared memory."""
    if len(bias) == 3:
        tile = _load_tiled(bias, batch, head, first, first_key).reshape(QUERIES, KEYS).T.to(tl.float32)
    else:
        tile = load_bias(bias, batch, head, first, first_key, length, key_length, QUERIES, KEYS).T
    return tile


@triton.jit
def _load_tiled(bias, batch, head, first, first_key):
    return bias[0].load([tl.where(bias[1] > 1, 0, batch), head * bias[2], first, first_key])


@triton.jit
def by_shared_bias(index, heads, bias):
    """Reorders the heads of all batches, so that those which share a tiled bias are adjacent."""
    if bias is not None:
        if len(bias) == 3:
            index = index % bias[1] * heads + index // bias[1]
    return index
