"""The backward of a head and its cross-entropy.

Gradients that the forward made early are only scaled and rounded. For any other, each block's logits are recomputed,
overwritten with their gradient from the saved statistics, and carried back by cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.scaling import rescale, token_gradient
from generated._shared.losses.cross_entropy import (
    class_tiling,
    load_label,
    load_statistics,
    loss_options,
    overwrite_with_gradient,
)
from generated._shared.losses.lm_head import head_gradients
from justgoal_kernels.launch import run_triton

TOKENS = 4096  # per block
GROUPS = 1024  # of 8 logits, per step
PER_THREAD = 4


@triton.jit(do_not_specialize=["first", "ignore_index"])
def linear_cross_entropy_gradient_rows(
    logits,
    bias,
    target,
    statistics,
    grad_loss,
    total,
    first,
    stride: tl.int64,
    classes,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) + first
    label, counts, _ = load_label(target, token, classes, ignore_index)
    overwrite_with_gradient(
        logits,
        tl.program_id(0) * stride,
        bias,
        label,
        counts,
        load_statistics(statistics, token),
        token_gradient(grad_loss, total, token, PER_TOKEN),
        classes,
        class_weight,
        smoothing,
        softcap,
        GROUPS,
    )


def supports() -> str | None:
    return None


def launch(
    grad_loss: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    total: Tensor | None,
    early_input: Tensor | None,
    early_linear_weight: Tensor | None,
    early_linear_bias: Tensor | None,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    softcap: float,
    z_loss: float,
    lift: float,
    grad_input: Tensor | None,
    grad_linear_weight: Tensor | None,
    grad_linear_bias: Tensor | None,
) -> None:
    pairs = [
        (early_input, grad_input),
        (early_linear_weight, grad_linear_weight),
        (early_linear_bias, grad_linear_bias),
    ]
    for early, gradient in pairs:
        if early is not None and gradient is not None:
            rescale(early, gradient, grad_loss, total, 1 / lift)
    missing = [gradient if early is None else None for early, gradient in pairs]
    if any(gradient is not None for gradient in missing):
        options = class_tiling(len(linear_weight), GROUPS, PER_THREAD) | {"PER_TOKEN": not reduction}
        options |= loss_options(weight, ignore_index, label_smoothing, softcap, z_loss)
        for first, logits in head_gradients(input, linear_weight, TOKENS, missing):
            arguments = (logits, linear_bias, target, statistics, grad_loss, total, first, logits.stride(0))
            run_triton(linear_cross_entropy_gradient_rows, len(logits), *arguments, **options)
