"""A model's head, a block of tokens at a time: the logits, and the GEMMs that carry their gradients back."""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.scaling import rescale
from justgoal_kernels.launch import cdiv, matmul, run_triton, scratch

ROW_BYTES = 320 * 1024  # blocks of longer rows have fewer tokens
# Tensor cores truncate as they add, so a GEMM that sums over more than these would drift.
MOST_TOKENS = 16384
MOST_CLASSES = 65536


def class_parts(classes: int, longest: int | None = None) -> list[slice]:
    """The parts of the vocabulary that get a GEMM each. cuBLAS's fast kernels need a multiple of 8 classes."""
    whole = classes // 64 * 64 if classes % 8 else classes
    span = 64 * cdiv(classes, 64 * cdiv(classes, longest or classes))
    tail = [slice(whole, classes)] if whole < classes else []
    return [slice(start, min(start + span, whole)) for start in range(0, whole, span)] + tail


def input_gemm(grad_logits: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = grad_logits @ weight. It must be float32 if the vocabulary has several parts."""
    for part in class_parts(len(weight), MOST_CLASSES):
        matmul(grad_logits[:, part], weight[part], out, accumulate=part.start > 0)


def weight_gemm(grad_logits: Tensor, input: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """out = grad_logits.T @ input"""
    for part in class_parts(len(out)):
        matmul(grad_logits[:, part].T, input, out[part], accumulate)


@triton.jit(do_not_specialize=["count", "accumulate"])
def _column_sums(logits, sums, count, classes, stride: tl.int64, accumulate, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(logits + rows * stride + columns[None, :], (rows < count) & (columns[None, :] < stride), 0.0)
    before = tl.load(sums + columns, (columns < classes) & (accumulate != 0), 0.0)
    tl.store(sums + columns, before + tl.sum(total, 0), columns < classes)


def _block_size(input: Tensor, stride: int, block: int) -> int:
    most = min(max(min(block, block * ROW_BYTES // (stride * input.itemsize)), 2**26 // stride), MOST_TOKENS)
    blocks = cdiv(len(input), max(most // 8 * 8, 8))
    return min(8 * cdiv(len(input), 8 * blocks), len(input))


def head_blocks(
    input: Tensor, linear_weight: Tensor, block: int, gradients: Sequence[Tensor | None] = (None, None, None)
) -> Iterator[tuple[int, Tensor]]:
    """Yields each block's first token and its logits without the bias, whose rows start on 16-byte boundaries.

    A block has about `block` tokens, or more if the vocabulary is small. If any of `gradients` is given, the caller
    overwrites the logits with their gradients, which are then added into these of the input, the weight and the bias.
    """
    tokens, classes = len(input), len(linear_weight)
    for_input, for_weight, for_bias = gradients
    size = _block_size(input, stride := 64 * cdiv(classes, 64), block)
    buffer = scratch(size, stride, dtype=input.dtype)
    for first in range(0, tokens, size):
        x = input[first : first + size]
        logits = buffer[: len(x), :classes]
        # In one part: a backward must round them as its forward did, and cuBLAS sums a narrow part in another order.
        matmul(x, linear_weight.T, logits)
        yield first, logits
        if for_input is not None:
            input_gemm(logits, linear_weight, for_input[first : first + size])
        if for_weight is not None:
            weight_gemm(logits, x, for_weight, accumulate=first > 0)
        if for_bias is not None:
            sizes = (len(x), classes, stride, int(first > 0))
            run_triton(_column_sums, cdiv(classes, 64), logits, for_bias, *sizes, ROWS=64, COLUMNS=64)


def head_gradients(
    input: Tensor, linear_weight: Tensor, block: int, gradients: Sequence[Tensor | None]
) -> Iterator[tuple[int, Tensor]]:
    """`head_blocks` for gradients of any dtype. Those of several parts are summed in float32, and rounded once."""
    (tokens, hidden), classes = input.shape, len(linear_weight)
    if gradients[1] is not None and input.itemsize == 2 and block < tokens <= block + 2 * hidden:
        block = 8 * cdiv(tokens, 8)  # the longer block takes no more memory than the weight's sum would
    size = _block_size(input, 64 * cdiv(classes, 64), block)
    in_parts = (len(class_parts(classes, MOST_CLASSES)) > 1, size < tokens, True)
    sums = [
        scratch(*each.shape) if each is not None and each.dtype != torch.float32 and parts else each
        for each, parts in zip(gradients, in_parts, strict=True)
    ]
    yield from head_blocks(input, linear_weight, block, sums)
    for total, gradient in zip(sums, gradients, strict=True):
        if total is not None and gradient is not None and total is not gradient:
            rescale(total, gradient)
