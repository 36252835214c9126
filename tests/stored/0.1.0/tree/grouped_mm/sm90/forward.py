"""A grouped product on the persistent core, which walks the groups' ends. Other layouts run in Triton."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile
from justgoal_kernels.triton_lib import Core, grouped_product, matrix_tiling

CLUSTER = 2
OTHERS = (128, 256, 64, 8, 4)  # rows, columns, depth, warps, stages

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    grouped_product(mat_a, mat_b, output, offs, matrix_tiling(*OTHERS), bias, Core(kernels, CLUSTER))
