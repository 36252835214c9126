"""RMS normalisation with an output gate, as linear attention layers end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import compute_dtype, empty, require_floating, rows, total_bytes
from . import shapes
from .rms import rms, rms_gradients, torch_rms


def gated_rms_norm(
    input: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float | None = None, *, activation: str = "silu"
) -> Tensor:
    """`rms_norm(input) * activation(gate)` over the last axis, with "silu" or "sigmoid". It has the input's dtype."""
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f'activation must be "silu" or "sigmoid", not {activation!r}')
    return _run((input, gate, weight), (shapes.rms_options("input", input, eps, 0.0)[0], activation == "silu"))[0]


class Forward(NamedTuple):
    """input and gate are [rows, width], each with its own row stride and dtype; weight is [width].

    Fills output [rows, width], contiguous.
    """

    input: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float
    silu: bool


class Backward(NamedTuple):
    """grad_output, input and gate are [rows, width], each with its own row stride.

    Fills grad_input and grad_gate [rows, width], contiguous, and grad_weight [width]. Any of the three may be None.
    """

    grad_output: Tensor
    input: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float
    silu: bool
    need_input: bool
    need_gate: bool
    need_weight: bool


def _activate(gate: Tensor, silu: bool) -> Tensor:
    return F.silu(gate) if silu else gate.sigmoid()


def _forward(a: Forward) -> Sequence[Tensor]:
    normed = rms(a.input, a.weight, a.eps, 0.0)[0]
    return ((normed * _activate(a.gate.to(normed.dtype), a.silu)).to(a.input.dtype),)


def _backward(a: Backward) -> Tensors:
    gate = a.gate.to(compute_dtype(a.input))
    slope = gate.sigmoid() * (1 + gate * (-gate).sigmoid() if a.silu else (-gate).sigmoid())
    grad = a.grad_output * _activate(gate, a.silu)
    grad_input, grad_weight = rms_gradients(grad, a.input, a.weight, a.eps, 0.0, a.need_weight)
    return (
        grad_input.to(a.input.dtype) if a.need_input else None,
        (a.grad_output * slope * rms(a.input, a.weight, a.eps, 0.0)[0]).to(a.gate.dtype) if a.need_gate else None,
        grad_weight,
    )


def _check(a: Forward) -> None:
    shapes.check(a, "weight", or_complex=False)
    require_floating(a, "gate", "weight")
    if a.gate.shape != a.input.shape:
        raise ValueError(f"gate has shape {list(a.gate.shape)}, but input has {list(a.input.shape)}")


def _classify(a: Forward | Backward) -> str:
    found = shapes.classify(a.input, a.gate, a.weight)
    return "rows" if found in shapes.CLASSES else found


def _example(
    draw: Draw,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    gate: torch.dtype | None = None,
    weight: torch.dtype | str | None = "same",
    batch: int | None = None,
    eps: float = 1e-6,
    silu: bool = True,
    spread: float = 1.0,
) -> Forward:
    shape = (rows, width) if batch is None else (batch, rows, width)
    input, gates = draw.data(shape, dtype), draw.data(shape, gate or dtype)
    scale = shapes.parameter(draw, width, weight, dtype)
    return Forward(input, gates if spread == 1 else gates * spread, scale, eps, silu)


_run = register(
    Op(
        name="gated_rms_norm",
        functions={"gated_rms_norm": gated_rms_norm},
        forward=Spec(
            "forward",
            Forward,
            ("output",),
            lambda a: (empty(a.input),),
            _forward,
            work=lambda a: (0, total_bytes(a.input, a.gate, a.input)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_gate", "grad_weight"),
            lambda a: (empty(a.input, a.need_input), empty(a.gate, a.need_gate), empty(a.weight, a.need_weight)),
            _backward,
            work=lambda a: (0, total_bytes(a.grad_output, a.input, a.gate, a.input, a.gate)),
        ),
        results=1,
        check=_check,
        fallback=lambda a: ((torch_rms(a.input, a.weight, a.eps, 0.0) * _activate(a.gate, a.silu)).to(a.input.dtype),),
        expression=_forward,
        classes={"rows": "rows of up to 16,384 elements"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("gated_rms_norm"),
        layouts={prefix + name: rows for name in ("input", "gate", "output") for prefix in ("", "grad_")},
    )
)
