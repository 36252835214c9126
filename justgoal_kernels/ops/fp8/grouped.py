"""Groups of rows, each times a weight of its own, in FP8. A group's gradient is quantised apart from the others."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import OPS, Op, Spec, Tensors
from ...runtime.specs.offsets import Offsets
from ..cases import cases_in
from ..common import compute_dtype, empty_matrices, require_tensor, rows, total_bytes
from ..experts import grouped_mm as wide_grouped
from .emulation import bias_in, emulation_of, run_fp8
from .linear import keeps_input, project
from .recipe import BLOCK, E4M3, by_columns, by_rows, empty_saved, restored, saved_form
from .weights import ALIGNED, Fp8Weight, Weight, class_of, in_form, layouts_of, wants_fp8


def grouped_mm(
    mat_a: Tensor | Fp8Weight,
    mat_b: Tensor | Fp8Weight,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """`F.grouped_mm`, for groups of any size. `offs` has the end of each; what lies past the last gives zeros.

    A 2-D result takes a `bias` of one vector for each group, or one for all. A 3-D result takes any that broadcasts.
    With `precision="fp8"`, or an `Fp8Weight`, the products are in FP8. The weight is then the operand with three axes,
    or `mat_b` if both have three.
    """
    if not wants_fp8(precision, mat_a, mat_b):
        return wide_grouped.grouped_mm(mat_a, mat_b, offs=offs, bias=bias, out_dtype=out_dtype)  # type: ignore[arg-type]
    left, right = _matrix("mat_a", mat_a), _matrix("mat_b", mat_b)
    if isinstance(bias, Tensor) and bias.ndim == 1 and isinstance(offs, Tensor):
        bias = bias.expand(offs.numel(), -1)
    for name, tensor in (("offs", offs), ("bias", bias)):
        if tensor is not None:
            require_tensor(name, tensor)
    OPS["grouped_mm"].check(wide_grouped.Forward(left, right, offs, None if left.ndim == right.ndim else bias, False))
    if left.ndim == right.ndim == 2:
        raise ValueError("a product in FP8 needs a weight with three axes, but mat_a and mat_b both have two")
    if out_dtype not in (None, (left if right.ndim == 3 else right).dtype, torch.float32):
        raise ValueError(f"out_dtype must be the dtype of the rows or float32, not {out_dtype}")
    if not isinstance(mat_a if right.ndim == 3 else mat_b, Tensor):
        raise TypeError("only the weight may be an Fp8Weight: the operand with three axes, or mat_b if both have three")
    if right.ndim == 2:
        result = _by_groups(right.T, mat_a, offs, bias).T.contiguous()
    elif left.ndim == 2:
        result = _by_groups(left, swapped(mat_b), offs, bias)
    else:
        ends = torch.arange(1, len(left) + 1, device=left.device) * left.shape[1]
        result = _by_groups(left.flatten(0, 1), swapped(mat_b), ends, None).unflatten(0, left.shape[:2])
        result = result if bias is None else (result + bias.expand_as(result)).to(result.dtype)
    return result if out_dtype is None else result.to(out_dtype)


def _matrix(name: str, operand: Any) -> Tensor:
    if isinstance(operand, (Fp8Weight, Weight)):
        weight = Weight.of(name, operand, torch.float32)
        weight.check(name)
        operand = operand.matrix if isinstance(operand, Weight) else weight.matrix
    require_tensor(name, operand)
    return operand


def swapped(weight: Any) -> Any:
    """As `nn.Linear` lays it out."""
    if not isinstance(weight, Weight):
        return weight.mT
    wide, scale = (None if each is None else each.mT for each in (weight.weight, weight.scale))
    if weight.transposed is None:
        return Weight(wide, None if weight.data is None else weight.data.mT, scale)
    return Weight(wide, weight.transposed, scale, weight.data)


def _by_groups(input: Tensor, weight: Any, offs: Tensor | None, bias: Tensor | None) -> Tensor:
    def others(x: Tensor) -> list[Any]:
        return [*Weight.of("the weight", weight, x.dtype), offs, bias_in(bias, x.dtype)]

    return run_fp8(_run, "the operand with two axes", input, others, keeps_input([weight]))[0]


class Forward(NamedTuple):
    """input is [R, K], with its own row stride. The `Weight` is [G, N, K], bias [G, N], and offs has the G rising ends.

    Fills output [R, N], with zeros past the last end. If `keep_input`, it fills columns and column_scale: the
    `saved_form` of the transpose of R // 128 + G blocks of rows, in which group g starts at block begin // 128 + g.
    """

    input: Tensor
    weight: Tensor | None
    data: Tensor | None
    scale: Tensor | None
    transposed: Tensor | None
    offs: Tensor
    bias: Tensor | None
    keep_input: bool


class Backward(NamedTuple):
    """As in the forward. Fills the gradients that are not None; the weight's is transposed in memory if it is."""

    grad_output: Tensor
    weight: Tensor | None
    data: Tensor | None
    scale: Tensor | None
    transposed: Tensor | None
    offs: Tensor
    columns: Tensor | None
    column_scale: Tensor | None
    need_input: bool
    need_weight: bool
    need_bias: bool


def _spans(offs: Tensor) -> list[tuple[slice, slice]]:
    """Each group's rows, and where they lie among the saved ones."""
    bounds = list(itertools.pairwise([0, *offs.tolist()]))
    firsts = [(begin // BLOCK + group) * BLOCK for group, (begin, _) in enumerate(bounds)]
    return [(slice(a, b), slice(first, first + b - a)) for (a, b), first in zip(bounds, firsts, strict=True)]


def _saved_rows(a: Forward) -> int:
    return (a.input.shape[0] // BLOCK + a.offs.shape[0]) * BLOCK


def _forward(a: Forward) -> Tensors:
    x, weights = a.input, Weight.among(a, "")
    output, padded = x.new_zeros(len(x), weights.matrix.shape[1]), x.new_zeros(_saved_rows(a), x.shape[1])
    for group, (span, saved) in enumerate(_spans(a.offs)):
        values, bias = weights.group(group).values(compute_dtype(x)), None if a.bias is None else a.bias[group]
        output[span], padded[saved] = project(by_rows(x[span]), values, bias, x.dtype), x[span]
    return output, *(saved_form(padded.T) if a.keep_input else (None, None))


def _backward(a: Backward) -> Tensors:
    grad, wide, weights = a.grad_output, compute_dtype(a.grad_output), Weight.among(a, "")
    for_input, for_weight, for_bias = (None if each is None else each.zero_() for each in _allocate_backward(a))
    x = grad if a.columns is None or a.column_scale is None else restored(a.columns, a.column_scale, wide).T
    for group, (span, saved) in enumerate(_spans(a.offs)):
        if for_input is not None:
            for_input[span] = by_rows(grad[span]) @ weights.group(group).values(wide)
        if for_weight is not None:
            for_weight[group] = weights.gradient(by_columns(grad[span]).T @ x[saved], grad.dtype)
        if for_bias is not None:
            for_bias[group] = grad[span].to(wide).sum(0)
    return for_input, for_weight, for_bias


def _check(a: Forward) -> None:
    (weight := Weight.among(a, "")).check("the weight")
    OPS["grouped_mm"].check(wide_grouped.Forward(a.input, weight.matrix.mT, a.offs, a.bias, False))


def _allocate_forward(a: Forward) -> Tensors:
    output = a.input.new_empty((a.input.shape[0], Weight.among(a, "").matrix.shape[1]))
    return output, *empty_saved(a.input, a.input.shape[1], _saved_rows(a), a.keep_input)


def _allocate_backward(a: Backward) -> Tensors:
    grad, matrix = a.grad_output, Weight.among(a, "").matrix
    for_input = grad.new_empty((grad.shape[0], matrix.shape[2])) if a.need_input else None
    return for_input, empty_matrices(matrix, a.need_weight), grad.new_empty(matrix.shape[:2]) if a.need_bias else None


def _work(a: Forward | Backward) -> tuple[int, int]:
    products = 1 if isinstance(a, Forward) else a.need_input + a.need_weight
    return products * 2 * len(a[0]) * Weight.among(a, "").matrix.shape[1:].numel(), total_bytes(a[0])


def _example(draw: Draw, weights: str = "wide", **params: Any) -> Forward:
    """The parameters are those of the wide op's example."""
    x, matrices, offs, bias, _ = OPS["grouped_mm"].example(draw, **params)
    weight = in_form(matrices.mT, weights)
    return Forward(x, *weight, offs, bias, weight.weight is not None and "weight" not in draw.frozen)


_run = register(
    Op(
        name="fp8_grouped_mm",
        functions={"fp8_grouped_mm": grouped_mm},
        forward=Spec(
            "forward",
            Forward,
            ("output", "columns", "column_scale"),
            _allocate_forward,
            _forward,
            _work,
            operands=lambda a: E4M3,
            offsets=lambda a: [Offsets("offs", a.input.shape[0], "the length of the ragged axis", ends_only=True)],
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_weight", "grad_bias"),
            _allocate_backward,
            _backward,
            _work,
            operands=lambda a: E4M3,
        ),
        results=1,
        check=_check,
        fallback=emulation_of("fp8_grouped_mm"),
        classes=ALIGNED,
        classify=lambda a: class_of(a[0], Weight.among(a, "")),
        example=_example,
        load_cases=cases_in("fp8_grouped_mm"),
        layouts=dict.fromkeys(("input", "grad_output"), rows) | layouts_of(""),
    )
)
