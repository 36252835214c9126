"""The backward of a gated MLP. The first product's epilogue makes the gated values again, and both gradients."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile
from justgoal_kernels.triton_lib import Core, mlp_backward, suits_core

CLUSTER = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, gate: Tensor,
    up: Tensor, activation: int, grad_input: Tensor | None, grad_gate_weight: Tensor | None,
    grad_up_weight: Tensor | None, grad_down_weight: Tensor | None,
) -> None:  # fmt: skip
    weights, grads = [gate_weight, up_weight, down_weight], [grad_gate_weight, grad_up_weight, grad_down_weight]
    core = Core(kernels, CLUSTER) if suits_core(grad_output, down_weight, gate) else None
    mlp_backward(core, grad_output, input, weights, gate, up, activation, grad_input, grads)
