"""A gated MLP: three products by cuBLAS, and one pass for the gate."""

from torch import Tensor

from justgoal_kernels.launch import matmul, scratch
from justgoal_kernels.triton_lib import gate_pass


def supports() -> str | None:
    return None


def launch(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: int,
    output: Tensor, gate: Tensor, up: Tensor,
) -> None:  # fmt: skip
    hidden = scratch(*gate.shape, dtype=gate.dtype)
    matmul(input, gate_weight.T, gate)
    matmul(input, up_weight.T, up)
    gate_pass(gate, up, activation, hidden)
    matmul(hidden, down_weight.T, output)
