"""A gated MLP. One product makes the gate and the up values side by side, and applies the gate in its epilogue."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile
from justgoal_kernels.triton_lib import Core, mlp_forward, suits_core

CLUSTER = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: int,
    output: Tensor, gate: Tensor, up: Tensor,
) -> None:  # fmt: skip
    fits = suits_core(input, gate_weight, up_weight, gate) and gate_weight.stride() == up_weight.stride()
    core = Core(kernels, CLUSTER) if fits else None
    mlp_forward(core, input, [gate_weight, up_weight, down_weight], activation, output, gate, up)
