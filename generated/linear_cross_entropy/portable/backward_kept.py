"""The gradients of a head and its cross-entropy from the kept exponentials, with one GEMM for each.

A token's factor and the loss's gradient scale the result of the input's GEMM, and the small operand of the weight's.
So the weight's gradient is written once, in its own dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.scaling import token_gradient
from generated._shared.losses.lm_head import input_gemm, weight_gemm
from generated.linear_cross_entropy.portable.exponentials import label_index
from justgoal_kernels.launch import cdiv, run_triton, scratch

BLOCK = 1024


@triton.jit(do_not_specialize=["ignore_index"])
def _scale_tokens(
    source,
    stride,
    to,
    exponentials,
    width,
    factors,
    target,
    grad_loss,
    total,
    classes,
    hidden,
    ignore_index,
    BLOCK: tl.constexpr,
):
    """The factor makes up for the rounding of the label's entry, whose term is by far the largest."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(source + token * stride + at, at < hidden).to(tl.float32)
    label = tl.maximum(label_index(target, token, True, classes), 0)
    entry = tl.load(exponentials + token * width + label).to(tl.float32)
    factor = tl.where(entry == 0.0, tl.load(factors + 2 * token), tl.load(factors + 2 * token + 1) / entry)
    row = row * factor * token_gradient(grad_loss, total, token, False)
    tl.store(to + token * hidden + at, tl.where(tl.load(target + token) == ignore_index, 0.0, row), at < hidden)


def supports() -> str | None:
    return None


def launch(
    grad_loss: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    total: Tensor | None,
    exponentials: Tensor,
    factors: Tensor,
    ignore_index: int,
    grad_input: Tensor | None,
    grad_linear_weight: Tensor | None,
) -> None:
    tokens, hidden = input.shape

    def scale(source: Tensor, to: Tensor) -> None:
        saved = (exponentials, exponentials.stride(0), factors, target, grad_loss, total)
        arguments = (source, source.stride(0), to, *saved, len(linear_weight), hidden, ignore_index)
        run_triton(_scale_tokens, (tokens, cdiv(hidden, BLOCK)), *arguments, BLOCK=BLOCK)

    if grad_input is not None:
        input_gemm(exponentials, linear_weight, unscaled := scratch(tokens, hidden))
        scale(unscaled, grad_input)
    if grad_linear_weight is not None:
        scale(input, scaled := scratch(tokens, hidden, dtype=input.dtype))
        weight_gemm(exponentials, scaled, grad_linear_weight)
