"""A small Llama-style model whose norms and attention come from torch or from this library."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import attention, rms_norm
from .data import VOCABULARY

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Ops(NamedTuple):
    norm: Callable[..., Tensor]
    attention_for: Callable[[Tensor], Attend]  # given one step's document ids


def _torch_attention(ids: Tensor) -> Attend:
    mask = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
    return functools.partial(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)


TORCH = Ops(F.rms_norm, _torch_attention)
JG = Ops(rms_norm, lambda ids: functools.partial(attention, is_causal=True, enable_gqa=True, document_ids=ids))


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int


class Norm(nn.Module):
    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.ones(width)), ops.norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.weight.shape, self.weight, 1e-6)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self, size: Size, ops: Ops) -> None:
        super().__init__()
        self.heads = [size.heads, size.key_heads, size.key_heads]
        self.attention_norm, self.mlp_norm = Norm(size.width, ops), Norm(size.width, ops)
        self.qkv = nn.Linear(size.width, sum(self.heads) * size.width // size.heads, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.gate_up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor, attend: Attend, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, size: Size, ops: Ops) -> None:
        super().__init__()
        self.ops, self.head_dim = ops, size.width // size.heads
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.layers = nn.ModuleList(Layer(size, ops) for _ in range(size.layers))
        self.norm, self.head = Norm(size.width, ops), nn.Linear(size.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rates = 10000 ** -torch.arange(0, 1, 2 / self.head_dim, device=tokens.device).repeat(2)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * rates
        cos, sin, attend = angles.cos().to(dtype), angles.sin().to(dtype), self.ops.attention_for(ids)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, attend, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())
