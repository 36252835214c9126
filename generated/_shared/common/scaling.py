"""Scales a gradient by that of the loss, and casts it."""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton


@triton.jit
def token_gradient(grad_loss, total, token, PER_TOKEN: tl.constexpr):
    """The gradient of one token's loss."""
    grad = tl.load(grad_loss + token if PER_TOKEN else grad_loss)
    if total is not None:
        denominator = tl.load(total)
        grad = tl.div_rn(grad, tl.where(denominator == 0.0, 1.0, denominator))
    return grad


@triton.jit
def _rescale(source, destination, grad_loss, total, factor, count: tl.int64, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, index < count) * factor
    if grad_loss is not None:
        values *= token_gradient(grad_loss, total, 0, False)
    tl.store(destination + index, values, index < count)


def rescale(
    source: Tensor,
    destination: Tensor,
    grad_loss: Tensor | None = None,
    total: Tensor | None = None,
    factor: float = 1.0,
) -> None:
    """destination = source * factor * grad_loss / total, on contiguous tensors."""
    arguments = (source, destination, grad_loss, total, factor, source.numel())
    run_triton(_rescale, cdiv(source.numel(), 2048), *arguments, BLOCK=2048, num_warps=8)
