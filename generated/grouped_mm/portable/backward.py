"""The backward of a grouped product. Each operand's gradient is a grouped product of another form."""

from torch import Tensor

from justgoal_kernels.triton_lib import grouped_backward, matrix_tiling

TILE = (128, 256, 64, 8, 3)  # rows, columns, depth, warps, stages


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, mat_a: Tensor, mat_b: Tensor, offs: Tensor,
    grad_mat_a: Tensor | None, grad_mat_b: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    grouped_backward(grad_output, mat_a, mat_b, offs, [grad_mat_a, grad_mat_b, grad_bias], matrix_tiling(*TILE))
