"""A grouped GEMM on Hopper's persistent mainloop, which walks the groups' ends. Other layouts run in Triton."""

from torch import Tensor

from generated._shared.gemm.grouped import grouped_gemm
from generated._shared.gemm.hopper import HopperGemm
from generated._shared.gemm.portable import GemmConfig, gemm_options
from justgoal_kernels.launch import CudaFile

CLUSTER = 2
TRITON_CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=4)

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    grouped_gemm(mat_a, mat_b, output, offs, gemm_options(TRITON_CONFIG), bias, HopperGemm(kernels, CLUSTER))
