"""RMS normalisation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import compute_dtype, empty, rows, total_bytes
from . import shapes


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`F.rms_norm`, scaled by `weight_offset + weight`. An offset of 1.0 gives Gemma's form.

    `normalized_shape` defaults to the last axis. With no weight the scale is one. The result has the input's dtype.
    """
    scalars = shapes.rms_options("input", input, eps, weight_offset)
    if shapes.is_last_axis(input, normalized_shape):
        return _run((input, weight), scalars)[0]
    output = _run(shapes.flattened(input, normalized_shape, weight=weight), scalars)[0]
    return output if output.ndim == input.ndim else output.reshape(input.shape)


class Forward(NamedTuple):
    """input is [rows, width] with any row stride; weight is [width], possibly of another dtype.

    Fills output [rows, width], contiguous, and rstd [rows] in float32.
    """

    input: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float


class Backward(NamedTuple):
    """grad_output and input are [rows, width], each with its own row stride; rstd is the forward's.

    Fills grad_input [rows, width], contiguous, and grad_weight [width] in the weight's dtype. Either may be None.
    """

    grad_output: Tensor
    input: Tensor
    weight: Tensor | None
    rstd: Tensor
    eps: float
    weight_offset: float
    need_input: bool
    need_weight: bool


def _normalise(
    input: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor, Tensor | float]:
    x = input.to(compute_dtype(input))
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd, 1.0 if weight is None else weight.to(x.dtype) + offset


def rms(input: Tensor, weight: Tensor | None, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The result before it is rounded, and rstd."""
    normed, rstd, scale = _normalise(input, weight, eps, offset)
    return normed * scale, rstd.flatten()


def rms_gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The input's gradient before it is rounded, and the weight's."""
    normed, rstd, scale = _normalise(input, weight, eps, offset)
    grad = grad.to(normed.dtype)
    scaled = grad * scale
    grad_input = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    if weight is None or not need_weight:
        return grad_input, None
    return grad_input, (grad * normed).sum_to_size(weight.shape).to(weight.dtype)


def _forward(a: Forward) -> tuple[Tensor, Tensor]:
    output, rstd = rms(a.input, a.weight, a.eps, a.weight_offset)
    return output.to(a.input.dtype), rstd


def _backward(a: Backward) -> Tensors:
    grad_input, grad_weight = rms_gradients(a.grad_output, a.input, a.weight, a.eps, a.weight_offset, a.need_weight)
    return grad_input.to(a.input.dtype) if a.need_input else None, grad_weight


def per_row(tensor: Tensor) -> Tensor:
    """An empty statistic of each row."""
    return tensor.new_empty(tensor.numel() // tensor.shape[-1], dtype=compute_dtype(tensor))


def torch_rms(input: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """Through torch's own kernel. The result may be wider than the input."""
    if weight is not None and (offset != 0 or weight.dtype != input.dtype):
        input = input.to(compute_dtype(input))
        weight = weight.to(input.dtype) + offset
    return F.rms_norm(input, (input.size(-1),), weight, eps)


def _example(
    draw: Draw,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    weight: torch.dtype | str | None = "same",
    batch: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Forward:
    shape = (rows, width) if batch is None else (batch, rows, width)
    return Forward(draw.data(shape, dtype), shapes.parameter(draw, width, weight, dtype), eps, weight_offset)


_run = register(
    Op(
        name="rms_norm",
        functions={"rms_norm": rms_norm},
        forward=Spec(
            "forward",
            Forward,
            ("output", "rstd"),
            lambda a: (empty(a.input), per_row(a.input)),
            _forward,
            work=lambda a: (0, total_bytes(a.input, a.input, a.weight)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_weight"),
            lambda a: (empty(a.input, a.need_input), empty(a.weight, a.need_weight)),
            _backward,
            work=lambda a: (0, total_bytes(a.grad_output, a.input, a.input, a.weight, a.weight)),
        ),
        results=1,
        check=lambda a: shapes.check(a, "weight"),
        fallback=lambda a: (torch_rms(*a).to(a.input.dtype),),
        expression=lambda a: _forward(a)[:1],
        classes=shapes.CLASSES,
        classify=lambda a: shapes.classify(a.input, a.weight),
        example=_example,
        load_cases=cases_in("rms_norm"),
        layouts=dict.fromkeys(("input", "output", "grad_output", "grad_input"), rows),
    )
)
