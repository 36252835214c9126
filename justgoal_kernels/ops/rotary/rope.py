"""The rotation of queries and keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import empty_heads, total_bytes
from . import angles
from .angles import rotate


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int | None = None, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Turns the first `rotary_dim` channels of q and k, which are [B, H, S, D].

    cos and sin are [B or 1, S, rotary_dim], or half as wide with one value per pair; then `rotary_dim` must be given.
    Channel i pairs with i + rotary_dim / 2, or with its neighbour if `interleaved`.
    """
    q, k = _run((q, k, cos, sin), (angles.turning(cos, rotary_dim), bool(interleaved)))
    return q, k


class Forward(NamedTuple):
    """q and k are [B, H, S, D] with adjacent channels and any other strides. They differ in H, and maybe in dtype.

    cos and sin are [B or 1, S or 1, rotary_dim or half of it], with adjacent channels. Fills q_out and k_out.
    """

    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    rotary_dim: int
    interleaved: bool


class Backward(NamedTuple):
    """As the forward. Fills grad_q and grad_k; one may be None, and then its incoming gradient may be too."""

    grad_q_out: Tensor | None
    grad_k_out: Tensor | None
    cos: Tensor
    sin: Tensor
    rotary_dim: int
    interleaved: bool
    need_q: bool
    need_k: bool


def _forward(a: Forward) -> Sequence[Tensor]:
    return [rotate(tensor, a).to(tensor.dtype) for tensor in (a.q, a.k)]


def _wanted(a: Backward) -> Tensors:
    return a.grad_q_out if a.need_q else None, a.grad_k_out if a.need_k else None


def _backward(a: Backward) -> Tensors:
    return [None if grad is None else rotate(grad, a, transposed=True).to(grad.dtype) for grad in _wanted(a)]


def _allocate(tensors: Tensors) -> Tensors:
    return [None if tensor is None else empty_heads(tensor, tensor.shape[-1]) for tensor in tensors]


def _classify(a: Forward | Backward) -> str:
    given: list[Any] = [tensor for tensor in a[:2] if tensor is not None]
    return angles.classify(given[0], given[-1], a)


def _example(draw: Draw, **params: Any) -> Forward:
    return Forward(*angles.draw_operands(draw, **params))


_run = register(
    Op(
        name="rope",
        functions={"rope": rope},
        forward=Spec(
            "forward",
            Forward,
            ("q_out", "k_out"),
            lambda a: _allocate(a[:2]),
            _forward,
            work=lambda a: (0, 2 * total_bytes(a.q, a.k)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_q", "grad_k"),
            lambda a: _allocate(_wanted(a)),
            _backward,
            work=lambda a: (0, 2 * total_bytes(*_wanted(a))),
        ),
        results=2,
        check=angles.check,
        fallback=_forward,
        expression=_forward,
        classes=angles.CLASSES,
        classify=_classify,
        example=_example,
        load_cases=cases_in("rope"),
        layouts=angles.LAYOUTS,
    )
)
