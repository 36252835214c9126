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

from justgoal_kernels.launch import cdiv, run_triton, scratch, target

from .delta_chunks import (
    CHUNK,
    DECAY,
    K_READ,
    K_WRITE,
    KEYS,
    Q_READ,
    Prepared,
    block_at,
    factor_at,
    load_chunk,
    store_chunk,
    token_matrix,
)
from .sequences import sequence_span

VALUES = tl.constexpr(64)  # channels per program
LEAST_SEGMENT = 8  # chunks


@triton.jit
def _scaled(tile, factors, index, ROW: tl.constexpr, CHANNELS: tl.constexpr):
    return tile if CHANNELS else tile * tl.load(factor_at(factors, index, ROW))[None, :]


@triton.jit
def _decayed(state, factors, index, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    if CHANNELS:
        channels = tl.arange(0, KEYS)
        decay = tl.load(factors + index * (8 * CHUNK) + channels, channels < DIM, 0.0)[None, :]
    else:
        decay = tl.load(factor_at(factors, index, DECAY))[:, None]
    return state * decay


@triton.jit
def _walk_forward(
    state, operands, v, output, kept, where, block, fed,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fills `output`, or `kept` with each chunk's first state and errors, or neither. Unless `fed`, v counts as 0."""
    q, k_read, k_write, scores, inverses, factors = operands
    start, size, slot, head, heads, key_head, low, high = where
    DTYPE: tl.constexpr = scores.dtype.element_ty
    for chunk in tl.range(low, high, num_stages=STAGES):
        token, left, index = start + chunk * CHUNK, size - chunk * CHUNK, (slot + chunk).to(tl.int64) * heads + head
        keys, seen = load_chunk(k_read, token, left, key_head, 0, DIM, KEYS), state.to(DTYPE)
        values = load_chunk(v, token, left * fed, head, block * VALUES, VALUE_DIM, VALUES)
        residual = tl.trans(values) - _scaled(tl.dot(seen, tl.trans(keys)), factors, index, K_READ, CHANNELS)
        errors = tl.dot(residual.to(DTYPE), tl.trans(tl.load(block_at(inverses, index, CHUNK, CHUNK))))
        if output is not None:
            queries = load_chunk(q, token, left, key_head, 0, DIM, KEYS)
            result = _scaled(tl.dot(seen, tl.trans(queries)), factors, index, Q_READ, CHANNELS)
            result = tl.dot(errors.to(DTYPE), tl.trans(tl.load(block_at(scores, index, CHUNK, CHUNK))), result)
            store_chunk(output, token, left, head, block * VALUES, tl.trans(result), VALUE_DIM)
        if kept is not None:
            place = index * tl.cdiv(VALUE_DIM, VALUES) + block
            tl.store(block_at(kept[0], place, VALUES, KEYS), seen)
            tl.store(block_at(kept[1], place, VALUES, CHUNK), errors.to(DTYPE))
        if CHANNELS:
            keys = load_chunk(k_write, token, left, key_head, 0, DIM, KEYS)
        written = _scaled(errors, factors, index, K_WRITE, CHANNELS).to(DTYPE)
        state = tl.dot(written, keys, _decayed(state, factors, index, DIM, CHANNELS))
    return state


@triton.jit
def _walk_backward(
    grad, operands, grad_output, grad_v, grad_states, where, block, fed,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fills grad_v, and the gradient of each chunk's last state, or neither. Unless `fed`, grad_output counts as 0."""
    q, k_read, k_write, scores, inverses, factors = operands
    start, size, slot, head, heads, key_head, low, high = where
    DTYPE: tl.constexpr = scores.dtype.element_ty
    for step in tl.range(0, high - low, num_stages=STAGES):
        chunk = high - 1 - step
        token, left, index = start + chunk * CHUNK, size - chunk * CHUNK, (slot + chunk).to(tl.int64) * heads + head
        keys, seen = load_chunk(k_write, token, left, key_head, 0, DIM, KEYS), grad.to(DTYPE)
        incoming = tl.trans(load_chunk(grad_output, token, left * fed, head, block * VALUES, VALUE_DIM, VALUES))
        to_errors = _scaled(tl.dot(seen, tl.trans(keys)), factors, index, K_WRITE, CHANNELS)
        to_errors = tl.dot(incoming, tl.load(block_at(scores, index, CHUNK, CHUNK)), to_errors)
        to_values = tl.dot(to_errors.to(DTYPE), tl.load(block_at(inverses, index, CHUNK, CHUNK)))
        if grad_v is not None:
            tl.store(block_at(grad_states, index * tl.cdiv(VALUE_DIM, VALUES) + block, VALUES, KEYS), seen)
            store_chunk(grad_v, token, left, head, block * VALUES, tl.trans(to_values), VALUE_DIM)
        if CHANNELS:
            keys = load_chunk(k_read, token, left, key_head, 0, DIM, KEYS)
        queries = load_chunk(q, token, left, key_head, 0, DIM, KEYS)
        grad = _decayed(grad, factors, index, DIM, CHANNELS)
        grad = tl.dot(_scaled(incoming, factors, index, Q_READ, CHANNELS).to(DTYPE), queries, grad)
        grad = tl.dot(_scaled(-to_values, factors, index, K_READ, CHANNELS).to(DTYPE), keys, grad)
    return grad


@triton.jit
def _find_segment(stream, offsets, length, heads, group, segments):
    """`where` for the walks. A stream is one head of one sequence."""
    start, size, slot = sequence_span(stream // heads, offsets, length, CHUNK)
    chunks, head = tl.cdiv(size, CHUNK), stream % heads
    each = tl.cdiv(chunks, segments)
    low = tl.program_id(1) * each
    return start, size, slot, head, heads, head // group, low, tl.minimum(low + each, chunks)


@triton.jit
def _state_at(states, stream, block, DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """The addresses of a transposed block of an [N, HV, K, V] tensor, and which exist."""
    rows, columns = block * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    offsets = stream.to(tl.int64) * (DIM * VALUE_DIM) + (columns * VALUE_DIM + rows)
    return states + offsets, (rows < VALUE_DIM) & (columns < DIM)


@triton.jit
def _summary_at(summaries, stream, segment, segments, block, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr):
    """A summary has blocks of `local`, two of `transition`, and blocks of the gradient's `local`."""
    blocks: tl.constexpr = 2 * ((VALUE_DIM + VALUES - 1) // VALUES) + 2
    return block_at(summaries + ((stream * segments + segment) * blocks + block) * (VALUES * KEYS), 0, ROWS, KEYS)


@triton.jit(do_not_specialize=["length", "heads", "group", "segments", "blocks", "fed"])
def _summarise(
    operands, v, grad_output, summaries, offsets, length, heads, group, segments, blocks, fed,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores each as a sum of two half-precision terms. The transition is what becomes of the identity."""
    stream, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    where, past = _find_segment(stream, offsets, length, heads, group, segments), block - tl.cdiv(VALUE_DIM, VALUES)
    state = tl.where(past * VALUES + tl.arange(0, VALUES)[:, None] == tl.arange(0, KEYS)[None, :], 1.0, 0.0)
    if past < 2:
        state = _walk_forward(
            state, operands, v, None, None, where, block, (past < 0).to(tl.int32), DIM, VALUE_DIM, CHANNELS, STAGES
        )
    elif grad_output is not None:
        state = _walk_backward(
            state, operands, grad_output, None, None, where, past - 2, fed, DIM, VALUE_DIM, CHANNELS, STAGES
        )
    high = state.to(summaries[0].dtype.element_ty)
    tl.store(_summary_at(summaries[0], stream, tl.program_id(1), segments, block, VALUE_DIM, VALUES), high)
    tl.store(_summary_at(summaries[1], stream, tl.program_id(1), segments, block, VALUE_DIM, VALUES), state - high)


@triton.jit
def _first_state(states, summaries, stream, block, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, REVERSE: tl.constexpr):
    """The sequence's first state, carried through the segments before this one."""
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if states is not None:
        pointers, inside = _state_at(states, stream, block, DIM, VALUE_DIM)
        state = tl.load(pointers, inside, 0.0).to(tl.float32)
    if summaries is not None:
        segments, blocks = tl.num_programs(1), tl.cdiv(VALUE_DIM, VALUES)
        for step in tl.range(0, segments - 1 - tl.program_id(1) if REVERSE else tl.program_id(1), num_stages=1):
            segment, own = segments - 1 - step if REVERSE else step, blocks + 2 + block if REVERSE else block
            high = state.to(summaries[0].dtype.element_ty)
            low, state = (state - high).to(high.dtype), tl.zeros_like(state)
            for term in tl.static_range(2):
                state += tl.load(_summary_at(summaries[term], stream, segment, segments, own, VALUE_DIM, VALUES))
                transition = tl.load(_summary_at(summaries[term], stream, segment, segments, blocks, VALUE_DIM, KEYS))
                state = tl.dot(high, tl.trans(transition) if REVERSE else transition, state)
                if term == 0:
                    state = tl.dot(low, tl.trans(transition) if REVERSE else transition, state)
    return state


@triton.jit(do_not_specialize=["length", "heads", "group", "fed"])
def _scan(
    operands, v, summaries, initial, output, final, kept, backward, grad_final, grad_initial,
    offsets, length, heads, group, fed,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With `backward`, a second layer of the grid carries the state's gradient the other way at the same time."""
    stream, block = tl.program_id(0) // tl.cdiv(VALUE_DIM, VALUES), tl.program_id(0) % tl.cdiv(VALUE_DIM, VALUES)
    where = _find_segment(stream, offsets, length, heads, group, tl.num_programs(1))
    if tl.program_id(2) == 0:
        state = _first_state(initial, summaries, stream, block, DIM, VALUE_DIM, False)
        state = _walk_forward(state, operands, v, output, kept, where, block, 1, DIM, VALUE_DIM, CHANNELS, STAGES)
        if final is not None:
            pointers, inside = _state_at(final, stream, block, DIM, VALUE_DIM)
            tl.store(pointers, state, inside & (tl.program_id(1) == tl.num_programs(1) - 1))
    elif backward is not None:
        grad = _first_state(grad_final, summaries, stream, block, DIM, VALUE_DIM, True)
        grad = _walk_backward(
            grad, operands, backward[0], backward[1], backward[2], where, block, fed, DIM, VALUE_DIM, CHANNELS, STAGES
        )
        if grad_initial is not None:
            pointers, inside = _state_at(grad_initial, stream, block, DIM, VALUE_DIM)
            tl.store(pointers, grad, inside & (tl.program_id(1) == 0))


def _scan_options(chunks: Prepared, v: Tensor, stages: int) -> dict[str, Any]:
    q, k_read, k_write = (matrix[0] for matrix in chunks.operands[:3])
    channels = k_read is not k_write
    fit = (target().shared_memory - 18 * 1024) // ((73 if channels else 57) * 1024)
    return {"DIM": q.shape[3], "VALUE_DIM": v.shape[3], "CHANNELS": channels, "STAGES": max(min(stages, fit), 1)}


def _segments(chunks: Prepared, v: Tensor, grad_output: Any, fed: int, stages: int) -> tuple[tuple[int, ...], Any]:
    """The grid of `_scan`, and the summaries if it has several segments."""
    (offsets, count, length, heads), blocks = chunks.sequences, cdiv(v.shape[3], VALUES.value)
    streams, directions = count * heads, 1 if grad_output is None else 2
    segments = min(target().sm_count // (streams * blocks * directions), length // (LEAST_SEGMENT * CHUNK.value), 16)
    if segments < 3:  # the first pass takes about as long as the second
        return (streams * blocks, 1, directions), None
    size = (2 * blocks + 2) * VALUES.value * KEYS.value
    summaries, wanted = (
        tuple(scratch(streams, segments, size, dtype=v.dtype) for _ in range(2)),
        directions * blocks + 2,
    )
    run_triton(
        _summarise, (streams * wanted, segments - (directions == 1)), chunks.operands, token_matrix(v), grad_output,
        summaries, offsets, length, heads, chunks.group, segments, wanted, fed, **_scan_options(chunks, v, stages),
    )  # fmt: skip
    return (streams * blocks, segments, directions), summaries


def scan_outputs(
    chunks: Prepared, v: Tensor, initial: Tensor | None, output: Tensor, final: Tensor | None, stages: int
) -> None:
    (grid, summaries), (offsets, _, length, heads) = _segments(chunks, v, None, 1, stages), chunks.sequences
    run_triton(
        _scan, grid, chunks.operands, token_matrix(v), summaries, initial, token_matrix(output), final, None, None,
        None, None, offsets, length, heads, chunks.group, 1, **_scan_options(chunks, v, stages),
    )  # fmt: skip


def scan_gradients(
    chunks: Prepared, v: Tensor, initial: Tensor | None, grad_output: Tensor | None, grad_final: Tensor | None,
    grad_v: Tensor, grad_initial: Tensor | None, stages: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns each chunk's first state, its errors, and its last state's gradient, in transposed blocks of VALUES."""
    incoming, fed = token_matrix(v if grad_output is None else grad_output), int(grad_output is not None)
    (grid, summaries), (offsets, _, length, heads) = _segments(chunks, v, incoming, fed, stages), chunks.sequences
    rows = cdiv(v.shape[3], VALUES.value) * VALUES.value
    states, errors, grads = (scratch(chunks.programs, rows, each.value, dtype=v.dtype) for each in (KEYS, CHUNK, KEYS))
    run_triton(
        _scan, grid, chunks.operands, token_matrix(v), summaries, initial, None, None, (states, errors),
        (incoming, token_matrix(grad_v), grads), grad_final, grad_initial, offsets, length, heads, chunks.group, fed,
        **_scan_options(chunks, v, stages),
    )  # fmt: skip
    return states, errors, grads
