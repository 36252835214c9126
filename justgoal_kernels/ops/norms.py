"""Normalisation over the last axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.cases import Case, Draw
from ..runtime.definition import Op, Spec, Tensors
from ..runtime.dispatch import register
from .common import KERNEL_DTYPES, compute_dtype, integer, number, rows, total_bytes

_EPS32, _EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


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
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    if type(eps) is not float or type(weight_offset) is not float:
        default = _EPS64 if input.dtype in (torch.float64, torch.complex128) else _EPS32
        eps, weight_offset = default if eps is None else number("eps", eps), number("weight_offset", weight_offset)
    if normalized_shape is None or (isinstance(normalized_shape, tuple) and normalized_shape == input.shape[-1:] != ()):
        return _run((input, weight), (eps, weight_offset))[0]
    tensors = _flattened(input, normalized_shape, weight)
    output = _run(tensors, (eps, weight_offset))[0]
    return output if output.ndim == input.ndim else output.reshape(input.shape)


def _flattened(input: Tensor, normalized_shape: Any, weight: Any) -> tuple[Tensor, Any]:
    """The input and the weight, with the normalized axes as one."""
    if isinstance(normalized_shape, Tensor):
        raise TypeError("normalized_shape must hold sizes, not a tensor; pass a weight as weight=")
    listed = isinstance(normalized_shape, (tuple, list))
    shape = tuple(normalized_shape) if listed else (integer("normalized_shape", normalized_shape),)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ValueError(f"normalized_shape {list(shape)} is not the end of input's shape {list(input.shape)}")
    if isinstance(weight, Tensor):
        if tuple(weight.shape) != shape:
            raise ValueError(f"weight has shape {list(weight.shape)}, but normalized_shape is {list(shape)}")
        weight = weight.flatten()
    return input.flatten(-len(shape)), weight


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


def _normalise(a: Forward | Backward) -> tuple[Tensor, Tensor, Tensor | float]:
    x = a.input.to(compute_dtype(a.input))
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + a.eps)
    return x * rstd, rstd, 1.0 if a.weight is None else a.weight.to(x.dtype) + a.weight_offset


def _forward(a: Forward) -> Tensors:
    normed, rstd, scale = _normalise(a)
    return (normed * scale).to(a.input.dtype), rstd.flatten()


def _backward(a: Backward) -> Tensors:
    normed, rstd, scale = _normalise(a)
    grad = a.grad_output.to(normed.dtype)
    grad_input = grad_weight = None
    if a.need_input:
        scaled = grad * scale
        grad_input = ((scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd).to(a.input.dtype)
    if a.need_weight and a.weight is not None:
        grad_weight = (grad * normed).sum_to_size(a.weight.shape).to(a.weight.dtype)
    return grad_input, grad_weight


def _allocate_forward(a: Forward) -> Tensors:
    count = a.input.numel() // a.input.shape[-1]
    return a.input.new_empty(a.input.shape), a.input.new_empty(count, dtype=compute_dtype(a.input))


def _allocate_backward(a: Backward) -> Tensors:
    grad_weight = a.weight.new_empty(a.weight.shape) if a.need_weight and a.weight is not None else None
    return a.input.new_empty(a.input.shape) if a.need_input else None, grad_weight


def _check(a: Forward) -> None:
    if a.input.ndim == 0:
        raise ValueError("input must have at least one axis")
    if not (a.input.is_floating_point() or a.input.is_complex()):
        raise TypeError(f"input must be a floating-point tensor, not {a.input.dtype}")
    if a.weight is not None and a.weight.shape != a.input.shape[-1:]:
        raise ValueError(f"weight has shape {list(a.weight.shape)}, but the normalized width is {a.input.shape[-1]}")


def _fallback(a: Forward) -> Sequence[Tensor]:
    x, weight = a.input, a.weight
    if weight is not None and (a.weight_offset != 0 or weight.dtype != x.dtype):
        x = x.to(compute_dtype(x))
        weight = weight.to(x.dtype) + a.weight_offset
    return (F.rms_norm(x, (x.size(-1),), weight, a.eps).to(a.input.dtype),)


def _expression(a: Forward) -> Sequence[Tensor]:
    normed, _, scale = _normalise(a)
    return ((normed * scale).to(a.input.dtype),)


_CLASSES = {
    "narrow": "rows of up to 1 KiB that are a multiple of 16 bytes",
    "medium": "rows of up to 4 KiB that are a multiple of 16 bytes",
    "wide": "rows of up to 32 KiB that are a multiple of 16 bytes",
    "other": "any other rows of up to 16,384 elements",
}


def _classify(a: Forward | Backward) -> str:
    for tensor in (a.input, a.weight):
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return f"no kernel takes {tensor.dtype}"
    width = a.input.shape[-1]
    if width > 16384:
        return f"rows of {width} elements are wider than 16,384"
    size = width * a.input.itemsize
    if size % 16 or size > 32768:
        return "other"
    return "narrow" if size <= 1024 else "medium" if size <= 4096 else "wide"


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
    scale = None if weight is None else draw.normal((width,), weight if isinstance(weight, torch.dtype) else dtype, 0.5)
    return Forward(draw.data(shape, dtype), scale, eps, weight_offset)


def _cases() -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    timed = [(16384, 4096), (8192, 7168), (32768, 1024), (524288, 128), (16384, 2050)]
    cases = [Case(f"{count}x{width}", "timed", {"rows": count, "width": width}) for count, width in timed]
    widths = {
        "narrow": range(8, 257, 8),
        "medium": range(520, 1025, 8),
        "wide": range(2056, 8193, 8),
        "odd": range(9, 5000, 2),
    }
    for name, width in widths.items():
        some: dict[str, Any] = {"rows": range(300, 3000), "width": width}
        cases += [
            Case(f"{name}", "parity", some | {"eps": 1e-3}),
            Case(f"{name} float16 offset", "parity", some | {"dtype": f16, "weight_offset": 1.0}, layout="sliced"),
            Case(f"{name} float32", "parity", some | {"dtype": f32}, layout="ragged"),
            Case(f"{name} float32 weight", "parity", some | {"weight": f32, "rows": range(9000, 20000)}),
            Case(f"{name} half weight", "parity", some | {"dtype": f32, "weight": f16}, layout="expanded"),
            Case(f"{name} no weight", "parity", some | {"weight": None, "rows": 3}, layout="misaligned"),
            Case(f"{name} frozen weight", "parity", some | {"batch": 2}, layout="swapped", frozen=("weight",)),
            Case(f"{name} frozen input", "parity", some | {"rows": range(1, 40)}, "transposed", frozen=("input",)),
        ]
    cases += [
        Case(f"width {width}", "parity", {"rows": range(200, 900), "width": width})
        for width in (8, 64, 512, 2048, 4096, 16383, 16384)
    ]
    cases += [
        Case("float32 769", "parity", {"rows": 3, "width": 769, "dtype": f32}),
        Case("float32 8192", "parity", {"rows": range(200, 900), "width": 8192, "dtype": f32}),
        Case("float32 16384", "parity", {"rows": range(200, 900), "width": 16384, "dtype": f32}),
        Case("past 2^31, wide", "parity", {"rows": 2**19 + 1, "width": 4096}, pieces=16),
        Case("past 2^31, narrow", "parity", {"rows": 2**24 + 1, "width": 128}, pieces=16),
    ]
    return cases + [
        Case(f"{width} {dtype} {weight}", "common", {"rows": 4096, "width": width, "dtype": dtype, "weight": weight})
        for width in (64, 128, 256, 768, 1024, 1152, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 5120, 7168, 8192)
        for dtype, weight in ((torch.bfloat16, "same"), (torch.bfloat16, f32), (f32, "same"))
    ]


_run = register(
    Op(
        name="rms_norm",
        functions={"rms_norm": rms_norm},
        forward=Spec(
            "forward",
            Forward,
            ("output", "rstd"),
            _allocate_forward,
            _forward,
            work=lambda a: (0, total_bytes(a.input, a.input, a.weight)),
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_weight"),
            _allocate_backward,
            _backward,
            work=lambda a: (0, total_bytes(a.grad_output, a.input, a.input, a.weight, a.weight)),
        ),
        results=1,
        check=_check,
        fallback=_fallback,
        expression=_expression,
        classes=_CLASSES,
        classify=_classify,
        example=_example,
        cases=_cases(),
        layouts=dict.fromkeys(("input", "output", "grad_output", "grad_input"), rows),
    )
)
