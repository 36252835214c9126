"""The elementwise step between the products of a gated MLP."""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton

from .arithmetic import activate


@triton.jit
def _gate(gate, up, hidden, for_gate, for_up, count: tl.int64, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    index = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value, slope = activate(tl.load(gate + index, inside).to(tl.float32), ACTIVATION)
    y = tl.load(up + index, inside).to(tl.float32)
    if for_gate is not None:
        grad = tl.load(for_gate + index, inside).to(tl.float32)
        tl.store(for_gate + index, grad * y * slope, inside)
        tl.store(for_up + index, grad * value, inside)
    if hidden is not None:
        tl.store(hidden + index, value * y, inside)


def gate_pass(
    gate: Tensor, up: Tensor, activation: int, hidden: Tensor | None,
    for_gate: Tensor | None = None, for_up: Tensor | None = None,
) -> None:  # fmt: skip
    """hidden = activation(gate) * up, on contiguous tensors, last first since that is still in L2.

    `for_gate` comes holding the gradient of hidden, and leaves with that of gate.
    """
    arguments = (gate, up, hidden, for_gate, for_up, gate.numel())
    run_triton(_gate, cdiv(gate.numel(), 1024), *arguments, ACTIVATION=activation, BLOCK=1024)
