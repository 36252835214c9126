"""The backward of a grouped GEMM. Each operand's gradient is a grouped GEMM of another form."""

from torch import Tensor

from generated._shared.gemm.grouped import grouped_backward
from generated._shared.gemm.portable import GemmConfig, gemm_options

CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=3)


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
    grouped_backward(grad_output, mat_a, mat_b, offs, [grad_mat_a, grad_mat_b, grad_bias], gemm_options(CONFIG))
