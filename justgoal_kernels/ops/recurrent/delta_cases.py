"""The cases of the gated delta rule."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...runtime.cases import Case, Draw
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


def cases() -> list[Case]:
    row: dict[str, Any] = {"batch": 2, "length": 8192, "heads": 32, "key_heads": 32}
    found = [
        Case("b2 s8192 h32 d128", "timed", row),
        Case("b1 s32768 h16/32 d128", "timed", row | {"batch": 1, "length": 32768, "key_heads": 16}),
        Case("b2 s8192 h32 d128 per channel", "timed", row | {"channels": True}),
    ]
    for name, channels in (("head", False), ("channel", True)):
        some: dict[str, Any] = {"batch": 2, "length": range(130, 450), "heads": 4, "key_heads": 4, "channels": channels}
        grouped = some | {"key_heads": 2, "states": True}
        documents = {"states": True, "sequences": (5, 7, 0, 64, 1, 131, 0), "unused": 9}
        # g's gradient has about one independent error for each head and document, and the worst of few is luck.
        small = {"dim": 72, "value_dim": 40, "heads": 93, "key_heads": 31, "dtype": torch.float16, "qk_l2norm": False}
        found += [
            Case(f"{name}", "parity", some, "sliced"),
            Case(f"{name}, strong decay", "parity", some | {"decay": 4.0}, "ragged"),
            Case(f"{name}, resets", "parity", some | {"resets": True, "beta_logit": (0.0, 12.0)}, "expanded"),
            Case(f"{name}, parallel keys", "parity", some | {"shared": 10.0, "decay": 0.0, "beta_logit": (5.0, 1.0)}),
            Case(f"{name}, frozen", "parity", some, "transposed", frozen=("q", "v", "beta")),
            Case(f"{name}, states", "parity", grouped | {"decay": 0.001, "beta_logit": (-5.0, 1.0)}, "swapped"),
            Case(f"{name}, state alone", "parity", grouped, "misaligned", frozen=("q",), graded=(1,)),
            Case(f"{name}, one key head", "parity", some | {"batch": 5, "heads": 3, "key_heads": 1}),
            Case(f"{name}, one token", "parity", grouped | {"batch": 9, "length": 1}),
            Case(f"{name}, long", "parity", grouped | {"batch": 1, "length": range(2100, 2400), "decay": 0.001}),
            Case(f"{name}, states", "parity", grouped).fainter("v", "initial_state"),
            Case(f"{name}, one token", "parity", grouped | {"length": 1}).fainter("v", "initial_state"),
            Case(f"{name}, float16 documents", "parity", small | documents | {"channels": channels}),
            Case(f"{name} 16 heads", "common", row | {"heads": 16, "key_heads": 16, "channels": channels}),
        ]
    many = {"batch": 33000, "length": 1, "heads": 4, "key_heads": 4}
    return [*found, Case("states past 2^31", "parity", many, pieces=8)]
