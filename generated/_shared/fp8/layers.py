"""Steps that the backward of every kind of FP8 layer has."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm import Schedule, weight_gradients
from generated._shared.fp8.operands import UNWANTED, Blocked, Groups, Spare
from generated._shared.fp8.weights import Together
from justgoal_kernels.launch import cdiv, run_triton


@triton.jit(do_not_specialize=["count"])
def _column_sums(source, stride: tl.int64, ends, out, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    group = tl.program_id(0) // tl.cdiv(width, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    begin, end = 0, count
    if ends is not None:
        begin = tl.maximum(tl.load(ends + group - 1, group > 0, 0).to(tl.int32), 0)
        end = tl.minimum(tl.load(ends + group).to(tl.int32), count)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(begin, end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(source + rows * stride + columns[None, :], (rows < end) & (columns < width)[None, :], 0.0)
    tl.store(out + group.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)


def bias_gradient(grad: Tensor, out: Tensor | None, groups: Groups) -> None:
    if out is not None:
        arguments = (grad, grad.stride(0), groups.ends, out, *grad.shape)
        run_triton(_column_sums, groups.number * cdiv(grad.shape[1], 32), *arguments, ROWS=512, COLUMNS=32, num_warps=8)


def input_columns(saved: Blocked, held: Tensor | None, together: Together) -> Blocked:
    """A layer's input by columns: as the forward saved it, or else from the one that it held."""
    if saved.data is not None or held is None:
        return saved
    groups = Groups(len(held))
    columns = Spare().blocked(groups.blocks, held.shape[1])
    quantise(held, UNWANTED, columns, groups, together)
    return columns


def shared_input_gradients(
    grads: tuple[Blocked, Sequence[Blocked]],
    x: Blocked,
    outs: Sequence[Tensor | None],
    groups: Groups,
    schedule: Schedule,
    dtype: torch.dtype,
) -> None:
    """Those of the weights of layers that read one input. `grads` is what `Spare.by_columns` gave."""
    whole, parts = grads
    wanted = [(part, out) for part, out in zip(parts, outs, strict=True) if out is not None]
    if len({out.dtype for _, out in wanted}) == 1:
        weight_gradients(whole, x, [out for _, out in wanted], groups, schedule, dtype)
    else:
        for part, out in wanted:
            weight_gradients(part, x, [out], groups, schedule, dtype)
