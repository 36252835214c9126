"""The backward of the short causal convolution, in one pass that convolves again.

A program walks along chunks for a block of channels. A token's gradient is complete WIDTH - 1 tokens later, so the
walk goes that far past the chunk. What falls before a sequence is its state's gradient. Programs keep their shares of
the weight's and the bias's gradients in registers, and a second kernel adds them in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import sigmoid
from generated._shared.recurrent.sequences import clear_unused, sequence_slots, slot_span
from generated._shared.rows.tiles import add_shares
from generated.causal_conv1d.portable.window import (
    advance,
    convolve,
    enter_run,
    load_taps,
    load_tokens,
    load_window,
    state_entry,
)
from justgoal_kernels.launch import cdiv, run_triton, scratch, target

WALK = 256
BLOCK = 512  # channels per program
STEPS = 4  # tokens that are loaded together
PROGRAMS_PER_SM = 4


@triton.jit
def _repeated(value, COUNT: tl.constexpr):
    return (value,) * COUNT


@triton.jit(do_not_specialize=["slots", "count", "length"])
def causal_conv1d_backward(
    grad_output,
    grad_final,
    input,
    weight,
    bias,
    state,
    ids,
    grad_input,
    grad_state,
    weight_shares,
    bias_shares,
    slots,
    offsets,
    count,
    length,
    channels,
    grad_stride: tl.int64,
    stride: tl.int64,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, zeros = columns < channels, tl.zeros((BLOCK,), tl.float32)
    taps, shift = load_taps(weight, bias, columns, inside, WIDTH)
    grad_taps, grad_shift = _repeated(zeros, WIDTH), zeros
    for slot in range(tl.program_id(1), slots, tl.num_programs(1)):
        sequence, start, size, first = slot_span(slot, offsets, count, length, CHUNK)
        if (first < size) | (first == 0):
            tokens, end = input + start * stride + columns, tl.minimum(first + CHUNK, size)
            window, id, run = load_window(
                tokens, stride, state, ids, sequence, start, first, channels, columns, inside, WIDTH
            )
            pending = _repeated(zeros, WIDTH - 1)  # the gradients of the window's tokens, so far
            last = tl.minimum(end + WIDTH - 1, size)
            next_xs = load_tokens(tokens, stride, first, last, inside, STEPS)
            if grad_output is not None:
                incoming = grad_output + start * grad_stride + columns
                next_grads = load_tokens(incoming, grad_stride, first, last, inside, STEPS)
            for place in range(first, end + WIDTH - 1, STEPS):  # each step's loads start one step early
                xs, next_xs = next_xs, load_tokens(tokens, stride, place + STEPS, last, inside, STEPS)
                if grad_output is not None:
                    grads = next_grads
                    next_grads = load_tokens(incoming, grad_stride, place + STEPS, last, inside, STEPS)
                if ids is not None:
                    marks = load_tokens(ids + start, 1, place, size, True, STEPS)
                for step in tl.static_range(STEPS):
                    if ids is not None:
                        window, id, run = enter_run(window, id, run, marks[step])
                    window += (xs[step].to(tl.float32),)
                    pending += (zeros,)
                    grad = zeros if grad_output is None else grads[step].to(tl.float32)
                    if SILU:
                        z = convolve(window, taps, shift)
                        gate = sigmoid(z)
                        grad *= gate + z * (gate - gate * gate)
                    own = tl.where(place + step < end, grad, 0.0)
                    sums, spread = _repeated(zeros, 0), _repeated(zeros, 0)
                    for tap in tl.static_range(WIDTH):
                        sums += (grad_taps[tap] + own * window[tap],)
                        seen = grad if ids is None else tl.where(run >= WIDTH - 1 - tap, grad, 0.0)
                        spread += (pending[tap] + seen * taps[tap],)
                    done, oldest = spread[0], place + step - (WIDTH - 1)
                    if grad_final is not None:
                        index = place + step - size
                        entry = state_entry(grad_final, sequence, channels, columns, index, WIDTH)
                        done += tl.load(entry, inside & (index >= 0) & (oldest < size), 0.0).to(tl.float32)
                    if grad_input is not None:
                        wanted = inside & (oldest >= first) & (oldest < end)
                        tl.store(grad_input + (start + oldest) * channels + columns, done, wanted)
                    if grad_state is not None:
                        entry = state_entry(grad_state, sequence, channels, columns, place + step, WIDTH)
                        tl.store(entry, done, inside & (oldest < 0))
                    window, pending, grad_taps = advance(window), advance(spread), sums
                    grad_shift += own
                    run += 1
    row = tl.program_id(1) * channels + columns
    if weight_shares is not None:
        for tap in tl.static_range(WIDTH):
            tl.store(weight_shares + row * WIDTH + tap, grad_taps[tap], inside)
    if bias_shares is not None:
        tl.store(bias_shares + row, grad_shift, inside)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_final_state: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    document_ids: Tensor | None,
    silu: bool,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_initial_state: Tensor | None,
) -> None:
    channels, width = weight.shape
    chunk, blocks = WALK - (width - 1), cdiv(channels, BLOCK)
    slots, sequences = sequence_slots(input, cu_seqlens, chunk)
    lanes = cdiv(slots, cdiv(slots * blocks, PROGRAMS_PER_SM * target().sm_count))
    totals = (grad_weight, grad_bias)
    shares = [None if total is None else scratch(lanes, total.numel()) for total in totals]
    run_triton(
        causal_conv1d_backward,
        (blocks, lanes),
        grad_output,
        grad_final_state,
        input,
        weight,
        bias,
        initial_state,
        document_ids,
        grad_input,
        grad_initial_state,
        *shares,
        slots,
        *sequences,
        channels,
        0 if grad_output is None else grad_output.stride(1),
        input.stride(1),
        SILU=silu,
        WIDTH=width,
        CHUNK=chunk,
        BLOCK=BLOCK,
        STEPS=STEPS,
    )
    for pair in zip(shares, totals, strict=True):
        add_shares(pair)
    clear_unused(cu_seqlens, grad_input)
