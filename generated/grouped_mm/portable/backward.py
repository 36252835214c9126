"""The backward of a grouped product. Each operand's gradient is a grouped product of another form."""

from torch import Tensor

from justgoal_kernels.launch import scratch
from justgoal_kernels.triton_lib import group_totals, grouped_product, matrix_tiling, rescale

TILE = (128, 256, 64, 8, 3)  # rows, columns, depth, warps, stages


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, mat_a: Tensor, mat_b: Tensor, offs: Tensor,
    grad_mat_a: Tensor | None, grad_mat_b: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    if grad_bias is not None:
        group_totals(grad_output if mat_a.ndim == 2 else grad_output.T, grad_bias, offs)
    grad = grad_output
    if grad.dtype != mat_a.dtype:
        rescale(grad_output, grad := scratch(*grad.shape, dtype=mat_a.dtype))
    if grad_mat_a is not None:
        grouped_product(grad, mat_b.mT, grad_mat_a, offs, matrix_tiling(*TILE))
    if grad_mat_b is not None:
        grouped_product(mat_a.mT, grad, grad_mat_b, offs, matrix_tiling(*TILE))
