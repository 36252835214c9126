"""A head and its cross-entropy, a block of tokens at a time.

cuBLAS makes the block's logits. A program per token takes the loss from them and overwrites them with their gradient,
reading the row a second time from L2 where it can. Two more GEMMs carry that into the early gradients.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.losses.cross_entropy import (
    class_tiling,
    loss_options,
    overwrite_with_gradient,
    record_loss,
    reduce_losses,
)
from generated._shared.losses.lm_head import head_blocks
from justgoal_kernels.launch import run_triton, scratch

TOKENS = 4096  # per block
GROUPS = 4096  # of 8 logits, per step
PER_THREAD = 4


@triton.jit(do_not_specialize=["first", "ignore_index"])
def linear_cross_entropy_rows(
    logits,
    bias,
    target,
    losses,
    statistics,
    first,
    stride: tl.int64,
    lift,
    classes,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
):
    origin, token = tl.program_id(0) * stride, tl.program_id(0).to(tl.int64) + first
    label, counts, saved = record_loss(
        logits,
        origin,
        bias,
        target,
        losses,
        statistics,
        token,
        classes,
        class_weight,
        ignore_index,
        smoothing,
        softcap,
        z_loss,
        GROUPS,
    )
    if lift is not None:
        overwrite_with_gradient(
            logits,
            origin,
            bias,
            label,
            counts,
            saved,
            lift,
            classes,
            class_weight,
            smoothing,
            softcap,
            GROUPS,
            LAST_USE=True,
        )


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    softcap: float,
    z_loss: float,
    lift: float,
    loss: Tensor,
    statistics: Tensor,
    total: Tensor | None,
    early_input: Tensor | None,
    early_linear_weight: Tensor | None,
    early_linear_bias: Tensor | None,
) -> None:
    early, classes = (early_input, early_linear_weight, early_linear_bias), len(linear_weight)
    losses = scratch(len(input)) if reduction else loss
    options = class_tiling(classes, GROUPS, PER_THREAD) | {"debug": True}
    options |= loss_options(weight, ignore_index, label_smoothing, softcap, z_loss)
    options["lift"] = None if all(each is None for each in early) else lift
    for first, logits in head_blocks(input, linear_weight, TOKENS, early):
        arguments = (logits, linear_bias, target, losses, statistics, first, logits.stride(0))
        run_triton(linear_cross_entropy_rows, len(logits), *arguments, **options)
    reduce_losses(losses, target, weight, classes, ignore_index, loss, total)
