"""The delta rule within chunks of 64 tokens: all that is known before the state is.

With G the running sum of g, P and L hold the products of each q and each k with the earlier beta * k, decayed by
exp(G_i - G_j). For each chunk and value head, `prepare_chunks` stores P, the transposed inverse of I + L in float16,
and these factors:

    with decay per head     what scales each token's raw q and k, so that neither is written again
    with decay per channel  the chunk's whole decay; q and k are written with their decays applied
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import LOG2E
from generated._shared.recurrent.sequences import sequence_slots
from generated.gated_delta_rule.portable.tiles import (
    CHUNK,
    KEYS,
    block_matrix,
    find_chunk,
    load_block,
    load_chunk,
    load_per_token,
    store_block,
    store_chunk,
    token_matrix,
)
from justgoal_kernels.launch import run_triton, scratch

LEVELS = tl.constexpr(6)  # of halving, from a chunk to a token
SINCE = tl.constexpr(6)  # the span from a chunk's start to each token
UNTIL = tl.constexpr(7)  # and from after it to the chunk's end
BLOCK = 64  # key channels at a time, with decay per channel
LEAST_G = tl.constexpr(-40.0)
# The rows of a chunk's factors. A decay per channel takes the first two.
DECAY = tl.constexpr(0)
Q_UNIT = tl.constexpr(1)  # Q_NORM without the scale
Q_NORM = tl.constexpr(2)
K_NORM = tl.constexpr(3)
TOTAL = tl.constexpr(4)
Q_READ = tl.constexpr(5)
K_READ = tl.constexpr(6)
K_WRITE = tl.constexpr(7)
RATE = tl.constexpr(8)
FACTORS = tl.constexpr(9)


@triton.jit
def factor_at(factors, index, ROW: tl.constexpr, first=0, COUNT: tl.constexpr = CHUNK):
    return factors + ((tl.cast(index, tl.int64) * FACTORS + ROW) * CHUNK + first) + tl.arange(0, COUNT)


@triton.jit
def log2_decay(g):
    """NaN stays NaN."""
    return tl.where(g < LEAST_G, LEAST_G, g.to(tl.float32)) * LOG2E


@triton.jit
def inverse_length(x, NORMALISE: tl.constexpr):
    """Of each row, or ones."""
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6) if NORMALISE else tl.full((x.shape[0],), 1.0, tl.float32)


@triton.jit
def _across_middle(level):
    """The pairs that lie on the two sides of the middle of a block of 2 << level tokens."""
    half = tl.arange(0, CHUNK) >> level
    return (half ^ 1)[:, None] == half[None, :]


@triton.jit
def past_middle(level):
    """As a column."""
    return (tl.arange(0, CHUNK)[:, None] >> level) & 1 == 1


@triton.jit
def split_decay(g):
    """The log decay as a sum of two float16 terms."""
    exact = log2_decay(g)
    high = exact.to(tl.float16)
    return high, (exact - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _fill_masks(spans, pairs):
    """For each level, the tokens between each token and the middle of its block; then SINCE and UNTIL.

    Loading these takes a tenth of the instructions that making them does.
    """
    level, rows, columns = tl.program_id(0), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    half = tl.minimum(level, LEVELS)
    later = past_middle(level) | (level == SINCE)
    marked = ((rows ^ columns) >> half == 0) & ((columns <= rows) == later)
    store_block(spans, level, tl.where(marked, 1.0, 0.0))
    store_block(pairs, level, tl.where(_across_middle(level), 1.0, 0.0))


@triton.jit
def decay_over(masks, span, g):
    """For each token and channel, the decay over a level's span, SINCE or UNTIL. `g` is a `split_decay`.

    Tensor cores take the sums, which cannot cancel as differences of running sums do. The first term alone is more
    exact than bfloat16.
    """
    marks = load_block(masks[0], span)
    total = tl.dot(marks, g[0])
    if masks[1][0].dtype.element_ty == tl.float16:
        total = tl.dot(marks, g[1], total)
    return tl.exp2(total)


@triton.jit
def _invert(upper):
    """(I + upper)^-1 for a strictly upper matrix, by doubling the size of the diagonal blocks that are inverted.

    Unlike a series of powers, that stays exact where keys are nearly parallel.
    """
    place, negated = tl.arange(0, CHUNK), (-upper).to(tl.float16)
    inverse = tl.where(place[:, None] == place[None, :], 1.0, tl.where(_across_middle(0), -upper, 0.0))
    for level in tl.static_range(1, LEVELS):
        known = inverse.to(tl.float16)
        corner = tl.where(_across_middle(level), tl.dot(known, negated), 0.0)
        inverse = tl.dot(corner.to(tl.float16), known, inverse)
    return inverse


@triton.jit(do_not_specialize=["count", "length", "heads", "group"])
def _prepare(
    q,
    k,
    g,
    beta,
    scores,
    inverses,
    factors,
    decayed,
    masks,
    offsets,
    count,
    length,
    heads,
    group,
    scale,
    dim,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One square holds P on and below its diagonal, and the transpose of L above it."""
    index = tl.program_id(0)
    head, at = find_chunk(index, offsets, count, length, heads)
    if at[3] > 0:
        rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        queries, keys = load_chunk(q, at, head // group, 0, dim, KEYS), load_chunk(k, at, head // group, 0, dim, KEYS)
        rate = load_per_token(beta, at, head, heads)
        if decayed is None:
            total = tl.cumsum(log2_decay(load_per_token(g, at, head, heads)), 0)
        q_unit, k_norm = inverse_length(queries, NORMALISE), inverse_length(keys, NORMALISE)
        q_norm, written = q_unit * scale, rate * k_norm
        tl.store(factor_at(factors, index, Q_NORM), q_norm)
        tl.store(factor_at(factors, index, K_NORM), k_norm)
        if decayed is None:
            last = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0), 0)
            tl.store(factor_at(factors, index, Q_UNIT), q_unit)
            tl.store(factor_at(factors, index, RATE), rate)
            tl.store(factor_at(factors, index, TOTAL), total)
            tl.store(factor_at(factors, index, DECAY), tl.exp2(last) + tl.zeros_like(total))
            tl.store(factor_at(factors, index, Q_READ), q_norm * tl.exp2(total))
            tl.store(factor_at(factors, index, K_READ), k_norm * tl.exp2(total))
            tl.store(factor_at(factors, index, K_WRITE), written * tl.exp2(last - total))
            below = tl.dot(queries, tl.trans(keys)) * q_norm[:, None] * written[None, :]
            above = tl.dot(keys, tl.trans(keys)) * written[:, None] * k_norm[None, :]
            distance = total[:, None] - total[None, :]
            square = tl.where(rows >= columns, below, above) * tl.exp2(tl.where(rows >= columns, distance, -distance))
        else:
            own = tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1) * q_norm * written
            square = tl.where(rows == columns, own[:, None], 0.0)
            for first in tl.range(0, KEYS, BLOCK, num_stages=1):
                x = load_chunk(q, at, head // group, first, dim, BLOCK) * q_norm[:, None]
                y = load_chunk(k, at, head // group, first, dim, BLOCK) * k_norm[:, None]
                gates = load_chunk(g, at, head, first, dim, BLOCK)
                tl.store(factor_at(factors, index, DECAY, first, BLOCK), tl.exp2(tl.sum(log2_decay(gates), 0)))
                terms = split_decay(gates)
                since = decay_over(masks, SINCE, terms)
                store_chunk(decayed[0], at, head, first, x * since, dim)
                store_chunk(decayed[1], at, head, first, y * since, dim)
                store_chunk(decayed[2], at, head, first, y * rate[:, None] * decay_over(masks, UNTIL, terms), dim)
                for level in tl.range(0, LEVELS, num_stages=2):
                    f, later = decay_over(masks, level, terms), past_middle(level)
                    reads, writes = tl.where(later, 1.0, 0.0), tl.where(later, 0.0, rate[:, None])
                    with_q = (f * (reads * x + writes * y)).to(keys.dtype)
                    with_k = (f * (reads + writes) * y).to(keys.dtype)
                    square += tl.dot(with_q, tl.trans(with_k)) * load_block(masks[1], level)
        store_block(scores, index, tl.where(rows >= columns, square, 0.0))
        store_block(inverses, index, _invert(tl.where(rows < columns, square, 0.0)))


class Prepared(NamedTuple):
    sequences: tuple[Any, ...]  # (offsets, count, length, heads)
    scores: Tensor  # [slots x value heads, CHUNK, CHUNK], as the inverses are
    inverses: Tensor
    factors: Tensor
    masks: tuple[Any, ...] | None  # for `decay_over`, and each level's `_across_middle`
    tokens: tuple[Tensor, ...]  # q and k as they read the state, and k as it is written

    def matrix(self, tensor: Tensor, columns: Any) -> tuple[Any, ...]:
        """A `token_matrix` for tiles of this width."""
        return token_matrix(tensor, tl.constexpr(columns).value if self.sequences[0] is None else 0)


def prepare_chunks(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, offsets: Tensor | None, scale: float, normalise: bool
) -> Prepared:
    (slots, sequences), heads, size = sequence_slots(q, offsets, CHUNK.value), beta.shape[2], CHUNK.value
    scores, inverses = (scratch(slots * heads, size, size, dtype=dtype) for dtype in (q.dtype, torch.float16))
    factors, tokens, masks = scratch(slots * heads, FACTORS.value, size), (q, k, k), None
    if g.ndim == 4:
        tokens = (scratch(*g.shape, dtype=q.dtype), scratch(*g.shape, dtype=q.dtype), scratch(*g.shape, dtype=q.dtype))
        masks = tuple(block_matrix(scratch(8, size, size, dtype=dtype)) for dtype in (torch.float16, q.dtype))
        run_triton(_fill_masks, 8, *masks)
    chunks = Prepared((*sequences, heads), scores, inverses, factors, masks, tokens)
    run_triton(
        _prepare,
        slots * heads,
        token_matrix(q),
        token_matrix(k),
        (g, heads * q.shape[3]) if masks else g,
        beta,
        block_matrix(scores, size),
        block_matrix(inverses, size),
        factors,
        masks and [chunks.matrix(t, BLOCK) for t in tokens],
        masks,
        *chunks.sequences,
        heads // q.shape[2],
        scale,
        dim=q.shape[3],
        NORMALISE=normalise,
        BLOCK=BLOCK,
    )
    return chunks
