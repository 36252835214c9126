"""Matrix products of groups whose sizes only the device knows."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ...runtime.specs.offsets import Offsets, assert_offsets
from ..cases import cases_in
from ..common import (
    compute_dtype,
    empty,
    empty_matrices,
    matrices,
    not_half,
    require_floating,
    require_integers,
    require_tensor,
    run_products,
    total_bytes,
    unsupported_dtype,
)
from . import grouped_fallback


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.grouped_mm`, for groups of any size. `offs` has the end of each; what lies past the last gives zeros.

    A 2-D result takes a `bias` of one vector for each group, or one for all. A 3-D result takes any that broadcasts.
    """
    require_tensor("mat_a", mat_a)
    require_tensor("mat_b", mat_b)
    if out_dtype not in (None, mat_a.dtype, torch.float32):
        raise ValueError(f"out_dtype must be mat_a's dtype or float32, not {out_dtype}")
    later = None
    if isinstance(bias, Tensor) and mat_a.ndim == mat_b.ndim:
        later, bias = bias, None
    elif isinstance(bias, Tensor) and bias.ndim == 1 and isinstance(offs, Tensor):
        bias = bias.expand(offs.numel(), -1)
    (result,) = run_products(_run, (mat_a, mat_b, offs, bias), (out_dtype == torch.float32,), 2)
    if later is not None and not _fits(later.shape, result.shape):
        raise ValueError(f"bias has shape {list(later.shape)}, but the result has {list(result.shape)}")
    result = result if later is None else (result + later).to(result.dtype)
    return result if out_dtype is None else result.to(out_dtype)


def _fits(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all(a == 1 or a == b for a, b in zip(shape[::-1], whole[::-1], strict=False))


class Forward(NamedTuple):
    """offs holds the G rising ends of the groups along the ragged axis R, as int32 or int64. There are three forms:

    [R, K] x [G, K, N] -> [R, N], with a bias [G, N]; [G, M, K] x [K, R] -> [M, R], with a bias [G, M]; and
    [M, R] x [R, N] -> [G, M, N]. In each operand either the rows or the columns are contiguous. Fills output, which
    is contiguous, and float32 if `wide`. What lies past the last end may hold anything.
    """

    mat_a: Tensor
    mat_b: Tensor
    offs: Tensor | None
    bias: Tensor | None
    wide: bool


class Backward(NamedTuple):
    """grad_output is contiguous. Fills those that are not None of grad_mat_a, grad_mat_b and grad_bias.

    An operand's gradient is transposed in memory if the operand is.
    """

    grad_output: Tensor
    mat_a: Tensor
    mat_b: Tensor
    offs: Tensor | None
    bias: Tensor | None
    need_mat_a: bool
    need_mat_b: bool
    need_bias: bool


def _product(a: Tensor, b: Tensor, offs: Any) -> Tensor:
    """Not yet rounded."""
    if a.ndim == 3:
        return _product(b.T, a.mT, offs).T
    spans, dtype = [slice(*each) for each in itertools.pairwise([0, *offs.tolist()])], compute_dtype(a)
    if b.ndim == 2:
        return torch.stack([a[:, span].to(dtype) @ b[span].to(dtype) for span in spans])
    rows = torch.cat([a[span].to(dtype) @ matrix.to(dtype) for span, matrix in zip(spans, b, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def _forward(a: Forward) -> Tensors:
    result = _product(a.mat_a, a.mat_b, a.offs)
    if a.bias is not None:
        rows = result if a.mat_a.ndim == 2 else result.T
        rows = rows + _product(rows.new_ones(len(rows), 1), a.bias[:, None], a.offs)
        result = rows if a.mat_a.ndim == 2 else rows.T
    return (result if a.wide else result.to(a.mat_a.dtype),)


def _backward(a: Backward) -> Tensors:
    dtype, for_bias = a.mat_a.dtype, None
    if a.need_bias and a.bias is not None:
        rows = a.grad_output if a.mat_a.ndim == 2 else a.grad_output.T
        for_bias = _product(rows.new_ones(1, len(rows)), rows, a.offs)[:, 0].to(a.bias.dtype)
    grad = a.grad_output.to(dtype)
    return (
        _product(grad, a.mat_b.mT, a.offs).to(dtype) if a.need_mat_a else None,
        _product(a.mat_a.mT, grad, a.offs).to(dtype) if a.need_mat_b else None,
        for_bias,
    )


def _ragged(a: Forward | Backward) -> int:
    return a.mat_a.shape[0] if a.mat_b.ndim == 3 else a.mat_b.shape[a.mat_a.ndim - 2]


def _offsets(a: Forward) -> list[Offsets]:
    return [] if a.offs is None else [Offsets("offs", _ragged(a), "the length of the ragged axis", ends_only=True)]


def _fallback(a: Forward) -> Sequence[Tensor]:
    left, right = (t.to(compute_dtype(t)) if a.wide else t for t in (a.mat_a, a.mat_b))
    if a.offs is None:
        return (left @ right,)
    assert_offsets(a, _offsets(a))
    result = grouped_fallback.product(left, right, a.offs)
    if a.bias is not None:
        rows = grouped_fallback.spread(a.bias, a.offs, _ragged(a))
        result = (result + (rows if left.ndim == 2 else rows.T)).to(result.dtype)
    return (result.contiguous(),)


def _check(a: Forward) -> None:
    require_floating(a, "mat_a", "mat_b", "bias")
    require_integers("offs", a.offs)
    operands = {"mat_a": a.mat_a, "mat_b": a.mat_b}
    for name, operand in operands.items():
        if operand.ndim not in (2, 3):
            raise ValueError(f"{name} must have 2 or 3 axes, but its shape is {list(operand.shape)}")
    if a.mat_a.shape[-1] != a.mat_b.shape[-2]:
        raise ValueError(f"mat_a of shape {list(a.mat_a.shape)} cannot multiply mat_b of shape {list(a.mat_b.shape)}")
    if (a.offs is None) != (a.mat_a.ndim == a.mat_b.ndim == 3):
        raise ValueError("offs must be given if, and only if, an operand has two axes")
    if a.offs is not None and a.offs.ndim != 1:
        raise ValueError(f"offs must hold one end for each group, but its shape is {list(a.offs.shape)}")
    groups = (a.mat_a if a.offs is None else a.offs).shape[0]
    for name, operand in operands.items():
        if operand.ndim == 3 and operand.shape[0] != groups:
            source = "mat_a" if a.offs is None else "offs"
            raise ValueError(f"{name} has {operand.shape[0]} groups, but {source} has {groups}")
    width = a.mat_b.shape[-1] if a.mat_a.ndim == 2 else a.mat_a.shape[1]
    if a.bias is not None and a.bias.shape != (groups, width):
        raise ValueError(f"bias must be [{width}] or [{groups}, {width}], but it is {list(a.bias.shape)}")


def _classify(a: Forward | Backward) -> str:
    if a.offs is None:
        return "a product with no ragged axis is torch's bmm"
    return not_half(a.mat_a) or unsupported_dtype(a.bias) or ("sums" if a.mat_a.ndim == a.mat_b.ndim else "rows")


def _allocate_forward(a: Forward) -> Tensors:
    groups = a.offs.shape if a.offs is not None and a.mat_a.ndim == a.mat_b.ndim else ()
    dtype = compute_dtype(a.mat_a) if a.wide else a.mat_a.dtype
    return (a.mat_a.new_empty((*groups, a.mat_a.shape[-2], a.mat_b.shape[-1]), dtype=dtype),)


def _allocate_backward(a: Backward) -> Tensors:
    return empty_matrices(a.mat_a, a.need_mat_a), empty_matrices(a.mat_b, a.need_mat_b), empty(a.bias, a.need_bias)


def _work(a: Forward | Backward) -> tuple[int, int]:
    products = 1 if isinstance(a, Forward) else a.need_mat_a + a.need_mat_b
    flops = 2 * a.mat_a.shape[-2] * a.mat_a.shape[-1] * a.mat_b.shape[-1]
    return products * flops, products * total_bytes(a.mat_a, a.mat_b)


def _ends(draw: Draw, count: int, groups: int, sizes: str) -> list[int]:
    if sizes == "even":
        jitter = count // groups // 16
        return [count * index // groups + draw.random.randint(-jitter, jitter) for index in range(1, groups)] + [count]
    if sizes == "one":
        return [count * (index >= groups // 2) for index in range(groups)]
    if sizes == "tiles":  # groups that end just before, on and after the edge of a tile
        steps = [draw.random.choice([0, 1, 63, 64, 65, 127, 128, 129, 256]) for _ in range(groups)]
        return [min(end, count) for end in itertools.accumulate(steps)]
    ends = sorted(draw.random.randint(0, count * 9 // 10) for _ in range(groups))
    return [ends[index - index % 3 // 2] for index in range(groups)]  # every third is empty, and there is a tail


def _example(
    draw: Draw,
    rows: int,
    groups: int,
    depth: int,
    width: int,
    form: str = "rows",
    sizes: str = "uneven",
    dtype: torch.dtype = torch.bfloat16,
    transposed: bool = True,
    bias: torch.dtype | None = None,
    wide: bool = False,
    offsets: torch.dtype = torch.int32,
) -> Forward:
    """`rows` is the ragged size. `transposed` lays the weights out as nn.Linear does."""
    offs, ragged = draw.integers(_ends(draw, rows, groups, sizes), offsets), draw.data((rows, depth), dtype)
    if form == "sums":
        return Forward(ragged.T, draw.normal((rows, width), dtype, std=rows**-0.5), offs, None, wide)
    weights = draw.normal((groups, width, depth) if transposed else (groups, depth, width), dtype, std=depth**-0.5)
    weights = weights.mT if transposed else weights
    vectors = None if bias is None else draw.normal((groups, width), bias, 0.5)
    return Forward(*((ragged, weights) if form == "rows" else (weights.mT, ragged.T)), offs, vectors, wide)


_run = register(
    Op(
        name="grouped_mm",
        functions={"grouped_mm": grouped_mm},
        forward=Spec("forward", Forward, ("output",), _allocate_forward, _forward, _work, offsets=_offsets),
        backward=Spec(
            "backward", Backward, ("grad_mat_a", "grad_mat_b", "grad_bias"), _allocate_backward, _backward, _work
        ),
        results=1,
        check=_check,
        fallback=_fallback,
        classes={"rows": "the result's rows or columns are ragged", "sums": "the axis that is summed over is ragged"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("grouped_mm"),
        layouts={prefix + name: matrices for name in ("mat_a", "mat_b") for prefix in ("", "grad_")},
        torch_first=frozenset({"rows", "sums"}),
    )
)
