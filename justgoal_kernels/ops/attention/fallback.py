"""Attention without our kernels: torch's fused kernel where it can express the call, or else the reference."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ...runtime.dispatch.autograd import torch_gradients
from ...runtime.dispatch.routing import transforming
from ...runtime.specs.offsets import Offsets, assert_offsets
from ..common import compute_dtype, is_real
from . import reference
from .reference import Backward, Forward, Problem

MAX_MASK_ELEMENTS = 2**28
MAX_GRID_AXIS = 65535  # torch's fused kernels put the batch and the heads on such an axis
MAX_GROUPED_DIM = 256  # above it torch's only fused kernel takes no groups, and its unfused one holds every score
VANISHING_ULP = 64  # scores vanish when they are added to a number whose ulp is this large
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_switching = threading.RLock()


def _without_cudnn(*args: Any, **kwargs: Any) -> Tensor:
    """The choice of back ends is the process's, so threads that did not take turns would restore each other's."""
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else _switching, sdpa_kernel(_NOT_CUDNN):
        return F.scaled_dot_product_attention(*args, **kwargs)


def is_plain(a: Forward | Backward) -> bool:
    """Whether `scaled_dot_product_attention` needs no mask from us."""
    if a.document_ids is not None or a.cu_seq_q is not None or _needs_scores(a) or a.left >= 0 or a.right > 0:
        return False
    return a.right < 0 or not a.bottom_right or a.query.size(-2) == a.key.size(-2)


def suits_cudnn(a: Forward | Backward) -> bool:
    """Whether a plain call is clear of the faults of cuDNN 9.19.

    Its backward gives NaN for very negative scores where a query meets a part-filled tile of keys, and its results are
    wrong for tensors of 2**31 elements or more.
    """
    length, key_length = a.query.size(-2), a.key.size(-2)
    if not (a.right == 0 and length <= key_length) and key_length % 128:
        return False
    return all(t.numel() < 2**31 for t in (a.query, a.key, a.value))


def _needs_scores(a: Forward | Backward) -> bool:
    return a.sinks is not None or a.softcap != 0 or a.return_lse


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _aligned(tensor: Tensor) -> Tensor:
    """Torch's fused kernels fault on rows that do not start at a multiple of 16 bytes."""
    if not (tensor.is_cuda and is_real(tensor)) or tensor.size(-1) * tensor.itemsize % 16:
        return tensor
    starts = (tensor.storage_offset(), *tensor.stride()[:-1])
    fits = tensor.stride(-1) == 1 and not any(start * tensor.itemsize % 16 for start in starts)
    return tensor if fits else _copy(tensor)


class _SecondOrder(torch.autograd.Function):
    """Passes a fused kernel's output through. It has no second derivative, so `create_graph` gets the reference's."""

    @staticmethod
    def forward(ctx: Any, rest: Forward, output: Tensor, *tensors: Any) -> Tensor:
        ctx.rest = rest
        ctx.save_for_backward(*tensors)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return None, _aligned(grad), None, None, None, None

        def attend(tensors: Any) -> Sequence[Tensor]:
            return reference.forward(Forward(*tensors, *ctx.rest))[:1]

        return None, None, *torch_gradients(attend, ctx.saved_tensors, [grad])


def _lift_swamped_rows(q: Tensor, k: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same problem, with no row of the mask far below zero.

    The lse of such a row loses its mass, so a fused backward makes its gradients too large by the number of keys.
    Softmax ignores a shift. Scores that the mask made vanish are set to zero, and keep their gradients, as in eager.
    """
    peak = mask.detach().amax(-1, keepdim=True)
    swamped = (peak < reference.SWAMPED) & peak.isfinite()
    can_look = mask.is_cpu and is_real(mask) and not torch.jit.is_tracing()  # a GPU would have to synchronise
    if can_look and not swamped.any():
        return q, k, mask
    vanished = swamped & (peak < -VANISHING_ULP / torch.finfo(compute_dtype(q)).eps)
    removed = q.detach().where(vanished, 0.0)
    q = q - removed
    if k.requires_grad:  # more channels, which add zero to the scores and give the keys their gradient
        q, k = torch.cat([q, removed], -1), torch.cat([k, k - k.detach()], -1)
    return q, k, mask - peak.where(swamped, 0.0)


def _masked(a: Forward) -> Tensor | None:
    """Torch's kernel with a dense mask, unless that would be too large."""
    problem = Problem(a)
    batch = a.query.shape[0] if a.document_ids is not None else 1 if a.cu_seq_q is None else a.cu_seq_q.numel() - 1
    if batch > MAX_GRID_AXIS or batch * problem.queries.size * problem.keys.size > MAX_MASK_ELEMENTS:
        return None
    mask = problem.visible(slice(None))
    if (given := a.attn_mask) is not None:
        if given.is_cuda and given.dtype not in (torch.bool, a.query.dtype):
            return None  # torch's kernel takes no float32 mask with half operands
        if mask is None:
            mask = torch.atleast_2d(given)
        else:
            mask = mask & given if given.dtype == torch.bool else torch.where(mask, given, -torch.inf)
        if mask.is_cuda:  # its keys must be adjacent, and not broadcast
            mask = mask.expand(*mask.shape[:-1], problem.keys.size)
            mask = mask if is_real(mask) and mask.stride(-1) == 1 and mask.storage_offset() % 8 == 0 else _copy(mask)
    operands = problem.operands()
    q, k, v = map(_aligned, problem.cleaned(*operands))
    if q.ndim == k.ndim == v.ndim == 4 and k.shape[1] == v.shape[1] == 1:
        k, v = (t.expand(-1, q.shape[1], -1, -1) for t in (k, v))
    # No float16 is low enough to matter.
    if mask is not None and mask.dtype not in (torch.bool, torch.float16) and torch.is_grad_enabled():
        if any(tensor.requires_grad for tensor in (q, k, v, mask)):
            q, k, mask = _lift_swamped_rows(q, k, mask)
    # With a mask, cuDNN gives NaN for very negative scores, and no zeros for rows that see nothing.
    output = _without_cudnn(q, k, v, mask, a.dropout_p, scale=a.scale)
    return problem.queries.unpad(problem.tainted(output, *operands))


def _fused(a: Forward) -> Tensor | None:
    q, k, v = a.query, a.key, a.value
    if _needs_scores(a) or transforming() or a.scale <= 0 or 0 in (q.numel(), k.numel(), v.numel()):
        return None
    if a.dropout_p == 1:  # which cuDNN refuses
        return None
    if a.cu_seq_q is None and q.is_cuda and q.ndim == 4 and max(q.size(0), q.size(1)) > MAX_GRID_AXIS:
        return None
    if a.attn_mask is not None or not is_plain(a):
        return _masked(a)
    grouped = min(q.ndim, k.ndim, v.ndim) > 2 and any(t.size(-3) < q.size(-3) for t in (k, v))
    if grouped and q.is_cuda and max(q.size(-1), v.size(-1)) > MAX_GROUPED_DIM:
        k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), -3) for t in (k, v))
        grouped = False
    q, k, v = map(_aligned, (q, k, v))
    attend = _without_cudnn if q.is_cuda and not suits_cudnn(a) else F.scaled_dot_product_attention
    return attend(q, k, v, None, a.dropout_p, a.right == 0, scale=a.scale, enable_gqa=grouped)


def declared_offsets(a: Forward) -> list[Offsets]:
    if a.cu_seq_q is None:
        return []
    return [
        Offsets("cu_seq_q", a.query.shape[0], "the number of queries", longest="max_q"),
        Offsets("cu_seq_k", a.key.shape[0], "the number of keys", longest="max_k"),
    ]


def fallback(a: Forward) -> Sequence[Tensor]:
    if a.query.is_nested:
        if not is_plain(a):
            raise ValueError("a nested query takes only the options of scaled_dot_product_attention")
        grouped = a.key.size(1) != a.query.size(1)
        return (F.scaled_dot_product_attention(*a[:4], a.dropout_p, a.right == 0, scale=a.scale, enable_gqa=grouped),)
    assert_offsets(a, declared_offsets(a))
    training = is_real(a.query) and not transforming() and torch.is_grad_enabled()
    if (output := _fused(a)) is not None:
        if training and output.requires_grad and not a.dropout_p and not torch.jit.is_tracing():
            output = _SecondOrder.apply(a[4:], output, *a[:4])
        return (output,)
    wrap = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=a.dropout_p > 0) if training else None
    return reference.forward(a, wrap)[: 1 + a.return_lse]
