"""The backward of a grouped GEMM: two more, on Hopper's persistent mainloop. Other layouts run in Triton."""

from torch import Tensor

from generated._shared.gemm.grouped import grouped_backward
from generated._shared.gemm.hopper import HopperGemm
from generated._shared.gemm.portable import GemmConfig, gemm_options
from justgoal_kernels.launch import CudaFile

CLUSTER = 2
TRITON_CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=4)

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    grad_mat_a: Tensor | None,
    grad_mat_b: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    gradients = [grad_mat_a, grad_mat_b, grad_bias]
    grouped_backward(
        grad_output, mat_a, mat_b, offs, gradients, gemm_options(TRITON_CONFIG), HopperGemm(kernels, CLUSTER)
    )
