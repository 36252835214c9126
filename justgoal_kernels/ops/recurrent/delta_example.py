"""Makes the inputs of `gated_delta_rule` from a case's settings."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ...runtime.specs.cases import Draw
from .delta_reference import Forward
from .sequences import packed, sequence_count


def example(
    draw: Draw,
    heads: int,
    key_heads: int,
    batch: int = 1,
    length: int = 0,
    dim: int = 128,
    value_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    channels: bool = False,
    qk_l2norm: bool = True,
    decay: float = 0.03,
    beta_logit: tuple[float, float] = (0.0, 1.0),
    shared: float = 0.0,
    resets: bool = False,
    sequences: Sequence[int] | None = None,
    unused: int = 0,
    states: bool = False,
) -> Forward:
    """`decay` is a typical -g, and `beta_logit` a mean and a deviation. The keys have `shared` times one vector added.

    With `resets`, some g are -inf. `unused` tokens follow the `sequences`.
    """
    wide, offsets = torch.promote_types(dtype, torch.float32), packed(draw, sequences)
    tokens = (batch, length if sequences is None else sum(sequences) + unused)
    q, k = (draw.data((*tokens, key_heads * dim), dtype).unflatten(2, (key_heads, dim)) for _ in range(2))
    v = draw.data((*tokens, heads * value_dim), dtype).unflatten(2, (heads, value_dim))
    if shared:
        k = k + shared * draw.scale * draw.normal((dim,), dtype)
    if not qk_l2norm:  # longer keys make the state grow without bound
        k = F.normalize(k.to(wide), dim=-1).to(dtype)
    gates = (heads, dim) if channels else (heads,)
    g = -decay * (draw.normal((*tokens, *gates), wide, std=0.5) + draw.normal(gates, wide)).exp()
    if resets:
        g = g.masked_fill(draw.normal((*tokens, *[1] * len(gates)), wide) > 2, -torch.inf)
    beta = draw.normal((*tokens, heads), dtype, *beta_logit).sigmoid()
    for tensor in (q, k, v, g, beta) if unused else ():
        tensor[:, -unused:] = torch.nan
    state = draw.data((sequence_count(q, offsets), heads, dim, value_dim), wide) if states else None
    return Forward(q, k, v, g, beta, state, offsets, dim**-0.5, qk_l2norm, states)
