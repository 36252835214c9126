"""A gated MLP. One GEMM makes the gate and the up values side by side, and applies the gate in its epilogue."""

from torch import Tensor

from generated._shared.gemm.hopper import HopperGemm, suits_hopper_gemm
from generated.gated_mlp.portable.mlp import mlp_forward
from justgoal_kernels.launch import CudaFile

CLUSTER = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: int,
    output: Tensor,
    gate: Tensor,
    up: Tensor,
) -> None:
    fits = suits_hopper_gemm(input, gate_weight, up_weight, gate) and gate_weight.stride() == up_weight.stride()
    hopper = HopperGemm(kernels, CLUSTER) if fits else None
    mlp_forward(hopper, input, [gate_weight, up_weight, down_weight], activation, output, gate, up)
