"""The delta rule within chunks of 64 tokens: all that is known before the state is.

With G the running sum of g, P and L hold the products of each q and each k with the earlier beta * k, decayed by
exp(G_i - G_j). `prepare_chunks` stores P and the inverse of I + L for each chunk and value head, and these factors:

    with decay per head     what scales each token's raw q and k, so that neither is written again
    with decay per channel  the chunk's whole decay; q and k are written with their decays applied
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import run_triton, scratch

from .arithmetic import LOG2E
from .sequences import sequence_slots, slot_span

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(6)  # of halving, from a chunk to a token
SINCE = tl.constexpr(6)  # the span from a chunk's start to each token
UNTIL = tl.constexpr(7)  # and from after it to the chunk's end
KEYS = tl.constexpr(128)  # K is padded to this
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


def token_matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """A [B, S, H, D] tensor as `load_chunk` takes it."""
    return tensor, tensor.stride(1)


@triton.jit
def _chunk_addresses(matrix, token, size, head, first, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = rows < size
    if DIM // COLUMNS * COLUMNS != DIM:
        inside &= first + columns < DIM
    return matrix[0] + (token * matrix[1] + head * DIM + first) + (rows * matrix[1] + columns), inside


@triton.jit
def load_chunk(matrix, token, size, head, first, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    """[CHUNK, COLUMNS] of one head, from `token` and the channel `first` on, with zeros past `size` tokens and DIM."""
    pointers, inside = _chunk_addresses(matrix, token, size, head, first, DIM, COLUMNS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_chunk(matrix, token, size, head, first, tile, DIM: tl.constexpr):
    pointers, inside = _chunk_addresses(matrix, token, size, head, first, DIM, tile.shape[1])
    tl.store(pointers, tile.to(matrix[0].dtype.element_ty), inside)


@triton.jit
def block_at(blocks, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The addresses of one of many contiguous [ROWS, COLUMNS] blocks."""
    return blocks + index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def factor_at(factors, index, ROW: tl.constexpr):
    return factors + (index * 8 + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def find_chunk(offsets, count, length, heads):
    """For a grid of slots x heads: this program's index, head, first token and number of tokens, which may be none."""
    index = tl.program_id(0)
    _, start, size, first = slot_span(index // heads, offsets, count, length, CHUNK)
    return index.to(tl.int64), index % heads, start + first, tl.minimum(size - first, CHUNK)


@triton.jit
def per_token(vector, token, size, head, heads):
    """The addresses of a chunk in a [B, S, HV] tensor, and which exist."""
    return vector + token * heads + head + tl.arange(0, CHUNK) * heads, tl.arange(0, CHUNK) < size


@triton.jit
def load_per_token(vector, token, size, head, heads):
    pointers, inside = per_token(vector, token, size, head, heads)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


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
def pair_decays(total):
    """exp(G_i - G_j) for j <= i, and zero above the diagonal."""
    place = tl.arange(0, CHUNK)
    return tl.where(place[:, None] >= place[None, :], tl.exp2(total[:, None] - total[None, :]), 0.0)


@triton.jit
def across_middle(level):
    """The pairs that lie on the two sides of the middle of a block of 2 << level tokens."""
    place = tl.arange(0, CHUNK)
    return (place[:, None] ^ place[None, :]) >> level == 1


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
    tl.store(block_at(spans, level, CHUNK, CHUNK), tl.where(marked, 1.0, 0.0))
    tl.store(block_at(pairs, level, CHUNK, CHUNK), tl.where(across_middle(level), 1.0, 0.0))


@triton.jit
def decay_over(masks, span, g):
    """For each token and channel, the decay over a level's span, SINCE or UNTIL. `g` is a `split_decay`.

    Tensor cores take the sums, which cannot cancel as differences of running sums do. The first term alone is more
    exact than bfloat16.
    """
    marks = tl.load(block_at(masks[0], span, CHUNK, CHUNK))
    total = tl.dot(marks, g[0])
    if masks[1].dtype.element_ty == tl.float16:
        total = tl.dot(marks, g[1], total)
    return tl.exp2(total)


@triton.jit
def _invert(lower):
    """(I + lower)^-1 for a strictly lower matrix, by doubling the size of the diagonal blocks that are inverted.

    Unlike a series of powers, that stays exact where keys are nearly parallel.
    """
    place, overlaps = tl.arange(0, CHUNK), lower.to(tl.float16)
    inverse = tl.where(place[:, None] == place[None, :], 1.0, tl.where(across_middle(0), -lower, 0.0)).to(tl.float16)
    for level in range(1, LEVELS):
        corner = tl.dot(tl.dot(inverse, overlaps).to(tl.float16), inverse)
        inverse = tl.where(across_middle(level), (-corner).to(tl.float16), inverse)
    return inverse


@triton.jit(do_not_specialize=["count", "length", "heads", "group"])
def _prepare(
    q, k, g, beta, scores, inverses, factors, decayed, masks, offsets, count, length, heads, group, scale,
    DIM: tl.constexpr, NORMALISE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, head, token, size = find_chunk(offsets, count, length, heads)
    if size > 0:
        DTYPE: tl.constexpr = scores.dtype.element_ty
        rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        queries = load_chunk(q, token, size, head // group, 0, DIM, KEYS)
        keys = load_chunk(k, token, size, head // group, 0, DIM, KEYS)
        rate = load_per_token(beta, token, size, head, heads)
        q_unit, k_norm = inverse_length(queries, NORMALISE), inverse_length(keys, NORMALISE)
        q_norm = q_unit * scale
        tl.store(factor_at(factors, index, Q_NORM), q_norm)
        tl.store(factor_at(factors, index, K_NORM), k_norm)
        if decayed is None:
            steps = log2_decay(load_per_token(g, token, size, head, heads))
            total = tl.cumsum(steps, 0)
            last = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0), 0)
            tl.store(factor_at(factors, index, Q_UNIT), q_unit)
            tl.store(factor_at(factors, index, TOTAL), total)
            tl.store(factor_at(factors, index, DECAY), tl.exp2(last) + tl.zeros_like(total))
            tl.store(factor_at(factors, index, Q_READ), q_norm * tl.exp2(total))
            tl.store(factor_at(factors, index, K_READ), k_norm * tl.exp2(total))
            tl.store(factor_at(factors, index, K_WRITE), rate * k_norm * tl.exp2(last - total))
            weights = pair_decays(total) * (rate * k_norm)[None, :]
            p = tl.dot(queries, tl.trans(keys)) * q_norm[:, None] * weights
            overlaps = tl.dot(keys, tl.trans(keys)) * k_norm[:, None] * weights
        else:
            own = tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1) * q_norm * k_norm * rate
            p, overlaps = tl.where(rows == columns, own[:, None], 0.0), tl.zeros((CHUNK, CHUNK), tl.float32)
            for first in tl.range(0, DIM, BLOCK, num_stages=1):
                x = load_chunk(q, token, size, head // group, first, DIM, BLOCK) * q_norm[:, None]
                y = load_chunk(k, token, size, head // group, first, DIM, BLOCK) * k_norm[:, None]
                gates = load_chunk(g, token, size, head, first, DIM, BLOCK)
                whole = tl.exp2(tl.sum(log2_decay(gates), 0))
                tl.store(factors + index * (8 * CHUNK) + first + tl.arange(0, BLOCK), whole)
                terms = split_decay(gates)
                since = decay_over(masks, SINCE, terms)
                store_chunk(decayed[0], token, size, head, first, x * since, DIM)
                store_chunk(decayed[1], token, size, head, first, y * since, DIM)
                until = decay_over(masks, UNTIL, terms)
                store_chunk(decayed[2], token, size, head, first, y * rate[:, None] * until, DIM)
                for level in tl.range(0, LEVELS, num_stages=2):
                    f, later = decay_over(masks, level, terms), past_middle(level)
                    both = (y * f * tl.where(later, 1.0, rate[:, None])).to(DTYPE)
                    pairs = tl.load(block_at(masks[1], level, CHUNK, CHUNK))
                    p += tl.dot((x * f).to(DTYPE), tl.trans(both)) * pairs
                    overlaps += tl.dot(both, tl.trans(both)) * pairs
            p = tl.where(rows >= columns, p, 0.0)
        tl.store(block_at(scores, index, CHUNK, CHUNK), p.to(DTYPE))
        inverse = _invert(tl.where(rows > columns, overlaps, 0.0))
        tl.store(block_at(inverses, index, CHUNK, CHUNK), inverse.to(tl.float32).to(DTYPE))


class Prepared(NamedTuple):
    programs: int  # slots x value heads
    sequences: tuple[Any, ...]  # (offsets, count, length, heads)
    factors: Tensor
    masks: tuple[Tensor, ...] | None  # for `decay_over`, and each level's `across_middle`
    operands: tuple[Any, ...]  # of the scans: q, k as it reads, k as it is written, P, the inverses, the factors
    group: int  # how many value heads share a head of those q and k


def prepare_chunks(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, offsets: Tensor | None, scale: float, normalise: bool
) -> Prepared:
    (slots, sequences), heads, size = sequence_slots(q, offsets, CHUNK.value), beta.shape[2], CHUNK.value
    programs, group, raw = slots * heads, heads // q.shape[2], (token_matrix(q), token_matrix(k))
    scores, inverses = (scratch(programs, size, size, dtype=q.dtype) for _ in range(2))
    factors = scratch(programs, 8, size)
    decayed, masks = None, None
    if g.ndim == 4:
        decayed = tuple(token_matrix(scratch(*g.shape, dtype=q.dtype)) for _ in range(3))
        masks = tuple(scratch(8, size, size, dtype=dtype) for dtype in (torch.float16, q.dtype))
        run_triton(_fill_masks, 8, *masks)
    run_triton(
        _prepare, programs, *raw, (g, heads * q.shape[3]) if decayed else g, beta, scores, inverses, factors, decayed,
        masks, *sequences, heads, group, scale, DIM=q.shape[3], NORMALISE=normalise, BLOCK=32,
    )  # fmt: skip
    operands = (*(decayed or (*raw, raw[1])), scores, inverses, factors)
    return Prepared(programs, (*sequences, heads), factors, masks, operands, 1 if decayed else group)
