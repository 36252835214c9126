"""The short causal convolution. A program walks along one chunk of one sequence, for a block of channels.

It starts from the tokens before the chunk, or from the state, and reads every other token once.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import sigmoid
from generated._shared.recurrent.sequences import clear_unused, sequence_slots, slot_span
from generated.causal_conv1d.portable.window import (
    advance,
    convolve,
    enter_run,
    load_taps,
    load_tokens,
    load_window,
    state_entry,
)
from justgoal_kernels.launch import cdiv, run_triton

CHUNK = 16  # tokens per program
BLOCK = 512  # channels per program
STEPS = 16  # tokens that are loaded together


@triton.jit(do_not_specialize=["count", "length"])
def causal_conv1d_forward(
    input,
    weight,
    bias,
    state,
    ids,
    output,
    final_state,
    offsets,
    count,
    length,
    channels,
    stride: tl.int64,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
):
    blocks = tl.cdiv(channels, BLOCK)
    sequence, start, size, first = slot_span(tl.program_id(0) // blocks, offsets, count, length, CHUNK)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, tokens = columns < channels, input + start * stride + columns
    if first < size:
        taps, shift = load_taps(weight, bias, columns, inside, WIDTH)
        window, id, run = load_window(
            tokens, stride, state, ids, sequence, start, first, channels, columns, inside, WIDTH
        )
        for place in range(first, tl.minimum(first + CHUNK, size), STEPS):
            xs = load_tokens(tokens, stride, place, size, inside, STEPS)
            if ids is not None:
                marks = load_tokens(ids + start, 1, place, size, True, STEPS)
            for step in tl.static_range(STEPS):
                if ids is not None:
                    window, id, run = enter_run(window, id, run, marks[step])
                window += (xs[step].to(tl.float32),)
                z = convolve(window, taps, shift)
                wanted = inside & (place + step < size)
                tl.store(output + (start + place + step) * channels + columns, z * sigmoid(z) if SILU else z, wanted)
                window = advance(window)
    if final_state is not None:
        if first == 0:
            last = load_window(tokens, stride, state, None, sequence, start, size, channels, columns, inside, WIDTH)[0]
            for index in tl.static_range(WIDTH - 1):
                tl.store(state_entry(final_state, sequence, channels, columns, index, WIDTH), last[index], inside)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    document_ids: Tensor | None,
    silu: bool,
    output: Tensor,
    final_state: Tensor | None,
) -> None:
    (channels, width), (slots, sequences) = weight.shape, sequence_slots(input, cu_seqlens, CHUNK)
    run_triton(
        causal_conv1d_forward,
        slots * cdiv(channels, BLOCK),
        input,
        weight,
        bias,
        initial_state,
        document_ids,
        output,
        final_state,
        *sequences,
        channels,
        input.stride(1),
        SILU=silu,
        WIDTH=width,
        CHUNK=CHUNK,
        BLOCK=BLOCK,
        STEPS=STEPS,
    )
    clear_unused(cu_seqlens, output)
