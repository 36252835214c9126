"""An RMS norm of each head of the queries and keys, and the rotation that follows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import HALF, empty, empty_heads, total_bytes
from ..norms.rms import rms, rms_gradients, torch_rms
from ..norms.shapes import parameter, rms_options
from . import angles
from .angles import rotate


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope` of `rms_norm(q, weight=q_weight)` and `rms_norm(k, weight=k_weight)`, with no rounding in between."""
    scalars = (*rms_options("q", q, eps, weight_offset), angles.turning(cos, rotary_dim), bool(interleaved))
    q, k = _run((q, k, q_weight, k_weight, cos, sin), scalars)
    return q, k


class Forward(NamedTuple):
    """q and k are [B, H, S, D] with adjacent channels. They differ in H, and maybe in dtype.

    Other strides are free, but a multiple of 16 bytes if D is.
    The weights are [D]. cos and sin are [B or 1, S or 1, rotary_dim or half of it], with adjacent channels.
    Fills q_out and k_out.
    """

    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float
    weight_offset: float
    rotary_dim: int
    interleaved: bool


class Backward(NamedTuple):
    """As the forward. Fills grad_q, grad_k, grad_q_weight and grad_k_weight, except those that are None.

    Where an incoming gradient is None, so are the two outputs of its side.
    """

    grad_q_out: Tensor | None
    grad_k_out: Tensor | None
    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float
    weight_offset: float
    rotary_dim: int
    interleaved: bool
    need_q: bool
    need_k: bool
    need_q_weight: bool
    need_k_weight: bool


def _forward(a: Forward) -> Sequence[Tensor]:
    sides = ((a.q, a.q_weight), (a.k, a.k_weight))
    return [rotate(rms(x, weight, a.eps, a.weight_offset)[0], a).to(x.dtype) for x, weight in sides]


def _side(a: Backward, grad: Tensor | None, x: Tensor, weight: Tensor | None, need: bool, need_weight: bool) -> Tensors:
    if grad is None:
        return None, None
    turned = rotate(grad, a, transposed=True)
    grad_x, grad_weight = rms_gradients(turned, x, weight, a.eps, a.weight_offset, need_weight)
    return grad_x.to(x.dtype) if need else None, grad_weight


def _backward(a: Backward) -> Tensors:
    grad_q, grad_q_weight = _side(a, a.grad_q_out, a.q, a.q_weight, a.need_q, a.need_q_weight)
    grad_k, grad_k_weight = _side(a, a.grad_k_out, a.k, a.k_weight, a.need_k, a.need_k_weight)
    return grad_q, grad_k, grad_q_weight, grad_k_weight


def _allocate_backward(a: Backward) -> Tensors:
    q, k = a.grad_q_out is not None, a.grad_k_out is not None
    return (
        empty_heads(a.q, a.q.shape[-1]) if q and a.need_q else None,
        empty_heads(a.k, a.k.shape[-1]) if k and a.need_k else None,
        empty(a.q_weight, q and a.need_q_weight),
        empty(a.k_weight, k and a.need_k_weight),
    )


def _check(a: Forward) -> None:
    angles.check(a)
    for name, x, weight in (("q", a.q, a.q_weight), ("k", a.k, a.k_weight)):
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError(f"{name}_weight has shape {list(weight.shape)}, but {name}'s heads are {x.shape[-1]} wide")


def _fallback(a: Forward) -> Sequence[Tensor]:
    sides = ((a.q, a.q_weight), (a.k, a.k_weight))
    return [rotate(torch_rms(x, weight, a.eps, a.weight_offset), a).to(x.dtype) for x, weight in sides]


_CLASSES = {
    "whole": "q and k of one half dtype; heads of 64, 128 or 256 channels, which all turn, as two halves",
    "other": "any other heads of up to 1,024 channels",
}


def _classify(a: Forward | Backward) -> str:
    if (found := angles.classify(a.q, a.k, a, a.q_weight, a.k_weight)) not in angles.CLASSES:
        return found
    whole = a.rotary_dim == a.q.shape[3] and a.rotary_dim in (64, 128, 256) and not a.interleaved
    return "whole" if whole and a.q.dtype == a.k.dtype and a.q.dtype in HALF else "other"


def _example(
    draw: Draw, weight: torch.dtype | str | None = "same", eps: float = 1e-6, weight_offset: float = 0.0, **params: Any
) -> Forward:
    q, k, cos, sin, rotary_dim, interleaved = angles.draw_operands(draw, **params)
    q_weight, k_weight = (parameter(draw, q.shape[-1], weight, q.dtype) for _ in "qk")
    return Forward(q, k, q_weight, k_weight, cos, sin, eps, weight_offset, rotary_dim, interleaved)


_run = register(
    Op(
        name="qk_norm_rope",
        functions={"qk_norm_rope": qk_norm_rope},
        forward=Spec(
            "forward",
            Forward,
            ("q_out", "k_out"),
            lambda a: [empty_heads(x, x.shape[-1]) for x in (a.q, a.k)],
            _forward,
            work=lambda a: (0, 2 * total_bytes(a.q, a.k)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_q", "grad_k", "grad_q_weight", "grad_k_weight"),
            _allocate_backward,
            _backward,
            work=lambda a: (0, 3 * total_bytes(a.grad_q_out, a.grad_k_out)),
        ),
        results=2,
        check=_check,
        fallback=_fallback,
        expression=_forward,
        classes=_CLASSES,
        classify=_classify,
        example=_example,
        load_cases=cases_in("qk_norm_rope"),
        layouts=angles.LAYOUTS,
    )
)
