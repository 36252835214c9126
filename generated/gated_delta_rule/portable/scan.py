"""The delta rule from chunk to chunk.

A program carries 64 value channels of one head's state, transposed. Every product in the chain then takes its left
operand from the registers that the one before it filled.

Too few heads to fill the GPU are cut into segments. A first pass finds what each segment does to a state, which is
`state @ transition + local`, so that every segment can then start from its true state.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.recurrent.sequences import sequence_span
from generated.gated_delta_rule.portable.chunks import DECAY, K_READ, K_WRITE, Q_READ, Prepared, factor_at
from generated.gated_delta_rule.portable.tiles import (
    CHUNK,
    KEYS,
    VALUES,
    as_product,
    block_matrix,
    load_block,
    load_chunk,
    store_block,
    store_chunk,
    unless_fed,
)
from justgoal_kernels.launch import cdiv, run_triton, scratch, target

UNPIPELINED_BYTES = 34 * 1024  # of shared memory, left to Triton for what is not a stage
LEAST_SEGMENT = 8  # chunks
# The capabilities whose MMAs accumulate in tensor memory. There Triton's pipeliner reads a state that a loop carries
# while its MMA is in flight (triton-lang/triton#10821), so the scans have one stage.
TENSOR_MEMORY = range(100, 120)


@triton.jit
def _scaled(tile, factors, index, ROW: tl.constexpr, CHANNELS: tl.constexpr):
    return tile if CHANNELS else tile * tl.load(factor_at(factors, index, ROW))[None, :]


@triton.jit
def _decayed(state, factors, index, CHANNELS: tl.constexpr):
    if CHANNELS:
        decay = tl.load(factor_at(factors, index, DECAY, 0, KEYS))[None, :]
    else:
        decay = tl.load(factor_at(factors, index, DECAY))[:, None]
    return state * decay


@triton.jit
def _solve(rows, inverse):
    """rows @ inverse, in float16 with each row scaled to fit.

    Where keys are alike this product cancels, and its operands in bfloat16 would cause most of the error.
    """
    unit = tl.maximum(tl.max(tl.abs(rows), 1, keep_dims=True), 1e-30) * (1.0 / 16384.0)
    return tl.dot((rows * (1.0 / unit)).to(tl.float16), inverse) * unit


@triton.jit
def _chunk_of(where, chunk):
    """Its index in scratch, and `at`."""
    sequence, start, size, slot, head, heads, _, _, _ = where
    return (slot + chunk) * heads + head, (sequence, chunk * CHUNK, start + chunk * CHUNK, size - chunk * CHUNK)


@triton.jit
def _walk_forward(
    state, operands, v, output, kept, where, block, fed, dim, value_dim, CHANNELS: tl.constexpr, STAGES: tl.constexpr
):
    """Fills `output`, or `kept` with each chunk's first state and errors, or neither. Unless `fed`, v counts as 0."""
    q, k_read, k_write, scores, inverses, factors = operands
    head, key_head = where[4], where[6]
    for chunk in tl.range(where[7], where[8], num_stages=STAGES):
        index, at = _chunk_of(where, chunk)
        keys = load_chunk(k_read, at, key_head, 0, dim, KEYS)
        values, seen = load_chunk(v, unless_fed(at, fed), head, block * VALUES, value_dim, VALUES), state.to(keys.dtype)
        # Triton loads ahead only what goes through TMA or into a product.
        residual = tl.trans(values) if len(v) == 1 else as_product(tl.trans(values))
        residual -= _scaled(tl.dot(seen, tl.trans(keys)), factors, index, K_READ, CHANNELS)
        errors = _solve(residual, load_block(inverses, index))
        if output is not None:
            queries = load_chunk(q, at, key_head, 0, dim, KEYS)
            result = _scaled(tl.dot(seen, tl.trans(queries)), factors, index, Q_READ, CHANNELS)
            result = tl.dot(errors.to(keys.dtype), tl.trans(load_block(scores, index)), result)
            store_chunk(output, at, head, block * VALUES, tl.trans(result), value_dim)
        if kept is not None:
            store_block(kept[0], index * tl.cdiv(value_dim, VALUES) + block, seen)
            store_block(kept[1], index * tl.cdiv(value_dim, VALUES) + block, errors)
        if CHANNELS:
            keys = load_chunk(k_write, at, key_head, 0, dim, KEYS)
        written = _scaled(errors, factors, index, K_WRITE, CHANNELS).to(keys.dtype)
        state = tl.dot(written, keys, _decayed(state, factors, index, CHANNELS))
    return state


@triton.jit
def _walk_backward(
    grad,
    operands,
    grad_output,
    grad_v,
    grad_states,
    where,
    block,
    fed,
    dim,
    value_dim,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Fills grad_v, and the gradient of each chunk's last state, or neither. Unless `fed`, grad_output counts as 0."""
    q, k_read, k_write, scores, inverses, factors = operands
    head, key_head = where[4], where[6]
    for step in tl.range(0, where[8] - where[7], num_stages=STAGES):
        index, at = _chunk_of(where, where[8] - 1 - step)
        keys = load_chunk(k_write, at, key_head, 0, dim, KEYS)
        incoming = tl.trans(load_chunk(grad_output, unless_fed(at, fed), head, block * VALUES, value_dim, VALUES))
        seen = grad.to(keys.dtype)
        to_errors = _scaled(tl.dot(seen, tl.trans(keys)), factors, index, K_WRITE, CHANNELS)
        to_errors = tl.dot(incoming, load_block(scores, index), to_errors)
        to_values = _solve(to_errors, tl.trans(load_block(inverses, index)))
        if grad_v is not None:
            store_block(grad_states, index * tl.cdiv(value_dim, VALUES) + block, seen)
            store_chunk(grad_v, at, head, block * VALUES, tl.trans(to_values), value_dim)
        if CHANNELS:
            keys = load_chunk(k_read, at, key_head, 0, dim, KEYS)
        queries = load_chunk(q, at, key_head, 0, dim, KEYS)
        grad = _decayed(grad, factors, index, CHANNELS)
        grad = tl.dot(_scaled(incoming, factors, index, Q_READ, CHANNELS).to(keys.dtype), queries, grad)
        grad = tl.dot(_scaled(-to_values, factors, index, K_READ, CHANNELS).to(keys.dtype), keys, grad)
    return grad


@triton.jit
def _find_segment(stream, offsets, length, heads, group, segments):
    """`where` for the walks, which ends in the key head and the range of chunks. A stream is one sequence's head."""
    sequence, head = stream // heads, stream % heads
    start, size, slot = sequence_span(sequence, offsets, length, CHUNK)
    chunks = tl.cdiv(size, CHUNK)
    each = tl.cdiv(chunks, segments)
    low = tl.program_id(1) * each
    return sequence, start, size, slot, head, heads, head // group, low, tl.minimum(low + each, chunks)


@triton.jit
def _state_at(states, stream, block, dim, value_dim):
    """The addresses of a transposed block of an [N, HV, K, V] tensor, and which exist."""
    rows, columns = block * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    offsets = stream.to(tl.int64) * (dim * value_dim) + (columns * value_dim + rows)
    return states + offsets, (rows < value_dim) & (columns < dim)


@triton.jit
def _summary_at(summaries, stream, segment, segments, block, value_dim, ROWS: tl.constexpr):
    """A summary has blocks of `local`, two of `transition`, and blocks of the gradient's `local`."""
    blocks = 2 * tl.cdiv(value_dim, VALUES) + 2
    first = ((stream * segments + segment) * blocks + block) * VALUES
    return summaries + (first + tl.arange(0, ROWS)[:, None]) * KEYS + tl.arange(0, KEYS)[None, :]


@triton.jit(do_not_specialize=["length", "heads", "group", "segments", "blocks", "fed"])
def _summarise(
    operands,
    v,
    grad_output,
    summaries,
    offsets,
    length,
    heads,
    group,
    segments,
    blocks,
    fed,
    dim,
    value_dim,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Stores each as a sum of two half-precision terms. The transition is what becomes of the identity."""
    stream, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    where, past = _find_segment(stream, offsets, length, heads, group, segments), block - tl.cdiv(value_dim, VALUES)
    state = tl.where(past * VALUES + tl.arange(0, VALUES)[:, None] == tl.arange(0, KEYS)[None, :], 1.0, 0.0)
    if past < 2:
        state = _walk_forward(
            state, operands, v, None, None, where, block, (past < 0).to(tl.int32), dim, value_dim, CHANNELS, STAGES
        )
    elif grad_output is not None:
        state = _walk_backward(
            state, operands, grad_output, None, None, where, past - 2, fed, dim, value_dim, CHANNELS, STAGES
        )
    high = state.to(summaries[0].dtype.element_ty)
    tl.store(_summary_at(summaries[0], stream, tl.program_id(1), segments, block, value_dim, VALUES), high)
    tl.store(_summary_at(summaries[1], stream, tl.program_id(1), segments, block, value_dim, VALUES), state - high)


@triton.jit
def _first_state(states, summaries, stream, block, dim, value_dim, REVERSE: tl.constexpr):
    """The sequence's first state, carried through the segments before this one."""
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if states is not None:
        pointers, inside = _state_at(states, stream, block, dim, value_dim)
        state = tl.load(pointers, inside, 0.0).to(tl.float32)
    if summaries is not None:
        segments, blocks = tl.num_programs(1), tl.cdiv(value_dim, VALUES)
        for step in tl.range(0, segments - 1 - tl.program_id(1) if REVERSE else tl.program_id(1), num_stages=1):
            segment, own = segments - 1 - step if REVERSE else step, blocks + 2 + block if REVERSE else block
            high = state.to(summaries[0].dtype.element_ty)
            low, state = (state - high).to(high.dtype), tl.zeros_like(state)
            for term in tl.static_range(2):
                state += tl.load(_summary_at(summaries[term], stream, segment, segments, own, value_dim, VALUES))
                transition = tl.load(_summary_at(summaries[term], stream, segment, segments, blocks, value_dim, KEYS))
                state = tl.dot(high, tl.trans(transition) if REVERSE else transition, state)
                if term == 0:
                    state = tl.dot(low, tl.trans(transition) if REVERSE else transition, state)
    return state


@triton.jit(do_not_specialize=["length", "heads", "group", "fed"])
def _scan(
    operands,
    v,
    summaries,
    initial,
    output,
    final,
    kept,
    backward,
    grad_final,
    grad_initial,
    offsets,
    length,
    heads,
    group,
    fed,
    dim,
    value_dim,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """With `backward`, a second layer of the grid carries the state's gradient the other way at the same time."""
    stream, block = tl.program_id(0) // tl.cdiv(value_dim, VALUES), tl.program_id(0) % tl.cdiv(value_dim, VALUES)
    where = _find_segment(stream, offsets, length, heads, group, tl.num_programs(1))
    if tl.program_id(2) == 0:
        state = _first_state(initial, summaries, stream, block, dim, value_dim, False)
        state = _walk_forward(state, operands, v, output, kept, where, block, 1, dim, value_dim, CHANNELS, STAGES)
        if final is not None:
            pointers, inside = _state_at(final, stream, block, dim, value_dim)
            tl.store(pointers, state, inside & (tl.program_id(1) == tl.num_programs(1) - 1))
    elif backward is not None:
        grad = _first_state(grad_final, summaries, stream, block, dim, value_dim, True)
        grad = _walk_backward(
            grad, operands, backward[0], backward[1], backward[2], where, block, fed, dim, value_dim, CHANNELS, STAGES
        )
        if grad_initial is not None:
            pointers, inside = _state_at(grad_initial, stream, block, dim, value_dim)
            tl.store(pointers, grad, inside & (tl.program_id(1) == 0))


def _operands(chunks: Prepared) -> tuple[Any, ...]:
    squares = (block_matrix(each, CHUNK.value) for each in (chunks.scores, chunks.inverses))
    return *(chunks.matrix(each, KEYS) for each in chunks.tokens), *squares, chunks.factors


def _stage_bytes(chunks: Prepared) -> int:
    """A chunk of q and of each form of k, two squares, a block of values, and four factors in float32."""
    columns = (3 if chunks.masks else 2) * KEYS.value + 2 * CHUNK.value + VALUES.value
    return CHUNK.value * (2 * columns + 4 * 4)


def _run_scan(chunks: Prepared, v: Tensor, grad_output: Any, fed: int, stages: int, **ends: Any) -> None:
    """`ends` are the arguments of `_scan` for its first states and its results."""
    (offsets, count, length, heads), (key_heads, dim) = chunks.sequences, chunks.tokens[0].shape[2:]
    streams, blocks, directions = count * heads, cdiv(v.shape[3], VALUES.value), 1 if grad_output is None else 2
    fit = (target().shared_memory - UNPIPELINED_BYTES) // _stage_bytes(chunks)
    stages = 1 if target().capability in TENSOR_MEMORY else max(min(stages, fit), 1)
    common = dict(
        operands=_operands(chunks),
        v=chunks.matrix(v, VALUES),
        offsets=offsets,
        length=length,
        heads=heads,
        group=heads // key_heads,
        fed=fed,
        dim=dim,
        value_dim=v.shape[3],
        CHANNELS=chunks.masks is not None,
        STAGES=stages,
    )
    segments = min(target().sm_count // (streams * blocks * directions), length // (LEAST_SEGMENT * CHUNK.value), 16)
    segments, summaries = segments if segments > directions else 1, None  # fewer do not pay for the first pass
    if segments > 1:
        size, wanted = (2 * blocks + 2) * VALUES.value * KEYS.value, directions * blocks + 2
        summaries = tuple(scratch(streams, segments, size, dtype=v.dtype) for _ in range(2))
        run_triton(
            _summarise,
            (streams * wanted, segments - (directions == 1)),
            grad_output=grad_output,
            summaries=summaries,
            segments=segments,
            blocks=wanted,
            **common,
        )
    absent = dict.fromkeys(("output", "final", "kept", "backward", "grad_final", "grad_initial"))
    run_triton(_scan, (streams * blocks, segments, directions), summaries=summaries, **absent | ends, **common)


def scan_outputs(
    chunks: Prepared, v: Tensor, initial: Tensor | None, output: Tensor, final: Tensor | None, stages: int
) -> None:
    _run_scan(chunks, v, None, 1, stages, initial=initial, output=chunks.matrix(output, VALUES), final=final)


def scan_gradients(
    chunks: Prepared,
    v: Tensor,
    initial: Tensor | None,
    grad_output: Tensor | None,
    grad_final: Tensor | None,
    grad_v: Tensor,
    grad_initial: Tensor | None,
    stages: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each chunk's first state, its errors, and its last state's gradient, in transposed blocks of VALUES."""
    incoming = chunks.matrix(v if grad_output is None else grad_output, VALUES)
    shape = (len(chunks.scores), cdiv(v.shape[3], VALUES.value) * VALUES.value)
    states, errors, grads = (scratch(*shape, each.value, dtype=v.dtype) for each in (KEYS, CHUNK, KEYS))
    matrices = [block_matrix(each, each.shape[2]) for each in (states, errors, grads)]
    _run_scan(
        chunks,
        v,
        incoming,
        int(grad_output is not None),
        stages,
        initial=initial,
        kept=matrices[:2],
        backward=(incoming, chunks.matrix(grad_v, VALUES), matrices[2]),
        grad_final=grad_final,
        grad_initial=grad_initial,
    )
    return states, errors, grads
