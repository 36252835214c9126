"""The backward of a gated MLP: products by cuBLAS, and one pass that also makes the gated values again.

Many tokens go in two or three parts, which bounds the scratch. A weight's gradient is then rounded once for each.
"""

from torch import Tensor

from justgoal_kernels.launch import cdiv, matmul, scratch
from justgoal_kernels.triton_lib import gate_pass

LEAST_TOKENS = 4096  # in a part, so that its products stay efficient


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, gate: Tensor,
    up: Tensor, activation: int, grad_input: Tensor | None, grad_gate_weight: Tensor | None,
    grad_up_weight: Tensor | None, grad_down_weight: Tensor | None,
) -> None:  # fmt: skip
    tokens, inner = gate.shape
    parts = min(max(tokens // LEAST_TOKENS, 1), 2 if input.shape[1] <= 2048 else 3)
    size = min(128 * cdiv(tokens, 128 * parts), tokens)
    onward = any(each is not None for each in (grad_input, grad_gate_weight, grad_up_weight))
    buffers = [
        scratch(size, inner, dtype=gate.dtype) if need else None
        for need in (grad_down_weight is not None, onward, onward)
    ]
    for first in range(0, tokens, size):
        rows = slice(first, first + size)
        hidden, for_gate, for_up = (None if each is None else each[: tokens - first] for each in buffers)
        if for_gate is not None:
            matmul(grad_output[rows], down_weight, for_gate)
        gate_pass(gate[rows], up[rows], activation, hidden, for_gate, for_up)
        for left, right, total in (
            (grad_output[rows], hidden, grad_down_weight),
            (for_gate, input[rows], grad_gate_weight),
            (for_up, input[rows], grad_up_weight),
        ):
            if left is not None and right is not None and total is not None:
                matmul(left.T, right, total, accumulate=first > 0)
        if grad_input is not None and for_gate is not None and for_up is not None:
            matmul(for_gate, gate_weight, grad_input[rows])
            matmul(for_up, up_weight, grad_input[rows], accumulate=True)
