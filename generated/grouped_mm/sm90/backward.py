"""The backward of a grouped product: two more on the persistent core. Other layouts run in Triton."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile
from justgoal_kernels.triton_lib import Core, grouped_backward, matrix_tiling

CLUSTER = 2
OTHERS = (128, 256, 64, 8, 4)  # rows, columns, depth, warps, stages

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, mat_a: Tensor, mat_b: Tensor, offs: Tensor,
    grad_mat_a: Tensor | None, grad_mat_b: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    gradients = [grad_mat_a, grad_mat_b, grad_bias]
    grouped_backward(grad_output, mat_a, mat_b, offs, gradients, matrix_tiling(*OTHERS), Core(kernels, CLUSTER))
