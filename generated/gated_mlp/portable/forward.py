"""A gated MLP: three GEMMs by cuBLAS, and one pass for the gate."""

from torch import Tensor

from generated.gated_mlp.portable.mlp import mlp_forward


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
    mlp_forward(None, input, [gate_weight, up_weight, down_weight], activation, output, gate, up)
