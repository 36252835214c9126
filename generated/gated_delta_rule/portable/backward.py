"""The backward of the gated delta rule, from the forward's inputs alone.

The chunks are solved again. One launch then carries the state forward and its gradient back, and keeps both for every
chunk; that also gives v's gradient. With those, each chunk finds the other gradients on its own. A key has two: where
it reads the state, and where beta * k is written to it. A last kernel adds up value heads that share q and k.

The gradient of g is a running sum of terms that cancel, so both signs of each term are made from the same roundings.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.recurrent.sequences import clear_unused
from generated.gated_delta_rule.portable.chunks import (
    DECAY,
    K_NORM,
    K_READ,
    LEAST_G,
    LEVELS,
    Q_NORM,
    Q_UNIT,
    RATE,
    SINCE,
    TOTAL,
    UNTIL,
    decay_over,
    factor_at,
    inverse_length,
    past_middle,
    prepare_chunks,
    split_decay,
)
from generated.gated_delta_rule.portable.scan import scan_gradients
from generated.gated_delta_rule.portable.tiles import (
    CHUNK,
    KEYS,
    VALUES,
    as_product,
    block_matrix,
    find_chunk,
    load_block,
    load_chunk,
    load_per_token,
    store_block,
    store_chunk,
    store_per_token,
    token_matrix,
    unless_fed,
)
from justgoal_kernels.launch import cdiv, run_triton, scratch, target

SCAN_STAGES = 3
STAGES = 2
BLOCK = 32  # key channels per program, with decay per channel
ROWS = 16  # heads per program of the last kernel


@triton.jit
def diagonal(square):
    place = tl.arange(0, CHUNK)
    return tl.sum(tl.where(place[:, None] == place[None, :], square, 0.0), 1)


@triton.jit
def prefetch(pointers):
    """Asks for the 64 bytes at each address in L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_chunk(matrix, at, head, dim):
    rows, columns = tl.minimum(tl.arange(0, CHUNK), at[3] - 1), tl.minimum(tl.arange(0, KEYS // 32) * 32, dim - 1)
    prefetch(matrix[0] + (at[2] * matrix[1] + head * dim) + (rows[:, None] * matrix[1] + columns[None, :]))


@triton.jit
def prefetch_state(states, index, value_dim):
    blocks = tl.cdiv(value_dim, VALUES)
    for block in range(blocks):
        start = states + (index.to(tl.int64) * blocks + block) * (VALUES * KEYS)
        prefetch(start + tl.arange(0, VALUES * KEYS // 32) * 32)


@triton.jit
def pair_gradients(grad_output, grad_v, errors, index, at, head, fed, value_dim, MIRROR: tl.constexpr):
    """Of P, and of -L, unmasked. With MIRROR, the part above the diagonal is the transpose of that below."""
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    to_scores, to_overlaps, scores_above, overlaps_above = zeros, zeros, zeros, zeros
    for block in range(tl.cdiv(value_dim, VALUES)):
        e = load_block(errors, index * tl.cdiv(value_dim, VALUES) + block)
        incoming = load_chunk(grad_output, unless_fed(at, fed), head, block * VALUES, value_dim, VALUES)
        to_values = load_chunk(grad_v, at, head, block * VALUES, value_dim, VALUES)
        to_scores, to_overlaps = tl.dot(incoming, e, to_scores), tl.dot(to_values, e, to_overlaps)
        if MIRROR:  # by products, since Triton 3.6 can miscompile the transpose of a result on Hopper
            scores_above = tl.dot(tl.trans(e), tl.trans(incoming), scores_above)
            overlaps_above = tl.dot(tl.trans(e), tl.trans(to_values), overlaps_above)
    if MIRROR:
        below = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
        to_scores, to_overlaps = tl.where(below, to_scores, scores_above), tl.where(below, to_overlaps, overlaps_above)
    return to_scores, to_overlaps


@triton.jit
def through_state(grad, states, index, at, head, value_dim):
    """grad @ S^T: the gradient of what read the chunk's first state."""
    total = tl.zeros((CHUNK, KEYS), tl.float32)
    for block in range(tl.cdiv(value_dim, VALUES)):
        state = load_block(states, index * tl.cdiv(value_dim, VALUES) + block, 0, KEYS)
        total = tl.dot(load_chunk(grad, at, head, block * VALUES, value_dim, VALUES), state, total)
    return total


@triton.jit
def from_last_state(kept, index, value_dim):
    """The gradient of what was written to the chunk's last state, and terms that add up to that of its whole decay."""
    written, products = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((VALUES, VALUES), tl.float32)
    for block in range(tl.cdiv(value_dim, VALUES)):
        place = index * tl.cdiv(value_dim, VALUES) + block
        grad = load_block(kept[2], place, 0, KEYS)
        written = tl.dot(tl.trans(load_block(kept[1], place)), grad, written)
        products = tl.dot(load_block(kept[0], place, 0, KEYS), tl.trans(grad), products)
    return written, diagonal(products)


@triton.jit(do_not_specialize=["count", "length", "heads", "group", "fed"])
def head_decay_gradients(
    q,
    k,
    g,
    grad_output,
    grad_v,
    kept,
    factors,
    spare,
    grad_q,
    grad_k,
    grad_g,
    grad_beta,
    offsets,
    count,
    length,
    heads,
    group,
    fed,
    early,
    dim,
    value_dim,
    PROJECT: tl.constexpr,
):
    """PROJECT takes the gradients of q and k through their norms."""
    index = tl.program_id(0)
    head, at = find_chunk(index, offsets, count, length, heads)
    if at[3] > 0:
        rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        if early is not None:
            prefetch(factor_at(factors, index, DECAY, CHUNK, 8 * CHUNK))
            prefetch_chunk(q, at, head // group, dim)
            prefetch_chunk(k, at, head // group, dim)

        # The gradients of the raw products q k^T and k k^T, at first without beta. They wait in `spare`.
        to_qk, to_kk = pair_gradients(grad_output, grad_v, kept[1], index, at, head, fed, value_dim, False)
        if early is not None:
            prefetch_state(early[0], index, value_dim)
            prefetch_state(early[1], index, value_dim)
        queries, keys = load_chunk(q, at, head // group, 0, dim, KEYS), load_chunk(k, at, head // group, 0, dim, KEYS)
        total, rate = tl.load(factor_at(factors, index, TOTAL)), tl.load(factor_at(factors, index, RATE))
        q_norm, k_norm = tl.load(factor_at(factors, index, Q_NORM)), tl.load(factor_at(factors, index, K_NORM))
        weights = tl.where(rows >= columns, tl.exp2(total[:, None] - total[None, :]), 0.0) * k_norm[None, :]
        to_qk *= weights * q_norm[:, None]
        to_kk *= tl.where(rows > columns, weights * -k_norm[:, None], 0.0)
        store_block(spare[0], index, to_qk * rate[None, :])
        store_block(spare[1], index, to_kk * rate[None, :])
        # Each `by_` is a vector's product with its own gradient, by the role that it plays.
        terms = to_qk * tl.dot(queries, tl.trans(keys))
        own, terms = diagonal(terms), tl.where(rows > columns, terms, 0.0)
        by_q = tl.sum(terms * rate[None, :], 1)
        to_kk *= tl.dot(keys, tl.trans(keys))
        by_read, by_write = tl.sum(to_kk * rate[None, :], 1), tl.sum(terms + to_kk, 0)
        tl.store(factor_at(factors, index, K_READ), by_write)
        tl.debug_barrier()
        by_write, q_unit = tl.load(factor_at(factors, index, K_READ)), tl.load(factor_at(factors, index, Q_UNIT))
        whole, gates = tl.load(factor_at(factors, index, DECAY)), load_per_token(g, at, head, heads)
        until = tl.exp2(tl.load(factor_at(factors, index, TOTAL, CHUNK - 1, 1)) - total) * k_norm

        to_q = through_state(grad_output, kept[0], index, unless_fed(at, fed), head, value_dim)
        to_q *= (q_norm * tl.exp2(total))[:, None]
        x = as_product(queries)
        by_q += tl.sum(to_q * x, 1)
        if PROJECT:
            to_q -= x * ((by_q + rate * own) * q_unit * q_unit)[:, None]
        store_chunk(grad_q, at, head, 0, tl.dot(load_block(spare[0], index), keys, to_q), dim)

        written, to_decay = from_last_state(kept, index, value_dim)
        x, since = as_product(keys), -k_norm * tl.exp2(total)
        carried = tl.sum(written * x, 1) * until
        to_rate = by_write + own + carried
        store_per_token(grad_beta, at, head, heads, to_rate)
        written = (written * (rate * until)[:, None]).to(keys.dtype)
        to_k = through_state(grad_v, kept[0], index, at, head, value_dim)
        by_read += tl.sum(to_k * x, 1) * since
        to_k = to_k * since[:, None] + written
        if PROJECT:
            to_k -= x * ((by_read + rate * to_rate) * k_norm * k_norm)[:, None]
        to_qk, to_kk = load_block(spare[0], index), load_block(spare[1], index)
        to_k = tl.dot(tl.trans(to_kk), keys, tl.dot(to_kk, keys, to_k))
        store_chunk(grad_k, at, head, 0, tl.dot(tl.trans(to_qk), queries, to_k), dim)

        to_total = by_q + by_read - rate * by_write
        lost = to_total - rate * carried
        # Summed as a column, since for sm_100 Triton 3.6 cannot reduce a product down to a scalar.
        to_g = tl.sum((to_total + to_decay * whole)[:, None], 0) - (tl.cumsum(lost, 0) - lost)
        store_per_token(grad_g, at, head, heads, tl.where(gates < LEAST_G, 0.0, to_g))


@triton.jit(do_not_specialize=["count", "length", "heads", "fed"])
def mirrored_pairs(grad_output, grad_v, errors, factors, spare, offsets, count, length, heads, fed, value_dim):
    """The gradients of P and L, on both sides of the diagonal. That of P's diagonal takes the place of TOTAL."""
    index = tl.program_id(0)
    head, at = find_chunk(index, offsets, count, length, heads)
    if at[3] > 0:
        to_scores, to_overlaps = pair_gradients(grad_output, grad_v, errors, index, at, head, fed, value_dim, True)
        tl.store(factor_at(factors, index, TOTAL), diagonal(to_scores))
        store_block(spare[0], index, to_scores)
        store_block(spare[1], index, -to_overlaps)


@triton.jit(do_not_specialize=["count", "length", "heads", "group", "fed"])
def channel_decay_gradients(
    q,
    k,
    g,
    beta,
    grad_output,
    grad_v,
    kept,
    factors,
    spare,
    grad_q,
    grad_k,
    grad_g,
    rate_shares,
    offsets,
    count,
    length,
    heads,
    group,
    fed,
    masks,
    dim,
    value_dim,
    BLOCK: tl.constexpr,
):
    """At each level a token either reads or is read, so one product with a mirrored matrix serves both kinds."""
    blocks = tl.cdiv(dim, BLOCK)
    index, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    head, at = find_chunk(index, offsets, count, length, heads)
    if at[3] > 0:
        rate, own = load_per_token(beta, at, head, heads)[:, None], tl.load(factor_at(factors, index, TOTAL))[:, None]
        q_norm = tl.load(factor_at(factors, index, Q_NORM))[:, None]
        k_norm = tl.load(factor_at(factors, index, K_NORM))[:, None]
        x = load_chunk(q, at, head // group, first, dim, BLOCK) * q_norm
        y = load_chunk(k, at, head // group, first, dim, BLOCK) * k_norm
        terms = split_decay(load_chunk(g, at, head, first, dim, BLOCK))
        to_scores, to_overlaps = load_block(spare[0], index), load_block(spare[1], index)

        zeros = tl.zeros((CHUNK, BLOCK), tl.float32)
        to_q, to_k, to_written, products = zeros, zeros, zeros, zeros
        for block in range(tl.cdiv(value_dim, VALUES)):
            place = index * tl.cdiv(value_dim, VALUES) + block
            state, grad = load_block(kept[0], place, first, BLOCK), load_block(kept[2], place, first, BLOCK)
            incoming = load_chunk(grad_output, unless_fed(at, fed), head, block * VALUES, value_dim, VALUES)
            to_q = tl.dot(incoming, state, to_q)
            to_k = tl.dot(load_chunk(grad_v, at, head, block * VALUES, value_dim, VALUES), state, to_k)
            to_written = tl.dot(tl.trans(load_block(kept[1], place)), grad, to_written)
            products += state.to(tl.float32) * grad.to(tl.float32)
        since = decay_over(masks, SINCE, terms)
        to_q, to_k, to_written = since * to_q, -since * to_k, decay_over(masks, UNTIL, terms) * to_written
        to_total = x * to_q + y * to_k
        to_first = tl.sum(to_total, 0) + tl.sum(products, 0) * tl.load(factor_at(factors, index, DECAY, first, BLOCK))
        to_total -= rate * y * to_written
        to_written += own * x
        to_rate = tl.sum(y * to_written, 1, keep_dims=True)
        to_q, to_k = to_q + own * rate * y, to_k + rate * to_written

        for level in tl.range(0, LEVELS, num_stages=2):
            f, later, pairs = decay_over(masks, level, terms), past_middle(level), load_block(masks[1], level)
            reads, writes = tl.where(later, 1.0, 0.0), tl.where(later, 0.0, rate)
            operand = (f * (reads * x + writes * y)).to(pairs.dtype)
            by_q = tl.dot(to_scores * pairs, operand)
            to_total += (2.0 * reads - 1.0) * operand * by_q
            to_q += reads * f * by_q
            operand = (f * (reads + writes) * y).to(pairs.dtype)
            by_k = tl.dot(to_overlaps * pairs, operand)
            to_total += (2.0 * reads - 1.0) * operand * by_k
            by_k = f * (by_k + (1.0 - reads) * by_q)
            to_k += (reads + writes) * by_k
            to_rate += (1.0 - reads) * tl.sum(y * by_k, 1, keep_dims=True)
        store_chunk(grad_q, at, head, first, to_q * q_norm, dim)
        store_chunk(grad_k, at, head, first, to_k * k_norm, dim)
        store_per_token(rate_shares, at, head * blocks + first // BLOCK, heads * blocks, tl.sum(to_rate, 1))
        to_g = to_first[None, :] - (tl.cumsum(to_total, 0) - to_total)
        store_chunk(
            grad_g, at, head, first, tl.where(load_chunk(g, at, head, first, dim, BLOCK) < LEAST_G, 0.0, to_g), dim
        )


@triton.jit(do_not_specialize=["count", "heads", "group"])
def add_heads(parts, input, grad, count, heads, group, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds up each `group` rows. With an `input`, the sum then goes through that input's norm."""
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, total = (rows < count) & (columns < DIM), tl.zeros((ROWS, COLUMNS), tl.float32)
    if input is not None:
        x = tl.load(input[0] + rows // heads * input[1] + rows % heads * DIM + columns, inside, 0.0)
    for member in range(group):
        total += tl.load(parts + (rows * group + member) * DIM + columns, inside, 0.0)
    if input is not None:
        r = inverse_length(x, True)
        total -= x * (tl.sum(total * x, 1) * r * r)[:, None]
    tl.store(grad + rows * DIM + columns, total, inside)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_final_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    qk_l2norm: bool,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_v: Tensor | None,
    grad_g: Tensor | None,
    grad_beta: Tensor | None,
    grad_initial_state: Tensor | None,
) -> None:
    def given_or_scratch(grad: Tensor | None, like: Tensor) -> Tensor:
        return scratch(*like.shape, dtype=like.dtype) if grad is None else grad

    (key_heads, dim), (heads, value_dim) = q.shape[2:], v.shape[2:]
    group, fed = heads // key_heads, int(grad_output is not None)
    to_v, to_g, to_beta = map(given_or_scratch, (grad_v, grad_g, grad_beta), (v, g, beta))
    parts = [
        scratch(*beta.shape, dim, dtype=q.dtype) if grad is None or group > 1 else grad for grad in (grad_q, grad_k)
    ]
    chunks = prepare_chunks(q, k, g, beta, cu_seqlens, scale, qk_l2norm)
    kept = scan_gradients(
        chunks, v, initial_state, grad_output, grad_final_state, to_v, grad_initial_state, SCAN_STAGES
    )

    width, programs = KEYS.value if g.ndim == 3 else BLOCK, len(chunks.scores)
    values = [chunks.matrix(each, VALUES) for each in (v if grad_output is None else grad_output, to_v)]
    blocks = list(map(block_matrix, kept, (width, CHUNK.value, width)))
    # The scans are done with these.
    spare = [block_matrix(each.view(q.dtype)) for each in (chunks.scores, chunks.inverses)]
    middle = (*values, blocks, chunks.factors, spare, *(chunks.matrix(part, width) for part in parts))
    stages = STAGES if target().shared_memory > 2**17 else 1
    options = {"dim": dim, "value_dim": value_dim, "num_stages": stages}
    projected = qk_l2norm and group == 1 and g.ndim == 3
    if g.ndim == 3:
        early = (kept[0], kept[2]) if not target().interpreted else None
        run_triton(
            head_decay_gradients,
            programs,
            token_matrix(q),
            token_matrix(k),
            g,
            *middle,
            to_g,
            to_beta,
            *chunks.sequences,
            group,
            fed,
            early,
            PROJECT=projected,
            **options,
        )
    else:
        count = cdiv(dim, BLOCK)
        shares = scratch(*beta.shape, count)
        run_triton(
            mirrored_pairs,
            programs,
            *values,
            blocks[1],
            chunks.factors,
            spare,
            *chunks.sequences,
            fed,
            value_dim=value_dim,
            num_stages=stages,
        )
        run_triton(
            channel_decay_gradients,
            programs * count,
            token_matrix(q),
            token_matrix(k),
            (g, heads * dim),
            beta,
            *middle,
            (to_g, heads * dim),
            shares,
            *chunks.sequences,
            group,
            fed,
            chunks.masks,
            BLOCK=BLOCK,
            **options,
        )
        run_triton(add_heads, cdiv(beta.numel(), 256), shares, None, to_beta, beta.numel(), 1, count, 1, 256, 1)
    for part, input, grad in zip(parts, (q, k), (grad_q, grad_k), strict=True):
        if grad is not None and (group > 1 or qk_l2norm != projected):
            rows, normalised = grad.numel() // dim, token_matrix(input) if qk_l2norm else None
            run_triton(
                add_heads, cdiv(rows, ROWS), part, normalised, grad, rows, key_heads, group, dim, ROWS, KEYS.value
            )
    clear_unused(cu_seqlens, grad_q, grad_k, grad_v, grad_g, grad_beta)
