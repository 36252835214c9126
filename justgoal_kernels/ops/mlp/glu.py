"""Gated activations: activation(gate) * up. Both public functions run one op."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ...runtime.stored.records import among
from ..cases import cases_in
from ..common import broadcasts, compute_dtype, empty, require_floating, rows, total_bytes, unsupported_dtype

SILU, GELU_TANH, GELU = 0, 1, 2
ACTIVATIONS = {"silu": SILU, "gelu_tanh": GELU_TANH, "gelu": GELU}


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`F.silu(gate) * up`. The two may be halves of one tensor."""
    return _run((gate, up), (SILU,))[0]


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """`F.gelu(gate, approximate=approximate) * up`. The two may be halves of one tensor."""
    if approximate not in ("tanh", "none"):
        raise ValueError(f'approximate must be "tanh" or "none", not {approximate!r}')
    return _run((gate, up), (GELU_TANH if approximate == "tanh" else GELU,))[0]


class Forward(NamedTuple):
    """gate and up are [rows, width] of one dtype, each with its own row stride. Fills output, contiguous."""

    gate: Tensor
    up: Tensor
    activation: int


class Backward(NamedTuple):
    """All are [rows, width], each input with its own row stride. Fills grad_gate and grad_up; one may be None."""

    grad_output: Tensor
    gate: Tensor
    up: Tensor
    activation: int
    need_gate: bool
    need_up: bool


def activate(x: Tensor, activation: int) -> Tensor:
    return F.silu(x) if activation == SILU else F.gelu(x, approximate="tanh" if activation == GELU_TANH else "none")


def derivative(x: Tensor, activation: int) -> Tensor:
    if activation == GELU:
        return (1 + torch.erf(x * 0.5**0.5)) / 2 + x * torch.exp(-x.square() / 2) * (2 * math.pi) ** -0.5
    # The others are x * sigmoid(x * (linear + cubic * x^2)).
    linear, cubic = (1.0, 0.0) if activation == SILU else ((8 / math.pi) ** 0.5, 0.044715 * (8 / math.pi) ** 0.5)
    sigmoid = torch.sigmoid(x * (linear + cubic * x.square()))
    return sigmoid * (1 + x * (1 - sigmoid) * (linear + 3 * cubic * x.square()))


def _forward(a: Forward) -> Sequence[Tensor]:
    return ((activate(a.gate.to(compute_dtype(a.gate)), a.activation) * a.up).to(a.gate.dtype),)


def _backward(a: Backward) -> Tensors:
    gate = a.gate.to(compute_dtype(a.gate))
    return (
        (derivative(gate, a.activation) * a.up * a.grad_output).to(a.gate.dtype) if a.need_gate else None,
        (activate(gate, a.activation) * a.grad_output).to(a.gate.dtype) if a.need_up else None,
    )


def _check(a: Forward) -> None:
    require_floating(a, "gate", "up")
    if not broadcasts(a.gate.shape, a.up.shape):
        raise ValueError(f"up has shape {list(a.up.shape)}, but gate has {list(a.gate.shape)}")


def _classify(a: Forward | Backward) -> str:
    if a.gate.shape != a.up.shape or a.gate.dtype != a.up.dtype or a.gate.ndim == 0:
        return "kernels take gate and up of one shape and dtype, with at least one axis"
    return unsupported_dtype(a.gate) or ("silu" if a.activation == SILU else "gelu")


def _example(
    draw: Draw,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    activation: int = SILU,
    batch: int | None = None,
    halves: bool = False,
    spread: float = 1.0,
) -> Forward:
    leading = (rows,) if batch is None else (batch, rows)
    if halves:
        gate, up = draw.data((*leading, 2 * width), dtype).chunk(2, -1)
    else:
        gate, up = (draw.data((*leading, width), dtype) for _ in range(2))
    return Forward(gate if spread == 1 else gate * spread, up, activation)


_run = register(
    Op(
        name="glu",
        functions={"swiglu": swiglu, "geglu": geglu},
        forward=Spec(
            "forward",
            Forward,
            ("output",),
            lambda a: (empty(a.gate),),
            _forward,
            lambda a: (0, 3 * total_bytes(a.gate)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_gate", "grad_up"),
            lambda a: (empty(a.gate, a.need_gate), empty(a.up, a.need_up)),
            _backward,
            work=lambda a: (0, 5 * total_bytes(a.gate)),
        ),
        results=1,
        check=_check,
        domains={"activation": among(ACTIVATIONS.values())},
        fallback=lambda a: (activate(a.gate, a.activation) * a.up,),
        expression=_forward,
        classes={"silu": "SiLU, on rows of any width", "gelu": "either form of GELU, on rows of any width"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("glu"),
        layouts={prefix + name: rows for name in ("gate", "up", "output") for prefix in ("", "grad_")},
    )
)
