"""Launches the gates of gates.cu, between the FP8 GEMMs of an MLP or of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from generated._shared.fp8.activations import quantising_bytes
from generated._shared.fp8.operands import UNWANTED, Blocked, Groups
from generated._shared.gemm.gates import Gating
from justgoal_kernels.launch import CudaFile, cdiv, target

RESIDENT = 2  # blocks on an SM
PREFETCHED = 1.0  # tiles ahead, for each SM. With two, L2 loses them again.

kernels = CudaFile(__file__)


class Routing(NamedTuple):
    pairs: Tensor  # of each row
    places: Tensor  # gets the row of each pair
    weights: Tensor  # of each pair
    shares: Tensor | None = None  # [2 ceil(I / 128), pairs], whose sum is the weights' gradient


def _ahead(groups: Groups, inner: int) -> int:
    """The rows between a tile and the one that it prefetches."""
    return 128 * max(round(PREFETCHED * target().sm_count / cdiv(inner, 128)), 1) * (-1 if groups.ends is None else 1)


def gate_forward(
    gates: Tensor, ups: Tensor, inner: int, gate: Gating, groups: Groups, hidden: Blocked, routing: Routing
) -> None:
    """Quantises the experts' gated values into `hidden`, by rows."""
    assert groups.ends is not None
    groups = Groups(groups.rows, groups.ends[-1:])
    kernels.run(
        "fp8_gate_forward",
        # The blocks stay, since most rows may be those of other ranks' experts.
        min(cdiv(groups.rows, 128) * cdiv(inner, 128), RESIDENT * target().sm_count),
        *(gates, ups, gates.stride(0), inner, *groups.arguments(), gate.alpha, gate.limit, _ahead(groups, inner)),
        *(*hidden.arguments(), routing.pairs, routing.places),
        threads=256,
        shared=quantising_bytes(False),
        overlap=True,
        GATE_BACKWARD=False,
        ELEMENT=gates.dtype,
        ACTIVATION=gate.activation,
        INTERLEAVED=gate.interleaved,
    )


def gate_backward(
    grads: Tensor,
    gates: Tensor,
    ups: Tensor | Blocked,
    gate: Gating,
    groups: Groups,
    rows: Sequence[Blocked],
    columns: Sequence[Blocked],
    hidden: Blocked,
    routing: Routing | None = None,
    wide: Tensor | None = None,
) -> None:
    """`ups` is wide with `routing`, and else as the forward saved it. `hidden` gets the gated values, by columns.

    `rows` and `columns` get the gradients of the gate and of the up values, unless `wide` does, laid out as they are.
    """
    inner, (wide_ups, saved) = grads.shape[1], (None, ups) if isinstance(ups, Blocked) else (ups, UNWANTED)
    copies = (saved, rows[0], columns[0], rows[1], columns[1], hidden)
    kernels.run(
        "fp8_gate_backward",
        groups.blocks * cdiv(inner, 128),
        *(
            grads,
            gates,
            wide_ups,
            gates.stride(0),
            inner,
            *groups.arguments(),
            gate.alpha,
            gate.limit,
            _ahead(groups, inner),
        ),
        *(value for copy in copies for value in copy.arguments()),
        *(wide, *(routing or (None,) * 4)),
        threads=256,
        shared=quantising_bytes(routing is not None) + 8 * 128,
        overlap=True,
        GATE_BACKWARD=True,
        ELEMENT=gates.dtype,
        ACTIVATION=gate.activation,
        INTERLEAVED=gate.interleaved,
        ROUTED=routing is not None,
        WEIGHT=routing.weights.dtype if routing else torch.float32,
        WIDE=wide is not None,
    )
