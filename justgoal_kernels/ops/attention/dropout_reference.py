"""The meaning of attention with dropout, in plain torch. Its mask is a function of the seeds that it is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.specs.definition import Tensors
from . import reference
from .reference import SWAMPED, Problem


class Forward(NamedTuple):
    """query is [B, H, Sq, D], key [B, Hk, Sk, D] and value [B, Hk, Sk, Dv], with H a multiple of Hk.

    seeds holds random int32, first [B, H, Sq] for the queries and then [B, Hk, Sk] for the keys. A query with the seed
    r keeps its weight on a key with the seed c if 2 r c + r + c, wrapped to int32, is at least
    int(dropout_p * 2**32) - 2**31. Kept weights are divided by 1 - dropout_p, with 0 < dropout_p < 1. The lse is that
    of all weights.

    The last axis has stride 1, the row stride is below 2**23, and other strides are free. Query i sees key j when
    -left <= j - (i + shift) <= right, where a limit of -1 is no limit, and shift is Sk - Sq if bottom_right, else 0.
    document_ids [B, S] also confines it to its run of equal ids, and id -1 sees nothing. Padding and any document may
    hold NaN or infinity, also in the incoming gradients, which must reach no other document. softcap is 0 for none.
    sinks is [H].

    attn_mask is [B or 1, H or 1, Sq or 1, Sk or 1] in any strides. A boolean one also hides the keys where it is False.
    Any other, in float32 or the query's dtype, is added to the capped scores in float32; it may hold -inf, and the
    lowest finite number.

    Fills output [B, H, Sq, Dv], in free strides, and lse [B, H, Sq], contiguous float32, in natural logarithms. A row
    that sees nothing has zero output, and its lse is the sink or -inf.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    document_ids: Tensor | None
    seeds: Tensor
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float
    return_lse: bool


class Backward(NamedTuple):
    """The forward's inputs and outputs, with grad_output in free strides and grad_lse contiguous or None.

    Fills grad_query, grad_key and grad_value, in free strides, and grad_sinks. An output that is not wanted is None;
    grad_key and grad_value are wanted together. Rows that see nothing, or that nothing sees, get zeros. Where an
    additive attn_mask has put a row's lse below SWAMPED, that row's weights are divided by their sum.
    """

    grad_output: Tensor
    grad_lse: Tensor | None
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    document_ids: Tensor | None
    seeds: Tensor
    output: Tensor
    lse: Tensor
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float
    return_lse: bool
    need_query: bool
    need_key: bool
    need_value: bool
    need_sinks: bool


def without_seeds(a: Forward | Backward) -> Any:
    """The same call, as inputs of `attention`."""
    kind = reference.Forward if isinstance(a, Forward) else reference.Backward
    values = a._asdict() | {"cu_seq_q": None, "cu_seq_k": None, "max_q": 0, "max_k": 0}
    return kind._make([values[name] for name in kind._fields])


def kept(a: Forward | Backward, rows: slice) -> Tensor:
    """[B, H, rows, Sk]: the weights that are not dropped.

    The rule multiplies the odd numbers 2 r + 1 and 2 c + 1, modulo 2**33. Those form a group, so for uniform seeds any
    weights that close no loop of rows and columns are independent. It costs a kernel one multiply-add for each.
    """
    queries, keys = a.query.shape[:3], a.key.shape[:3]
    of_queries, of_keys = a.seeds.long().split([queries.numel(), keys.numel()])
    r = of_queries.view(queries)[:, :, rows, None]
    c = of_keys.view(keys).repeat_interleave(queries[1] // keys[1], 1)[:, :, None]
    return ((2 * r + 1) * c + r).int() >= int(a.dropout_p * 2**32) - 2**31


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor.narrow(2, rows.start, rows.stop - rows.start)


def forward(a: Forward) -> tuple[Tensor, Tensor]:
    problem = Problem(without_seeds(a))
    operands = problem.operands()
    q, k, v = (each.to(problem.dtype) for each in problem.cleaned(*operands))
    sink = q.new_full((1,), -torch.inf) if a.sinks is None else a.sinks.to(q.dtype)[:, None, None]
    outputs, lses = [], []
    for rows in problem.blocks(q):
        scores = problem.masked(problem.scores(_rows(q, rows), k), rows)
        scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        peak = scores.detach().amax(-1, keepdim=True)
        empty = peak == -torch.inf
        weights = torch.exp(scores - peak.masked_fill(empty, 0.0))
        total = weights.sum(-1, keepdim=True).masked_fill(empty, 1.0)
        outputs.append(problem.rounded(weights[..., :-1] * kept(a, rows)) @ v / (total * (1 - a.dropout_p)))
        lses.append(peak + total.log())
    output = problem.tainted(torch.cat(outputs, 2).to(a.query.dtype), *operands)
    return output, problem.tainted(torch.cat(lses, 2), *operands[:2]).squeeze(-1)


def backward(a: Backward) -> Tensors:
    problem = Problem(without_seeds(a))
    dtype, kept_share = problem.dtype, 1 - a.dropout_p
    lse, grad = a.lse.masked_fill(a.lse == -torch.inf, 0.0), a.grad_output.to(dtype)
    counted = grad.where((a.output != 0) | grad.isfinite(), 0.0) if problem.documents else grad  # not that of padding
    delta = (counted * a.output.to(dtype)).sum(-1) - (0.0 if a.grad_lse is None else a.grad_lse)
    grad_sinks = None
    if a.need_sinks and a.sinks is not None:
        grad_sinks = (-torch.exp(a.sinks.to(dtype)[:, None] - lse) * delta).sum((0, 2)).to(a.sinks.dtype)

    for_values = grad, lse.unsqueeze(-1)
    sources = *(each.to(dtype) for each in problem.operands()), *for_values, delta.unsqueeze(-1)
    q, k, v, grad, lse, delta = problem.cleaned(*sources)
    pieces, grad_k, grad_v = [], k.new_zeros(()), v.new_zeros(())
    for rows in problem.blocks(q):
        scores, keep = problem.scores(_rows(q, rows), k), kept(a, rows)
        weights = torch.exp(problem.masked(scores, rows) - _rows(lse, rows))
        if a.attn_mask is not None and a.attn_mask.is_floating_point():
            total = weights.sum(-1, keepdim=True)
            weights = weights / torch.where((_rows(lse, rows) < SWAMPED) & (total > 0), total, 1.0)
        grad_scores = weights * (_rows(grad, rows) @ v.mT * keep - _rows(delta, rows) * kept_share)
        if a.softcap:
            grad_scores = grad_scores * (1 - (scores / a.softcap).square())
        grad_scores = problem.rounded(grad_scores) * (a.scale / kept_share)
        pieces.append(grad_scores @ k)
        grad_k = grad_k + grad_scores.mT @ _rows(q, rows)
        grad_v = grad_v + problem.rounded(weights * keep).mT @ _rows(grad, rows) / kept_share

    def for_keys(tensor: Tensor) -> Tensor | None:
        return tensor.unflatten(1, (a.key.shape[1], -1)).sum(2).to(a.key.dtype) if a.need_key or a.need_value else None

    grad_q, grad_k = (problem.tainted(each, *sources) for each in (torch.cat(pieces, 2), grad_k))
    grad_v = problem.tainted(grad_v, *for_values)
    return grad_q.to(a.query.dtype) if a.need_query else None, for_keys(grad_k), for_keys(grad_v), grad_sinks
