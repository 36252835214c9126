"""The backward of a gated MLP: GEMMs by cuBLAS, and one pass that also recomputes the gated values."""

from torch import Tensor

from generated.gated_mlp.portable.mlp import mlp_backward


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
    mlp_backward(None, grad_output, input, weights, gate, up, activation, grad_input, grads)
