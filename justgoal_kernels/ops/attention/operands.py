"""What attention asks of its operands, with and without dropout: checks, shape classes, layouts and outputs."""

import math

import torch
from torch import Tensor

from ...runtime.specs.definition import Tensors
from ...runtime.stored.records import at_least
from ..common import (
    HALF,
    KERNEL_DTYPES,
    broadcasts,
    compute_dtype,
    empty,
    empty_heads,
    require_floating,
    require_integers,
    total_bytes,
)
from . import reference
from .decoding import FEW_QUERIES, is_decoding
from .fallback import is_plain, suits_cudnn
from .reference import Backward, Forward

OUTPUTS, GRADIENTS = ("output", "lse"), ("grad_query", "grad_key", "grad_value", "grad_sinks")
DOMAINS = {"left": at_least(-1), "right": at_least(-1), "softcap": at_least(0)}


def _check_operands(a: Forward) -> None:
    q, k, v = a.query, a.key, a.value
    rows, heads = (-2, -3) if a.cu_seq_q is None else (0, 1)
    require_floating(a, "query")
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if a.cu_seq_q is not None and tensor.ndim != 3:
            raise ValueError(f"{name} must be [T, H, D], but its shape is {list(tensor.shape)}")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but query is {q.dtype}")
        if min(q.ndim, tensor.ndim) > 2 and q.shape[heads] != 1 and q.shape[heads] % max(tensor.shape[heads], 1):
            raise ValueError(f"query's {q.shape[heads]} heads are not a multiple of {name}'s {tensor.shape[heads]}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"key has head dimension {k.shape[-1]}, but query has {q.shape[-1]}")
    if v.shape[rows] != k.shape[rows]:
        raise ValueError(f"value has length {v.shape[rows]}, but key has {k.shape[rows]}")
    if not broadcasts(q.shape[:-3], k.shape[:-3], v.shape[:-3]):
        raise ValueError(f"query, key and value differ in batch size: {[list(t.shape) for t in (q, k, v)]}")


def check(a: Forward) -> None:
    _check_operands(a)
    q, k = a.query, a.key
    if not 0 <= a.dropout_p <= 1:
        raise ValueError(f"dropout_p must lie in [0, 1], not {a.dropout_p}")
    if (mask := a.attn_mask) is not None:
        if mask.dtype not in (torch.bool, torch.float32, q.dtype):
            raise TypeError(f"attn_mask must be bool, float32 or {q.dtype}, not {mask.dtype}")
        if not broadcasts(mask.shape, scores := (*q.shape[:-1], k.shape[-2])):
            raise ValueError(f"attn_mask has shape {list(mask.shape)}, which does not fit scores of {list(scores)}")
    if a.sinks is not None:
        if q.ndim < 3 or a.sinks.shape != (q.shape[-3 if a.cu_seq_q is None else 1],):
            raise ValueError(f"sinks must hold one logit per query head, but its shape is {list(a.sinks.shape)}")
        require_floating(a, "sinks")
    for name in ("document_ids", "cu_seq_q", "cu_seq_k"):
        require_integers(name, getattr(a, name))
    if (ids := a.document_ids) is not None:
        if q.ndim != 4 or ids.shape != (q.shape[0], q.shape[2]) or q.shape[2] != k.shape[-2]:
            raise ValueError(
                f"document_ids must be [B, S] for queries and keys of one length, but it is {list(ids.shape)} "
                f"for query {list(q.shape)} and key {list(k.shape)}"
            )
    if a.cu_seq_q is not None and a.cu_seq_k is not None:
        if a.cu_seq_q.ndim != 1 or a.cu_seq_q.shape != a.cu_seq_k.shape or a.cu_seq_q.numel() == 0:
            shapes = f"{list(a.cu_seq_q.shape)} and {list(a.cu_seq_k.shape)}"
            raise ValueError(f"cu_seq_q and cu_seq_k must both be [N + 1], not {shapes}")
        if a.max_q < 0 or a.max_k < 0:
            raise ValueError(f"max_q and max_k must not be negative, but they are {a.max_q} and {a.max_k}")


CLASSES = {
    f"d{dim}{suffix}": f"half precision, head dimensions of at most {dim} (the larger of D and Dv), {options}"
    for dim in (64, 128, 256, 512)
    for suffix, options in (
        ("", "causal, or full over a multiple of 128 keys"),
        ("-extras", "any other: windows, documents, sequences, softcap, sinks, a returned lse, 2**31 elements"),
    )
} | {
    "mask": "half precision, head dimensions of at most 512, causal or full, with a boolean or additive attn_mask",
    "mask-extras": "the same, with windows, bottom-right alignment, documents, softcap, sinks or a returned lse",
    "decode": f"half precision, head dimensions of at most 512, {FEW_QUERIES}, with no mask from us or the caller",
    "decode-extras": "the same, with an attn_mask, windows, bottom-right alignment, softcap, sinks or a returned lse",
}


def classify(a: Forward | Backward) -> str:
    q, k, v = a.query, a.key, a.value
    if q.dtype not in HALF or (a.sinks is not None and a.sinks.dtype not in KERNEL_DTYPES):
        return f"no kernel takes {q.dtype if q.dtype not in HALF else 'float64 sinks'}"
    dense = a.cu_seq_q is None
    if k.shape[:-1] != v.shape[:-1] or (dense and not (q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0])):
        return "kernels take [B, H, S, D] tensors, with no broadcasting"
    if q.shape[1] % k.shape[1]:
        return "kernels do not broadcast the query's heads"
    if not 0 < a.scale < math.inf:
        return "kernels take a positive scale"
    if max(*q.shape, *k.shape) >= 2**29:
        return "kernels take lengths below 2**29"
    if (dim := max(q.shape[-1], v.shape[-1])) > 512:
        return f"head dimension {dim} is above 512"
    if (mask := a.attn_mask) is not None:
        sizes = zip(reversed(mask.shape), (k.shape[2], *reversed(q.shape[:3])), strict=False)
        if mask.ndim > 4 or any(size not in (1, full) for size, full in sizes):
            return "kernels do not broadcast the query to attn_mask"
    if isinstance(a, Forward) and a.dropout_p:
        return "only the kernels of dropout_attention take dropout_p, and only below 1"
    if dense and a.document_ids is None and is_decoding(q.shape[2], k.shape[2]):
        return "decode" if mask is None and is_plain(a) else "decode-extras"
    if mask is not None:
        return "mask" if is_plain(a) else "mask-extras"
    width = next(width for width in (64, 128, 256, 512) if dim <= width)
    return f"d{width}{'' if is_plain(a) and suits_cudnn(a) else '-extras'}"


def _heads_first(tensor: Tensor) -> Tensor | None:
    view = tensor if tensor.ndim == 4 else tensor.transpose(0, 1)[None]
    return view if (view.stride(3) == 1 or view.shape[3] == 1) and view.stride(2) < 2**23 else None


def _per_row(tensor: Tensor) -> Tensor | None:
    return None if not tensor.is_contiguous() else tensor if tensor.ndim == 3 else tensor[None]


def _four_axes(mask: Tensor) -> Tensor:
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]


LAYOUTS = {"lse": _per_row, "grad_lse": _per_row, "attn_mask": _four_axes} | {
    prefix + name: _heads_first for name in ("query", "key", "value", "output") for prefix in ("", "grad_")
}


def allocate_forward(a: Forward) -> Tensors:
    rows = a.query.shape[:-1] if a.cu_seq_q is None else (a.query.shape[1], a.query.shape[0])
    return empty_heads(a.query, a.value.shape[-1]), a.query.new_empty(rows, dtype=compute_dtype(a.query))


def allocate_backward(a: Backward) -> Tensors:
    keys = a.need_key or a.need_value
    wanted = ((a.query, a.need_query), (a.key, keys), (a.value, keys))
    grad_sinks = empty(a.sinks, a.need_sinks)
    return *[empty_heads(tensor, tensor.shape[-1]) if need else None for tensor, need in wanted], grad_sinks


def work(a: Forward | Backward) -> tuple[int, int]:
    """The backward counts as 2.5 forwards."""
    problem = reference.Problem(a)
    queries, keys = problem.queries, problem.keys
    visible = problem.visible(slice(None))
    batch = a.query.shape[0] if a.cu_seq_q is None else a.cu_seq_q.numel() - 1
    pairs = batch * queries.size * keys.size
    if (mask := a.attn_mask) is not None and not mask.is_meta:
        mask = torch.atleast_2d(mask if mask.dtype == torch.bool else mask > -torch.inf)
        visible = mask if visible is None else mask & visible
    cache = total_bytes(a.key, a.value)
    if visible is not None:
        pairs = pairs * int(visible.sum()) // visible.numel()
        if a.cu_seq_q is None:  # keys that no query sees need not be read
            cache = cache * int((seen := visible.any(-2)).sum()) // seen.numel()
    flops = 2 * pairs * a.query.shape[1] * (a.query.shape[-1] + a.value.shape[-1])
    output = total_bytes(a.query) * a.value.shape[-1] // a.query.shape[-1]
    moved = total_bytes(a.query) + cache + output
    return (flops, moved) if isinstance(a, Forward) else (flops * 5 // 2, 2 * moved)
