"""Grouped products in torch, for any dtype, size and layout, with shapes that do not depend on the groups' sizes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.routing import transforming
from ..common import compute_dtype, is_transposed

_MOST_GROUPS = 1023  # that torch's CUDA kernel takes


def product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm(a, b, offs=ends)`, with zeros past the last end, there and in the gradients."""
    if a.ndim == 3:
        return product(b.T, a.mT, ends).T
    return _in_blocks(a, b, ends) if transforming() else _Product.apply(a, b, ends)


def spread(vectors: Tensor, ends: Tensor, count: int) -> Tensor:
    """Each group's vector on each of its rows. Indexing would add up their gradients in half precision."""
    return product(vectors.new_ones(count, 1), vectors[:, None], ends)


class _Product(torch.autograd.Function):
    """Torch's own backward leaves the unused rows unwritten, and refuses a gradient that is expanded or misaligned."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, ends)
        return (_natively if _is_native(a, b, ends) else _in_blocks)(a, b, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b, ends = ctx.saved_tensors
        for_a = product(grad, b.mT, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return for_a, None, None
        return for_a, product(grad.mT, a, ends).mT if is_transposed(b) else product(a.T, grad, ends), None


def _is_native(a: Tensor, b: Tensor, ends: Tensor) -> bool:
    fixed = b.shape[1:] if b.ndim == 3 else (a.shape[0], b.shape[1])
    if a.dtype != torch.bfloat16 or any(size % 8 for size in fixed) or ends.shape[0] > _MOST_GROUPS:
        return False
    if 0 in (a.numel(), b.numel(), ends.numel()):
        return False
    return a.is_cpu or (a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0))


def _packed(tensor: Tensor) -> Tensor:
    """With exactly the contiguous strides, also along an axis of one, and on a 16-byte boundary."""
    fits = tensor.is_contiguous() and tensor.storage_offset() % 8 == 0
    return (tensor if fits else tensor.clone(memory_format=torch.contiguous_format)).view(-1).view(tensor.shape)


def _natively(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    ends = ends.int().contiguous()
    if b.ndim == 2:  # with the ragged axis outermost, groups may have any size
        return F.grouped_mm(_packed(a.T).T, _packed(b), offs=ends)
    result = F.grouped_mm(_packed(a), _packed(b.mT).mT if is_transposed(b) else _packed(b), offs=ends)
    return result.masked_fill_(torch.arange(a.shape[0], device=a.device)[:, None] >= ends[-1], 0)


def _in_blocks(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Cuts the groups into blocks of the mean size. There are at most two for each group, so one `bmm` does all."""
    groups, count = ends.shape[0], a.shape[0] if b.ndim == 3 else b.shape[0]
    if groups == 0:
        return a.new_zeros((count, b.shape[2]) if b.ndim == 3 else (0, a.shape[0], b.shape[1]))
    size, blocks = count // groups + 1, torch.arange(2 * groups, device=a.device)
    starts = F.pad(ends[:-1].long(), (1, 0))
    first_blocks = starts // size + blocks[:groups]
    group = torch.searchsorted(first_blocks, blocks, right=True) - 1
    rows = (starts[group] + (blocks - first_blocks[group]) * size)[:, None] + torch.arange(size, device=a.device)
    rows = torch.where(rows < ends[group, None], rows, count)  # one more row, of zeros, stands for the padding

    def cut(matrix: Tensor) -> Tensor:
        return F.pad(matrix, (0, 0, 0, 1))[rows]

    if b.ndim == 3:
        parts = (cut(a) @ b[group]).reshape(2 * groups * size, b.shape[2])
        return parts.new_zeros(count + 1, b.shape[2]).index_add(0, rows.flatten(), parts)[:count].clone()
    parts = (cut(a.T).mT @ cut(b)).to(compute_dtype(a))
    return parts.new_zeros(groups, *parts.shape[1:]).index_add(0, group, parts).to(a.dtype)
