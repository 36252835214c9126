"""Cross-entropy. A program reads one token's logits once, with an online softmax. A second kernel sums the losses."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.losses.cross_entropy import class_tiling, loss_options, record_loss, reduce_losses
from justgoal_kernels.launch import run_triton, scratch

GROUPS = 512  # of 8 logits, per step
PER_THREAD = 4


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_forward(
    input,
    target,
    losses,
    statistics,
    stride: tl.int64,
    classes,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    token = tl.program_id(0).to(tl.int64)
    record_loss(
        input,
        token * stride,
        None,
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


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    softcap: float,
    z_loss: float,
    loss: Tensor,
    statistics: Tensor,
    total: Tensor | None,
) -> None:
    tokens, classes = input.shape
    losses = scratch(tokens) if reduction else loss
    options = class_tiling(classes, GROUPS, PER_THREAD) | {"debug": True}
    options |= loss_options(weight, ignore_index, label_smoothing, softcap, z_loss)
    run_triton(
        cross_entropy_forward, tokens, input, target, losses, statistics, input.stride(0), **options, **pdl_options()
    )
    reduce_losses(losses, target, weight, classes, ignore_index, loss, total)
