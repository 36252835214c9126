"""A residual addition and the RMS normalisation that follows it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import broadcasts, empty, require_floating, rows, total_bytes, unsupported_dtype
from . import shapes
from .rms import per_row, rms, rms_gradients, torch_rms


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(input + residual)` in the input's dtype, and that sum in the wider of the two dtypes."""
    output, total = _run((input, residual, weight), shapes.rms_options("input", input, eps, weight_offset))
    return output, total


class Forward(NamedTuple):
    """input and residual are [rows, width], each with its own row stride and dtype; weight is [width].

    Fills total and output [rows, width], contiguous, and rstd [rows] in float32. The norm is that of the rounded total.
    """

    input: Tensor
    residual: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float


class Backward(NamedTuple):
    """grad_output, grad_total and total are [rows, width], each with its own row stride. One gradient may be None.

    Fills grad_residual [rows, width], contiguous, and grad_weight [width]. Where the input is narrower than the total,
    grad_input takes the same values as grad_residual. Any of the three may be None.
    """

    grad_output: Tensor | None
    grad_total: Tensor | None
    total: Tensor
    weight: Tensor | None
    rstd: Tensor
    eps: float
    weight_offset: float
    need_input: bool
    need_residual: bool
    need_weight: bool


def _forward(a: Forward) -> tuple[Tensor, Tensor, Tensor]:
    total = a.input + a.residual
    output, rstd = rms(total, a.weight, a.eps, a.weight_offset)
    return output.to(a.input.dtype), total, rstd


def _gradient_dtypes(a: Backward) -> tuple[torch.dtype | None, torch.dtype | None]:
    """Of grad_input and grad_residual. None leaves one out."""
    if a.grad_output is not None and a.grad_output.dtype != a.total.dtype:
        return a.grad_output.dtype if a.need_input else None, a.total.dtype if a.need_residual else None
    return None, a.total.dtype if a.need_input or a.need_residual else None


def _backward(a: Backward) -> Tensors:
    incoming = torch.zeros_like(a.total) if a.grad_output is None else a.grad_output
    grad, grad_weight = rms_gradients(incoming, a.total, a.weight, a.eps, a.weight_offset, a.need_weight)
    grad = grad if a.grad_total is None else grad + a.grad_total
    return *(None if dtype is None else grad.to(dtype) for dtype in _gradient_dtypes(a)), grad_weight


def _allocate_forward(a: Forward) -> Tensors:
    total = a.input.new_empty(a.input.shape, dtype=torch.promote_types(a.input.dtype, a.residual.dtype))
    return empty(a.input), total, per_row(total)


def _allocate_backward(a: Backward) -> Tensors:
    grads = (None if dtype is None else a.total.new_empty(a.total.shape, dtype=dtype) for dtype in _gradient_dtypes(a))
    return *grads, empty(a.weight, a.need_weight)


def _check(a: Forward) -> None:
    shapes.check(a, "weight")
    require_floating(a, "residual", or_complex=True)
    if not broadcasts(a.input.shape, a.residual.shape) or a.residual.shape[-1:] not in ((), (1,), a.input.shape[-1:]):
        raise ValueError(f"residual has shape {list(a.residual.shape)}, but input has {list(a.input.shape)}")


def _fallback(a: Forward) -> Sequence[Tensor]:
    total = a.input + a.residual
    return torch_rms(total, a.weight, a.eps, a.weight_offset).to(a.input.dtype), total


def _classify(a: Forward | Backward) -> str:
    if isinstance(a, Backward):
        mixed = a.grad_output is not None and a.grad_output.dtype != a.total.dtype
        found = shapes.classify(a.total, a.weight)
    elif a.input.shape != a.residual.shape:
        return "kernels do not broadcast the residual"
    else:
        total = a.input.new_empty(a.input.shape[-1:], dtype=torch.promote_types(a.input.dtype, a.residual.dtype))
        mixed = total.dtype != a.input.dtype
        found = unsupported_dtype(a.input, a.residual) or shapes.classify(total, a.weight)
    return "mixed" if mixed and found in shapes.CLASSES else found


def _example(
    draw: Draw,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    residual: torch.dtype | None = None,
    weight: torch.dtype | str | None = "same",
    batch: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Forward:
    shape = (rows, width) if batch is None else (batch, rows, width)
    scale = shapes.parameter(draw, width, weight, dtype)
    return Forward(draw.data(shape, dtype), draw.data(shape, residual or dtype), scale, eps, weight_offset)


_MATRICES = ("input", "residual", "output", "total")
_run = register(
    Op(
        name="add_rms_norm",
        functions={"add_rms_norm": add_rms_norm},
        forward=Spec(
            "forward",
            Forward,
            ("output", "total", "rstd"),
            _allocate_forward,
            _forward,
            work=lambda a: (0, 2 * total_bytes(a.input, a.residual)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_residual", "grad_weight"),
            _allocate_backward,
            _backward,
            work=lambda a: (0, total_bytes(a.grad_output, a.grad_total, a.total, *_allocate_backward(a))),
        ),
        results=2,
        check=_check,
        fallback=_fallback,
        expression=lambda a: _forward(a)[:2],
        classes=shapes.CLASSES | {"mixed": "rows of up to 16,384 elements, with a total that is wider than the input"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("add_rms_norm"),
        layouts={prefix + name: rows for name in _MATRICES for prefix in ("", "grad_")},
        gradient_aliases={"input": "residual"},
        summands=("input", "residual"),
    )
)
