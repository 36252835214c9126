"""A small Llama-style model whose layers come from torch or from this library."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import add_rms_norm, attention, linear_cross_entropy, optim, rope, swiglu
from .data import VOCABULARY

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
EPS = 1e-6


class Ops(NamedTuple):
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    rope: Callable[..., Any]
    attention_for: Callable[[Tensor], Attend]  # given one step's document ids
    swiglu: Callable[[Tensor, Tensor], Tensor]
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]  # one that clips the gradients' norm to 1


def _torch_add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps).to(x.dtype), total


def _torch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = cos.shape[-1] // 2
    return [x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k)]


def _torch_attention(ids: Tensor) -> Attend:
    mask = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
    return functools.partial(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)


def _torch_optimizer(params: list[Tensor], **options: Any) -> torch.optim.Optimizer:
    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(params, 1.0)

    optimizer = torch.optim.AdamW(params, fused=params[0].is_cuda, **options)
    optimizer.register_step_pre_hook(clip)
    return optimizer


TORCH = Ops(
    _torch_add_norm,
    _torch_rope,
    _torch_attention,
    lambda gate, up: F.silu(gate) * up,
    lambda x, head, targets: F.cross_entropy(F.linear(x, head).flatten(0, 1).float(), targets.flatten()),
    _torch_optimizer,
)
JG = Ops(
    add_rms_norm,
    rope,
    lambda ids: functools.partial(attention, is_causal=True, enable_gqa=True, document_ids=ids),
    swiglu,
    linear_cross_entropy,
    functools.partial(optim.AdamW, max_grad_norm=1.0),
)


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int


class Layer(nn.Module):
    """Takes and returns an update, and the residual stream to which that has yet to be added."""

    def __init__(self, size: Size, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads = ops, [size.heads, size.key_heads, size.key_heads]
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(size.width)) for _ in range(2))
        self.qkv = nn.Linear(size.width, sum(self.heads) * size.width // size.heads, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor, stream: Tensor, attend: Attend, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        x, stream = self.ops.add_norm(x, stream, self.attention_norm, EPS)
        q, k, v = (t.transpose(1, 2) for t in self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2))
        q, k = self.ops.rope(q, k, cos, sin)
        x = self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        x, stream = self.ops.add_norm(x, stream, self.mlp_norm, EPS)
        return self.down(self.ops.swiglu(self.gate(x), self.up(x))), stream


class Model(nn.Module):
    def __init__(self, size: Size, ops: Ops) -> None:
        super().__init__()
        self.ops, self.head_dim = ops, size.width // size.heads
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.layers = nn.ModuleList(Layer(size, ops) for _ in range(size.layers))
        self.norm, self.head = nn.Parameter(torch.ones(size.width)), nn.Linear(size.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rates = 10000 ** -torch.arange(0, 1, 2 / self.head_dim, device=tokens.device).repeat(2)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        cos, sin, attend = angles.cos().to(dtype), angles.sin().to(dtype), self.ops.attention_for(ids)
        stream = self.embedding(tokens)
        x = torch.zeros_like(stream, dtype=dtype)
        for layer in self.layers:
            x, stream = layer(x, stream, attend, cos, sin)
        return self.ops.loss(self.ops.add_norm(x, stream, self.norm, EPS)[0], self.head.weight, targets)
