"""The backward of a gated MLP. The first GEMM's epilogue recomputes the gated values, and both gradients."""

from torch import Tensor

from generated._shared.gemm.hopper import HopperGemm, suits_hopper_gemm
from generated.gated_mlp.portable.mlp import mlp_backward
from justgoal_kernels.launch import CudaFile

CLUSTER = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: int,
    grad_input: Tensor | None,
    grad_gate_weight: Tensor | None,
    grad_up_weight: Tensor | None,
    grad_down_weight: Tensor | None,
) -> None:
    weights, grads = [gate_weight, up_weight, down_weight], [grad_gate_weight, grad_up_weight, grad_down_weight]
    hopper = HopperGemm(kernels, CLUSTER) if suits_hopper_gemm(grad_output, down_weight, gate) else None
    mlp_backward(hopper, grad_output, input, weights, gate, up, activation, grad_input, grads)
