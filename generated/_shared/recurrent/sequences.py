"""Chunks of sequences that are the rows of a batch, or documents whose offsets only the GPU knows.

Each chunk has a slot, and a sequence's slots are adjacent. Every sequence has at least one, and some stay unused.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton


def sequence_slots(tokens: Tensor, offsets: Tensor | None, chunk: int) -> tuple[int, tuple[Tensor | None, int, int]]:
    """For a [B, S, ...] tensor: the number of slots, and the arguments (offsets, count, length) of `sequence_span`."""
    batch, length = tokens.shape[:2]
    if offsets is None:
        return batch * cdiv(length, chunk), (None, batch, length)
    return length // chunk + len(offsets) - 1, (offsets, len(offsets) - 1, length)


@triton.jit
def _offset(offsets, index, length):
    return tl.minimum(tl.maximum(tl.load(offsets + index), 0), length).to(tl.int32)


@triton.jit
def sequence_span(sequence, offsets, length, CHUNK: tl.constexpr):
    """Its first token among all B * S, its number of tokens, and its first slot."""
    if offsets is None:
        start, size, slot = sequence.to(tl.int64) * length, length, sequence * tl.cdiv(length, CHUNK)
    else:
        first = _offset(offsets, sequence, length)
        size = tl.maximum(_offset(offsets, sequence + 1, length) - first, 0)
        start, slot = first.to(tl.int64), first // CHUNK + sequence
    return start, size, slot


@triton.jit
def slot_span(slot, offsets, count, length, CHUNK: tl.constexpr):
    """Its sequence, that sequence's first token and size, and the place in it at which the chunk starts."""
    if offsets is None:
        sequence = slot // tl.cdiv(length, CHUNK)
    else:
        sequence, beyond = slot * 0, count
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = _offset(offsets, middle, length) // CHUNK + middle <= slot
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start, size, first = sequence_span(sequence, offsets, length, CHUNK)
    return sequence, start, size, tl.where(slot >= first, (slot - first) * CHUNK, size + 1)


@triton.jit(do_not_specialize=["count", "length", "width"])
def _clear_unused(matrix, offsets, count, length, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first, last = _offset(offsets, 0, length), _offset(offsets, count, length)
    start = tl.program_id(0) * ROWS
    if (start < first) | (start + ROWS > last):
        for row in range(start, tl.minimum(start + ROWS, length)):
            if (row < first) | (row >= last):
                for column in range(0, width, BLOCK):
                    columns = column + tl.arange(0, BLOCK)
                    tl.store(matrix + tl.cast(row, tl.int64) * width + columns, 0.0, columns < width)


def clear_unused(offsets: Tensor | None, *tensors: Tensor | None) -> None:
    """Writes zeros to the tokens of these contiguous [1, S, ...] tensors that are in no document."""
    for tensor in tensors:
        if offsets is not None and tensor is not None:
            length = tensor.shape[1]
            sizes = (len(offsets) - 1, length, tensor.numel() // length)
            run_triton(_clear_unused, cdiv(length, 16), tensor, offsets, *sizes, ROWS=16, BLOCK=1024)
