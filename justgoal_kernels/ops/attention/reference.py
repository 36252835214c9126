"""The meaning of attention, in plain torch. Queries are taken a block at a time, so memory grows linearly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.specs.definition import Tensors
from ..common import compute_dtype
from .documents import Documents, finite

SCORES_PER_BLOCK = 2**27
SWAMPED = -(2.0**14)  # an lse below this is too coarse to normalise its row


class Forward(NamedTuple):
    """query is [B, H, Sq, D], key [B, Hk, Sk, D] and value [B, Hk, Sk, Dv], with H a multiple of Hk.

    The last axis has stride 1, the row stride is below 2**23, and other strides are free. Query i sees key j when
    -left <= j - (i + shift) <= right, where a limit of -1 is no limit, and shift is Sk - Sq if bottom_right, else 0.
    document_ids [B, S] also confines it to its run of equal ids, and id -1 sees nothing. With cu_seq_q and cu_seq_k
    ([N + 1] offsets, of which max_q and max_k bound the differences) B is 1, the rule holds within each sequence, and
    rows past the last offset see nothing. softcap is 0 for none. sinks is [H]. Kernels are never given dropout_p.

    Padding, the rows past the last offset, and any document or sequence may hold NaN or infinity, also in the incoming
    gradients. It must reach no other document, though a weight of zero times NaN is NaN. Its own gets NaN.

    attn_mask is [B or 1, H or 1, Sq or 1, Sk or 1] in any strides, and never comes with cu_seq_q. A boolean one also
    hides the keys where it is False. Any other, in float32 or the query's dtype, is added to the capped scores in
    float32; it may hold -inf, and the lowest finite number.

    Fills output [B, H, Sq, Dv], in free strides, and lse [B, H, Sq], contiguous float32, in natural logarithms. A row
    that sees nothing has zero output, and its lse is the sink or -inf.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    document_ids: Tensor | None
    cu_seq_q: Tensor | None
    cu_seq_k: Tensor | None
    max_q: int
    max_k: int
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
    cu_seq_q: Tensor | None
    cu_seq_k: Tensor | None
    output: Tensor
    lse: Tensor
    max_q: int
    max_k: int
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    return_lse: bool
    need_query: bool
    need_key: bool
    need_value: bool
    need_sinks: bool


class Dropout(NamedTuple):
    """A known mask, for a call that has torch draw none."""

    dropped: Callable[[Tensor, slice], Tensor]  # zeroes those of these queries' weights that are dropped
    kept_share: float


NO_DROPOUT = Dropout(lambda weights, rows: weights, 1.0)


class Side:
    """The queries or the keys of a call. Turns packed [T, H, ...] tensors into padded [N, H, S, ...] ones and back."""

    def __init__(self, tensor: Tensor, offsets: Tensor | None, longest: int) -> None:
        self.offsets = None if offsets is None else offsets.long()
        self.total = tensor.shape[-2 if offsets is None else 0]
        self.size: Any = self.total if offsets is None else torch.sym_max(torch.sym_min(longest, self.total), 1)
        self.positions = torch.arange(self.size, device=tensor.device)
        self.lengths = self.total if self.offsets is None else self.offsets.diff()[:, None, None, None]

    def pad(self, tensor: Tensor) -> Tensor:
        if self.offsets is None:
            return tensor
        index = self.offsets[:-1, None] + self.positions
        return self._gather(tensor, index, index < self.offsets[1:, None], 0.0).transpose(1, 2)

    def unpad(self, tensor: Tensor, outside: float | Tensor = 0.0) -> Tensor:
        if self.offsets is None:
            return tensor
        tokens = torch.arange(self.total, device=tensor.device)
        sequence = (torch.searchsorted(self.offsets, tokens, right=True) - 1).clamp(min=0)
        inside = (tokens >= self.offsets[0]) & (tokens < self.offsets[-1])
        index = sequence * self.size + tokens - self.offsets[sequence]
        return self._gather(tensor.transpose(1, 2).flatten(0, 1), index, inside, outside)

    @staticmethod
    def _gather(tensor: Tensor, index: Tensor, valid: Tensor, outside: float | Tensor) -> Tensor:
        """Rows by index, through one extra row that stands for those outside."""
        extended = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:]) + outside])
        return extended[torch.where(valid, index, tensor.shape[0])]


class Problem:
    """A call in its dense form: padded, with keys and values repeated for every query head."""

    def __init__(self, a: Forward | Backward) -> None:
        self.a, self.dtype = a, compute_dtype(a.query)
        self.queries, self.keys = Side(a.query, a.cu_seq_q, a.max_q), Side(a.key, a.cu_seq_k, a.max_k)
        self.documents = None if a.document_ids is None else Documents(a.document_ids)

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.queries.pad(self.a.query), self.keys.pad(self.a.key), self.keys.pad(self.a.value)
        k, v = (
            t.repeat_interleave(q.shape[-3] // t.shape[-3], -3)
            if min(t.ndim, q.ndim) > 2 and 1 < t.shape[-3] < q.shape[-3]
            else t
            for t in (k, v)
        )
        return q, k, v

    def cleaned(self, *tensors: Tensor) -> list[Tensor]:
        """For products that span several documents."""
        return [finite(t).where(self.documents.real, 0.0) if self.documents else t for t in tensors]

    def tainted(self, result: Tensor, *sources: Tensor) -> Tensor:
        """A result of cleaned `sources`, with NaN in each document in which one of them was not finite."""
        if self.documents is None:
            return result
        sinks = [] if self.a.sinks is None else [finite(self.a.sinks)[:, None, None]]  # their gradient is tainted too
        return self.documents.tainted(result, self.documents.taint(*sources, *sinks))

    def blocks(self, q: Tensor) -> list[slice]:
        scores = q.shape[:-2].numel() * self.keys.size
        if not isinstance(scores * self.queries.size, int):  # sizes that a compiler keeps symbolic
            return [slice(0, self.queries.size)]
        step = max(SCORES_PER_BLOCK // max(scores, 1), 1)
        size = self.queries.size
        return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]

    def visible(self, rows: slice) -> Tensor | None:
        """Which keys these queries see; None for all."""
        a, i, j = self.a, self.queries.positions[rows, None], self.keys.positions
        diagonal = i + (self.keys.lengths - self.queries.lengths if a.bottom_right else 0)
        rules = []
        if a.left >= 0:
            rules.append(j >= diagonal - a.left)
        if a.right >= 0:
            rules.append(j <= diagonal + a.right)
        if a.cu_seq_q is not None:
            rules.append((i < self.queries.lengths) & (j < self.keys.lengths))
        if documents := self.documents:
            rules.append((documents.numbers[:, :, rows] == documents.numbers.mT) & documents.real[:, :, rows])
        mask = None
        for rule in rules:
            mask = rule if mask is None else mask & rule
        return mask

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q.to(self.dtype) @ k.mT * self.a.scale
        return torch.tanh(scores / self.a.softcap) * self.a.softcap if self.a.softcap else scores

    def masked(self, scores: Tensor, rows: slice) -> Tensor:
        if (mask := self.a.attn_mask) is not None:
            mask = _take(mask, rows) if mask.ndim > 1 and mask.shape[-2] > 1 else mask
            scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(self.dtype)
        visible = self.visible(rows)
        return scores if visible is None else torch.where(visible, scores, -torch.inf)

    def rounded(self, tensor: Tensor) -> Tensor:
        """Fused kernels feed their second matrix products in the input's dtype."""
        return tensor.to(self.a.query.dtype).to(self.dtype)


def _take(tensor: Tensor, rows: slice) -> Tensor:
    return tensor.narrow(-2, rows.start, rows.stop - rows.start)  # unlike indexing, this works on batched gradients


def _attend(
    problem: Problem, a: Forward, dropout: Dropout, rows: slice, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    scores = problem.masked(problem.scores(_take(q, rows), k), rows)
    # The sink is one more key, with no value.
    sink = scores.new_full((1,), -torch.inf) if a.sinks is None else a.sinks.to(scores.dtype)[:, None, None]
    scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True)
    empty = peak == -torch.inf
    weights = torch.exp(scores - peak.masked_fill(empty, 0.0))
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1.0)
    dropped, kept_share = dropout
    output = problem.rounded(dropped(F.dropout(weights[..., :-1], a.dropout_p), rows)) @ v / (total * kept_share)
    return output.to(a.query.dtype), (peak + total.log()).squeeze(-1)


def forward(
    a: Forward, wrap: Callable[..., tuple[Tensor, Tensor]] | None = None, dropout: Dropout = NO_DROPOUT
) -> tuple[Tensor, Tensor]:
    """`wrap(function, *args)` runs each block, if it is given."""
    problem = Problem(a)
    operands = problem.operands()
    q, k, v = problem.cleaned(*operands)
    k, v = k.to(problem.dtype), v.to(problem.dtype)
    blocks = [(problem, a, dropout, rows, q, k, v) for rows in problem.blocks(q)]
    outputs, lses = zip(*[wrap(_attend, *block) if wrap else _attend(*block) for block in blocks], strict=True)
    output = problem.queries.unpad(problem.tainted(torch.cat(outputs, -2), *operands))
    lse = problem.tainted(torch.cat(lses, -1).unsqueeze(-1), *operands[:2]).squeeze(-1)
    if a.cu_seq_q is not None:
        lse = problem.queries.unpad(lse, -torch.inf if a.sinks is None else a.sinks.to(lse.dtype)).T.contiguous()
    return output, lse


def backward(a: Backward, dropout: Dropout = NO_DROPOUT) -> Tensors:
    problem, (dropped, kept_share) = Problem(a), dropout
    queries, keys, dtype = problem.queries, problem.keys, problem.dtype
    operands = [t.to(dtype) for t in problem.operands()]
    packed = a.cu_seq_q is not None
    lse = a.lse.T if packed else a.lse
    lse = lse.masked_fill(lse == -torch.inf, 0.0)
    grad = a.grad_output.to(dtype)
    if packed or problem.documents:  # padding has zero output, and any gradient
        grad = grad.where((a.output != 0) | grad.isfinite(), 0.0)
    delta = (grad * a.output.to(dtype)).sum(-1)
    if a.grad_lse is not None:
        delta = delta - (a.grad_lse.T if packed else a.grad_lse)
    grad_sinks = None
    if a.need_sinks and a.sinks is not None:
        sink = a.sinks.to(dtype) if packed else a.sinks.to(dtype)[:, None]
        share = torch.exp(sink - lse)
        grad_sinks = (-share * delta).sum(0 if packed else (0, 2)).to(a.sinks.dtype)

    for_values = queries.pad(a.grad_output).to(dtype), queries.pad(lse).unsqueeze(-1)
    sources = *operands, *for_values, queries.pad(delta).unsqueeze(-1)
    q, k, v, grad, lse, delta = problem.cleaned(*sources)
    pieces, grad_k, grad_v = [], k.new_zeros(()), v.new_zeros(())
    for rows in problem.blocks(q):
        scores = problem.scores(_take(q, rows), k)
        row_lse = _take(lse, rows)
        weights = torch.exp(problem.masked(scores, rows) - row_lse)
        if a.attn_mask is not None and a.attn_mask.is_floating_point():
            total = weights.sum(-1, keepdim=True)
            weights = weights / torch.where((row_lse < SWAMPED) & (total > 0), total, 1.0)
        grad_scores = weights * (dropped(_take(grad, rows) @ v.mT, rows) - _take(delta, rows) * kept_share)
        if a.softcap:
            grad_scores = grad_scores * (1 - (scores / a.softcap).square())
        grad_scores = problem.rounded(grad_scores)
        pieces.append(grad_scores @ k * (a.scale / kept_share))
        grad_k = grad_k + grad_scores.mT @ _take(q, rows) * (a.scale / kept_share)
        grad_v = grad_v + problem.rounded(dropped(weights, rows)).mT @ _take(grad, rows) / kept_share

    def for_keys(tensor: Tensor) -> Tensor | None:
        grouped = tensor.reshape(tensor.shape[0], a.key.shape[1], -1, *tensor.shape[2:]).sum(2)
        return keys.unpad(grouped.to(a.key.dtype)) if a.need_key or a.need_value else None

    grad_q, grad_k = (problem.tainted(each, *sources) for each in (torch.cat(pieces, -2), grad_k))
    grad_v = problem.tainted(grad_v, *for_values)
    for_queries = queries.unpad(grad_q.to(a.query.dtype)) if a.need_query else None
    return for_queries, for_keys(grad_k), for_keys(grad_v), grad_sinks
