"""What a mixture of experts computes, one expert at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.specs.definition import Tensors
from ..common import compute_dtype
from ..mlp.glu import activate, derivative

GPT_OSS = 3


class Forward(NamedTuple):
    """input is [T, H] with its own row stride, and top_k_index and top_k_weights are [T, K].

    gate_up_proj is [E, 2I, H] and down_proj [E, H, I], in the input's dtype; in each, either the rows or the columns
    are contiguous. The biases are [E, 2I] and [E, H]. An index is int32 or int64, and one outside [0, E) adds nothing,
    whatever its weight. Fills output [T, H], and projected [T * K, 2I], which is zero for such an index.
    """

    input: Tensor
    gate_up_proj: Tensor
    down_proj: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: int
    interleaved: bool
    alpha: float
    limit: float


class Backward(NamedTuple):
    """As in the forward. Fills the gradients that are not None; a weight's is transposed in memory if the weight is."""

    grad_output: Tensor
    input: Tensor
    gate_up_proj: Tensor
    down_proj: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    projected: Tensor
    activation: int
    interleaved: bool
    alpha: float
    limit: float
    need_input: bool
    need_gate_up_proj: bool
    need_down_proj: bool
    need_top_k_weights: bool
    need_gate_up_bias: bool
    need_down_bias: bool


def _halves(projected: Tensor, a: Any) -> tuple[Tensor, ...]:
    inner = projected.shape[-1] // 2
    return projected.unflatten(-1, (inner, 2) if a.interleaved else (2, inner)).unbind(-1 if a.interleaved else -2)


def gated(projected: Tensor, a: Any) -> Tensor:
    """`a` has the activation and its options."""
    gate, up = _halves(projected, a)
    if a.activation != GPT_OSS:
        return activate(gate, a.activation) * up
    gate = gate.clamp(max=a.limit)
    return gate * torch.sigmoid(a.alpha * gate) * (up.clamp(-a.limit, a.limit) + 1)


def _through_gate(grad: Tensor, projected: Tensor, a: Backward) -> Tensor:
    gate, up = _halves(projected, a)
    if a.activation == GPT_OSS:
        x = gate.clamp(max=a.limit)
        sigmoid = torch.sigmoid(a.alpha * x)
        for_gate = (gate <= a.limit) * sigmoid * (1 + a.alpha * x * (1 - sigmoid)) * (up.clamp(-a.limit, a.limit) + 1)
        for_up = (up.abs() <= a.limit) * x * sigmoid
    else:
        for_gate, for_up = derivative(gate, a.activation) * up, activate(gate, a.activation)
    return torch.stack([grad * for_gate, grad * for_up], 2 if a.interleaved else 1).reshape(projected.shape)


def _routes(a: Forward | Backward) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert, the (token, choice) pairs that name it, and their tokens."""
    index = a.top_k_index.flatten()
    for expert in range(len(a.gate_up_proj)):
        pairs = (index == expert).nonzero()[:, 0]
        yield expert, pairs, pairs // a.top_k_index.shape[-1]


def _linear(x: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    result = x @ weights[expert].T
    return result if biases is None else (result + biases[expert]).to(x.dtype)


def _by_pair(a: Forward | Backward, parts: list[Tensor]) -> Tensor:
    """The experts' rows, in the order of the pairs."""
    rows, pairs = torch.cat(parts), torch.cat([pairs for _, pairs, _ in _routes(a)])
    return rows.new_zeros(a.top_k_index.numel(), rows.shape[-1]).index_add(0, pairs, rows)


def _by_token(a: Forward | Backward, parts: list[Tensor]) -> Tensor:
    return _by_pair(a, parts).reshape(*a.top_k_index.shape, -1).sum(-2).to(a.input.dtype)


def forward(a: Forward) -> Tensors:
    x, wide = a.input.reshape(-1, a.input.shape[-1]), compute_dtype(a.input)
    weights, projected, results = a.top_k_weights.reshape(-1, 1).to(wide), [], []
    for expert, pairs, tokens in _routes(a):
        projected.append(_linear(x[tokens], a.gate_up_proj, a.gate_up_bias, expert))
        hidden = gated(projected[-1].to(wide), a).to(x.dtype)
        results.append(_linear(hidden, a.down_proj, a.down_bias, expert) * weights[pairs])
    return _by_token(a, results), _by_pair(a, projected).reshape(*a.top_k_index.shape, -1)


def backward(a: Backward) -> Tensors:
    x, grad_output, saved = (t.reshape(-1, t.shape[-1]) for t in (a.input, a.grad_output, a.projected))
    wide = compute_dtype(x)
    weights = a.top_k_weights.reshape(-1, 1).to(wide)
    for_input, for_gate_up, for_down, for_weights, for_gate_up_bias, for_down_bias = [], [], [], [], [], []
    for expert, pairs, tokens in _routes(a):
        projected, grad = saved[pairs].to(wide), grad_output[tokens]
        if torch.is_grad_enabled():  # the same values, with a derivative
            again = _linear(x[tokens], a.gate_up_proj, a.gate_up_bias, expert)
            projected = projected + (again - again.detach())
        hidden, for_hidden = gated(projected, a), (grad @ a.down_proj[expert]).to(wide)
        for_projected = _through_gate(for_hidden * weights[pairs], projected, a).to(x.dtype)
        for_input.append(for_projected @ a.gate_up_proj[expert])
        if a.need_gate_up_proj:
            for_gate_up.append(for_projected.T @ x[tokens])
        if a.need_down_proj:
            for_down.append(grad.T @ (hidden * weights[pairs]).to(x.dtype))
        through_bias = 0 if a.down_bias is None else grad.to(wide) @ a.down_bias[expert, :, None].to(wide)
        for_weights.append((for_hidden * hidden).sum(-1, keepdim=True) + through_bias)
        for_gate_up_bias.append(for_projected.to(wide).sum(0))
        for_down_bias.append((grad * weights[pairs]).sum(0))

    def stacked(parts: list[Tensor], like: Any, need: bool) -> Tensor | None:
        return torch.stack(parts).to(like.dtype) if need else None

    for_top_k = _by_pair(a, for_weights).reshape(a.top_k_weights.shape).to(a.top_k_weights.dtype)
    return (
        _by_token(a, for_input) if a.need_input else None,
        stacked(for_gate_up, x, a.need_gate_up_proj),
        stacked(for_down, x, a.need_down_proj),
        for_top_k if a.need_top_k_weights else None,
        stacked(for_gate_up_bias, a.gate_up_bias, a.need_gate_up_bias),
        stacked(for_down_bias, a.down_bias, a.need_down_bias),
    )
