"""The short convolution. A thread keeps its channels and walks along the tokens, with a window of them in registers."""


# Triton unrolls loops that grow a tuple, and takes no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.jit
def load_taps(weight, bias, columns, inside, WIDTH: tl.constexpr):
    """A tuple of the WIDTH weights, and the bias or zeros."""
    taps = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(weight + columns * WIDTH + tap, inside, 0.0).to(tl.float32),)
    shift = tl.zeros(columns.shape, tl.float32)
    if bias is not None:
        shift = tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return taps, shift


@triton.jit
def state_entry(state, sequence, channels, columns, index, WIDTH: tl.constexpr):
    return state + (sequence.to(tl.int64) * channels + columns) * (WIDTH - 1) + index


@triton.jit
def load_window(tokens, stride, state, ids, sequence, start, end, channels, columns, inside, WIDTH: tl.constexpr):
    """The WIDTH - 1 tokens before place `end` of a sequence, whose channels `tokens` points at.

    Also the id of the last of them, and how many belong to its run. The others are zeros.
    """
    window, current, run = (), tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    for index in tl.static_range(WIDTH - 1):
        place = end - (WIDTH - 1) + index
        x = tl.load(tokens + place * stride, inside & (place >= 0), 0.0).to(tl.float32)
        if state is not None:
            entry = state_entry(state, sequence, channels, columns, end + index, WIDTH)
            x += tl.load(entry, inside & (place < 0), 0.0).to(tl.float32)
        if ids is not None:
            window, current, run = enter_run(window, current, run, tl.load(ids + start + place, place >= 0, 0))
            run += 1
        window += (x,)
    return window, current, run


@triton.jit
def enter_run(window, current, run, id):
    """The window, the id and the number of earlier tokens in the run, at a token with this id."""
    same, kept = id == current, ()
    for index in tl.static_range(len(window)):
        kept += (tl.where(same, window[index], 0.0),)
    return kept, id.to(tl.int64), tl.where(same, run, 0)


@triton.jit
def load_tokens(tokens, stride, place, end, inside, STEPS: tl.constexpr):
    """A tuple of STEPS tokens, so that their loads are in flight together. Those from `end` on are zeros."""
    found = ()
    for step in tl.static_range(STEPS):
        found += (tl.load(tokens + (place + step) * stride, inside & (place + step < end), 0.0),)
    return found


@triton.jit
def convolve(window, taps, shift):
    for tap in tl.static_range(len(taps)):
        shift += window[tap] * taps[tap]
    return shift


@triton.jit
def advance(window):
    """Without its oldest token."""
    rest = ()
    for index in tl.static_range(1, len(window)):
        rest += (window[index],)
    return rest
