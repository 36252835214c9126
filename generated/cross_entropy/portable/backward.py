"""The gradient of cross-entropy, elementwise from the saved statistics. Tiles go last first, while still in L2."""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.common.scaling import token_gradient
from generated._shared.losses.cross_entropy import (
    class_edges,
    class_tile,
    class_tiling,
    load_label,
    load_statistics,
    loss_options,
    store_loss_gradient,
)
from justgoal_kernels.launch import cdiv, run_triton

GROUPS = 512  # of 8 logits, per program
PER_THREAD = 2


@triton.jit(do_not_specialize=["parts", "ignore_index"])
def cross_entropy_backward(
    grad_loss,
    input,
    target,
    statistics,
    total,
    grad_input,
    gap: tl.int64,
    parts,
    classes,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PDL: tl.constexpr,
):
    """Tiles follow the output's alignment. An input row lies `gap` elements further on for each row before it."""
    wait_for_previous_kernel(PDL)
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    token, part = (index // parts).to(tl.int64), index % parts
    label, counts, _ = load_label(target, token, classes, ignore_index)
    saved, grad = load_statistics(statistics, token), token_gradient(grad_loss, total, token, PER_TOKEN)
    input += token * gap
    tile = class_tile(token * classes, classes, part, GROUPS)
    store_loss_gradient(
        input, grad_input, tile, None, label, counts, saved, grad, classes, class_weight, smoothing, softcap
    )
    if (part == 0) & (classes % 8 != 0):
        edges = class_edges(token * classes, classes)
        store_loss_gradient(
            input, grad_input, edges, None, label, counts, saved, grad, classes, class_weight, smoothing, softcap
        )


def supports() -> str | None:
    return None


def launch(
    grad_loss: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    total: Tensor | None,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    softcap: float,
    z_loss: float,
    grad_input: Tensor,
) -> None:
    tokens, classes = input.shape
    tiling = class_tiling(classes, GROUPS, PER_THREAD)
    parts = max(cdiv(classes // 8, tiling["GROUPS"]), 1)
    run_triton(
        cross_entropy_backward,
        tokens * parts,
        grad_loss,
        input,
        target,
        statistics,
        total,
        grad_input,
        input.stride(0) - classes,
        parts,
        PER_TOKEN=not reduction,
        **tiling,
        **loss_options(weight, ignore_index, label_smoothing, softcap, z_loss),
        **pdl_options(),
    )
