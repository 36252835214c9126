"""A gated MLP. Its plain GEMMs are cuBLAS's, and the gate is one pass, or the epilogue of a GEMM of ours."""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import activate
from generated._shared.gemm.gates import Gating
from justgoal_kernels.launch import cdiv, matmul, run_triton, scratch

LEAST_TOKENS = 4096  # in a part of the backward, so that its GEMMs stay efficient


class GatingGemms(Protocol):
    """GEMMs with the gate as their epilogue, as `HopperGemm` has them."""

    def gate_forward(
        self, input: Tensor, weights: list[Tensor], saved: list[Tensor], hidden: Tensor, gate: Gating
    ) -> None: ...

    def gate_backward(
        self,
        grad: Tensor,
        down: Tensor,
        saved: list[Tensor],
        gradients: list[Tensor | None],
        hidden: Tensor | None,
        gate: Gating,
    ) -> None: ...


@triton.jit
def _gate(gate, up, hidden, dgate, dup, count: tl.int64, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    index = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value, derivative = activate(tl.load(gate + index, inside).to(tl.float32), ACTIVATION)
    y = tl.load(up + index, inside).to(tl.float32)
    if dgate is not None:
        grad = tl.load(dgate + index, inside).to(tl.float32)
        tl.store(dgate + index, grad * y * derivative, inside)
        tl.store(dup + index, grad * value, inside)
    if hidden is not None:
        tl.store(hidden + index, value * y, inside)


def gate_pass(
    gate: Tensor,
    up: Tensor,
    activation: int,
    hidden: Tensor | None,
    dgate: Tensor | None = None,
    dup: Tensor | None = None,
) -> None:
    """hidden = activation(gate) * up, on contiguous tensors, last first since that is still in L2.

    `dgate` comes holding the gradient of hidden, and leaves with that of gate.
    """
    arguments = (gate, up, hidden, dgate, dup, gate.numel())
    run_triton(_gate, cdiv(gate.numel(), 1024), *arguments, ACTIVATION=activation, BLOCK=1024)


def mlp_forward(
    gemms: GatingGemms | None,
    input: Tensor,
    weights: list[Tensor],
    activation: int,
    output: Tensor,
    gate: Tensor,
    up: Tensor,
) -> None:
    """`weights` are those of gate, up and down."""
    hidden = scratch(*gate.shape, dtype=gate.dtype)
    if gemms is not None:
        gemms.gate_forward(input, weights[:2], [gate, up], hidden, Gating(activation))
    else:
        matmul(input, weights[0].T, gate)
        matmul(input, weights[1].T, up)
        gate_pass(gate, up, activation, hidden)
    matmul(hidden, weights[2].T, output)


def mlp_backward(
    gemms: GatingGemms | None,
    grad_output: Tensor,
    input: Tensor,
    weights: list[Tensor],
    gate: Tensor,
    up: Tensor,
    activation: int,
    grad_input: Tensor | None,
    grad_weights: list[Tensor | None],
) -> None:
    """Many tokens go in two or three parts, which bounds the scratch. A weight's gradient is rounded once for each."""
    (gate_weight, up_weight, down_weight), (grad_gate_weight, grad_up_weight, grad_down_weight) = weights, grad_weights
    tokens, inner = gate.shape
    parts = 1 if tokens <= 2 * LEAST_TOKENS else min(tokens // LEAST_TOKENS, 2 if input.shape[1] <= 2048 else 3)
    size = min(128 * cdiv(tokens, 128 * parts), tokens)
    onward = any(each is not None for each in (grad_input, grad_gate_weight, grad_up_weight))
    buffers = [
        scratch(size, inner, dtype=gate.dtype) if need else None
        for need in (grad_down_weight is not None, onward, onward)
    ]
    for first in range(0, tokens, size):
        rows = slice(first, first + size)
        hidden, dgate, dup = (None if each is None else each[: tokens - first] for each in buffers)
        if gemms is not None and dgate is not None:
            saved, gradients = [gate[rows], up[rows]], [dgate, dup]
            gemms.gate_backward(grad_output[rows], down_weight, saved, gradients, hidden, Gating(activation))
        else:
            if dgate is not None:
                matmul(grad_output[rows], down_weight, dgate)
            gate_pass(gate[rows], up[rows], activation, hidden, dgate, dup)
        for left, right, total in (
            (grad_output[rows], hidden, grad_down_weight),
            (dgate, input[rows], grad_gate_weight),
            (dup, input[rows], grad_up_weight),
        ):
            if left is not None and right is not None and total is not None:
                matmul(left.T, right, total, accumulate=first > 0)
        if grad_input is not None and dgate is not None and dup is not None:
            matmul(dgate, gate_weight, grad_input[rows])
            matmul(dup, up_weight, grad_input[rows], accumulate=True)
